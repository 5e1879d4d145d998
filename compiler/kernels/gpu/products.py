"""The three ways in which a block multiplies activations by packed weights. All have one order of summation.

The groups of 32 columns are cut into 8 parts, as evenly as may be, and one output is:

    part[p] = its groups in order, each as two steps of the matrix unit, in float32
    output  = 0 + part[0] + part[1] + ... + part[7]

    split       A warp takes a part, which gives even one token enough loads in flight.
    pipelined   A warp takes all parts of its own rows in turn. The block shares activations, and copies ahead.
    plain       As `split`, for one token and off the matrix unit, which would multiply eight to get it.

A matrix unit keeps the tokens of a tile apart.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal

import numpy as np
from tvm import tirx

from precast.compiler.formats import GROUP, TILE_ROWS, Packing
from precast.compiler.kernels.builder import Expr, quotient, remainder, smaller
from precast.compiler.kernels.gpu.builder import Array, Builder, Pointer, SharedPointer, Thread
from precast.compiler.kernels.gpu.functions import evaluate
from precast.compiler.kernels.gpu.instructions import Instructions
from precast.compiler.kernels.gpu.pipelining import Pipeline
from precast.compiler.kernels.gpu.primitives import (
    WARP,
    floats_of,
    fma,
    integer,
    multiply_tiles,
    real,
    to_bits,
    token_operand,
    wide,
    word,
)
from precast.compiler.kernels.gpu.weights import RUN, Decode, Share, open_tile
from precast.models.ops import Elementwise

PARTS = 8
TILE_TOKENS = 8
PIPELINED_TOKENS = 129
"""A smaller step would leave most of a large GPU with no such tile."""

_WARP_TILES = 2
_GROUP_BYTES = 2 * GROUP
_RUNS = GROUP // RUN
_STEPS = (slice(0, 2), slice(2, 4))


@dataclass(frozen=True)
class BlockShape:
    method: Literal["split", "pipelined", "plain"]
    fewest_tokens: int
    """It serves steps from this size up to the next shape's."""
    tiles: int
    """Of 16 outputs."""
    tokens: int
    bytes_ahead: int = 0
    """Of weights that a warp loads before it uses the first."""
    resident_blocks: int = 1
    warps: int = PARTS

    @property
    def rows(self) -> int:
        return self.tiles * TILE_ROWS


@dataclass(frozen=True)
class Panel:
    """One block's share of a matmul. It counts tokens from its own first."""

    matrices: Sequence[Pointer]
    """Those that meet in one output."""
    rows: Expr
    """Of each matrix."""
    first_tile: Expr
    tokens: Expr
    input: Callable[[Expr], Pointer]
    """Finds a token's activations."""
    write: Callable[[Expr, Expr, list[Expr]], None]
    """Takes a token, a row, and each matrix's sum."""


class Products:
    """The steps from tiles of weights and rows of activations, wherever those lie, to finished sums."""

    def __init__(self, instructions: Instructions, packings: Sequence[Packing], epilogue: Elementwise | None) -> None:
        self.instructions, self.packing, self.epilogue = instructions, packings[0], epilogue
        self.builder, self.groups = Builder(instructions.shared_bytes), -(-self.packing.columns // GROUP)
        self.layers = len(packings) if epilogue else 1
        """The matrices that meet in one output."""

    def result(self, values: Sequence[Expr]) -> Expr:
        return evaluate(self.builder, self.epilogue.formula, values) if self.epilogue else values[0]

    def shapes(self, several: BlockShape, most_tokens: int) -> list[BlockShape]:
        """List the shapes by the size of a step, given the one between the smallest and the pipelined."""
        plain, warps = self.instructions.plain_tokens, 8
        # A lane has half a sum for each token, once for a part and once for all of them.
        tokens = min(self.instructions.accumulators // 2, most_tokens)
        if self.stage_bytes(tokens, warps) > self.instructions.shared_bytes:
            warps //= 2
        return [
            *([BlockShape("plain", 1, WARP // 8, 1)] if plain else []),
            BlockShape("split", plain + 1, 1, TILE_TOKENS, bytes_ahead=2400, resident_blocks=2),
            replace(several, tiles=several.tiles // self.layers),
            BlockShape("pipelined", PIPELINED_TOKENS, warps * _WARP_TILES // self.layers, tokens, warps=warps),
        ]

    def by_size(self, tokens: Expr, shapes: Sequence[BlockShape], launch: Callable[[BlockShape], None]) -> None:
        """Have the host launch the shape that serves a step."""
        for shape, following in zip(shapes, [*shapes[1:], None], strict=True):
            below = [tokens < following.fewest_tokens] if following else []
            with self.builder.when(tirx.all(tokens >= shape.fewest_tokens, *below)):
                launch(shape)

    def multiply(self, thread: Thread, shape: BlockShape, panel: Panel) -> None:
        {"split": self.split, "pipelined": self.pipelined, "plain": self.plain}[shape.method](thread, shape, panel)

    def share(self, panel: Panel, matrix: Pointer, tile: Expr, row_pair: Expr, run: Expr) -> Share:
        """Spare tiles repeat the last."""
        tile = smaller(panel.first_tile + tile, quotient(panel.rows - 1, TILE_ROWS))
        return Share(self.packing, (matrix + wide(tile) * self.packing.tile_bytes).pin(), row_pair, run)

    def shares(self, thread: Thread, panel: Panel, tiles: Sequence[Expr]) -> list[Share]:
        """Return a lane's share of some tiles for the matrix unit, matrix by matrix."""
        lane = thread.lane
        return [self.share(panel, matrix, tile, lane >> 2, lane & 3) for matrix in panel.matrices for tile in tiles]

    def first_group(self, part: Expr) -> Expr:
        least, longer = divmod(self.groups, PARTS)
        return self.builder.let(part * least + smaller(part, longer))

    @contextmanager
    def groups_of(self, part: Expr) -> Iterator[Expr]:
        first = self.first_group(part)
        with self.builder.loop(self.first_group(part + 1) - first) as turn:
            yield self.builder.let(first + turn)

    def write(self, panel: Panel, token: Expr, row: Expr, totals: list[Expr]) -> None:
        row = self.builder.let(panel.first_tile * TILE_ROWS + row)
        with self.builder.when(tirx.all(token < panel.tokens, row < panel.rows)):
            panel.write(token, row, totals)

    def split(self, thread: Thread, shape: BlockShape, panel: Panel) -> None:
        builder, shares = self.builder, self.shares(thread, panel, range(shape.tiles))
        loaders, token_tiles = list(map(open_tile, shares)), range(0, shape.tokens, TILE_TOKENS)
        # Spare tokens repeat the last.
        tokens = [smaller(first + (thread.lane >> 2), panel.tokens - 1) for first in token_tiles]
        rows = [(panel.input(token) + 2 * RUN * (thread.lane & 3)).pin() for token in tokens]
        sums, first_group = [builder.zeros(4 * len(rows)) for _ in shares], self.first_group(thread.warp)

        def add_groups(first_turn: Expr, turns: int) -> None:
            groups = [builder.let(first_group + first_turn) + turn for turn in range(turns)]
            loaded = [[load(at, each.block(at)) for load, each in zip(loaders, shares, strict=True)] for at in groups]
            for group, decoders in zip(groups, loaded, strict=True):
                pairs = [(row + _GROUP_BYTES * group).words(4) for row in rows]
                operands = [[builder.let(token_operand(pair, thread.lane)) for pair in row] for row in pairs]
                for decode, totals in zip(decoders, sums, strict=True):
                    weights = [[builder.let(pair) for pair in row] for row in decode()]
                    for step in _STEPS:
                        for at, right in enumerate(operands):
                            builder.emit(
                                multiply_tiles([row[step] for row in weights], right[step], totals.address, 4 * at)
                            )

        turns, longer = divmod(self.groups, PARTS)
        at_once = max(shape.bytes_ahead // (len(loaders) * self.packing.block_bytes), 1)
        if turns >= at_once:
            with builder.loop(turns // at_once) as batch:
                add_groups(batch * at_once, at_once)
        if turns % at_once:
            add_groups(turns - turns % at_once, turns % at_once)
        if longer:
            with builder.when(thread.warp < longer):
                add_groups(turns, 1)

        # The spare value in each line spreads a warp's stores over the banks of shared memory.
        line = self.layers * shape.rows + 1
        parts = builder.shared(PARTS * TILE_TOKENS * line)
        own = builder.let((thread.warp * TILE_TOKENS + 2 * (thread.lane & 3)) * line + 2 * (thread.lane >> 2))
        with builder.unrolled(len(rows)) as token_tile:
            with builder.when(token_tile > 0):
                builder.barrier()
            for tile, totals in enumerate(sums):
                for row, token in ((0, 0), (0, 1), (1, 0), (1, 1)):
                    parts[own + (token * line + tile * TILE_ROWS + row)] = totals[4 * token_tile + 2 * row + token]
            self.add_parts(thread, panel, parts, (TILE_TOKENS, shape.rows, line), TILE_TOKENS * token_tile)

    def add_parts(
        self, thread: Thread, panel: Panel, parts: Array, sizes: tuple[int, int, int], first_token: Expr
    ) -> None:
        """Finish the sums of `parts[part][token][line]`, where a line has each matrix's rows."""
        builder, (tokens, rows, line) = self.builder, sizes
        builder.barrier()
        with thread.share(tokens * rows) as number:
            token, row = builder.let(quotient(number, rows)), builder.let(remainder(number, rows))
            starts = [builder.let(token * line + layer * rows + row) for layer in range(self.layers)]
            totals = [
                reduce(tirx.Add, [parts[at + part * tokens * line] for part in range(PARTS)], real(0)) for at in starts
            ]
            self.write(panel, first_token + token, row, totals)

    def plain(self, thread: Thread, shape: BlockShape, panel: Panel) -> None:
        """A lane takes two rows. It has the matrix unit's bits only if that adds in order, so it asks the unit."""
        builder, in_order = self.builder, adds_in_order(thread)
        with builder.when(tirx.Not(in_order)), builder.loop(shape.tiles) as tile:
            builder.barrier()
            narrow = replace(shape, tiles=1, tokens=TILE_TOKENS)
            self.split(thread, narrow, replace(panel, first_tile=builder.let(panel.first_tile + tile)))
        with builder.when(in_order):
            line, source = self.layers * shape.rows, panel.input(0).pin()
            parts = builder.shared(PARTS * line)
            for layer, matrix in enumerate(panel.matrices):
                whole = self.share(panel, matrix, thread.lane >> 3, thread.lane & 7, 0)
                loaders, sums = [open_tile(replace(whole, run=integer(run))) for run in range(_RUNS)], builder.zeros(2)
                with self.groups_of(thread.warp) as group:
                    block = whole.block(group)
                    weights = [[list(map(builder.let, row)) for row in load(group, block)()] for load in loaders]
                    inputs = [(source + _GROUP_BYTES * group + 2 * RUN * run).words(4) for run in range(_RUNS)]
                    for row in range(2):
                        total = sums[row]
                        for pair, run in np.ndindex(4, _RUNS):
                            halves = (
                                floats_of(bits, "float16") for bits in (weights[run][row][pair], inputs[run][pair])
                            )
                            for weight, value in zip(*halves, strict=True):
                                total = builder.let(fma(weight, value, total))
                        sums[row] = total
                for row in range(2):
                    parts[thread.warp * line + 2 * thread.lane + (layer * shape.rows + row)] = sums[row]
            self.add_parts(thread, panel, parts, (1, shape.rows, line), 0)

    def stage_bytes(self, tokens: int, warps: int) -> int:
        """A stage has one group of each token's activations, and the next group of each warp's packed tiles."""
        return tokens * _GROUP_BYTES + warps * _WARP_TILES * self.packing.block_bytes

    def pipelined(self, thread: Thread, shape: BlockShape, panel: Panel) -> None:
        """Weights come one stage early, so that a warp decodes the next while the matrix unit has the last."""
        builder, block_bytes, stage_bytes = (
            self.builder,
            self.packing.block_bytes,
            self.stage_bytes(shape.tokens, shape.warps),
        )
        pipeline = Pipeline(
            builder, stage_bytes, min(self.instructions.shared_bytes // stage_bytes, self.instructions.stages)
        )
        tiles, token_tiles = _WARP_TILES // self.layers, shape.tokens // TILE_TOKENS
        first_tile = builder.let(thread.warp * tiles)
        has_rows = (panel.first_tile + first_tile) * TILE_ROWS < panel.rows
        shares = self.shares(thread, panel, [first_tile + tile for tile in range(tiles)])
        source = (panel.input(smaller(thread.index >> 2, panel.tokens - 1)) + 16 * (thread.index & 3)).pin()
        places = [self.stage_bytes(shape.tokens, thread.warp) + at * block_bytes for at in range(_WARP_TILES)]

        def following(group: Expr) -> Expr:
            return builder.let(smaller(integer(group) + 1, self.groups - 1))

        def fill(stage: SharedPointer, group: Expr) -> None:
            with builder.when(integer(group) < self.groups):
                with thread.share(4 * shape.tokens) as number:
                    (stage + 16 * number).copy_from(source + _GROUP_BYTES * group)
                with builder.when(has_rows), thread.own_warp().share(block_bytes // 16, unrolled=True) as number:
                    for share, place in zip(shares, places, strict=True):
                        (stage + place + 16 * number).copy_from(share.block(following(group)) + 16 * number)

        weights, loaders = Array(builder, "local", 8 * _WARP_TILES, "uint32"), list(map(open_tile, shares))

        def hold(decoders: Sequence[Decode]) -> None:
            for at, pair in enumerate(pair for decode in decoders for row in decode() for pair in row):
                weights[at] = pair

        pipeline.start(lambda ahead, stage: fill(stage, ahead))
        hold([load(integer(0), share.block(integer(0))) for load, share in zip(loaders, shares, strict=True)])
        count = 4 * token_tiles * _WARP_TILES
        totals = builder.zeros(count)
        with builder.loop(PARTS) as part:
            sums = builder.zeros(count)
            with self.groups_of(part) as group:
                stage = pipeline.advance(lambda ahead, stage: fill(stage, group + ahead))
                with builder.when(has_rows):
                    decoders = [load(following(group), stage + at) for load, at in zip(loaders, places, strict=True)]
                    self.add_stage(thread, stage, weights, sums, token_tiles)
                    hold(decoders)
            with builder.unrolled(count) as at:
                totals[at] += sums[at]

        with builder.unrolled(count // self.layers) as at:
            tile, token_tile = quotient(at, 4 * token_tiles), remainder(at >> 2, token_tiles)
            token = builder.let(TILE_TOKENS * token_tile + 2 * (thread.lane & 3) + (at & 1))
            row = (first_tile + tile) * TILE_ROWS + 2 * (thread.lane >> 2) + (at >> 1 & 1)
            self.write(panel, token, row, [totals[at + first] for first in range(0, count, count // self.layers)])

    def add_stage(self, thread: Thread, stage: SharedPointer, weights: Array, sums: Array, token_tiles: int) -> None:
        """`weights` are [tile][row][pair], and `sums` [tile][tile of tokens][row][token]."""
        builder = self.builder
        with builder.unrolled(token_tiles) as token_tile:
            pairs = (stage + 16 * (WARP * token_tile + thread.lane)).words(4)
            right = [builder.let(token_operand(pair, thread.lane)) for pair in pairs]
            for step in _STEPS:
                for tile in range(_WARP_TILES):
                    left = [[weights[8 * tile + 4 * row + at] for at in range(4)[step]] for row in range(2)]
                    builder.emit(multiply_tiles(left, right[step], sums.address, 4 * (tile * token_tiles + token_tile)))


_SCRAMBLE, _SIGNS_AND_FRACTIONS, _EXPONENTS = 0x9E3779B1, 0x9FFF9FFF, 0x20002000


def adds_in_order(thread: Thread) -> Expr:
    """Whether the matrix unit rounds as one `fma` for each column in turn would, which Apple does not specify.

    It multiplies scrambled values of eight binary orders of magnitude, and compares a checksum of all 128 sums.
    """
    builder = thread.builder
    seeds = [builder.let(word(6 * thread.lane + at + 1)) for at in range(6)]
    pairs = [
        builder.let(each * each * word(_SCRAMBLE) & word(_SIGNS_AND_FRACTIONS) | word(_EXPONENTS)) for each in seeds
    ]
    sums, right = builder.zeros(4), [builder.let(token_operand(pair, thread.lane)) for pair in pairs[4:]]
    builder.emit(multiply_tiles([pairs[:2], pairs[2:4]], right, sums.address))
    checksum = thread.across_lanes(reduce(tirx.Add, [to_bits(sums[at]) for at in range(4)]), tirx.Add)

    bits = np.arange(1, 6 * WARP + 1, dtype=np.uint32) ** 2 * np.uint32(_SCRAMBLE) & _SIGNS_AND_FRACTIONS | _EXPONENTS
    # From [g][t][two rows and a token][pair][half] to [two rows and a token][g][column].
    values = bits.view(np.float16).astype(np.float32).reshape(8, 4, 3, 2, 2).transpose(2, 0, 3, 1, 4).reshape(3, 8, 16)
    expected = np.cumsum(values[:2, :, None] * values[2], axis=-1, dtype=np.float32)[..., -1]
    return tirx.EQ(checksum, word(int(expected.view(np.uint32).sum(dtype=np.uint32))))
