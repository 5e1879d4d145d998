"""Vector arithmetic whose rounding is the same on every processor.

Never write `*` between floats in a kernel: LLVM fuses a product into a following sum on processors that
can, and only there. `fma` is always fused and `multiply` never is.
"""

from collections.abc import Callable, Iterable

from tvm import tirx

from precast.compiler.kernels.builder import Expr
from precast.compiler.kernels.cpu.builder import Builder, Pointer, intrinsic

LANES = 16
"""The width in which sums are defined. LLVM splits it into registers."""

ROUNDER = 1.5 * 2**23
"""Adding this rounds a float below 2**22 to an integer, which the sum's low bits then hold."""


def vector(element: str, lanes: int) -> str:
    return f"{element}x{lanes}" if lanes > 1 else element


FLOATS = vector("float32", LANES)


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def lanes_of(value: Expr) -> int:
    return int(dtype_of(value).partition("x")[2] or 1)


def splat(scalar: Expr, lanes: int = LANES) -> Expr:
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def constant(number: float, dtype: str = FLOATS) -> Expr:
    element, _, lanes = dtype.partition("x")
    return splat(tirx.const(number, element), int(lanes or 1))


def like(value: Expr, other: Expr) -> Expr:
    """Give a Python number or a scalar the lanes of `other`."""
    if isinstance(value, int | float):
        return constant(value, dtype_of(other))
    return value if lanes_of(value) > 1 else splat(value, lanes_of(other))


def convert(value: Expr, element: str) -> Expr:
    return value.astype(vector(element, lanes_of(value)))


def bits_as(value: Expr, element: str) -> Expr:
    """Read the same bits as lanes of another type."""
    width = value.ty.dtype.bits * lanes_of(value)
    return tirx.reinterpret(vector(element, width // tirx.const(0, element).ty.dtype.bits), value)


def fma(first: Expr, second: Expr, addend: Expr) -> Expr:
    return intrinsic(dtype_of(first), "llvm.fma", first, like(second, first), like(addend, first))


def multiply(first: Expr, second: Expr) -> Expr:
    return intrinsic(dtype_of(first), "llvm.arithmetic.fence", tirx.Mul(first, like(second, first)))


def divide(dividend: Expr, divisor: Expr) -> Expr:
    if isinstance(dividend, float):
        dividend = like(dividend, divisor)
    return tirx.Div(dividend, like(divisor, dividend))


def negate(value: Expr) -> Expr:
    signs = bits_as(value, "int32")
    return bits_as(signs ^ like(-(2**31), signs), "float32")


def square_root(value: Expr) -> Expr:
    return intrinsic(dtype_of(value), "llvm.sqrt", value)


def maximum(first: Expr, second: Expr) -> Expr:
    """Return `second` where either is NaN."""
    return tirx.Max(like(first, second), second)


def minimum(first: Expr, second: Expr) -> Expr:
    """Return `second` where either is NaN."""
    return tirx.Min(like(first, second), second)


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    return tirx.Select(condition, chosen, like(otherwise, chosen))


def shuffle(sources: list[Expr], lanes: Iterable[int]) -> Expr:
    """Pick lanes from vectors laid end to end."""
    return tirx.Shuffle(sources, list(lanes))


def first_lanes(value: Expr, count: int) -> Expr:
    return value if count == lanes_of(value) else shuffle([value], range(count))


def transpose(builder: Builder, rows: list[Expr]) -> list[Expr]:
    """Transpose 8 vectors of 8 lanes, by shuffles that are each one instruction of AVX."""
    rounds = [
        (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
        (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
    ]
    for distance, low, high in rounds:
        pairs = [[rows[at & ~distance], rows[at | distance]] for at in range(8)]
        rows = [builder.let(shuffle(pair, high if at & distance else low)) for at, pair in enumerate(pairs)]
    return [rows[at] for at in (0, 2, 1, 3, 4, 6, 5, 7)]


def fold(builder: Builder, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Reduce a vector to a scalar by a fixed tree: the upper half onto the lower, again and again."""
    value = builder.let(value)
    while (half := lanes_of(value) // 2) > 0:
        value = builder.let(combine(shuffle([value], range(half)), shuffle([value], range(half, 2 * half))))
    return value


def load_padded(source: Pointer, count: int, padding: float = 0.0, lanes: int = LANES) -> Expr:
    """Read `count` floats into the first lanes of a vector, and no byte beyond them."""
    values = source.load(vector("float32", count))
    if count == lanes:
        return values
    # TVM refuses a shuffle that is wider than its sources together.
    fillers = [constant(padding, vector("float32", count))] * (lanes // count)
    return source.builder.let(shuffle([values, *fillers], range(lanes)))


def load_floats(source: Pointer, element: str, lanes: int) -> Expr:
    """Read float32, float16, bfloat16 or bytes as float32, which is exact. E4M3 comes out divided by 256."""
    if element == "e8m0":
        wide = convert(source.load(vector("uint8", lanes)), "uint32")
        return source.builder.let(bits_as(wide << like(23, wide), "float32"))
    if element == "e4m3":
        wide = convert(source.load(vector("uint8", lanes)), "uint16")
        return source.builder.let(convert(bits_as(wide << like(7, wide), "float16"), "float32"))
    if element == "bfloat16":
        wide = convert(source.load(vector("uint16", lanes)), "uint32")
        return source.builder.let(bits_as(wide << like(16, wide), "float32"))
    return source.builder.let(convert(source.load(vector(element, lanes)), "float32"))


def narrow(values: Expr, element: str) -> Expr:
    """Round float32 to the nearest float32, float16 or bfloat16, ties to even."""
    if element != "bfloat16":
        return convert(values, element)
    wide = bits_as(values, "uint32")
    rounded = (wide + like(0x7FFF, wide) + ((wide >> like(16, wide)) & like(1, wide))) >> like(16, wide)
    not_a_number = (wide & like(0x7FFFFFFF, wide)) > like(0x7F800000, wide)
    return convert(select(not_a_number, like(0x7FC0, wide), rounded), "uint16")
