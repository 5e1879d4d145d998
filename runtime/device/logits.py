"""One position's logits as the engine uses them, whether they are in this machine's memory or on a GPU."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from precast.runtime.device.arrays import Floats, Ints
from precast.runtime.request import Logprob

Reporter = Callable[[int, int | None], Logprob]
"""Gives a token's logprob, with some number of the likeliest alternatives."""


class Row(Protocol):
    """Only ids within the vocabulary are ever ranked or picked."""

    finite: bool
    best: int

    def reporter(self) -> Reporter:
        """Ask before sampling, which may overwrite the logits."""

    def shortlist(self, top_k: int) -> tuple[Ints | None, Floats, int]:
        """Return ids in order, or None for all, with their logits and the index of the first largest.

        They include the `top_k` likeliest, or all tokens where that is 0.
        """


def row_of(program: Any, logits: Any, index: int, vocabulary: int, ranks: int = 1) -> Row:
    """Take a row of what a program's `head` returned. At most `ranks` of its likeliest tokens will be asked for."""
    if isinstance(logits, np.ndarray):
        return _HostRow(program, logits[index], vocabulary)
    row: Row = logits.row(index, vocabulary, ranks)
    return row


class _HostRow:
    """A row that a `CpuProgram` gave."""

    __slots__ = ("_logits", "_program", "_vocabulary", "best", "finite")

    def __init__(self, program: Any, logits: Floats, vocabulary: int) -> None:
        self._program, self._logits, self._vocabulary = program, logits, vocabulary
        best = int(logits.argmax())
        # Both searches stop at a NaN.
        self.finite = -math.inf < logits.item(logits.argmin()) <= logits.item(best) < math.inf
        self.best = best if best < vocabulary else int(logits[:vocabulary].argmax())

    def reporter(self) -> Reporter:
        logprobs, vocabulary = self._program.log_softmax(self._logits[None]), self._vocabulary

        def report(token: int, alternatives: int | None) -> Logprob:
            row, ranked = logprobs[0], logprobs
            if not alternatives:
                return Logprob(float(row[token]))
            if len(row) > vocabulary:
                ranked = logprobs.copy()
                ranked[0, vocabulary:] = -np.inf
            top = self._program.top_k(ranked, min(alternatives, vocabulary))[0]
            return Logprob(float(row[token]), tuple(zip(top.tolist(), row[top].tolist(), strict=True)))

        return report

    def shortlist(self, top_k: int) -> tuple[None, Floats, int]:
        logits = self._logits
        return None, logits[: self._vocabulary] if len(logits) > self._vocabulary else logits, self.best
