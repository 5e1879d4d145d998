"""The gated delta rule, token by token.

A task is one value head of one sequence. Its matrix lies in strips [key size][16 values]. Columns never meet, so a few
strips stay in the L1 cache while a block of tokens passes over them. Order of operations, for one token and column:

    recalled = fma(key[i] * decay[i], S[i], recalled) in order, even and odd rows apart, and then their sum
    change   = (value - recalled) * strength
    S[i]     = fma(key[i], change, fma(S[i], decay[i], RESIDUE))
    output   = fma(query[i], S[i], output) over the rows in order

A sum of squares is taken as in `rows.py`.
"""

from tvm import tirx

from precast.compiler.formats import LINE, round_up
from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index
from precast.compiler.kernels.cpu.functions import apply, exp
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.primitives import (
    FLOATS,
    LANES,
    constant,
    divide,
    first_lanes,
    fma,
    fold,
    like,
    load_padded,
    multiply,
    negate,
    select,
    splat,
    square_root,
)
from precast.compiler.kernels.cpu.states import Slots, Turn
from precast.compiler.kernels.layouts import StateLayout
from precast.models.ops.formulas import sigmoid, softplus

BLOCK_TOKENS = 32

RESIDUE = 2.0**-64
"""What a state decays towards. On its way to zero it would turn subnormal, which is very slow on some processors."""

FORGOTTEN = -28.0
"""For the same reason, a decay below the exponential of this is zero."""

QUERIES, KEYS, DECAYS, DECAYED_KEYS = range(4)


def delta_rule(
    instructions: InstructionSet, layout: StateLayout, decays: int, floor: float | None, tiled: bool
) -> PrimFunc:
    return _Generator(instructions, layout, decays, floor, tiled).generate()


class _Generator:
    def __init__(
        self, instructions: InstructionSet, layout: StateLayout, decays: int, floor: float | None, tiled: bool
    ) -> None:
        self.layout, self.decay_count, self.floor, self.tiled = layout, decays, floor, tiled
        self.builder = builder = Builder()
        tokens, heads = size("tokens"), self.layout.value_heads
        self.mixed = builder.tensor("mixed", (tokens, self.layout.channels), "float32")
        self.strengths = builder.tensor("strengths", (tokens, heads), "float32")
        self.decays = builder.tensor("decays", (tokens, decays), "float32")
        self.log_rates = builder.vector("log_rates", heads)
        self.decay_bias = builder.vector("decay_bias", decays)
        self.slots = Slots(builder, self.layout)
        self.outputs = builder.tensor("outputs", (tokens, heads * self.layout.value_size), "float32")
        self.padded_keys = round_up(self.layout.key_size, LANES)
        self.strip_bytes = 4 * LANES * self.padded_keys
        self.tile_strips = min(max(instructions.attention_sums // 3, 1), 4)

    def generate(self) -> PrimFunc:
        builder, layout, sequences = self.builder, self.layout, self.slots.sequences
        # Sequences vary fastest, so that the heads of a long one are spread over all threads.
        with builder.parallel(layout.value_heads * sequences) as task:
            self.head, turn = builder.let(quotient(task, sequences)), self.slots.turn(remainder(task, sequences))
            self.factors = builder.stack(BLOCK_TOKENS * 4 * 4 * self.padded_keys)
            matrix = self.open_matrix(turn)
            with builder.loop(pieces(turn.count, BLOCK_TOKENS)) as block:
                first = builder.let(turn.first + block * BLOCK_TOKENS)
                count = builder.let(smaller(turn.count - block * BLOCK_TOKENS, BLOCK_TOKENS))
                with builder.loop(count) as at:
                    self.prepare(first + at, at)
                for column, width in builder.chunks(layout.value_size, self.tile_strips * LANES):
                    strips = builder.pin(matrix + quotient(column, LANES) * self.strip_bytes)
                    with builder.loop(count) as at:
                        self.update(strips, column, width, first + at, at)
        return builder.finish()

    def open_matrix(self, turn: Turn) -> Pointer:
        """Bring the head's matrix to where it will be left."""
        builder, layout = self.builder, self.layout
        offset = builder.let(layout.history_bytes + self.head * layout.matrix_bytes)
        with builder.when(turn.fresh > 0), builder.loop(layout.matrix_bytes // LINE) as line:
            (turn.after + offset + line * LINE).store(constant(0))
        with builder.when(turn.moves > turn.fresh), builder.loop(layout.matrix_bytes // LINE) as line:
            (turn.after + offset + line * LINE).store((turn.before + offset + line * LINE).load(FLOATS))
        return builder.pin(turn.after + offset)

    def factor(self, at: Expr, kind: int, row: Expr) -> Pointer:
        return self.factors.at(4 * ((4 * at + kind) * self.padded_keys + row))

    def prepare(self, token: Expr, at: Expr) -> None:
        """Work out what a token multiplies each row by."""
        builder, layout, key_size = self.builder, self.layout, self.layout.key_size
        served = layout.value_heads // layout.key_heads
        key_head = remainder(self.head, layout.key_heads) if self.tiled else quotient(self.head, served)
        queries = builder.pin(self.mixed + 4 * (token * layout.channels + key_head * key_size))
        keys = queries + 4 * layout.key_heads * key_size
        query_scale, key_scale = self.inverse_length(queries, key_size**-0.5), self.inverse_length(keys, 1.0)
        by_row = self.decay_count > layout.value_heads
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
        for start, count in builder.chunks(self.layout.key_size, LANES):
            values = load_padded(source + 4 * start, count)
            squares.value = fma(values, values, squares.value)
        total = fold(builder, squares.value, tirx.Add)
        # Zero times the total turns an overflow into NaN, where dividing by it would give silent zeros.
        return builder.let(fma(total, 0.0, divide(scale, square_root(total + like(1e-6, total)))))

    def decay(self, token: Expr, rate: Expr, first: Expr, count: int, lanes: int) -> Expr:
        builder, sources = self.builder, (self.decays + 4 * token * self.decay_count, self.decay_bias)
        inputs, bias = (load_padded(source + 4 * first, count, lanes=lanes) for source in sources)
        if self.floor is None:
            exponent = builder.let(multiply(apply(builder, softplus, inputs + bias), negate(rate)))
        else:
            exponent = builder.let(multiply(apply(builder, sigmoid, multiply(inputs + bias, rate)), self.floor))
        return builder.let(select(exponent < like(FORGOTTEN, exponent), like(0.0, exponent), exp(builder, exponent)))

    def update(self, strips: Pointer, column: Expr, width: int, token: Expr, at: Expr) -> None:
        """Take one token into the strips that hold `width` columns, and write its outputs for them."""
        builder, layout = self.builder, self.layout
        counts = [min(width - start, LANES) for start in range(0, width, LANES)]

        def cells(row: Expr) -> list[Pointer]:
            return [strips + (strip * self.strip_bytes + 4 * LANES * row) for strip in range(len(counts))]

        def factor(kind: int, row: Expr) -> Expr:
            return builder.let(splat(self.factor(at, kind, row).load("float32")))

        halves = [[builder.register(constant(0)) for _ in counts] for _ in range(2)]
        for start, rows in builder.chunks(layout.key_size, 2):
            for offset in range(rows):
                key = factor(DECAYED_KEYS, start + offset)
                for total, cell in zip(halves[offset], cells(start + offset), strict=True):
                    total.value = fma(key, cell.load(FLOATS), total.value)

        strength = apply(
            builder, sigmoid, (self.strengths + 4 * (token * layout.value_heads + self.head)).load("float32")
        )
        first = builder.let(self.head * layout.value_size + column)
        values = self.mixed + 4 * (token * layout.channels + 2 * layout.key_heads * layout.key_size + first)
        changes = [
            builder.let(multiply(load_padded(values + 4 * LANES * strip, count) - (even.value + odd.value), strength))
            for strip, (count, even, odd) in enumerate(zip(counts, *halves, strict=True))
        ]

        # The first token of a block fetches the next strips. Later ones would only crowd these out.
        ahead = builder.let(index(at < 1) * len(counts) * self.strip_bytes)
        totals = [builder.register(constant(0)) for _ in counts]
        with builder.loop(layout.key_size) as row:
            query, key, decay = (factor(kind, row) for kind in (QUERIES, KEYS, DECAYS))
            for total, change, cell in zip(totals, changes, cells(row), strict=True):
                (cell + ahead).prefetch()
                state = builder.let(fma(key, change, fma(cell.load(FLOATS), decay, RESIDUE)))
                cell.store(state)
                total.value = fma(query, state, total.value)
        outputs = self.outputs + 4 * (token * layout.value_heads * layout.value_size + first)
        for strip, (count, total) in enumerate(zip(counts, totals, strict=True)):
            (outputs + 4 * LANES * strip).store(first_lanes(total.value, count))
