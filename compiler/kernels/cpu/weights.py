"""How a matmul reads a panel: the one or two tiles of weight rows that its registers cover.

Order of summation, for one output. Floats: `total = fma(weight, input, total)`, column by column.
Integers: block by block, `total = fma(dot, weight_scale * input_scale, total)` for each scale of the block, with
an exact `dot`, and then for unsigned codes `total = fma(-minimum, input_scale * sum_of_input_codes, total)`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from precast.compiler.formats import BITS, F32, FLOAT_TYPES, GROUP, LINE, STEPS, TILE_ROWS, Packing
from precast.compiler.kernels.builder import Expr, quotient
from precast.compiler.kernels.cpu import activations
from precast.compiler.kernels.cpu.builder import Builder, Pointer, Register, index
from precast.compiler.kernels.cpu.instructions import Codes, InstructionSet
from precast.compiler.kernels.cpu.primitives import (
    constant,
    convert,
    fma,
    like,
    load_floats,
    multiply,
    negate,
    splat,
    vector,
)

Totals = Sequence[Sequence[Register]]
"""[token][vector]"""

Accumulate = Callable[[Sequence[Pointer], Totals, "Prefetch"], None]
"""Add the products of a panel and some rows of activations to their totals."""


@dataclass(frozen=True)
class Prefetch:
    """Memory to ask for during one pass over a panel: `stride` more bytes at each group."""

    start: Pointer
    stride: Expr


@dataclass(frozen=True)
class Group:
    """32 columns of a panel of integer weights, each of which is `scale * code + offset`."""

    codes: Codes
    scales: Sequence[Sequence[Expr]]
    """[part of the group][vector]"""
    offsets: Sequence[Sequence[Expr]]
    """Like `scales`, or empty for signed codes."""


class Panel:
    def __init__(
        self, builder: Builder, instructions: InstructionSet, packing: Packing, start: Pointer, first_row: Expr = 0
    ) -> None:
        """`start` is a tile. A panel narrower than that begins at its `first_row`."""
        self.builder, self.instructions, self.packing, self.start = builder, instructions, packing, start
        self.lanes, self.vectors, self.first_row = instructions.lanes, instructions.tile_vectors, first_row
        self.rows = self.lanes * self.vectors
        self.floats = vector("float32", self.lanes)

    def accumulate(self, inputs: Sequence[Pointer], totals: Totals, prefetch: Prefetch) -> None:
        """An `Accumulate` that reads the packed weights."""
        raise NotImplementedError

    def unpack(self) -> Accumulate:
        """Do once, into the stack, the decoding that many passes would repeat."""
        return self.accumulate

    def lane_zero(self, column: int, offset: Expr, row_bytes: int) -> Pointer:
        """Point at a vector's first row, in an array [16 rows] that starts at `offset` in each tile."""
        tile, row = divmod(column * self.lanes, TILE_ROWS)
        return self.start.at(tile * self.packing.tile_bytes + (self.first_row + row) * row_bytes + offset)

    def fetch_ahead(self, prefetch: Prefetch, group: Expr) -> None:
        start = self.builder.pin(prefetch.start + group * prefetch.stride)
        for line in range(0, self.packing.block_bytes * self.rows // TILE_ROWS, LINE):
            (start + line).prefetch()


class FloatPanel(Panel):
    def accumulate(self, inputs: Sequence[Pointer], totals: Totals, prefetch: Prefetch) -> None:
        self._accumulate(self.weights, inputs, totals, prefetch)

    def unpack(self) -> Accumulate:
        if self.packing.format == F32:
            return self.accumulate
        scratch = self.builder.stack(4 * self.rows * self.packing.columns)

        def place(at: Expr, column: int) -> Pointer:
            return scratch.at(4 * (at * self.rows + column * self.lanes))

        with self.builder.loop(self.packing.columns) as at:
            for column in range(self.vectors):
                place(at, column).store(self.weights(at, column))
        return lambda *arguments: self._accumulate(lambda *where: place(*where).load(self.floats), *arguments)

    def weights(self, at: Expr, column: int) -> Expr:
        size = BITS[self.packing.format] // 8
        source = self.lane_zero(column, at * TILE_ROWS * size, size)
        return load_floats(source, FLOAT_TYPES[self.packing.format], self.lanes)

    def _accumulate(
        self, read: Callable[[Expr, int], Expr], inputs: Sequence[Pointer], totals: Totals, prefetch: Prefetch
    ) -> None:
        line_bytes = self.packing.block_bytes * self.rows // TILE_ROWS // STEPS
        stride = self.builder.let(prefetch.stride >> 3)
        for start, count in self.builder.chunks(self.packing.columns, GROUP // STEPS):
            for line in range(0, line_bytes, LINE):
                (prefetch.start + (start >> 2) * stride + line).prefetch()
            for at in range(count):
                weights = [read(start + at, column) for column in range(self.vectors)]
                for row, row_totals in zip(inputs, totals, strict=True):
                    value = splat((row + 4 * (start + at)).load("float32"), self.lanes)
                    for total, weight in zip(row_totals, weights, strict=True):
                        total.value = fma(weight, value, total.value)


class IntegerPanel(Panel):
    def __init__(
        self, builder: Builder, instructions: InstructionSet, packing: Packing, start: Pointer, first_row: Expr = 0
    ) -> None:
        super().__init__(builder, instructions, packing, start, first_row)
        self.bits = packing.format.bits
        self._row_factors = self._factors(0) if packing.format.row_factors else None

    def accumulate(self, inputs: Sequence[Pointer], totals: Totals, prefetch: Prefetch) -> None:
        self._accumulate(self.group, inputs, totals, prefetch)

    def unpack(self) -> Accumulate:
        if self.bits == 8:
            return self.accumulate
        parts, columns = self.packing.parts, range(self.vectors)
        lines = STEPS + 2 * parts
        scratch = self.builder.stack(4 * self.rows * lines * self.packing.groups)

        def place(number: Expr, line: Expr, column: int) -> Pointer:
            return scratch.at(4 * ((number * lines + line) * self.rows + column * self.lanes))

        def read(number: Expr) -> Group:
            def codes(pair: Expr, half: int, column: int) -> Expr:
                return place(number, 2 * pair + half, column).load(vector("int32", self.lanes))

            floats = [[place(number, line, at).load(self.floats) for at in columns] for line in range(STEPS, lines)]
            return Group(codes, floats[:parts], floats[parts:])

        with self.builder.loop(self.packing.groups) as number:
            group = self.group(number)
            codes = [[group.codes(*divmod(step, 2), column) for column in columns] for step in range(STEPS)]
            for line, values in enumerate([*codes, *group.scales, *group.offsets]):
                for column, value in enumerate(values):
                    place(number, line, column).store(value)
        return lambda *arguments: self._accumulate(read, *arguments)

    def group(self, number: Expr) -> Group:
        """Decode one block, as `formats.py` lays it out."""
        builder, packing = self.builder, self.packing
        spans = quotient(number, packing.span) if packing.format.factor_columns else 0
        block = builder.let((spans + 1) * packing.tile_header + number * packing.block_bytes)
        factors = self._row_factors or self._factors(spans * packing.span_bytes)

        def levels(array: int, side: int) -> list[Expr]:
            values = self._read_floats(block + array * TILE_ROWS * packing.scale_bytes, packing.scale_type)
            if factors:
                return [builder.let(multiply(*pair)) for pair in zip(values, factors[side], strict=True)]
            return [builder.let(negate(value)) for value in values] if side else values

        scales = [levels(part, 0) for part in range(packing.parts)]
        if packing.format.minimum:
            offsets = [levels(packing.parts, 1)]
        else:
            zero = -(2 ** (self.bits - 1))
            offsets = [[builder.let(multiply(scale, zero)) for scale in part] for part in scales if self.bits < 8]
        return Group(partial(self._codes, block + packing.block_header), scales, offsets)

    def _factors(self, offset: Expr) -> list[list[Expr]]:
        """Read the factors of the scales, and those of the minimums with their sign turned."""
        starts = range(0, self.packing.tile_header, 2 * TILE_ROWS)
        sides = [self._read_floats(offset + start, "float16") for start in starts]
        return sides[:1] + [[self.builder.let(negate(factor)) for factor in side] for side in sides[1:]]

    def _read_floats(self, offset: Expr, element: str) -> list[Expr]:
        size = 2 if element == "float16" else 1
        return [load_floats(self.lane_zero(at, offset, size), element, self.lanes) for at in range(self.vectors)]

    def _codes(self, start: Expr, pair: Expr, half: int, column: int) -> Expr:
        def field(line: Expr, shift: Expr, width: int) -> Expr:
            words = self.lane_zero(column, start + line * LINE, 4).load(vector("int32", self.lanes))
            if width == 8:
                return words
            shifted = words >> splat(convert(index(shift), "int32"), self.lanes)
            return shifted & like(0x01010101 * (2**width - 1), words)

        step, extra = 2 * pair + half, self.bits - 4
        if self.bits == 8:
            return field(step, 0, 8)
        codes = field(pair, 4 * half, 4)
        if extra:
            codes |= field(STEPS // 2 + (step * extra >> 3), step * extra & 7, extra) << like(4, codes)
        return self.builder.let(codes)

    def _accumulate(
        self, read: Callable[[Expr], Group], inputs: Sequence[Pointer], totals: Totals, prefetch: Prefetch
    ) -> None:
        builder, pairs = self.builder, STEPS // 2 // self.packing.parts
        with builder.loop(self.packing.groups) as number:
            self.fetch_ahead(prefetch, number)
            group = read(number)
            records = [builder.pin(row + number * activations.RECORD_BYTES) for row in inputs]
            for part, scales in enumerate(group.scales):
                steps = range(part * pairs, (part + 1) * pairs)
                dots = self.instructions.dots(builder, group.codes, records, self.bits, steps)
                for record, row_dots, row_totals in zip(records, dots, totals, strict=True):
                    input_scale = (record + activations.SCALE).load("float32")
                    for total, dot, scale in zip(row_totals, row_dots, scales, strict=True):
                        total.value = fma(convert(dot, "float32"), multiply(scale, input_scale), total.value)
            for field, offsets in self._offset_terms(group):
                for record, row_totals in zip(records, totals, strict=True):
                    scaled_sum = (record + field).load("float32")
                    for total, offset in zip(row_totals, offsets, strict=True):
                        total.value = fma(offset, scaled_sum, total.value)

    def _offset_terms(self, group: Group) -> list[tuple[int, Sequence[Expr]]]:
        """Pair offsets with sums of inputs. With two parts, the second's covers both, and the first makes up."""
        terms = [(activations.SCALED_SUM, offsets) for offsets in group.offsets[-1:]]
        if len(group.offsets) == 2:
            differences = [self.builder.let(first - second) for first, second in zip(*group.offsets, strict=True)]
            terms.append((activations.SCALED_HALF_SUM, differences))
        return terms


def open_panel(builder: Builder, instructions: InstructionSet, packing: Packing, start: Pointer) -> Panel:
    return (IntegerPanel if packing.quantized else FloatPanel)(builder, instructions, packing, start)


def zero_totals(panel: Panel, tokens: int) -> Totals:
    return [[panel.builder.register(constant(0, panel.floats)) for _ in range(panel.vectors)] for _ in range(tokens)]
