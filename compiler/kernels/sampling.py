"""The sampler, written once for every back end. `runtime/device/orders.py` gives its input and its output.

A team works on one row: a thread on a CPU, a block on a GPU. Each member takes a stretch of the ids, and keeps its
remaining candidates in scratch of its own, in order of id. Members meet only in integer sums and maxima.

The token is the same on any device. Probabilities become fixed-point integers before they are added, floats are
compared as integers, and nothing is sorted: a filter finds its threshold bit by bit. The loops are scalar, for LLVM to
vectorize. That rules out the CPU's `multiply`, so no inexact product here may feed a sum directly.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from precast.compiler.kernels.builder import Expr, larger, pieces, smaller
from precast.runtime.device.orders import HEADER_WORDS, NOT_FINITE, PICK, SKIP, Field

LARGEST_TEAM = 512
_WEIGHT_BITS = 40
"""The likeliest token weighs 2 to this power. Eight million such weights fit in 63 bits."""
_LOWEST_SCORE = -40.0
"""Anything this far below the top weighs nothing."""
_LARGEST_LOGIT = 1e30
_ROUNDER = 1.5 * 2**23
_MOST = 2**31 - 1
_BLOCK = 256
_ARRAYS = _IDS, _KEYS, _ODDS = range(3)

Term = Callable[[Expr], Expr]
"""Gives a value for the candidate at a place."""


def _bits_of(number: float) -> int:
    return int(np.float32(number).view(np.int32))


_BANNED = -_bits_of(10 * _LARGEST_LOGIT)


def scratch_words(width: int) -> int:
    """What a team needs, of any size that divides `LARGEST_TEAM`."""
    return len(_ARRAYS) * -(-width // LARGEST_TEAM) * LARGEST_TEAM


class Team(ABC):
    """What differs between back ends. Words are int32."""

    builder: Any
    size: int
    member: Expr
    """This member's number, of the type that the builder's loops count in."""

    @abstractmethod
    def load(self, pointer: Any) -> Expr: ...

    @abstractmethod
    def as_float(self, bits: Expr) -> Expr: ...

    @abstractmethod
    def as_bits(self, value: Expr) -> Expr: ...

    @abstractmethod
    def fma(self, first: Expr, second: Expr, addend: Expr) -> Expr: ...

    @abstractmethod
    def divide(self, dividend: Expr, divisor: Expr) -> Expr: ...

    @abstractmethod
    def largest(self, word: Expr) -> Expr:
        """Return the largest of all members' words."""

    @abstractmethod
    def scan(self, value: Expr) -> tuple[Expr, Expr]:
        """Return the sum of the int64 values of the members before this one, and that of all."""

    def real(self, number: float) -> Expr:
        return self.as_float(_word(_bits_of(number)))

    def key(self, bits: Expr) -> Expr:
        """Turn a float's bits into an integer that orders as the float does."""
        bits = self.builder.let(bits)
        return self.builder.let(tirx.Select(bits < 0, 0 - (bits & _MOST), bits))

    def value(self, key: Expr) -> Expr:
        # The sign bit is set in two steps, since C reads -2147483648 as a long.
        return self.builder.let(self.as_float(tirx.Select(key < 0, 0 - smaller(key, 0) - _MOST - 1, key)))


def _word(value: Expr) -> Expr:
    return tirx.const(value, "int32") if isinstance(value, int) else value.astype("int32")


def _wide(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


class _Header:
    def __init__(self, team: Team, orders: Any, row: Expr) -> None:
        self._team, self._start = team, orders + 4 * HEADER_WORDS * row

    def word(self, field: int) -> Expr:
        return self._team.builder.let(self._team.load(self._start + 4 * int(field)))

    def is_on(self, share: Field) -> Expr:
        return tirx.NE(self.word(share) & self.word(share + 1), _word(-1))

    def part(self, share: Field, total: Expr) -> Expr:
        """Return a share of an int64, rounded down: the high half of a product of 128 bits."""
        let, half = self._team.builder.let, tirx.const(32, "uint64")

        def low_half(value: Expr) -> Expr:
            return let(value.astype("uint32").astype("uint64"))

        low, high, wide = low_half(self.word(share)), low_half(self.word(share + 1)), total.astype("uint64")
        inner = let(high * low_half(wide) + (low * low_half(wide) >> half))
        outer = let(low * (wide >> half) + low_half(inner))
        return let(_wide(high * (wide >> half) + (inner >> half) + (outer >> half)))


class _Candidates:
    """A member's tokens that may still be picked: for each an id, a key to rank it by, and its odds."""

    def __init__(self, team: Team, scratch: Any, width: int) -> None:
        self.team, self.builder = team, team.builder
        self._room, self._scratch = -(-width // team.size), scratch
        self.first = self.builder.let(team.member * self._room)
        self.count = self.builder.register(self.below(width))

    def below(self, end: Expr) -> Expr:
        """Count this member's ids below one."""
        return larger(smaller(end - self.first, self._room), 0).astype(self.team.member.ty.dtype)

    def get(self, array: int, place: Expr) -> Expr:
        return self.builder.let(self.team.load(self._address(array, place)))

    def set(self, array: int, place: Expr, word: Expr) -> None:
        self._address(array, place).store(_word(word))

    def _address(self, array: int, place: Expr) -> Any:
        # Members' entries alternate, so that a GPU's threads read neighbouring words.
        return self._scratch + 4 * ((array * self._room + place) * self.team.size + self.team.member)

    def odds(self, place: Expr) -> Expr:
        return self.builder.let(self.team.as_float(self.get(_ODDS, place)))

    def whole(self, value: Expr) -> Expr:
        """Round down a float from 0 to 2**50, in two halves, since AVX2 converts no vector to int64."""
        team, value = self.team, self.builder.let(value)
        high = self.builder.let(_word(value * team.real(2.0**-20)))
        low = _word(team.fma(high.astype("float32"), team.real(-(2.0**20)), value))
        return self.builder.let((_wide(high) << _wide(20)) + _wide(low))

    def weight(self, place: Expr) -> Expr:
        return self.whole(self.odds(place))

    def reduce(self, initial: Expr, combine: Callable[[Expr, Expr], Expr], term: Term, count: Expr = None) -> Expr:
        result = self.builder.register(initial)
        with self.builder.loop(self.count.value if count is None else count) as place:
            result.value = combine(result.value, term(place))
        return result.value

    def total(self, term: Term) -> Expr:
        return self.team.scan(self.reduce(_wide(0), tirx.Add, term))[1]

    def largest(self, term: Term) -> Expr:
        return self.team.largest(self.reduce(_word(-_MOST), tirx.Max, term))

    def least(self, term: Term) -> Expr:
        return self.builder.let(0 - self.largest(lambda place: 0 - term(place)))

    def keep(self, wanted: Term) -> None:
        kept = self.builder.register(self.below(0))
        with self.builder.loop(self.count.value) as place, self.builder.when(wanted(place)):
            for array in _ARRAYS:
                self.set(array, kept.value, self.get(array, place))
            kept.value += 1
        self.count.value = kept.value

    def narrow(self, measure: Term, target: Expr) -> Expr:
        """Keep the candidates from the highest key at which their measure reaches a target, and return that key."""
        builder, team = self.builder, self.team
        edge, least = builder.register(_wide(-(2**31))), self.least(lambda place: self.get(_KEYS, place))
        with builder.loop(32) as turn:
            trial = builder.let(_word(edge.value + (_wide(1) << _wide(31 - turn))))

            def reaches(place: Expr) -> Expr:
                return self.get(_KEYS, place) >= trial

            with builder.when(trial <= least):
                edge.value = _wide(trial)
            with builder.when(trial > least):
                mass, count = builder.register(_wide(0)), builder.register(_word(0))
                with builder.loop(self.count.value) as place:
                    mass.value += tirx.Select(reaches(place), measure(place), _wide(0))
                    count.value += _word(reaches(place))
                with builder.when(team.scan(mass.value)[1] >= target):
                    edge.value = _wide(trial)
                    # Only to shorten the later turns.
                    with builder.when(4 * count.value < self.count.value):
                        self.keep(reaches)
        found = builder.let(_word(edge.value))
        self.keep(lambda place: self.get(_KEYS, place) >= found)
        return found


def sample_row(team: Team, row: Expr, width: int, logits: Any, orders: Any, scratch: Any, picks: Any) -> None:
    builder, header = team.builder, _Header(team, orders, row)
    logits, task = logits + 4 * width * _wide(row), header.word(Field.TASK)
    with builder.when(tirx.NE(task, _word(SKIP))):
        candidates, token = _Candidates(team, scratch, width), builder.register(task)
        finite = tirx.all(_read(candidates, logits), task < width)
        with builder.when(tirx.all(finite, tirx.EQ(task, _word(PICK)))):
            candidates.count.value = candidates.below(smaller(header.word(Field.VOCABULARY), width))
            _edit(candidates, header, orders)
            _pick(candidates, header, token)
        with builder.when(tirx.EQ(_word(team.member), _word(0))):
            (picks + 8 * row).store(tirx.Select(finite, token.value, _word(NOT_FINITE)))
            (picks + 8 * row + 4).store(team.load(logits + 4 * larger(smaller(token.value, width - 1), 0)))


def _read(candidates: _Candidates, logits: Any) -> Expr:
    """Make a key of each logit, and tell whether all are finite."""
    team, limit = candidates.team, _bits_of(_LARGEST_LOGIT)

    def magnitude(place: Expr) -> Expr:
        bits = team.builder.let(team.load(logits + 4 * (candidates.first + place)))
        candidates.set(_KEYS, place, larger(smaller(team.key(bits), limit), -limit))
        return bits & _MOST

    return candidates.largest(magnitude) < _bits_of(math.inf)


def _edit(candidates: _Candidates, header: _Header, orders: Any) -> None:
    team, builder = candidates.team, candidates.builder
    edits, mask = orders + 4 * header.word(Field.EDITS), header.word(Field.MASK)

    def limited(value: Expr) -> Expr:
        return builder.let(larger(smaller(value, team.real(_LARGEST_LOGIT)), team.real(-_LARGEST_LOGIT)))

    with builder.loop(header.word(Field.EDIT_COUNT)) as number:
        place = builder.let(team.load(edits + 12 * number) - candidates.first)
        with builder.when(tirx.all(place >= 0, place < candidates.count.value)):
            penalty, addend = (builder.let(team.as_float(team.load(edits + 12 * number + at))) for at in (4, 8))
            key = candidates.get(_KEYS, place)
            logit = team.value(key)
            logit = limited(limited(tirx.Select(key < 0, logit * penalty, team.divide(logit, penalty))) + addend)
            candidates.set(_KEYS, place, tirx.Select(penalty > 0, team.key(team.as_bits(logit)), _word(_BANNED)))
    with builder.when(mask > 0), builder.loop(candidates.count.value) as place:
        token = builder.let(_word(candidates.first + place))
        allowed = (team.load(orders + 4 * (mask + (token >> 5))) >> (token & 31)) & 1
        candidates.set(_KEYS, place, tirx.Select(allowed > 0, candidates.get(_KEYS, place), _word(_BANNED)))


def _pick(candidates: _Candidates, header: _Header, token: Any) -> None:
    team, builder = candidates.team, candidates.builder
    top, inverse = (
        candidates.largest(lambda place: candidates.get(_KEYS, place)),
        header.word(Field.INVERSE_TEMPERATURE),
    )
    with builder.when(inverse <= 0):
        token.value = candidates.least(
            lambda place: tirx.Select(candidates.get(_KEYS, place) < top, _word(_MOST), _word(candidates.first + place))
        )
    with builder.when(inverse > 0):
        with builder.loop(candidates.count.value) as place:
            candidates.set(_IDS, place, candidates.first + place)
        top_k, min_p = header.word(Field.TOP_K), header.word(Field.MIN_P)
        with builder.when(tirx.all(top_k > 0, top_k < header.word(Field.VOCABULARY))):
            _top_k(candidates, top_k)
        _score(candidates, team.value(top), team.as_float(inverse))
        with builder.when(header.is_on(Field.TOP_P)):
            _nucleus(candidates, header, Field.TOP_P)
        with builder.when(min_p > 0):
            least = builder.let(team.as_float(min_p) * team.real(2.0**_WEIGHT_BITS))
            candidates.keep(lambda place: candidates.odds(place) >= least)
        with builder.when(header.is_on(Field.TYPICAL_P)):
            _rank_by_typicality(candidates)
            _nucleus(candidates, header, Field.TYPICAL_P)
        with builder.when(header.is_on(Field.XTC_THRESHOLD)):
            _exclude_top_choices(candidates, header)
        token.value = _draw(candidates, header)


def _top_k(candidates: _Candidates, count: Expr) -> None:
    """A tie goes to the lower id."""
    builder, edge = candidates.builder, candidates.narrow(lambda _: _wide(1), _wide(count))

    def tied(place: Expr) -> Expr:
        return _wide(candidates.get(_KEYS, place) <= edge)

    earlier, _ = candidates.team.scan(candidates.reduce(_wide(0), tirx.Add, tied))
    room = builder.register(count - candidates.total(lambda place: 1 - tied(place)) - earlier)

    def fits(place: Expr) -> Expr:
        room.value -= tied(place)
        return tirx.any(tied(place) < 1, room.value >= 0)

    candidates.keep(fits)


def _score(candidates: _Candidates, top: Expr, inverse_temperature: Expr) -> None:
    """Rank by (logit - top) / temperature, and make odds of its exponential."""
    team, builder, real = candidates.team, candidates.builder, candidates.team.real
    with builder.loop(candidates.count.value) as place:
        logit = team.value(candidates.get(_KEYS, place))
        rest = builder.let(larger(builder.let((logit - top) * inverse_temperature), real(_LOWEST_SCORE)))
        candidates.set(_KEYS, place, team.key(team.as_bits(rest)))
        shifted = builder.let(team.fma(rest, real(1 / math.log(2)), real(_ROUNDER)))
        doublings = builder.let(shifted - real(_ROUNDER))
        for part in (math.log(2), math.log(2) - float(np.float32(math.log(2)))):
            rest = builder.let(team.fma(doublings, real(-part), rest))
        series = real(1 / math.factorial(6))
        for degree in reversed(range(6)):
            series = team.fma(series, rest, real(1 / math.factorial(degree)))
        power = team.as_float((_word(doublings) + (127 + _WEIGHT_BITS)) << 23)
        candidates.set(_ODDS, place, team.as_bits(series * power))


def _share_of_weight(candidates: _Candidates, header: _Header, share: Field) -> Expr:
    """At least 1."""
    part = header.part(share, candidates.total(candidates.weight))
    return candidates.builder.let(part + _wide(part < 1))


def _nucleus(candidates: _Candidates, header: _Header, share: Field) -> None:
    """Keep the highest keys that together take in a share of the weight. Ties stay together."""
    candidates.narrow(candidates.weight, _share_of_weight(candidates, header, share))


def _rank_by_typicality(candidates: _Candidates) -> None:
    """|-log p - entropy| is |score - mean score|: the normalizer, and with it every logarithm, cancels."""
    team, builder = candidates.team, candidates.builder

    def depth(place: Expr) -> Expr:
        return team.value(builder.let(0 - candidates.get(_KEYS, place)))

    weighted = candidates.total(lambda place: candidates.whole(candidates.odds(place) * depth(place)))
    mean = builder.let(team.divide(weighted.astype("float32"), candidates.total(candidates.weight).astype("float32")))
    with builder.loop(candidates.count.value) as place:
        candidates.set(_KEYS, place, 0 - (team.as_bits(depth(place) - mean) & _MOST))


def _exclude_top_choices(candidates: _Candidates, header: _Header) -> None:
    """Of the tokens that reach the threshold, keep only the first least likely."""
    threshold = _share_of_weight(candidates, header, Field.XTC_THRESHOLD)

    def likely_odds(place: Expr) -> Expr:
        return tirx.Select(candidates.weight(place) >= threshold, candidates.get(_ODDS, place), _word(_MOST))

    least = candidates.least(likely_odds)
    spared = candidates.least(
        lambda place: tirx.Select(likely_odds(place) > least, _word(_MOST), candidates.get(_IDS, place))
    )
    candidates.keep(lambda place: tirx.any(likely_odds(place) >= _MOST, tirx.EQ(candidates.get(_IDS, place), spared)))


def _draw(candidates: _Candidates, header: _Header) -> Expr:
    """Return the id at which the running weight passes the random share of the total."""
    builder, count = candidates.builder, candidates.count.value
    earlier, total = candidates.team.scan(candidates.reduce(_wide(0), tirx.Add, candidates.weight))
    ahead, token = builder.register(header.part(Field.RANDOM, total) - earlier), builder.register(_word(0))

    def falls_in(weight: Expr) -> Any:
        return builder.when(tirx.all(ahead.value >= 0, ahead.value < weight))

    # By blocks, whose sums vectorize.
    with builder.loop(pieces(count, _BLOCK)) as block, builder.when(ahead.value >= 0):
        start = builder.let(block * _BLOCK)
        size = builder.let(smaller(count - start, _BLOCK))
        mass = candidates.reduce(_wide(0), tirx.Add, lambda place: candidates.weight(start + place), size)
        with falls_in(mass), builder.loop(size) as place:
            weight = candidates.weight(start + place)
            with falls_in(weight):
                token.value = candidates.get(_IDS, start + place)
            ahead.value -= weight
        ahead.value -= mass
    return candidates.team.largest(token.value)
