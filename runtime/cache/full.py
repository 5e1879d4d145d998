"""The pages of layers that see every earlier position, whether they hold keys and values or latents."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from precast.runtime.cache.manager import Manager, Match, all_below
from precast.runtime.cache.sequence import Chunk, Sequence
from precast.runtime.device.arrays import INT32, Ints


@dataclass(eq=False, kw_only=True)
class FullManager(Manager):
    tables: "dict[Sequence, array[int]]" = field(default_factory=dict, init=False)
    """The page table of each running sequence."""
    inputs = ("slots", "page_table")

    def needed(self, hits: int) -> range:
        return range(self._first_page(hits * self.page_tokens), hits)

    def expect(self, sequence: Sequence, match: Match) -> bool:
        index = match.known
        return index < match.reach and any(
            other.computed // self.page_tokens <= index < len(other.hashes)
            and other.hashes[index] == sequence.hashes[index]
            for other in self.tables
        )

    def cost(self, sequence: Sequence, match: Match) -> int:
        fresh = -(-self._horizon(sequence, match.hits * self.page_tokens) // self.page_tokens) - match.hits
        cached = self._cached(sequence, match.hits)
        # A page to spare for each running sequence keeps the newcomer from being preempted at once.
        return fresh + cached.count(0) + self.pool.count_idle(cached) + len(self.tables)

    def start(self, sequence: Sequence, match: Match) -> None:
        cached = self._cached(sequence, match.hits)
        for page in filter(None, cached):
            self.pool.hold(page)
        pages = [page or self.pool.allocate() for page in cached]
        self.tables[sequence] = array("i", [0] * (match.hits - len(pages)) + pages)
        self.grow(sequence)

    def restore(self, sequence: Sequence, index: int, fill: Callable[[int], None]) -> None:
        table = self.tables[sequence]
        fill(table[index])
        table[index] = self.pool.publish(table[index], sequence.hashes[index])

    def grow(self, sequence: Sequence) -> bool:
        end = self._horizon(sequence, sequence.computed)
        return end <= len(self.tables[sequence]) * self.page_tokens or self.extend(sequence, end) == end

    def extend(self, sequence: Sequence, end: int) -> int:
        table = self.tables[sequence]
        while len(table) * self.page_tokens < end and self.pool.available:
            table.append(self.pool.allocate())
        return min(end, len(table) * self.page_tokens)

    def indices(self, chunks: list[Chunk], longest: int) -> tuple[Ints, Ints]:
        """Return `slots[T]`, each `page * page_tokens + position % page_tokens`, and `page_table[S, P]`.

        The table is padded with page 0.
        """
        size = self.page_tokens
        slots, table, width = array("i"), array("i"), -(-longest // size)
        for chunk in chunks:
            pages, end = self.tables[chunk.sequence], chunk.end
            used = -(-end // size)
            if used > len(pages):
                raise IndexError(f"Positions {chunk.start} to {end} leave their sequence's pages.")
            for position in range(chunk.start, end):
                slots.append(pages[position // size] * size + position % size)
            table += pages[:used]
            if used < width:
                table.frombytes(bytes(table.itemsize * (width - used)))
        if not all_below(table, self.pool.size + 1):
            raise IndexError("A page is outside the pool.")
        return np.frombuffer(slots, INT32), np.ndarray((len(chunks), width), INT32, table)

    def advance(self, chunk: Chunk, before: int) -> None:
        sequence, index = chunk.sequence, before // self.page_tokens
        while index < sequence.computed // self.page_tokens:
            table = self.tables[sequence]
            table[index] = self.pool.publish(table[index], sequence.hashes[index])
            index += 1

    def forget(self, sequence: Sequence) -> None:
        for page in self.tables[sequence]:
            self.pool.forget(page)

    def release(self, sequence: Sequence) -> None:
        # The end of a sequence is evicted first: it is of no use without the start.
        for page in reversed(self.tables.pop(sequence)[self._first_page(sequence.computed) :]):
            self.pool.release(page)

    def _first_page(self, position: int) -> int:
        """Return the first page that the token at a position reads."""
        return 0

    def _horizon(self, sequence: Sequence, position: int) -> int:
        """Return the end of the positions that a sequence must have pages for, to go on from one."""
        return len(sequence.tokens)

    def _cached(self, sequence: Sequence, hits: int) -> list[int]:
        """Return the needed pages, with 0 for each that the pool lacks."""
        return [self.pool.find(sequence.hashes[index]) or 0 for index in self.needed(hits)]
