"""Attention over the paged cache on the matrix units: plain or latent, for prefill and decode alike.

The rows of a sequence are its tokens times the query heads of one KV head. A block takes a tile of them, and brings
each page into shared memory once for all. A warp has 16 rows, and of a wide head one slice of the dimensions.

What a position is added to depends on nothing but the position:

    segment  position / 256. It has an online softmax of its own, over blocks of keys at fixed positions.
    output   the sink, if there is one, and then the segments, folded in order

A position that a row does not see has a weight of zero, which changes no sum, so a row does not depend on its tile.
A small step has too few tiles to fill a GPU. Several blocks then share a tile's segments and write each as a part,
and the last to finish folds those in the same order. Under a budget, positions are numbered among the picked ones.

Queries, keys, weights and values are multiplied in f16, or in bf16 if the cache is. Sums are float32.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from precast.compiler.formats import round_up
from precast.compiler.kernels.builder import Expr, PrimFunc, larger, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.gpu import activations
from precast.compiler.kernels.gpu.builder import ARRIVALS, Array, Builder, Pointer, Register, SharedPointer, Thread
from precast.compiler.kernels.gpu.functions import apply
from precast.compiler.kernels.gpu.instructions import Instructions
from precast.compiler.kernels.gpu.key_blocks import CacheReader, KeyBlock, operand_type
from precast.compiler.kernels.gpu.pages import Pool
from precast.compiler.kernels.gpu.pipelining import Pipeline
from precast.compiler.kernels.gpu.primitives import (
    WARP,
    divide,
    equal,
    exp2,
    fma,
    from_bits,
    integer,
    maximum,
    multiply_tiles,
    pair_of,
    real,
    select,
    wide,
)
from precast.compiler.kernels.layouts import PAGE_TOKENS, PageLayout, SequenceTensors, place_among_picks
from precast.models.ops import Attention
from precast.models.ops.formulas import soft_cap
from precast.runtime.errors import CompileError

SEGMENT = 256
WARP_ROWS = 16
SHARING_TOKENS = 128
"""In a larger step, each tile has one block."""
SHARING_BLOCKS = ARRIVALS // 4
"""A smaller one is spread over about this many."""

_UNSEEN, _NOTHING_YET = -2e30, -1e30
"""The score of a masked position, and a row's largest before it has seen any. Infinity's differences would be NaN."""
_LOG2_E = math.log2(math.e)
_ROW_LANES = (1, 2)
_PARTS_AT_ONCE = 8


class Attend(Attention, frozen=True):
    """`Attention` or `LatentAttention` on a GPU. Its first output is room for parts."""

    quantized: bool = False
    """Whether it writes f16 for a matmul. A mix of f16 values cannot overflow, so its rows are not scaled."""


def parts_shape(layout: PageLayout, heads: int) -> tuple[int, int]:
    """Room for some tokens times segments. A step that needs more gives each tile one block."""
    width = heads * _part_size(layout)
    return min(4096, 2**25 // width), width


def _part_size(layout: PageLayout) -> int:
    """A part is one row's weighted values over a segment, then their largest score and their sum of weights."""
    return round_up(layout.value_size, 4) + 4


@dataclass(frozen=True)
class Tiling:
    block: KeyBlock
    row_tiles: int
    stages: int

    @staticmethod
    def choose(instructions: Instructions, layout: PageLayout) -> "Tiling":
        # A lane has half a sum for each dimension, once for a segment and once for all of them.
        slices = -(-layout.value_size // instructions.accumulators)
        row_tiles = 4 if slices == 1 else 2 if slices <= 4 else 1
        for pages, stages in ((4, 2), (2, 4), (2, 2), (1, 2), (1, 1)):
            tiling = Tiling(KeyBlock(layout, pages, slices), row_tiles, stages)
            fits = stages * tiling.block.stage_bytes + 4 * tiling.exchanged + 64 <= instructions.shared_bytes
            # Scores are sums too. With more than 16 of them beside a full slice, nvcc spills.
            sums = tiling.block.value_slice + tiling.block.positions // 2
            if fits and stages <= instructions.stages and sums <= instructions.accumulators + 16:
                return tiling
        raise CompileError(f"Heads of {layout.head_size} dimensions do not fit this GPU's shared memory.")

    @property
    def warps(self) -> int:
        return self.row_tiles * self.block.slices

    @property
    def rows(self) -> int:
        return self.row_tiles * WARP_ROWS

    @property
    def exchanged(self) -> int:
        """The partial scores that slices hand each other."""
        return self.warps * WARP_ROWS * self.block.positions if self.block.slices > 1 else 0


def attend(instructions: Instructions, op: Attend) -> PrimFunc:
    return _Generator(instructions, op).generate()


def locate_token(thread: Thread, sequences: SequenceTensors[Pointer], token: Expr) -> tuple[Expr, Expr]:
    """Return a token's sequence and its position there."""
    sequence = _find_sequence(thread, sequences, token)
    end = sequences.starts.integer(sequence + 1)
    return sequence, thread.builder.let(sequences.lengths.integer(sequence) - (end - token))


def _first_tile(start: Expr, sequence: Expr, group: int, rows: int) -> Expr:
    """This leaves each sequence enough tiles, and at most one to spare, with no sum over the earlier ones."""
    return quotient(start * group, rows) + sequence


def _find_sequence(
    thread: Thread, sequences: SequenceTensors[Pointer], number: Expr, tiles: tuple[int, int] | None = None
) -> Expr:
    """Count the sequences that end at or before a token, or given `_first_tile`'s sizes, a tile."""
    builder, total = thread.builder, integer(sequences.count)
    count = builder.register(integer(0))
    with builder.loop(pieces(total, WARP)) as turn:
        following = builder.let(smaller(turn * WARP + thread.lane + 1, total))
        start = sequences.starts.integer(following)
        count.value += integer((_first_tile(start, following, *tiles) if tiles else start) <= number)
    return thread.across_lanes(count.value, tirx.Add)


class _Generator:
    def __init__(self, instructions: Instructions, op: Attend) -> None:
        self.instructions, self.op = instructions, op
        self.layout = layout = PageLayout(**vars(op.layout))
        self.tiling, self.group = Tiling.choose(instructions, layout), op.heads // layout.heads
        self.builder = builder = Builder(instructions.shared_bytes)
        tokens, self.room = size("tokens"), size("room")
        self.tokens, self.width = integer(tokens), op.heads * layout.value_size
        self.queries = builder.tensor("queries", (tokens, op.heads * layout.head_size), "float32")
        self.numbers = builder.tensor("rows", (tokens,), "int32") if op.selected else None
        self.sinks = builder.vector("sinks", op.heads) if op.sinks else None
        self.picks = builder.tensor("picks", (size("picked"), op.budget.blocks + 1), "int32") if op.budget else None
        self.ends = builder.tensor("visible", (size("seeing"),), "int32") if op.two_way else None
        self.pool = Pool(builder, layout)
        self.sequences = SequenceTensors(builder)
        self.parts = builder.tensor("parts", (self.room, op.heads * _part_size(layout)), "float32")
        columns, dtype = (activations.row_bytes(self.width), "uint8") if op.quantized else (self.width, "float32")
        self.outputs = builder.tensor("outputs", (tokens, columns), dtype)

        self.token_tiles = -(-self.group // self.tiling.rows) if op.selected or op.budget else 0
        """Where tokens cannot share a tile: how many each has."""
        self.tiles = self.tokens * self.token_tiles
        if not self.token_tiles:
            self.tiles = _first_tile(self.tokens, integer(self.sequences.count), self.group, self.tiling.rows)
        self.segments, self.ways = self.plan()

    def plan(self) -> tuple[Expr, Expr]:
        """On the host, return the most segments that a tile may have, and the blocks that may share them."""
        op, segments = self.op, pieces(integer(self.sequences.table_width), SEGMENT // PAGE_TOKENS)
        if reach := op.window or (op.budget and (op.budget.blocks + 1) * op.budget.block_size):
            segments = smaller(segments, (reach + SHARING_TOKENS) // SEGMENT + 2)
        shares = tirx.all(self.tokens <= SHARING_TOKENS, self.tokens * segments <= integer(self.room))
        ways = select(shares, smaller(pieces(SHARING_BLOCKS, self.tiles * self.layout.heads), segments), integer(1))
        # A kernel's scalars are all int64.
        return integer(self.builder.let(wide(segments))), integer(self.builder.let(wide(ways)))

    def generate(self) -> PrimFunc:
        builder, heads, warps = self.builder, self.layout.heads, self.tiling.warps
        with builder.launch(self.tiles, heads * self.ways, warps=warps) as thread, self.tile(thread) as tile:
            way = builder.let(quotient(thread.y, heads))
            with builder.when(way < tile.ways):
                tile = _Pass(self, tile).run(way)
                if self.instructions.counts_arrivals:
                    counter = thread.x * heads + tile.kv_head
                    with builder.when(tile.ways > 1), builder.when(thread.is_last_to_arrive(counter, tile.ways)):
                        self.merge(tile)
        if not self.instructions.counts_arrivals:
            with (
                builder.when(self.ways > 1),
                builder.launch(self.tiles, heads, warps=warps) as thread,
                self.tile(thread) as tile,
                builder.when(tile.ways > 1),
            ):
                self.merge(tile)
        return builder.finish()

    @contextmanager
    def tile(self, thread: Thread) -> Iterator["_Tile"]:
        """Open the code for a block's tile, unless it is a spare one."""
        builder, sequences, rows = self.builder, self.sequences, self.tiling.rows
        # The last tiles of a prompt take longest, so they start first.
        index = builder.let(self.tiles - 1 - thread.x)
        if self.token_tiles:
            token, place, count = builder.let(quotient(index, self.token_tiles)), remainder(index, self.token_tiles), 1
            number = self.numbers.integer(token) if self.numbers else token
            sequence, position = locate_token(thread, sequences, number)
        else:
            sequence = _find_sequence(thread, sequences, index, (self.group, rows))
            token = number = sequences.starts.integer(sequence)
            count = builder.let(sequences.starts.integer(sequence + 1) - token)
            place = index - _first_tile(token, sequence, self.group, rows)
            position = builder.let(sequences.lengths.integer(sequence) - count)
        first_row = builder.let(place * rows)
        real_rows = builder.let(smaller(count * self.group - first_row, rows))
        with builder.when(real_rows > 0):
            yield _Tile(self, thread, sequence, (token, number, position), first_row, real_rows)

    def start(self, head: Expr) -> "_Softmax":
        """Return a row's state before its first segment."""
        if self.sinks is None:
            return _Softmax.of(self.builder, real(_NOTHING_YET), real(0))
        return _Softmax.of(self.builder, self.sinks.real(head) * real(_LOG2_E), real(1))

    def merge(self, tile: "_Tile") -> None:
        """Fold a tile's parts, with a thread for each four dimensions of a row."""
        builder, fours = self.builder, _part_size(self.layout) // 4 - 1
        with tile.thread.share(tile.rows * fours) as number:
            row, dimension = builder.let(quotient(number, fours)), builder.let(4 * remainder(number, fours))
            state, outputs, first = self.start(tile.head(row)), builder.zeros(4), tile.first_part(row)
            with builder.loop(pieces(tile.segments, _PARTS_AT_ONCE)) as turn, builder.unrolled(_PARTS_AT_ONCE) as at:
                segment = builder.let(turn * _PARTS_AT_ONCE + at)
                part = first + smaller(segment, tile.segments - 1) * (4 * _part_size(self.layout))
                largest, total = map(from_bits, (part + 16 * fours).words(2))
                keep, take = state.fold(select(segment < tile.segments, largest, real(_UNSEEN)), total)
                for place, bits in enumerate((part + 4 * dimension).words(4)):
                    outputs[place] = fma(from_bits(bits), take, outputs[place] * keep)
            reciprocal, (token, head) = state.reciprocal(), tile.locate(row)
            with builder.unrolled(4) as place:
                self.write(token, head, dimension + place, outputs[place], reciprocal)

    def write(self, token: Expr, head: Expr, dimension: Expr, output: Expr, reciprocal: Expr) -> None:
        # Adding zero loses the sign of a zero, which masked positions could have changed.
        value, column = fma(output, reciprocal, 0), head * self.layout.value_size + dimension
        with self.builder.when(dimension < self.layout.value_size):
            if self.op.quantized:
                activations.write_unscaled(self.output_row(token), column, value)
            else:
                (self.output_row(token) + 4 * column).store(value)

    def output_row(self, token: Expr) -> Pointer:
        stride = activations.row_bytes(self.width) if self.op.quantized else 4 * self.width
        return self.outputs.at(wide(token) * stride)


class _Tile:
    """Some rows of one sequence and one KV head. Spare rows repeat the last."""

    def __init__(
        self,
        generator: _Generator,
        thread: Thread,
        sequence: Expr,
        origin: tuple[Expr, Expr, Expr],
        first_row: Expr,
        rows: Expr,
    ) -> None:
        self.generator, self.thread, self.builder, self.sequence = generator, thread, thread.builder, sequence
        self.token, self.number, self.position = origin
        """Of the token that rows count from: its place among the queries, in the step, and in its sequence."""
        self.first_row, self.rows, let = first_row, rows, self.builder.let
        self.kv_head = let(remainder(thread.y, generator.layout.heads))
        self.first, self.last = self.visible(0)[0], self.visible(rows - 1)[1]
        self.first_segment = let(quotient(self.first, SEGMENT))
        self.segments = let(quotient(self.last, SEGMENT) + 1 - self.first_segment)
        self.way_segments = let(pieces(self.segments, generator.ways))
        self.ways = let(pieces(self.segments, self.way_segments))
        """The blocks that share this tile."""

    def park(self) -> Callable[[], "_Tile"]:
        """Keep in shared memory what only the end of a segment needs, to spare registers. Fetch it after a barrier."""
        names = ("token", "kv_head", "first_row", "rows", "first_segment", "segments", "ways")
        parked = self.builder.shared(len(names), "int32")
        with self.builder.when(equal(self.thread.index, 0)):
            for at, name in enumerate(names):
                parked[at] = getattr(self, name)

        def fetch() -> _Tile:
            tile = copy(self)
            vars(tile).update({name: parked[at] for at, name in enumerate(names)})
            return tile

        return fetch

    def _place(self, row: Expr) -> Expr:
        return self.first_row + smaller(row, self.rows - 1)

    def head(self, row: Expr) -> Expr:
        return self.builder.let(self.kv_head * self.generator.group + remainder(self._place(row), self.generator.group))

    def locate(self, row: Expr) -> tuple[Expr, Expr]:
        """Return a row's token and query head."""
        return self.builder.let(self.token + quotient(self._place(row), self.generator.group)), self.head(row)

    def visible(self, row: Expr) -> tuple[Expr, Expr]:
        """Return the first and the last position that a row sees. Neither falls from one row to the next."""
        op, ends, later = self.generator.op, self.generator.ends, quotient(self._place(row), self.generator.group)
        position = place_among_picks(self.position + later, op.budget) if op.budget else self.position + later
        first = larger(position + 1 - op.window, 0) if op.window else integer(0)
        return self.builder.let(first), self.builder.let(ends.integer(self.number + later) - 1 if ends else position)

    def first_part(self, row: Expr) -> Pointer:
        """A row's parts lie end to end, from the tile's first segment on."""
        generator, (token, head) = self.generator, self.locate(row)
        number = (token * generator.op.heads + head) * generator.segments
        return generator.parts.at(number * (4 * _part_size(generator.layout))).pin()


@dataclass(frozen=True)
class _Softmax:
    """One row's largest score so far, and its sum of weights against that score."""

    builder: Builder
    largest: Register
    total: Register

    @staticmethod
    def of(builder: Builder, largest: Expr, total: Expr) -> "_Softmax":
        return _Softmax(builder, builder.register(largest), builder.register(total))

    def rise_to(self, score: Expr) -> Expr:
        """Take a new score into account, and return the factor for what has been summed."""
        before = self.largest.value
        self.largest.value = maximum(before, score)
        keep = self.builder.let(exp2(before - self.largest.value))
        self.total.value *= keep
        return keep

    def fold(self, largest: Expr, total: Expr) -> tuple[Expr, Expr]:
        """Add a segment, and return the factors for the earlier outputs and for the segment's."""
        keep = self.rise_to(largest)
        take = self.builder.let(exp2(largest - self.largest.value))
        self.total.value = fma(total, take, self.total.value)
        return keep, take

    def reciprocal(self) -> Expr:
        return self.builder.let(divide(1, self.total.value))


class _Pass:
    """One block's walk over some segments of a tile.

    A lane has two rows. Scores and outputs lie as `multiply_tiles` leaves them: [8 columns][row][2 columns].
    """

    def __init__(self, generator: _Generator, tile: _Tile) -> None:
        self.generator, self.tile, self.tiling = generator, tile, generator.tiling
        self.builder, self.thread, self.block = generator.builder, tile.thread, generator.tiling.block
        builder, thread, self.dtype = self.builder, self.thread, operand_type(generator.layout)
        self.slice = builder.let(remainder(thread.warp, self.block.slices))
        first_row = builder.let(WARP_ROWS * quotient(thread.warp, self.block.slices))
        self.has_rows, self.column = first_row < tile.rows, builder.let(2 * (thread.lane & 3))
        self.rows = [builder.let(first_row + (thread.lane >> 2) + 8 * half) for half in range(2)]
        self.visible = [tile.visible(row) for row in self.rows]
        self.pipeline = Pipeline(builder, self.block.stage_bytes, self.tiling.stages)
        self.exchange = builder.shared(self.tiling.exchanged) if self.tiling.exchanged else None

    def run(self, way: Expr) -> _Tile:
        """Return the tile, fetched anew."""
        generator, builder, tile, positions = self.generator, self.builder, self.tile, self.block.positions
        first_segment = builder.let(tile.first_segment + way * tile.way_segments)
        first = builder.let(quotient(larger(first_segment * SEGMENT, tile.first), positions))
        self.end = builder.let(pieces(smaller((first_segment + tile.way_segments) * SEGMENT, tile.last + 1), positions))
        self.reader = self.open_cache()
        self.pipeline.start(lambda ahead, stage: self.fill(stage, first, ahead))
        queries, fetch = self.load_queries(), tile.park()
        states, outputs = [generator.start(tile.head(row)) for row in self.rows], self.new_outputs()
        with builder.loop(pieces(self.end * positions, SEGMENT) - first_segment) as turn:
            segment = builder.let(first_segment + turn)
            start = builder.let(larger(segment * (SEGMENT // positions), first))
            own, sums = [_Softmax.of(builder, real(_NOTHING_YET), real(0)) for _ in self.rows], self.new_outputs()
            with builder.loop(smaller((segment + 1) * (SEGMENT // positions), self.end) - start) as step:
                self.add_block(builder.let(start + step), queries, own, sums)
            with builder.when(self.has_rows):
                tile = fetch()
                for half, (state, part) in enumerate(zip(states, own, strict=True)):
                    total = self.thread.across_lanes(part.total.value, tirx.Add, _ROW_LANES)
                    with builder.when(tile.ways > 1):
                        self.write_part(tile, half, segment, sums, part.largest.value, total)
                    keep, take = state.fold(part.largest.value, total)
                    with self.each_output(half) as (at, _):
                        outputs[at] = fma(sums[at], take, outputs[at] * keep)
        tile = fetch()
        for half, (row, state) in enumerate(zip(self.rows, states, strict=True)):
            with builder.when(tirx.all(row < tile.rows, equal(way, 0))):
                token, head = tile.locate(row)
                if generator.op.quantized:
                    with builder.when(equal(head + self.slice + self.column, 0)):
                        activations.finish_unscaled(generator.output_row(token), generator.width)
                with builder.when(equal(tile.ways, 1)):
                    reciprocal = state.reciprocal()
                    with self.each_output(half) as (at, dimension):
                        generator.write(token, head, dimension, outputs[at], reciprocal)
        return tile

    def open_cache(self) -> CacheReader:
        generator, tile, sequences, budget = (
            self.generator,
            self.tile,
            self.generator.sequences,
            self.generator.op.budget,
        )
        table = (sequences.table + 4 * tile.sequence * integer(sequences.table_width)).pin()
        slab = self.builder.let(sequences.layer * generator.layout.heads + tile.kv_head)
        picks = None
        if budget and generator.picks is not None:
            picks = generator.picks + 4 * (budget.blocks + 1) * tile.number, budget
        return CacheReader(self.thread, self.block, generator.pool, table, slab, tile.first, tile.last, picks)

    def fill(self, stage: SharedPointer, number: Expr, ahead: int) -> None:
        """Start on the stage that comes some way after the keys of a block."""
        blocks, side = divmod(ahead, self.generator.layout.sides)
        with self.builder.when(number + blocks < self.end):
            self.reader.fill(stage, side, number + blocks)

    def new_outputs(self) -> Array:
        return self.builder.zeros(self.block.value_slice // 2)

    @contextmanager
    def each_output(self, half: int) -> Iterator[tuple[Expr, Expr]]:
        """Unroll over one row's outputs, giving each one's register and dimension."""
        with self.builder.unrolled(self.block.value_slice // 4) as number:
            tile, odd = number >> 1, number & 1
            yield 4 * tile + 2 * half + odd, self.slice * self.block.value_slice + self.column + (8 * tile + odd)

    def load_queries(self) -> Array:
        """Return pairs as [row][8 dimensions], scaled so that a weight is a power of two of its score."""
        generator, builder, count = self.generator, self.builder, self.block.key_slice // 8
        head_size, scale = generator.layout.head_size, real(generator.op.scale * _LOG2_E)
        queries = Array(builder, "local", 2 * count, "uint32")
        for half, row in enumerate(self.rows):
            token, head = self.tile.locate(row)
            query = (generator.queries + wide(token * generator.op.heads + head) * (4 * head_size)).pin()
            with builder.unrolled(count) as number:
                first = builder.let(self.slice * self.block.key_slice + self.column + 8 * number)
                low, high = (
                    select(at < head_size, query.real(smaller(at, head_size - 1)) * scale, real(0))
                    for at in (first, first + 1)
                )
                queries[half * count + number] = pair_of(low, high, self.dtype)
        return queries

    def add_block(self, number: Expr, queries: Array, states: list[_Softmax], sums: Array) -> None:
        builder = self.builder
        stage = self.pipeline.advance(lambda ahead, stage: self.fill(stage, number, ahead))
        scores = builder.zeros(self.block.positions // 2)
        with builder.when(self.has_rows):
            self.score(stage, queries, scores)
        if not self.generator.layout.latent:
            stage = self.pipeline.advance(lambda ahead, stage: self.fill(stage, number, ahead + 1))
        elif self.exchange:
            builder.barrier()
        with builder.when(self.has_rows):
            self.finish_scores(scores, number * self.block.positions)
            for half, state in enumerate(states):
                self.weigh(half, state, scores, sums)
            self.add_values(stage, scores, sums)

    def score(self, stage: SharedPointer, queries: Array, scores: Array) -> None:
        builder, block, count = self.builder, self.block, self.block.key_slice // 8
        with builder.unrolled(count // 2) as step, builder.unrolled(block.pages) as page:
            left = [[queries[half * count + 2 * step + at] for at in range(2)] for half in range(2)]
            keys = block.keys(stage, self.thread.lane, page, self.slice * block.key_slice + 16 * step)
            for at, right in enumerate(keys):
                builder.emit(multiply_tiles(left, right, scores.address, 8 * page + 4 * at, self.dtype))
        if self.exchange:
            with builder.unrolled(block.positions // 2) as at:
                self.exchange[at * (WARP * self.tiling.warps) + self.thread.index] = scores[at]

    def finish_scores(self, scores: Array, start: Expr) -> None:
        """Add up the slices in order, then cap and mask."""
        builder, count, cap = self.builder, self.block.positions // 2, self.generator.op.cap
        if self.exchange:
            with builder.unrolled(count) as at:
                first = builder.let(at * (WARP * self.tiling.warps) + self.thread.index - WARP * self.slice)
                scores[at] = reduce(tirx.Add, [self.exchange[first + WARP * each] for each in range(self.block.slices)])
        if cap:
            with builder.unrolled(count) as at:
                scores[at] = apply(builder, lambda x: soft_cap(x, cap * _LOG2_E), scores[at])
        for half, (first, last) in enumerate(self.visible):
            with (
                builder.when(tirx.any(start < first, start + self.block.positions > last + 1)),
                builder.unrolled(count // 2) as number,
            ):
                at, position = 4 * (number >> 1) + 2 * half + (number & 1), 8 * (number >> 1) + (number & 1)
                position = builder.let(start + self.column + position)
                scores[at] = select(tirx.all(first <= position, position <= last), scores[at], real(_UNSEEN))

    def weigh(self, half: int, state: _Softmax, scores: Array, sums: Array) -> None:
        """Turn one row's scores into weights. Each lane sums its own until the segment ends."""
        builder, count = self.builder, self.block.positions // 8
        largest = builder.register(real(_UNSEEN))
        with builder.unrolled(count) as tile:
            largest.value = reduce(maximum, [scores[4 * tile + 2 * half + odd] for odd in range(2)], largest.value)
        keep = state.rise_to(self.thread.across_lanes(largest.value, maximum, _ROW_LANES))
        with builder.when(keep < real(1)), self.each_output(half) as (at, _):
            sums[at] *= keep
        with builder.unrolled(count) as tile:
            for at in (4 * tile + 2 * half + odd for odd in range(2)):
                scores[at] = exp2(scores[at] - state.largest.value)
                state.total.value += scores[at]

    def add_values(self, stage: SharedPointer, weights: Array, sums: Array) -> None:
        builder, block = self.builder, self.block
        with builder.unrolled(block.pages) as page:
            starts = [[8 * page + 2 * half + 4 * at for at in range(2)] for half in range(2)]
            left = [[builder.let(pair_of(weights[at], weights[at + 1], self.dtype)) for at in row] for row in starts]
            with builder.unrolled(block.value_slice // 16) as step:
                values = block.values(stage, self.thread.lane, page, self.slice * block.value_slice + 16 * step)
                for at, right in enumerate(values):
                    builder.emit(multiply_tiles(left, right, sums.address, 8 * step + 4 * at, self.dtype))

    def write_part(self, tile: _Tile, half: int, segment: Expr, sums: Array, largest: Expr, total: Expr) -> None:
        builder, size = self.builder, _part_size(self.generator.layout)
        with builder.when(self.rows[half] < tile.rows):
            part = (tile.first_part(self.rows[half]) + 4 * size * (segment - tile.first_segment)).pin()
            with self.each_output(half) as (at, dimension), builder.when(dimension < self.generator.layout.value_size):
                (part + 4 * dimension).store(sums[at])
            with builder.when(equal(self.slice + self.column, 0)):
                (part + 4 * (size - 4)).store(largest)
                (part + 4 * (size - 3)).store(total)
