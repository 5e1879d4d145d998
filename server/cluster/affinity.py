"""Prefix-affinity routing: a request goes to the replica that caches most of its prompt, unless it is much busier."""

import functools
import itertools
from array import array
from collections import Counter, OrderedDict
from collections.abc import Mapping

from precast.runtime.cache.hashes import extend_hashes
from precast.runtime.request import Request
from precast.server.cluster.messages import Attempt

BLOCK_TOKENS = 16
BUSIER_BY_FACTOR, BUSIER_BY_REQUESTS = 1.5, 2
"""A replica is much busier once its load passes the idlest one's times the factor, plus the requests."""


class Affinity:
    """An estimate of each replica's cache, from the prompts sent there. An error costs time, and changes no answer."""

    def __init__(self) -> None:
        self._blocks: dict[str, OrderedDict[bytes, None]] = {}
        self._last_turn: dict[str, int] = {}
        self._turns = itertools.count(1)
        self._open: dict[Attempt, str] = {}

    def rank(self, attempt: Attempt, replicas: Mapping[str, int]) -> list[str]:
        """Return the replicas that may take an attempt, the best first."""
        self._open = {other: name for other, name in self._open.items() if not (other.ended or other is attempt)}
        reserved = {name for other, name in self._open.items() if other.alone}
        free, loads = [name for name in replicas if name not in reserved], Counter(self._open.values())
        most_load = min((loads[name] for name in free), default=0) * BUSIER_BY_FACTOR + BUSIER_BY_REQUESTS
        blocks = [] if attempt.alone else _blocks_of(attempt)

        def order(name: str) -> tuple[int, int, int]:
            held = self._blocks.get(name, ()) if loads[name] <= most_load else ()
            matched = next((at for at, block in enumerate(blocks) if block not in held), len(blocks))
            return -matched, loads[name], self._last_turn.get(name, 0)

        return sorted(free, key=order)

    def record(self, attempt: Attempt, name: str, replicas: Mapping[str, int]) -> None:
        """Note where an attempt goes. `replicas` gives the tokens that each one's cache holds."""
        self._open[attempt] = name
        self._last_turn[name] = next(self._turns)
        held = self._blocks.setdefault(name, OrderedDict())
        # As in the cache, the end of a prompt is forgotten before its start.
        for block in reversed(_blocks_of(attempt)):
            held[block] = None
            held.move_to_end(block)
        while len(held) * BLOCK_TOKENS > replicas.get(name, 0):
            held.popitem(last=False)
        for gone in self._blocks.keys() - replicas.keys():
            del self._blocks[gone], self._last_turn[gone]


@functools.lru_cache(maxsize=64)
def _blocks_of(attempt: Attempt) -> list[bytes]:
    """Return the hashes of a prompt's blocks. They are cached, since routing one attempt asks three times."""
    blocks: list[bytes] = []
    if isinstance(request := attempt.work, Request):
        extend_hashes(blocks, request, array("i", request.prompt), BLOCK_TOKENS, len(request.prompt))
    return blocks
