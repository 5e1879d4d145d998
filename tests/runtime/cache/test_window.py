"""Sliding windows: what a sequence holds, what the prefix cache can resume, and what it all costs."""

import pytest

from precast.runtime.cache.sequence import Sequence
from precast.runtime.cache.sizing import fit
from precast.runtime.errors import SettingsError
from precast.runtime.settings import EngineSettings
from support.fake_model import PAGE, bits, fake_core, fake_manifest, request_for, run_together, tokens_from

GB = 10**9
LONG = tokens_from(0, 200)


def alone(request, windows):
    (events,) = run_together(fake_core(windows=windows), [request])
    return bits(events)


@pytest.mark.parametrize("windows", [(20,), (None, 33), (1, 16, 17)])
def test_a_long_request_runs_in_a_pool_that_holds_little_more_than_its_window(windows):
    core, request = (
        fake_core(pages=16, step_tokens=8, windows=windows, tight=True),
        request_for(LONG, max_tokens=50),
    )
    sequence, events = Sequence(request, 256), []
    core.add(sequence)
    while core.busy:
        events += [event for _, event in core.step()]
        for window in core.scheduler.cache.managers[1:]:
            assert window.pool.size - window.pool.available <= -(-window.window // PAGE) + 1
    assert all(window.pool.available == window.pool.size <= 6 for window in core.scheduler.cache.managers[1:])
    assert bits(events) == alone(request, windows)
    assert core.scheduler.preemptions == 0


def test_a_hit_reaches_only_as_far_as_the_window_can_resume():
    core = fake_core(pages=32, step_tokens=8, windows=(None, 20), tight=True)
    run_together(core, [request_for(LONG)])
    # The pool of the window has kept the last 7 pages, and the pool of the other layers all 12.
    for length, cached in ((200, 192), (150, 144), (70, 0), (70, 64)):
        request = request_for((*LONG[:length], 1, 2), max_tokens=2)
        (events,) = run_together(core, [request])
        assert events[0].cached_tokens == cached
        assert bits(events) == alone(request, (None, 20))


def test_requests_that_together_outgrow_only_the_windows_pool_all_finish_with_their_bits():
    core = fake_core(pages=40, step_tokens=16, windows=(None, 60), tight=True)
    requests = [request_for(tokens_from(seed, 5), max_tokens=90) for seed in range(5)]
    results = run_together(core, requests)
    assert [bits(events) for events in results] == [alone(request, (None, 60)) for request in requests]
    assert core.scheduler.preemptions > 0


def test_pages_that_a_failed_request_gave_back_are_offered_to_nobody():
    core = fake_core(step_tokens=64, windows=(20,))
    sequence = Sequence(request_for(LONG), 256)
    core.add(sequence)
    core.step()
    (window,) = core.scheduler.cache.managers[1:]
    assert window.pool.idle > 0
    core.remove(sequence, suspect=True)
    assert (window.pool.idle, window.pool.available) == (0, window.pool.size)


def test_windows_let_a_context_fit_that_full_layers_would_not():
    def capacity(windows, memory, **settings):
        manifest = fake_manifest(context=131_072, page_bytes=1_000_000, weight_bytes=GB, windows=windows)
        return fit([manifest], EngineSettings(**settings), memory)

    sliding = (None, *[1024] * 5)
    with pytest.raises(SettingsError, match=r"49\.\d GB for a cache"):
        capacity([None] * 6, 16 * GB, max_context=131_072)
    tight = capacity(sliding, 16 * GB, max_context=131_072)
    assert tight.context == 131_072
    assert 1024 + 512 < tight.managers[1].pages * PAGE < 131_072 / 4
    assert tight.cache_bytes + GB < 16 * GB
    assert capacity(sliding, 200 * GB, kv_cache_tokens=131_072).managers[1].pages * PAGE == 131_072

    with pytest.raises(SettingsError, match=r"Lower --max-context to (\d+)") as refusal:
        capacity(sliding, 8 * GB, max_context=131_072)
    offered = int(str(refusal.value).split("--max-context to ")[1].split()[0])
    assert capacity(sliding, 8 * GB, max_context=offered).cache_bytes + GB < 8 * GB
