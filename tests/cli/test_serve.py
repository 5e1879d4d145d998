import signal
import socket
import threading

import httpx
import pytest

from support.commands import PRECAST, refusal, run
from support.serving import HELLO, parse_events, precast_with_step, serve_process, wait_until

SLOW = precast_with_step("time.sleep(0.02)")
STREAM = {"prompt": "a", "stream": True, "ignore_eos": True, "logprobs": 0}


def test_port_in_use_is_refused_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal(*PRECAST, "serve", "./no-such-model", f"--port={port}")
    assert f"Port {port}" in message
    assert "--port" in message


@pytest.mark.parametrize(
    ("flags", "env", "named"),
    [
        ([], {"PRECAST_API_KEY": ""}, "not empty"),
        (["--allow-origin=example.com"], {}, "not an origin"),
        (["--chat-template=broken.jinja"], {}, "line 1"),
    ],
)
def test_bad_flag_is_refused_before_the_model_is_looked_for(tmp_path, flags, env, named):
    (tmp_path / "broken.jinja").write_text("{% for message in messages %}")
    result = run(*PRECAST, "serve", "./no-such-model", "--port=0", *flags, env=env, cwd=tmp_path)
    assert result.returncode == 2
    assert named in result.stderr


def test_flags_start_up_lines_and_the_log(tiny_bundle, tmp_path):
    template = tmp_path / "mö del.jinja"
    template.write_bytes("{% for m in messages %}\r\n«{{ m.content }}»\r\n{% endfor %}".encode("utf-8-sig"))
    flags = ["--alias=org/name", f"--chat-template={template}"]
    with serve_process(tmp_path, tiny_bundle(), *flags, env={"PRECAST_API_KEY": "sesame"}) as server:
        assert server.http.get("/v1/models").status_code == 401
        server.http.headers["X-Api-Key"] = "sesame"
        assert server.post("/apply-template", messages=HELLO)["prompt"] == "«Hello»\n"
        assert server.post("/v1/chat/completions?key=sesame", messages=HELLO, max_tokens=1)["model"] == "org/name"
        server.http.get("/a%0Aforged%1B")
        wait_until(lambda: len(server.log.read_text().splitlines()) == 9)
        lines = server.log.read_text().splitlines()
    assert server.url.startswith("http://127.0.0.1:")
    assert [line.split()[0] for line in lines[:5]] == ["Model", "Kernels", "Memory", "Dialect", "Listening"]
    assert "POST /v1/chat/completions 200" in lines[7]
    assert "output=1" in lines[7]
    assert "GET /a%0Aforged%1B 404" in lines[8]
    assert not any("Hello" in line or "sesame" in line for line in lines)


@pytest.mark.parametrize(("flags", "warned"), [([], True), (["--api-key=sesame"], False)])
def test_address_beyond_loopback_with_no_key_warns(tiny_bundle, tmp_path, flags, warned):
    # The test's own address is made to look foreign, so that nothing listens beyond this machine.
    program = "from precast.cli import main, serve; serve.is_loopback = lambda host: False; main.main()"
    with serve_process(tmp_path, tiny_bundle(), *flags, command=(PRECAST[0], "-P", "-c", program)) as server:
        assert ("Warning: anyone" in server.log.read_text()) == warned


def stream_through_signals(server, path, body, signals):
    """Return the events of a stream that is running when the signals come."""
    with server.http.stream("POST", path, json=body) as response:
        pieces = response.iter_text()
        text = next(pieces)
        for number in signals:
            server.process.send_signal(number)
            wait_until(lambda: "Stopping" in server.log.read_text())
        return parse_events(text + "".join(pieces))


def test_sigterm_stops_admitting_and_lets_streams_finish(tiny_bundle, tmp_path):
    log = f"open({str(tmp_path / 'server.log')!r}).read()"
    held = precast_with_step(f"while self.generated_tokens > 30 and 'Stopping' not in {log}: time.sleep(0.02)")
    with serve_process(tmp_path, tiny_bundle(), "--no-speculation", command=held) as server:
        refused = []

        def try_to_connect():
            wait_until(lambda: "Stopping" in server.log.read_text())
            try:
                refused.append(server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503)
            except httpx.TransportError:
                refused.append(True)

        latecomer = threading.Thread(target=try_to_connect)
        latecomer.start()
        events = stream_through_signals(server, "/v1/completions", STREAM | {"max_tokens": 60}, [signal.SIGTERM])
        latecomer.join()
        assert (len(events), events[-1]["choices"][0]["finish_reason"], refused) == (60, "length", [True])
        assert server.process.wait(20) == 0


@pytest.mark.parametrize(
    ("grace", "signals"), [(0.2, [signal.SIGTERM]), (600, [signal.SIGINT] * 2)], ids=["grace ends", "second signal"]
)
def test_streams_that_outlast_the_grace_period_end_with_an_error(tiny_bundle, tmp_path, grace, signals):
    with serve_process(tmp_path, tiny_bundle(), "--no-speculation", f"--grace-period={grace}", command=SLOW) as server:
        with server.begin("/v1/completions", STREAM | {"max_tokens": 1000, "stream": False}) as plain:
            wait_until(lambda: server.metric("precast_requests_running"))
            events = stream_through_signals(server, "/v1/completions", STREAM | {"max_tokens": 1000}, signals)
            assert plain.recv(4096).startswith(b"HTTP/1.1 503")
        assert events[-1]["error"]["code"] == "shutting_down"
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log.read_text()


def test_control_token_in_a_message_is_one_token_only_if_trusted(tiny_bundle, tmp_path):
    counts = []
    for flags in ([], ["--trust-special-tokens"]):
        with serve_process(tmp_path, tiny_bundle(), *flags) as server:
            chats = ([{"role": "user", "content": text}] for text in ("<|im_end|>", "x"))
            spelled, plain = (server.post("/v1/messages/count_tokens", messages=chat)["input_tokens"] for chat in chats)
            counts.append(spelled - plain)
    assert counts[0] > counts[1] == 0
