"""Elementary functions, and the formulas of `Elementwise`."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from precast.compiler.kernels.builder import Expr
from precast.compiler.kernels.gpu.builder import Builder
from precast.compiler.kernels.gpu.primitives import (
    at_least,
    at_most,
    divide,
    equal,
    exp,
    fma,
    integer,
    nearest,
    real,
    select,
    square_root,
)
from precast.models.ops import formulas
from precast.models.ops.formulas import Formula


def cos_and_sin(builder: Builder, angle: Expr) -> tuple[Expr, Expr]:
    """For angles up to a few million. CUDA's own functions take any angle, at the price of a stack."""
    rest, period = builder.let(angle), math.pi / 2
    quarters = builder.let(nearest(rest * real(1 / period)))
    for _ in range(3):
        part = float(np.float32(period))
        rest, period = builder.let(fma(quarters, -part, rest)), period - part

    def series(first_degree: int) -> Expr:
        total = real(0)
        for term in reversed(range(6)):
            total = fma(total, rest * rest, (-1) ** term / math.factorial(2 * term + first_degree))
        return builder.let(total)

    cosine, sine = series(0), builder.let(series(1) * rest)

    def turned_sine(turns: Expr) -> Expr:
        value = select(equal(turns & 1, 0), sine, cosine)
        return builder.let(select(equal(turns & 2, 0), value, real(0) - value))

    return turned_sine(integer(quarters) + 1), turned_sine(integer(quarters))


def evaluate(builder: Builder, formula: Formula, operands: Sequence[Expr]) -> Expr:
    primitives: dict[formulas.Primitive, Callable[..., Expr]] = {
        "add": tirx.Add,
        "subtract": tirx.Sub,
        "multiply": tirx.Mul,
        "divide": divide,
        "fma": fma,
        "negate": lambda x: real(0) - x,
        "exp": lambda x: exp(at_most(x, 88)),
        "sqrt": square_root,
        "at_most": at_most,
        "at_least": at_least,
    }
    return formula.evaluate(operands, real, primitives, builder.let)


def apply(builder: Builder, function: Callable[[Formula], Formula], x: Expr) -> Expr:
    return evaluate(builder, function(formulas.operand(0)), [builder.let(x)])
