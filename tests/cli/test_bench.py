import contextlib
import http.server
import json
import re
import socket
import threading

import pytest
from click.testing import CliRunner

from precast.cli.benchmark.workloads import WORKLOADS, Timing
from precast.cli.main import main


def bench(bundle, *arguments):
    return CliRunner().invoke(main, ["bench", str(bundle), *arguments])


@contextlib.contextmanager
def other_server(most_tokens=10**9):
    """Yield the address of a minimal OpenAI-compatible server, and a list of the requests that it gets."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(json.dumps({"data": [{"id": "theirs"}]}) if self.path == "/v1/models" else "<html>")

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"key": self.headers["Authorization"]})
            count = min(most_tokens, body["max_tokens"])
            usage = {"completion_tokens": count, "prompt_tokens_details": {"cached_tokens": 8}}
            events = [{"choices": [{"text": "a"}]}] * count + [{"choices": [], "usage": usage}]
            self.reply("".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")

        def reply(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *arguments):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 32

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def test_figures_follow_from_timings():
    def figures(name, *timings):
        return [metric.measure(timings) for metric in WORKLOADS[name].metrics]

    assert figures("decode", Timing(10, 10.25, 12.25, 16, 101)) == [50, 250]
    assert figures("prefill", Timing(10, 12, 12, 512, 1)) == [256]
    assert figures("long", Timing(0, 7, 8, 4096, 32)) == [516, 31]
    assert figures("concurrent", Timing(1, 2, 4, 128, 64), Timing(2, 3, 5, 128, 64)) == [32]
    speed, delay = WORKLOADS["decode"].metrics
    assert speed.advantage(ours=100, theirs=50) == delay.advantage(ours=50, theirs=100) == 2


def test_another_server_gets_the_same_fresh_work(tiny_bundle):
    with other_server() as (url, requests):
        result = bench(tiny_bundle(), "--against", f"{url}/v1/", "--against-key", "secret", "--rounds", "2", "--json")
    report = json.loads(result.stdout)
    assert "Skipping the long workload" in result.stderr
    assert list(report["figures"]) == ["decode", "first_token", "prefill", "concurrent"]
    assert all(len(figure[side]["rounds"]) == 2 for figure in report["figures"].values() for side in ("ours", "theirs"))
    assert report["peak_memory_bytes"] > report["weight_bytes"]
    assert 0 < report["bandwidth_share"] < 1
    assert 0 < report["peak_share"] < 1
    assert len(report["warnings"]) == 3
    assert all(url in warning for warning in report["warnings"])
    work = [(len(request["prompt"]), request["max_tokens"]) for request in requests[2:]]
    assert work == [(16, 128), (512, 1), *[(128, 64)] * 16] * 2
    assert len({request["prompt"][0] for request in requests}) == len(requests)
    assert {(request["model"], request["key"]) for request in requests} == {("theirs", "Bearer secret")}


def test_the_table_has_the_chosen_workloads(tiny_bundle):
    table = bench(tiny_bundle(), "-w", "prefill", "--rounds", "1").stdout
    assert "Prefill of 512 tokens" in table
    assert "Peak memory" in table
    assert "Decode" not in table


def test_a_profile_splits_each_phase(tiny_bundle):
    prefill, decode = json.loads(bench(tiny_bundle(), "--profile", "-w", "decode", "--json").stdout)["profiles"]
    assert [(each["phase"], each["steps"]) for each in (prefill, decode)] == [("prefill", 1), ("decode", 127)]
    assert 0 < decode["python_seconds"] < decode["seconds"]
    assert any("attention" in name for name in decode["kernel_seconds"])
    assert min(decode["speed_ups"]["64"].values()) == 1 < max(decode["speed_ups"]["64"].values())
    assert all(1 <= each <= 16 for each in prefill["speed_ups"]["16"].values())
    assert "Python" in bench(tiny_bundle(), "--profile", "-w", "prefill").stdout


def test_a_server_that_does_less_work_is_refused(tiny_bundle):
    with other_server(most_tokens=20) as (url, _):
        result = bench(tiny_bundle(), "--against", url, "-w", "decode")
    assert result.exit_code == 1
    assert "wrote 20 tokens of the 128" in result.stderr


def test_an_address_that_is_no_such_server_is_refused(tiny_bundle):
    with socket.socket() as deaf, other_server() as (url, _):
        deaf.bind(("127.0.0.1", 0))
        for address, message in [
            (f"http://127.0.0.1:{deaf.getsockname()[1]}", "Cannot talk to"),
            (f"{url}/elsewhere", "as OpenAI's API does"),
            (url.removeprefix("http://"), "not a server's address"),
        ]:
            result = bench(tiny_bundle(), "--against", address)
            assert result.exit_code == 1
            assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"), [(["-w", "long"], "4128.*1024"), (["--max-batch-tokens", "9999"], "not start.*9999")]
)
def test_work_that_cannot_run_is_refused(tiny_bundle, arguments, message):
    assert re.search(f"Error: .*{message}", bench(tiny_bundle(), *arguments).stderr)
