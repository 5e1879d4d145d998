"""The Hadamard transform of each 32 columns, by butterflies among the lanes of a warp."""

from precast.compiler.formats import GROUP
from precast.compiler.kernels.builder import PrimFunc, size, smaller
from precast.compiler.kernels.gpu.builder import Builder
from precast.compiler.kernels.gpu.primitives import equal, exchange, real, select
from precast.compiler.kernels.gpu.rows import WARPS


def rotate_columns(slots: int, stride: int, columns: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, slots * stride), "float32")
    factors = builder.vector("factors", columns)
    outputs = builder.tensor("outputs", (tokens, slots * stride), "float32")
    whole = columns - columns % GROUP
    with builder.launch(tokens, slots, warps=WARPS) as thread:
        source, destination = (each + 4 * stride * (thread.x * slots + thread.y) for each in (inputs, outputs))
        if whole:
            with thread.share(whole) as column:
                value = builder.let(source.real(column) * factors.real(column))
                for distance in (1, 2, 4, 8, 16):
                    other = builder.let(exchange(value, distance))
                    value = builder.let(select(equal(column & distance, 0), other + value, other - value))
                (destination + 4 * column).store(value * real(GROUP**-0.5))
        if stride > whole:
            with thread.share(stride - whole) as extra:
                column = builder.let(smaller(whole + extra, columns - 1))
                value = select(extra < columns - whole, source.real(column) * factors.real(column), real(0))
                (destination + 4 * (whole + extra)).store(value)
    return builder.finish()
