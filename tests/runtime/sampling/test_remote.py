"""Grammars in their own processes, under a real engine. `test_capped` runs it with limited memory and time."""

import contextlib
import json
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat import schemas
from precast.runtime.engine.engine import Engine
from precast.runtime.errors import RequestError
from precast.runtime.request import Constraint, Sampling
from precast.runtime.sampling import remote
from precast.runtime.settings import EngineSettings
from support.commands import children_of
from support.fake_model import bits, request_for

TOWER = "((a{1000}){1000}){1000}"
COSTLY = "(a{1000}){100}"
"""It needs more than a trial allows, and less than the whole budget."""
DOUBLINGS = "".join(f"x{level}: x{level + 1} x{level + 1}\n" for level in range(40))


def constrained(grammar, **fields):
    fields = {"sampling": Sampling(), "ignore_eos": False, "max_tokens": 40} | fields
    return request_for([5, 6], constraint=Constraint(grammar=grammar), **fields)


def matching(regex, **fields):
    return constrained(schemas.regex_grammar(regex), **fields)


def ask(engine, request):
    return list(engine.generate_blocking(request))


def text(engine, events):
    return engine.tokenizer.decode(event.token for event in events if event.finish != "stop")


def submit(engine, requests):
    """Return a queue of each request's index with each of its results, and the functions that cancel them."""
    results = queue.SimpleQueue()
    return results, [engine.submit(each, lambda got, at=at: results.put((at, got))) for at, each in enumerate(requests)]


def endings(results, count):
    """Yield the last result of each request, with its index, in the order in which they come."""
    while count:
        index, result = results.get(timeout=120)
        if isinstance(result, Exception) or result.finish:
            count -= 1
            yield index, result


def workers(engine):
    """The ids of the processes that hold a grammar."""
    forker = engine._grammars._forker._process
    return children_of(forker.pid) if forker else []


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def costly_choices_harm_no_one(engine):
    usual = bits(ask(engine, matching("[a-z]{20}")))
    costly = [matching("[0-9]{2}A{50000}", call=1, choice=choice, max_tokens=4) for choice in range(128)]
    results, _ = submit(engine, costly)
    assert bits(ask(engine, matching("[a-z]{20}"))) == usual
    assert len(workers(engine)) <= 2
    assert {result.finish for _, result in endings(results, 128)} == {"length"}


def no_grammar_waits_behind_a_costly_one(engine):
    requests = [*(matching(TOWER, call=1, choice=choice) for choice in range(8)), matching("a")]
    ended = list(endings(submit(engine, requests)[0], 9))
    assert (ended[0][0], ended[0][1].finish) == (8, "stop")
    assert all(isinstance(result, RequestError) for _, result in ended[1:])


def a_grammar_that_turns_costly_fails_its_own_request(engine):
    # llguidance writes out all the text that is forced, with no limit of its own.
    events = []
    with pytest.raises(RequestError, match="processor time"):
        events.extend(engine.generate_blocking(constrained(f'start: /[0-9]{{5}}/ /[a-z]/ x0\n{DOUBLINGS}x40: "a"')))
    assert len(events) >= 5


def play(bundle, scene):
    resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9, 3 * 10**9))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    engine = Engine(Bundle.open(bundle), EngineSettings(threads=1, kv_cache_tokens=4096))
    globals()[scene](engine)
    wait_until(lambda: not workers(engine))
    assert text(engine, ask(engine, matching("abc"))) == "abc"
    # VmHWM, since `ru_maxrss` starts at the parent's.
    assert int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) < 250_000


@pytest.mark.parametrize(
    "scene",
    [
        costly_choices_harm_no_one,
        no_grammar_waits_behind_a_costly_one,
        a_grammar_that_turns_costly_fails_its_own_request,
    ],
)
def test_capped(tiny_bundle, scene):
    program = "import runpy, sys; runpy.run_path(sys.argv[1])['play'](*sys.argv[2:])"
    subprocess.run(
        [sys.executable, "-c", program, __file__, tiny_bundle(), scene.__name__],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
        timeout=300,
    )


@pytest.fixture(scope="module")
def engine(tiny_bundle):
    with contextlib.closing(Engine(Bundle.open(tiny_bundle()), EngineSettings(threads=1))) as engine:
        yield engine


@pytest.fixture(autouse=True)
def no_process_is_left(request):
    engine = request.getfixturevalue("engine") if "engine" in request.fixturenames else None
    yield
    wait_until(lambda: not (engine and workers(engine)))


def test_a_stalled_grammar_holds_up_no_one_and_keeps_its_bits(engine):
    slow, others = matching("(ab|[c-z]){900}", max_tokens=300), [request_for([7]), matching("[0-9]{9}")]
    alone = [bits(ask(engine, request)) for request in (slow, *others)]
    wait_until(lambda: not workers(engine))
    events, stopped = queue.SimpleQueue(), []

    def stall_at_the_first_token(event):
        if not stopped:
            stopped.extend(workers(engine))
            os.kill(stopped[0], signal.SIGSTOP)
        events.put(event)

    engine.submit(slow, stall_at_the_first_token)
    wait_until(lambda: not events.empty())
    assert [bits(ask(engine, request)) for request in others] == alone[1:]
    assert events.qsize() < 10
    os.kill(stopped[0], signal.SIGCONT)
    assert bits([events.get(timeout=60) for _ in alone[0]]) == alone[0]


def test_choices_share_one_process_and_get_what_they_would_alone(engine):
    requests = [matching("[a-z]{50}", call=1, choice=choice) for choice in range(6)]
    guides = [engine._grammars.open(request) for request in requests]
    assert all(guide.allowed().any() for guide in guides)
    assert len(workers(engine)) == 1
    together = dict(endings(submit(engine, requests)[0], 6))
    for guide in guides:
        guide.close()
    assert bits(map(together.get, range(6))) == bits(ask(engine, replace(each, call=None))[-1] for each in requests)


def test_a_hang_up_ends_the_work_on_a_grammar(engine):
    results, (cancel,) = submit(engine, [matching(TOWER)])
    wait_until(lambda: workers(engine))
    cancel()
    wait_until(lambda: not workers(engine))
    assert results.empty()


def test_a_grammar_whose_process_dies_fails_its_own_request(engine):
    def abort_at_the_first_token(event):
        if not killed:
            killed.extend(workers(engine))
            os.kill(killed[0], signal.SIGKILL)
        results.put((0, event))

    results, killed = queue.SimpleQueue(), []
    engine.submit(matching("[a-z]{50}"), abort_at_the_first_token)
    ((_, error),) = endings(results, 1)
    assert isinstance(error, RequestError)
    assert text(engine, ask(engine, matching("abc"))) == "abc"


def test_calls_past_the_number_of_processes_take_turns(engine, monkeypatch):
    monkeypatch.setattr(remote, "MOST_WORKERS", 1)
    results, cancels = submit(engine, [matching("[a-z]{5}", call=call) for call in range(4)])
    cancels[2]()
    assert [index for index, _ in endings(results, 3)] == [0, 1, 3]


def test_costly_grammars_take_turns_and_a_cheap_one_needs_none(engine, monkeypatch):
    monkeypatch.setattr(engine._grammars, "costly_turns", turns := mock.MagicMock(wraps=threading.Semaphore(0)))
    turns.__enter__ = lambda _: turns.acquire()
    turns.__exit__ = lambda *_: turns.release()
    results, _ = submit(engine, [matching(TOWER, call=1), matching(COSTLY, call=2, max_tokens=3)])
    wait_until(lambda: turns.acquire.call_count == 2)
    assert text(engine, ask(engine, matching("abc"))) == "abc"
    assert results.empty()
    turns.release()
    ended = dict(endings(results, 2))
    assert (type(ended[0]), ended[1].finish) == (RequestError, "length")


def test_a_trial_that_runs_short_of_memory_neither_hangs_nor_refuses(tiny_bundle, monkeypatch):
    monkeypatch.setenv("RUST_BACKTRACE", "1")
    chain = {"$defs": {at: {"$ref": f"#/$defs/{at + 1}"} for at in range(12_000)}, "$ref": "#/$defs/0"}
    with contextlib.closing(Engine(Bundle.open(tiny_bundle()), EngineSettings(threads=1))) as fresh:
        # One of these sizes runs out where llguidance catches it.
        for size in range(16, 40, 3):
            assert len(ask(fresh, matching(f"(a{{1000}}){{{size}}}", max_tokens=1))) == 1
        ((_, error),) = endings(submit(fresh, [constrained(schemas.schema_grammar(chain))])[0], 1)
    assert "12000" in str(error)


def test_a_requests_own_stop_token_may_end_only_a_whole_answer(engine):
    (stop,) = engine.tokenizer.encode("<|im_start|>", add_special_tokens=False)
    events = ask(engine, matching("abc", stop_token_ids=(stop,), sampling=Sampling(logit_bias={stop: 100})))
    assert (text(engine, events), events[-1].token) == ("abc", stop)


@pytest.mark.parametrize("count", [500, 1000])
def test_schemas_with_many_optional_properties_work(engine, count):
    properties = {f"p{index}": {"type": "boolean"} for index in range(count)}
    grammar = schemas.schema_grammar({"type": "object", "properties": properties, "additionalProperties": False})
    (closing,) = engine.tokenizer.encode("}", add_special_tokens=False)
    sampling = Sampling(logit_bias={closing: -100})
    value = json.loads(text(engine, ask(engine, constrained(grammar, sampling=sampling, max_tokens=900))))
    assert value
    assert value.keys() <= properties.keys()
