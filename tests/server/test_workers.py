"""Work that a request causes before the model runs is stopped, and holds up nobody."""

import contextlib
import logging
import threading

import pytest

from precast.runtime.chat.prompts import Prompter
from precast.server import limits
from support.serving import HELLO, serve_scripted, wait_until

CHAT = "/v1/chat/completions"
SLOW = {"messages": [{"role": "user", "content": "slow"}]}


@pytest.fixture
def slow(monkeypatch):
    """The chat `SLOW` loops in Python until it is stopped, or if `blocks` waits as native code does."""

    class Slow:
        running, blocks, release = set(), False, threading.Event()

    def job(self, chat, *arguments, job=Prompter.job, **options):
        if chat.messages[0].text == "slow":
            Slow.running.add(threading.get_ident())
            try:
                while not Slow.release.wait(None if Slow.blocks else 0.001):
                    pass
            finally:
                Slow.running.remove(threading.get_ident())
        return job(self, chat, *arguments, **options)

    monkeypatch.setattr(Prompter, "job", job)
    yield Slow
    Slow.release.set()
    wait_until(lambda: not Slow.running)


def test_hang_up_stops_the_work_and_frees_its_thread(scripted, slow):
    with contextlib.ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(scripted.begin(CHAT, SLOW))
        wait_until(lambda: len(slow.running) == 4)
    assert scripted.post(CHAT, messages=HELLO)
    wait_until(lambda: not slow.running)


def test_work_past_its_time_is_stopped_and_refused(scripted, slow, monkeypatch):
    monkeypatch.setattr(limits, "PREPARING_SECONDS", 0.1)
    response = scripted.http.post(CHAT, json=SLOW)
    assert (response.status_code, "limit of 0.1 seconds" in response.text) == (400, True)
    wait_until(lambda: not slow.running)


def test_large_bodies_take_turns_and_smaller_ones_pass_them(scripted, slow):
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(scripted.begin(CHAT, SLOW | {"extra": "a" * 2**20}))
        wait_until(lambda: slow.running)
        assert scripted.post(CHAT, messages=HELLO)
        assert scripted.post(CHAT, messages=HELLO, extra="a" * 2**19)
        assert len(slow.running) == 1


def test_health_fails_while_work_that_cannot_be_stopped_holds_the_threads(scripted, slow, monkeypatch):
    monkeypatch.setattr(limits, "PREPARING_SECONDS", 0.1)
    slow.blocks = True
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(scripted.begin(CHAT, SLOW))
        wait_until(lambda: scripted.http.get("/health").status_code == 503)
    assert scripted.http.get("/health").json()["error"]["code"] == "stalled"
    slow.release.set()
    wait_until(lambda: scripted.http.get("/health").status_code == 200)


def test_log_gives_a_refusals_cause_and_none_of_the_prompt(caplog):
    template = "{% if messages[0].content == 'my secret' %}{{ raise_exception(messages[0].content) }}{% endif %}Hi"
    bodies = {
        "The chat template refused the messages": {"messages": [{"role": "user", "content": "my secret"}]},
        "Invalid messages[0].role": {"messages": [{"role": "secret", "content": "a"}]},
        "The field 'mirostat' is not supported": {"messages": HELLO, "mirostat": 2},
        "The tool name '...' must be": {"messages": HELLO, "tools": [{"function": {"name": "it's a: secret\n"}}]},
        "context_length_exceeded: The prompt is too long": {"messages": HELLO, "tools": []},
    }
    with caplog.at_level(logging.INFO, "precast"), serve_scripted(template) as server:
        server.model.context = 1
        for cause, body in bodies.items():
            assert server.http.post(CHAT, json=body).status_code == 400
            wait_until(lambda: cause in caplog.text, 10)  # noqa: B023
    assert "secret" not in caplog.text
