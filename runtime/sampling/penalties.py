"""Changes to single logits: `logit_bias`, and the penalties on repeating what came before."""

from array import array
from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from precast.runtime.device.arrays import Floats
from precast.runtime.request import Sampling

_LARGEST_LOGIT = 1e30
_DRY_LONGEST_EXCESS = 64
"""DRY stops counting this many tokens past its allowed length."""


class Penalties:
    """Its counts only save time: they follow from the tokens, however those came to be."""

    def __init__(self, sampling: Sampling, prompt_tokens: int, token_bytes: Callable[[int], bytes]) -> None:
        self._sampling = sampling
        self._prompt_tokens = prompt_tokens
        self._token_bytes = token_bytes
        self._biased = np.array(list(sampling.logit_bias), np.intp)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float64)
        self._breakers = [text.encode(errors="surrogatepass") for text in sampling.dry_sequence_breakers]
        self._counted = 0
        self._seen: set[int] = set()
        self._answer: Counter[int] = Counter()
        self._unbroken = 0
        self._tail = b""

    @staticmethod
    def needed(sampling: Sampling) -> bool:
        return bool(
            sampling.logit_bias
            or sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.dry_multiplier
        )

    def apply(self, logits: Floats, tokens: "array[int]") -> None:
        sampling = self._sampling
        self._count(tokens)
        if sampling.logit_bias:
            _store(logits, self._biased, logits[self._biased] + self._biases)
        if sampling.repetition_penalty != 1:
            ids = np.fromiter(self._seen, np.intp, len(self._seen))
            values = logits[ids].astype(np.float64)
            penalty = sampling.repetition_penalty
            _store(logits, ids, np.where(values < 0, values * penalty, values / penalty))
        if sampling.presence_penalty or sampling.frequency_penalty:
            ids = np.fromiter(self._answer, np.intp, len(self._answer))
            counts = np.fromiter(self._answer.values(), np.float64, len(ids))
            _store(logits, ids, logits[ids] - (counts * sampling.frequency_penalty + sampling.presence_penalty))
        if sampling.dry_multiplier and (penalties := self._dry(tokens)):
            ids = np.fromiter(penalties, np.intp, len(penalties))
            _store(logits, ids, logits[ids] - np.fromiter(penalties.values(), np.float64, len(ids)))

    def _count(self, tokens: "array[int]") -> None:
        self._seen.update(tokens[self._counted :])
        self._answer.update(tokens[max(self._counted, self._prompt_tokens) :])
        if self._sampling.dry_multiplier:
            longest = max(map(len, self._breakers), default=0)
            # No repeat that counts reaches further back than this, and no breaker that would cut one.
            reach = self._sampling.dry_allowed_length + _DRY_LONGEST_EXCESS + longest
            for token in tokens[max(self._counted, len(tokens) - reach) :]:
                text = self._tail + self._token_bytes(token)
                ends_here = (text.find(each, max(0, len(self._tail) - len(each) + 1)) >= 0 for each in self._breakers)
                self._unbroken = 0 if any(ends_here) else self._unbroken + 1
                self._tail = text[max(0, len(text) - longest) :]
        self._counted = len(tokens)

    def _dry(self, tokens: "array[int]") -> dict[int, float]:
        """Penalize each token that would lengthen a repeat, by `multiplier * base ** (length - allowed_length)`."""
        sampling = self._sampling
        window = len(tokens) if sampling.dry_penalty_last_n < 0 else min(len(tokens), sampling.dry_penalty_last_n)
        longest = min(self._unbroken, window, sampling.dry_allowed_length + _DRY_LONGEST_EXCESS)
        if longest < sampling.dry_allowed_length:
            return {}
        history = np.array(tokens[len(tokens) - window :], np.int32)
        penalties: dict[int, float] = {}
        penalty = float(sampling.dry_multiplier)
        # The positions that follow an earlier copy of the last `length` tokens.
        followers = np.flatnonzero(history[:-1] == history[-1]) + 1
        for length in range(1, longest + 1):
            followers = followers[followers >= length]
            followers = followers[history[followers - length] == history[-length]]
            if not len(followers):
                break
            if length >= sampling.dry_allowed_length:
                penalties.update(dict.fromkeys(np.unique(history[followers]).tolist(), penalty))
                # Multiplied out, because `pow` rounds differently from one C library to the next.
                penalty *= sampling.dry_base
        return {
            token: penalty
            for token, penalty in penalties.items()
            if not any(breaker in self._token_bytes(token) for breaker in self._breakers)
        }


def _store(logits: Floats, ids: NDArray[np.intp], values: NDArray[np.floating]) -> None:
    logits[ids] = np.minimum(np.maximum(values, -_LARGEST_LOGIT), _LARGEST_LOGIT)
