"""Elementary functions as polynomials of our own, because those of a C library differ between machines."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from tvm import tirx

from precast.compiler.kernels.builder import Expr
from precast.compiler.kernels.cpu.builder import Builder
from precast.compiler.kernels.cpu.primitives import (
    ROUNDER,
    bits_as,
    convert,
    divide,
    fma,
    like,
    maximum,
    minimum,
    multiply,
    negate,
    select,
    square_root,
)
from precast.models.ops import formulas
from precast.models.ops.formulas import Formula

_MANTISSA_BITS = 23
_BITS_OF_ONE = 0x3F800000
_BITS_OF_HALF_ROOT_TWO = 0x3F3504F3


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate by Horner's rule, given the constant term first."""
    total = like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _reduce(builder: Builder, x: Expr, period: float, terms: int) -> tuple[Expr, Expr]:
    """Write x as n * period + rest. Return integers whose low bits are n's, and the rest."""
    shifted = builder.let(fma(x, 1 / period, ROUNDER))
    count = builder.let(shifted - like(ROUNDER, x))
    for _ in range(terms):
        part = float(np.float32(period))
        x, period = fma(count, -part, x), period - part
    return builder.let(bits_as(shifted, "int32")), builder.let(x)


def exp(builder: Builder, x: Expr) -> Expr:
    """Give 0 below -87, stop growing at 88, and keep a NaN."""
    x = builder.let(minimum(88.0, builder.let(x)))
    count, rest = _reduce(builder, x, math.log(2), terms=2)
    power = bits_as((count << like(_MANTISSA_BITS, count)) + like(_BITS_OF_ONE, count), "float32")
    series = _polynomial(rest, [1 / math.factorial(degree) for degree in range(7)])
    return builder.let(select(x < like(-87.0, x), like(0.0, x), multiply(series, power)))


def log(builder: Builder, x: Expr) -> Expr:
    """For positive, normal x. Keep a NaN."""
    x = builder.let(x)
    bits = builder.let(bits_as(x, "int32"))
    exponent = builder.let((bits - like(_BITS_OF_HALF_ROOT_TWO, bits)) >> like(_MANTISSA_BITS, bits))
    mantissa = builder.let(bits_as(bits - (exponent << like(_MANTISSA_BITS, bits)), "float32"))
    ratio = builder.let(divide(mantissa - like(1.0, x), mantissa + like(1.0, x)))
    series = _polynomial(builder.let(multiply(ratio, ratio)), [2 / degree for degree in range(1, 11, 2)])
    result = fma(convert(exponent, "float32"), math.log(2), multiply(series, ratio))
    return builder.let(select(x > like(0.0, x), result, x))


def cos_and_sin(builder: Builder, angle: Expr) -> tuple[Expr, Expr]:
    """For angles up to a few million."""
    quarter, rest = _reduce(builder, builder.let(angle), math.pi / 2, terms=3)
    square = builder.let(multiply(rest, rest))
    cosine = builder.let(_polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(6)]))
    sine = builder.let(multiply(_polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)]), rest))

    def turned_sine(turns: Expr) -> Expr:
        value = builder.let(select(tirx.EQ(turns & like(1, turns), like(0, turns)), sine, cosine))
        return builder.let(select(tirx.EQ(turns & like(2, turns), like(0, turns)), value, negate(value)))

    return turned_sine(quarter + like(1, quarter)), turned_sine(quarter)


def evaluate(builder: Builder, formula: Formula, operands: Sequence[Expr]) -> Expr:
    """The operands have the same number of lanes."""
    primitives: dict[formulas.Primitive, Callable[..., Expr]] = {
        "add": tirx.Add,
        "subtract": tirx.Sub,
        "multiply": multiply,
        "divide": divide,
        "fma": fma,
        "negate": negate,
        "exp": partial(exp, builder),
        "sqrt": square_root,
        "at_most": lambda x, limit: minimum(limit, x),
        "at_least": lambda x, limit: maximum(limit, x),
    }
    return formula.evaluate(operands, lambda number: like(number, operands[0]), primitives, builder.let)


def apply(builder: Builder, function: Callable[[Formula], Formula], x: Expr) -> Expr:
    return evaluate(builder, function(formulas.operand(0)), [builder.let(x)])
