"""Kernels that walk each packed sequence from its first row to its last: numbering its tokens, and pooling them."""

from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index
from precast.compiler.kernels.cpu.primitives import (
    LANES,
    constant,
    convert,
    divide,
    first_lanes,
    fma,
    load_padded,
    maximum,
    splat,
    square_root,
)
from precast.compiler.kernels.packed import NumberingTensors, PoolTensors
from precast.models.ops import Pool


def number_tokens(padding: int | None) -> PrimFunc:
    builder = Builder()
    tensors = NumberingTensors(builder)
    with builder.loop(tensors.sequences) as sequence:
        start, last = tensors.starts.integer(sequence), builder.register(index(-1 if padding is None else padding))
        with builder.loop(tensors.starts.integer(sequence + 1) - start) as offset:
            position = last.value + 1
            if padding is not None:
                position = tirx.Select(
                    tirx.EQ(tensors.ids.integer(start + offset), index(padding)), index(padding), position
                )
            (tensors.positions + 4 * (start + offset)).store(position.astype("int32"))
            last.value = tirx.max(position, last.value)
    return builder.finish()


def pool(op: Pool) -> PrimFunc:
    builder = Builder()
    tensors = PoolTensors(builder, op)
    with builder.parallel(tensors.sequences) as sequence:
        start, end = tensors.starts.integer(sequence), tensors.starts.integer(sequence + 1)
        first = tensors.firsts.integer(sequence)
        for column, count in builder.chunks(op.width, LANES):
            rows = builder.pin(tensors.inputs + 4 * (first * op.width + column))
            for number, mode in enumerate(op.modes):
                pooled = _pooled(mode, rows, op.width, count, builder.let(end - first), builder.let(first - start))
                place = (sequence * len(op.modes) + number) * op.width + column
                (tensors.outputs + 4 * place).store(first_lanes(builder.let(pooled), count))
    return builder.finish()


def _pooled(mode: str, rows: Pointer, width: int, columns: int, length: Expr, skipped: Expr) -> Expr:
    builder = rows.builder

    def read(row: Expr) -> Expr:
        return load_padded(rows + 4 * width * row, columns)

    if mode in ("cls", "lasttoken"):
        return read(0 if mode == "cls" else length - 1)
    total, shares = builder.register(read(0) if mode == "max" else constant(0)), builder.register(index(0))
    with builder.loop(length) as row:
        values, share = read(row), builder.let(skipped + row + 1 if mode == "weightedmean" else index(1))
        if mode == "max":
            # Zero times the value keeps a NaN, which a comparison would drop.
            total.value = fma(values, 0.0, maximum(values, total.value))
        else:
            total.value, shares.value = fma(values, splat(convert(share, "float32")), total.value), shares.value + share
    if mode == "max":
        return total.value
    divisor = builder.let(splat(convert(shares.value, "float32")))
    return divide(total.value, square_root(divisor) if mode == "mean_sqrt_len_tokens" else divisor)
