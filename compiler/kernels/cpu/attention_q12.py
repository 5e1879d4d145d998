"""Attention over a `q12` cache, in whole numbers. All else is as in `attention_task.py`.

    score     = (query codes . key codes) * key's scale * query's scale
    code      = a block's weights, each times its value's scale, rounded so that they add up to `WEIGHT_TOTAL`
    output[d] = fma(codes . value codes[d], the codes' scale, output[d]), block by block

Queries and keys are scaled by their lengths, so no part of either dot product passes 2**24. Floats therefore take them
exactly, and a processor with no fast product of 16-bit pairs gets the same bits from its float tiles.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import tirx

from precast.compiler.kernels.builder import Expr, pieces, quotient
from precast.compiler.kernels.cpu.attention_task import BLOCK, BLOCK_PAGES, Source, Task
from precast.compiler.kernels.cpu.builder import Pointer, Register, index
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.pages import Codes, Slab, quantize_by_length, whole_numbers
from precast.compiler.kernels.cpu.primitives import (
    FLOATS,
    LANES,
    ROUNDER,
    bits_as,
    constant,
    convert,
    divide,
    fma,
    fold,
    like,
    maximum,
    multiply,
    select,
    shuffle,
    splat,
    vector,
)
from precast.compiler.kernels.layouts import KEYS, PAGE_TOKENS, VALUES, PageLayout

WEIGHT_TOTAL = 32_700.0
"""Rounding adds at most half a block to it, so each code fits 16 bits."""
_POWERS_OF_TWO = (1.0, 0.69328293, 0.24221096, 0.05500893)
"""A polynomial within 0.0001 of 2**x from -1/2 to 1/2, which is finer than the codes are."""


def task_type(instructions: InstructionSet, layout: PageLayout) -> type[Task]:
    if not layout.paired:
        return Task
    return _PairedTask if instructions.multiplies_pairs else _WholeTask


class _WholeTask(Task):
    code_type = "float32"

    def reserve(self, capacity: int) -> None:
        self.query_scales, self.weight_scales = self.builder.stack(4 * capacity), self.builder.stack(4 * capacity)
        self.value_scales, self.codes = self.builder.stack(4 * BLOCK), self.scores

    def page(self, number: Expr) -> Slab:
        return Codes(self.layout, super().page(number).start)

    def keep_query(self, row: Expr, parts: Sequence[Expr]) -> None:
        codes, scale = quantize_by_length(self.builder, parts)
        (self.query_scales + 4 * row).store(scale)
        for number, part in enumerate(codes):
            self.store_codes(self.queries + row * self.row_bytes, number, part)

    def store_codes(self, row: Pointer, number: Expr, codes: Expr) -> None:
        (row + (2 if self.code_type == "int16" else 4) * LANES * number).store(convert(codes, self.code_type))

    def keep_score(self, row: Expr, page: Expr, total: Expr) -> None:
        scaled = multiply(convert(total, "float32"), self.page(page).scale(KEYS, 0, 0).load(FLOATS))
        super().keep_score(row, page, multiply(scaled, (self.query_scales + 4 * row).load("float32")))

    def exponential(self, x: Expr) -> Expr:
        """Exactly 0 from -88 down, where the power's exponent field is 0."""
        x, rounder = self.builder.let(maximum(-88.0, x)), ROUNDER + 127
        shifted = self.builder.let(fma(x, 1 / math.log(2), rounder))
        rest = self.builder.let(fma(x, 1 / math.log(2), like(rounder, x) - shifted))
        series = like(_POWERS_OF_TWO[-1], x)
        for coefficient in reversed(_POWERS_OF_TWO[:-1]):
            series = fma(series, rest, coefficient)
        exponent = bits_as(shifted, "int32")
        return self.builder.let(multiply(series, bits_as(exponent << like(23, exponent), "float32")))

    def weigh(self) -> None:
        builder = self.builder
        start, end = (splat(index(each).astype("int32")) for each in (self.hidden(0), self.visible(self.rows - 1)))
        with builder.loop(BLOCK_PAGES) as page:
            # Selected rather than multiplied by zero: a reused page may hold NaN.
            slots = tirx.Ramp((page * LANES).astype("int32"), 1, LANES)
            scales = select(slots < end, self.page(page).scale(VALUES, 0, 0).load(FLOATS), 0.0)
            (self.value_scales + 4 * LANES * page).store(select(slots >= start, scales, 0.0))
        with builder.loop(self.padded_rows) as row:
            (self.weight_scales + 4 * row).store(constant(0, "float32"))
        super().weigh()
        self._round_weights()

    def keep_weights(self, row: Expr, pages: Expr, weights: Callable[[Expr], Expr]) -> None:
        builder, scores, total = self.builder, self.scores + 4 * BLOCK * row, self.builder.register(constant(0))
        with builder.loop(pages) as page:
            scaled = builder.let(multiply(weights(page), (self.value_scales + 4 * LANES * page).load(FLOATS)))
            (scores + 4 * LANES * page).store(scaled)
            total.value += scaled
        (self.weight_scales + 4 * row).store(multiply(fold(builder, total.value, tirx.Add), 1 / WEIGHT_TOTAL))

    def _round_weights(self) -> None:
        builder = self.builder
        with builder.loop(self.padded_rows) as row:
            scale, pages = (self.weight_scales + 4 * row).load("float32"), pieces(self.visible(row), LANES)
            inverse = builder.let(select(scale > like(1e-30, scale), divide(1.0, scale), 0.0))
            scores, codes = self.scores + 4 * BLOCK * row, self.codes_of(row)
            with builder.loop(pages) as page:
                self.store_codes(codes, page, whole_numbers((scores + 4 * LANES * page).load(FLOATS), inverse))
            with builder.loop(BLOCK_PAGES - pages) as page:
                self.store_codes(codes, pages + page, constant(0, vector("int32", LANES)))

    def codes_of(self, row: Expr) -> Pointer:
        return self.builder.pin(self.codes + (2 if self.code_type == "int16" else 4) * BLOCK * row)

    def open_output(self, place: Pointer) -> Expr:
        return constant(0)

    def keep_output(self, row: Expr, place: Pointer, total: Expr) -> None:
        scale = (self.weight_scales + 4 * row).load("float32")
        place.store(fma(convert(total, "float32"), scale, place.load(FLOATS)))


class _PairedTask(_WholeTask):
    """Multiplies the cache's pairs where they lie. A weight of 0 needs no mask, since any bits are a number."""

    code_type = "int16"

    def reserve(self, capacity: int) -> None:
        super().reserve(capacity)
        self.codes = self.builder.stack(2 * BLOCK * capacity)

    def fits(self, rows: int, vectors: int) -> bool:
        """The shared operands need registers too, as a product has no room for one from memory."""
        return (rows + 1) * vectors <= self.budget * 7 // 6

    def converted(self, side: int) -> Source:
        """The block's values are fetched while its keys are scored, and the next block's keys after that."""
        fetch = self.fetcher(VALUES, 0) if side == KEYS else self.fetcher(KEYS, BLOCK_PAGES)
        return replace(self.cached(), tile_rows=self.wide_tile, one_token=False, fetch=fetch, ahead=None)

    def score_tile(self, source: Source, first_row: Expr, pages: Sequence[Expr]) -> list[list[Expr]]:
        slabs, wanted = [source.keys(page) for page in pages], [source.ahead(page) for page in pages if source.ahead]
        queries = self.builder.pin(self.queries + first_row * self.row_bytes)
        totals = self._zeros(source.tile_rows, len(slabs))
        self._fetch_once(source)
        with self.builder.loop(-(-self.layout.head_size // 2), keep=self.layout.head_size < 500) as pair:
            for slab in wanted:
                (slab.start + 4 * LANES * pair).prefetch()
            keys = [slab.start + 4 * LANES * pair for slab in slabs]
            self._add(KEYS, totals, keys, lambda row: queries + (row * self.row_bytes + 4 * pair))
        return self._joined(totals)

    def blend_tile(self, source: Source, first_row: Expr, dimensions: Sequence[Expr]) -> None:
        builder, codes, rows = self.builder, self.codes_of(first_row), range(source.tile_rows)
        totals = self._zeros(source.tile_rows, len(dimensions))
        first_page = quotient(self.hidden(first_row), PAGE_TOKENS) if self.window else 0
        self._fetch_once(source)
        with builder.loop(pieces(self.visible(first_row + rows[-1]), PAGE_TOKENS) - first_page) as turn:
            page = builder.let(first_page + turn)
            start = builder.pin(self.page(page).element(VALUES, 0, dimensions[0]))
            wanted = source.ahead and builder.pin(source.ahead(page).element(VALUES, 0, dimensions[0]))
            with builder.loop(PAGE_TOKENS // 2, keep=True) as pair:
                offsets = [2 * (pair * self.layout.padded_size + LANES * at) for at in range(len(dimensions))]
                if wanted:
                    for offset in offsets[::2]:
                        (wanted + offset).prefetch()
                values = [start + offset for offset in offsets]
                self._add(VALUES, totals, values, lambda row: codes + 2 * (row * BLOCK + page * PAGE_TOKENS + 2 * pair))
        for row, row_totals in zip(rows, self._joined(totals), strict=True):
            for at, total in zip(dimensions, row_totals, strict=True):
                self.keep_output(first_row + row, self.running(first_row + row).outputs + 4 * at, total)

    def _fetch_once(self, source: Source) -> None:
        if source.fetch:
            source.fetch(4)

    def _zeros(self, rows: int, vectors: int) -> list[list[Register]]:
        zero, count = constant(0, vector("int32", self.instructions.lanes)), vectors * LANES // self.instructions.lanes
        return [[self.builder.register(zero) for _ in range(count)] for _ in range(rows)]

    def _add(
        self, side: int, totals: list[list[Register]], lines: Sequence[Pointer], pair: Callable[[int], Pointer]
    ) -> None:
        """Add the products of each row's pair with some lines of 16 pairs."""
        lanes, pair_bytes = self.instructions.lanes, 2 * self.layout.element_bytes(side)
        stored = vector(self.layout.element(side), 2 * lanes)
        places = [line + pair_bytes * at for line in lines for at in range(0, LANES, lanes)]
        shared = [self.builder.let(convert(place.load(stored), "int16")) for place in places]
        for row, row_totals in enumerate(totals):
            own = bits_as(splat(pair(row).load("int32"), lanes), "int16")
            for total, operand in zip(row_totals, shared, strict=True):
                total.value += self.instructions.pair_products(own, operand)

    def _joined(self, totals: list[list[Register]]) -> list[list[Expr]]:
        count = LANES // self.instructions.lanes
        return [
            [shuffle([each.value for each in row[at : at + count]], range(LANES)) for at in range(0, len(row), count)]
            for row in totals
        ]
