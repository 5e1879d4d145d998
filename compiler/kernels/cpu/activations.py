"""Activations as int8, with a scale for each 32 values of a row.

A row is a run of 48-byte records: codes int8[32], the scale, the scale times the sum of the codes (which
multiplies a weight's minimum), the same for the first 16 codes alone, and -128 times the sum of the codes (which
undoes the offset of unsigned weights).
"""

from collections.abc import Callable, Sequence

from tvm import tirx

from precast.compiler.formats import GROUP, round_up
from precast.compiler.kernels.builder import Expr, quotient
from precast.compiler.kernels.cpu.builder import Builder, Pointer
from precast.compiler.kernels.cpu.primitives import (
    LANES,
    ROUNDER,
    bits_as,
    constant,
    convert,
    divide,
    fma,
    fold,
    like,
    maximum,
    multiply,
    select,
)
from precast.runtime.bundle.manifest import TensorFormat

SCALE, SCALED_SUM, SCALED_HALF_SUM, OFFSET = range(GROUP, GROUP + 16, 4)
RECORD_BYTES = 48

Reader = Callable[[Expr, int], Expr]
"""Given a first column and a count, return those values of a row as a vector padded with zeros."""


def row_bytes(width: int) -> int:
    return round_up(width, GROUP) // GROUP * RECORD_BYTES


def operand_bytes(format: TensorFormat, width: int) -> int | None:
    return row_bytes(width) if format.encoding == "int" else None


def quantize_group(builder: Builder, parts: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    """Return int32 codes within 127 for each vector, and the scale that they share."""
    # Magnitudes are compared as integers, where NaN is the largest, so that it survives in the scale.
    magnitudes = [bits_as(part, "int32") & constant(0x7FFFFFFF, f"int32x{LANES}") for part in parts]
    largest = builder.let(bits_as(fold(builder, maximum(magnitudes[0], magnitudes[-1]), maximum), "float32"))
    inverse = builder.let(select(largest > like(1e-30, largest), divide(127.0, largest), 0.0))
    rounded = [bits_as(fma(part, inverse, ROUNDER), "int32") for part in parts]
    codes = [builder.let(bits - bits_as(constant(ROUNDER), "int32")) for bits in rounded]
    return codes, builder.let(divide(largest, 127.0))


def write_quantized(builder: Builder, read: Reader, width: int, row: Pointer) -> None:
    for start, count in builder.chunks(width, GROUP):
        parts = [read(start + lane, min(count - lane, LANES)) if lane < count else constant(0) for lane in (0, LANES)]
        codes, scale = quantize_group(builder, parts)
        half = fold(builder, codes[0], tirx.Add)
        total = builder.let(half + fold(builder, codes[1], tirx.Add))
        record = row + quotient(start, GROUP) * RECORD_BYTES
        record.store(convert(codes[0], "int8"))
        (record + LANES).store(convert(codes[1], "int8"))
        (record + SCALE).store(scale)
        (record + SCALED_SUM).store(multiply(convert(total, "float32"), scale))
        (record + SCALED_HALF_SUM).store(multiply(convert(half, "float32"), scale))
        (record + OFFSET).store(total * -128)
