"""Headless Chromium, driven through the few WebDriver calls that the tests need."""

import base64
import contextlib
import functools
import re
import subprocess

import httpx

from support import serving
from support.commands import require_program

ENTER, SHIFT, CONTROL, ESCAPE, TAB = "\ue007", "\ue008", "\ue009", "\ue00c", "\ue004"

# Each look at the page is work for three processes.
wait_until = functools.partial(serving.wait_until, pause=0.05)


class Browser:
    def __init__(self, session):
        self._session = session

    def call(self, path, **body):
        response = self._session.post(path, json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    def devtools(self, command, **parameters):
        return self.call("goog/cdp/execute", cmd=command, params=parameters)

    def evaluate(self, expression, *arguments):
        return self.call("execute/sync", script=f"return {expression}", args=arguments)

    def text(self, selector):
        """Return the visible text of the last element that matches."""
        return self.evaluate(
            f"((e) => e?.checkVisibility() ? e.innerText : '')([...document.querySelectorAll({selector!r})].at(-1))"
        )

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map((each) => each.textContent)")

    def value(self, selector):
        return self.evaluate(f"document.querySelector({selector!r}).value")

    def click(self, selector, times=1):
        """Click the last element that matches with the mouse, once it can be, and then wherever that was."""
        usable = f"[...document.querySelectorAll({selector!r})].filter((e) => e.checkVisibility() && !e.disabled)"
        element = wait_until(lambda: self.evaluate(f"{usable}.at(-1)"))
        centre = "(e.scrollIntoView({block: 'nearest'}), e.getBoundingClientRect().toJSON())"
        box = self.evaluate(f"((e) => {centre})(arguments[0])", element)
        at = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2, "button": "left"}
        for count in range(1, times + 1):
            for kind in ("mousePressed", "mouseReleased"):
                self.devtools("Input.dispatchMouseEvent", type=kind, clickCount=count, **at)

    @contextlib.contextmanager
    def other_tab(self):
        """Open a tab and go to it. Yield a function that goes from either to the other."""
        tabs = [self._session.get("window").json()["value"], self.call("window/new", type="window")["handle"]]
        first, second = tabs

        def switch():
            tabs.reverse()
            self.call("window", handle=tabs[0])

        switch()
        try:
            yield switch
        finally:
            self.call("window", handle=second)
            self._session.delete("window")
            self.call("window", handle=first)

    def act(self, selector, action, **body):
        (element,) = self.call("element", using="css selector", value=selector).values()
        self.call(f"element/{element}/{action}", **body)

    def press(self, keys, holding=""):
        """Type into whatever has the focus."""
        strokes = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        down, up = ([{"type": kind, "value": key} for key in holding] for kind in ("keyDown", "keyUp"))
        self.call("actions", actions=[{"type": "key", "id": "keyboard", "actions": down + strokes + up}])

    def emulate(self, width, height, scheme, phone=False):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": phone}
        self.devtools("Emulation.setDeviceMetricsOverride", **size)
        self.devtools("Emulation.setTouchEmulationEnabled", enabled=phone)
        self.devtools("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self._session.get("screenshot").json()["value"]))


@contextlib.contextmanager
def open_browser(folder, kind=Browser):
    chromium = require_program("chromium", "chromium")
    log = folder / "driver.log"
    with log.open("w") as output:
        driver = subprocess.Popen([require_program("chromedriver", "chromium-driver"), "--port=0"], stdout=output)
    # The sandbox cannot start as root, as in most containers. No name resolves, so the browser stays on loopback.
    flags = ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-gpu", "--no-proxy-server"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={folder / 'profile'}"]
    wanted = {"goog:chromeOptions": {"binary": chromium, "args": flags}, "goog:loggingPrefs": {"browser": "ALL"}}
    try:
        url = f"http://127.0.0.1:{wait_until(lambda: re.search(r'successfully on port ([0-9]+)', log.read_text()))[1]}"
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            session = Browser(client).call("session", capabilities={"alwaysMatch": wanted})["sessionId"]
            client.base_url = f"{url}/session/{session}"
            try:
                yield kind(client)
            finally:
                client.delete(f"{url}/session/{session}")
    finally:
        driver.terminate()
        driver.wait()
