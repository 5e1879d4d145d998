"""Rounding weights to a format of `FITTED`, with each column's error fed into the later ones of its span.

Column k aims at its weight plus the sum over earlier columns j of `feedback[k, j]` times their errors, and missing that
aim costs `costs[k]` times the square. A group of 32 is rounded with several scales, and keeps the cheapest. Lanes are
the 16 rows of a tile, and every sum runs over the columns in order, so any processor writes the same codes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from precast.compiler.formats import CODEBOOKS, GROUP, TILE_ROWS
from precast.compiler.kernels.builder import Expr, PrimFunc, quotient, remainder, size
from precast.compiler.kernels.cpu.builder import Builder, Pointer
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.primitives import (
    FLOATS,
    constant,
    convert,
    divide,
    fma,
    maximum,
    minimum,
    multiply,
    negate,
    select,
    splat,
)
from precast.compiler.kernels.cpu.q4_search import TINY, VECTOR_BYTES, round_within, write_factor
from precast.runtime.bundle.manifest import TensorFormat

SPAN = 1024
"""Columns that feed each other. A wider span gains little, and would need more text than calibration has."""
PITCH = SPAN + 16
"""Of the rows of `feedback`, which at a power of two would share one set of the cache."""

SCALES, TOGETHER = 12, 4
"""How many scales are tried, and how many of them at a time, since each is one long chain of sums."""
_RANGES = {2: (0.66, 1.04), 3: (0.8, 1.14)}
_USUAL_RANGE = (0.9, 1.12)
"""By bits, as multiples of the scale that gives a group's largest weight the first code."""
_LEVELS = 100
"""The level of a row's largest weight. Up to 127 is left for what feedback adds."""


def _magnitude(values: Expr) -> Expr:
    return maximum(values, negate(values))


def _values(format: TensorFormat) -> Sequence[float]:
    """What each code stands for, at a scale of 1."""
    if format.codebook:
        book = CODEBOOKS[format.codebook]
        return [value * book.unit for value in book.values]
    return range(-(2 ** (format.bits - 1)), 2 ** (format.bits - 1))


@dataclass(frozen=True)
class _Group:
    builder: Builder
    format: TensorFormat
    weights: Pointer
    """[32 columns][16 rows]"""
    aims: Pointer
    """The same, plus the feedback from earlier groups."""
    feedback: Pointer
    """Of its own columns to each other."""
    costs: Pointer

    def nearest(self, ratio: Expr) -> tuple[Expr, Expr]:
        """Return a code and its value."""
        values = _values(self.format)
        if not self.format.codebook:
            value = round_within(self.builder, ratio, values[0], values[-1])
            return value - constant(values[0]), value
        code, value = constant(0), constant(values[0])
        for number, (below, above) in enumerate(pairwise(values), start=1):
            past = ratio > constant((below + above) / 2)
            code, value = select(past, constant(number), code), select(past, constant(above), value)
        return code, self.builder.let(value)

    def round(self, scales: Sequence[Expr], errors: Sequence[Pointer], codes: Pointer | None = None) -> list[Expr]:
        """Round with each scale, store its errors, and return its cost."""
        builder = self.builder
        inverses = [builder.let(select(_magnitude(each) > constant(TINY), divide(1.0, each), 0.0)) for each in scales]
        totals = [builder.register(constant(0)) for _ in scales]
        with builder.loop(GROUP, keep=True) as column:
            at = builder.let(VECTOR_BYTES * column)
            aims = [builder.register((self.aims + at).load(FLOATS)) for _ in scales]
            with builder.loop(column) as earlier:
                share = splat((self.feedback + 4 * (PITCH * column + earlier)).load("float32"))
                for aim, own in zip(aims, errors, strict=True):
                    aim.value = fma((own + VECTOR_BYTES * earlier).load(FLOATS), share, aim.value)
            weight, cost = (self.weights + at).load(FLOATS), (self.costs + 4 * column).load("float32")
            for aim, scale, inverse, own, total in zip(aims, scales, inverses, errors, totals, strict=True):
                code, value = self.nearest(builder.let(multiply(aim.value, inverse)))
                rounded = builder.let(multiply(value, scale))
                (own + at).store(weight - rounded)
                miss = builder.let(aim.value - rounded)
                total.value = fma(multiply(miss, cost), miss, total.value)
                if codes:
                    (codes + TILE_ROWS * column).store(convert(convert(code, "int32"), "uint8"))
        return [total.value for total in totals]

    def best_level(self, factor: Expr, scratch: Pointer) -> Expr:
        builder, extreme = self.builder, self.builder.register(constant(0))
        with builder.loop(GROUP) as column:
            aim = (self.aims + VECTOR_BYTES * column).load(FLOATS)
            extreme.value = select(_magnitude(aim) > _magnitude(extreme.value), aim, extreme.value)
        plain = builder.let(divide(extreme.value, multiply(factor, _values(self.format)[0])))
        low, high = _RANGES.get(self.format.bits, _USUAL_RANGE)
        least, best = builder.register(constant(math.inf)), builder.register(constant(0))
        with builder.loop(SCALES // TOGETHER, keep=True) as turn:
            numbers = (convert(TOGETHER * turn + each, "float32") for each in range(TOGETHER))
            ratios = (fma(number, (high - low) / (SCALES - 1), low) for number in numbers)
            levels = [round_within(builder, multiply(plain, ratio), -127, 127) for ratio in ratios]
            errors = [scratch + GROUP * VECTOR_BYTES * each for each in range(TOGETHER)]
            costs = self.round([builder.let(multiply(level, factor)) for level in levels], errors)
            for level, cost in zip(levels, costs, strict=True):
                best.value = select(cost < least.value, level, best.value)
                least.value = minimum(cost, least.value)
        return best.value


def feedback_search(instructions: InstructionSet, format: TensorFormat) -> PrimFunc:
    """Take weights [tile][group][32][16], and leave their errors in their place. `feedback` counts j within a span."""
    builder, tiles, groups, columns = Builder(), size("tiles"), size("groups"), size("columns")
    weights = builder.tensor("weights", (tiles, groups, GROUP, TILE_ROWS), "float32")
    feedback = builder.tensor("feedback", (columns, PITCH), "float32")
    costs = builder.tensor("costs", (columns,), "float32")
    codes = builder.tensor("codes", (tiles, groups, GROUP, TILE_ROWS), "uint8")
    levels = builder.tensor("levels", (tiles, groups, TILE_ROWS), "int8")
    factors = builder.tensor("factors", (tiles, TILE_ROWS), "uint16")
    together = 8 if instructions.lanes == TILE_ROWS else 4
    with builder.parallel(tiles) as tile:
        rows, largest = builder.pin(weights + VECTOR_BYTES * columns * tile), builder.register(constant(TINY))
        with builder.loop(columns) as column:
            largest.value = maximum(_magnitude((rows + VECTOR_BYTES * column).load(FLOATS)), largest.value)
        factor = write_factor(builder, divide(largest.value, -_values(format)[0]), _LEVELS, factors + 32 * tile)
        aims, scratch = builder.stack(GROUP * VECTOR_BYTES), builder.stack(TOGETHER * GROUP * VECTOR_BYTES)
        with builder.loop(groups) as number:
            first = builder.let(GROUP * number)
            own, shares = builder.pin(rows + VECTOR_BYTES * first), builder.pin(feedback + 4 * PITCH * first)
            before = builder.let(remainder(first, SPAN))
            errors = builder.pin(rows + VECTOR_BYTES * SPAN * quotient(first, SPAN))
            with builder.loop(GROUP // together, keep=True) as turn:
                some = [builder.let(together * turn + each) for each in range(together)]
                sums = [builder.register((own + VECTOR_BYTES * column).load(FLOATS)) for column in some]
                with builder.loop(before) as earlier:
                    error = (errors + VECTOR_BYTES * earlier).load(FLOATS)
                    for total, column in zip(sums, some, strict=True):
                        total.value = fma(error, (shares + 4 * (PITCH * column + earlier)).load("float32"), total.value)
                for total, column in zip(sums, some, strict=True):
                    (aims + VECTOR_BYTES * column).store(total.value)
            group = _Group(builder, format, own, aims, shares + 4 * before, costs + 4 * first)
            level = group.best_level(factor, scratch)
            (levels + TILE_ROWS * (tile * groups + number)).store(convert(convert(level, "int32"), "int8"))
            group.round([builder.let(multiply(level, factor))], [own], codes + TILE_ROWS * (tile * columns + first))
    return builder.finish()
