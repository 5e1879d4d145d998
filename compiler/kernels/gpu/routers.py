"""Choosing each token's experts, with a block for each token.

Later kernels take a choice for an address. Scores are therefore ranked as integers, which gives distinct experts
whatever the logits are. A NaN ranks first, so that it reaches the shares.
"""

from collections.abc import Callable

from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc, quotient, size, smaller
from precast.compiler.kernels.gpu.builder import Array, Builder, Thread
from precast.compiler.kernels.gpu.functions import apply
from precast.compiler.kernels.gpu.primitives import (
    WARP,
    divide,
    equal,
    exp,
    fma,
    from_bits,
    integer,
    is_nan,
    maximum,
    real,
    select,
    to_bits,
    word,
)
from precast.models.ops.formulas import sigmoid

_FIRST, _LAST = 0x7FFFFFFF, -0x7FFFFFFF
"""The key of a NaN, and one below that of any score."""


def _flip_negative(bits: Expr) -> Expr:
    return select(bits < 0, bits ^ integer(0x7FFFFFFF), bits)


def _key(score: Expr) -> Expr:
    return select(is_nan(score), integer(_FIRST), _flip_negative(integer(to_bits(score))))


def _score(key: Expr) -> Expr:
    return from_bits(word(_flip_negative(key)))


def rank_of(builder: Builder, key: Callable[[Expr], Expr], count: Expr, number: Expr) -> Expr:
    """Count those that come before `number`: larger keys, and equal ones with a lower number."""
    own, rank = builder.let(key(number)), builder.register(integer(0))
    with builder.loop(count) as other:
        theirs = builder.let(key(other))
        rank.value += integer(tirx.any(theirs > own, tirx.all(equal(theirs, own), other < number)))
    return rank.value


def route(experts: int, chosen: int, renormalize: bool) -> PrimFunc:
    """Pick the largest logits, ties by number, and give each its share of the softmax."""
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("logits", (tokens, experts), "float32")
    choices = builder.tensor("choices", (tokens, chosen), "int32")
    shares = builder.tensor("shares", (tokens, chosen), "float32")
    with builder.launch(tokens, warps=4) as thread:
        logits, best = (inputs + 4 * experts * thread.x).pin(), builder.shared(chosen)
        keys = builder.shared(experts, "int32")
        with thread.share(experts) as expert:
            keys[expert] = _key(logits.real(expert))
        builder.barrier()
        with thread.share(experts) as expert:
            rank = rank_of(builder, keys.__getitem__, experts, expert)
            with builder.when(rank < chosen):
                (choices + 4 * (thread.x * chosen + rank)).store(expert)
                best[rank] = logits.real(expert)
        builder.barrier()
        largest, part = best[0], builder.register(real(0))
        with thread.share(chosen if renormalize else experts) as at:
            part.value += exp((best[at] if renormalize else logits.real(at)) - largest)
        total = thread.across_block(part.value, tirx.Add)
        with thread.share(chosen) as slot:
            (shares + 4 * (thread.x * chosen + slot)).store(divide(exp(best[slot] - largest), total))
    return builder.finish()


def route_in_groups(experts: int, chosen: int, renormalize: bool, groups: int, kept: int, scale: float) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("logits", (tokens, experts), "float32")
    bias = builder.vector("bias", experts)
    choices = builder.tensor("choices", (tokens, chosen), "int32")
    shares = builder.tensor("shares", (tokens, chosen), "float32")
    with builder.launch(tokens, warps=min(-(-experts // WARP), 8)) as thread:
        logits, best = (inputs + 4 * experts * thread.x).pin(), builder.shared(chosen)
        keys = builder.shared(experts, "int32")
        with thread.share(experts) as expert:
            keys[expert] = _key(builder.let(apply(builder, sigmoid, logits.real(expert)) + bias.real(expert)))
        builder.barrier()
        if kept < groups:
            _drop_groups(thread, keys, groups, experts // groups, kept)
        with thread.share(experts) as expert, builder.when(keys[expert] > _LAST):
            rank = rank_of(builder, keys.__getitem__, experts, expert)
            with builder.when(rank < chosen):
                (choices + 4 * (thread.x * chosen + rank)).store(expert)
                # Zero times the score carries a NaN of the bias into the share.
                best[rank] = fma(_score(keys[expert]), 0, apply(builder, sigmoid, logits.real(expert)))
        builder.barrier()
        with thread.share(chosen) as slot:
            share = best[slot]
            if renormalize:
                # As in transformers, the sum starts above zero, for sigmoids that all underflow.
                share = divide(share, sum((best[other] for other in range(chosen)), real(1e-20)))
            (shares + 4 * (thread.x * chosen + slot)).store(share * real(scale))
    return builder.finish()


def _drop_groups(thread: Thread, keys: Array, groups: int, members: int, kept: int) -> None:
    """Put last the experts of all but the `kept` groups whose best two add up highest."""
    builder = thread.builder
    group_keys = builder.shared(groups, "int32")
    with thread.share(groups) as group:
        first, second = builder.register(integer(_LAST)), builder.register(integer(_LAST))
        with builder.loop(members) as member:
            key = keys[group * members + member]
            second.value = maximum(second.value, smaller(first.value, key))
            first.value = maximum(first.value, key)
        group_keys[group] = _key(builder.let(_score(first.value) + _score(second.value)))
    builder.barrier()
    with thread.share(groups * members) as expert:
        rank = rank_of(builder, group_keys.__getitem__, groups, builder.let(quotient(expert, members)))
        keys[expert] = select(rank < kept, keys[expert], integer(_LAST))
    builder.barrier()


def scale_shares(experts: int, chosen: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    choices = builder.tensor("choices", (tokens, chosen), "int32")
    shares, scales = builder.tensor("shares", (tokens, chosen), "float32"), builder.vector("scales", experts)
    outputs = builder.tensor("outputs", (tokens, chosen), "float32")
    with builder.launch(tokens, warps=1) as thread, thread.share(chosen) as slot:
        choice = builder.let(thread.x * chosen + slot)
        (outputs + 4 * choice).store(shares.real(choice) * scales.real(choices.integer(choice)))
    return builder.finish()


def choose_all(chosen: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    builder.tensor("positions", (tokens,), "int32")
    choices = builder.tensor("choices", (tokens, chosen), "int32")
    with builder.launch(tokens, warps=1) as thread, thread.share(chosen) as expert:
        (choices + 4 * (thread.x * chosen + expert)).store(expert)
    return builder.finish()
