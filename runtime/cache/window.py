"""The pages of layers that see only a sliding window. A sequence gives them back as it moves on.

Its table keeps an entry for every position, so that kernels find a position as they do in any other cache. The
entries of pages that it has given back are 0. Those pages stay in the pool under their digests until they are evicted.
"""

from array import array
from collections.abc import Sequence

from precast.runtime.cache.pool import PagePool
from precast.runtime.engine.sequence import Progress


class Window:
    def __init__(self, size: int, pages: int, page_tokens: int) -> None:
        self.size = size
        self.pool = PagePool(pages)
        self._page_tokens = page_tokens

    def first_page(self, position: int) -> int:
        """Return the first page that the token at a position reads."""
        return max(position - self.size + 1, 0) // self._page_tokens

    def resumable(self, digests: Sequence[bytes]) -> list[bool]:
        """Tell, for each count of pages from 0 on, whether the pool has all that the token after them reads."""
        answers, run_start = [True], 0
        for count, digest in enumerate(digests, start=1):
            if self.pool.find(digest) is None:
                run_start = count
            answers.append(run_start <= self.first_page(count * self._page_tokens))
        return answers

    def cost(self, progress: Progress, hits: int) -> int:
        """Count the pages that starting a request after `hits` cached ones takes from those available."""
        fresh = self._entitlement(progress, hits * self._page_tokens) - hits
        return fresh + self.pool.count_idle(self._cached(progress, hits))

    def start(self, progress: Progress, hits: int) -> None:
        cached = self._cached(progress, hits)
        for page in cached:
            self.pool.hold(page)
        progress.windows[self.size] = array("i", [0] * (hits - len(cached)) + cached)

    def top_up(self, progress: Progress) -> bool:
        """Give a request the pages that keep it going, and tell whether there were enough."""
        wanted = self._entitlement(progress, progress.computed) * self._page_tokens
        return self.extend(progress, wanted) == wanted

    def extend(self, progress: Progress, end: int) -> int:
        """Take pages for the positions below `end` while there are any, and return where those with a slot end."""
        table = progress.windows[self.size]
        while len(table) * self._page_tokens < end and self.pool.available:
            table.append(self.pool.allocate())
        return min(end, len(table) * self._page_tokens)

    def advance(self, progress: Progress, before: int) -> None:
        """Publish the pages that were filled since the position `before`, and give back those now out of sight."""
        table = progress.windows[self.size]
        for index in range(before // self._page_tokens, progress.computed // self._page_tokens):
            table[index] = self.pool.publish(table[index], progress.digests[index])
        for index in range(self.first_page(before), self.first_page(progress.computed)):
            self.pool.release(table[index])
            table[index] = 0

    def forget(self, progress: Progress) -> None:
        """Let nobody find a request's pages again, those that it has given back included."""
        for digest in progress.digests:
            if page := self.pool.find(digest):
                self.pool.forget(page)

    def release(self, progress: Progress) -> None:
        for page in reversed(progress.windows.pop(self.size)[self.first_page(progress.computed) :]):
            self.pool.release(page)

    def _entitlement(self, progress: Progress, position: int) -> int:
        """Return the length of a table that holds a window's worth of pages, and so always the slot of `position`."""
        most = -(-(self.size - 1) // self._page_tokens) + 1
        return min(self.first_page(position) + most, -(-len(progress.tokens) // self._page_tokens))

    def _cached(self, progress: Progress, hits: int) -> list[int]:
        digests = progress.digests[self.first_page(hits * self._page_tokens) : hits]
        return [page for digest in digests if (page := self.pool.find(digest))]
