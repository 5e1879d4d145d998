"""Cutting the sequences of a step into tasks."""

from precast.compiler.kernels.builder import Expr, pieces
from precast.compiler.kernels.cpu.builder import Pointer, index


class Runs:
    """Runs of up to `length` rows, each within one sequence. A token has `rows_a_token` rows."""

    def __init__(self, starts: Pointer, sequences: Expr, length: Expr, rows_a_token: int = 1) -> None:
        self.starts, self.sequences, self.length, self.rows_a_token = starts, sequences, length, rows_a_token
        count = starts.builder.register(index(0))
        with starts.builder.loop(sequences) as sequence:
            count.value += self._count_in(sequence)
        self.count = count.value

    def first_row(self, sequence: Expr) -> Expr:
        return self.starts.integer(sequence) * self.rows_a_token

    def find(self, run: Expr) -> tuple[Expr, Expr]:
        """Return the sequence and the first row of a run."""
        builder = self.starts.builder
        left, found, first = builder.register(index(run)), builder.register(index(0)), builder.register(index(0))
        with builder.loop(self.sequences) as sequence, builder.when(left.value >= 0):
            found.value, first.value = sequence, self.first_row(sequence) + left.value * self.length
            left.value -= self._count_in(sequence)
        return found.value, first.value

    def _count_in(self, sequence: Expr) -> Expr:
        return pieces(self.first_row(sequence + 1) - self.first_row(sequence), self.length)
