"""Finding runs of a prompt that the cache holds at other positions, for `--cache-reuse`."""

from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from precast.runtime.cache.pool import PagePool
from precast.runtime.engine.sequence import Move, Progress

REMEMBERED_REQUESTS = 128


@dataclass(frozen=True, slots=True)
class _Source:
    """The full pages of a request that has ended. Any of them may have been evicted since."""

    salt: str
    tokens: "array[int]"
    digests: list[bytes]


class MovedRuns:
    """A run is found through a whole cached page inside it, and then widened token by token."""

    def __init__(self, pool: PagePool, page_tokens: int, shortest: int) -> None:
        self._pool = pool
        self._page_tokens = page_tokens
        self._shortest = shortest
        self._sources: deque[_Source] = deque()
        self._by_contents: dict[tuple[str, bytes], tuple[_Source, int]] = {}

    def remember(self, progress: Progress) -> None:
        full = progress.computed // self._page_tokens
        if not full:
            return
        source = _Source(
            progress.request.cache_salt, progress.tokens[: full * self._page_tokens], progress.digests[:full]
        )
        self._sources.append(source)
        for key, start in self._keys(source):
            self._by_contents[key] = (source, start)
        if len(self._sources) > REMEMBERED_REQUESTS:
            oldest = self._sources.popleft()
            for key, _ in self._keys(oldest):
                if key in self._by_contents and self._by_contents[key][0] is oldest:
                    del self._by_contents[key]

    def find(self, progress: Progress) -> Iterator[tuple[range, Move]]:
        """Yield runs among the positions that a request has yet to compute, with the copy that fills each."""
        tokens, size = progress.tokens, self._page_tokens
        # The last token is always computed, for its logits.
        floor, ceiling = progress.computed, len(tokens) - 1
        start = floor
        while start + size <= ceiling:
            found = self._by_contents.get((progress.request.cache_salt, tokens[start : start + size].tobytes()))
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
            run = range(first, stop)
            sources = [self._slot(source, position - distance) for position in run]
            destinations = [progress.pages[position // size] * size + position % size for position in run]
            yield run, Move(sources, destinations, distance)
            floor = start = stop

    def _holds(self, source: _Source, position: int, token: int) -> bool:
        return (
            0 <= position < len(source.tokens)
            and source.tokens[position] == token
            and self._pool.find(source.digests[position // self._page_tokens]) is not None
        )

    def _slot(self, source: _Source, position: int) -> int:
        index, offset = divmod(position, self._page_tokens)
        page = self._pool.find(source.digests[index])
        assert page is not None
        return page * self._page_tokens + offset

    def _keys(self, source: _Source) -> Iterator[tuple[tuple[str, bytes], int]]:
        for start in range(0, len(source.tokens), self._page_tokens):
            yield (source.salt, source.tokens[start : start + self._page_tokens].tobytes()), start
