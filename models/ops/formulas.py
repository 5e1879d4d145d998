"""The scalar algebra of `elementwise`, and the activations that are written in it.

Each step is in float32 and rounds once, so a formula fixes its bits: `a * b + c` is never `fma(a, b, c)`. Every
step keeps a NaN of its first argument.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Literal, TypeVar

import msgspec

T = TypeVar("T")

Primitive = Literal["add", "subtract", "multiply", "divide", "fma", "negate", "exp", "sqrt", "at_most", "at_least"]
"""What a back end implements."""


class Formula(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A tree of primitives, whose leaves are constants and numbered operands."""

    function: Literal[Primitive, "constant", "operand"]
    arguments: tuple["Formula", ...] = ()
    number: float = 0.0

    def __add__(self, other: "Term") -> "Formula":
        return _apply("add", self, other)

    def __sub__(self, other: "Term") -> "Formula":
        return _apply("subtract", self, other)

    def __rsub__(self, other: float) -> "Formula":
        return _apply("subtract", other, self)

    def __mul__(self, other: "Term") -> "Formula":
        return _apply("multiply", self, other)

    def __truediv__(self, other: "Term") -> "Formula":
        return _apply("divide", self, other)

    def __rtruediv__(self, other: float) -> "Formula":
        return _apply("divide", other, self)

    def __neg__(self) -> "Formula":
        return _apply("negate", self)

    __radd__, __rmul__ = __add__, __mul__

    def evaluate(
        self,
        operands: Sequence[T],
        constant: Callable[[float], T],
        primitives: Mapping[Primitive, Callable[..., T]],
        let: Callable[[T], T],
    ) -> T:
        """Compute each distinct step once, and hold its value with `let`."""

        @cache
        def value(step: Formula) -> T:
            if step.function == "operand":
                return operands[int(step.number)]
            if step.function == "constant":
                return constant(step.number)
            return let(primitives[step.function](*map(value, step.arguments)))

        return value(self)

    def reordered(self, order: Sequence[int]) -> "Formula":
        """The same formula, with what was operand `order[n]` as operand n."""
        if self.function == "operand":
            return operand(order.index(int(self.number)))
        return Formula(self.function, tuple(each.reordered(order) for each in self.arguments), self.number)


Term = Formula | float


def _apply(function: Primitive, *terms: Term) -> Formula:
    return Formula(
        function, tuple(each if isinstance(each, Formula) else Formula("constant", (), float(each)) for each in terms)
    )


def operand(position: int) -> Formula:
    return Formula("operand", (), position)


def fma(first: Term, second: Term, addend: Term) -> Formula:
    return _apply("fma", first, second, addend)


def exp(x: Formula) -> Formula:
    """It stops growing at 88, short of infinity."""
    return _apply("exp", x)


def sqrt(x: Formula) -> Formula:
    return _apply("sqrt", x)


def at_most(x: Formula, limit: Term) -> Formula:
    return _apply("at_most", x, limit)


def at_least(x: Formula, limit: Term) -> Formula:
    return _apply("at_least", x, limit)


def clamp(x: Formula, limit: float) -> Formula:
    return at_most(at_least(x, -limit), limit)


def _polynomial(x: Formula, coefficients: Sequence[float]) -> Term:
    """Evaluate by Horner's rule, given the constant term first."""
    return fma(_polynomial(x, coefficients[1:]), x, coefficients[0]) if coefficients[1:] else coefficients[0]


def sigmoid(x: Formula) -> Formula:
    return 1 / (exp(-x) + 1)


def tanh(x: Formula) -> Formula:
    """Its error is about 1e-7, however small x is."""
    return (1 - exp(x * -2)) / (exp(x * -2) + 1)


def soft_cap(x: Formula, cap: float) -> Formula:
    return tanh(x * (1 / cap)) * cap


def relu(x: Formula) -> Formula:
    return at_least(x, 0)


def relu2(x: Formula) -> Formula:
    return at_least(x, 0) * at_least(x, 0)


def silu(x: Formula) -> Formula:
    return x / (exp(-x) + 1)


def softplus(x: Formula) -> Formula:
    """max(x, 0) + log(1 + small), by a series that never rounds 1 + small."""
    small = exp(at_most(x, -x))
    ratio = small / (small + 2)
    return fma(_polynomial(ratio * ratio, [2 / degree for degree in range(1, 17, 2)]), ratio, at_least(x, 0))


def gelu_tanh(x: Formula) -> Formula:
    """GELU by its tanh form, in which (1 + tanh(y)) / 2 is the logistic function of 2y."""
    slope = -2 * math.sqrt(2 / math.pi)
    return x / (exp(fma(x * x, 0.044715 * slope, slope) * x) + 1)


def gelu(x: Formula) -> Formula:
    """max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2, which loses no digits where x is negative.

    By Abramowitz and Stegun, 7.1.26, erfc(z) is within 1.5e-7 of exp(-z * z) times a polynomial of 1 / (1 + rate * z).
    """
    magnitude = at_least(x, -x)
    ratio = 1 / fma(magnitude, 0.3275911 / math.sqrt(2), 1)
    series = _polynomial(
        ratio, [-term / 2 for term in (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)]
    )
    return fma(magnitude, series * ratio * exp(x * -0.5 * x), at_least(x, 0))
