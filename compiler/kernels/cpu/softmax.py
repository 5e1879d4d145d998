"""A softmax-weighted sum that is under way, and how two of them merge."""

from dataclasses import dataclass

from tvm import tirx

from precast.compiler.formats import LINE, round_up
from precast.compiler.kernels.builder import Expr
from precast.compiler.kernels.cpu.builder import Pointer
from precast.compiler.kernels.cpu.functions import exp
from precast.compiler.kernels.cpu.primitives import (
    FLOATS,
    LANES,
    constant,
    divide,
    first_lanes,
    fma,
    fold,
    maximum,
    multiply,
    splat,
)

_NO_SCORE = -3e38
"""Finite, so that merging a sum of no terms changes nothing."""


@dataclass(frozen=True)
class Running:
    """One row's outputs, then 16 lanes of the sum of its weights, then the largest score, to which both are scaled."""

    outputs: Pointer
    width: int

    @staticmethod
    def size(width: int) -> int:
        return 4 * round_up(width, LANES) + 2 * LINE

    @classmethod
    def at(cls, rows: Pointer, row: Expr, width: int) -> "Running":
        return cls(rows.builder.pin(rows + row * cls.size(width)), width)

    @property
    def sums(self) -> Pointer:
        return self.outputs.at(4 * round_up(self.width, LANES))

    @property
    def largest(self) -> Pointer:
        return self.sums.at(LINE)

    def _vectors(self) -> list[Pointer]:
        return [self.outputs + offset for offset in range(0, self.size(self.width) - LINE, LINE)]

    def clear(self, sink: Pointer | None = None) -> None:
        """A sink is a first score, which has no value."""
        for place in self._vectors():
            place.store(constant(0))
        self.largest.store(sink.load("float32") if sink else constant(_NO_SCORE, "float32"))
        if sink:
            self.sums.store(constant(1 / LANES))

    def copy(self, other: "Running") -> None:
        for place, source in zip(self._vectors(), other._vectors(), strict=True):
            place.store(source.load(FLOATS))
        self.largest.store(other.largest.load("float32"))

    def rescale(self, factor: Expr) -> None:
        for place in self._vectors():
            place.store(multiply(place.load(FLOATS), factor))

    def merge(self, later: "Running") -> None:
        builder, scores = self.outputs.builder, [each.largest.load("float32") for each in (self, later)]
        largest = builder.let(maximum(*scores))
        own, other = (splat(exp(builder, score - largest)) for score in scores)
        for place, source in zip(self._vectors(), later._vectors(), strict=True):
            place.store(fma(source.load(FLOATS), other, multiply(place.load(FLOATS), own)))
        self.largest.store(largest)

    def finish(self, destination: Pointer) -> None:
        builder = self.outputs.builder
        total = fold(builder, self.sums.load(FLOATS), tirx.Add)
        for start, count in builder.chunks(self.width, LANES):
            values = builder.let(divide((self.outputs + 4 * start).load(FLOATS), total))
            (destination + 4 * start).store(first_lanes(values, count))
