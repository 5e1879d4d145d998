"""Changes to single logits: `logit_bias`, and the penalties on repeating what came before."""

import re
from array import array
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from precast.runtime.device.orders import edits
from precast.runtime.request import Sampling

_LARGEST_PENALTY = 1e31
"""It fits a float32, and takes any logit to the lowest that the sampler has."""
_DRY_LONGEST_EXCESS = 64
"""DRY stops counting this many tokens past its allowed length."""

_breaking: WeakValueDictionary[object, NDArray[np.int8]] = WeakValueDictionary()
"""By breakers and vocabulary: 1 for a token that holds one, 0 for another, and -1 until that is needed."""


class Penalties:
    """Its counts only save time: they follow from the tokens, however those came to be."""

    def __init__(
        self, sampling: Sampling, prompt_tokens: int, vocabulary: int, token_bytes: Callable[[int], bytes]
    ) -> None:
        self._sampling, self._vocabulary = sampling, vocabulary
        self._prompt_tokens = prompt_tokens
        self._counted = 0
        self._seen: NDArray[np.bool_] | None = None
        self._answer: Counter[int] = Counter()
        self._dry = _Dry(sampling, vocabulary, token_bytes) if sampling.dry_multiplier else None

    @staticmethod
    def needed(sampling: Sampling) -> bool:
        return bool(
            sampling.logit_bias
            or sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.dry_multiplier
        )

    def edits(self, tokens: "array[int]") -> bytes:
        sampling, changes = self._sampling, b""
        if sampling.logit_bias:
            changes += edits(sampling.biases[0], addends=sampling.biases[1])
        if 0 <= sampling.repeat_last_n < len(tokens):
            # A token leaves the window with each step, so it is counted afresh.
            self._counted, self._seen, self._answer = len(tokens) - sampling.repeat_last_n, None, Counter()
        if sampling.repetition_penalty != 1:
            if self._seen is None:
                self._seen = np.zeros(self._vocabulary, np.bool_)
            self._seen[np.asarray(tokens[self._counted :])] = True
            changes += edits(np.flatnonzero(self._seen), penalty=sampling.repetition_penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._answer.update(tokens[max(self._counted, self._prompt_tokens) :])
            ids = np.fromiter(self._answer, np.intp, len(self._answer))
            counts = np.fromiter(self._answer.values(), np.float64, len(ids))
            changes += edits(ids, addends=-(counts * sampling.frequency_penalty + sampling.presence_penalty))
        if self._dry:
            changes += self._dry.edits(tokens)
        self._counted = len(tokens)
        return changes


class _Dry:
    """Penalizes each token that would lengthen a repeat, by `multiplier * base ** (length - allowed_length)`.

    Each new token costs one pass over the history, however long the repeats are.
    """

    def __init__(self, sampling: Sampling, vocabulary: int, token_bytes: Callable[[int], bytes]) -> None:
        self._sampling, self._vocabulary = sampling, vocabulary
        self._token_bytes = token_bytes
        self._breakers = tuple(text.encode(errors="surrogatepass") for text in sampling.dry_sequence_breakers)
        self._any_breaker = re.compile(b"|".join(map(re.escape, self._breakers)) or b"(?!)")
        self._breaking: NDArray[np.int8] | None = None
        self._longest = sampling.dry_allowed_length + _DRY_LONGEST_EXCESS
        # Multiplied out, because `pow` rounds differently from one C library to the next.
        self._penalties = np.cumprod([float(sampling.dry_multiplier), *[sampling.dry_base] * _DRY_LONGEST_EXCESS])
        self._repeats = np.zeros(0, np.int16)
        """For each distance, how many of the last tokens are the same as those that far before them."""

    def edits(self, tokens: "array[int]") -> bytes:
        allowed, last_n = self._sampling.dry_allowed_length, self._sampling.dry_penalty_last_n
        window = len(tokens) if last_n < 0 else min(len(tokens), last_n)
        recent = np.array(tokens, np.int32)[::-1].copy()
        if len(self._repeats):
            self._repeats = _measure(recent, self._repeats, self._longest)
        else:
            self._repeats = _measure_prompt(recent.tobytes(), self._longest)
        distances = np.flatnonzero(self._repeats[:window] >= allowed)
        if not len(distances):
            return b""
        lengths = np.minimum(self._repeats[distances], window - distances)
        lengths = np.minimum(lengths, self._unbroken(tokens, int(lengths.max())))
        longest = np.zeros(self._vocabulary, np.int16)
        np.maximum.at(longest, recent[distances - 1], lengths.astype(np.int16))
        ids = np.flatnonzero(longest >= allowed)
        if self._breaking is None:
            key = (self._breakers, self._token_bytes, self._vocabulary)
            self._breaking = _breaking.setdefault(key, np.full(self._vocabulary, -1, np.int8))
        for token in ids[self._breaking[ids] < 0].tolist():
            self._breaking[token] = bool(self._any_breaker.search(self._token_bytes(token)))
        ids = ids[self._breaking[ids] == 0]
        return edits(ids, addends=-np.minimum(self._penalties[longest[ids] - allowed], _LARGEST_PENALTY))

    def _unbroken(self, tokens: "array[int]", most: int) -> int:
        """Count the last tokens, up to `most`, that follow the one in which a breaker last ended."""
        reach = most + max(map(len, self._breakers), default=0)
        pieces = [self._token_bytes(token) for token in tokens[-reach:]]
        text = b"".join(pieces)
        ends = [at + len(breaker) for breaker in self._breakers if (at := text.rfind(breaker)) >= 0]
        if not ends:
            return most
        ends_of_tokens = np.cumsum(list(map(len, pieces)))
        return min(most, len(pieces) - 1 - int(ends_of_tokens.searchsorted(max(ends))))


@lru_cache(maxsize=1)
def _measure_prompt(recent: bytes, longest: int) -> NDArray[np.int16]:
    """It may take a pass for each token of the longest repeat, so the choices of a call share it."""
    return _measure(np.frombuffer(recent, np.int32), np.zeros(0, np.int16), longest)


def _measure(recent: NDArray[np.int32], known: NDArray[np.int16], longest: int) -> NDArray[np.int16]:
    """Return the repeats of a history, which is given newest first, from those `known` when it was shorter."""
    size = len(recent)
    repeats, same = np.zeros(size, np.int16), np.ones(size, np.bool_)
    same[0] = False
    for back in range(min(size - len(known), longest)):
        same[size - back :] = False
        same[: size - back] &= recent[back:] == recent[back]
        if not same.any():
            break
        repeats += same
    repeats[: len(known)] += known * same[: len(known)]
    return np.minimum(repeats, longest)
