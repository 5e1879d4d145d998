"""The host's half of sampling: what a program's `sample` must be told to pick one request's next token.

An order is a pure function of the request and its tokens so far.
"""

import struct
from array import array
from collections.abc import Callable
from hashlib import blake2b
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from precast.runtime.device.orders import PICK, WHOLE, Order, edits, share
from precast.runtime.errors import RequestError
from precast.runtime.request import Request
from precast.runtime.sampling.penalties import Penalties

_COLDEST = 1e-6
"""A temperature below this is greedy."""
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
    """Writes the orders of one request."""

    def __init__(
        self,
        request: Request,
        guide: Guide | None,
        vocabulary: int,
        token_bytes: Callable[[int], bytes],
        stop_tokens: tuple[int, ...] = (),
        suppress_tokens: tuple[int, ...] = (),
    ) -> None:
        sampling = request.sampling
        self._request, self._guide, self._vocabulary = request, guide, vocabulary
        self._stop_tokens, self._suppress_tokens = stop_tokens, suppress_tokens
        self._penalties = None
        if Penalties.needed(sampling):
            self._penalties = Penalties(sampling, len(request.prompt), vocabulary, token_bytes)
        self._greedy = sampling.temperature < _COLDEST
        inverse = 0.0 if self._greedy else 1 / sampling.temperature
        self._settings = (inverse, sampling.top_k, sampling.min_p, share(sampling.top_p), share(sampling.typical_p))

    def order(self, tokens: "array[int]") -> Order:
        """Ask for the token after `tokens`."""
        request, sampling = self._request, self._request.sampling
        changes = self._penalties.edits(tokens) if self._penalties else b""
        allowed, mask = self._guide.allowed() if self._guide else None, b""
        if allowed is not None:
            allowed = allowed[: self._vocabulary]
            if not allowed.any():
                raise RequestError("The constraint allows no token here. Check that its grammar can be completed.")
            mask = np.packbits(allowed, bitorder="little").tobytes().ljust(-(-self._vocabulary // 32) * 4, b"\0")
        banned = self._suppress_tokens
        if len(tokens) - len(request.prompt) < request.min_tokens:
            banned += self._stop_tokens + request.stop_token_ids
        if banned:
            changes += self._bans(banned, allowed)

        random, threshold = 0, WHOLE
        if not self._greedy:
            random = random_bits(request.seed, request.choice, len(tokens), _TOKEN_DRAW)
            if sampling.xtc_probability and sampling.xtc_threshold <= 0.5:
                chance = random_bits(request.seed, request.choice, len(tokens), _XTC_DRAW)
                threshold = share(sampling.xtc_threshold) if chance < sampling.xtc_probability * 2**64 else WHOLE
        return Order(PICK, *self._settings, threshold, random, changes, mask)

    def _bans(self, tokens: tuple[int, ...], allowed: NDArray[np.bool_] | None) -> bytes:
        """Rule out some tokens, unless that would leave none."""
        ids = np.array([token for token in set(tokens) if token < self._vocabulary], np.intp)
        left = self._vocabulary - len(ids) if allowed is None else np.count_nonzero(allowed) - allowed[ids].sum()
        return edits(ids, penalty=0) if left else b""
