"""The gated delta rule, in the loop nest of `recurrence.py`."""

from collections.abc import Sequence

from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc, quotient, remainder, smaller
from precast.compiler.kernels.gpu.builder import Array, Pointer, Thread
from precast.compiler.kernels.gpu.functions import apply
from precast.compiler.kernels.gpu.primitives import divide, equal, exp, fma, real, square_root
from precast.compiler.kernels.gpu.recurrence import Recurrence
from precast.compiler.kernels.layouts import StateLayout
from precast.models.ops.formulas import sigmoid, softplus


def delta_rule(layout: StateLayout, key_heads: int, decays: int, floor: float | None, tiled: bool) -> PrimFunc:
    """`decays` is how many a token has."""
    return _DeltaRule(layout, key_heads, decays, floor, tiled).generate()


class _DeltaRule(Recurrence):
    """A line's factors are the decay of each row, and then the strength."""

    def __init__(self, layout: StateLayout, key_heads: int, decays: int, floor: float | None, tiled: bool) -> None:
        super().__init__(layout, factors=1, by_row=True)
        self.key_heads, self.floor, self.tiled, self.head_decays = key_heads, floor, tiled, decays // self.heads
        self.decay_at, self.strength_at = self.factors_at, self.factors_at + self.padded_rows
        builder, self.channels = self.builder, 2 * key_heads * self.rows + self.heads * self.columns
        self.mixed = builder.tensor("mixed", (self.tokens, self.channels), "float32")
        self.strengths = builder.tensor("strengths", (self.tokens, self.heads), "float32")
        self.decays = builder.tensor("decays", (self.tokens, decays), "float32")
        self.log_rates, self.decay_bias = builder.vector("log_rates", self.heads), builder.vector("decay_bias", decays)

    def prepare(self, thread: Thread, lines: Array, start: Expr, token: Expr, head: Expr, column: Expr) -> None:
        builder, key_size, rows = self.builder, self.rows, self.rows_to_prepare(thread)
        mixed, side_width = (self.mixed + 4 * self.channels * token).pin(), self.key_heads * key_size
        served = self.heads // self.key_heads
        key_head = builder.let(remainder(head, self.key_heads) if self.tiled else quotient(head, served))
        queries = self.normalized(thread, mixed + 4 * key_size * key_head, rows, key_size**-0.5)
        keys = self.normalized(thread, mixed + 4 * (side_width + key_size * key_head), rows, 1)
        decay = None
        for row, query, key in zip(rows, queries, keys, strict=True):
            if decay is None or self.head_decays > 1:
                decay = self.decay(token, head, smaller(row, self.head_decays - 1))
            with builder.when(row < self.padded_rows):
                for at, value in ((self.query_at, query), (self.key_at, key), (self.decay_at, decay)):
                    lines[start + at + row] = value
        lines[start + self.value_at + thread.lane] = mixed.real(2 * side_width + column)
        with builder.when(equal(thread.lane, 0)):
            lines[start + self.strength_at] = apply(builder, sigmoid, self.strengths.real(token * self.heads + head))

    def normalized(self, thread: Thread, source: Pointer, rows: Sequence[Expr], factor: float) -> list[Expr]:
        builder, values, squares = self.builder, self.read_rows(source, rows), real(0)
        for value in values:
            squares = fma(value, value, squares)
        squares = thread.across_lanes(squares, tirx.Add)
        # Zero times the sum turns an overflow into NaN, where dividing by it would give silent zeros.
        scale = builder.let(fma(squares, 0, divide(factor, square_root(squares + real(1e-6)))))
        return [value * scale for value in values]

    def decay(self, token: Expr, head: Expr, row: Expr) -> Expr:
        """Return what a row of the matrix is multiplied by."""
        builder, at = self.builder, head * self.head_decays + row
        x = builder.let(self.decays.real(token * (self.heads * self.head_decays) + at) + self.decay_bias.real(at))
        rate = builder.let(exp(self.log_rates.real(head)))
        if self.floor is None:
            return builder.let(exp(real(0) - rate * apply(builder, softplus, x)))
        return builder.let(exp(real(self.floor) * apply(builder, sigmoid, builder.let(rate * x))))

    def update(self, thread: Thread, lines: Array, start: Expr, state: Array) -> Expr:
        if self.head_decays > 1:
            decays = self.own_rows(thread, lines, start + self.decay_at)
        else:
            decays = [lines[start + self.decay_at]] * self.lane_rows
        for row, decay in enumerate(decays):
            state[row] *= decay
        keys = self.own_rows(thread, lines, start + self.key_at)
        missed = self.own_value(thread, lines, start) - self.product(thread, keys, state)
        change = self.builder.let(missed * lines[start + self.strength_at])
        for row, key in enumerate(keys):
            state[row] = fma(key, change, state[row])
        return self.product(thread, self.own_rows(thread, lines, start + self.query_at), state)
