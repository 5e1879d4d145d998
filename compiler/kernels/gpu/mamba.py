"""Mamba-2's scan, in the loop nest of `recurrence.py`. The key is B, the query is C, and the value is x."""

from precast.compiler.kernels.builder import Expr, PrimFunc, quotient
from precast.compiler.kernels.gpu.builder import Array, Thread
from precast.compiler.kernels.gpu.primitives import equal, exp, fma, real
from precast.compiler.kernels.gpu.recurrence import Recurrence
from precast.compiler.kernels.layouts import StateLayout


def selective_scan(layout: StateLayout, groups: int) -> PrimFunc:
    return _SelectiveScan(layout, groups).generate()


class _SelectiveScan(Recurrence):
    """A line's factors are the decay, the time step and the skip."""

    def __init__(self, layout: StateLayout, groups: int) -> None:
        super().__init__(layout, factors=3)
        builder, self.groups = self.builder, groups
        self.channels = self.heads * self.columns + 2 * groups * self.rows
        self.mixed = builder.tensor("mixed", (self.tokens, self.channels), "float32")
        self.time_steps = builder.tensor("time_steps", (self.tokens, self.heads), "float32")
        self.log_rates, self.skips = (builder.vector(name, self.heads) for name in ("log_rates", "skips"))

    def prepare(self, thread: Thread, lines: Array, start: Expr, token: Expr, head: Expr, column: Expr) -> None:
        builder, rows = self.builder, self.rows_to_prepare(thread)
        mixed, group = (self.mixed + 4 * self.channels * token).pin(), quotient(head, self.heads // self.groups)
        for side, at in enumerate((self.key_at, self.query_at)):
            source = mixed + 4 * (self.heads * self.columns + (side * self.groups + group) * self.rows)
            for row, value in zip(rows, self.read_rows(source, rows), strict=True):
                with builder.when(row < self.padded_rows):
                    lines[start + at + row] = value
        lines[start + self.value_at + thread.lane] = mixed.real(column)
        with builder.when(equal(thread.lane, 0)):
            time_step = builder.let(self.time_steps.real(token * self.heads + head))
            decay = exp(real(0) - exp(self.log_rates.real(head)) * time_step)
            for at, factor in enumerate((decay, time_step, self.skips.real(head))):
                lines[start + self.factors_at + at] = factor

    def update(self, thread: Thread, lines: Array, start: Expr, state: Array) -> Expr:
        decay, time_step, skip = (lines[start + self.factors_at + at] for at in range(3))
        value = self.own_value(thread, lines, start)
        change = self.builder.let(value * time_step)
        for row, key in enumerate(self.own_rows(thread, lines, start + self.key_at)):
            state[row] = fma(key, change, state[row] * decay)
        return fma(value, skip, self.product(thread, self.own_rows(thread, lines, start + self.query_at), state))
