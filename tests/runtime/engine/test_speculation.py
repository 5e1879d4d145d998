import pytest

from precast.runtime.cache.sequence import Batch, Chunk, Sequence
from precast.runtime.engine.speculation import PromptLookup
from precast.runtime.request import Sampling
from support.fake_model import bits, fake_core, request_for, run_together, tokens_from


def look_up(prompt, answer):
    """Return the steps that an answer takes with prompt lookup, and the draft tokens that were wasted."""
    lookup, sequence = PromptLookup(step_tokens=512), Sequence(request_for(prompt), 10_000)
    sequence.samples, rest = True, list(answer)
    steps = wasted = 0
    while rest:
        chunk = Chunk(sequence, len(sequence.tokens) - 1, len(sequence.tokens))
        lookup.propose(Batch([chunk]), lambda chunk, count: min(count, len(rest) - 1))
        right = next((at for at, token in enumerate(chunk.draft) if token != rest[at]), len(chunk.draft))
        sequence.tokens.extend(rest[: right + 1])
        del rest[: right + 1]
        steps, wasted = steps + 1, wasted + len(chunk.draft) - right
    return steps, wasted


def test_an_edited_copy_of_the_prompt_takes_few_steps():
    prompt = tokens_from(0, 400, vocabulary=10_000)
    steps, _ = look_up(prompt, (*prompt[:150], 1, 2, *prompt[153:]))
    assert steps < 400 / 4


def test_lookup_backs_off_where_matches_lead_nowhere():
    # With so few tokens, the last three have nearly always come before, and tell nothing.
    _, wasted = look_up(tokens_from(0, 400, vocabulary=6), tokens_from(1, 1000, vocabulary=6))
    assert wasted < 30


def test_lookup_takes_up_again_after_backing_off():
    passage, noise = tokens_from(2, 300, vocabulary=10_000), tokens_from(1, 500, vocabulary=6)
    assert look_up(passage, noise + passage)[0] - look_up(passage, noise)[0] < 300 / 3


@pytest.mark.parametrize("drafter", ["lookup", "model"])
@pytest.mark.parametrize("temperature", [0, 0.2])
def test_speculation_gives_the_same_bits_in_fewer_steps(drafter, temperature):
    request = request_for(tokens_from(0, 20), sampling=Sampling(temperature=temperature), max_tokens=200)
    core = fake_core(drafter=drafter)
    assert bits(run_together(core, [request])[0]) == bits(run_together(fake_core(), [request])[0])
    assert len(core.executor.program.steps) == 200 - core.accepted_tokens < 170


@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_a_hybrid_speculates_with_the_same_bits_and_keeps_the_checkpoint_for_the_next_turn(drafter):
    request, core = request_for(tokens_from(0, 20), max_tokens=200), fake_core(drafter=drafter, states=8)
    (events,) = run_together(core, [request])
    assert bits(events) == bits(run_together(fake_core(states=8), [request])[0])
    assert len(core.executor.program.steps) == 200 - core.accepted_tokens < 170
    assert core.drafted_tokens > core.accepted_tokens
    following = request_for((*request.prompt, *(event.token for event in events), 1))
    assert run_together(core, [following])[0][0].cached_tokens == 208


@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_a_busy_step_carries_no_draft_tokens(drafter):
    core = fake_core(pages=200, drafter=drafter)
    run_together(core, [request_for([seed], max_tokens=60) for seed in range(16)])
    assert core.drafted_tokens == 0


def test_the_draft_model_keeps_its_cache_whole():
    core = fake_core(drafter="model")
    draft = core.drafter._executor.program
    draft.noise = core.executor.program.noise
    run_together(core, [request_for(tokens_from(0, 20), max_tokens=200)])
    assert core.accepted_tokens == core.drafted_tokens > 150
