"""Causal attention over the paged cache, with an online softmax.

A task is one KV head and a run of one sequence's tokens. Its rows are those tokens times the query heads
that share the KV head, so keys and values are read once for all of them.

Order of operations, for one row. Positions are taken in blocks of `BLOCK` that start at its multiples:

    score     = fma(query[d], key[d], score) over the dimensions in order, the query scaled beforehand
    score     = its soft cap, if there is one
    largest   = the largest score so far; sums and outputs are multiplied by exp(old - largest)
    sums      += exp(score - largest), in 16 lanes, page by page
    output[d] = fma(weight, value[d], output[d]) over the positions in order

At the end, the outputs are divided by the fold of the sums. None of it depends on the other rows.
A sliding window leaves out a row's earlier positions, and moves no block's edge. A sink is a row's first score.
Under a budget, the picked positions are numbered anew, with no gaps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from tvm import tirx

from precast.compiler.formats import LINE
from precast.compiler.kernels.builder import Expr, PrimFunc, larger, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.cpu.builder import Builder, Pointer, Register, index
from precast.compiler.kernels.cpu.functions import apply, exp
from precast.compiler.kernels.cpu.indexer import Picked
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.pages import Pool, Slab
from precast.compiler.kernels.cpu.primitives import (
    FLOATS,
    LANES,
    constant,
    divide,
    first_lanes,
    fma,
    fold,
    load_padded,
    maximum,
    multiply,
    select,
    splat,
)
from precast.compiler.kernels.cpu.runs import Runs
from precast.compiler.kernels.layouts import KEYS, PAGE_TOKENS, VALUES, PageLayout, SequenceTensors, place_among_picks
from precast.models.ops import Budget
from precast.models.ops.formulas import soft_cap

BLOCK = 128
BLOCK_PAGES = BLOCK // PAGE_TOKENS
TASK_ROWS = 96
MANY_ROWS = 12
"""From this many rows on, converting a block to float32 once beats converting it for each tile."""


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
    ahead: Callable[[Expr], Pointer] | None = None
    """Takes a page of the block, and gives as much memory as its keys, to fetch while they are scored."""
    prepare: Callable[[Sequence[Expr]], None] | None = None
    """Runs before `positions` is asked for some dimensions."""


def attention(
    instructions: InstructionSet,
    layout: PageLayout,
    heads: int,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    sinks: bool = False,
    selected: bool = False,
    budget: Budget | None = None,
    two_way: bool = False,
) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    # A lone KV head is shared between two tasks, or else decoding one sequence would run on one thread.
    parts = 2 if layout.heads == 1 and heads % 8 == 0 else 1
    width, group = heads * layout.head_size, heads // layout.heads // parts
    queries = builder.tensor("queries", (tokens, width), "float32")
    numbers = builder.tensor("rows", (tokens,), "int32") if selected else None
    sink_scores = builder.vector("sinks", heads) if sinks else None
    picks = builder.tensor("picks", (size("picked"), budget.blocks + 1), "int32") if budget else None
    ends = builder.tensor("visible", (size("seeing"),), "int32") if two_way else None
    pool = Pool(builder, layout)
    sequences = SequenceTensors(builder)
    outputs = builder.tensor("outputs", (tokens, width), "float32")

    run_tokens = 1 if selected else max(TASK_ROWS // group, 1)
    runs = Runs(sequences.starts, sequences.count, run_tokens)
    count = tokens if selected else runs.count
    with builder.parallel(count * layout.heads * parts) as number:
        part, run = builder.let(quotient(number, count)), builder.let(remainder(number, count))
        sequence, token = runs.find(numbers.integer(run) if numbers else run)
        first, remaining = run if selected else token, builder.let(sequences.starts.integer(sequence + 1) - token)
        slab = builder.let(sequences.layer * layout.heads + quotient(part, parts))
        pages = builder.pin(sequences.table + 4 * sequence * sequences.table_width)
        position, length = builder.let(sequences.lengths.integer(sequence) - remaining), smaller(remaining, run_tokens)
        task = partial(Task, instructions, pool, slab=slab, pages=pages, group=group, window=window, cap=cap)
        task = partial(task, ends=ends and builder.pin(ends + 4 * token))

        def attend(task: Task, row: Expr) -> None:
            offset = builder.let(4 * (row * width + part * group * layout.head_size))
            task.run(queries + offset, outputs + offset, heads, scale, sink_scores and sink_scores + 4 * part * group)

        if budget and picks is not None:
            # The tokens whose blocks all fit the budget share a task. Each later one has blocks of its own.
            within = builder.let(larger(smaller((budget.blocks + 1) * budget.block_size - 1 - position, length), 0))
            with builder.loop(length - within) as later:
                at = builder.let(within + later)
                own = Picked(builder.pin(picks + 4 * (budget.blocks + 1) * (token + at)), budget.block_size)
                place = builder.let(place_among_picks(position + at, budget))
                attend(task(first_position=place, rows=index(group), max_rows=group, picked=own), first + at)
            length = within
        with builder.when(length > 0):
            attend(task(first_position=position, rows=builder.let(length * group), max_rows=run_tokens * group), first)
    return builder.finish()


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
    ) -> None:
        """`first_row` counts among the `group` rows of the token at `first_position`.

        `ends` is where the positions end that each of the task's tokens sees, if that may be past its own.
        """
        self.builder = builder = pages.builder
        self.pool, self.layout, self.slab, self.pages, self.group = pool, pool.layout, slab, pages, group
        self.budget, self.window, self.cap = instructions.attention_sums, window, cap
        self.first_position, self.first_row, self.rows, self.picked = first_position, first_row, rows, picked
        self.ends = ends
        self.length = builder.let(self.end_of(quotient(first_row + rows - 1, group)))
        self.row_bytes, self.value_size = 4 * self.layout.padded_size, self.layout.latent or self.layout.head_size
        self.wide_tile = min(self.budget, 6)
        self.narrow_tile = max(rows for rows in range(1, self.wide_tile + 1) if group % rows == 0)
        self.padded_rows = builder.let(self.pad_rows())
        capacity = max_rows + self.wide_tile
        self.queries, self.outputs = builder.stack(capacity * self.row_bytes), builder.stack(capacity * self.row_bytes)
        self.scores, self.sums = builder.stack(capacity * 4 * BLOCK), builder.stack(capacity * 4 * LANES)
        self.largest, self.lengths = builder.stack(capacity * 4), builder.stack(capacity * 4)
        self.own_ends = builder.stack(capacity * 4) if ends and window else self.lengths

    def end_of(self, token: Expr) -> Expr:
        return self.ends.integer(token) if self.ends else self.first_position + token + 1

    def pad_rows(self) -> Expr:
        """Tiles run past the last row, into copies of it."""
        return tirx.Select(self.rows >= MANY_ROWS, pieces(self.rows, self.wide_tile) * self.wide_tile, self.rows)

    def run(self, queries: Pointer, outputs: Pointer, heads: int, scale: float, sinks: Pointer | None = None) -> None:
        builder, head_size = self.builder, self.layout.head_size

        def token(row: Expr) -> Expr:
            return quotient(self.first_row + row, self.group)

        def head(row: Expr) -> Expr:
            return builder.let(token(row) * heads + remainder(self.first_row + row, self.group))

        with builder.loop(self.padded_rows) as row:
            real = builder.let(smaller(row, self.rows - 1))
            for start, count in builder.chunks(head_size, LANES):
                query = load_padded(queries + 4 * (head(real) * head_size + start), count)
                (self.queries + row * self.row_bytes + 4 * start).store(multiply(query, scale))
                (self.outputs + row * self.row_bytes + 4 * start).store(constant(0))
            (self.sums + 4 * LANES * row).store(constant(1 / LANES if sinks else 0))
            sink = (sinks + 4 * remainder(real, self.group)).load("float32") if sinks else None
            (self.largest + 4 * row).store(constant(-math.inf, "float32") if sink is None else sink)
            (self.own_ends + 4 * row).store((self.first_position + token(real) + 1).astype("int32"))
            if self.ends:
                (self.lengths + 4 * row).store(self.end_of(token(real)).astype("int32"))

        first_block = quotient(larger(self.first_position + 1 - self.window, 0), BLOCK) if self.window else 0
        with builder.loop(pieces(self.length, BLOCK) - first_block) as block:
            self.block = builder.let((first_block + block) * BLOCK)
            self.in_phases(self.score)
            self.weigh()
            self.in_phases(self.blend)

        with builder.loop(self.rows) as row:
            total = fold(builder, (self.sums + 4 * LANES * row).load(FLOATS), tirx.Add)
            for start, count in builder.chunks(self.value_size, LANES):
                values = divide((self.outputs + row * self.row_bytes + 4 * start).load(FLOATS), total)
                (outputs + 4 * (head(row) * self.value_size + start)).store(first_lanes(builder.let(values), count))

    def in_phases(self, phase: Callable[[Source], None]) -> None:
        if self.picked:
            phase(self.converted(KEYS if phase == self.score else VALUES))
            return
        with self.builder.when(self.rows < MANY_ROWS):
            phase(self.cached())
        with self.builder.when(self.rows >= MANY_ROWS):
            phase(self.converted(KEYS if phase == self.score else VALUES))

    def visible(self, row: Expr) -> Expr:
        """Where in the block the positions end that a row attends to."""
        return self.builder.let(larger(smaller(self.lengths.integer(row) - self.block, BLOCK), 0))

    def hidden(self, row: Expr) -> Expr:
        """Where they start."""
        if not self.window:
            return 0
        return self.builder.let(larger(smaller(self.own_ends.integer(row) - self.window - self.block, BLOCK), 0))

    def page(self, number: Expr) -> Slab:
        """Return a page, counting from the block's first. Past the end of the sequence, return its last."""
        at = smaller(quotient(self.block, PAGE_TOKENS) + number, quotient(self.length - 1, PAGE_TOKENS))
        return self.pool.slab(self.pages.integer(at), self.slab)

    def cached(self) -> Source:
        builder, layout = self.builder, self.layout

        @contextmanager
        def positions(start: Expr, end: Expr, dimensions: Sequence[Expr]) -> Iterator[tuple[Expr, list[Expr]]]:
            first_page = builder.let(quotient(start, PAGE_TOKENS)) if self.window else 0
            with builder.loop(pieces(end, PAGE_TOKENS) - first_page) as turn:
                page = builder.let(first_page + turn)
                slab, following = self.page(page), self.page(BLOCK_PAGES + page)
                first_slot = builder.let(larger(start - page * PAGE_TOKENS, 0)) if self.window else 0
                with builder.loop(smaller(end - page * PAGE_TOKENS, PAGE_TOKENS) - first_slot) as step:
                    slot = builder.let(first_slot + step)
                    # Keys are as large as values, so this walk fetches all the keys of the next block.
                    for dimension in dimensions[:: LINE // (LANES * layout.element_bytes)]:
                        (following.element(VALUES, slot, dimension) + -layout.half_bytes).prefetch()
                    yield page * PAGE_TOKENS + slot, [slab.values(slot, dimension) for dimension in dimensions]

        return Source(self.page, positions, self.narrow_tile, True, lambda page: self.page(page).element(VALUES, 0, 0))

    def converted(self, side: int) -> Source:
        """Copy the block's keys or its values to the stack, as float32."""
        builder, floats = self.builder, replace(self.layout, dtype="f32")
        scratch = builder.stack(BLOCK_PAGES * floats.half_bytes)

        def keys(page: Expr) -> Slab:
            return Slab(floats, builder.pin(scratch + page * floats.half_bytes))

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
        return max(pages for pages in (1, 2, 4) if pages == 1 or pages * tile_rows <= self.budget)

    def score(self, source: Source) -> None:
        """Fill `scores` [row, position] for each page that a row sees. Unseen slots of its last page hold anything."""
        builder, rows = self.builder, range(source.tile_rows)
        tile_pages, dimension_bytes = self.tile_pages(source.tile_rows), PAGE_TOKENS * self.layout.element_bytes
        with (
            builder.loop(pieces(self.visible(self.rows - 1), tile_pages * PAGE_TOKENS)) as span,
            builder.loop(quotient(self.padded_rows, source.tile_rows)) as tile,
        ):
            first_row, first_page = builder.let(tile * source.tile_rows), builder.let(span * tile_pages)
            with builder.when(first_page * PAGE_TOKENS < self.visible(first_row + rows[-1])):
                slabs = [source.keys(first_page + page) for page in range(tile_pages)]
                wanted = [source.ahead(first_page + page) for page in range(tile_pages)] if source.ahead else []
                queries = builder.pin(self.queries + first_row * self.row_bytes)
                totals = [[builder.register(constant(0)) for _ in slabs] for _ in rows]
                for start, count in builder.chunks(self.layout.head_size, 2):
                    for memory, line in product(wanted, range(0, count * dimension_bytes, LINE)):
                        (memory + (start * dimension_bytes + line)).prefetch()
                    for dimension in (start + offset for offset in range(count)):
                        keys = [slab.keys(dimension) for slab in slabs]
                        for row in rows:
                            query = splat((queries + row * self.row_bytes + 4 * dimension).load("float32"))
                            for total, key in zip(totals[row], keys, strict=True):
                                total.value = fma(query, key, total.value)
                for row in rows:
                    for page, total in enumerate(totals[row]):
                        (self.scores + 4 * ((first_row + row) * BLOCK + (first_page + page) * LANES)).store(total.value)

    def weigh(self) -> None:
        """Turn scores into weights, and bring the sums and outputs so far to the same scale."""
        builder = self.builder
        with builder.loop(self.padded_rows) as row:
            hidden, visible = self.hidden(row), self.visible(row)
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

                previous = (self.largest + 4 * row).load("float32")
                highest = builder.register(splat(previous))
                with builder.loop(pages) as page:
                    highest.value = maximum((scores + 4 * LANES * page).load(FLOATS), highest.value)
                largest = fold(builder, highest.value, maximum)
                (self.largest + 4 * row).store(largest)

                sums = self.sums + 4 * LANES * row
                with builder.when(largest > previous):
                    decay = exp(builder, previous - largest)
                    outputs = self.outputs + row * self.row_bytes
                    for place in [sums, *(outputs + offset for offset in range(0, self.row_bytes, 4 * LANES))]:
                        place.store(multiply(place.load(FLOATS), decay))
                total = builder.register(sums.load(FLOATS))
                with builder.loop(pages) as page:
                    weights = exp(builder, (scores + 4 * LANES * page).load(FLOATS) - splat(largest))
                    (scores + 4 * LANES * page).store(weights)
                    total.value += weights
                sums.store(total.value)

    def blend(self, source: Source) -> None:
        """Add the block's values to the outputs, by their weights."""
        builder, vectors = self.builder, -(-self.value_size // LANES)
        tile_vectors = max(n for n in range(1, 9) if vectors % n == 0 and n * source.tile_rows <= self.budget)
        with builder.loop(vectors // tile_vectors) as span:
            dimensions = [builder.let((span * tile_vectors + number) * LANES) for number in range(tile_vectors)]
            if source.prepare:
                source.prepare(dimensions)
            with builder.loop(quotient(self.padded_rows, source.tile_rows)) as tile:
                self.blend_tile(source, builder.let(tile * source.tile_rows), dimensions)

    def blend_tile(self, source: Source, first_row: Expr, dimensions: Sequence[Expr]) -> None:
        builder, rows = self.builder, range(source.tile_rows)
        weights = builder.pin(self.scores + 4 * BLOCK * first_row)
        places = [[self.outputs + (first_row + row) * self.row_bytes + 4 * at for at in dimensions] for row in rows]
        totals = [[builder.register(place.load(FLOATS)) for place in row] for row in places]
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
        for row_places, row_totals in zip(places, totals, strict=True):
            for place, total in zip(row_places, row_totals, strict=True):
                place.store(total.value)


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
