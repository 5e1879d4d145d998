"""Activations [tokens, columns] times packed weights on the matrix units, with a bias and an epilogue.

A block takes some tiles of 16 rows and some tiles of 8 tokens. Its 8 warps split the columns, which gives even one
token enough loads in flight. The order of summation of one output is:

    part[w] = the groups w, w + 8, w + 16, ... in order, each as two steps of the matrix unit, in float32
    output  = (part[0] + part[1] + ... + part[7]) * the token's power of two

No block shape changes it, and a matrix unit keeps the tokens of a tile apart.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

from tvm import tirx

from precast.compiler.formats import GROUP, TILE_ROWS, Packing
from precast.compiler.kernels.builder import Expr, PrimFunc, choose, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.gpu import activations
from precast.compiler.kernels.gpu.builder import Array, Builder, Pointer, Thread
from precast.compiler.kernels.gpu.functions import evaluate
from precast.compiler.kernels.gpu.primitives import integer, multiply_tiles, token_operand, wide
from precast.compiler.kernels.gpu.weights import RUN, Decode, Share, open_tile
from precast.compiler.kernels.layouts import LinearTensors
from precast.models.ops import Elementwise, Linear

WARPS = 8
TILE_TOKENS = 8


@dataclass(frozen=True)
class BlockShape:
    fewest_tokens: int
    """It serves steps from this size up to the next shape's."""
    tiles: int
    """Of weights. A gate and its values count apart."""
    token_tiles: int
    bytes_ahead: int
    """Of weights that a warp loads before it uses the first."""
    resident_blocks: int


SHAPES = (BlockShape(1, 1, 1, 2400, 2), BlockShape(17, 2, 4, 1200, 1), BlockShape(97, 4, 4, 0, 1))

Sums = list[list[Array]]
"""[tile of weights][tile of tokens]"""


def linear(packings: Sequence[Packing], op: Linear) -> PrimFunc:
    return _Generator(packings, op).generate()


class Products:
    """The steps from tiles of weights and rows of activations, wherever those lie, to finished sums."""

    def __init__(self, packings: Sequence[Packing], epilogue: Elementwise | None) -> None:
        self.builder, self.packing, self.epilogue = Builder(), packings[0], epilogue
        self.layers = len(packings) if epilogue else 1
        """The matrices that meet in one output."""

    def result(self, values: Sequence[Expr]) -> Expr:
        return evaluate(self.builder, self.epilogue.formula, values) if self.epilogue else values[0]

    def open(self, thread: Thread, matrix: Pointer, tile: Expr) -> Callable[[Expr], Decode]:
        start = (matrix + wide(tile) * self.packing.tile_bytes).pin()
        return open_tile(Share(self.packing, start, thread.lane >> 2, thread.lane & 3))

    def multiply(
        self, thread: Thread, loaders: Sequence[Callable[[Expr], Decode]], rows: Sequence[Pointer], bytes_ahead: int
    ) -> Sums:
        """Sum this warp's groups."""
        builder = self.builder
        sums = [[builder.zeros(4) for _ in rows] for _ in loaders]

        def add_groups(first_turn: Expr, turns: int) -> None:
            groups = [builder.let(thread.warp + WARPS * first_turn) + WARPS * turn for turn in range(turns)]
            loaded = [[load(group) for load in loaders] for group in groups]
            for group, decoders in zip(groups, loaded, strict=True):
                pairs = [(row + 2 * GROUP * group).words(4) for row in rows]
                operands = [[builder.let(token_operand(pair, thread.lane)) for pair in row] for row in pairs]
                for decode, tile_sums in zip(decoders, sums, strict=True):
                    weights = [[builder.let(pair) for pair in row] for row in decode()]
                    for step in (slice(0, 2), slice(2, 4)):
                        for operand, total in zip(operands, tile_sums, strict=True):
                            builder.emit(multiply_tiles([row[step] for row in weights], operand[step], total.address))

        turns, last_groups = divmod(-(-self.packing.columns // GROUP), WARPS)
        at_once = max(bytes_ahead // (len(loaders) * self.packing.block_bytes), 1)
        if turns >= at_once:
            with builder.loop(turns // at_once) as batch:
                add_groups(batch * at_once, at_once)
        if turns % at_once:
            add_groups(turns - turns % at_once, turns % at_once)
        if last_groups:
            with builder.when(thread.warp < last_groups):
                add_groups(turns, 1)
        return sums

    def gather(self, thread: Thread, sums: Sums, rows: int, write: Callable[[Expr, Expr, list[Expr]], None]) -> None:
        """Add up the warps' parts, a tile of tokens at a time, and `write(token, row, totals)` each output."""
        builder = self.builder
        # The spare value in each line spreads a warp's stores over the banks of shared memory.
        line = self.layers * rows + 1
        parts = builder.shared(WARPS * TILE_TOKENS * line)
        own = builder.let((thread.warp * TILE_TOKENS + 2 * (thread.lane & 3)) * line + 2 * (thread.lane >> 2))
        for token_tile in range(len(sums[0])):
            if token_tile:
                builder.barrier()
            for tile, tile_sums in enumerate(sums):
                for row, token in ((0, 0), (0, 1), (1, 0), (1, 1)):
                    parts[own + (token * line + tile * TILE_ROWS + row)] = tile_sums[token_tile][2 * row + token]
            builder.barrier()
            with thread.share(TILE_TOKENS * rows) as number:
                token, row = builder.let(quotient(number, rows)), builder.let(remainder(number, rows))
                starts = [builder.let(token * line + layer * rows + row) for layer in range(self.layers)]
                warps = range(0, WARPS * TILE_TOKENS * line, TILE_TOKENS * line)
                totals = [reduce(tirx.Add, [parts[start + warp] for warp in warps]) for start in starts]
                write(token_tile * TILE_TOKENS + token, row, totals)


class _Generator(Products):
    def __init__(self, packings: Sequence[Packing], op: Linear) -> None:
        super().__init__(packings, op.epilogue)
        builder, tokens = self.builder, size("tokens")
        self.tokens, self.input_bytes = integer(tokens), activations.row_bytes(self.packing.columns)
        self.inputs = builder.tensor("inputs", (tokens, self.input_bytes), "uint8")
        self.tensors = LinearTensors(builder, tokens, packings, op)

    def generate(self) -> PrimFunc:
        for block, following in zip(SHAPES, [*SHAPES[1:], None], strict=True):
            below = [self.tokens < following.fewest_tokens] if following else []
            with self.builder.when(tirx.all(self.tokens >= block.fewest_tokens, *below)):
                self.launch(block)
        return self.builder.finish()

    def launch(self, block: BlockShape) -> None:
        builder, tensors, tiles = self.builder, self.tensors, max(block.tiles // self.layers, 1)
        *firsts, panels = accumulate((-(-width // (tiles * TILE_ROWS)) for width in tensors.widths), initial=0)
        # Blocks that read the same weights are neighbours in the grid, so that all but one find them in the cache.
        grid = pieces(self.tokens, block.token_tiles * TILE_TOKENS), panels
        with builder.launch(*grid, warps=WARPS, resident_blocks=block.resident_blocks) as thread:
            output = builder.let(sum((integer(thread.y >= first) for first in firsts[1:]), integer(0)))
            first_tile = builder.let((thread.y - choose(output, firsts)) * tiles)
            first_token = builder.let(thread.x * (block.token_tiles * TILE_TOKENS))
            width = builder.let(choose(output, tensors.widths))
            # Spare tiles and spare tokens repeat the last.
            numbers = [builder.let(smaller(first_tile + tile, quotient(width - 1, TILE_ROWS))) for tile in range(tiles)]
            loaders = [
                self.open(thread, builder.choose(output, tensors.weights[layer :: self.layers]), number)
                for layer in range(self.layers)
                for number in numbers
            ]
            tokens = [first_token + tile * TILE_TOKENS + (thread.lane >> 2) for tile in range(block.token_tiles)]
            rows = [(self.input_row(token) + 2 * RUN * (thread.lane & 3)).pin() for token in tokens]
            sums = self.multiply(thread, loaders, rows, block.bytes_ahead)

            def write(token: Expr, row: Expr, totals: list[Expr]) -> None:
                self.write(output, width, first_token + token, first_tile * TILE_ROWS + row, totals)

            self.gather(thread, sums, tiles * TILE_ROWS, write)

    def input_row(self, token: Expr) -> Pointer:
        return self.inputs.at(smaller(token, self.tokens - 1) * self.input_bytes)

    def write(self, output: Expr, width: Expr, token: Expr, row: Expr, totals: list[Expr]) -> None:
        builder, tensors = self.builder, self.tensors
        with builder.when(tirx.all(token < self.tokens, row < width)):
            scale = (self.input_row(token) + activations.scale_offset(self.packing.columns)).real()
            values = [builder.let(total * scale) for total in totals]
            for layer in range(self.layers if tensors.biases else 0):
                values[layer] += builder.choose(output, tensors.biases[layer :: self.layers]).real(row)
            values += [each(token).real(row) for each in tensors.operands]
            (builder.choose(output, tensors.outputs) + 4 * (token * width + row)).store(self.result(values))
