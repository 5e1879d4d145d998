"""The chat page, in headless Chromium."""

import pytest

from support.browser import open_browser
from support.page import Page, serve_models
from support.serving import wait_until


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("browser"), Page) as opened:
        yield opened


@pytest.fixture(scope="module")
def server():
    with serve_models() as clients:
        yield clients


@pytest.fixture
def model(server):
    server.model.reset()
    return server.model


@pytest.fixture
def page(browser, server, model):
    browser.emulate(1000, 700, "light")
    browser.devtools("Storage.clearDataForOrigin", origin=server.url, storageTypes="all")
    browser.load(server.url)
    yield browser
    browser.call("url", url="about:blank")
    wait_until(lambda: model.running == 0, 20)
    # Nothing was thrown, and the policy on content had nothing to stop.
    assert [line for line in browser.call("se/log", type="browser") if line["source"] != "network"] == []
