import gc
import sys

import pytest

from precast.runtime.cache.full import FullManager
from precast.runtime.cache.groups import Cache
from precast.runtime.cache.sequence import Batch, Chunk, Sequence
from precast.runtime.cache.sizing import Capacity
from precast.runtime.engine.pacing import LEAST_COST, STEP_SECONDS, Pacer
from precast.runtime.engine.scheduler import Scheduler
from support.fake_model import request_for, tokens_from

CONTEXT = 8192


class Driver:
    """Plays the model's part, and always answers with token 9."""

    def __init__(self, pages=64, step_tokens=64, step_sequences=8, allowance=1e9):
        capacity = Capacity(
            context=CONTEXT,
            managers=[FullManager(page_tokens=16, page_bytes=1, window=None, step_tokens=step_tokens, pages=pages)],
            weight_bytes=1,
            step_tokens=step_tokens,
            step_sequences=step_sequences,
        )
        pacer = Pacer(doubling_position=1000)
        pacer.allowance = allowance
        self.scheduler = Scheduler(Cache(capacity.managers), capacity, pacer)
        self.pool = self.scheduler.cache.pool
        self.finished = []

    def add(self, prompt, **fields):
        sequence = Sequence(request_for(prompt, **fields), CONTEXT)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        chunks = self.scheduler.schedule().chunks
        assert chunks
        for chunk in chunks:
            if chunk.samples:
                chunk.sequence.tokens.append(9)
            self.scheduler.commit(chunk)
            if len(chunk.sequence.tokens) == chunk.sequence.limit:
                self.scheduler.remove(chunk.sequence)
                self.finished.append(chunk.sequence)
        return {chunk.sequence: chunk.stop - chunk.start for chunk in chunks}

    def finish(self):
        """Return the tokens that were computed."""
        computed = 0
        while self.scheduler.running or self.scheduler.waiting:
            computed += sum(self.step().values())
        return computed

    def cached(self, prompt, **fields):
        sequence = self.add(prompt, **{"max_tokens": 1} | fields)
        self.finish()
        return sequence.cached_tokens


def test_a_long_prompt_is_cut_to_the_budget():
    driver = Driver()
    sequence = driver.add(tokens_from(0, 150))
    assert [driver.step()[sequence] for _ in range(5)] == [64, 64, 22, 1, 1]


def test_decoding_requests_run_in_every_step_of_a_long_prefill():
    driver = Driver()
    stream = driver.add([1, 2], max_tokens=50)
    driver.step()
    long = driver.add(tokens_from(0, 400))
    assert [driver.step() for _ in range(3)] == [{stream: 1, long: 63}] * 3


def test_a_prefill_is_paced_only_while_something_streams():
    driver = Driver(pages=512, step_tokens=512, allowance=200)
    long = driver.add(tokens_from(0, 7000))
    assert driver.step() == {long: 512}
    stream = driver.add([1, 2], max_tokens=500)
    assert sum(driver.step().values()) == 512
    sizes = []
    while long.pending > 512:
        step = driver.step()
        assert step[stream] == 1
        sizes.append(step[long])
    # Attention makes a token at position 1,000 cost two, and one at 6,500 seven and a half.
    assert sizes[0] == pytest.approx(200 / 2, abs=4)
    assert sizes[-1] == pytest.approx(200 / 7.5, abs=2)


def test_the_pacer_slows_at_once_and_recovers_gradually():
    pacer = Pacer(doubling_position=1e9)
    batch = Batch([Chunk(None, 0, 100)])
    for _ in range(20):
        pacer.record(batch, STEP_SECONDS / 2)
    assert pacer.allowance == pytest.approx(200)
    pacer.record(batch, STEP_SECONDS * 2)
    assert pacer.allowance == pytest.approx(50)
    pacer.record(batch, STEP_SECONDS / 2)
    assert pacer.allowance == pytest.approx(125)


def test_a_prompt_advances_on_the_slowest_machine():
    driver = Driver(allowance=0.01)
    driver.add([1, 2], max_tokens=50)
    driver.step()
    long = driver.add(tokens_from(0, 400))
    assert driver.step()[long] == LEAST_COST


def test_a_short_prompt_does_not_wait_for_a_long_one():
    driver = Driver()
    long = driver.add(tokens_from(0, 800))
    driver.step()
    short = driver.add(tokens_from(1, 20))
    assert driver.step() == {long: 44, short: 20}


def test_short_prompts_cannot_starve_a_long_one():
    driver = Driver(pages=200)
    long = driver.add(tokens_from(0, 640), max_tokens=1)
    for step in range(20):
        for index in range(3):
            driver.add(tokens_from(100 + 3 * step + index, 30), max_tokens=1)
        driver.step()
    assert long in driver.finished


def test_small_requests_cannot_keep_a_large_one_out_of_the_cache():
    driver = Driver(pages=8)
    driver.add(tokens_from(0, 10), max_tokens=10)
    large = driver.add(tokens_from(1, 120), max_tokens=8)
    for step in range(20):
        driver.add(tokens_from(2 + step, 10), max_tokens=10)
        driver.step()
    assert driver.finished[1] is large


def test_the_youngest_is_preempted_and_all_finish():
    driver = Driver(pages=6)
    requests = [driver.add(tokens_from(seed, 10), max_tokens=80) for seed in range(3)]
    while requests[0] not in driver.finished:
        assert requests[0] in driver.step()
    driver.finish()
    assert driver.finished == requests
    assert driver.scheduler.preemptions >= 2
    assert driver.pool.available == 6


def test_the_cache_holds_whole_pages_of_prompts_and_answers():
    driver = Driver()
    prompt = tokens_from(0, 40)
    assert driver.cached(prompt, max_tokens=30) == 0
    assert driver.cached(prompt) == 32
    assert driver.cached((*prompt, *[9] * 30, 1, 2, 3)) == 64
    assert driver.cached((*prompt[:20], 45, *prompt[21:])) == 16


def test_the_last_page_of_an_exact_multiple_is_recomputed():
    driver = Driver()
    assert [driver.cached(tokens_from(0, 48)) for _ in range(2)] == [0, 32]
    assert driver.pool.idle == 3


def test_a_page_matches_only_after_the_same_start():
    driver = Driver()
    first, second = tokens_from(0, 16), tokens_from(1, 16)
    driver.cached((*first, *second, 1))
    assert driver.cached((*second, *first, 1)) == 0


def test_salts_keep_tenants_apart():
    driver = Driver()
    prompt = tokens_from(0, 40)
    assert [driver.cached(prompt, cache_salt=salt) for salt in ("a", "b", "", "a", "\ud800")] == [0, 0, 0, 32, 0]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    driver = Driver(pages=7)
    first, second, third = (tokens_from(seed, 49) for seed in range(3))
    for prompt in (first, second, first):
        driver.cached(prompt)
    driver.cached(third[:33])
    assert driver.cached(first) == 48
    assert driver.cached(second) == 16


def test_a_page_that_was_never_used_is_taken_last():
    driver = Driver()
    used = set()
    for seed in range(20):
        sequence = driver.add(tokens_from(seed, 5))
        driver.step()
        used.update(driver.scheduler.cache.managers[0].tables[sequence])
        driver.finish()
    assert used == {1}


def test_choices_share_the_pages_of_their_prompt():
    driver = Driver(pages=20)
    choices = [driver.add(tokens_from(0, 165), choice=choice, max_tokens=5) for choice in range(4)]
    computed = sum(sum(driver.step().values()) for _ in range(4))
    assert driver.scheduler.running == choices
    assert driver.pool.size - driver.pool.available == 10 + 4
    assert computed + driver.finish() == 160 + 4 * (5 + 4)


def test_a_request_that_was_held_back_goes_on_when_its_leader_is_cancelled():
    driver = Driver()
    leader, follower = (driver.add(tokens_from(0, 165)) for _ in range(2))
    other = driver.add(tokens_from(1, 5))
    assert driver.step() == {leader: 59, other: 5}
    driver.scheduler.remove(leader)
    driver.finish()
    assert follower in driver.finished
    assert follower.cached_tokens == 48


@pytest.mark.parametrize("steps", [0, 1, 4], ids=["queued", "in prefill", "in decode"])
def test_cancelling_returns_every_page(steps):
    driver = Driver()
    sequence = driver.add(tokens_from(0, 150))
    for _ in range(steps):
        driver.step()
    driver.scheduler.remove(sequence)
    assert driver.pool.available == 64
    assert driver.scheduler.schedule().chunks == []


def lines_run_by(function):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    previous = sys.gettrace()
    # A collection would add the lines of finalizers and callbacks that other tests left behind.
    gc.disable()
    sys.settrace(count)
    try:
        function()
    finally:
        sys.settrace(previous)
        gc.enable()
    return lines


@pytest.mark.parametrize("queue", ["out of seats", "out of pages", "held back"])
def test_a_step_costs_the_same_whatever_the_queue_and_the_cache(queue):
    def cost(waiting, pages):
        driver = Driver(pages=pages, step_sequences=4 if queue == "out of seats" else 8)
        for seed in range(pages // 20):
            driver.cached(tokens_from(5000 + seed, 64))
        for seed in range(4):
            driver.add(tokens_from(seed, 10), max_tokens=100)
        for seed in range(waiting):
            sequence = driver.add(tokens_from(10 if queue == "held back" else 10 + seed, 400))
            if queue == "out of pages" and seed == 0:
                sequence.tokens.extend([1] * (16 * pages - 400))
        driver.step()
        assert len(driver.scheduler.waiting) >= waiting - 1
        return lines_run_by(driver.step)

    assert cost(1000, 2000) == cost(10, 40)
