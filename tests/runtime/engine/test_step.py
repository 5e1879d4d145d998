from array import array

import numpy as np
import pytest

from precast.runtime.cache.sequence import Chunk, Move, Sequence
from precast.runtime.errors import GenerationError, RequestError
from precast.runtime.request import Sampling
from support.fake_model import STOP_TOKENS, VOCABULARY, bits, fake_core, request_for, run_together, tokens_from


def alone(request, guide=None):
    return run_together(fake_core(), [request], guides=[guide])[0]


def all_pages_are_back(core):
    return core.scheduler.cache.pool.available == core.scheduler.cache.pool.size


class Only:
    """A guide that allows one token at each position, and raises past the last."""

    def __init__(self, tokens):
        self.tokens = list(tokens)

    def allowed(self):
        return np.arange(VOCABULARY) == self.tokens[0]

    def advance(self, token):
        assert token == self.tokens.pop(0)


def test_rows_of_the_head_past_the_tokenizer_are_never_picked_or_listed():
    for sampling in (Sampling(temperature=0), Sampling(temperature=2), Sampling(top_k=2)):
        events = alone(request_for([1], sampling=sampling, max_tokens=100, logprobs=5))
        assert max(token for event in events for token in (event.token, *dict(event.logprob.top))) < VOCABULARY


@pytest.mark.parametrize("stop", STOP_TOKENS)
def test_every_stop_token_stops_unless_ignored(stop):
    forced = Sampling(temperature=0, logit_bias={stop: 100})
    assert [(e.token, e.finish) for e in alone(request_for([1], sampling=forced, ignore_eos=False))] == [(stop, "stop")]
    assert [event.finish for event in alone(request_for([1], sampling=forced, max_tokens=3))] == [None, None, "length"]


def test_logprobs_are_the_models_own():
    (plain,) = alone(request_for([1, 2], max_tokens=1, logprobs=20))
    unlikely, logprob = plain.logprob.top[-1]
    sampling = Sampling(temperature=0.2, logit_bias={unlikely: 100}, repetition_penalty=2)
    (biased,) = alone(request_for([1, 2], sampling=sampling, max_tokens=1, logprobs=20))
    assert (biased.token, biased.logprob.value, biased.logprob.top) == (unlikely, logprob, plain.logprob.top)


def test_scoring_an_answer_gives_the_logprobs_it_was_generated_with():
    events = alone(request_for([3], sampling=Sampling(), max_tokens=100))
    text = (3, *(event.token for event in events))
    (scored,) = alone(request_for(text, max_tokens=0, score_prompt=True))
    assert (scored.token, scored.finish) == (None, "length")
    assert scored.prompt_logprobs == tuple(event.logprob for event in events)


def test_scoring_survives_preemption():
    scoring = request_for(tokens_from(0, 64), score_prompt=True, max_tokens=2)
    core = fake_core(pages=6, step_tokens=2)
    _, events = run_together(core, [request_for([1], max_tokens=90), scoring])
    assert core.scheduler.preemptions
    assert bits(events) == bits(alone(scoring))


def test_a_resumed_request_goes_on_as_if_unbroken():
    sampling = Sampling(frequency_penalty=0.5, presence_penalty=0.5, repetition_penalty=1.1, dry_multiplier=1)
    whole = alone(request_for(tokens_from(0, 20), sampling=sampling, max_tokens=40))
    start = tuple(event.token for event in whole[:25])
    rest = alone(request_for(tokens_from(0, 20), sampling=sampling, max_tokens=40, generated=start))
    assert bits(rest) == bits(whole[25:])


@pytest.mark.parametrize("drafter", [None, "lookup", "model"])
def test_greedy_sampled_and_constrained_requests_get_what_they_would_alone(drafter):
    script = [4, 5, 6] * 6
    requests = [request_for([4, 5, 6], sampling=Sampling(temperature=heat), max_tokens=18) for heat in (0, 1, 1)]
    together = run_together(fake_core(drafter=drafter), requests, guides=[None, None, Only(script)])
    assert [event.token for event in together[2]] == script
    expected = [alone(requests[0]), alone(requests[1]), alone(requests[2], Only(script))]
    assert list(map(bits, together)) == list(map(bits, expected))


BAD = 45
NEIGHBOURS = [request_for(tokens_from(seed, 20), sampling=Sampling(logit_bias={BAD: -100})) for seed in range(2)]


def run_between_neighbours(core, request, guide=None, error=GenerationError):
    before, results, after = run_together(core, [NEIGHBOURS[0], request, NEIGHBOURS[1]], guides=[None, guide, None])
    assert [bits(before), bits(after)] == [bits(alone(neighbour)) for neighbour in NEIGHBOURS]
    assert all_pages_are_back(core)
    assert isinstance(results[-1], error)
    return results


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("score_prompt", [False, True])
def test_non_finite_logits_fail_one_request(value, score_prompt):
    core = fake_core()
    head = core.executor.program.head

    def spoiled(hidden):
        logits = head(hidden)
        logits[hidden[:, 0] == BAD, 17] = value
        return logits

    core.executor.program.head = spoiled
    prompt = (*tokens_from(7, 40), BAD, *[1] * score_prompt)
    (error,) = run_between_neighbours(core, request_for(prompt, score_prompt=score_prompt))
    assert "non-finite logits at position 40" in str(error)
    assert run_together(core, [request_for(prompt[:40])])[0][0].cached_tokens == 0


@pytest.mark.parametrize("function", ["step", "head"])
def test_an_exception_in_a_shared_call_fails_only_its_cause(function):
    core = fake_core()
    real = getattr(core.executor.program, function)

    def fragile(given):
        if BAD in (given["token_ids"] if function == "step" else given):
            raise RuntimeError("boom")
        return real(given)

    setattr(core.executor.program, function, fragile)
    # Scored, so that the head has already served a neighbour when it fails.
    (error,) = run_between_neighbours(core, request_for((*tokens_from(7, 40), BAD), score_prompt=True))
    assert "boom" in str(error)


def test_a_guide_that_raises_fails_one_request():
    results = run_between_neighbours(fake_core(), request_for([1]), Only([4, 5]))
    assert [event.token for event in results[:-1]] == [4, 5]


def test_a_guide_that_allows_nothing_fails_one_request():
    (error,) = run_between_neighbours(fake_core(), request_for([1]), Only([-1]), RequestError)
    assert "allows no token" in str(error)


def test_a_broken_drafter_changes_no_answer():
    core = fake_core(drafter="model")
    core.drafter._executor.program.step = None
    assert bits(run_together(core, [NEIGHBOURS[0]])[0]) == bits(alone(NEIGHBOURS[0]))


@pytest.mark.parametrize(
    ("tokens", "pages", "stop", "outputs"),
    [
        ([1, VOCABULARY + 3], [1], 2, [1]),
        ([1, -1], [1], 2, [1]),
        ([1] * 199 + [-1], range(1, 14), 200, [1]),
        ([1, 2], [33], 2, [1]),
        ([1, 2], [-1], 2, [1]),
        ([1] * 17, [1], 17, [1]),
        ([1, 2], [1], 3, [1]),
        ([1, 2], [1], 0, []),
        ([1, 2], [1], 2, [2]),
        ([1] * 257, range(1, 18), 257, [1]),
    ],
)
def test_no_index_out_of_range_reaches_a_kernel(tokens, pages, stop, outputs):
    executor = fake_core(pages=32).executor
    executor.program.step = pytest.fail
    sequence = Sequence(request_for(tokens), 1000)
    executor.cache.managers[0].tables[sequence] = array("i", pages)
    with pytest.raises(IndexError):
        list(executor.run([Chunk(sequence, 0, stop)], [outputs]))


@pytest.mark.parametrize(("sources", "destinations"), [([16], [16]), ([16], [33 * 16]), ([-1], [17]), ([16], [])])
def test_no_bad_copy_reaches_a_kernel(sources, destinations):
    executor = fake_core(pages=32).executor
    executor.program.edit_pool = pytest.fail
    with pytest.raises(IndexError):
        executor.move(Move(None, sources, destinations, 1))


def test_a_requests_own_stop_tokens_stop_it_even_where_the_models_are_ignored():
    free = [event.token for event in alone(request_for([1], sampling=Sampling()))]
    events = alone(request_for([1], sampling=Sampling(), stop_token_ids=(free[3],), ignore_eos=True))
    assert ([event.token for event in events], events[-1].finish) == (free[: free.index(free[3]) + 1], "stop")


@pytest.mark.parametrize("stop", [*STOP_TOKENS, 9])
def test_no_stop_token_comes_before_min_tokens(stop):
    fields = {"sampling": Sampling(logit_bias={stop: 100}), "ignore_eos": False, "stop_token_ids": (9,)}
    events = alone(request_for([1], min_tokens=5, **fields))
    assert ([event.finish for event in events], events[-1].token) == ([None] * 5 + ["stop"], stop)
    assert [event.token for event in alone(request_for([1], min_tokens=5, **fields), Only([4, stop]))] == [4, stop]


def test_suppressed_tokens_are_not_picked():
    (plain,) = alone(request_for([1], max_tokens=1))
    core = fake_core()
    core.suppress_tokens = (plain.token,)
    assert run_together(core, [request_for([1], max_tokens=1)])[0][0].token == plain.logprob.top[1][0]
