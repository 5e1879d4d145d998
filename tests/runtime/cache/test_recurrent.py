"""Recurrent layers: where checkpoints are left, which are kept, what a failure does, and what it all costs."""

import itertools

import numpy as np
import pytest

from precast.runtime.cache.manager import Match
from precast.runtime.cache.recurrent import SPACING
from precast.runtime.cache.sequence import Chunk, Sequence
from precast.runtime.cache.sizing import fit
from precast.runtime.errors import GenerationError, SettingsError
from precast.runtime.request import Sampling
from precast.runtime.settings import EngineSettings
from support.fake_model import PAGE, bits, fake_core, fake_manifest, request_for, run_together, tokens_from

CONTEXT = 4096
MB, GB = 10**6, 10**9
BAD = 45


def hybrid(slots=24, **options):
    core = fake_core(**{"pages": 512, "step_tokens": 128} | options, context=CONTEXT, states=slots)
    core.scheduler.pacer.record = lambda batch, seconds: None
    core.scheduler.pacer.allowance = 1e9
    return core


def alone(request):
    return bits(run_together(hybrid(2, step_tokens=512), [request], CONTEXT)[0])


def run(core, requests):
    """Return the events of each request, which must be those of a cold run, and the chunks of each step."""
    steps = core.executor.program.steps = []
    results = run_together(core, requests, CONTEXT)
    assert list(map(bits, results)) == list(map(alone, requests))
    assert states(core).pool.available == states(core).pool.size
    return results, steps


def ask(core, prompt, **fields):
    """Return how much of a prompt was cached, and the prompt with its answer."""
    ((events,), _) = run(core, [request_for(prompt, **{"max_tokens": 1} | fields)])
    return events[0].cached_tokens, (*prompt, *(event.token for event in events))


def states(core):
    return core.scheduler.cache.managers[-1]


def checkpoints(core):
    return sorted(checkpoint.position for checkpoint in states(core)._checkpoints.values())


def test_a_prompt_is_cut_once_near_its_end_and_a_short_one_not_at_all():
    core = hybrid()
    _, steps = run(core, [request_for(tokens_from(0, 630), max_tokens=1)])
    assert steps == [[128]] * 4 + [[96], [22]]
    assert checkpoints(core) == [256, 512, 608]
    assert run(core, [request_for(tokens_from(1, 39), max_tokens=1)])[1] == [[39]]


def test_beside_a_stream_a_checkpoint_shortens_a_chunk_by_less_than_a_page():
    core = hybrid()
    _, steps = run(core, [request_for([1], max_tokens=12), request_for(tokens_from(0, 1100), max_tokens=1)])
    chunks = [step[1] for step in steps if len(step) == 2]
    assert min(chunks[:-2]) > 127 - PAGE
    assert checkpoints(core) == [368, 736, 1088]


@pytest.mark.parametrize(("rewritten", "cached"), [(0, 688), (10, 688), (13, 672), (100, 544)])
def test_the_next_turn_resumes_near_the_end_of_the_last_though_it_rewrites_that(rewritten, cached):
    core = hybrid()
    _, chat = ask(core, tokens_from(0, 300), max_tokens=400)
    assert ask(core, (*chat[: 700 - rewritten], 41, *tokens_from(1, 50)))[0] == cached


@pytest.mark.parametrize("slots", [4, 24])
def test_a_chat_that_drops_its_reasoning_resumes_at_the_end_of_each_prompt(slots):
    core, prompt = hybrid(slots), tokens_from(0, 100)
    ask(core, prompt, max_tokens=300)
    for turn in range(1, 5):
        # The template takes out the tokens that opened the reasoning too.
        kept, prompt = len(prompt) - 4, (*prompt[:-4], 41, *tokens_from(turn, 70))
        assert kept - PAGE - 4 < ask(core, prompt, max_tokens=300)[0] <= kept


def test_an_edit_resumes_from_the_checkpoint_before_it_and_leaves_one_for_the_next_edit():
    core, text = hybrid(), tokens_from(0, 1500)
    ask(core, text)
    assert [ask(core, (*text[:900], word, *text[901:]))[0] for word in (41, 42)] == [768, 896]


def test_a_shared_system_prompt_gets_a_checkpoint_once_two_requests_have_shown_its_end():
    core, system = hybrid(), tokens_from(0, 200)
    assert [ask(core, system + tokens_from(seed, 100))[0] for seed in range(1, 5)] == [0, 0, 192, 192]
    for seed in range(5, 60):
        assert ask(core, system + tokens_from(seed, 50), max_tokens=20)[0] == 192


@pytest.mark.parametrize("seen_before", [False, True])
def test_requests_that_arrive_together_read_what_they_share_once(seen_before):
    core, system = hybrid(), tokens_from(0, 200)
    if seen_before:
        ask(core, system + tokens_from(9, 100))
    results, _ = run(core, [request_for(system + tokens_from(seed, 100)) for seed in range(1, 6)])
    assert [events[0].cached_tokens for events in results] == [0, 192, 192, 192, 192]


@pytest.mark.parametrize("slots", [2, 3, 24])
def test_several_choices_share_one_checkpoint(slots):
    requests = [request_for(tokens_from(0, 300), sampling=Sampling(), choice=choice) for choice in range(4)]
    results, _ = run(hybrid(slots), requests)
    assert [events[0].cached_tokens for events in results[:2]] == [0, 288]
    assert len({tuple(event.token for event in events) for events in results}) > 1


def test_a_preempted_request_resumes_from_a_checkpoint():
    core = hybrid(pages=44)
    _, steps = run(core, [request_for(tokens_from(seed, 300), max_tokens=60) for seed in range(2)])
    assert core.scheduler.preemptions
    assert sum(map(sum, steps)) < 2 * 360 + 64


def test_a_long_text_is_thinned_evenly():
    core = hybrid(checkpoints=6)
    ask(core, tokens_from(0, 4000))
    kept = checkpoints(core)
    assert len(kept) == 6 and 3984 in kept
    assert max(after - before for before, after in itertools.pairwise([0, *kept])) <= 4 * SPACING
    # Slots past the budget were never written, so they cost no memory.
    assert core.executor.program.pools[-1].any(axis=1).sum() == 6 + 1


def test_an_old_checkpoint_gives_way_in_the_end_however_much_it_saves():
    core = hybrid(checkpoints=3)
    ask(core, tokens_from(0, 500))
    survived = []
    for seed in range(1, 30):
        ask(core, tokens_from(seed, 100))
        survived.append(480 in checkpoints(core))
    assert survived[2] and not survived[-1]


def test_a_checkpoint_whose_pages_are_gone_goes_first():
    core = hybrid(pages=32, checkpoints=4)
    for seed, length in enumerate([250, 50, 50, 200, 50]):
        ask(core, tokens_from(seed, length))
    assert checkpoints(core) == [32, 32, 32, 192]


def test_the_fewest_slots_and_pages_serve_any_crowd():
    texts = [tokens_from(seed % 3, 20 + 9 * seed) for seed in range(8)]
    run(hybrid(2, pages=8, step_tokens=5), [request_for(text, max_tokens=40) for text in texts])


def test_scoring_gives_the_logprobs_of_generating():
    core = hybrid()
    ((events,), _) = run(core, [request_for([3], sampling=Sampling(), max_tokens=300)])
    text = (3, *(event.token for event in events))
    (((scored,),), _) = run(core, [request_for(text, max_tokens=0, score_prompt=True)])
    assert scored.prompt_logprobs == tuple(event.logprob for event in events)


def fail_beside_neighbours(core, request, guide=None):
    sampling = Sampling(logit_bias={BAD: -100})
    neighbours = [request_for(tokens_from(seed, 50), sampling=sampling, max_tokens=30) for seed in range(2)]
    before, results, after = run_together(core, [neighbours[0], request, neighbours[1]], CONTEXT, [None, guide, None])
    assert [bits(before), bits(after)] == list(map(alone, neighbours))
    assert states(core).pool.available == states(core).pool.size
    assert isinstance(results[-1], GenerationError)
    return str(results[-1])


@pytest.mark.parametrize("function", ["step", "head"])
def test_a_call_that_fails_after_states_were_overwritten_fails_only_its_cause(function):
    core = hybrid()
    real = getattr(core.executor.program, function)

    def fragile(given):
        result = real(given)
        if BAD in (given["token_ids"] if function == "step" else given[:, 0]):
            raise RuntimeError("boom")
        return result

    setattr(core.executor.program, function, fragile)
    assert "boom" in fail_beside_neighbours(core, request_for((*tokens_from(7, 400), BAD)))


def test_the_checkpoints_of_a_request_with_non_finite_logits_are_offered_to_nobody():
    core = hybrid()
    head = core.executor.program.head
    core.executor.program.head = lambda hidden: np.where(hidden[:, :1] == BAD, np.nan, head(hidden))
    assert "non-finite" in fail_beside_neighbours(core, request_for((*tokens_from(7, 400), BAD)))
    assert max(checkpoints(core)) < SPACING


def test_a_request_that_fails_to_pick_a_token_leaves_no_state_under_the_wrong_position():
    class Nothing:
        def allowed(self):
            raise RuntimeError("boom")

    core, prompt = hybrid(), tokens_from(7, PAGE + 1)
    fail_beside_neighbours(core, request_for(prompt[:-1], generated=prompt[-1:]), Nothing())
    ask(core, (*prompt, 1))


@pytest.mark.parametrize(
    ("start", "slots"),
    [
        (1, [(1, 5)]),
        (1, [(-1, 1)]),
        (1, [(1, 0)]),
        (1, [(0, 1)]),
        (0, [(1, 1)]),
        (1, [(1, 2), (3, 2)]),
        (1, [(1, 2), (2, 3)]),
        (1, [(1, 1), (1, 2)]),
    ],
)
def test_no_state_that_is_out_of_range_or_contested_reaches_a_kernel(start, slots):
    executor = hybrid(4).executor
    executor.program.step = pytest.fail
    chunks = [Chunk(Sequence(request_for([1, 2]), CONTEXT), start, 2) for _ in slots]
    for chunk, pair in zip(chunks, slots, strict=True):
        executor.cache.start(chunk.sequence, Match(0, 0, 0))
        trail = executor.cache.managers[-1].trails[chunk.sequence]
        trail.state_in, trail.state_out = pair
    with pytest.raises(IndexError, match="recurrent state"):
        list(executor.run(chunks, [[1]] * len(chunks)))


def capacity(memory, *state_bytes, **settings):
    manifest = fake_manifest(context=131_072, page_bytes=200_000, weight_bytes=GB, state_bytes=state_bytes)
    return fit([manifest], EngineSettings(threads=2, **settings), int(memory))


@pytest.mark.parametrize("state_bytes", [20 * MB, 150 * MB])
@pytest.mark.parametrize("memory", [1.6 * GB, 2 * GB, 4 * GB, 500 * GB])
def test_slots_count_in_the_memory_fit(memory, state_bytes):
    sizes = capacity(memory, state_bytes)
    slots, kept = sizes.managers[-1].pages, sizes.managers[-1].checkpoints
    assert GB + sizes.cache_bytes + (slots + 1) * state_bytes <= min(memory - 100 * MB, 6 * GB)
    assert 1 <= sizes.step_sequences < slots
    assert 1 <= kept < slots
    assert repr(capacity(memory, state_bytes - MB, MB)) == repr(sizes), "two groups cost what one of their sum does"


def test_the_caches_size_sets_the_budget_of_checkpoints():
    usual, large = capacity(500 * GB, 20 * MB), capacity(500 * GB, 150 * MB, kv_cache_tokens=131_072)
    assert (usual.context, usual.step_sequences, usual.managers[-1].checkpoints) == (32_768, 128, 64)
    assert (large.step_sequences, large.managers[-1].checkpoints) == (128, 256)


def test_states_that_do_not_fit_are_refused_with_the_numbers():
    with pytest.raises(SettingsError, match=r"450 MB for recurrent states.* 1\.5 GB of memory.*smaller model"):
        capacity(1.5 * GB, 150 * MB)
