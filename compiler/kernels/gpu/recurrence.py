"""The loop nest of a recurrence that keeps a matrix for each head, on the slots of `states.py`.

Each column of a head's matrix evolves alone. A warp keeps four of them in registers for the whole step: the lane
4 * phase + column has the phase's eighth of the rows. In a slot, a matrix is [four columns][row of the eighth][lane].
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate

from tvm import tirx

from precast.compiler.formats import round_up
from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.gpu.builder import Array, Builder, Pointer, Thread
from precast.compiler.kernels.gpu.instructions import METAL
from precast.compiler.kernels.gpu.primitives import WARP, fma, real, select
from precast.compiler.kernels.gpu.states import Slots
from precast.compiler.kernels.layouts import StateLayout

_PHASES, _WARP_COLUMNS = 8, 4
_ACROSS_PHASES = (4, 8, 16)
_TILE_TOKENS = 16
"""Prepared at once, by the warps side by side, ahead of the steps that must follow one another."""


class Recurrence(ABC):
    """A subclass declares its inputs, and `generate` the parameters after them.

    A prepared token is a line of shared memory: its query and key, the block's values, and the subclass's `factors`.
    With `by_row`, one for each row comes before those.
    """

    def __init__(self, layout: StateLayout, factors: int, by_row: bool = False) -> None:
        self.builder, self.layout, self.tokens = Builder(), layout, size("tokens")
        self.heads, self.rows, self.columns = layout.shape
        self.padded_rows = round_up(self.rows, _PHASES)
        self.lane_rows = self.padded_rows // _PHASES
        self.query_at, self.key_at, self.value_at, self.factors_at, self.line = accumulate(
            (self.padded_rows, self.padded_rows, WARP, by_row * self.padded_rows + round_up(factors, 4)), initial=0
        )

    @abstractmethod
    def prepare(self, thread: Thread, lines: Array, start: Expr, token: Expr, head: Expr, column: Expr) -> None:
        """One warp fills a token's line. `column` is the lane's, among those of all heads."""

    @abstractmethod
    def update(self, thread: Thread, lines: Array, start: Expr, state: Array) -> Expr:
        """Take this lane's column through one token, and return its output."""

    def generate(self) -> PrimFunc:
        builder, slots = self.builder, Slots(self.builder, self.layout)
        outputs = builder.tensor("outputs", (self.tokens, self.heads * self.columns), "float32")
        warps = min(-(-self.columns // _WARP_COLUMNS), WARP // _WARP_COLUMNS)
        blocks, tile = -(-self.columns // WARP), min(max(METAL.shared_bytes // (4 * self.line), 1), _TILE_TOKENS)
        with builder.launch(slots.sequences, self.heads * blocks, warps=warps) as thread, slots.open(thread.x) as turn:
            head = builder.let(quotient(thread.y, blocks))
            first_column = builder.let(remainder(thread.y, blocks) * WARP)
            warp_column = builder.let(first_column + _WARP_COLUMNS * thread.warp)
            has_columns = warp_column < self.columns
            own = builder.let(head * self.layout.entry_bytes + 4 * (warp_column * self.padded_rows + thread.lane))
            lines, state = builder.shared(tile * self.line), builder.zeros(self.lane_rows)
            with builder.when(tirx.all(turn.resumes, has_columns)):
                for row in range(self.lane_rows):
                    state[row] = (turn.old + own).real(WARP * row)
            with builder.loop(pieces(turn.count, tile)) as number:
                first = builder.let(turn.first_token + number * tile)
                count = builder.let(smaller(turn.count - number * tile, tile))
                with builder.loop(pieces(count - thread.warp, warps)) as deal:
                    place = builder.let(deal * warps + thread.warp)
                    column = head * self.columns + smaller(first_column + thread.lane, self.columns - 1)
                    self.prepare(thread, lines, place * self.line, first + place, head, column)
                builder.barrier()
                with builder.when(has_columns), builder.loop(count) as place:
                    output = self.update(thread, lines, place * self.line, state)
                    with builder.when(tirx.all(thread.lane < _WARP_COLUMNS, warp_column + thread.lane < self.columns)):
                        row_start = ((first + place) * self.heads + head) * self.columns
                        (outputs + 4 * (row_start + warp_column + thread.lane)).store(output)
                builder.barrier()
            with builder.when(tirx.all(turn.saves, has_columns)):
                for row in range(self.lane_rows):
                    (turn.new + own + 4 * WARP * row).store(state[row])
        return builder.finish()

    def rows_to_prepare(self, thread: Thread) -> list[Expr]:
        return [self.builder.let(thread.lane + first) for first in range(0, self.padded_rows, WARP)]

    def read_rows(self, source: Pointer, rows: Sequence[Expr]) -> list[Expr]:
        """Rows that pad the matrix get no query or key, and so stay zero."""
        last = self.rows - 1
        return [self.builder.let(select(row <= last, source.real(smaller(row, last)), real(0))) for row in rows]

    def own_rows(self, thread: Thread, lines: Array, start: Expr) -> list[Expr]:
        """Read this lane's part of a line's array that has a value for each row."""
        first = self.builder.let(start + (thread.lane >> 2) * self.lane_rows)
        return [lines[first + row] for row in range(self.lane_rows)]

    def own_value(self, thread: Thread, lines: Array, start: Expr) -> Expr:
        return lines[start + self.value_at + _WARP_COLUMNS * thread.warp + (thread.lane & 3)]

    def product(self, thread: Thread, factors: Sequence[Expr], state: Array) -> Expr:
        """Multiply this lane's whole column by a query or a key."""
        total = real(0)
        for row, factor in enumerate(factors):
            total = self.builder.let(fma(factor, state[row], total))
        return thread.across_lanes(total, tirx.Add, _ACROSS_PHASES)
