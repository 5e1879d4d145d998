"""The loop nest of a recurrence that keeps a matrix for each head, and takes tokens one by one.

A task is one head of one sequence. Its matrix lies in strips [rows][16 columns]. Columns never meet, so a few strips
stay in the L1 cache while a block of tokens passes over them. For one token and column, over the rows in order:

    S[i]   = fma(key[i], change, fma(S[i], decay[i], RESIDUE))
    output = fma(query[i], S[i], output)
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from precast.compiler.formats import LINE, round_up
from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index
from precast.compiler.kernels.cpu.functions import exp
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.primitives import FLOATS, LANES, constant, first_lanes, fma, like, select
from precast.compiler.kernels.cpu.states import Slots, Turn
from precast.compiler.kernels.layouts import StateLayout

BLOCK_TOKENS = 32

RESIDUE = 2.0**-64
"""What a state decays towards. On its way to zero it would turn subnormal, which is very slow on some processors."""

FORGOTTEN = -28.0
"""For the same reason, a decay below the exponential of this is zero."""


@dataclass(frozen=True)
class Strips:
    """Neighbouring strips of a matrix."""

    start: Pointer
    strip_bytes: int
    column: Expr
    """The first one's place among the columns of all heads."""
    counts: Sequence[int]
    """The columns in each."""

    def cells(self, row: Expr) -> list[Pointer]:
        return [self.start + (strip * self.strip_bytes + 4 * LANES * row) for strip in range(len(self.counts))]


class Recurrence(ABC):
    """A subclass declares its inputs, and `generate` the parameters after them."""

    def __init__(self, instructions: InstructionSet, layout: StateLayout) -> None:
        self.builder, self.layout, self.tokens = Builder(), layout, size("tokens")
        self.heads, self.rows, self.columns = layout.shape
        self.padded_rows = round_up(self.rows, LANES)
        self.tile_strips = min(max(instructions.attention_sums // 3, 1), 4)

    @abstractmethod
    def prepare(self, token: Expr, at: Expr) -> None:
        """Put in `factors` what all the columns need of the token that is number `at` in its block."""

    @abstractmethod
    def update(self, strips: Strips, token: Expr, at: Expr) -> list[Expr]:
        """Take one token into some strips, and return its outputs for them."""

    def generate(self, factors_a_token: int) -> PrimFunc:
        builder, strip_bytes = self.builder, 4 * LANES * self.padded_rows
        slots, width = Slots(builder, self.layout), self.heads * self.columns
        outputs = builder.tensor("outputs", (self.tokens, width), "float32")
        # Sequences vary fastest, so that the heads of a long one are spread over all threads.
        with builder.parallel(self.heads * slots.sequences) as task:
            self.head, turn = builder.let(quotient(task, slots.sequences)), slots.turn(remainder(task, slots.sequences))
            self.factors = builder.stack(4 * BLOCK_TOKENS * factors_a_token)
            matrix = self._open_matrix(turn)
            with builder.loop(pieces(turn.count, BLOCK_TOKENS)) as block:
                first = builder.let(turn.first + block * BLOCK_TOKENS)
                count = builder.let(smaller(turn.count - block * BLOCK_TOKENS, BLOCK_TOKENS))
                with builder.loop(count) as at:
                    self.prepare(first + at, at)
                for column, columns in builder.chunks(self.columns, self.tile_strips * LANES):
                    start = builder.pin(matrix + quotient(column, LANES) * strip_bytes)
                    counts = [min(columns - done, LANES) for done in range(0, columns, LANES)]
                    strips = Strips(start, strip_bytes, builder.let(self.head * self.columns + column), counts)
                    with builder.loop(count) as at:
                        destination = outputs + 4 * ((first + at) * width + strips.column)
                        for strip, total in enumerate(self.update(strips, first + at, at)):
                            (destination + 4 * LANES * strip).store(first_lanes(total, counts[strip]))
        return builder.finish()

    def decay_of(self, exponent: Expr) -> Expr:
        builder, exponent = self.builder, self.builder.let(exponent)
        return builder.let(select(exponent < like(FORGOTTEN, exponent), like(0.0, exponent), exp(builder, exponent)))

    def advance(
        self, strips: Strips, at: Expr, changes: Sequence[Expr], factors: Callable[[Expr], Sequence[Expr]]
    ) -> list[Expr]:
        """Pass over the rows, and return each strip's outputs. `factors` gives a row's query, key and decay."""
        builder = self.builder
        # The first token of a block fetches the next strips. Later ones would only crowd these out.
        ahead = builder.let(index(at < 1) * len(changes) * strips.strip_bytes)
        totals = [builder.register(constant(0)) for _ in changes]
        with builder.loop(self.rows) as row:
            query, key, decay = factors(row)
            for total, change, cell in zip(totals, changes, strips.cells(row), strict=True):
                (cell + ahead).prefetch()
                state = builder.let(fma(key, change, fma(cell.load(FLOATS), decay, RESIDUE)))
                cell.store(state)
                total.value = fma(query, state, total.value)
        return [total.value for total in totals]

    def _open_matrix(self, turn: Turn) -> Pointer:
        """Bring the head's matrix to where it will be left."""
        builder, matrix_bytes = self.builder, self.layout.entry_bytes
        offset = builder.let(self.head * matrix_bytes)
        with builder.when(turn.fresh > 0), builder.loop(matrix_bytes // LINE) as line:
            (turn.after + offset + line * LINE).store(constant(0))
        with builder.when(turn.moves > turn.fresh), builder.loop(matrix_bytes // LINE) as line:
            (turn.after + offset + line * LINE).store((turn.before + offset + line * LINE).load(FLOATS))
        return builder.pin(turn.after + offset)
