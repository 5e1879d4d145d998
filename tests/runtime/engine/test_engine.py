import asyncio
import contextlib
import queue
import threading
import time

import numpy as np
import pytest

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.engine.engine import Engine, EngineSettings
from precast.runtime.errors import ContextLengthError, GenerationError, RequestError, SettingsError
from precast.runtime.request import Sampling
from support.fake_model import bits, request_for, tokens_from


@pytest.fixture
def start(tiny_bundle):
    with contextlib.ExitStack() as engines:

        def start(bundle=None, **settings):
            engine = Engine(Bundle.open(bundle or tiny_bundle()), EngineSettings(**settings))
            return engines.enter_context(contextlib.closing(engine))

        yield start


def ask(engine, request):
    return list(engine.generate_blocking(request))


async def collect(engine, request):
    return [event async for event in engine.generate(request)]


def ask_together(engine, requests):
    async def gather():
        return await asyncio.gather(*(collect(engine, request) for request in requests), return_exceptions=True)

    return asyncio.run(gather())


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Turnstile:
    """Stops an engine at the start of each step's kernels, until it is let through."""

    def __init__(self, engine):
        self.arrived = 0
        self._passes = threading.Semaphore(0)
        program = engine.core.executor.program
        step = program.step

        def wait_and_step(*arguments):
            self.arrived += 1
            self._passes.acquire(timeout=30)
            return step(*arguments)

        program.step = wait_and_step

    def allow(self, steps=1):
        self._passes.release(steps)


def test_asking_again_and_after_a_cancel_gives_the_same_bits_and_returns_every_page(start):
    engine = start()
    request = request_for(tokens_from(0, 50), max_tokens=300)
    first, second = ask(engine, request), ask(engine, request)
    with contextlib.closing(engine.generate_blocking(request)) as events:
        next(events)
    fourth = ask(engine, request)
    assert bits(first) == bits(second) == bits(fourth)
    assert [events[0].cached_tokens for events in (first, second, fourth)] == [0, 48, 48]
    assert len({event.logprob.value for event in first}) > 100
    assert engine.stats().pages_in_use == 0


def test_a_prompt_of_whole_pages_gives_the_same_bits_twice(start):
    engine = start()
    first, second = (ask(engine, request_for(tokens_from(0, 64))) for _ in range(2))
    assert bits(first) == bits(second)
    assert second[0].cached_tokens == 48


def test_an_odd_vocabulary_and_quantized_weights_give_each_of_a_batch_its_lone_bits(start, tiny_bundle):
    bundle = tiny_bundle(quant="q4", vocab_size=32_002)
    # More requests than the head takes at once.
    requests = [
        request_for(tokens_from(seed, 3 + seed), sampling=Sampling(temperature=seed % 2), seed=seed)
        for seed in range(35)
    ]
    together, engine = ask_together(start(bundle), requests), start(bundle)
    assert list(map(bits, together)) == [bits(ask(engine, request)) for request in requests]
    tokens = {event.token for events in together for event in events}
    assert len(tokens) > 20
    assert max(tokens) < engine.tokenizer.size


def test_requests_that_do_not_fit_together_finish_with_their_usual_bits(start):
    small, roomy = start(kv_cache_tokens=128), start()
    requests = [request_for(tokens_from(seed, 20), sampling=Sampling(), seed=7, max_tokens=100) for seed in range(5)]
    assert list(map(bits, ask_together(small, requests))) == [bits(ask(roomy, request)) for request in requests]
    assert small.stats().preemptions


def test_choices_differ_and_share_their_prompt(start):
    engine = start()
    choices = [request_for(tokens_from(0, 100), sampling=Sampling(), choice=choice) for choice in range(4)]
    answers = ask_together(engine, choices)
    assert len({tuple(event.token for event in events) for events in answers}) == 4
    assert [events[0].cached_tokens for events in answers] == [0, 96, 96, 96]


def test_a_prompt_at_the_edge_of_the_context(start):
    engine = start(max_context=100)
    (event,) = ask(engine, request_for([5] * 99))
    assert event.finish == "length"
    for length in (100, 101):
        with pytest.raises(ContextLengthError, match=f"{length} tokens.* 100"):
            ask(engine, request_for([5] * length))
    (scored,) = ask(engine, request_for([5] * 100, max_tokens=0, score_prompt=True))
    assert len(scored.prompt_logprobs) == 99


@pytest.mark.parametrize(
    ("prompt", "fields", "name"),
    [
        ([], {}, "prompt"),
        ([1, 301], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([1.0], {}, "prompt"),
        ([1], {"generated": (2**40,)}, "generated"),
        ([1], {"sampling": Sampling(logit_bias={301: 1})}, "logit_bias"),
        ([1], {"max_tokens": -1}, "max_tokens"),
        ([1], {"logprobs": 65}, "logprobs"),
        ([1], {"seed": 2**64}, "seed"),
    ],
)
def test_a_bad_request_is_refused_by_name(start, prompt, fields, name):
    with pytest.raises(RequestError, match=name) as refusal:
        ask(start(), request_for(prompt, **fields))
    assert refusal.value.field == name


@pytest.mark.parametrize("steps", [None, 1, 5], ids=["queued", "in prefill", "in decode"])
def test_cancelling_a_task_stops_its_work_within_a_step(start, steps):
    engine = start(max_batch_tokens=32, kv_cache_tokens=256, speculation=False)
    turnstile = Turnstile(engine)
    # This one fills the cache, so that the other must wait.
    cancel_other = engine.submit(request_for([7] * 250), lambda result: None) if steps is None else None

    async def hang_up():
        task = asyncio.create_task(collect(engine, request_for(tokens_from(0, 100), max_tokens=100)))
        await asyncio.sleep(0)
        turnstile.allow(steps or 1)
        wait_until(lambda: turnstile.arrived == (steps or 1) + 1)
        assert (engine.stats().running, engine.stats().waiting) == (1, steps is None)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(hang_up())
    if cancel_other:
        cancel_other()
    arrived = turnstile.arrived
    turnstile.allow()
    wait_until(lambda: not engine.core.busy and engine.stats().pages_in_use == 0)
    assert turnstile.arrived == arrived
    assert engine.stats().waiting == 0


def test_a_reader_that_stops_holds_up_nobody(start):
    engine = start(kv_cache_tokens=128)
    request = request_for([1, 2, 3], max_tokens=None)
    stalled = engine.generate_blocking(request)
    first = next(stalled)
    assert bits(ask(engine, request)) == bits([first, *stalled])


def test_a_request_whose_event_loop_has_closed_is_dropped(start):
    engine = start(speculation=False)
    turnstile = Turnstile(engine)
    events = engine.generate(request_for([1], max_tokens=None))
    turnstile.allow()
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(anext(events))
    turnstile.allow(5)
    wait_until(lambda: not engine.core.busy)
    assert engine.healthy
    assert engine.stats().generated_tokens == 2


def test_a_damaged_page_fails_its_request_once_and_no_other(start):
    engine = start()
    victim, neighbour = request_for(tokens_from(0, 40)), request_for(tokens_from(1, 40))
    expected = [bits(ask(start(), request)) for request in (victim, neighbour)]
    ask(engine, victim)
    engine.core.executor.program.pools[0][1] = np.uint8(0xFF)
    error, events = ask_together(engine, [victim, neighbour])
    assert isinstance(error, GenerationError)
    assert "non-finite" in str(error)
    assert [bits(ask(engine, victim)), bits(events)] == expected


def test_when_the_engine_dies_every_request_gets_an_error(start):
    engine = start(max_batch_tokens=1)
    turnstile, results = Turnstile(engine), queue.SimpleQueue()
    engine.core.scheduler.commit = None
    for _ in range(5):
        engine.submit(request_for([1, 2, 3]), results.put)
    assert engine.healthy
    turnstile.allow()
    assert all("must be restarted" in str(results.get(timeout=30)) for _ in range(5))
    assert not engine.healthy
    with pytest.raises(GenerationError, match="must be restarted"):
        ask(engine, request_for([1]))


def test_start_up_says_what_was_chosen(start):
    text = "\n".join(start(kv_cache_tokens=256, threads=3, cache_reuse=32).describe())
    for fact in ("context of 256 tokens (of 1,024", "3 threads", "256 cached tokens in f16", "approximate"):
        assert fact in text


def test_a_draft_model_with_other_tokens_is_refused(start, tiny_bundle):
    with pytest.raises(SettingsError, match="tokenizers differ"):
        start(draft=tiny_bundle(vocab_size=280))
