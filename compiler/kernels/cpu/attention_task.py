"""One thread's share of attention, with an online softmax.

A task's rows are some tokens of a sequence times the query heads that share a KV head, so keys and values are read once
for all of them.

Order of operations, for one row. Positions are taken in splits of `SPLIT` and blocks of `BLOCK`, which start at their
multiples. Each split starts afresh, and for each of its blocks:

    score     = fma(query[d], key[d], score) over the dimensions in order, the query scaled beforehand
    score     = its soft cap, if there is one
    largest   = the largest score so far; sums and outputs are multiplied by exp(old - largest)
    sums      += exp(score - largest), in 16 lanes, page by page
    output[d] = fma(weight, value[d], output[d]) over the positions in order

The splits merge in order, and the outputs are divided by the fold of the sums. None of it depends on the other rows.
A sliding window leaves out a row's earlier positions, and moves no block's edge. A sink is a row's first score.
Under a budget, the picked positions are numbered anew, with no gaps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import product

from tvm import tirx

from precast.compiler.formats import LINE
from precast.compiler.kernels.builder import Expr, larger, pieces, quotient, remainder, smaller
from precast.compiler.kernels.cpu.builder import Pointer, Register, index
from precast.compiler.kernels.cpu.functions import apply, exp
from precast.compiler.kernels.cpu.indexer import Picked
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.pages import Pool, Slab
from precast.compiler.kernels.cpu.primitives import (
    FLOATS,
    LANES,
    constant,
    fma,
    fold,
    load_padded,
    maximum,
    multiply,
    select,
    splat,
)
from precast.compiler.kernels.cpu.softmax import Running
from precast.compiler.kernels.layouts import KEYS, PAGE_TOKENS, VALUES
from precast.models.ops.formulas import soft_cap

SPLIT = 256
BLOCK = 128
BLOCK_PAGES = BLOCK // PAGE_TOKENS
MANY_ROWS = 12
"""From this many rows on, converting a block to float32 once beats converting it for each tile."""

Share = tuple[Expr, Expr, Callable[[Expr], Running]]
"""Whether a task takes only one of its splits, the number of that among them, and where each row's sum is to wait."""


@dataclass(frozen=True)
class Source:
    """The keys and values of the current block, and the register tile that suits them."""

    keys: Callable[[Expr], Slab]
    """Takes a page of the block."""
    positions: Callable[[Expr, Expr, Sequence[Expr]], AbstractContextManager[tuple[Expr, list[Expr]]]]
    """Loops from one position of the block up to another, giving each with its values at some dimensions."""
    tile_rows: int
    one_token: bool = False
    """Whether the rows of a tile all see the same positions."""
    fetch: Callable[[int], None] | None = None
    """Asks for so many more lines of what the next phase will read."""
    ahead: Callable[[Expr], Slab] | None = None
    """Where memory is the limit: given a page, the one to fetch line for line as that is read."""
    prepare: Callable[[Sequence[Expr]], None] | None = None
    """Runs before `positions` is asked for some dimensions."""


class Task:
    def __init__(
        self,
        instructions: InstructionSet,
        pool: Pool,
        *,
        slab: Expr,
        pages: Pointer,
        first_position: Expr,
        rows: Expr,
        max_rows: int,
        group: int,
        window: int | None = None,
        cap: float | None = None,
        first_row: Expr = 0,
        picked: Picked | None = None,
        ends: Pointer | None = None,
        following: Callable[[Expr], Slab] | None = None,
    ) -> None:
        """`first_row` counts among the `group` rows of the token at `first_position`.

        `ends` is where the positions end that each of the task's tokens sees, if that may be past its own.
        `following` guesses the pages of the thread's next task, by number, so that they can be fetched in time.
        """
        self.builder = builder = pages.builder
        self.pool, self.layout, self.slab, self.pages, self.group = pool, pool.layout, slab, pages, group
        self.instructions, self.budget, self.window, self.cap = instructions, instructions.attention_sums, window, cap
        self.first_position, self.first_row, self.rows, self.picked = first_position, first_row, rows, picked
        self.ends, self.following = ends, following
        self.length = builder.let(self.end_of(quotient(first_row + rows - 1, group)))
        self.row_bytes, self.value_size = 4 * self.layout.padded_size, self.layout.latent or self.layout.head_size
        self.wide_tile, self.vectors_a_line = min(self.budget, 6), LINE // (LANES * self.layout.element_bytes())
        self.narrow_tile = max(rows for rows in range(1, self.wide_tile + 1) if group % rows == 0)
        self.padded_rows = builder.let(self.pad_rows())
        capacity = max_rows + self.wide_tile
        self.queries, self.scores = builder.stack(capacity * self.row_bytes), builder.stack(capacity * 4 * BLOCK)
        self.split, self.whole = (builder.stack(capacity * Running.size(self.value_size)) for _ in range(2))
        self.lengths, self.slabs = builder.stack(capacity * 4), builder.stack(8 * 2 * BLOCK_PAGES)
        self.decays = builder.stack(4 * (capacity + LANES))
        self.own_ends = builder.stack(capacity * 4) if ends and window else self.lengths
        self.reserve(capacity)

    def reserve(self, capacity: int) -> None:
        """Take any further room on the stack, for so many rows."""

    def running(self, row: Expr) -> Running:
        return Running.at(self.split, row, self.value_size)

    def end_of(self, token: Expr) -> Expr:
        return self.ends.integer(token) if self.ends else self.first_position + token + 1

    def pad_rows(self) -> Expr:
        """Tiles run past the last row, into copies of it."""
        return tirx.Select(self.rows >= MANY_ROWS, pieces(self.rows, self.wide_tile) * self.wide_tile, self.rows)

    def run(
        self,
        queries: Pointer,
        outputs: Pointer,
        heads: int,
        scale: float,
        sinks: Pointer | None = None,
        share: Share | None = None,
    ) -> None:
        builder, head_size = self.builder, self.layout.head_size

        def token(row: Expr) -> Expr:
            return quotient(self.first_row + row, self.group)

        def head(row: Expr) -> Expr:
            return builder.let(token(row) * heads + remainder(self.first_row + row, self.group))

        def whole(row: Expr) -> Running:
            return Running.at(self.whole, row, self.value_size)

        with builder.loop(self.padded_rows) as row:
            real = builder.let(smaller(row, self.rows - 1))
            query, starts = builder.pin(queries + 4 * head(real) * head_size), range(0, head_size, LANES)
            parts = [load_padded(query + 4 * start, min(head_size - start, LANES)) for start in starts]
            self.keep_query(row, [builder.let(multiply(part, scale)) for part in parts])
            whole(row).clear(sinks and sinks + 4 * remainder(real, self.group))
            (self.own_ends + 4 * row).store((self.first_position + token(real) + 1).astype("int32"))
            if self.ends:
                (self.lengths + 4 * row).store(self.end_of(token(real)).astype("int32"))

        start = builder.let(larger(self.first_position + 1 - self.window, 0) if self.window else index(0))
        first, count = quotient(start, SPLIT), pieces(self.length, SPLIT) - quotient(start, SPLIT)
        apart, own, waiting = share or (tirx.const(False), 0, whole)
        with builder.loop(tirx.Select(apart, index(1), count)) as turn:
            self.attend(builder.let((first + tirx.Select(apart, index(own), turn)) * SPLIT), start)
            with builder.loop(self.rows) as row:
                with builder.when(apart):
                    waiting(row).copy(self.running(row))
                with builder.when(tirx.Not(apart)):
                    whole(row).merge(self.running(row))
        with builder.when(tirx.Not(apart)), builder.loop(self.rows) as row:
            whole(row).finish(outputs + 4 * head(row) * self.value_size)

    def attend(self, split: Expr, start: Expr) -> None:
        """Sum up the split that begins at a position. No row sees any before `start`."""
        builder = self.builder
        with builder.loop(self.padded_rows) as row:
            self.running(row).clear()
        first = builder.let(quotient(larger(split, start), BLOCK))
        with builder.loop(pieces(smaller(split + SPLIT, self.length), BLOCK) - first) as block:
            self.block = builder.let((first + block) * BLOCK)
            if not self.picked:
                self.find_pages()
            self.in_phases(self.score)
            self.weigh()
            self.in_phases(self.blend)

    def find_pages(self) -> None:
        """List the slabs of this block and the next. Past the end of the sequence, this block's last repeats."""
        builder, last = self.builder, self.builder.let(quotient(self.length - 1, PAGE_TOKENS))
        with builder.loop(2 * BLOCK_PAGES) as number:
            at, place = builder.let(quotient(self.block, PAGE_TOKENS) + number), self.slabs + 8 * number
            place.store_pointer(self.pool.slab(self.pages.integer(smaller(at, last)), self.slab).start)
            if self.following:
                with builder.when(tirx.all(at > last, number >= BLOCK_PAGES, self.rows < MANY_ROWS)):
                    place.store_pointer(self.following(at - last - 1).start)
            for scales in range(self.layout.start_of(self.layout.sides), self.layout.slab_bytes, LINE):
                (place.pointer() + scales).prefetch()

    def keep_query(self, row: Expr, parts: Sequence[Expr]) -> None:
        for number, part in enumerate(parts):
            (self.queries + row * self.row_bytes + 4 * LANES * number).store(part)

    def in_phases(self, phase: Callable[[Source], None]) -> None:
        side = KEYS if phase == self.score else VALUES
        if self.picked:
            phase(self.converted(side))
            return
        with self.builder.when(self.rows < MANY_ROWS):
            phase(self.cached())
        with self.builder.when(self.rows >= MANY_ROWS):
            phase(self.converted(side))

    def visible(self, row: Expr) -> Expr:
        """Where in the block the positions end that a row attends to."""
        return self.builder.let(larger(smaller(self.lengths.integer(row) - self.block, BLOCK), 0))

    def hidden(self, row: Expr) -> Expr:
        """Where they start."""
        if not self.window:
            return 0
        return self.builder.let(larger(smaller(self.own_ends.integer(row) - self.window - self.block, BLOCK), 0))

    def page(self, number: Expr) -> Slab:
        """Return a page, counting from the block's first."""
        return Slab(self.layout, (self.slabs + 8 * number).pointer())

    def fetcher(self, side: int, first_page: int) -> Callable[[int], None]:
        """Fetch one side of a block's pages, a line of each in turn, since several streams come faster than one."""
        builder, first, size = self.builder, self.layout.start_of(side), self.layout.side_bytes(side)
        offset, owed = builder.register(index(0)), builder.register(index(0))

        def fetch(lines: int) -> None:
            owed.value += lines
            with builder.when(tirx.all(owed.value >= BLOCK_PAGES, offset.value < size)):
                depth, start = -(-lines // BLOCK_PAGES), offset.value
                for page, line in product(range(BLOCK_PAGES), range(depth)):
                    (self.page(first_page + page).start + (first + start + line * LINE)).prefetch()
                offset.value, owed.value = start + depth * LINE, owed.value - depth * BLOCK_PAGES

        return fetch

    def cached(self) -> Source:
        builder = self.builder

        def ahead(page: Expr) -> Slab:
            return self.page(page + BLOCK_PAGES)

        @contextmanager
        def positions(start: Expr, end: Expr, dimensions: Sequence[Expr]) -> Iterator[tuple[Expr, list[Expr]]]:
            first_page = builder.let(quotient(start, PAGE_TOKENS)) if self.window else 0
            with builder.loop(pieces(end, PAGE_TOKENS) - first_page) as turn:
                page = builder.let(first_page + turn)
                slab, wanted = self.page(page), ahead(page)
                first_slot = builder.let(larger(start - page * PAGE_TOKENS, 0)) if self.window else 0
                with builder.loop(smaller(end - page * PAGE_TOKENS, PAGE_TOKENS) - first_slot) as step:
                    slot = builder.let(first_slot + step)
                    for dimension in dimensions[:: self.vectors_a_line]:
                        wanted.element(VALUES, slot, dimension).prefetch()
                    yield page * PAGE_TOKENS + slot, [slab.values(slot, dimension) for dimension in dimensions]

        return Source(self.page, positions, self.narrow_tile, True, ahead=ahead)

    def converted(self, side: int) -> Source:
        """Copy the block's keys or its values to the stack, as float32."""
        builder, floats = self.builder, replace(self.layout, dtype="f32")
        scratch = builder.stack(BLOCK_PAGES * floats.side_bytes(side))

        def keys(page: Expr) -> Slab:
            return Slab(floats, builder.pin(scratch + page * floats.side_bytes(KEYS)))

        def value(position: Expr, dimension: Expr) -> Pointer:
            return scratch.at(4 * (dimension * BLOCK + position * LANES))

        @contextmanager
        def positions(start: Expr, end: Expr, dimensions: Sequence[Expr]) -> Iterator[tuple[Expr, list[Expr]]]:
            with builder.loop(end - start) as step:
                yield start + step, [value(start + step, dimension).load(FLOATS) for dimension in dimensions]

        if self.picked:
            with self.picked.walk(self.pool, self.pages, self.slab, self.block, self.visible(0)) as block:
                block.copy_keys(keys) if side == KEYS else block.copy_values(value)
            return Source(keys, positions, self.wide_tile if self.group >= MANY_ROWS else self.narrow_tile, True)
        with builder.loop(pieces(self.visible(self.rows - 1), PAGE_TOKENS)) as page:
            slab, following = self.page(page), self.page(page + 1)
            if side == KEYS:
                with builder.loop(floats.head_size) as dimension:
                    following.element(KEYS, 0, dimension).prefetch()
                    keys(page).element(KEYS, 0, dimension).store(slab.keys(dimension))
            else:
                with builder.loop(PAGE_TOKENS) as slot:
                    for dimension in range(0, floats.padded_size, LANES):
                        following.element(VALUES, slot, dimension).prefetch()
                        value(page * PAGE_TOKENS + slot, dimension).store(slab.values(slot, dimension))
        return Source(keys, positions, self.wide_tile)

    def tile_pages(self, tile_rows: int) -> int:
        return max(pages for pages in (1, 2, 4) if pages == 1 or self.fits(tile_rows, pages))

    def fits(self, rows: int, vectors: int) -> bool:
        return rows * vectors <= self.budget

    def score(self, source: Source) -> None:
        """Fill `scores` [row, position] for each page that a row sees. Unseen slots of its last page hold anything."""
        builder, rows = self.builder, range(source.tile_rows)
        tile_pages = self.tile_pages(source.tile_rows)
        with (
            builder.loop(pieces(self.visible(self.rows - 1), tile_pages * PAGE_TOKENS)) as span,
            builder.loop(quotient(self.padded_rows, source.tile_rows)) as tile,
        ):
            first_row, first_page = builder.let(tile * source.tile_rows), builder.let(span * tile_pages)
            with builder.when(first_page * PAGE_TOKENS < self.visible(first_row + rows[-1])):
                totals = self.score_tile(source, first_row, [first_page + at for at in range(tile_pages)])
                for row in rows:
                    for page, total in enumerate(totals[row]):
                        self.keep_score(first_row + row, first_page + page, total)

    def score_tile(self, source: Source, first_row: Expr, pages: Sequence[Expr]) -> list[list[Expr]]:
        builder, rows = self.builder, range(source.tile_rows)
        slabs, wanted = [source.keys(page) for page in pages], [source.ahead(page) for page in pages if source.ahead]
        queries = builder.pin(self.queries + first_row * self.row_bytes)
        totals = [[builder.register(constant(0)) for _ in slabs] for _ in rows]
        for start, count in builder.chunks(self.layout.head_size, 2):
            if source.fetch:
                source.fetch(-(-count * len(slabs) // self.vectors_a_line))
            for slab, offset in product(wanted, range(0, count, self.vectors_a_line)):
                slab.element(KEYS, 0, start + offset).prefetch()
            for dimension in (start + offset for offset in range(count)):
                keys = [slab.keys(dimension) for slab in slabs]
                for row in rows:
                    query = splat((queries + row * self.row_bytes + 4 * dimension).load("float32"))
                    for total, key in zip(totals[row], keys, strict=True):
                        total.value = fma(query, key, total.value)
        return [[total.value for total in row] for row in totals]

    def keep_score(self, row: Expr, page: Expr, total: Expr) -> None:
        (self.scores + 4 * (row * BLOCK + page * LANES)).store(total)

    def weigh(self) -> None:
        """Turn scores into weights, and bring the sums and outputs so far to the same scale."""
        builder = self.builder
        with builder.loop(self.padded_rows) as row:
            hidden, visible = self.hidden(row), self.visible(row)
            (self.decays + 4 * row).store(constant(0, "float32"))
            with builder.when(visible > hidden):
                scores, pages = builder.pin(self.scores + 4 * BLOCK * row), builder.let(pieces(visible, LANES))
                if cap := self.cap:
                    with builder.loop(pages) as page:
                        place = scores + 4 * LANES * page
                        place.store(apply(builder, lambda score: soft_cap(score, cap), place.load(FLOATS)))
                # Selected rather than multiplied by zero: a reused page may hold NaN.
                last = builder.let((pages - 1) * LANES)
                seen = tirx.Ramp(0, 1, LANES) < splat((visible - last).astype("int32"))
                (scores + 4 * last).store(select(seen, (scores + 4 * last).load(FLOATS), -math.inf))
                if self.window:
                    with builder.loop(pieces(hidden, LANES)) as page:
                        seen = tirx.Ramp(0, 1, LANES) >= splat((hidden - page * LANES).astype("int32"))
                        place = scores + 4 * LANES * page
                        place.store(select(seen, place.load(FLOATS), -math.inf))

                running = self.running(row)
                previous = running.largest.load("float32")
                highest = builder.register(splat(previous))
                with builder.loop(pages) as page:
                    highest.value = maximum((scores + 4 * LANES * page).load(FLOATS), highest.value)
                running.largest.store(fold(builder, highest.value, maximum))
                (self.decays + 4 * row).store(previous - running.largest.load("float32"))
        # In loops of their own, so that rows overlap in the processor.
        with builder.loop(pieces(self.padded_rows, LANES)) as rows:
            place = self.decays + 4 * LANES * rows
            place.store(exp(builder, place.load(FLOATS)))
        with builder.loop(self.padded_rows) as row:
            hidden, visible, running = self.hidden(row), self.visible(row), self.running(row)
            with builder.when(visible > hidden):
                running.rescale((self.decays + 4 * row).load("float32"))
                largest, total = splat(running.largest.load("float32")), builder.register(running.sums.load(FLOATS))

                def weights(page: Expr) -> Expr:
                    found = self.exponential((self.scores + 4 * (row * BLOCK + page * LANES)).load(FLOATS) - largest)
                    total.value += found
                    return found

                self.keep_weights(row, pieces(visible, LANES), weights)
                running.sums.store(total.value)

    def exponential(self, x: Expr) -> Expr:
        return exp(self.builder, x)

    def keep_weights(self, row: Expr, pages: Expr, weights: Callable[[Expr], Expr]) -> None:
        with self.builder.loop(pages) as page:
            Task.keep_score(self, row, page, weights(page))

    def blend(self, source: Source) -> None:
        """Add the block's values to the outputs, by their weights."""
        builder, vectors = self.builder, -(-self.value_size // LANES)
        tile_vectors = max(n for n in range(1, 9) if n == 1 or (vectors % n == 0 and self.fits(source.tile_rows, n)))
        with builder.loop(vectors // tile_vectors) as span:
            dimensions = [builder.let((span * tile_vectors + number) * LANES) for number in range(tile_vectors)]
            if source.prepare:
                source.prepare(dimensions)
            with builder.loop(quotient(self.padded_rows, source.tile_rows)) as tile:
                self.blend_tile(source, builder.let(tile * source.tile_rows), dimensions)

    def blend_tile(self, source: Source, first_row: Expr, dimensions: Sequence[Expr]) -> None:
        builder, rows = self.builder, range(source.tile_rows)
        weights = builder.pin(self.scores + 4 * BLOCK * first_row)
        places = [[self.running(first_row + row).outputs + 4 * at for at in dimensions] for row in rows]
        totals = [[builder.register(self.open_output(place)) for place in row] for row in places]
        starts = [self.hidden(first_row + row) for row in rows]
        limits = [self.visible(first_row + row) for row in rows]

        # Positions that only the earlier rows see, then those that all see, then those of the later rows.
        if self.window and not source.one_token:
            with source.positions(starts[0], starts[-1], dimensions) as (position, values):
                seen = [tirx.all(start <= position, position < end) for start, end in zip(starts, limits, strict=True)]
                _add_values(totals, weights + 4 * position, values, seen)
        shared_end = builder.let(larger(starts[-1], limits[0]))
        with source.positions(starts[-1], shared_end, dimensions) as (position, values):
            _add_values(totals, weights + 4 * position, values, None)
        if not source.one_token:
            with source.positions(shared_end, limits[-1], dimensions) as (position, values):
                _add_values(totals, weights + 4 * position, values, [position < limit for limit in limits])
        for row in rows:
            for place, total in zip(places[row], totals[row], strict=True):
                self.keep_output(first_row + row, place, total.value)

    def open_output(self, place: Pointer) -> Expr:
        return place.load(FLOATS)

    def keep_output(self, row: Expr, place: Pointer, total: Expr) -> None:
        place.store(total)


def _add_values(
    totals: Sequence[Sequence[Register]], weights: Pointer, values: Sequence[Expr], seen: Sequence[Expr] | None
) -> None:
    """Add one position to a tile's rows: to all of them, or to those that see it."""
    for row, row_totals in enumerate(totals):
        weight = splat((weights + 4 * BLOCK * row).load("float32"))
        for total, value in zip(row_totals, values, strict=True):
            before = total.value
            after = fma(weight, value, before)
            total.value = after if seen is None else select(seen[row], after, before)
