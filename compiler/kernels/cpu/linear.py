"""Activations [tokens, columns] times packed weights, with a bias and an epilogue applied on the way out.

A task is a few panels of weight rows and one block of tokens, so no sum is ever split. `weights.py` gives
the order of summation, which no tile shape changes.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from tvm import tirx

from precast.compiler.formats import TILE_ROWS, Packing, round_up
from precast.compiler.kernels.builder import Expr, PrimFunc, choose, larger, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.cpu import activations
from precast.compiler.kernels.cpu.builder import MOST_STREAMS, Builder, Pointer, index
from precast.compiler.kernels.cpu.functions import evaluate
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.primitives import constant, first_lanes, load_padded, vector
from precast.compiler.kernels.cpu.weights import Accumulate, IntegerPanel, Pass, open_panel
from precast.compiler.kernels.layouts import LinearTensors
from precast.models.ops import Linear

BLOCK_TOKENS = 128
"""Tokens that share one reading of a panel. More would push their activations out of the L2 cache."""
COMPLEMENT_TOKENS = 16
"""The fewest for which `IntegerPanel.complement` pays."""

TURN_BYTES = 300
"""Of a tile, where several streams take turns."""
PREFETCH_BYTES = 2560
"""For all of a thread's streams together."""
LEAST_TASKS = 4
"""For each thread, below which tasks take fewer panels."""

Rows = Callable[[Expr], Pointer]
"""Finds a row of activations by its number."""
Finder = Callable[[Expr, Expr], Pointer]
"""Finds a panel by its number and its layer."""
Streams = Callable[[], AbstractContextManager[tuple[Pointer, Pointer]]]
"""Loops over a task's panels in every layer, giving each one's start and its sums."""


def linear(instructions: InstructionSet, packings: Sequence[Packing], op: Linear) -> PrimFunc:
    return _Generator(instructions, packings, op).generate()


class Tiles:
    """Multiplies panels by up to `block_tokens` rows of activations, wherever those lie."""

    def __init__(self, builder: Builder, instructions: InstructionSet, packing: Packing) -> None:
        self.builder, self.instructions, self.packing = builder, instructions, packing
        self.panel_rows = instructions.lanes * instructions.tile_vectors
        self.panel_bytes = packing.tile_bytes * self.panel_rows // TILE_ROWS
        self.tile_tokens = (not packing.quantized and instructions.float_tokens) or instructions.tile_tokens
        self.block_tokens = round_up(BLOCK_TOKENS, self.tile_tokens)
        self.floats, self.streams = vector("float32", instructions.lanes), index(1)

    def count_tasks(self, panels: int, layers: int, few_rows: Expr, runs: Expr = 1) -> Expr:
        """Return how many tasks share the panels of `layers` matrices, for each of some runs of activations."""
        length = index(runs) * (panels * layers * self.panel_bytes)
        self.streams = self.builder.streams(tirx.Select(few_rows, length, index(0)))
        ample = quotient(runs * panels, LEAST_TASKS * self.builder.threads())
        return self.builder.let(pieces(index(panels), larger(smaller(ample, quotient(self.streams, layers)), 1)))

    @contextmanager
    def multiply(
        self, panels: int, layers: int, task: Expr, tasks: Expr, find: Finder, inputs: Rows, count: Expr
    ) -> Iterator[tuple[Expr, list[Pointer]]]:
        """Loop over a task's panels, giving each one's number and its sums [token, panel row] in each layer.

        They lie `tasks` apart, so the next task goes on where each of them ends.
        """
        builder, full = self.builder, self.tile_tokens
        layer_bytes = 4 * self.panel_rows * (self.block_tokens + full)
        most = max(MOST_STREAMS, layers)
        sums, starts = builder.stack(most * layer_bytes), builder.stack(8 * most)
        own = builder.let(pieces(panels - task, tasks))
        with builder.loop(own) as turn, builder.loop(layers) as layer:
            (starts + 8 * (turn * layers + layer)).store_pointer(find(builder.let(task + turn * tasks), layer))

        @contextmanager
        def streams() -> Iterator[tuple[Pointer, Pointer]]:
            with builder.loop(own * layers) as stream:
                yield (starts + 8 * stream).pointer(), builder.pin(sums + stream * layer_bytes)

        with builder.when(count <= full):
            builder.expect_reads(starts, own * layers, self.panel_bytes)
            self._by_turns(streams, inputs, count)
        with builder.when(count > full), streams() as (start, panel_sums):
            self._passes(start, inputs, count, panel_sums)
        with builder.loop(own) as turn:
            yield builder.let(task + turn * tasks), [sums + (turn * layers + at) * layer_bytes for at in range(layers)]

    def _by_turns(self, streams: Streams, inputs: Rows, count: Expr) -> None:
        """Memory is the limit. Each panel has a few groups multiplied at a time, and its sums wait on the stack."""
        builder, packing = self.builder, self.packing
        turn_groups = builder.let(
            tirx.Select(self.streams > 1, index(max(TURN_BYTES // packing.block_bytes, 1)), index(packing.groups))
        )
        turns = builder.let(pieces(index(packing.groups), turn_groups))
        # The tiles of a panel are read side by side, so fetch ahead of the last.
        distance = builder.let(self.panel_bytes - packing.tile_bytes + quotient(index(PREFETCH_BYTES), self.streams))
        stride = index(-(-self.panel_bytes // packing.groups))
        for rows in self._heights(inputs, count):
            with streams() as (_, sums):
                for place in itertools.chain(*self._places(sums, len(rows))):
                    place.store(constant(0, self.floats))
            with builder.loop(turns) as turn, streams() as (start, sums):
                first = builder.let(turn * turn_groups)
                taken = smaller(packing.groups - first, turn_groups)
                accumulate = open_panel(builder, self.instructions, packing, start).accumulate
                self._tile(accumulate, rows, sums, Pass(first, taken, start + distance, stride), resume=True)

    def _passes(self, start: Pointer, inputs: Rows, count: Expr, sums: Pointer) -> None:
        """Arithmetic is the limit. Each pass over the panel fetches its share of the next."""
        builder, full, groups = self.builder, self.tile_tokens, self.packing.groups
        panel, passes = open_panel(builder, self.instructions, self.packing, start), builder.let(pieces(count, full))
        stride = builder.let(pieces(index(self.packing.block_bytes * self.panel_rows // TILE_ROWS), passes))

        def run(accumulate: Accumulate, number: Expr, left: Expr) -> None:
            ahead, first = builder.pin(start + self.panel_bytes + number * stride * groups), builder.let(number * full)
            for rows in self._heights(lambda row: inputs(first + row), left):
                self._tile(accumulate, rows, sums + 4 * self.panel_rows * first, Pass(0, groups, ahead, stride))

        done = index(0)
        if isinstance(panel, IntegerPanel) and panel.can_complement:
            done = builder.let(tirx.Select(count >= COMPLEMENT_TOKENS, quotient(count, full), done))
            with builder.when(done > 0):
                accumulate = panel.complement()
                with builder.loop(done) as number:
                    run(accumulate, number, index(full))
        accumulate = panel.unpack()
        with builder.loop(passes - done) as number:
            run(accumulate, builder.let(done + number), builder.let(count - (done + number) * full))

    def _heights(self, inputs: Rows, count: Expr) -> Iterator[list[Pointer]]:
        """Branch to the smallest register tile that covers `count` tokens, or the largest. Spare rows are copies."""
        builder, full = self.builder, self.tile_tokens
        heights = sorted({1, full, *([max(full // 2, 1)] if self.packing.quantized else range(2, full, 2))})
        for below, height in zip([0, *heights], heights, strict=False):
            with builder.when(tirx.all(count > below, smaller(count, full) <= height)):
                yield [builder.pin(inputs(smaller(row, count - 1))) for row in range(height)]

    def _places(self, sums: Pointer, height: int) -> list[list[Pointer]]:
        columns = range(0, self.panel_rows, self.instructions.lanes)
        return [[sums + 4 * (row * self.panel_rows + column) for column in columns] for row in range(height)]

    def _tile(
        self, accumulate: Accumulate, rows: Sequence[Pointer], sums: Pointer, groups: Pass, resume: bool = False
    ) -> None:
        places, zero = self._places(sums, len(rows)), constant(0, self.floats)
        totals = [[self.builder.register(at.load(self.floats) if resume else zero) for at in row] for row in places]
        accumulate(rows, totals, groups)
        for place, total in zip(itertools.chain(*places), itertools.chain(*totals), strict=True):
            place.store(total.value)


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
        *firsts, panels = itertools.accumulate((-(-width // self.panel_rows) for width in tensors.widths), initial=0)

        def locate(number: Expr) -> tuple[Expr, Expr]:
            """Return the output that a panel is for, and its number in that."""
            output = builder.let(sum((index(number >= first) for first in firsts[1:]), index(0)))
            return output, builder.let(number - choose(output, firsts))

        def find(number: Expr, layer: Expr) -> Pointer:
            output, number = locate(number)
            return builder.choose(output + layer, tensors.weights).at(number * self.tiles.panel_bytes)

        tasks = self.tiles.count_tasks(panels, tensors.layers, self.tokens <= self.tiles.tile_tokens)
        with builder.parallel(pieces(self.tokens, self.block_tokens) * tasks) as task:
            first_token, own = (
                builder.let(quotient(task, tasks) * self.block_tokens),
                builder.let(remainder(task, tasks)),
            )
            count = builder.let(smaller(self.tokens - first_token, self.block_tokens))

            def row(at: Expr) -> Pointer:
                return self.inputs.at((first_token + at) * self.input_bytes)

            with self.tiles.multiply(panels, tensors.layers, own, tasks, find, row, count) as (number, sums):
                self.write(sums, *locate(number), first_token, count)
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
