"""Activations as f16 for the matrix units, each row scaled by a power of two so that it cannot overflow.

A row is its values, padded with zeros to a multiple of 32 and with each run of 8 in the order of `weights.PAIRS`.
Then comes the float32 that undoes the scaling.
"""

from collections.abc import Callable

from precast.compiler.formats import GROUP, round_up
from precast.compiler.kernels.builder import Expr, smaller
from precast.compiler.kernels.gpu.builder import Pointer, Thread
from precast.compiler.kernels.gpu.primitives import (
    equal,
    from_bits,
    magnitude_bits,
    maximum,
    pair_of,
    real,
    select,
    word,
)
from precast.compiler.kernels.gpu.weights import PAIRS, RUN

Reader = Callable[[Expr], Expr]
"""Returns the value of a row at a column."""

_TOP_EXPONENT = 14
"""A row's largest value lands between 2**14 and 2**15."""
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23


def scale_offset(width: int) -> int:
    return 2 * round_up(width, GROUP)


def row_bytes(width: int) -> int:
    return scale_offset(width) + 32


def write_halves(thread: Thread, read: Reader, width: int, row: Pointer) -> None:
    """The whole block writes one row."""
    builder = thread.builder
    # The floor keeps both powers of two normal for a row of zeros.
    largest = builder.register(word((_TOP_EXPONENT + 2) << _MANTISSA_BITS))
    with thread.share(width) as column:
        largest.value = maximum(largest.value, magnitude_bits(read(column)))
    exponent = builder.let((thread.across_block(largest.value, maximum) >> word(_MANTISSA_BITS)) - word(_TOP_EXPONENT))
    factor = builder.let(from_bits((word(2 * _EXPONENT_BIAS) - exponent) << word(_MANTISSA_BITS)))

    def scaled(column: Expr) -> Expr:
        if width % GROUP == 0:
            return read(column) * factor
        return select(column < width, read(smaller(column, width - 1)) * factor, real(0))

    with thread.share(round_up(width, GROUP) // RUN) as run:
        pairs = [builder.let(pair_of(scaled(RUN * run + low), scaled(RUN * run + high))) for low, high in PAIRS]
        for number, pair in enumerate(pairs):
            (row + 2 * RUN * run + 4 * number).store(pair)
    with builder.when(equal(thread.index, 0)):
        (row + scale_offset(width)).store(exponent << word(_MANTISSA_BITS))


def write_unscaled(row: Pointer, column: Expr, value: Expr) -> None:
    """Write one value of a row that is known to fit f16. One thread must also `finish_unscaled` it."""
    place = column + (column & 1) - (column >> 1 & 1)
    (row + 2 * place).store(pair_of(value, 0), 2)


def finish_unscaled(row: Pointer, width: int) -> None:
    with row.builder.loop(-width % GROUP) as spare:
        write_unscaled(row, width + spare, real(0))
    (row + scale_offset(width)).store(real(1))
