"""Picks a token: a pure function of the logits, the tokens so far and the seed.

It gives the same bits on every processor. Floats meet only in exactly rounded operations and in the
program's own `exp`. Probabilities become fixed-point integers before they are added, so the order of a
sum cannot matter, and no result depends on how a sort orders equal keys.
"""

import struct
from array import array
from collections.abc import Callable
from hashlib import blake2b
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from precast.runtime.device.arrays import Floats
from precast.runtime.device.logits import Row
from precast.runtime.errors import RequestError
from precast.runtime.request import Request, Sampling
from precast.runtime.sampling.penalties import Penalties

Weights = NDArray[np.int64]
Indices = NDArray[np.intp]

_ONE = np.float32(2**40)
"""The weight of the likeliest token. Eight million such weights fit in 63 bits."""
_LOWEST_SCORE = np.float32(-100)
_COLDEST = 1e-6
"""A temperature below this is greedy."""
_RADII = (2.0, 5.0, 8.0, 11.0, 14.0, np.inf)
_BLOCK = 512
_TOKEN_DRAW, _XTC_DRAW = 0, 1


def random_bits(seed: int, choice: int, position: int, draw: int) -> int:
    """Return 64 random bits. There is no state, so a request can resume anywhere."""
    counter = struct.pack("<4Q", seed % 2**64, choice, position, draw)
    return int.from_bytes(blake2b(counter, digest_size=8).digest(), "little")


class Guide(Protocol):
    """The state of a `Constraint` part-way through one answer."""

    def allowed(self) -> NDArray[np.bool_] | None:
        """Return a flag for each token of the tokenizer, or None where any may come next."""

    def advance(self, token: int) -> None:
        """Take note of the token that was picked."""


class Sampler:
    """Picks the tokens of one request."""

    def __init__(
        self,
        request: Request,
        guide: Guide | None,
        exp: Callable[[Floats], Floats],
        token_bytes: Callable[[int], bytes],
        stop_tokens: tuple[int, ...] = (),
        suppress_tokens: tuple[int, ...] = (),
    ) -> None:
        self._request = request
        self._guide = guide
        self._exp = exp
        self._stop_tokens = stop_tokens
        self._suppress_tokens = suppress_tokens
        self._penalties = None
        if Penalties.needed(request.sampling):
            self._penalties = Penalties(request.sampling, len(request.prompt), token_bytes)
        self.top_k = 0
        """How many of the largest logits decide a pick, or 0 where any of them may."""
        if not (self._penalties or guide or suppress_tokens or request.min_tokens):
            self.top_k = 1 if request.sampling.temperature < _COLDEST else max(request.sampling.top_k, 0)

    def sample(self, row: Row, tokens: "array[int]") -> int:
        """Pick the token after `tokens`. In order of id, the top k give the very draw that the whole row would."""
        ids, logits, best = row.shortlist(self.top_k)
        index = self.pick(logits, best, tokens)
        return index if ids is None else int(ids[index])

    def pick(self, logits: Floats, best: int, tokens: "array[int]") -> int:
        """Pick the token after `tokens` from finite logits, of which `best` is the first largest. Overwrites them."""
        if self._penalties:
            self._penalties.apply(logits, tokens)
        if self._guide:
            allowed = self._guide.allowed()
            if allowed is not None:
                np.copyto(logits, -np.inf, where=~allowed[: len(logits)])
        request, banned = self._request, self._suppress_tokens
        if len(tokens) - len(request.prompt) < request.min_tokens:
            banned += self._stop_tokens + request.stop_token_ids
        if banned:
            _ban(logits, banned)
        if self._penalties or self._guide or banned:
            best = int(logits.argmax())
            if logits[best] == -np.inf:
                raise RequestError("The constraint allows no token here. Check that its grammar can be completed.")
        if request.sampling.temperature < _COLDEST:
            return best

        def bits(draw: int) -> int:
            return random_bits(request.seed, request.choice, len(tokens), draw)

        exclude = request.sampling.xtc_probability > 0 and bits(_XTC_DRAW) < request.sampling.xtc_probability * 2**64
        ids, weights = candidates(logits, best, request.sampling, self._exp, exclude)
        index = _draw(weights, bits(_TOKEN_DRAW))
        return index if ids is None else int(ids[index])


def _ban(logits: Floats, tokens: tuple[int, ...]) -> None:
    """Rule out some tokens, unless that would leave none."""
    ids = np.array(tokens, np.intp)
    ids = ids[ids < len(logits)]
    before, logits[ids] = logits[ids], -np.inf
    if logits.max() == -np.inf:
        logits[ids] = before


def candidates(
    logits: Floats, best: int, sampling: Sampling, exp: Callable[[Floats], Floats], exclude_top: bool
) -> tuple[Indices | None, Weights]:
    """Return the ids that pass the filters, in order or None for all, with weights in proportion to their odds."""
    top = logits[best]
    ids = None
    if 0 < sampling.top_k < len(logits):
        ids = _largest(logits, sampling.top_k)
    elif sampling.min_p > 0 and sampling.top_p == 1:
        # Only to save time: a token this far down cannot pass min_p, by a margin wider than any rounding.
        exponent = int(np.frexp(sampling.min_p)[1])
        ids = np.flatnonzero(logits >= np.float32(float(top) - (3 - exponent) * 0.7 * sampling.temperature))
    scores = logits if ids is None else logits[ids]
    with np.errstate(over="ignore"):
        scores -= top
        scores *= np.float32(1 / sampling.temperature)
    odds = exp(scores) * _ONE
    weights = odds.astype(np.int64)

    def keep(kept: Indices) -> None:
        nonlocal ids, scores, odds, weights
        ids = kept if ids is None else ids[kept]
        scores, odds, weights = scores[kept], odds[kept], weights[kept]

    if sampling.top_p < 1:
        keep(_nearest(-scores, weights, sampling.top_p))
    if sampling.min_p > 0:
        keep(np.flatnonzero(odds >= np.float32(sampling.min_p) * odds.max()))
    if sampling.typical_p < 1:
        # |-log p - entropy| is |score - mean score|: the normalizer, and with it every logarithm, cancels.
        scores = np.maximum(scores, _LOWEST_SCORE)
        mean = int((odds * scores).astype(np.int64).sum()) / int(weights.sum())
        keep(_nearest(np.abs(scores - np.float32(mean)), weights, sampling.typical_p))
    if exclude_top and sampling.xtc_threshold <= 0.5:
        likely = np.flatnonzero(weights >= max(1, int(sampling.xtc_threshold * int(weights.sum()))))
        if len(likely) > 1:
            weights[np.delete(likely, weights[likely].argmin())] = 0
    return ids, weights


def _largest(logits: Floats, count: int) -> Indices:
    """Return the ids of the `count` largest logits in order of id, with a tie going to the lower id."""
    # The maxima of `width` columns are distinct tokens, so the count-th largest of them is a cheap lower bound.
    width = min(len(logits), max(1024, 4 * count))
    maxima = logits[: len(logits) // width * width].reshape(-1, width).max(axis=0)
    bound = max(np.partition(maxima, -count)[-count], np.finfo(np.float32).min)
    ids = np.flatnonzero(logits >= bound)
    if len(ids) <= count:
        return ids
    values = logits[ids]
    least = np.partition(values, -count)[-count]
    kept = values > least
    kept[np.flatnonzero(values == least)[: count - np.count_nonzero(kept)]] = True
    return ids.compress(kept)


def _nearest(distances: Floats, weights: Weights, share: float) -> Indices:
    """Return the indices within the least distance that takes in `share` of the weight."""
    total = int(weights.sum())
    target = min(total, max(1, int(share * total)))
    # Widening circles spare us a sort of the whole vocabulary.
    for radius in _RADII:
        near = np.flatnonzero(distances <= radius)
        near_weights = weights[near]
        if near_weights.sum() >= target:
            break
    near_distances = distances[near]
    order = np.argsort(near_distances)
    edge = near_distances[order[np.searchsorted(np.cumsum(near_weights[order]), target)]]
    kept: Indices = near[near_distances <= edge]
    return kept


def _draw(weights: Weights, bits: int) -> int:
    """Return an index, each with a chance in proportion to its weight."""
    # A running sum of blocks, then of one block: that of a whole vocabulary is slow.
    ends = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum()
    target = bits * int(ends[-1]) >> 64
    block = int(ends.searchsorted(target, "right"))
    inside = weights[block * _BLOCK : (block + 1) * _BLOCK].cumsum()
    return block * _BLOCK + int(inside.searchsorted(target - int(ends[block] - inside[-1]), "right"))
