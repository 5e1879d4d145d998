"""Kernels that walk each packed sequence from its first row to its last: numbering its tokens, and pooling them."""

from precast.compiler.kernels.builder import Expr, PrimFunc, larger, pieces
from precast.compiler.kernels.gpu.builder import Builder, Pointer
from precast.compiler.kernels.gpu.primitives import (
    WARP,
    at_least,
    divide,
    equal,
    fma,
    integer,
    real,
    select,
    square_root,
    wide,
)
from precast.compiler.kernels.packed import NumberingTensors, PoolTensors
from precast.models.ops import Pool

WARPS = 4


def number_tokens(padding: int | None) -> PrimFunc:
    """A warp has a sequence. Where padding counts, each lane reads the ids that lie between its tokens."""
    builder = Builder()
    tensors = NumberingTensors(builder)
    with builder.launch(tensors.sequences, warps=1) as thread:
        start, end = tensors.starts.integer(thread.x), tensors.starts.integer(thread.x + 1)
        skipped = builder.register(integer(0))
        with builder.loop(pieces(end - start, WARP)) as turn:
            token = builder.let(start + WARP * turn + thread.lane)
            with builder.when(token < end):
                position = token - start
                if padding is not None:
                    first = builder.let(larger(token - WARP + 1, start))
                    with builder.loop(token + 1 - first) as offset:
                        skipped.value += integer(equal(tensors.ids.integer(first + offset), padding))
                    is_padding = equal(tensors.ids.integer(token), padding)
                    position = select(is_padding, integer(padding), position - skipped.value + padding + 1)
                (tensors.positions + 4 * token).store(position)
    return builder.finish()


def pool(op: Pool) -> PrimFunc:
    """A thread has one column of one sequence."""
    builder = Builder()
    tensors = PoolTensors(builder, op)
    with builder.launch(tensors.sequences, -(-op.width // (WARP * WARPS)), warps=WARPS) as thread:
        start, end = tensors.starts.integer(thread.x), tensors.starts.integer(thread.x + 1)
        first, column = tensors.firsts.integer(thread.x), builder.let(WARP * WARPS * thread.y + thread.index)
        with builder.when(column < op.width):
            rows = tensors.inputs + 4 * (wide(first) * op.width + column)
            for number, mode in enumerate(op.modes):
                pooled = _pooled(mode, rows, op.width, builder.let(end - first), builder.let(first - start))
                (tensors.outputs + 4 * ((thread.x * len(op.modes) + number) * op.width + column)).store(pooled)
    return builder.finish()


def _pooled(mode: str, rows: Pointer, width: int, length: Expr, skipped: Expr) -> Expr:
    builder = rows.builder
    if mode in ("cls", "lasttoken"):
        return rows.real(0 if mode == "cls" else wide(length - 1) * width)
    total, shares = builder.register(rows.real(0) if mode == "max" else real(0)), builder.register(integer(0))
    with builder.loop(length) as row:
        value, share = rows.real(wide(row) * width), skipped + row + 1 if mode == "weightedmean" else integer(1)
        if mode == "max":
            # Zero times the value keeps a NaN, which a comparison would drop.
            total.value = fma(value, 0, at_least(total.value, value))
        else:
            total.value, shares.value = fma(value, real(share), total.value), shares.value + share
    if mode == "max":
        return total.value
    return divide(
        total.value, square_root(real(shares.value)) if mode == "mean_sqrt_len_tokens" else real(shares.value)
    )
