"""Calls to the functions that `cuda.h` and `metal.h` both define.

Indices are int32, values are float32, and raw bits are uint32. A pair is two f16 in a uint32, the first in its low
half. Nothing here relies on infinity or on how a compiler joins `a * b + c`: sums are written with `fma`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import tirx

from precast.compiler.kernels.builder import Expr

WARP = 32
_SUFFIXES = {"float16": "", "bfloat16": "_bf16"}


def call(dtype: str, name: str, *arguments: Expr) -> Expr:
    return tirx.call_extern(dtype, f"gpu::{name}", *arguments)


def integer(value: Expr) -> Expr:
    return tirx.const(value, "int32") if isinstance(value, int) else value.astype("int32")


def word(value: Expr) -> Expr:
    return tirx.const(value, "uint32") if isinstance(value, int) else value.astype("uint32")


def wide(value: Expr) -> Expr:
    """Widen an index, ahead of a product that may pass 2 GB."""
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


def real(value: Expr) -> Expr:
    if isinstance(value, int | float):
        # By its bits, because TVM writes a float into Metal source with only seven digits.
        return from_bits(word(int(np.float32(value).view(np.uint32))))
    return value.astype("float32")


def equal(first: Expr, second: Expr) -> Expr:
    return tirx.EQ(integer(first), integer(second))


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    """Both sides are computed."""
    return tirx.Select(condition, chosen, otherwise)


def maximum(first: Expr, second: Expr) -> Expr:
    return tirx.Max(first, second)


def at_most(x: Expr, limit: Expr) -> Expr:
    """Unlike the device's own minimum, this keeps a NaN."""
    return select(x > real(limit), real(limit), x)


def at_least(x: Expr, limit: Expr) -> Expr:
    return select(x < real(limit), real(limit), x)


def field(bits: Expr, shift: int, mask: int) -> Expr:
    return (bits >> word(shift) if shift else bits) & word(mask)


def to_bits(value: Expr) -> Expr:
    return call("uint32", "to_bits", value)


def from_bits(bits: Expr) -> Expr:
    return call("float32", "from_bits", bits)


def magnitude_bits(value: Expr) -> Expr:
    """Order magnitudes as integers, among which infinity and then NaN are the largest."""
    return to_bits(value) & word(0x7FFFFFFF)


def is_nan(value: Expr) -> Expr:
    return magnitude_bits(value) > word(0x7F800000)


def fma(first: Expr, second: Expr, addend: Expr) -> Expr:
    return call("float32", "multiply_add", real(first), real(second), real(addend))


def divide(dividend: Expr, divisor: Expr) -> Expr:
    return call("float32", "divide", real(dividend), real(divisor))


def square_root(x: Expr) -> Expr:
    return call("float32", "square_root", x)


def exp(x: Expr) -> Expr:
    return call("float32", "exponential", x)


def exp2(x: Expr) -> Expr:
    """To within two units in the last place, and exactly 1 at 0. Results below the normal range may be 0."""
    return call("float32", "power_of_two", x)


def log(x: Expr) -> Expr:
    return call("float32", "logarithm", x)


def nearest(x: Expr) -> Expr:
    """Round to a whole number, a tie to the even one."""
    return call("float32", "nearest", x)


def pair_of(low: Expr, high: Expr, dtype: str = "float16") -> Expr:
    return call("uint32", f"pair_of{_SUFFIXES[dtype]}", real(low), real(high))


def floats_of(bits: Expr, dtype: str) -> list[Expr]:
    """Widen the values of one type that fill a word."""
    match dtype:
        case "float16":
            return [call("float32", name, bits) for name in ("low_half", "high_half")]
        case "bfloat16":
            return [from_bits(bits << word(16)), from_bits(bits & word(0xFFFF0000))]
        case "int8":
            return [real(integer(bits << word(24 - shift)) >> 24) for shift in range(0, 32, 8)]
    return [from_bits(bits)]


def repeat_halves(pair: Expr) -> list[Expr]:
    """Return a pair of the first half, and a pair of the second."""
    return [call("uint32", name, pair) for name in ("repeat_low", "repeat_high")]


def pair_from_codes(bits: Expr, width: int, zero: int = 0) -> Expr:
    """Convert the low `width` bits of each half of a word, less `zero`, exactly. `width` is at most 10."""
    return call("uint32", "pair_from_codes", bits, word(0x10001 * (2**width - 1)), word(zero))


def pair_multiply(first: Expr, second: Expr) -> Expr:
    return call("uint32", "pair_multiply", first, second)


def pair_fma(first: Expr, second: Expr, addend: Expr) -> Expr:
    return call("uint32", "pair_multiply_add", first, second, addend)


def exchange(value: Expr, mask: int) -> Expr:
    """Return the value of the lane `lane ^ mask`. Every lane of the warp must take part."""
    if value.ty.dtype == "float32":
        return from_bits(exchange(to_bits(value), mask))
    return call("uint32", "exchange", word(value), mask).astype(value.ty.dtype)


def token_operand(pair: Expr, lane: Expr) -> Expr:
    """Make a right-hand operand from pairs in which lane 4 * g + t has token g. Every lane must take part."""
    return call("uint32", "token_operand", pair, lane)


def multiply_tiles(
    left: Sequence[Sequence[Expr]], right: Sequence[Expr], sums: Expr, first: Expr = 0, dtype: str = "float16"
) -> Any:
    """Return the statement that adds a 16 by 16 matrix times a 16 by 8 one to four sums, on a warp's matrix unit.

    The lane 4 * g + t gives two pairs of columns, chosen by t, for each of the two rows that g chooses. `right` comes
    from `token_operand` or `SharedPointer.operands`. From `sums[first]` on lie the lane's first row's sums for the
    columns 2t and 2t + 1, and then its second row's.
    """
    upper, lower = left
    operands = upper[0], lower[0], upper[1], lower[1], *right
    return tirx.Evaluate(call("void", f"multiply_tiles{_SUFFIXES[dtype]}", *operands, sums, integer(first)))
