"""Causal attention of heads that all share one key, whose last dimensions are its value. It is all in float32.

A block takes one token, up to 16 heads and one split of the positions. Positions come in stretches of 8 pages, which
are dealt to the splits in turn, so what a position is added to depends on nothing but the position. For a stretch:

    score       a warp takes a page for all the heads, as in `attention.py`
    weigh       a warp takes a head or two, and moves their online softmax on
    add_values  a thread takes some dimensions of the latent for all the heads, position by position

A second launch merges the splits in order. The two run for `WAVE` tokens at a time, which bounds the parts in between.
"""

from functools import reduce

from tvm import tirx

from precast.compiler.formats import round_up
from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.gpu.attention import (
    LOWEST,
    OUTPUT_REGISTERS,
    QUARTER_LANES,
    WARPS,
    WITHIN_QUARTER,
    locate_token,
    part_size,
)
from precast.compiler.kernels.gpu.builder import Builder, Pointer, Thread
from precast.compiler.kernels.gpu.pages import Pool, Slab
from precast.compiler.kernels.gpu.primitives import WARP, divide, equal, exp, fma, integer, maximum, real, select, wide
from precast.compiler.kernels.layouts import KEYS, PAGE_TOKENS, PageLayout, SequenceTensors

WAVE = 32
STRETCH = WARPS * PAGE_TOKENS
_THREADS = WARPS * WARP
_MOST_ROWS = 16
_STAGED_DIMENSIONS = 192
"""Of the queries, in shared memory at once. Sixteen whole ones do not fit."""


def split_count(heads: int) -> int:
    """Fewer heads make fewer blocks, so they get more splits."""
    return min(max(1024 // heads, 8), 32)


def parts_shape(layout: PageLayout, heads: int) -> tuple[int, int]:
    return WAVE, heads * split_count(heads) * part_size(layout.latent)


def _even_piece(total: int, most: int) -> int:
    """Cut `total` into as few pieces as `most` allows, and return the smallest size that serves for them."""
    return -(-total // -(-total // most))


def latent_attention(layout: PageLayout, heads: int, scale: float) -> PrimFunc:
    return _Generator(layout, heads, scale).generate()


class _Generator:
    def __init__(self, layout: PageLayout, heads: int, scale: float) -> None:
        self.layout, self.heads, self.scale, self.splits = layout, heads, scale, split_count(heads)
        self.builder = builder = Builder()
        tokens = size("tokens")
        self.tokens = integer(tokens)
        self.queries = builder.tensor("queries", (tokens, heads * layout.head_size), "float32")
        self.pool = Pool(builder, layout)
        self.sequences = SequenceTensors(builder)
        self.parts = builder.tensor("parts", parts_shape(layout, heads), "float32")
        self.outputs = builder.tensor("outputs", (tokens, heads * layout.latent), "float32")

    def generate(self) -> PrimFunc:
        builder = self.builder
        with builder.loop(pieces(self.tokens, WAVE)) as wave:
            # A kernel's scalars are all int64.
            first = integer(builder.let(wide(wave) * WAVE))
            count = smaller(self.tokens - first, WAVE)
            self.attend(first, count)
            self.merge(first, count)
        return builder.finish()

    def part(self, thread: Thread, head: Expr, split: Expr) -> Pointer:
        return self.parts.at(4 * part_size(self.layout.latent) * ((thread.x * self.heads + head) * self.splits + split))

    def attend(self, first_token: Expr, count: Expr) -> None:
        builder, layout, heads = self.builder, self.layout, self.heads
        layer, table_width = self.sequences.layer, integer(self.sequences.table_width)
        columns = -(-layout.latent // _THREADS)
        rows = _even_piece(heads, min(max(OUTPUT_REGISTERS // columns, 1), _MOST_ROWS))
        # No sequence is longer than the table is wide.
        splits = smaller(pieces(table_width, WARPS), self.splits)
        with builder.launch(count, -(-heads // rows) * splits, warps=WARPS, resident_blocks=1) as thread:
            token, split = builder.let(first_token + thread.x), builder.let(remainder(thread.y, splits))
            first_head = builder.let(quotient(thread.y, splits) * rows)
            sequence, position = locate_token(thread, self.sequences, token)
            with builder.when(split * STRETCH <= position):
                task = _Task(thread, layout, rows, columns, builder.let(smaller(heads - first_head, rows)))
                queries = (self.queries + wide(token * heads + first_head) * (4 * layout.head_size)).pin()
                with builder.loop(pieces(quotient(position, STRETCH) + 1 - split, self.splits)) as turn:
                    stretch = builder.let(split + turn * self.splits)
                    pages = (self.sequences.table + 4 * (sequence * table_width + stretch * WARPS)).pin()
                    visible = builder.let(smaller(position + 1 - stretch * STRETCH, STRETCH))
                    own_page = smaller(thread.warp, quotient(visible - 1, PAGE_TOKENS))
                    task.score(queries, self.scale, self.pool.slab(pages.integer(own_page), layer), visible)
                    task.weigh(visible)
                    with builder.when(thread.index < layout.latent), builder.loop(pieces(visible, PAGE_TOKENS)) as page:
                        task.add_values(self.pool.slab(pages.integer(page), layer), page, visible)
                task.write(self.part(thread, first_head, split).pin(), 4 * part_size(layout.latent) * self.splits)

    def merge(self, first_token: Expr, count: Expr) -> None:
        builder, latent = self.builder, self.layout.latent
        with builder.launch(count, self.heads, warps=min(-(-latent // WARP), WARPS)) as thread:
            token = builder.let(first_token + thread.x)
            _, position = locate_token(thread, self.sequences, token)
            written, largest = smaller(quotient(position, STRETCH) + 1, self.splits), builder.register(real(LOWEST))
            with builder.loop(written) as split:
                largest.value = maximum(largest.value, self.part(thread, thread.y, split).real(latent))
            destination = (self.outputs + wide(token * self.heads + thread.y) * (4 * latent)).pin()
            with thread.share(latent) as dimension:
                output, total = builder.register(real(0)), builder.register(real(0))
                with builder.loop(written) as split:
                    part = self.part(thread, thread.y, split).pin()
                    factor = builder.let(exp(part.real(latent) - largest.value))
                    output.value = fma(factor, part.real(dimension), output.value)
                    total.value = fma(factor, part.real(latent + 1), total.value)
                (destination + 4 * dimension).store(divide(output.value, total.value))


class _Task:
    """A block's work on `rows` heads. Those past `real_rows` repeat the last, and are not written."""

    def __init__(self, thread: Thread, layout: PageLayout, rows: int, columns: int, real_rows: Expr) -> None:
        self.thread, self.layout, self.rows, self.real_rows = thread, layout, rows, real_rows
        self.builder = builder = thread.builder
        self.staged = round_up(_even_piece(layout.head_size, _STAGED_DIMENSIONS), QUARTER_LANES)
        # The spare values in each line spread a warp's loads over the banks of shared memory.
        self.line = round_up(rows, 8) + 4
        self.queries = builder.shared(self.staged * self.line)
        self.weights = builder.shared(rows * STRETCH)
        """[row][position of the stretch]. They are scores until they are weighed."""
        self.factors = builder.shared(rows)
        self.dimensions = [builder.let(thread.index + _THREADS * column) for column in range(columns)]
        self.outputs = [[builder.register(real(0)) for _ in range(columns)] for _ in range(rows)]
        self.softmaxes = [
            (builder.let(thread.warp + first), builder.register(real(LOWEST)), builder.register(real(0)))
            for first in range(0, rows, WARPS)
        ]
        """This warp's rows, each with its largest score and this lane's sum of weights."""

    def stage_queries(self, source: Pointer, scale: float, first: Expr) -> None:
        head_size = self.layout.head_size
        self.builder.barrier()
        with self.thread.share(self.rows * self.staged) as number:
            row, offset = quotient(number, self.staged), remainder(number, self.staged)
            value = source.real(smaller(row, self.real_rows - 1) * head_size + smaller(first + offset, head_size - 1))
            self.queries[offset * self.line + row] = select(first + offset < head_size, value * real(scale), real(0))
        self.builder.barrier()

    def score(self, queries: Pointer, scale: float, slab: Slab, visible: Expr) -> None:
        builder, thread, head_size = self.builder, self.thread, self.layout.head_size
        first_slot, phase = builder.let(4 * (thread.lane & 3)), builder.let(thread.lane >> 2)
        has_page, sums = thread.warp * PAGE_TOKENS < visible, [builder.zeros(4) for _ in range(self.rows)]
        with builder.loop(-(-head_size // self.staged)) as stage:
            self.stage_queries(queries, scale, stage * self.staged)
            with builder.when(has_page), builder.loop(self.staged // QUARTER_LANES) as turn:
                offset = builder.let(turn * QUARTER_LANES + phase)
                keys = slab.read_four(KEYS, first_slot, smaller(stage * self.staged + offset, head_size - 1))
                for row, totals in enumerate(sums):
                    query = self.queries[offset * self.line + row]
                    for slot, key in enumerate(keys):
                        totals[slot] = fma(query, key, totals[slot])
        with builder.when(has_page):
            start = builder.let(thread.warp * PAGE_TOKENS + first_slot)
            for row, totals in enumerate(sums):
                scores = [thread.across_lanes(totals[slot], tirx.Add, WITHIN_QUARTER) for slot in range(4)]
                with builder.when(equal(phase, 0)):
                    for slot, score in enumerate(scores):
                        self.weights[start + (row * STRETCH + slot)] = score
        builder.barrier()

    def weigh(self, visible: Expr) -> None:
        """Turn scores into weights, and move the outputs to the new largest score."""
        builder, thread = self.builder, self.thread
        places = [thread.lane + first for first in range(0, STRETCH, WARP)]
        for row, largest, total in self.softmaxes:
            with builder.when(row < self.rows):
                # Selected rather than multiplied by zero: a slot that is not yet written may hold NaN.
                scores = [
                    builder.let(select(at < visible, self.weights[row * STRETCH + at], real(LOWEST))) for at in places
                ]
                top = thread.across_lanes(reduce(maximum, scores, largest.value), maximum)
                factor = builder.let(exp(largest.value - top))
                largest.value, total.value = top, total.value * factor
                for at, score in zip(places, scores, strict=True):
                    weight = builder.let(select(at < visible, exp(score - top), real(0)))
                    self.weights[row * STRETCH + at] = weight
                    total.value += weight
                with builder.when(equal(thread.lane, 0)):
                    self.factors[row] = factor
        builder.barrier()
        for number, outputs in enumerate(self.outputs):
            factor = self.factors[number]
            for output in outputs:
                output.value *= factor

    def add_values(self, slab: Slab, page: Expr, visible: Expr) -> None:
        builder, head_size = self.builder, self.layout.head_size
        with builder.loop(PAGE_TOKENS // 4) as quarter:
            start, latents = builder.let(page * PAGE_TOKENS + 4 * quarter), []
            for dimension in self.dimensions:
                inside = smaller(dimension + (head_size - self.layout.latent), head_size - 1)
                values = enumerate(slab.read_four(KEYS, 4 * quarter, inside))
                latents.append([builder.let(select(start + slot < visible, value, real(0))) for slot, value in values])
            for row, outputs in enumerate(self.outputs):
                weights = [self.weights[start + (row * STRETCH + slot)] for slot in range(4)]
                for output, latent in zip(outputs, latents, strict=True):
                    total = output.value
                    for weight, value in zip(weights, latent, strict=True):
                        total = fma(weight, value, total)
                    output.value = total

    def write(self, first_part: Pointer, head_bytes: int) -> None:
        builder, thread, latent = self.builder, self.thread, self.layout.latent
        for number, outputs in enumerate(self.outputs):
            for dimension, output in zip(self.dimensions, outputs, strict=True):
                with builder.when(tirx.all(self.real_rows > number, dimension < latent)):
                    (first_part + number * head_bytes + 4 * dimension).store(output.value)
        for row, largest, total in self.softmaxes:
            with builder.when(row < self.real_rows):
                whole = thread.across_lanes(total.value, tirx.Add)
                with builder.when(equal(thread.lane, 0)):
                    (first_part + row * head_bytes + 4 * latent).store(largest.value)
                    (first_part + row * head_bytes + 4 * (latent + 1)).store(whole)
