"""All that lies between the projections and attention: each head's norm and RoPE, and storing keys and values.

A warp takes one token's query head, or its key and value of one KV head. The bits are those of the separate kernels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from precast.compiler.formats import Packing
from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.gpu.activations import Reader
from precast.compiler.kernels.gpu.builder import ARRIVALS, Builder, Pointer, Thread
from precast.compiler.kernels.gpu.instructions import Instructions
from precast.compiler.kernels.gpu.linear import LinearGenerator
from precast.compiler.kernels.gpu.pages import Pool
from precast.compiler.kernels.gpu.primitives import WARP, equal, integer, real, select
from precast.compiler.kernels.gpu.products import PIPELINED_TOKENS, BlockShape, Panel
from precast.compiler.kernels.gpu.rope import rotated
from precast.compiler.kernels.gpu.rows import normed
from precast.compiler.kernels.layouts import PageLayout
from precast.models.ops import Linear, Op, PageShape

WARPS = 4


@dataclass(frozen=True)
class Steps:
    """What is done to each head of the queries, the keys or the values."""

    heads: int
    epsilon: float | None = None
    """Of a norm, if there is one."""
    weighted: bool = False
    turning: int = 0


class PrepareHeads(Op, frozen=True):
    """It reads the pool, the slots, each side's norm weights and rotations if it has them, and then the sides.

    It writes the pool and the queries.
    """

    in_place = True
    layout: PageShape
    layer: int
    sides: tuple[Steps, ...]


class ProjectHeads(PrepareHeads, frozen=True):
    """In place of the sides it reads what their `Linear` would, and writes that op's outputs before the queries."""

    bias: bool


class _Heads:
    def __init__(self, builder: Builder, tokens: Expr, op: PrepareHeads) -> None:
        self.builder, self.tokens, self.sides = builder, tokens, op.sides
        self.layout = layout = PageLayout(**vars(op.layout))
        self.pool, self.slots = Pool(builder, layout), builder.tensor("slots", (tokens,), "int32")
        self.operands = [
            (
                builder.vector("weights", layout.head_size) if side.weighted else None,
                builder.tensor("rotations", (tokens, side.turning), "float32") if side.turning else None,
            )
            for side in op.sides
        ]
        self.query_heads = op.sides[0].heads
        self.count = self.query_heads + layout.heads

    def declare_rest(self, sources: Sequence[Pointer], layer: Expr) -> None:
        self.sources, self.layer = sources, layer
        self.queries = self.builder.tensor(
            "queries", (self.tokens, self.query_heads * self.layout.head_size), "float32"
        )

    def launch(self) -> None:
        with self.builder.launch(self.tokens, -(-self.count // WARPS), warps=WARPS) as thread:
            head = self.builder.let(thread.y * WARPS + thread.warp)
            with self.builder.when(head < self.count):
                self.prepare(thread.own_warp(), thread.x, head)

    def prepare(self, warp: Thread, token: Expr, head: Expr) -> None:
        """KV heads are numbered on from the query heads."""
        builder, layout = self.builder, self.layout
        with builder.when(head < self.query_heads):
            values = warp.hold(layout.head_size, self.reader(warp, 0, token, head))
            destination = self.queries + 4 * layout.head_size * (token * self.query_heads + head)
            with builder.unrolled(-(-layout.head_size // WARP)) as turn:
                dimension = builder.let(turn * WARP + warp.lane)
                with builder.when(dimension < layout.head_size):
                    (destination + 4 * dimension).store(values[turn])
        with builder.when(head >= self.query_heads):
            head = builder.let(head - self.query_heads)
            slab, slot = self.pool.locate(self.slots.integer(token), self.layer * layout.heads + head)
            slab.append(warp, slot, [self.reader(warp, side, token, head) for side in range(1, len(self.sides))])

    def reader(self, warp: Thread, number: int, token: Expr, head: Expr) -> Reader:
        side, (weights, table), head_size = self.sides[number], self.operands[number], self.layout.head_size
        read: Reader = (self.sources[number] + 4 * head_size * (token * side.heads + head)).pin().real
        if side.epsilon is not None:
            read = normed(warp, read, weights.real if weights else lambda _: real(1), head_size, side.epsilon)
        if table is None:
            return read
        half, row = side.turning // 2, table + 4 * side.turning * token
        return lambda at: rotated(read, at, half, *(row.real(first + remainder(at, half)) for first in (0, half)))


def prepare_heads(op: PrepareHeads) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    heads = _Heads(builder, tokens, op)
    sources = [builder.tensor("side", (tokens, side.heads * op.layout.head_size), "float32") for side in op.sides]
    heads.declare_rest(sources, builder.scalar("layer"))
    heads.launch()
    return builder.finish()


def project_heads(instructions: Instructions, packings: Sequence[Packing], op: ProjectHeads) -> PrimFunc:
    return _Projection(instructions, packings, op).generate()


class _Projection(LinearGenerator):
    """In a small step, the last block to write some of a head prepares it. Otherwise a second launch does."""

    def __init__(self, instructions: Instructions, packings: Sequence[Packing], op: ProjectHeads) -> None:
        super().__init__(instructions, packings, Linear(op.bias))
        tokens = size("tokens")
        self.heads = _Heads(self.builder, tokens, op)
        self.declare(tokens)
        self.heads.declare_rest(self.tensors.outputs, self.builder.scalar("layer", ahead_of=len(packings)))

    def counts_arrivals(self, shape: BlockShape) -> bool:
        counters = self.heads.count * (PIPELINED_TOKENS // shape.tokens + 1)
        return self.instructions.counts_arrivals and shape.method != "pipelined" and counters <= ARRIVALS

    def launch(self, shape: BlockShape) -> None:
        super().launch(shape)
        if not self.counts_arrivals(shape):
            self.heads.launch()

    def follow(self, thread: Thread, shape: BlockShape, panel: Panel, output: Expr) -> None:
        if not self.counts_arrivals(shape):
            return
        builder, heads, head_size = self.builder, self.heads, self.heads.layout.head_size
        first_row = builder.let(quotient(panel.first_tile, shape.tiles) * shape.rows)
        first = builder.let(quotient(first_row, head_size))
        with builder.loop(pieces(smaller(first_row + shape.rows, panel.rows), head_size) - first) as turn:
            start, is_query = builder.let((first + turn) * head_size), equal(output, 0)
            blocks = pieces(start + head_size, shape.rows) - quotient(start, shape.rows)
            head = builder.let(first + turn + select(is_query, integer(0), integer(heads.query_heads)))
            blocks *= select(is_query, integer(1), integer(heads.layout.sides))
            with (
                builder.when(thread.is_last_to_arrive(thread.x * heads.count + head, blocks)),
                builder.loop(pieces(panel.tokens - thread.warp, shape.warps)) as number,
            ):
                token = builder.let(thread.x * shape.tokens + number * shape.warps + thread.warp)
                heads.prepare(thread.own_warp(), token, head)
