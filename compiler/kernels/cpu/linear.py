"""Activations [tokens, columns] times packed weights, with a bias and an epilogue applied on the way out.

A task is one panel of weight rows and one block of tokens, so no sum is ever split. `weights.py` gives
the order of summation, which no tile shape changes.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

from tvm import tirx

from precast.compiler.formats import TILE_ROWS, Packing, round_up
from precast.compiler.kernels.builder import Expr, PrimFunc, choose, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.cpu import activations
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index
from precast.compiler.kernels.cpu.functions import evaluate
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.primitives import first_lanes, load_padded, vector
from precast.compiler.kernels.cpu.weights import Accumulate, Panel, Prefetch, open_panel, zero_totals
from precast.compiler.kernels.layouts import LinearTensors
from precast.models.ops import Linear

BLOCK_TOKENS = 128
"""Tokens that share one reading of a panel. More would push their activations out of the L2 cache."""

PREFETCH_DISTANCE = 2048

Rows = Callable[[Expr], Pointer]
"""Finds a row of activations by its number."""


def linear(instructions: InstructionSet, packings: Sequence[Packing], op: Linear) -> PrimFunc:
    return _Generator(instructions, packings, op).generate()


class Tiles:
    """Multiplies panels by up to `block_tokens` rows of activations, wherever those lie."""

    def __init__(self, builder: Builder, instructions: InstructionSet, packing: Packing) -> None:
        self.builder, self.instructions, self.packing = builder, instructions, packing
        self.panel_rows = instructions.lanes * instructions.tile_vectors
        self.panel_bytes = packing.tile_bytes * self.panel_rows // TILE_ROWS
        self.block_tokens = round_up(BLOCK_TOKENS, instructions.tile_tokens)

    def multiply(
        self, layers: int, matrix: Callable[[Expr], Pointer], number: Expr, inputs: Rows, count: Expr
    ) -> list[Pointer]:
        """Return the sums [token, panel row] of the panel `number` of each of `layers` matrices."""
        builder = self.builder
        layer_bytes = 4 * self.panel_rows * (self.block_tokens + self.instructions.tile_tokens)
        sums = builder.stack(layers * layer_bytes)
        with builder.loop(layers) as layer:
            start = builder.pin(matrix(layer) + number * self.panel_bytes)
            panel = open_panel(builder, self.instructions, self.packing, start)
            self.passes(panel, inputs, count, sums + layer * layer_bytes)
        return [sums + layer * layer_bytes for layer in range(layers)]

    def passes(self, panel: Panel, inputs: Rows, count: Expr, sums: Pointer) -> None:
        """Fill `sums` [token, panel row]."""
        builder, full = self.builder, self.instructions.tile_tokens
        group_bytes = self.packing.block_bytes * self.panel_rows // TILE_ROWS
        with builder.when(count <= full):
            # Memory is the limit. The tiles of a panel are read side by side, so fetch ahead of the last.
            ahead = panel.start + (self.panel_bytes - self.packing.tile_bytes + PREFETCH_DISTANCE)
            self.tile(panel, panel.accumulate, inputs, count, sums, Prefetch(ahead, index(group_bytes)))
        with builder.when(count > full):
            accumulate = panel.unpack()
            passes = builder.let(pieces(count, full))
            stride = builder.let(pieces(index(group_bytes), passes))
            with builder.loop(passes) as number:
                # Arithmetic is the limit. Each pass fetches its share of the next panel.
                ahead = builder.pin(panel.start + self.panel_bytes + number * stride * self.packing.groups)
                first = builder.let(number * full)
                left, tile_sums = builder.let(count - first), sums + 4 * self.panel_rows * first
                self.tile(panel, accumulate, lambda row: inputs(first + row), left, tile_sums, Prefetch(ahead, stride))

    def tile(
        self, panel: Panel, accumulate: Accumulate, inputs: Rows, count: Expr, sums: Pointer, prefetch: Prefetch
    ) -> None:
        """Run the smallest register tile that covers `count` tokens, or the largest. Spare rows repeat the last."""
        builder, full = self.builder, self.instructions.tile_tokens
        heights = sorted({1, max(full // 2, 1), full})
        for below, height in zip([0, *heights], heights, strict=False):
            with builder.when(tirx.all(count > below, smaller(count, full) <= height)):
                rows = [builder.pin(inputs(smaller(row, count - 1))) for row in range(height)]
                totals = zero_totals(panel, height)
                accumulate(rows, totals, prefetch)
                for row, row_totals in enumerate(totals):
                    for column, total in enumerate(row_totals):
                        (sums + 4 * (row * self.panel_rows + column * panel.lanes)).store(total.value)


class _Generator:
    def __init__(self, instructions: InstructionSet, packings: Sequence[Packing], op: Linear) -> None:
        self.epilogue, self.packing = op.epilogue, packings[0]
        self.builder = builder = Builder()
        self.tiles = Tiles(builder, instructions, self.packing)
        self.panel_rows, self.block_tokens = self.tiles.panel_rows, self.tiles.block_tokens
        self.tokens = tokens = size("tokens")
        columns = self.packing.columns
        if self.packing.quantized:
            self.input_bytes = activations.row_bytes(columns)
            self.inputs = builder.tensor("inputs", (tokens, self.input_bytes), "uint8")
        else:
            self.input_bytes = 4 * columns
            self.inputs = builder.tensor("inputs", (tokens, columns), "float32")
        self.tensors = LinearTensors(builder, tokens, packings, op)

    def generate(self) -> PrimFunc:
        builder, tensors = self.builder, self.tensors
        *firsts, panels = accumulate((-(-width // self.panel_rows) for width in tensors.widths), initial=0)
        with builder.parallel(pieces(self.tokens, self.block_tokens) * panels) as task:
            first_token = builder.let(quotient(task, panels) * self.block_tokens)
            count = builder.let(smaller(self.tokens - first_token, self.block_tokens))
            number = builder.let(remainder(task, panels))
            output = builder.let(sum((index(number >= first) for first in firsts[1:]), index(0)))
            number = builder.let(number - choose(output, firsts))

            inputs = self.inputs + first_token * self.input_bytes
            sums = self.tiles.multiply(
                tensors.layers,
                lambda layer: builder.choose(output + layer, tensors.weights),
                number,
                lambda row: inputs + row * self.input_bytes,
                count,
            )
            self.write(sums, output, number, first_token, count)
        return builder.finish()

    def write(self, sums: Sequence[Pointer], output: Expr, number: Expr, first_token: Expr, count: Expr) -> None:
        builder, tensors, rows = self.builder, self.tensors, self.panel_rows
        width, column = builder.let(choose(output, tensors.widths)), builder.let(number * rows)
        destination, floats = builder.choose(output, tensors.outputs), vector("float32", rows)
        biases = [
            (builder.choose(output + layer, tensors.biases) + 4 * column).load(floats)
            for layer in range(len(sums) if tensors.biases else 0)
        ]
        for valid in sorted({rows} | {(width - 1) % rows + 1 for width in tensors.widths}):
            with builder.when(tirx.EQ(smaller(width - column, rows), index(valid))), builder.loop(count) as token:
                values = [(layer + 4 * rows * token).load(floats) for layer in sums]
                if biases:
                    values = [builder.let(value + bias) for value, bias in zip(values, biases, strict=True)]
                row = builder.let(first_token + token)
                values += [load_padded(each(row) + 4 * column, valid, lanes=rows) for each in tensors.operands]
                result = evaluate(builder, self.epilogue.formula, values) if self.epilogue else values[0]
                (destination + 4 * (row * width + column)).store(first_lanes(builder.let(result), valid))
