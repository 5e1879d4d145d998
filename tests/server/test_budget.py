"""The worst requests, against a real server that has 3 GB of address space and a minute of CPU time."""

import json
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from precast.server import limits
from support.commands import PRECAST, run
from support.serving import HELLO, precast_under, precast_with_step, serve_process, wait_until
from support.worst_cases import CHAT, COMPLETIONS, cases, names, said

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The caps and the figures of memory are Linux's.")

CASES = cases(vocabulary=301)
ROWS = ["logit-bias", "logprobs", "logprobs-past", "tokenize-digits", "prompt-dashes"]
ROWS += ["regex-long", "regex-nested", "tool-huge"]
LOOPS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
TEMPLATE = (
    "{% if messages[0].content == 'loop' %}" + LOOPS + "{% endif %}"
    "{% if messages[0].content == 'write' %}{% for i in range(90000) %}{{ 'x' * 1000 }}{% endfor %}{% endif %}"
    "{% for message in messages %}{{ message.content }}{% endfor %}"
)


@pytest.fixture(scope="module")
def capped(tiny_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("capped")
    (folder / "template.jinja").write_text(TEMPLATE)
    bundle, command = tiny_bundle(max_position_embeddings=8192), precast_under(AS=3 * 2**30, CPU=60)
    flags = ["--threads=1", "--kv-cache-tokens=65536", f"--chat-template={folder / 'template.jinja'}"]
    with serve_process(folder, bundle, *flags, command=command) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


def megabytes(server, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1000


def cpu_seconds(server):
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / 100


@pytest.mark.parametrize("name", ROWS)
def test_worst_case_is_answered_within_bounds_and_its_memory_returns(capped, name):
    case, before, started = CASES[name], megabytes(capped, "VmRSS"), cpu_seconds(capped)
    Path(f"/proc/{capped.process.pid}/clear_refs").write_text("5")
    with ThreadPoolExecutor() as pool:
        responses = list(pool.map(lambda body: capped.http.post(case.path, content=body), [case.body()] * case.copies))
    assert {response.status_code for response in responses} <= set(case.statuses), responses[0].text[:500]
    assert cpu_seconds(capped) - started < 10
    assert megabytes(capped, "VmHWM") < 600
    wait_until(lambda: megabytes(capped, "VmRSS") < before + 60, 20)
    assert capped.post(COMPLETIONS, prompt="a", regex="a")["choices"][0]["text"] == "a"


@pytest.mark.parametrize("content", ["loop", "write"])
def test_template_that_runs_away_fails_its_request_by_name(capped, content):
    response = capped.http.post(CHAT, json=said(content))
    assert response.status_code == 400
    assert re.search("chat template .* past its limit", response.text)
    assert capped.post(CHAT, messages=HELLO, max_tokens=1)


def test_template_that_always_runs_away_is_refused_at_start_up(tmp_path):
    (tmp_path / "endless.jinja").write_text("{{ messages }}" + LOOPS)
    result = run(*PRECAST, "serve", "./no-such-model", "--port=0", "--chat-template=endless.jinja", cwd=tmp_path)
    assert result.returncode == 2
    assert re.search(r"endless\.jinja.*past its limit", result.stderr)


@pytest.mark.parametrize("crowd", [{"prompt": "a", "n": 128}, {"prompt": names(256)}], ids=["choices", "prompts"])
def test_small_request_starts_before_any_answer_of_a_large_one_ends(capped, crowd):
    start = capped.metric("precast_generated_tokens_total")
    with capped.begin(COMPLETIONS, crowd | {"max_tokens": 400, "ignore_eos": True}):
        wait_until(lambda: capped.metric("precast_generated_tokens_total") > start + 256)
        capped.post(COMPLETIONS, prompt="b", max_tokens=1)
        assert capped.metric("precast_generated_tokens_total") - start < 128 * 200
    wait_until(lambda: capped.metric("precast_requests_running") == 0)


def test_limits_are_true_from_both_sides(scripted, monkeypatch):
    for name, limit in {"TEXT_TOKENS": 50, "TEXT_CHARACTERS": 100, "GENERATED_LOGPROBS": 60, "MESSAGES": 9}.items():
        monkeypatch.setattr(limits, name, limit)
    scripted.model.script = "x" * 40
    the = scripted.model.tokenizer.encode(" the")
    sized = [
        ("/tokenize", 50, lambda size: {"content": "x" * size}),
        ("/apply-template", 9, lambda size: {"messages": HELLO * size}),
        ("/detokenize", 50, lambda size: {"tokens": [50] * size}),
        ("/detokenize", 25, lambda size: {"tokens": the * size}),
        (COMPLETIONS, 50, lambda size: {"prompt": "x" * size, "echo": True, "n": 2}),
        (COMPLETIONS, 10, lambda size: {"prompt": "a", "n": 2, "logprobs": 2, "max_tokens": size}),
        (COMPLETIONS, 10, lambda size: {"prompt": "a", "n": 2, "logprobs": 2, "max_tokens": size, "ignore_eos": True}),
        (COMPLETIONS, limits.CHOICES, lambda size: {"prompt": "a", "n": size, "max_tokens": 1}),
        (COMPLETIONS, limits.ANSWERS, lambda size: {"prompt": ["a"] * size, "max_tokens": 1}),
        (COMPLETIONS, limits.STOP_STRINGS, lambda size: {"prompt": "a", "stop": names(size)}),
        (COMPLETIONS, limits.STOP_CHARACTERS, lambda size: {"prompt": "a", "stop": "é" * size}),
        (COMPLETIONS, limits.TOP_LOGPROBS, lambda size: {"prompt": "a", "logprobs": size, "max_tokens": 1}),
        (COMPLETIONS, 1024, lambda size: {"prompt": "a", "cache_salt": "é" * size}),
        (COMPLETIONS, limits.BRACKETS, lambda size: {"prompt": "a", "extra": "[" * (size - 1)}),
        (COMPLETIONS, limits.FIELDS, lambda size: {"prompt": 'a": b:', "extra": [{"\\": 0}] * (size - 2)}),
        (COMPLETIONS, limits.BODY_BYTES, lambda size: {"prompt": "a", "extra": "a" * (size - 28)}),
        (
            "/apply-template",
            limits.TOOLS,
            lambda size: {"messages": HELLO, "tools": [{"function": {"name": name}} for name in names(size)]},
        ),
    ]
    for path, limit, body in sized:
        within, past = (scripted.http.post(path, content=json.dumps(body(size))) for size in (limit, limit + 1))
        assert within.status_code == 200, (limit, within.text)
        assert past.status_code in (400, 413) and re.search("limit of|<=", past.text), (limit, past.text[:200])


def test_step_that_never_ends_fails_health_and_does_not_outlive_sigterm(tiny_bundle, tmp_path):
    stuck = precast_with_step(
        "import precast.server.local as local; local.STALLED_STEP_SECONDS = 0.1; "
        "time.sleep(3600 * (self.generated_tokens > 0))"
    )
    with (
        serve_process(tmp_path, tiny_bundle(), "--grace-period=0", command=stuck) as server,
        server.begin(COMPLETIONS, {"prompt": "a", "ignore_eos": True}) as connection,
    ):
        wait_until(lambda: server.http.get("/health").status_code == 503)
        server.process.send_signal(signal.SIGTERM)
        assert connection.recv(4096).startswith(b"HTTP/1.1 503")
        assert server.process.wait(60) == 0
        assert "abandoned" in server.log.read_text()
