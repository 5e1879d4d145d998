"""POST /markdown"""

import logging
import os
import signal
from pathlib import Path

import pytest

from precast.server import limits
from precast.server.markdown import worker
from precast.server.markdown.highlighting import highlighted
from support.commands import children_of
from support.serving import serve_scripted, wait_until


def blocks(server, text):
    return server.post("/markdown", text=text)["blocks"]


def text_of(node):
    return node if isinstance(node, str) else "".join(map(text_of, node[2:]))


def test_reply_is_a_tree_with_the_line_of_each_block(scripted):
    assert scripted.post("/markdown", text="# A <b>\n\n3. *x* `y`\n\n~~~py\nif 1\n~~~") == {
        "blocks": [
            ["h1", {}, "A <b>"],
            ["ol", {"start": 3}, ["li", {}, ["em", {}, "x"], " ", ["code", {}, "y"]]],
            ["pre", {"language": "py"}, ["span", {"class": "keyword"}, "if"], " ", ["span", {"class": "number"}, "1"]],
        ],
        "lines": [0, 2, 4],
    }


@pytest.mark.parametrize("target", ["javascript:a", "JAVA&#115;CRIPT:a", "data:image/png;base64,AA", "//a.b", "/a", ""])
def test_only_web_and_mail_addresses_become_links(scripted, target):
    ((_, _, *children),) = blocks(scripted, f"[a]({target}) ![b]({target}) <{target}> ftp://a.example README.md")
    assert all(isinstance(child, str) for child in children)


def test_bare_address_and_image_are_links(scripted):
    ((_, _, bare, _, image),) = blocks(scripted, "https://a.example/b ![*a* cat](http://a.example/c.png)")
    assert bare == ["a", {"href": "https://a.example/b"}, "https://a.example/b"]
    assert image == ["a", {"href": "http://a.example/c.png", "class": "image"}, "a cat"]


@pytest.mark.parametrize("language", ["python", "console", "make", "html", "robotframework", "no-such-language"])
def test_highlighting_changes_no_character(language):
    code = '\n\ufeff$ a = "é\n\tb  \n\n'
    assert "".join(map(text_of, highlighted(code, language))) == code


def test_text_past_a_limit_is_refused_and_the_next_is_rendered(scripted):
    for text, said in (
        ("a" * (limits.MARKDOWN_CHARACTERS + 1), "past the limit of 262,144"),
        (f"[a]: http://a.example/{'a' * 100_000}\n\n" + "[a] " * 3000, "expands to too much"),
        ("*" * 3000 + "a" + "*" * 3000, "nested too deeply"),
    ):
        response = scripted.http.post("/markdown", json={"text": text})
        assert (response.status_code, said in response.json()["error"]["message"]) == (400, True)
    assert blocks(scripted, "a") == [["p", {}, "a"]]


def test_slow_highlighting_leaves_code_plain_and_slow_parsing_is_refused(monkeypatch):
    previous = signal.signal(signal.SIGPROF, worker._interrupt)
    monkeypatch.setattr(worker, "HIGHLIGHTING_SECONDS", 0.01)
    code = "if 1: pass\n" * 20_000
    try:
        assert worker.render(f"```py\n{code}\n```")["blocks"] == [["pre", {"language": "py"}, code]]
        monkeypatch.setattr(worker, "PARSING_SECONDS", 0.01)
        assert "past the limit of 0.01 seconds" in worker.render("[" * 100_000)["error"]
    finally:
        signal.signal(signal.SIGPROF, previous)


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="This reads /proc.")
def test_process_that_died_is_replaced():
    with serve_scripted() as server:
        before = set(children_of(os.getpid()))
        blocks(server, "a")
        (child,) = set(children_of(os.getpid())) - before
        os.kill(child, signal.SIGKILL)
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        assert blocks(server, "b") == [["p", {}, "b"]]


def test_route_needs_the_key_and_is_logged_only_when_it_fails(caplog):
    with serve_scripted(api_key="sesame") as server, caplog.at_level(logging.INFO, "precast.server"):
        assert server.http.post("/markdown", json={"text": "a"}, headers={"X-Api-Key": "sesame"}).status_code == 200
        assert server.http.post("/markdown", json={"text": "a"}).status_code == 401
        wait_until(lambda: "POST /markdown 401" in caplog.text)
        assert "POST /markdown 200" not in caplog.text
