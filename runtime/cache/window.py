"""The pages of layers that see only a sliding window. A sequence gives them back as it moves on.

Its table keeps an entry for every position, so that kernels find a position as they do in any other cache. The
entries of pages that it has given back are 0. Those pages stay in the pool under their hashes until they are evicted.
"""

from dataclasses import dataclass, replace
from typing import Self

from precast.runtime.cache.full import FullManager
from precast.runtime.cache.sequence import Chunk, Sequence

LEAST_SHARE = 8
"""However short memory is, a window has one in this many of the cache's pages, beyond those of one sequence."""


@dataclass(eq=False, kw_only=True)
class WindowManager(FullManager):
    window: int
    takes_leftovers = True

    def sized(self, cache_pages: int, further_bytes: int = 0) -> Self:
        # One sequence needs a window and a step's tokens, which may start anywhere in a page.
        lone = -(-(self.window + self.step_tokens) // self.page_tokens) + 1
        further = cache_pages // LEAST_SHARE + further_bytes // self.page_bytes
        return replace(self, pages=min(cache_pages, lone + further))

    def describe(self, sequences: int) -> list[str]:
        return [f"Window   {self.pages * self.page_tokens:,} tokens for the layers that see the last {self.window:,}"]

    def advance(self, chunk: Chunk, before: int) -> None:
        super().advance(chunk, before)
        table = self.tables[chunk.sequence]
        for index in range(self._first_page(before), self._first_page(chunk.sequence.computed)):
            self.pool.release(table[index])
            table[index] = 0

    def forget(self, sequence: Sequence) -> None:
        # By hash, to include the pages that it has given back.
        for page_hash in sequence.hashes:
            if page := self.pool.find(page_hash):
                self.pool.forget(page)

    def _first_page(self, position: int) -> int:
        return max(position - self.window + 1, 0) // self.page_tokens

    def _horizon(self, sequence: Sequence, position: int) -> int:
        # A window's worth of pages, which always includes that of `position`.
        most = -(-(self.window - 1) // self.page_tokens) + 1
        return min((self._first_page(position) + most) * self.page_tokens, len(sequence.tokens))
