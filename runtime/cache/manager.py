"""The interface that each kind of cache group implements."""

import sys
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from precast.runtime.cache.pool import PagePool
from precast.runtime.cache.sequence import Chunk, Sequence
from precast.runtime.device.arrays import Ints


class Match(NamedTuple):
    """Counts of a waiting sequence's first pages."""

    hits: int
    """Those after which every group can resume."""
    known: int
    """Those whose text the cache has seen."""
    reach: int
    """Those that could come from the cache at best."""


@dataclass(eq=False, kw_only=True)
class Manager(ABC):
    """What some groups cost, and who holds which of their pages. It makes no device call.

    Groups of one kind and window share a manager, a draft model's included. Each has a pool of its own on the device,
    in which a sequence holds the same page numbers. `cache_pages` is the whole cache's tokens, in pages.
    """

    page_tokens: int
    page_bytes: int
    """Summed over its groups."""
    window: int | None
    step_tokens: int
    pages: int = 0
    """What the memory fit gave it, not counting the scratch page."""
    prefixes: PagePool = field(init=False, repr=False)
    """The pool with a page for every position of every cached text, once there is a `Cache`."""

    inputs: ClassVar[tuple[str, ...]]
    """The names of the parameters of `step` that `indices` fills, less the number of the group."""
    contents: ClassVar[str] = "keys and values"
    """What messages call its memory."""
    paged: ClassVar[bool] = True
    """Whether its pages hold tokens, rather than a whole sequence each."""
    can_rewind: ClassVar[bool] = True
    """Whether a rejected draft token can be taken back. If not, its whole chunk is."""
    takes_leftovers: ClassVar[bool] = False
    """Whether it gets more pages from the memory that is left in the end."""

    def least_bytes(self, cache_pages: int) -> int:
        """Return the memory that it cannot do without."""
        return self.sized(cache_pages).pages * self.page_bytes

    def wanted_bytes(self, cache_pages: int, sequences: int) -> int:
        """Return the further memory that it claims for so many running sequences, even from a default cache's size."""
        return 0

    def sized(self, cache_pages: int, further_bytes: int = 0) -> Self:
        """Return a manager with the pages for such a cache."""
        return replace(self, pages=cache_pages)

    @property
    def most_sequences(self) -> int:
        return sys.maxsize

    def describe(self, sequences: int) -> list[str]:
        """Return its lines of the start-up message."""
        return []

    @cached_property
    def pool(self) -> PagePool:
        return PagePool(self.pages)

    @abstractmethod
    def needed(self, hits: int) -> range:
        """Return which of a sequence's pages it must find here, to go on after so many. They are the last ones."""

    @abstractmethod
    def expect(self, sequence: Sequence, match: Match) -> bool:
        """Tell whether a running sequence will cache more of a waiting one's start, and arrange that if need be."""

    @abstractmethod
    def cost(self, sequence: Sequence, match: Match) -> int:
        """Count the pages that must be available for a sequence to start."""

    @abstractmethod
    def start(self, sequence: Sequence, match: Match) -> None:
        """Hold what a sequence resumes from, and what it needs to run. What the pool lacks comes by `restore`."""

    @abstractmethod
    def restore(self, sequence: Sequence, index: int, fill: Callable[[int], None]) -> None:
        """Have `fill` write a needed page that a sequence started without, given its number, and let others find it."""

    def grow(self, sequence: Sequence) -> bool:
        """Take the pages that keep a sequence going, and tell whether there were enough."""
        return True

    def barrier(self, sequence: Sequence) -> int:
        """Return the position that a sequence's next chunk may not pass."""
        return len(sequence.tokens)

    def extend(self, sequence: Sequence, end: int) -> int:
        """Take pages for the positions below `end` while there are any, and return how far they reach."""
        return end

    def align(self, chunk: Chunk) -> int:
        """Return where a prompt's chunk had best stop, at or a little before where it does."""
        return chunk.stop

    @abstractmethod
    def indices(self, chunks: list[Chunk], longest: int) -> tuple[Ints, ...]:
        """Return a step's `inputs`, or raise `IndexError`: kernels check no index. No chunk ends past `longest`."""

    def repeatable(self, sequence: Sequence) -> bool:
        """Tell whether a sequence's chunk can run again after a failure."""
        return True

    @abstractmethod
    def advance(self, chunk: Chunk, before: int) -> None:
        """Take note that a chunk has moved its sequence's `computed` on from `before`."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None:
        """Let nobody resume from what a sequence has read or written."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """Give back all that a sequence holds. What has a hash stays cached until it is evicted."""


def all_below(values: "array[int]", limit: int) -> bool:
    if len(values) < 128:
        return min(values) >= 0 and max(values) < limit
    # Read as unsigned, a negative value is a very large one.
    return bool(np.frombuffer(values, np.uint32).max() < limit)
