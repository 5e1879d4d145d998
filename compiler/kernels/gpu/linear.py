"""Activations [tokens, columns] times packed weights, with a bias and an epilogue.

An output is its sum, in the order that `products.py` gives, times the token's power of two.
"""

from collections.abc import Sequence
from itertools import accumulate

from precast.compiler.formats import Packing
from precast.compiler.kernels.builder import Expr, PrimFunc, choose, pieces, size, smaller
from precast.compiler.kernels.gpu import activations
from precast.compiler.kernels.gpu.builder import Pointer, Thread
from precast.compiler.kernels.gpu.instructions import Instructions
from precast.compiler.kernels.gpu.primitives import integer
from precast.compiler.kernels.gpu.products import BlockShape, Panel, Products
from precast.compiler.kernels.layouts import LinearTensors
from precast.models.ops import Linear

TALL = 6144
"""From this many rows on, blocks of four tiles are enough to fill a large GPU."""
_SEVERAL, _SEVERAL_TALL = BlockShape("split", 17, 2, 32, bytes_ahead=1200), BlockShape("split", 17, 4, 32)
_MOST_TOKENS = 64


def linear(instructions: Instructions, packings: Sequence[Packing], op: Linear) -> PrimFunc:
    generator = LinearGenerator(instructions, packings, op)
    generator.declare(size("tokens"))
    return generator.generate()


class LinearGenerator(Products):
    def __init__(self, instructions: Instructions, packings: Sequence[Packing], op: Linear) -> None:
        super().__init__(instructions, packings, op.epilogue)
        self.packings, self.op, self.input_bytes = packings, op, activations.row_bytes(self.packing.columns)

    def declare(self, tokens: Expr) -> None:
        self.tokens, self.inputs = integer(tokens), self.builder.tensor("inputs", (tokens, self.input_bytes), "uint8")
        self.tensors = LinearTensors(self.builder, tokens, self.packings, self.op)

    def generate(self) -> PrimFunc:
        several = _SEVERAL_TALL if sum(each.rows for each in self.packings) >= TALL else _SEVERAL
        self.by_size(self.tokens, self.shapes(several, _MOST_TOKENS), self.launch)
        return self.builder.finish()

    def launch(self, shape: BlockShape) -> None:
        builder, tensors = self.builder, self.tensors
        *firsts, panels = accumulate((-(-width // shape.rows) for width in tensors.widths), initial=0)
        # Blocks that read the same weights are neighbours in the grid, so that all but one find them in the cache.
        grid = pieces(self.tokens, shape.tokens), panels
        with builder.launch(*grid, warps=shape.warps, resident_blocks=shape.resident_blocks) as thread:
            output = builder.let(sum((integer(thread.y >= first) for first in firsts[1:]), integer(0)))
            first_token, width = builder.let(thread.x * shape.tokens), builder.let(choose(output, tensors.widths))
            panel = Panel(
                [builder.choose(output, tensors.weights[layer :: self.layers]) for layer in range(self.layers)],
                width,
                builder.let((thread.y - choose(output, firsts)) * shape.tiles),
                builder.let(smaller(self.tokens - first_token, shape.tokens)),
                lambda token: self.input_row(first_token + token),
                lambda token, row, totals: self.finish(output, width, first_token + token, row, totals),
            )
            self.multiply(thread, shape, panel)
            self.follow(thread, shape, panel, output)

    def follow(self, thread: Thread, shape: BlockShape, panel: Panel, output: Expr) -> None:
        """What a block does once it has written its panel of one output."""

    def input_row(self, token: Expr) -> Pointer:
        return self.inputs.at(token * self.input_bytes)

    def finish(self, output: Expr, width: Expr, token: Expr, row: Expr, totals: list[Expr]) -> None:
        builder, tensors = self.builder, self.tensors
        scale = (self.input_row(token) + activations.scale_offset(self.packing.columns)).real()
        values = [builder.let(total * scale) for total in totals]
        for layer in range(self.layers if tensors.biases else 0):
            values[layer] += builder.choose(output, tensors.biases[layer :: self.layers]).real(row)
        values += [each(token).real(row) for each in tensors.operands]
        (builder.choose(output, tensors.outputs) + 4 * (token * width + row)).store(self.result(values))
