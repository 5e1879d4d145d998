"""Deadlines and the cap on connections, and what a reply costs while it is unread."""

import contextlib
import socket
import tracemalloc

import pytest

from precast.server import limits
from precast.server.http import endpoint
from support.serving import HELLO, precast_under, serve_process, serve_scripted, wait_until

CHAT = "/v1/chat/completions"
HALF = b"POST /v1/completions HTTP/1.1\r\nHost: loc"


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port), 60)
    connection.sendall(data)
    return connection


def read_to_the_end(connection):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while more := connection.recv(2**20):
            data += more
    return data


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"], ids=["first", "second"])
def test_headers_that_trickle_have_one_deadline(scripted, monkeypatch, before):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.5)
    with connect(scripted, before) as connection:
        assert not before or connection.recv(4096).startswith(b"HTTP/1.1 200")
        connection.sendall(HALF)
        with pytest.raises(ConnectionError):
            wait_until(lambda: connection.sendall(b"a"), 30)


def test_silent_connection_is_closed_and_one_that_waits_for_its_answer_is_not(scripted, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.5)
    scripted.model.then = "wait"
    with scripted.begin(CHAT, {"messages": HELLO}):
        wait_until(lambda: scripted.model.running)
        with connect(scripted) as silent:
            assert read_to_the_end(silent) == b""
        assert scripted.model.running


def test_more_idle_connections_than_descriptors_shut_nobody_out(tiny_bundle, tmp_path):
    with (
        serve_process(tmp_path, tiny_bundle(), "--threads=1", command=precast_under(NOFILE=256)) as server,
        contextlib.ExitStack() as stack,
    ):
        idle = [stack.enter_context(connect(server, HALF * (at % 2))) for at in range(300)]
        assert server.http.get("/health", timeout=limits.HEADER_SECONDS / 2).status_code == 200
        assert server.post(CHAT, messages=HELLO, max_tokens=1)["choices"]
        assert read_to_the_end(idle[0]) == b""
        log = server.log.read_text()
        assert (log.count("connections is reached"), log.count("Traceback"), log.count("accepted")) == (1, 0, 0)

        # Nor do more requests than descriptors: the last are told to retry.
        stack.close()
        unsent = [stack.enter_context(server.begin(CHAT, headers="Content-Length: 9")) for _ in range(300)]
        assert unsent[-1].recv(4096).startswith(b"HTTP/1.1 429")
        assert server.http.get("/health").status_code == 200


def test_whole_reply_that_is_not_read_is_not_made_and_is_dropped(scripted, monkeypatch):
    async def read_body(*arguments, read=endpoint.Endpoint._read_body):
        # Only now, since it limits the reading of a body too.
        body = await read(*arguments)
        monkeypatch.setattr(limits, "STALL_SECONDS", 0.5)
        return body

    monkeypatch.setattr(endpoint.Endpoint, "_read_body", read_body)
    dropped = scripted.metric("precast_http_requests_total", status="499")
    body = {"content": "\x01" * 2**20, "with_pieces": True}
    tracemalloc.start()
    try:
        with scripted.begin("/tokenize", body) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
            tracemalloc.reset_peak()
            wait_until(lambda: scripted.metric("precast_http_requests_total", status="499") > dropped)
            # The reply is 26 MB. The body is 6, here and there.
            assert tracemalloc.get_traced_memory()[1] < 20e6
            assert not read_to_the_end(connection).endswith(b"\r\n0\r\n\r\n")
    finally:
        tracemalloc.stop()


def test_bodies_in_the_queue_are_limited_and_small_ones_still_pass(monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_BYTES", 2**20)
    large = {"messages": HELLO, "extra": "a" * 600_000}
    with serve_scripted() as server:
        server.model.then = "wait"
        with server.begin(CHAT, large):
            wait_until(lambda: server.model.running)
            assert server.http.post(CHAT, json=large).status_code == 429
            assert server.post(CHAT, messages=HELLO, max_tokens=1)
        wait_until(lambda: not server.model.running)
        assert server.post(CHAT, **large, max_tokens=1)


def test_stream_of_a_slow_prompt_gets_comments_which_clients_pass_over(scripted, monkeypatch):
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_SECONDS", 0.02)
    scripted.model.script, scripted.model.then = "", "wait"
    with scripted.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as response:
        lines = response.iter_lines()
        assert [next(lines) for _ in range(4)] == [": keep-alive", ""] * 2
        assert response.headers["content-type"].startswith("text/event-stream")

    scripted.model.script, scripted.model.then, scripted.model.delay = "Hi.", None, 0.1
    with scripted.openai.chat.completions.stream(model="m", messages=HELLO) as stream:
        assert stream.get_final_completion().choices[0].message.content == "Hi."
    with scripted.openai.responses.stream(model="m", input="a") as stream:
        assert stream.get_final_response().output_text == "Hi."
    with scripted.anthropic.messages.stream(model="m", messages=HELLO, max_tokens=9) as stream:
        assert stream.get_final_text() == "Hi."
    assert scripted.post(CHAT, messages=HELLO)["choices"][0]["message"]["content"] == "Hi."
