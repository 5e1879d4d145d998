"""The gated delta rule, on the slots of `states.py`.

Each column of a head's matrix evolves alone. A warp keeps four of them in registers for the whole step: the lane
4 * phase + column has the phase's eighth of the rows. In a slot, a matrix is [four columns][row of the eighth][lane].
"""

from collections.abc import Sequence
from itertools import accumulate

from tvm import tirx

from precast.compiler.formats import round_up
from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.gpu.builder import SHARED_BYTES, Array, Builder, Pointer, Thread
from precast.compiler.kernels.gpu.functions import apply
from precast.compiler.kernels.gpu.primitives import WARP, divide, equal, exp, fma, real, select, square_root
from precast.compiler.kernels.gpu.states import Slots
from precast.compiler.kernels.layouts import StateLayout
from precast.models.ops.formulas import sigmoid, softplus

_PHASES, _WARP_COLUMNS = 8, 4
_ACROSS_PHASES = (4, 8, 16)
_TILE_TOKENS = 16
"""Prepared at once, by the warps side by side, ahead of the steps that must follow one another."""


def delta_rule(layout: StateLayout, decays: int, floor: float | None, tiled: bool) -> PrimFunc:
    """`decays` is how many a token has."""
    return _DeltaRule(layout, decays, floor, tiled).generate()


class _DeltaRule:
    """A prepared token is a line of shared memory: its query, key and decays, the block's values, and its strength."""

    def __init__(self, layout: StateLayout, decays: int, floor: float | None, tiled: bool) -> None:
        self.layout, self.floor, self.tiled, self.head_decays = layout, floor, tiled, decays // layout.value_heads
        self.builder = builder = Builder()
        tokens, heads = size("tokens"), layout.value_heads
        self.mixed = builder.tensor("mixed", (tokens, layout.channels), "float32")
        self.strengths = builder.tensor("strengths", (tokens, heads), "float32")
        self.decays = builder.tensor("decays", (tokens, decays), "float32")
        self.log_rates, self.decay_bias = builder.vector("log_rates", heads), builder.vector("decay_bias", decays)
        self.slots = Slots(builder, layout)
        self.outputs = builder.tensor("outputs", (tokens, heads * layout.value_size), "float32")

        self.rows = round_up(layout.key_size, _PHASES)
        self.lane_rows = self.rows // _PHASES
        self.query_at, self.key_at, self.decay_at, self.value_at, self.strength_at, self.line = accumulate(
            (self.rows, self.rows, self.rows, WARP, 4), initial=0
        )

    def generate(self) -> PrimFunc:
        builder, layout = self.builder, self.layout
        warps = min(-(-layout.value_size // _WARP_COLUMNS), WARP // _WARP_COLUMNS)
        blocks, tile = -(-layout.value_size // WARP), min(max(SHARED_BYTES // (4 * self.line), 1), _TILE_TOKENS)
        with (
            builder.launch(self.slots.sequences, layout.value_heads * blocks, warps=warps) as thread,
            self.slots.open(thread.x) as sequence,
        ):
            head, first_column = (
                builder.let(quotient(thread.y, blocks)),
                builder.let(remainder(thread.y, blocks) * WARP),
            )
            warp_column = builder.let(first_column + _WARP_COLUMNS * thread.warp)
            has_columns = warp_column < layout.value_size
            own = builder.let(
                layout.history_bytes + head * layout.matrix_bytes + 4 * (warp_column * self.rows + thread.lane)
            )
            lines, state = builder.shared(tile * self.line), builder.zeros(self.lane_rows)
            with builder.when(tirx.all(sequence.resumes, has_columns)):
                for row in range(self.lane_rows):
                    state[row] = (sequence.old + own).real(WARP * row)
            with builder.loop(pieces(sequence.count, tile)) as turn:
                first = builder.let(sequence.first_token + turn * tile)
                count = builder.let(smaller(sequence.count - turn * tile, tile))
                with builder.loop(pieces(count - thread.warp, warps)) as deal:
                    place = builder.let(deal * warps + thread.warp)
                    self.prepare(thread, lines, place * self.line, first + place, head, first_column)
                builder.barrier()
                with builder.when(has_columns), builder.loop(count) as place:
                    output = self.advance(thread, lines, place * self.line, state)
                    with builder.when(
                        tirx.all(thread.lane < _WARP_COLUMNS, warp_column + thread.lane < layout.value_size)
                    ):
                        row_start = ((first + place) * layout.value_heads + head) * layout.value_size
                        (self.outputs + 4 * (row_start + warp_column + thread.lane)).store(output)
                builder.barrier()
            with builder.when(tirx.all(sequence.saves, has_columns)):
                for row in range(self.lane_rows):
                    (sequence.new + own + 4 * WARP * row).store(state[row])
        return builder.finish()

    def prepare(self, thread: Thread, lines: Array, start: Expr, token: Expr, head: Expr, first_column: Expr) -> None:
        """One warp fills a token's line. Rows that pad the matrix get no query or key, and so stay zero."""
        builder, layout, key_size = self.builder, self.layout, self.layout.key_size
        mixed, side_width = (self.mixed + 4 * layout.channels * token).pin(), layout.key_heads * key_size
        served = layout.value_heads // layout.key_heads
        key_head = builder.let(remainder(head, layout.key_heads) if self.tiled else quotient(head, served))
        rows = [builder.let(thread.lane + first) for first in range(0, self.rows, WARP)]
        queries = self.normalized(thread, mixed + 4 * key_size * key_head, rows, key_size**-0.5)
        keys = self.normalized(thread, mixed + 4 * (side_width + key_size * key_head), rows, 1)
        decay = None
        for row, query, key in zip(rows, queries, keys, strict=True):
            if decay is None or self.head_decays > 1:
                decay = self.decay(token, head, smaller(row, self.head_decays - 1))
            with builder.when(row < self.rows):
                for at, value in ((self.query_at, query), (self.key_at, key), (self.decay_at, decay)):
                    lines[start + at + row] = value
        column = head * layout.value_size + smaller(first_column + thread.lane, layout.value_size - 1)
        lines[start + self.value_at + thread.lane] = mixed.real(2 * side_width + column)
        with builder.when(equal(thread.lane, 0)):
            lines[start + self.strength_at] = apply(
                builder, sigmoid, self.strengths.real(token * layout.value_heads + head)
            )

    def normalized(self, thread: Thread, source: Pointer, rows: Sequence[Expr], factor: float) -> list[Expr]:
        builder, key_size, squares = self.builder, self.layout.key_size, real(0)
        values = [builder.let(select(row < key_size, source.real(smaller(row, key_size - 1)), real(0))) for row in rows]
        for value in values:
            squares = fma(value, value, squares)
        squares = thread.across_lanes(squares, tirx.Add)
        # Zero times the sum turns an overflow into NaN, where dividing by it would give silent zeros.
        scale = builder.let(fma(squares, 0, divide(factor, square_root(squares + real(1e-6)))))
        return [value * scale for value in values]

    def decay(self, token: Expr, head: Expr, row: Expr) -> Expr:
        """Return what a row of the matrix is multiplied by."""
        builder, at = self.builder, head * self.head_decays + row
        x = builder.let(
            self.decays.real(token * (self.layout.value_heads * self.head_decays) + at) + self.decay_bias.real(at)
        )
        rate = builder.let(exp(self.log_rates.real(head)))
        if self.floor is None:
            return builder.let(exp(real(0) - rate * apply(builder, softplus, x)))
        return builder.let(exp(real(self.floor) * apply(builder, sigmoid, builder.let(rate * x))))

    def advance(self, thread: Thread, lines: Array, start: Expr, state: Array) -> Expr:
        """Take this lane's column through one token, and return its output."""
        builder = self.builder
        first_row = builder.let(start + (thread.lane >> 2) * self.lane_rows)
        keys = [lines[first_row + (self.key_at + row)] for row in range(self.lane_rows)]
        recalled = output = real(0)
        for row, key in enumerate(keys):
            state[row] *= (
                lines[first_row + (self.decay_at + row)] if self.head_decays > 1 else lines[start + self.decay_at]
            )
            recalled = builder.let(fma(key, state[row], recalled))
        recalled = thread.across_lanes(recalled, tirx.Add, _ACROSS_PHASES)
        value = lines[start + self.value_at + _WARP_COLUMNS * thread.warp + (thread.lane & 3)]
        change = builder.let((value - recalled) * lines[start + self.strength_at])
        for row, key in enumerate(keys):
            state[row] = fma(key, change, state[row])
            output = builder.let(fma(lines[first_row + (self.query_at + row)], state[row], output))
        return thread.across_lanes(output, tirx.Add, _ACROSS_PHASES)
