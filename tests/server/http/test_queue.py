"""Limits, hang-ups and slow clients, against a model that does what each test needs."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from precast.server import limits
from support.serving import HELLO, serve_scripted, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def nested(depth):
    return b'{"prompt": "a", "extra": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(("depth", "status"), [(limits.NESTING, 200), (limits.NESTING + 1, 400), (200_000, 400)])
def test_nesting_is_limited(scripted, depth, status):
    response = scripted.http.post(COMPLETIONS, content=nested(depth))
    assert response.status_code == status
    assert ("nested" in response.text) == (status == 400)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"n": limits.CHOICES + 1}),
        (COMPLETIONS, {"n": 2, "prompt": ["a"] * limits.ANSWERS}),
        (COMPLETIONS, {"stop": ["a"] * (limits.STOP_STRINGS + 1)}),
        (COMPLETIONS, {"stop": "a" * (limits.STOP_CHARACTERS + 1)}),
        (COMPLETIONS, {"logprobs": limits.TOP_LOGPROBS + 1}),
        (COMPLETIONS, {"echo": True, "logprobs": 20, "n": 128, "prompt": [5] * 1000}),
        (COMPLETIONS, {"json_schema": {"description": "a" * limits.GRAMMAR_BYTES}}),
        (COMPLETIONS, {"grammar": "#" * (limits.WRITTEN_GRAMMAR_CHARACTERS + 1)}),
        (COMPLETIONS, {"extra": [[]] * limits.BRACKETS}),
        (CHAT, {"tools": [{"function": {"name": f"f{at}"}} for at in range(limits.TOOLS + 1)]}),
    ],
    ids=[
        "n",
        "answers",
        "stops",
        "stop length",
        "top logprobs",
        "scored",
        "schema",
        "grammar",
        "brackets",
        "tools",
    ],
)
def test_request_past_a_limit_is_refused_before_any_work(scripted, path, body):
    response = scripted.http.post(path, json=({"messages": HELLO} if path == CHAT else {"prompt": "a"}) | body)
    assert response.status_code == 400
    assert "limit of" in response.text or "<=" in response.text
    assert scripted.model.requests == []


def test_large_body_is_refused_before_it_is_sent(scripted):
    with scripted.begin(CHAT, headers=f"Content-Length: {limits.BODY_BYTES + 1}") as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_body_of_undeclared_length_is_refused_before_its_end(scripted):
    with scripted.begin(CHAT, headers="Transfer-Encoding: chunked") as connection:
        connection.sendall(b"%x\r\n%b\r\n" % (limits.BODY_BYTES + 1, b" " * (limits.BODY_BYTES + 1)))
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_client_that_sends_a_large_body_whole_reads_the_refusal(scripted):
    with pytest.raises(openai.APIStatusError, match="413"):
        scripted.openai.responses.create(model="m", input="a" * 2 * limits.BODY_BYTES)


def test_body_that_never_comes_times_out(scripted, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.05)
    with scripted.begin(CHAT, headers="Content-Length: 10") as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")


def test_full_queue_answers_429_and_recovers():
    with serve_scripted(max_queue=3) as server:
        server.model.then = "wait"
        with server.begin(COMPLETIONS, {"prompt": "a", "n": 2}):
            wait_until(lambda: server.model.running == 2)
            response = server.http.post(COMPLETIONS, json={"prompt": "a", "n": 2})
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
            with server.begin(COMPLETIONS, {"prompt": "a"}):
                wait_until(lambda: server.model.running == 3)
                with server.begin(CHAT, headers="Content-Length: 10") as unsent:
                    assert unsent.recv(4096).startswith(b"HTTP/1.1 429")
                assert server.http.get("/health").status_code == 200
        wait_until(lambda: server.metric("precast_http_requests_total", status="499") == 2)
        server.model.then = None
        assert len(server.post(COMPLETIONS, prompt="a", n=5)["choices"]) == 5


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", ["", "Hi"], ids=["before the first token", "after it"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HELLO, "n": 3}),
        (COMPLETIONS, {"prompt": "a"}),
        ("/v1/responses", {"input": "a"}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 9}),
    ],
    ids=["chat", "completions", "responses", "messages"],
)
def test_hang_up_stops_the_work(scripted, path, body, script, stream):
    model = scripted.model
    model.script, model.then = script, "wait"
    with scripted.begin(path, body | {"stream": stream}):
        wait_until(lambda: model.running == body.get("n", 1) and model.tokens >= len(script))
    wait_until(lambda: model.running == 0)


def test_client_that_stops_reading_is_not_fed_holds_up_nobody_and_is_dropped(scripted, monkeypatch):
    model = scripted.model
    model.then = "repeat"
    monkeypatch.setattr(limits, "STALL_SECONDS", 4.0)
    with scripted.begin(CHAT, {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20}):

        def stalled():
            before = model.tokens
            time.sleep(0.2)
            return 0 < before == model.tokens

        wait_until(stalled)
        assert scripted.post(COMPLETIONS, prompt="a", max_tokens=2)["choices"][0]["text"] == "Hi"
        wait_until(lambda: model.running == 0)


def test_streams_go_on_while_a_prompt_is_tokenized(scripted, monkeypatch):
    tokenizer, started, release = scripted.model.tokenizer, threading.Event(), threading.Event()
    encode = tokenizer.encode

    def slow_encode(text, *arguments, **options):
        if "slow" in text:
            started.set()
            assert release.wait(60)
        return encode(text, *arguments, **options)

    monkeypatch.setattr(tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(scripted.post, CHAT, messages=[{"role": "user", "content": "slow"}])
        assert started.wait(60)
        assert scripted.events(CHAT, messages=HELLO)[-1]["choices"][0]["finish_reason"] == "stop"
        release.set()
        assert slow.result()["choices"][0]["message"]["content"] == "Hi."
