"""`--cache-reuse`: a run of tokens that has moved is copied, and its keys rotated."""

import contextlib

import msgspec
import numpy as np
import pytest

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.cache.sequence import Sequence
from precast.runtime.engine.engine import Engine, EngineSettings
from support.fake_model import PAGE, bits, change_decoder, fake_core, request_for, run_together, tokens_from
from support.reference import TINY_FAMILIES

START, OLD, NEW, MOVED, END = (
    tuple(token % 20 + 20 * (seed == 3) for token in tokens_from(seed, length))
    for seed, length in enumerate([37, 21, 10, 70, 25])
)
FIRST, EDITED = (*START, *OLD, *MOVED, 40), (*START, *NEW, *MOVED, *END)
LATENT = TINY_FAMILIES["tiny-deepseek-v3"]


def ask(core, prompt, **fields):
    return run_together(core, [request_for(prompt, **fields)])[0]


def cached_positions(core, prompt):
    """Run a prompt, and return the token and position that the cache then holds in each of its slots."""
    sequence = Sequence(request_for(prompt), 256)
    core.add(sequence)
    while not core.step():
        pass
    table = core.scheduler.cache.managers[0].tables[sequence]
    slots = (np.array(table)[:, None] * PAGE + np.arange(PAGE)).ravel()[: len(prompt)]
    held = core.executor.program.slots(0)[slots, :2].tolist()
    core.remove(sequence)
    return held, sequence.cached_tokens


@pytest.mark.parametrize("step_tokens", [512, 7])
@pytest.mark.parametrize(
    ("prompt", "reused"),
    [
        (EDITED, 32 + 70),
        ((*START, *OLD, *NEW, *MOVED, *END), 48 + 70),
        ((*MOVED, *START, 41), 70 + 37),
        ((41, *MOVED), 69),
        ((*START[:36], 41, *OLD, *MOVED, *END), 32 + 91),
    ],
    ids=["earlier", "later", "swapped", "up to the end", "in place"],
)
def test_moved_runs_land_at_their_new_positions(prompt, reused, step_tokens):
    core = fake_core(cache_reuse=32, step_tokens=step_tokens)
    ask(core, FIRST)
    core.executor.program.steps.clear()
    held, cached = cached_positions(core, prompt)
    assert held == [[token, position] for position, token in enumerate(prompt)]
    assert cached == reused
    assert sum(map(sum, core.executor.program.steps)) == len(prompt) - reused


def test_a_move_reaches_every_group():
    core = fake_core(cache_reuse=32, windows=(None, None))
    ask(core, FIRST)
    assert cached_positions(core, EDITED)[1] == 32 + 70
    assert np.array_equal(core.executor.program.slots(0)[:, :2], core.executor.program.slots(1)[:, :2])


def test_short_runs_other_tenants_and_scored_prompts_reuse_nothing():
    for shortest, fields, cached in [(71, {}, 32), (32, {"cache_salt": "x"}, 0), (32, {"score_prompt": True}, 0)]:
        core = fake_core(cache_reuse=shortest)
        ask(core, FIRST)
        events = ask(core, EDITED, **fields)
        assert events[0].cached_tokens == cached
        assert bits(events) == bits(ask(fake_core(), EDITED, **fields))


def test_approximate_pages_never_enter_the_exact_cache_and_their_source_is_untouched():
    core = fake_core(cache_reuse=32)
    original = ask(core, FIRST)
    assert bits(ask(core, EDITED)) != bits(ask(fake_core(), EDITED))
    core.scheduler.cache._moved_runs = None
    exact = ask(core, EDITED)
    assert exact[0].cached_tokens == 32
    assert bits(exact) == bits(ask(fake_core(), EDITED))
    assert bits(ask(core, FIRST)) == bits(original)


def test_a_chat_that_drops_a_turn_every_time_keeps_reusing():
    core, text = fake_core(cache_reuse=32, pages=20), tokens_from(0, 600)
    for turn in range(12):
        prompt = text[40 * turn : 40 * turn + 129]
        held, cached = cached_positions(core, prompt)
        assert held == [[token, position] for position, token in enumerate(prompt)]
        assert cached == (88 if turn else 0)
    assert core.scheduler.cache.pool.available == 20


def test_evicted_pages_are_not_reused():
    core = fake_core(cache_reuse=32, pages=10)
    ask(core, FIRST)
    held, cached = cached_positions(core, EDITED)
    assert held == [[token, position] for position, token in enumerate(EDITED)]
    assert cached == 32


def answers(bundle, prompts, **settings):
    with contextlib.closing(Engine(bundle, EngineSettings(**settings))) as engine:
        events = [next(engine.generate_blocking(request_for(prompt, logprobs=64))) for prompt in prompts]
        return events[-1], engine.describe()


@pytest.mark.parametrize(
    ("kv_dtype", "tolerance", "family"),
    [
        pytest.param("f32", 1e-4, {}, marks=pytest.mark.matrix),
        ("f16", 0.003, {}),
        pytest.param("bf16", 0.02, {}, marks=pytest.mark.matrix),
        ("q8", 0.05, {}),
        ("f32", 1e-4, LATENT),
    ],
    ids=["f32", "f16", "bf16", "q8", "latent"],
)
def test_rotated_keys_match_recomputed_ones_for_every_kv_type(tiny_bundle, kv_dtype, tolerance, family):
    # With one layer, keys and values depend on nothing but their token and position, so only rounding differs.
    bundle = Bundle.open(tiny_bundle(quant="none", kv_dtype=kv_dtype, num_hidden_layers=1, **family))
    prompt = (*START, *NEW, *MOVED, 41)
    (reused, _), (cold, _) = answers(bundle, [FIRST, prompt], cache_reuse=32), answers(bundle, [prompt])
    assert reused.cached_tokens == 32 + 70
    ours, expected = dict(reused.logprob.top), dict(cold.logprob.top)
    assert np.mean([abs(ours[token] - expected[token]) for token in list(expected)[:32]]) < tolerance


def test_a_cache_that_cannot_shift_says_so_and_recomputes(tiny_bundle):
    bundle = Bundle.open(tiny_bundle())
    fixed = msgspec.structs.replace(bundle.manifest.decoder.cache_groups[0], can_shift=False)
    change_decoder(bundle, cache_groups=(fixed,))
    event, description = answers(bundle, [FIRST, EDITED], cache_reuse=32)
    assert "cannot shift" in description[-1]
    assert bits([event]) == bits([answers(bundle, [EDITED])[0]])
