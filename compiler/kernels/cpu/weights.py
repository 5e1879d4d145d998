"""How a matmul reads a panel: the one or two tiles of weight rows that its registers cover.

Order of summation, for one output. Floats: `total = fma(weight, input, total)`, column by column.
Integers: block by block, `total = fma(dot, weight_scale * input_scale, total)` for each scale of the block, with
an exact `dot`, and then for unsigned codes `total = fma(-minimum, input_scale * sum_of_input_codes, total)`.
A grid's two scales in a block are small multiples of one, so they go into the exact `dot`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from precast.compiler.formats import BITS, F32, FLOAT_TYPES, GROUP, LINE, Q8, STEPS, TILE_ROWS, Packing
from precast.compiler.kernels.builder import Expr, quotient, smaller
from precast.compiler.kernels.cpu import activations
from precast.compiler.kernels.cpu.builder import Builder, Pointer, Register, index
from precast.compiler.kernels.cpu.grids import GridExpander, Lines
from precast.compiler.kernels.cpu.instructions import Avx2, Codes, InstructionSet, Levels
from precast.compiler.kernels.cpu.primitives import (
    bits_as,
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

Accumulate = Callable[[Sequence[Pointer], Totals, "Pass"], None]
"""Add the products of part of a panel and some rows of activations to their totals."""


@dataclass(frozen=True)
class Range:
    """The integers that a dot product takes for a format: weight = scale * step * (integer + first)."""

    bits: int
    """As `InstructionSet.dots` takes it."""
    first: float
    step: float = 1.0
    table: tuple[int, ...] = ()
    """The integer of each code, where there is a codebook."""


def _code_range(packing: Packing) -> Range:
    """Make a codebook's values unsigned and as small as they can be, since that takes fewer instructions."""
    book, bits = packing.codebook, packing.format.bits
    values = book.values if book else range(-(2 ** (bits - 1)), 2 ** (bits - 1))
    least, unit = min(values), book.unit if book else 1.0
    divisor = math.gcd(*(value - least for value in values))
    largest = (max(values) - least) // divisor
    if largest > 127:
        return Range(8, 0, unit, book.values if book else ())
    narrow = largest * 127 * packing.format.group_size // 2 < 2**15
    table = tuple((value - least) // divisor for value in values) if book else ()
    return Range(4 if narrow else 7, least / divisor, unit * divisor, table)


@dataclass(frozen=True)
class Pass:
    """Some groups of a panel's columns, and the memory to ask for meanwhile: at group n, `ahead + n * stride`."""

    first: Expr
    count: Expr
    ahead: Pointer
    stride: Expr


@dataclass(frozen=True)
class Group:
    """32 columns of a panel of integer weights, each of which is `scale * code + offset`."""

    codes: Codes
    scales: Sequence[Sequence[Expr]]
    """[part of the group][vector]"""
    offsets: Sequence[Sequence[Expr]]
    """Like `scales`, or empty for signed codes."""
    levels: Levels = ()
    """Where both parts have one scale, the whole number by which each multiplies it."""
    starts: Sequence[Expr] = ()
    """For each vector, where the dots are `Avx2.complemented_dots`."""

    def scale(self, part: int, column: int) -> Expr:
        if not self.levels:
            return self.scales[part][column]
        return multiply(self.scales[0][column], convert(self.levels[part][column], "float32"))


class Panel:
    def __init__(
        self, builder: Builder, instructions: InstructionSet, packing: Packing, start: Pointer, first_row: Expr = 0
    ) -> None:
        """`start` is a tile. A panel narrower than that begins at its `first_row`."""
        self.builder, self.instructions, self.packing, self.start = builder, instructions, packing, start
        self.lanes, self.vectors, self.first_row = instructions.lanes, instructions.tile_vectors, first_row
        self.rows = self.lanes * self.vectors
        self.floats = vector("float32", self.lanes)

    def accumulate(self, inputs: Sequence[Pointer], totals: Totals, groups: Pass) -> None:
        """An `Accumulate` that reads the packed weights."""
        raise NotImplementedError

    def unpack(self) -> Accumulate:
        """Do once, into the stack, the decoding that many passes would repeat."""
        return self.accumulate

    def lane_zero(self, column: int, offset: Expr, row_bytes: int) -> Pointer:
        """Point at a vector's first row, in an array [16 rows] that starts at `offset` in each tile."""
        tile, row = divmod(column * self.lanes, TILE_ROWS)
        return self.start.at(tile * self.packing.tile_bytes + (self.first_row + row) * row_bytes + offset)

    def fetch_ahead(self, groups: Pass, group: Expr) -> None:
        start = self.builder.pin(groups.ahead + group * groups.stride)
        for line in range(0, self.packing.block_bytes * self.rows // TILE_ROWS, LINE):
            (start + line).prefetch()


class FloatPanel(Panel):
    def accumulate(self, inputs: Sequence[Pointer], totals: Totals, groups: Pass) -> None:
        self._accumulate(self.weights, inputs, totals, groups)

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
        self, read: Callable[[Expr, int], Expr], inputs: Sequence[Pointer], totals: Totals, groups: Pass
    ) -> None:
        builder, width = self.builder, GROUP // STEPS
        line_bytes = self.packing.block_bytes * self.rows // TILE_ROWS // STEPS
        stride, (whole, rest) = builder.let(groups.stride >> 3), divmod(self.packing.columns, width)

        def add(step: Expr, count: int) -> None:
            for line in range(0, line_bytes, LINE):
                (groups.ahead + step * stride + line).prefetch()
            for at in (step * width + offset for offset in range(count)):
                weights = [read(at, column) for column in range(self.vectors)]
                for row, row_totals in zip(inputs, totals, strict=True):
                    value = splat((row + 4 * at).load("float32"), self.lanes)
                    for total, weight in zip(row_totals, weights, strict=True):
                        total.value = fma(weight, value, total.value)

        end = builder.let(index(groups.first + groups.count) * STEPS)
        with builder.loop(smaller(end, whole) - groups.first * STEPS) as step:
            add(builder.let(groups.first * STEPS + step), width)
        if rest:
            with builder.when(end > whole):
                add(index(whole), rest)


class IntegerPanel(Panel):
    def __init__(
        self, builder: Builder, instructions: InstructionSet, packing: Packing, start: Pointer, first_row: Expr = 0
    ) -> None:
        super().__init__(builder, instructions, packing, start, first_row)
        self.range = _code_range(packing)
        self._weighted = packing.grid is not None and packing.parts == 2
        self._expand = GridExpander(builder, packing, self.lanes, self.vectors, self._stored) if packing.grid else None
        self._row_factors = self._factors(0) if packing.format.row_factors else None

    def accumulate(self, inputs: Sequence[Pointer], totals: Totals, groups: Pass) -> None:
        self._accumulate(self.group, inputs, totals, groups)

    def unpack(self) -> Accumulate:
        if self.packing.format.bits == 8:
            return self.accumulate
        parts, columns = self.packing.parts, range(self.vectors)
        scales, offsets = 1 if self._weighted else parts, parts * (self.range.bits < 8)
        lines = STEPS + scales + offsets + parts * self._weighted
        scratch = self.builder.stack(4 * self.rows * lines * self.packing.groups)

        def place(number: Expr, line: Expr, column: int) -> Pointer:
            return scratch.at(4 * ((number * lines + line) * self.rows + column * self.lanes))

        def read(number: Expr) -> Group:
            def codes(pair: Expr, half: int, column: int) -> Expr:
                return place(number, 2 * pair + half, column).load(vector("int32", self.lanes))

            rest = [[place(number, line, at).load(self.floats) for at in columns] for line in range(STEPS, lines)]
            levels = [[bits_as(each, "int32") for each in line] for line in rest[scales + offsets :]]
            return Group(codes, rest[:scales], rest[scales : scales + offsets], levels)

        with self.builder.loop(self.packing.groups) as number:
            group = self.group(number)
            codes = [[group.codes(*divmod(step, 2), column) for column in columns] for step in range(STEPS)]
            for line, values in enumerate([*codes, *group.scales, *group.offsets, *group.levels]):
                for column, value in enumerate(values):
                    place(number, line, column).store(value)
        return lambda *arguments: self._accumulate(read, *arguments)

    @property
    def can_complement(self) -> bool:
        return isinstance(self.instructions, Avx2) and self.packing.format == Q8

    def complement(self) -> Accumulate:
        """Like `unpack`, for `Avx2.complemented_dots`. It costs about as much as one more token."""
        builder, instructions, columns = self.builder, self.instructions, range(self.vectors)
        assert isinstance(instructions, Avx2)
        scratch = builder.stack(8 * self.rows * self.packing.groups)

        def place(number: Expr, line: int, column: int) -> Pointer:
            return scratch.at(4 * ((2 * number + line) * self.rows + column * self.lanes))

        def read(number: Expr) -> Group:
            scales, starts = ([place(number, line, at).load(self.floats) for at in columns] for line in range(2))
            codes = partial(self._codes, self._stored(number)[1])
            return Group(codes, [scales], [], starts=[bits_as(each, "int32") for each in starts])

        with builder.loop(self.packing.groups) as number:
            group = self.group(number)
            for column in columns:
                steps = [group.codes(*divmod(step, 2), column) for step in range(STEPS)]
                place(number, 0, column).store(group.scales[0][column])
                place(number, 1, column).store(instructions.complement_start(builder, steps))
        return lambda *arguments: self._accumulate(read, *arguments)

    def group(self, number: Expr) -> Group:
        """Decode one block, as `formats.py` lays it out."""
        builder, packing, span = self.builder, self.packing, self.range
        block, factors = self._block(number), self._row_factors
        factors = factors or self._factors(quotient(number, packing.span) * packing.span_bytes)
        headers, line = (self._expand or self._stored)(number)

        def levels(array: int) -> list[Expr]:
            values, side = self._levels(block, array, headers), array // packing.parts
            if factors:
                return [builder.let(multiply(*pair)) for pair in zip(values, factors[side], strict=True)]
            return [builder.let(negate(value) if side else multiply(value, span.step)) for value in values]

        scales = [levels(part) for part in range(packing.parts)]
        if packing.format.minimum:
            offsets = [levels(packing.parts + part) for part in range(packing.parts)]
        else:
            offsets = [[builder.let(multiply(scale, span.first)) for scale in part] for part in scales if span.bits < 8]
        if self._weighted:
            return Group(partial(self._codes, line), factors, offsets, [self._nibbles(at, headers) for at in range(2)])
        return Group(partial(self._codes, line), scales, offsets)

    def _block(self, number: Expr) -> Expr:
        spans = quotient(number, self.packing.span) if self.packing.format.factor_columns else 0
        return self.builder.let((spans + 1) * self.packing.tile_header + number * self.packing.block_bytes)

    def _stored(self, number: Expr) -> tuple[list[Expr], Lines]:
        block, has_header = self._block(number), self.packing.level_type == "nibble"
        headers = [self._header(block, column) for column in range(self.vectors) if has_header]
        return headers, partial(self._line, block + self.packing.block_header)

    def _line(self, start: Expr, number: Expr, column: int) -> Pointer:
        return self.lane_zero(column, start + number * LINE, 4)

    def _header(self, block: Expr, column: int) -> Expr:
        """Read a header of nibbles as one integer for each row."""
        header = constant(0, vector("int32", self.lanes))
        for at in range(0, self.packing.block_header, TILE_ROWS):
            part = convert(self.lane_zero(column, block + at, 1).load(vector("uint8", self.lanes)), "int32")
            header |= part << like(at // 2, part)
        return self.builder.let(header)

    def _levels(self, block: Expr, array: int, headers: Sequence[Expr]) -> list[Expr]:
        """Read one of a block's scales or minimums, before any factor."""
        packing = self.packing
        if packing.level_type == "nibble":
            return [convert(each, "float32") for each in self._nibbles(array, headers)]
        return self._read_floats(block + array * TILE_ROWS * packing.level_bits // 8, packing.level_type)

    def _nibbles(self, array: int, headers: Sequence[Expr]) -> list[Expr]:
        nibbles = [header >> like(4 * array, header) & like(15, header) for header in headers]
        return [each + each + like(1, each) if self.packing.grid else each for each in nibbles]

    def _factors(self, offset: Expr) -> list[list[Expr]]:
        """Read the factors of the scales, and those of the minimums with their sign turned."""
        starts = range(0, self.packing.tile_header, 2 * TILE_ROWS)
        sides = [self._read_floats(offset + start, "float16") for start in starts]
        steps = [[self.builder.let(multiply(factor, self.range.step)) for factor in side] for side in sides[:1]]
        return steps + [[self.builder.let(negate(factor)) for factor in side] for side in sides[1:]]

    def _read_floats(self, offset: Expr, element: str) -> list[Expr]:
        size = 2 if element == "float16" else 1
        return [load_floats(self.lane_zero(at, offset, size), element, self.lanes) for at in range(self.vectors)]

    def _codes(self, line: Lines, pair: Expr, half: int, column: int) -> Expr:
        def field(first_line: int, width: int) -> Expr:
            # The steps of a pair share a line unless each fills one.
            at = index(pair) * (2 * width)
            number, shift = (2 * pair + half, 0) if width == 8 else (at >> 3, (at & 7) + half * width)
            words = line(first_line + number, column).load(vector("int32", self.lanes))
            if width == 8:
                return words
            shifted = words >> splat(convert(index(shift), "int32"), self.lanes)
            return shifted & like(0x01010101 * (2**width - 1), words)

        low, bits = self.packing.low_bits, self.packing.code_bits
        codes = field(0, low)
        if bits > low:
            codes |= field(low, bits - low) << like(low, codes)
        if table := self.range.table:
            codes = self.builder.let(bits_as(codes, "int8"))
            codes = bits_as(self.instructions.look_up(table * (16 // len(table)), codes), "int32")
        return self.builder.let(codes)

    def _accumulate(
        self, read: Callable[[Expr], Group], inputs: Sequence[Pointer], totals: Totals, groups: Pass
    ) -> None:
        builder, pairs = self.builder, STEPS // 2 // self.packing.parts
        with builder.loop(groups.count) as turn:
            number = builder.let(groups.first + turn)
            self.fetch_ahead(groups, number)
            group = read(number)
            records = [builder.pin(row + number * activations.RECORD_BYTES) for row in inputs]
            for part, scales in enumerate(group.scales):
                steps = range(part * pairs, (part + 1) * pairs)
                if group.levels:
                    dots = self.instructions.weighted_dots(builder, group.codes, records, group.levels)
                elif group.starts and isinstance(self.instructions, Avx2):
                    dots = self.instructions.complemented_dots(builder, group.codes, records, group.starts, steps)
                else:
                    dots = self.instructions.dots(builder, group.codes, records, self.range.bits, steps)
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
