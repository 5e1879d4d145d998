"""Mamba-2's scan, in the loop nest of `recurrence.py`.

The key is B, the query is C, and the change is x times the time step. The output ends with fma(x, skip, output).
"""

from precast.compiler.kernels.builder import Expr, PrimFunc, quotient
from precast.compiler.kernels.cpu.functions import exp
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.primitives import LANES, fma, load_padded, multiply, negate, splat
from precast.compiler.kernels.cpu.recurrence import Recurrence, Strips
from precast.compiler.kernels.layouts import StateLayout


def selective_scan(instructions: InstructionSet, layout: StateLayout, groups: int) -> PrimFunc:
    return _SelectiveScan(instructions, layout, groups).generate(factors_a_token=1)


class _SelectiveScan(Recurrence):
    def __init__(self, instructions: InstructionSet, layout: StateLayout, groups: int) -> None:
        super().__init__(instructions, layout)
        builder, self.groups = self.builder, groups
        self.channels = self.heads * self.columns + 2 * groups * self.rows
        self.mixed = builder.tensor("mixed", (self.tokens, self.channels), "float32")
        self.time_steps = builder.tensor("time_steps", (self.tokens, self.heads), "float32")
        self.log_rates, self.skips = (builder.vector(name, self.heads) for name in ("log_rates", "skips"))

    def time_step(self, token: Expr) -> Expr:
        return (self.time_steps + 4 * (token * self.heads + self.head)).load("float32")

    def prepare(self, token: Expr, at: Expr) -> None:
        rate = exp(self.builder, (self.log_rates + 4 * self.head).load("float32"))
        (self.factors + 4 * at).store(self.decay_of(multiply(self.time_step(token), negate(rate))))

    def update(self, strips: Strips, token: Expr, at: Expr) -> list[Expr]:
        builder, mixed = self.builder, self.mixed + 4 * token * self.channels
        group = quotient(self.head, self.heads // self.groups)
        keys = builder.pin(mixed + 4 * (self.heads * self.columns + group * self.rows))
        queries, decay = keys + 4 * self.groups * self.rows, builder.let(splat((self.factors + 4 * at).load("float32")))

        def inputs() -> list[Expr]:
            first = mixed + 4 * strips.column
            return [load_padded(first + 4 * LANES * strip, count) for strip, count in enumerate(strips.counts)]

        def factors(row: Expr) -> list[Expr]:
            return [*(builder.let(splat((side + 4 * row).load("float32"))) for side in (queries, keys)), decay]

        time_step = self.time_step(token)
        totals = self.advance(strips, at, [builder.let(multiply(x, time_step)) for x in inputs()], factors)
        skip = (self.skips + 4 * self.head).load("float32")
        return [builder.let(fma(x, skip, total)) for x, total in zip(inputs(), totals, strict=True)]
