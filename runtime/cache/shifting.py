"""Finding runs of a prompt that the cache holds at other positions, for `--cache-reuse`."""

import itertools
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from precast.runtime.cache.hashes import approximate_hash, root_hash
from precast.runtime.cache.pool import PagePool
from precast.runtime.cache.sequence import Move, Sequence

REMEMBERED_REQUESTS = 128


@dataclass(frozen=True, slots=True)
class _Source:
    """The full pages of a sequence that has ended. Any of them may have been evicted since."""

    root: bytes
    tokens: "array[int]"
    hashes: list[bytes]


class MovedRuns:
    """A run is found through a whole cached page inside it, and then widened token by token."""

    def __init__(self, pool: PagePool, page_tokens: int, shortest: int) -> None:
        self._pool = pool
        self._page_tokens = page_tokens
        self._shortest = shortest
        self._sources: deque[_Source] = deque()
        self._by_contents: dict[tuple[bytes, bytes], tuple[_Source, int]] = {}
        self._serial = itertools.count()

    def remember(self, sequence: Sequence) -> None:
        full = sequence.computed // self._page_tokens
        if not full:
            return
        source = _Source(
            root_hash(sequence.request), sequence.tokens[: full * self._page_tokens], sequence.hashes[:full]
        )
        self._sources.append(source)
        for key, start in self._keys(source):
            self._by_contents[key] = (source, start)
        if len(self._sources) > REMEMBERED_REQUESTS:
            oldest = self._sources.popleft()
            for key, _ in self._keys(oldest):
                if key in self._by_contents and self._by_contents[key][0] is oldest:
                    del self._by_contents[key]

    def fill(self, sequence: Sequence, table: "array[int]") -> list[Move]:
        """Note the runs of a sequence that need not be computed, and return the copy that fills each."""
        size, moves = self._page_tokens, []
        for run, source, distance in self._find(sequence):
            sources = [self._slot(source, position - distance) for position in run]
            destinations = [table[position // size] * size + position % size for position in run]
            sequence.moved.append(run)
            moves.append(Move(sequence, sources, destinations, distance))
        if moves:
            # From the first run on, its pages are approximate, and no look-up by tokens may find them.
            sequence.exact = sequence.moved[0].start
            sequence.hashes[sequence.exact // size :] = [approximate_hash(next(self._serial))]
        return moves

    def _find(self, sequence: Sequence) -> Iterator[tuple[range, _Source, int]]:
        tokens, size, root = sequence.tokens, self._page_tokens, root_hash(sequence.request)
        # The last token is always computed, for its logits.
        floor, ceiling = sequence.computed, len(tokens) - 1
        start = floor
        while start + size <= ceiling:
            found = self._by_contents.get((root, tokens[start : start + size].tobytes()))
            if found is None or not self._holds(found[0], found[1], tokens[start]):
                start += 1
                continue
            source, distance, stop = found[0], start - found[1], start + size
            first = start
            while first > floor and self._holds(source, first - 1 - distance, tokens[first - 1]):
                first -= 1
            while stop < ceiling and self._holds(source, stop - distance, tokens[stop]):
                stop += 1
            if stop - first < self._shortest:
                start = stop - size + 1
                continue
            yield range(first, stop), source, distance
            floor = start = stop

    def _holds(self, source: _Source, position: int, token: int) -> bool:
        return (
            0 <= position < len(source.tokens)
            and source.tokens[position] == token
            and self._pool.find(source.hashes[position // self._page_tokens]) is not None
        )

    def _slot(self, source: _Source, position: int) -> int:
        index, offset = divmod(position, self._page_tokens)
        page = self._pool.find(source.hashes[index])
        assert page is not None
        return page * self._page_tokens + offset

    def _keys(self, source: _Source) -> Iterator[tuple[tuple[bytes, bytes], int]]:
        for start in range(0, len(source.tokens), self._page_tokens):
            yield (source.root, source.tokens[start : start + self._page_tokens].tobytes()), start
