"""The gated delta rule, in the loop nest of `recurrence.py`. For one token and column:

    recalled = fma(key[i] * decay[i], S[i], recalled) in order, even and odd rows apart, and then their sum
    change   = (value - recalled) * strength

A sum of squares is taken as in `rows.py`.
"""

from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc, quotient, remainder
from precast.compiler.kernels.cpu.builder import Pointer
from precast.compiler.kernels.cpu.functions import apply, exp
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.primitives import (
    FLOATS,
    LANES,
    constant,
    divide,
    fma,
    fold,
    like,
    load_padded,
    multiply,
    negate,
    splat,
    square_root,
)
from precast.compiler.kernels.cpu.recurrence import Recurrence, Strips
from precast.compiler.kernels.layouts import StateLayout
from precast.models.ops.formulas import sigmoid, softplus

QUERIES, KEYS, DECAYS, DECAYED_KEYS = range(4)


def delta_rule(
    instructions: InstructionSet, layout: StateLayout, key_heads: int, decays: int, floor: float | None, tiled: bool
) -> PrimFunc:
    rule = _DeltaRule(instructions, layout, key_heads, decays, floor, tiled)
    return rule.generate(factors_a_token=4 * rule.padded_rows)


class _DeltaRule(Recurrence):
    def __init__(
        self,
        instructions: InstructionSet,
        layout: StateLayout,
        key_heads: int,
        decays: int,
        floor: float | None,
        tiled: bool,
    ) -> None:
        super().__init__(instructions, layout)
        self.key_heads, self.decay_count, self.floor, self.tiled = key_heads, decays, floor, tiled
        builder, self.channels = self.builder, 2 * key_heads * self.rows + self.heads * self.columns
        self.mixed = builder.tensor("mixed", (self.tokens, self.channels), "float32")
        self.strengths = builder.tensor("strengths", (self.tokens, self.heads), "float32")
        self.decays = builder.tensor("decays", (self.tokens, decays), "float32")
        self.log_rates = builder.vector("log_rates", self.heads)
        self.decay_bias = builder.vector("decay_bias", decays)

    def factor(self, at: Expr, kind: int, row: Expr) -> Pointer:
        return self.factors.at(4 * ((4 * at + kind) * self.padded_rows + row))

    def prepare(self, token: Expr, at: Expr) -> None:
        """Work out what a token multiplies each row by."""
        builder, key_size = self.builder, self.rows
        served = self.heads // self.key_heads
        key_head = remainder(self.head, self.key_heads) if self.tiled else quotient(self.head, served)
        queries = builder.pin(self.mixed + 4 * (token * self.channels + key_head * key_size))
        keys = queries + 4 * self.key_heads * key_size
        query_scale, key_scale = self.inverse_length(queries, key_size**-0.5), self.inverse_length(keys, 1.0)
        by_row = self.decay_count > self.heads
        rate = exp(builder, (self.log_rates + 4 * self.head).load("float32"))
        decay = None if by_row else splat(self.decay(token, rate, self.head, 1, 1))
        for row, count in builder.chunks(key_size, LANES):
            if by_row:
                decay = self.decay(token, rate, self.head * key_size + row, count, LANES)
            key = builder.let(multiply(load_padded(keys + 4 * row, count), key_scale))
            self.factor(at, QUERIES, row).store(multiply(load_padded(queries + 4 * row, count), query_scale))
            self.factor(at, KEYS, row).store(key)
            self.factor(at, DECAYS, row).store(decay)
            self.factor(at, DECAYED_KEYS, row).store(multiply(key, decay))

    def inverse_length(self, source: Pointer, scale: float) -> Expr:
        builder = self.builder
        squares = builder.register(constant(0))
        for start, count in builder.chunks(self.rows, LANES):
            values = load_padded(source + 4 * start, count)
            squares.value = fma(values, values, squares.value)
        total = fold(builder, squares.value, tirx.Add)
        # Zero times the total turns an overflow into NaN, where dividing by it would give silent zeros.
        return builder.let(fma(total, 0.0, divide(scale, square_root(total + like(1e-6, total)))))

    def decay(self, token: Expr, rate: Expr, first: Expr, count: int, lanes: int) -> Expr:
        builder, sources = self.builder, (self.decays + 4 * token * self.decay_count, self.decay_bias)
        inputs, bias = (load_padded(source + 4 * first, count, lanes=lanes) for source in sources)
        if self.floor is None:
            return self.decay_of(multiply(apply(builder, softplus, inputs + bias), negate(rate)))
        return self.decay_of(multiply(apply(builder, sigmoid, multiply(inputs + bias, rate)), self.floor))

    def update(self, strips: Strips, token: Expr, at: Expr) -> list[Expr]:
        builder, counts = self.builder, strips.counts

        def factor(kind: int, row: Expr) -> Expr:
            return builder.let(splat(self.factor(at, kind, row).load("float32")))

        halves = [[builder.register(constant(0)) for _ in counts] for _ in range(2)]
        for start, rows in builder.chunks(self.rows, 2):
            for offset in range(rows):
                key = factor(DECAYED_KEYS, start + offset)
                for total, cell in zip(halves[offset], strips.cells(start + offset), strict=True):
                    total.value = fma(key, cell.load(FLOATS), total.value)

        strength = apply(builder, sigmoid, (self.strengths + 4 * (token * self.heads + self.head)).load("float32"))
        values = self.mixed + 4 * (token * self.channels + 2 * self.key_heads * self.rows + strips.column)
        changes = [
            builder.let(multiply(load_padded(values + 4 * LANES * strip, count) - (even.value + odd.value), strength))
            for strip, (count, even, odd) in enumerate(zip(counts, *halves, strict=True))
        ]
        return self.advance(strips, at, changes, lambda row: [factor(kind, row) for kind in (QUERIES, KEYS, DECAYS)])
