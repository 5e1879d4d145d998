"""Choosing each token's experts, the likeliest first.

Any logits give distinct experts that exist, since later kernels take them for addresses. NaN ranks highest, so that
it reaches the shares.
"""

import math

from tvm import tirx

from precast.compiler.formats import round_up
from precast.compiler.kernels.builder import Expr, PrimFunc, size
from precast.compiler.kernels.cpu import functions
from precast.compiler.kernels.cpu.builder import Builder, index
from precast.compiler.kernels.cpu.primitives import (
    LANES,
    bits_as,
    constant,
    divide,
    first_lanes,
    fold,
    like,
    load_padded,
    maximum,
    minimum,
    multiply,
    select,
    splat,
    vector,
)
from precast.models.ops.formulas import sigmoid

_INTEGERS = vector("int32", LANES)
_INFINITY_BITS = 0x7F800000
_HIGHEST, _ABSENT = 2**31 - 1, -(2**31)


def _reflect(bits: Expr) -> Expr:
    """Turn the bits of floats into integers that sort as the floats do, or back."""
    return bits ^ ((bits >> like(31, bits)) & like(_HIGHEST, bits))


def _score_of(rank: Expr) -> Expr:
    return bits_as(_reflect(rank), "float32")


def _is_nan(values: Expr) -> Expr:
    bits = bits_as(values, "int32")
    return (bits & like(_HIGHEST, bits)) > like(_INFINITY_BITS, bits)


class _Ranking:
    """Scores on the stack, as integers."""

    def __init__(self, builder: Builder, count: int) -> None:
        self.builder, self.vectors = builder, round_up(count, LANES) // LANES
        self.ranks = builder.stack(4 * LANES * self.vectors)
        (self.ranks + 4 * LANES * (self.vectors - 1)).store(constant(_ABSENT, _INTEGERS))

    def enter(self, start: Expr, scores: Expr, count: int) -> None:
        # Adding zero makes the two zeros one.
        scores = self.builder.let(scores + like(0.0, scores))
        bits = self.builder.let(bits_as(scores, "int32"))
        ranks = self.builder.let(select(_is_nan(scores), like(_HIGHEST, bits), _reflect(bits)))
        (self.ranks + 4 * start).store(first_lanes(ranks, count))

    def remove(self, start: Expr, count: int) -> None:
        for offset, lanes in self.builder.chunks(count, LANES):
            (self.ranks + 4 * (start + offset)).store(constant(_ABSENT, vector("int32", lanes)))

    def take(self) -> tuple[Expr, Expr]:
        """Remove the first of the highest, and return its number and score."""
        builder = self.builder
        highest, first = (builder.register(constant(start, _INTEGERS)) for start in (_ABSENT, _HIGHEST))
        with builder.loop(self.vectors) as at:
            highest.value = maximum((self.ranks + 4 * LANES * at).load(_INTEGERS), highest.value)
        best = fold(builder, highest.value, maximum)
        with builder.loop(self.vectors) as at:
            numbers = tirx.Ramp(0, 1, LANES) + splat((LANES * at).astype("int32"))
            matches = tirx.EQ((self.ranks + 4 * LANES * at).load(_INTEGERS), splat(best))
            first.value = minimum(select(matches, numbers, _HIGHEST), first.value)
        number = builder.let(index(fold(builder, first.value, minimum)))
        self.remove(number, 1)
        return number, builder.let(_score_of(best))

    def best_two(self, start: Expr, count: int) -> Expr:
        """Add up the two highest scores of a run."""
        first, second = (self.builder.register(constant(_ABSENT, "int32")) for _ in range(2))
        with self.builder.loop(count) as at:
            rank = (self.ranks + 4 * (start + at)).load("int32")
            second.value = maximum(minimum(rank, first.value), second.value)
            first.value = maximum(rank, first.value)
        return _score_of(first.value) + _score_of(second.value)


def route(experts: int, chosen: int, renormalize: bool) -> PrimFunc:
    """Pick the largest logits, ties by number, and give each its share of the softmax."""
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("logits", (tokens, experts), "float32")
    choices = builder.tensor("choices", (tokens, chosen), "int32")
    shares = builder.tensor("shares", (tokens, chosen), "float32")
    with builder.parallel_rows(tokens) as token:
        logits, picks = builder.pin(inputs + 4 * experts * token), builder.pin(choices + 4 * chosen * token)
        ranking = _Ranking(builder, experts)
        for start, count in builder.chunks(experts, LANES):
            ranking.enter(start, load_padded(logits + 4 * start, count), count)
        with builder.loop(chosen) as slot:
            (picks + 4 * slot).store(ranking.take()[0].astype("int32"))
        largest = (logits + 4 * picks.integer(0)).load("float32")
        weights, total = builder.pin(shares + 4 * chosen * token), builder.register(constant(0, "float32"))
        with builder.loop(chosen) as slot:
            weight = functions.exp(builder, (logits + 4 * picks.integer(slot)).load("float32") - largest)
            (weights + 4 * slot).store(weight)
            total.value += weight
        if not renormalize:
            sums = builder.register(constant(0))
            for start, count in builder.chunks(experts, LANES):
                sums.value += functions.exp(builder, load_padded(logits + 4 * start, count, -math.inf) - splat(largest))
            total.value = fold(builder, sums.value, tirx.Add)
        with builder.loop(chosen) as slot:
            (weights + 4 * slot).store(divide((weights + 4 * slot).load("float32"), total.value))
    return builder.finish()


def route_in_groups(experts: int, chosen: int, renormalize: bool, groups: int, kept: int, scale: float) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("logits", (tokens, experts), "float32")
    bias = builder.vector("bias", experts)
    choices = builder.tensor("choices", (tokens, chosen), "int32")
    shares = builder.tensor("shares", (tokens, chosen), "float32")
    with builder.parallel_rows(tokens) as token:
        ranking, sigmoids = _Ranking(builder, experts), builder.stack(4 * round_up(experts, LANES))
        for start, count in builder.chunks(experts, LANES):
            values = functions.apply(builder, sigmoid, load_padded(inputs + 4 * (experts * token + start), count))
            (sigmoids + 4 * start).store(values)
            ranking.enter(start, values + load_padded(bias + 4 * start, count), count)
        if kept < groups:
            _keep_groups(ranking, groups, kept, experts // groups)

        weights, total = builder.pin(shares + 4 * chosen * token), builder.register(constant(0, "float32"))
        with builder.loop(chosen) as slot:
            expert, score = ranking.take()
            weight = builder.let(select(_is_nan(score), score, (sigmoids + 4 * expert).load("float32")))
            (choices + 4 * (chosen * token + slot)).store(expert.astype("int32"))
            (weights + 4 * slot).store(weight)
            total.value += weight
        with builder.loop(chosen) as slot:
            weight = (weights + 4 * slot).load("float32")
            (weights + 4 * slot).store(multiply(divide(weight, total.value) if renormalize else weight, scale))
    return builder.finish()


def _keep_groups(experts: _Ranking, count: int, kept: int, group_size: int) -> None:
    builder = experts.builder
    groups = _Ranking(builder, count)
    with builder.loop(count) as group:
        groups.enter(group, experts.best_two(group * group_size, group_size), 1)
    with builder.loop(kept):
        groups.take()
    with builder.loop(count) as group, builder.when(groups.ranks.integer(group) > _ABSENT):
        experts.remove(group * group_size, group_size)


def scale_shares(experts: int, chosen: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    choices = builder.tensor("choices", (tokens, chosen), "int32")
    shares, scales = builder.tensor("shares", (tokens, chosen), "float32"), builder.vector("scales", experts)
    outputs = builder.tensor("outputs", (tokens, chosen), "float32")
    with builder.loop(tokens * chosen) as choice:
        scale = (scales + 4 * choices.integer(choice)).load("float32")
        (outputs + 4 * choice).store(multiply((shares + 4 * choice).load("float32"), scale))
    return builder.finish()


def choose_all(chosen: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    builder.tensor("positions", (tokens,), "int32")
    choices = builder.tensor("choices", (tokens, chosen), "int32")
    with builder.loop(tokens) as token, builder.loop(chosen) as slot:
        (choices + 4 * (token * chosen + slot)).store(slot.astype("int32"))
    return builder.finish()
