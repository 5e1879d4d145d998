"""The search for the scales and minimums of `q4` weights.

For each group of 32 weights, it starts from several ranges, alternates between rounding to codes and refitting
scale and minimum by weighted least squares, and keeps the fit with the least weighted squared error. Lanes are
the 16 rows of a tile, and every sum runs over the columns in order, so any processor writes the same bytes.
"""

import math
from dataclasses import dataclass

from precast.compiler.formats import GROUP, LINE, STEPS, TILE_ROWS
from precast.compiler.kernels.builder import Expr, PrimFunc, size
from precast.compiler.kernels.cpu.builder import Builder, Pointer
from precast.compiler.kernels.cpu.primitives import (
    FLOATS,
    LANES,
    ROUNDER,
    bits_as,
    constant,
    convert,
    divide,
    fma,
    like,
    maximum,
    minimum,
    multiply,
    negate,
    select,
    splat,
)

STARTS = 12
"""Ranges to start from. Start n clips or widens the two ends as `_start` says."""

REFITS = 2
TINY = 1e-30
VECTOR_BYTES = 4 * LANES
LARGEST_HALF = 65504.0


def round_within(builder: Builder, values: Expr, lowest: float, highest: float) -> Expr:
    """Round to the nearest whole number from `lowest` to `highest`."""
    clamped = minimum(builder.let(maximum(builder.let(values), constant(lowest))), constant(highest))
    return builder.let((clamped + constant(ROUNDER)) - constant(ROUNDER))


def _inverse(builder: Builder, values: Expr) -> Expr:
    return builder.let(select(values > like(TINY, values), divide(1.0, values), 0.0))


@dataclass(frozen=True)
class _Group:
    """weights[32 columns][16 rows], approximated as `scale * code - offset`."""

    builder: Builder
    weights: Pointer
    importance: Pointer

    def column(self, at: Expr) -> tuple[Expr, Expr]:
        return (self.weights + VECTOR_BYTES * at).load(FLOATS), splat((self.importance + 4 * at).load("float32"))

    def code(self, weight: Expr, inverse_scale: Expr, offset: Expr) -> Expr:
        return round_within(self.builder, multiply(weight + offset, inverse_scale), 0, 15)

    def search(self) -> tuple[Expr, Expr]:
        builder = self.builder
        low, high = builder.register(constant(0)), builder.register(constant(-math.inf))
        mass, moment = builder.register(constant(0)), builder.register(constant(0))
        with builder.loop(GROUP) as at:
            weight, importance = self.column(at)
            low.value, high.value = minimum(weight, low.value), maximum(weight, high.value)
            mass.value += importance
            moment.value = fma(weight, importance, moment.value)
        span = builder.let(high.value - low.value)
        best = [builder.register(value) for value in (constant(math.inf), divide(span, 15.0), negate(low.value))]
        with builder.loop(STARTS) as start:
            scale, offset = (builder.register(value) for value in self._start(start, low.value, span))
            with builder.loop(REFITS):
                scale.value, offset.value = self._refit(scale.value, offset.value, mass.value, moment.value)
            error = self.error(scale.value, offset.value)
            better = error < best[0].value
            for register, value in zip(best, (error, scale.value, offset.value), strict=True):
                register.value = select(better, value, register.value)
        return best[1].value, best[2].value

    def _start(self, start: Expr, low: Expr, span: Expr) -> tuple[Expr, Expr]:
        """Move the low end in by -2.5% to 5% of the span, and the high end by -2.5% to 2.5%, in steps of 2.5%."""
        step = self.builder.let(multiply(span, 0.025))
        below, above = (splat(convert(part - 1, "float32")) for part in (start & 3, start >> 2))
        scale = divide(fma(step, negate(below + above), span), 15.0)
        return scale, maximum(negate(fma(step, below, low)), constant(0))

    def _refit(self, scale: Expr, offset: Expr, mass: Expr, moment: Expr) -> tuple[Expr, Expr]:
        builder, inverse = self.builder, _inverse(self.builder, scale)
        sums = [builder.register(constant(0)) for _ in range(3)]
        with builder.loop(GROUP) as at:
            weight, importance = self.column(at)
            code = self.code(weight, inverse, offset)
            weighted = builder.let(multiply(code, importance))
            for total, factor in zip(sums, (constant(1), code, weight), strict=True):
                total.value = fma(weighted, factor, total.value)
        codes, squares, products = (total.value for total in sums)
        spread = builder.let(fma(mass, squares, negate(multiply(codes, codes))))
        slope = builder.let(divide(fma(mass, products, negate(multiply(codes, moment))), spread))
        intercept = builder.let(divide(fma(slope, codes, negate(moment)), mass))
        # The format subtracts its minimum, so a fit that wants to add one goes through zero instead.
        through_zero = intercept < constant(0)
        slope = builder.let(select(through_zero, divide(products, squares), slope))
        determined = spread > multiply(multiply(mass, squares), 1e-5)
        usable = select(determined, slope, 0.0) > constant(0)
        intercept = select(through_zero, constant(0), intercept)
        return builder.let(select(usable, slope, scale)), builder.let(select(usable, intercept, offset))

    def error(self, scale: Expr, offset: Expr) -> Expr:
        builder, inverse = self.builder, _inverse(self.builder, scale)
        total = builder.register(constant(0))
        with builder.loop(GROUP) as at:
            weight, importance = self.column(at)
            miss = builder.let(fma(self.code(weight, inverse, offset), scale, negate(weight + offset)))
            total.value = fma(multiply(miss, importance), miss, total.value)
        return total.value

    def write_codes(self, scale: Expr, offset: Expr, codes: Pointer) -> None:
        builder, inverse = self.builder, _inverse(self.builder, scale)
        with builder.loop(STEPS // 2) as line:
            word = builder.register(constant(0, f"int32x{LANES}"))
            with builder.loop(8) as at:
                code = convert(self.code(self.column(8 * line + at)[0], inverse, offset), "int32")
                word.value |= code << splat(convert(8 * (at & 3) + 4 * (at >> 2), "int32"))
            (codes + LINE * line).store(word.value)


def write_factor(builder: Builder, largest: Expr, levels: int, destination: Pointer) -> Expr:
    """Store and return the least f16 of which so many `levels` cover `largest`."""
    needed = builder.let(minimum(divide(largest, levels), constant(LARGEST_HALF)))
    nearest = builder.let(convert(needed, "float16"))
    bits = builder.let(bits_as(nearest, "uint16"))
    bits = builder.let(select(convert(nearest, "float32") < needed, bits + like(1, bits), bits))
    destination.store(bits)
    return builder.let(convert(bits_as(bits, "float16"), "float32"))


def q4_search(max_groups: int) -> PrimFunc:
    """Take weights [tile][group][32][16] and an importance for each column, and write packed tiles."""
    builder, tiles, groups, tile_bytes = Builder(), size("tiles"), size("groups"), size("tile_bytes")
    weights = builder.tensor("weights", (tiles, groups, GROUP, TILE_ROWS), "float32")
    importance = builder.tensor("importance", (groups, GROUP), "float32")
    outputs = builder.tensor("outputs", (tiles, tile_bytes), "uint8")
    with builder.parallel(tiles) as tile:

        def group_at(number: Expr) -> _Group:
            start = weights + GROUP * VECTOR_BYTES * (tile * groups + number)
            return _Group(builder, builder.pin(start), builder.pin(importance + 4 * GROUP * number))

        fits, packed = builder.stack(2 * VECTOR_BYTES * max_groups), builder.pin(outputs + tile * tile_bytes)
        largest = [builder.register(constant(0)) for _ in range(2)]
        with builder.loop(groups) as number:
            for side, value in enumerate(group_at(number).search()):
                (fits + VECTOR_BYTES * (2 * number + side)).store(value)
                largest[side].value = maximum(value, largest[side].value)
        factors = [write_factor(builder, largest[side].value, 255, packed + 2 * TILE_ROWS * side) for side in range(2)]
        with builder.loop(groups) as number:
            block = builder.pin(packed + 4 * TILE_ROWS + number * (2 * TILE_ROWS + LINE * STEPS // 2))
            stored = []
            for side, factor in enumerate(factors):
                fit = (fits + VECTOR_BYTES * (2 * number + side)).load(FLOATS)
                level = round_within(builder, multiply(fit, _inverse(builder, factor)), 0, 255)
                (block + TILE_ROWS * side).store(convert(convert(level, "int32"), "uint8"))
                stored.append(builder.let(multiply(level, factor)))
            group_at(number).write_codes(stored[0], stored[1], block + 2 * TILE_ROWS)
    return builder.finish()
