"""Causal attention over the paged cache, with an online softmax in float32.

A block takes one token, some query heads that share a KV head, and one of `SPLITS` splits of the positions. Prefill
and decode run the same code. What a position is added to depends on nothing but the position:

    split   = page / 8 % 8, a block of the grid
    warp    = page % 8
    quarter = slot / 4, eight lanes that share the dimensions among them

A quarter keeps the largest score, the sum of weights and the weighted values of its positions, page by page. These
are merged across the quarters, then the warps in order, and by `merge_splits` across the splits in order. A sink
is the first score of the first quarter of all. Under a budget, the picked positions are numbered anew, with no gaps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from precast.compiler.formats import round_up
from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.gpu.builder import Array, Builder, Pointer, Register, Thread
from precast.compiler.kernels.gpu.functions import apply
from precast.compiler.kernels.gpu.pages import Pool, Slab
from precast.compiler.kernels.gpu.primitives import (
    WARP,
    divide,
    equal,
    exp,
    fma,
    integer,
    maximum,
    real,
    select,
    to_bits,
    wide,
)
from precast.compiler.kernels.layouts import KEYS, PAGE_TOKENS, VALUES, PageLayout, SequenceTensors, place_among_picks
from precast.models.ops import Budget
from precast.models.ops.formulas import soft_cap

SPLITS = 8
WARPS = 8
QUARTER_LANES = 8
OUTPUT_REGISTERS = 64
LOWEST = -1e30
"""Stands for minus infinity, whose differences are NaN."""

WITHIN_QUARTER, _ACROSS_QUARTERS = (4, 8, 16), (1, 2)


def part_size(head_size: int) -> int:
    """A part is one head's weighted values over some positions, then their largest score and their sum of weights."""
    return head_size + 2


@dataclass(frozen=True)
class _Softmax:
    """One query head's state in one lane."""

    largest: Register
    total: Register
    outputs: list[Register]
    """Four dimensions of every 32."""


def attend_splits(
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
    head_size, group, part = layout.head_size, heads // layout.heads, part_size(layout.head_size)
    queries = builder.tensor("queries", (tokens, heads * head_size), "float32")
    numbers = builder.tensor("rows", (tokens,), "int32") if selected else None
    sink_scores = builder.vector("sinks", heads) if sinks else None
    picks = builder.tensor("picks", (size("picked"), budget.blocks + 1), "int32") if budget else None
    ends = builder.tensor("visible", (size("seeing"),), "int32") if two_way else None
    pool = Pool(builder, layout)
    sequences = SequenceTensors(builder)
    outputs = builder.tensor("parts", (tokens, heads * SPLITS * part), "float32")

    most = max(OUTPUT_REGISTERS * QUARTER_LANES // round_up(head_size, WARP), 1)
    rows = max(count for count in range(1, min(most, 8) + 1) if group % count == 0)
    with builder.launch(tokens, heads // rows * SPLITS, warps=WARPS, resident_blocks=1) as thread:
        token, split = thread.x, builder.let(remainder(thread.y, SPLITS))
        first_head = builder.let(quotient(thread.y, SPLITS) * rows)
        number = numbers.integer(token) if numbers else token
        sequence, position = locate_token(thread, sequences, number)
        if budget:
            position = builder.let(place_among_picks(position, budget))
        last = ends.integer(number) - 1 if ends else position
        last_page = builder.let(quotient(last, PAGE_TOKENS))
        first_part = (outputs + wide((token * heads + first_head) * SPLITS + split) * (4 * part)).pin()
        parts = [first_part + 4 * part * SPLITS * row for row in range(rows)]

        with builder.when(tirx.all(split * WARPS > last_page, equal(thread.index, 0))):
            for destination in parts:
                (destination + 4 * head_size).store(real(LOWEST))
                (destination + 4 * (head_size + 1)).store(real(0))
        with builder.when(split * WARPS <= last_page):
            task = _Task(thread, layout, rows, builder.let(last - position + window) if window else None, cap)
            if sink_scores is not None:
                with builder.when(equal(split, 0)):
                    task.start_from(sink_scores + 4 * first_head)
            task.load_queries(queries + 4 * head_size * (token * heads + first_head), scale)
            pages = (sequences.table + 4 * sequence * integer(sequences.table_width)).pin()
            slab = builder.let(sequences.layer * layout.heads + quotient(first_head, group))
            first_page = builder.let(split * WARPS + thread.warp)
            if window:
                # Pages before the window have been freed, and are never read.
                oldest = quotient(maximum(position + 1 - window, integer(0)), PAGE_TOKENS)
                first_page = builder.let(first_page + pieces(oldest - first_page, SPLITS * WARPS) * (SPLITS * WARPS))
            with builder.loop(pieces(last_page + 1 - first_page, SPLITS * WARPS)) as turn:
                page = builder.let(first_page + turn * (SPLITS * WARPS))
                first_slot, last_slot = task.first_slot, builder.let(last - page * PAGE_TOKENS)
                if budget and picks is not None:
                    own = picks + 4 * (budget.blocks + 1) * number
                    page, first_slot, last_slot = _find_picked(own, budget, page * PAGE_TOKENS + first_slot, position)
                task.add_page(pool.slab(pages.integer(page), slab), first_slot, last_slot)
            task.write(parts)
    return builder.finish()


def locate_token(thread: Thread, sequences: SequenceTensors[Pointer], token: Expr) -> tuple[Expr, Expr]:
    """Return a token's sequence, by counting those that end at or before it, and its position there."""
    builder, starts, total = thread.builder, sequences.starts, integer(sequences.count)
    count = builder.register(integer(0))
    with builder.loop(pieces(total, WARP)) as turn:
        count.value += integer(starts.integer(smaller(turn * WARP + thread.lane + 1, total)) <= token)
    sequence = thread.across_lanes(count.value, tirx.Add)
    return sequence, builder.let(sequences.lengths.integer(sequence) - (starts.integer(sequence + 1) - token))


def _find_picked(picks: Pointer, budget: Budget, first: Expr, last: Expr) -> tuple[Expr, Expr, Expr]:
    """Turn a quarter's first place among the picked positions, and the token's own, into a page and two slots."""
    builder, inside = picks.builder, first <= last
    block = picks.integer(quotient(smaller(first, last), budget.block_size))
    # A quarter past the end sees nothing, and takes its weightless values from position 0.
    position = builder.let(select(inside, block * budget.block_size + remainder(first, budget.block_size), integer(4)))
    slot = builder.let(remainder(position, PAGE_TOKENS))
    return quotient(position, PAGE_TOKENS), slot, builder.let(select(inside, slot + last - first, integer(0)))


class _Task:
    def __init__(self, thread: Thread, layout: PageLayout, rows: int, window: Expr | None, cap: float | None) -> None:
        self.thread, self.layout, self.rows, self.window, self.cap = thread, layout, rows, window, cap
        self.builder = builder = thread.builder
        self.first_slot, self.phase = builder.let(4 * (thread.lane & 3)), builder.let(thread.lane >> 2)
        self.stride = round_up(layout.head_size, QUARTER_LANES)
        self.queries = builder.shared(rows * self.stride)
        self.stretches = -(-layout.head_size // WARP)
        self.states = [
            _Softmax(
                builder.register(real(LOWEST)),
                builder.register(real(0)),
                [builder.register(real(0)) for _ in range(4 * self.stretches)],
            )
            for _ in range(rows)
        ]

    def start_from(self, sinks: Pointer) -> None:
        with self.builder.when(tirx.all(equal(self.thread.warp, 0), equal(self.first_slot, 0))):
            for row, state in enumerate(self.states):
                state.largest.value, state.total.value = sinks.real(row), real(1)

    def load_queries(self, source: Pointer, scale: float) -> None:
        head_size = self.layout.head_size
        with self.thread.share(self.rows * self.stride) as number:
            row, dimension = quotient(number, self.stride), remainder(number, self.stride)
            value = source.real(row * head_size + smaller(dimension, head_size - 1)) * real(scale)
            self.queries[number] = select(dimension < head_size, value, real(0))
        self.builder.barrier()

    def add_page(self, slab: Slab, first_slot: Expr, last_slot: Expr) -> None:
        visible = [first_slot + slot <= last_slot for slot in range(4)]
        if self.window is not None:
            visible = [tirx.all(seen, first_slot + slot > last_slot - self.window) for slot, seen in enumerate(visible)]
        scores = self.score(slab, first_slot)
        if cap := self.cap:
            scores = [[apply(self.builder, lambda x: soft_cap(x, cap), score) for score in row] for row in scores]
        weights = [self.weigh(state, row, visible) for state, row in zip(self.states, scores, strict=True)]
        self.add_values(slab, first_slot, last_slot, weights)

    def score(self, slab: Slab, first_slot: Expr) -> list[list[Expr]]:
        """Return [row][slot of the quarter]."""
        builder, head_size = self.builder, self.layout.head_size
        scores = [[real(0)] * 4 for _ in range(self.rows)]
        for start in range(0, head_size, QUARTER_LANES):
            dimension = self.phase + start
            inside = dimension if start + QUARTER_LANES <= head_size else smaller(dimension, head_size - 1)
            keys = slab.read_four(KEYS, first_slot, inside)
            for row, sums in enumerate(scores):
                query = self.queries[dimension + row * self.stride]
                sums[:] = [builder.let(fma(query, key, total)) for key, total in zip(keys, sums, strict=True)]
        return [[self.thread.across_lanes(total, tirx.Add, WITHIN_QUARTER) for total in sums] for sums in scores]

    def weigh(self, state: _Softmax, scores: Sequence[Expr], visible: Sequence[Expr]) -> list[Expr]:
        """Move a state to its new largest score, and return the weights of four positions."""
        builder = self.builder
        # Selected rather than multiplied by zero: a slot that is not yet written may hold NaN.
        scores = [builder.let(select(seen, score, real(LOWEST))) for seen, score in zip(visible, scores, strict=True)]
        self.rescale(state, builder.let(reduce(maximum, scores, state.largest.value)))
        largest = state.largest.value
        weights = [
            builder.let(select(seen, exp(score - largest), real(0)))
            for seen, score in zip(visible, scores, strict=True)
        ]
        state.total.value = reduce(tirx.Add, weights, state.total.value)
        return weights

    def rescale(self, state: _Softmax, largest: Expr) -> None:
        factor = self.builder.let(exp(state.largest.value - largest))
        state.largest.value = largest
        for register in (state.total, *state.outputs):
            register.value *= factor

    def add_values(self, slab: Slab, first_slot: Expr, last_slot: Expr, weights: Sequence[Sequence[Expr]]) -> None:
        for slot in range(4):
            # A position that is not visible has no weight, and reads one that is.
            written = self.builder.let(smaller(first_slot + slot, last_slot))
            for stretch in range(self.stretches):
                dimension = WARP * stretch + 4 * self.phase
                if WARP * (stretch + 1) > self.layout.padded_size:
                    dimension = smaller(dimension, self.layout.padded_size - 4)
                values = slab.read_four(VALUES, written, dimension)
                for state, row in zip(self.states, weights, strict=True):
                    for output, value in zip(state.outputs[4 * stretch :], values, strict=False):
                        output.value = fma(row[slot], value, output.value)

    def write(self, parts: Sequence[Pointer]) -> None:
        builder, thread, head_size = self.builder, self.thread, self.layout.head_size
        width = WARP * self.stretches
        shared = builder.shared(WARPS * part_size(width))
        for row, (state, destination) in enumerate(zip(self.states, parts, strict=True)):
            if row:
                builder.barrier()
            self.merge_quarters(state, shared, thread.warp * part_size(width), width)
            builder.barrier()
            with thread.share(head_size) as dimension:
                starts = range(0, WARPS * part_size(width), part_size(width))
                places = (dimension, width, width + 1)
                output, largest, total = _merge(builder, [[shared[at + start] for at in places] for start in starts])
                (destination + 4 * dimension).store(output)
                with builder.when(equal(dimension, 0)):
                    (destination + 4 * head_size).store(largest)
                    (destination + 4 * (head_size + 1)).store(total)

    def merge_quarters(self, state: _Softmax, shared: Array, start: Expr, width: int) -> None:
        """Leave the warp's part in shared memory."""
        thread = self.thread
        self.rescale(state, thread.across_lanes(state.largest.value, maximum, _ACROSS_QUARTERS))
        total, *outputs = (
            thread.across_lanes(each.value, tirx.Add, _ACROSS_QUARTERS) for each in (state.total, *state.outputs)
        )
        with self.builder.when(equal(self.first_slot, 0)):
            for number, output in enumerate(outputs):
                shared[start + 4 * self.phase + (WARP * (number // 4) + number % 4)] = output
        with self.builder.when(equal(thread.lane, 0)):
            shared[start + width], shared[start + (width + 1)] = state.largest.value, total


def _merge(builder: Builder, parts: Sequence[Sequence[Expr]]) -> tuple[Expr, Expr, Expr]:
    """Merge one dimension of some parts, each an output, its largest score and its sum of weights."""
    largest = builder.let(reduce(maximum, [part[1] for part in parts]))
    output = total = real(0)
    for part_output, part_largest, part_total in parts:
        factor = builder.let(exp(part_largest - largest))
        # A part with no positions has written no output.
        output = builder.let(select(equal(to_bits(part_total), 0), output, fma(factor, part_output, output)))
        total = builder.let(fma(factor, part_total, total))
    return output, largest, total


def merge_splits(heads: int, head_size: int) -> PrimFunc:
    builder, tokens, part = Builder(), size("tokens"), part_size(head_size)
    inputs = builder.tensor("parts", (tokens, heads * SPLITS * part), "float32")
    outputs = builder.tensor("outputs", (tokens, heads * head_size), "float32")
    with builder.launch(tokens, heads, warps=4) as thread, thread.share(head_size) as dimension:
        head = builder.let(thread.x * heads + thread.y)
        first, places = (inputs + wide(head) * (4 * SPLITS * part)).pin(), (dimension, head_size, head_size + 1)
        parts = [[(first + 4 * part * split).real(at) for at in places] for split in range(SPLITS)]
        output, _, total = _merge(builder, parts)
        (outputs + 4 * (head * head_size + dimension)).store(divide(output, total))
    return builder.finish()
