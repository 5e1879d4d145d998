"""Each sampler beside a plain float64 version of its definition.

The order, top-k, top-p, min-p, typical-p and the repetition penalty are as in transformers, presence and
frequency penalties as in OpenAI's API, and DRY and XTC as in llama.cpp.
"""

import collections
import math
from array import array
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from precast.runtime.device.orders import EDIT, pack, share
from precast.runtime.errors import RequestError
from precast.runtime.request import Sampling
from precast.runtime.sampling.penalties import Penalties
from precast.runtime.sampling.sampler import Sampler, random_bits
from support.fake_model import request_for
from support.sampling import sample_on_cpu

RANGES = {name: field.metadata["range"] for name, field in Sampling.__dataclass_fields__.items() if field.metadata}


def softmax(scores):
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


def by_definition(logits, sampling, exclude_top):
    scores = np.where(logits < -1e30, -np.inf, logits.astype(np.float64) / sampling.temperature)

    def keep_until(order, mass):
        scores[order[np.searchsorted(np.cumsum(softmax(scores)[order]), mass) + 1 :]] = -np.inf

    if sampling.top_k:
        scores[np.argsort(-scores, kind="stable")[sampling.top_k :]] = -np.inf
    if sampling.top_p < 1:
        keep_until(np.argsort(-scores), sampling.top_p)
    scores[softmax(scores) < sampling.min_p * softmax(scores).max()] = -np.inf
    if sampling.typical_p < 1:
        alive = np.flatnonzero(scores > -np.inf)
        odds = softmax(scores)[alive]
        entropy = -(odds * np.log(odds)).sum()
        keep_until(alive[np.argsort(np.abs(-np.log(odds) - entropy))], sampling.typical_p)
    if exclude_top:
        likely = np.count_nonzero(softmax(scores) >= sampling.xtc_threshold)
        scores[np.argsort(-scores)[: max(0, likely - 1)]] = -np.inf
    return softmax(scores)


def order_for(size, sampling, tokens=(1,), guide=None, **fields):
    sampler = Sampler(request_for(tokens[:1], sampling=sampling, **fields), guide, size, lambda token: b"x", (0,))
    return sampler.order(array("i", tokens))


def picks(logits, orders):
    """Rows are padded to one of two widths, with logits that are never to be picked."""
    row = np.full(53 if len(logits) <= 53 else 32_005, 1e3, np.float32)
    row[: len(logits)] = logits
    packed, _ = pack(dict(enumerate(orders)), len(orders), len(logits))
    return sample_on_cpu(np.tile(row, (len(orders), 1)), packed)[:, 0].tolist()


def pick(logits, sampling, tokens=(1,), **fields):
    return picks(logits, [order_for(len(logits), sampling, tokens, **fields)])[0]


def picks_at(logits, sampling, fractions):
    """Return the token at each of some points of the cumulative distribution."""
    order = order_for(len(logits), sampling)
    return picks(logits, [order._replace(random=share(fraction)) for fraction in fractions])


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.3},
        {"temperature": 5},
        {"top_k": 1},
        {"top_k": 40},
        {"top_k": 3000},
        {"top_p": 0.0},
        {"top_p": 0.9},
        {"top_p": 0.95, "temperature": 0.6},
        {"min_p": 0.05},
        {"min_p": 1},
        {"min_p": 0.001, "temperature": 3},
        {"typical_p": 0.2},
        {"typical_p": 0.9},
        {"xtc_probability": 1, "xtc_threshold": 0.02},
        {"xtc_probability": 1, "xtc_threshold": 0.6},
        {"top_k": 200, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.8, "xtc_probability": 1, "temperature": 1.3},
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [7, 1000, 32_002])
def test_filters_match_their_definitions(fields, size):
    sampling = Sampling(**fields)
    for seed in range(4):
        logits = np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)
        if seed == 3:
            logits[::3] = -1e35
        odds = by_definition(logits, sampling, sampling.xtc_probability > 0)
        # Just inside both ends of a token's interval, which a token kept or dropped wrongly anywhere would move.
        alive = np.flatnonzero(odds > 4e-6)
        tokens = [*np.random.default_rng(seed).choice(alive, 6), alive[odds[alive].argmin()], odds.argmax()]
        ends = np.cumsum(odds)[tokens]
        assert picks_at(logits, sampling, [*(ends - odds[tokens] + 1e-6), *(ends - 1e-6)]) == tokens * 2


def test_top_k_breaks_ties_by_id_as_greedy_does():
    logits, fractions = np.zeros(5000, np.float32), np.linspace(0, 1, 30)
    logits[[4999, 70, 3000]] = 1
    assert set(picks_at(logits, Sampling(top_k=1), fractions)) == {pick(logits, Sampling(temperature=0))} == {70}
    assert set(picks_at(logits, Sampling(top_k=5), fractions)) == {0, 1, 70, 3000, 4999}


@pytest.mark.parametrize(
    ("fields", "winner"),
    [
        ({}, 0),
        ({"repetition_penalty": 1.3}, 0),
        ({"repetition_penalty": 1.4}, 2),
        ({"logit_bias": {0: -8, 2: -6.5}}, 1),
        ({"logit_bias": {0: -8, 2: -6.5}, "repetition_penalty": 1.2}, 2),
        ({"logit_bias": {1: 6.9}, "presence_penalty": -0.2}, 1),
    ],
    ids=str,
)
def test_edits_reach_the_logits_in_order(fields, winner):
    assert pick([4, -3, 3], Sampling(temperature=0, **fields), (0, 1)) == winner


def test_a_mask_rules_tokens_out_and_a_ban_yields_to_it():
    def among(*ids):
        guide = SimpleNamespace(allowed=lambda: np.isin(np.arange(104), ids))
        return pick(-np.arange(100), Sampling(temperature=0), guide=guide, min_tokens=5)

    assert [among(33, 64), among(0, 99), among(0)] == [33, 99, 0]
    with pytest.raises(RequestError, match="allows no token"):
        among(101)


def test_draws_follow_the_distribution():
    odds = {0: 0.1, 511: 0.2, 512: 0.3, 1400: 0.4}
    logits = np.full(1401, -1000.0)
    logits[list(odds)] = np.log(list(odds.values()))
    draws = collections.Counter(pick(logits, Sampling(), seed=seed) for seed in range(4000))
    assert draws.keys() == odds.keys()
    # The 99.9th percentile of chi-squared with three degrees of freedom.
    assert sum((draws[token] - 4000 * p) ** 2 / (4000 * p) for token, p in odds.items()) < 16.3


def test_xtc_acts_as_often_as_it_is_told():
    sampling = Sampling(xtc_probability=0.3, xtc_threshold=0.001)
    draws = [pick(np.log([0.998, 0.002]), sampling, seed=seed) for seed in range(2000)]
    assert sum(draws) / 2000 == pytest.approx(0.3, abs=0.035)


def test_random_bits_depend_on_every_key_and_never_change():
    keys = [(0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1), (-1, 0, 0, 0)]
    assert len({random_bits(*key) for key in keys}) == len(keys)
    # From `head -c 32 /dev/zero | b2sum -l 64`. A change here would change every seeded answer.
    assert random_bits(0, 0, 0, 0).to_bytes(8, "little").hex() == "c50d124a8aaf41a1"


def edited(logits, edits):
    logits = list(logits)
    for token, penalty, addend in np.frombuffer(edits, EDIT).tolist():
        logits[token] = logits[token] * penalty ** (1 if logits[token] < 0 else -1) + addend
    return logits


def penalized(sampling, prompt, answer=(), logits=(0,) * 8, spell=lambda token: b"abcdefg\n"[token : token + 1]):
    return edited(logits, Penalties(sampling, len(prompt), len(logits), spell).edits(array("i", (*prompt, *answer))))


def test_the_repetition_penalty_covers_the_prompt_and_lowers_either_sign():
    assert penalized(Sampling(repetition_penalty=2), [0], [1, 1], [4, -4, 4]) == [2, -8, 4]


def test_penalties_forget_a_token_that_has_left_their_window():
    penalties = Penalties(Sampling(repetition_penalty=2, frequency_penalty=1, repeat_last_n=2), 1, 3, bytes)
    steps = [edited([4] * 3, penalties.edits(array("i", [0, 1, 1, 2, 2][:count]))) for count in range(1, 6)]
    assert steps == [[2, 4, 4], [2, 1, 4], [4, 0, 4], [4, 1, 1], [4, 4, 0]]
    assert penalized(Sampling(repetition_penalty=2, frequency_penalty=1, repeat_last_n=0), [0], [1], [4, 4]) == [4, 4]


def test_presence_and_frequency_penalties_count_only_the_answer():
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: 7})
    assert penalized(sampling, [0, 1], [1, 1, 2], [0] * 4) == [0, -1, -0.75, 7]


def dry_by_definition(tokens, sampling):
    tokens = tokens if sampling.dry_penalty_last_n < 0 else tokens[len(tokens) - sampling.dry_penalty_last_n :]
    logits = [0.0] * 8
    for follower in range(1, len(tokens)):
        length = 0
        while length < follower and tokens[follower - 1 - length] == tokens[-1 - length] != 7:
            length += 1
        if length >= sampling.dry_allowed_length and tokens[follower] != 7:
            penalty = sampling.dry_multiplier * sampling.dry_base ** (length - sampling.dry_allowed_length)
            logits[tokens[follower]] = min(logits[tokens[follower]], -penalty)
    return logits


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    tokens=st.lists(st.sampled_from([0, 0, 0, 1, 1, 2, 7]), min_size=12, max_size=60),
    allowed=st.integers(1, 3),
    last_n=st.sampled_from([-1, -1, 0, 4, 12]),
)
def test_dry_matches_its_definition(tokens, allowed, last_n):
    sampling = Sampling(dry_multiplier=0.8, dry_allowed_length=allowed, dry_penalty_last_n=last_n)
    assert penalized(sampling, tokens) == pytest.approx(dry_by_definition(tokens, sampling), rel=1e-6)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(pieces=st.lists(st.lists(st.sampled_from([0, 0, 0, 0, 1, 7]), min_size=1, max_size=4), min_size=5, max_size=15))
def test_dry_kept_up_as_tokens_come_matches_its_definition(pieces):
    sampling, tokens = Sampling(dry_multiplier=0.8), array("i")
    penalties = Penalties(sampling, 1, 8, lambda token: b"abcdefg\n"[token : token + 1])
    for piece in pieces:
        tokens.extend(piece)
        assert edited([0] * 8, penalties.edits(tokens)) == pytest.approx(dry_by_definition(tokens, sampling), rel=1e-6)


def test_a_dry_breaker_may_span_tokens():
    tokens = [0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4]
    for breakers, length in [((), 5), (("ab",), 3), (("bc", "zz"), 2), (("ac",), 5)]:
        sampling = Sampling(dry_multiplier=1, dry_base=2, dry_sequence_breakers=breakers)
        assert penalized(sampling, tokens)[5] == -(2 ** (length - 2))


def in_range(least, most):
    inside = st.integers(least, min(most, 300)) if isinstance(least, int) else st.floats(least, most)
    return st.sampled_from([least, most]) | inside


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    fields=st.fixed_dictionaries({}, optional={name: in_range(*limits) for name, limits in RANGES.items()}),
    bias=st.dictionaries(st.integers(0, 3), st.floats(-100, 100)),
    logits=st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=4, max_size=12),
    tokens=st.sampled_from([(1,), (0, 1, 2, 3), (2,) * 400]),
)
def test_no_value_in_range_breaks_sampling(fields, bias, logits, tokens):
    assert 0 <= pick(logits, Sampling(**fields, logit_bias=bias), tokens) < len(logits)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": -5},
        {"temperature": math.nan},
        {"temperature": "hot"},
        {"top_k": 1.5},
        {"top_p": 1.01},
        {"repetition_penalty": 0},
        {"dry_base": math.inf},
        {"logit_bias": {1: 101}},
        {"logit_bias": {"1": 1}},
        {"dry_sequence_breakers": ("",)},
        {"dry_sequence_breakers": "abc"},
    ],
    ids=str,
)
def test_a_value_out_of_range_is_refused_by_name(fields):
    (name,) = fields
    with pytest.raises(RequestError, match=name) as refusal:
        Sampling(**fields)
    assert refusal.value.field == name
