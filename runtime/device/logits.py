"""Logprobs from what a program's `head` returned, whether that is in this machine's memory or on a GPU."""

from typing import Any

import numpy as np

from precast.runtime.device.arrays import Ints
from precast.runtime.request import Logprob


def report(program: Any, logits: Any, row: int, pick: Ints, alternatives: int | None, vocabulary: int) -> Logprob:
    """Report the token that `sample` gave for a row, with some of the likeliest. Only the vocabulary's are ranked."""
    alternatives = min(alternatives or 0, vocabulary)
    if not isinstance(logits, np.ndarray):
        found: Logprob = logits.logprob(row, pick, alternatives, vocabulary)
        return found
    logprobs = program.log_softmax(logits[row : row + 1])
    value = float(logprobs[0, pick[0]])
    if not alternatives:
        return Logprob(value)
    logprobs[0, vocabulary:] = -np.inf
    top = program.top_k(logprobs, alternatives)[0]
    return Logprob(value, tuple(zip(top.tolist(), logprobs[0, top].tolist(), strict=True)))
