"""Asking, and how an answer is shown."""

import base64
from unittest.mock import Mock

import pytest
from PIL import Image

from precast.runtime.errors import GenerationError
from precast.server.markdown.route import Renderer
from support.browser import CONTROL, ENTER, ESCAPE, SHIFT, wait_until
from support.page import IMAGE_SIDE, serve_models

CODE = 'def f(a):\n\tif a < 1:  \n\n        return "**é**" # <b>'
DISTANCE_TO_END = "((s) => s.scrollHeight - s.scrollTop - s.clientHeight)(document.getElementById('scroller'))"


def test_chat_by_keyboard_with_folded_reasoning_and_figures(page, server, model):
    model.script = "<think>*Hm.*</think>Hello 🫠"
    page.press("one")
    page.press(ENTER, holding=SHIFT)
    page.ask("two")
    page.expect(".text", "Hello 🫠")
    assert page.text("details") == "Reasoning"
    assert "tokens/s · 2 of " in page.text(".figures")
    page.ask("three")
    assert "user\none\ntwo<|im_end|>\n<|im_start|>assistant\n<think>*Hm.*</think>Hello 🫠" in model.prompt
    page.click("summary")
    page.expect(".reasoning em", "Hm.")
    fetched = page.evaluate("performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert {url.startswith(f"{server.url}/") for url in fetched} == {True}


def test_markdown_is_shown_as_it_streams_and_code_is_copied_exactly(page, model):
    fence = "\n".join("   " + line for line in f"```python\n{CODE}".split("\n"))
    model.script = f"**Bold**\n\n| a | b |\n|-|-:|\n| 1 | [2](https://a.example/) |\n\n- x\n\n1. Run:\n{fence}"
    model.then, model.delay = "wait", 0.004
    page.press("a" + ENTER)
    page.expect_all("ol li pre", [CODE])
    assert page.text("#send") == "Stop"
    shown = [page.texts(f".text {each}") for each in ("strong", "th", "td.right a[rel~=noreferrer]", "ul li")]
    assert shown == [["Bold"], ["a", "b"], ["2"], ["x"]]
    assert page.texts("pre .keyword") == ["def", "if", "return"]
    page.click(".copy-code")
    wait_until(lambda: page.texts("[data-copied]"))
    page.click("#prompt")
    page.press("v", holding=CONTROL)
    assert page.value("#prompt") == CODE


def test_markup_stays_text_and_no_image_is_loaded(page, server, model):
    markup = '<img src=x onerror="document.title=1"><b>bold</b>'
    links = f"![cat]({server.url}/cat.png) [a](javascript:void(0)) [b](/metrics) <mailto:a@b.example>"
    model.script = f"<think>{markup}</think>{markup} {links}\n```html\n{markup}\n```"
    page.ask(markup)
    page.expect_all("pre", [markup])
    page.click("summary")
    page.expect(".reasoning p", markup)
    assert page.text(".user .text") == page.text("#chats a") == markup
    assert page.text(".text").startswith(markup)
    assert page.texts("#log img, .text b, .reasoning b, #chats img") == []
    targets = page.evaluate("[...document.querySelectorAll('#log a')].map((a) => a.href)")
    assert targets == [f"{server.url}/cat.png", "mailto:a@b.example"]
    assert server.metric("precast_http_requests_total", route="other") == 0


def test_saved_chat_is_readable_while_the_markdown_route_fails(page, model, monkeypatch):
    model.script = "Some **bold**\n\n- text"
    page.ask("a")
    with monkeypatch.context() as patch:
        patch.setattr(Renderer, "_exchange", Mock(side_effect=GenerationError("It is broken.")))
        page.reload()
        wait_until(lambda: Renderer._exchange.called)
        page.expect(".plain", model.script)
    page.expect_all(".text strong", ["bold"])


def test_answer_that_fills_the_queue_is_still_shown(page):
    with serve_models(max_queue=1) as server:
        server.model.script, server.model.then = "*Hi*", "wait"
        page.load(server.url)
        page.press("a" + ENTER)
        page.expect(".plain", "*Hi*")
        page.press(ESCAPE)
        page.expect_all(".text em", ["Hi"])


def test_double_click_on_send_or_stop_is_one_action(page, model):
    model.then = "wait"
    page.press("a")
    page.click("#send", times=2)
    page.expect(".text", "Hi.")
    page.press("half a dra")
    assert (page.text("#send"), model.running) == ("Stop", 1)
    page.click("#prompt")
    page.click("#send", times=2)
    page.expect(".figures", "Stopped")
    wait_until(lambda: model.running == 0)
    assert (page.value("#prompt"), page.text("#send"), len(model.requests)) == ("half a dra", "Send", 1)


def test_view_follows_while_the_draft_grows_until_the_reader_scrolls_up(page, model):
    model.script, model.delay, model.then = "a\n\n" * 40 + "b\n\n" * 2000, 0.003, "wait"
    page.press("a" + ENTER)

    def await_more():
        count = len(page.texts(".text p"))
        wait_until(lambda: len(page.texts(".text p")) > max(count + 3, 40))
        page.await_frame()

    await_more()
    page.press(ENTER * 6, holding=SHIFT)
    await_more()
    wait_until(lambda: page.evaluate(DISTANCE_TO_END) < 2, 10)
    page.devtools("Input.dispatchMouseEvent", type="mouseWheel", x=600, y=200, deltaX=0, deltaY=-300)
    wait_until(lambda: page.evaluate(DISTANCE_TO_END) > 250)
    await_more()
    assert page.evaluate(DISTANCE_TO_END) > 250
    page.click("#jump")
    await_more()
    wait_until(lambda: page.evaluate(DISTANCE_TO_END) < 2, 10)


@pytest.mark.parametrize(("script", "said"), [("Half", "The answer broke off."), ("", "No answer came.")])
def test_failure_stays_in_sight_and_can_be_retried(page, model, script, said):
    model.script, model.then = script, GenerationError("Non-finite logits.")
    page.ask("a")
    page.reload()
    page.expect(".failure p", f"{said} Non-finite logits.")
    assert "Stopped" not in page.text("#log")
    model.reset()
    with page.answering():
        page.click("[data-action=retry]")
    page.expect(".text", "Hi.")
    assert "Half" not in model.prompt
    page.click("[data-action=earlier]")
    page.expect(".failure p", said)


def test_message_that_is_too_long_is_given_back_with_the_numbers(page, server):
    text = "x" * 90_000
    tokens = server.post("/tokenize", model="org/scripted", messages=[{"role": "user", "content": text}])["count"]
    page.insert(text)
    page.press(ENTER)
    page.expect("#error", f"This message is too long: it has {tokens:,} tokens, and the model's context holds 4,096.")
    assert (page.value("#prompt"), page.texts("article")) == (text, [])
    assert "new chat" not in page.text("#error")


def test_chat_that_is_too_long_offers_a_new_one_and_is_kept(page, model):
    page.ask("x" * 3000)
    page.insert("y" * 3000)
    page.press(ENTER)
    page.expect("#error", "This chat is too long: it has 6,0")
    page.click("#error button:not(.quiet)")
    page.expect_all("article", [])
    page.ask("")
    assert ("y" * 3000 in model.prompt, "xx" in model.prompt) == (True, False)
    page.expect_all("#chats a", ["y" * 100, "x" * 100])


def test_progress_is_shown_while_the_prompt_is_read(page, model):
    model.read = 512
    with page.answering():
        page.insert("x" * 2000)
        page.press(ENTER)
        total = len(wait_until(lambda: model.requests)[0].prompt)
        page.expect(".waiting", f"Reading 512 of {total:,} tokens")
        assert page.value("progress") == pytest.approx(512 / total)
        model.read = None
    page.expect(".assistant", "Hi.")
    assert "Reading" not in page.text(".assistant")


def test_picker_shows_a_load_and_its_failure(page, model):
    with serve_models() as server:
        server.gate.clear()
        page.load(server.url)
        assert page.texts("#model option") == ["org/scripted", "seeing · Not loaded", "damaged · Not loaded"]
        page.act("option[value=damaged]", "click")
        page.expect("#error", "Its weights are damaged.")
        page.expect("#model-state", "Failed to load")
        page.act("option[value=seeing]", "click")
        page.expect("#model-state", "Loading…")
        page.click("#prompt")
        with page.answering():
            page.press("a" + ENTER)
            page.expect(".waiting", "Loading seeing…")
            server.gate.set()
        page.expect("#model-state", "Ready")
        assert page.text(".figures").endswith("seeing")


def test_images_come_by_button_paste_and_drop_where_the_model_sees(page, model, tmp_path):
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    red, green, blue, fake = (tmp_path / f"{name} é.png" for name in ("red", "green", "blue", "fake"))
    for path, colour in zip((red, green, blue), colours, strict=True):
        Image.new("RGB", (40, 30), colour).save(path)
    fake.write_text("no image")

    def drop(path):
        data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            page.devtools("Input.dispatchDragEvent", type=kind, x=600, y=300, data=data)

    drop(red)
    page.expect("#error", "org/scripted cannot see images.")
    assert not page.evaluate("document.getElementById('attach').checkVisibility()")
    page.act("option[value=seeing]", "click")
    assert page.evaluate("document.getElementById('attach').checkVisibility()")
    page.act("#files", "value", text=f"{red}\n{fake}")
    page.expect("#error", "fake é.png cannot be read as an image.")
    page.click("#prompt")
    picture = "new Blob([Uint8Array.from(atob(arguments[0]), (c) => c.charCodeAt(0))], {type: 'image/png'})"
    page.evaluate(
        f"navigator.clipboard.write([new ClipboardItem({{'image/png': {picture}}})])",
        base64.b64encode(green.read_bytes()).decode(),
    )
    page.press("v", holding=CONTROL)
    page.expect_all("#attachments img", [""] * 2)
    drop(blue)
    page.expect_all("#attachments img", [""] * 3)
    page.reload()
    page.ask("Which?")
    assert [tile.pixels for tile in model.requests[-1].tiles] == [bytes(each) * IMAGE_SIDE**2 for each in colours]
    assert (len(page.texts(".user img")), page.texts("#attachments img")) == (3, [])


def test_page_fits_a_phone_and_a_desktop_in_either_colour_scheme(page, model, tmp_path):
    model.script = "w" * 200 + "\n```\n" + "wide " * 50 + "\n```\n" + "|column" * 30 + "\n" + "|-" * 30
    page.ask("q" * 160)
    page.expect("th", "column")
    for width, scheme in ((1000, "light"), (1000, "dark"), (360, "light"), (360, "dark")):
        page.emulate(width, 640, scheme, phone=width < 400)
        page.await_frame()
        page.screenshot(tmp_path / "page.png")
        shot = Image.open(tmp_path / "page.png").convert("L")
        brightness = shot.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
        assert brightness > 200 if scheme == "light" else brightness < 60
        overflow = "[document.body, document.getElementById('scroller')].map((e) => e.scrollWidth - e.clientWidth)"
        assert page.evaluate(overflow) == [0, 0]
    button = page.evaluate("document.getElementById('send').getBoundingClientRect().toJSON()")
    assert (button["bottom"] <= 640, button["right"] <= 360, button["height"] >= 44) == (True, True, True)
    page.click("#toggle-sidebar")
    page.new_chat()
    assert not page.evaluate("document.getElementById('sidebar').checkVisibility()")
