"""Who holds each page of the cache, and which pages can be found again by their hashes."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Pages 1 to `size`. Each is held by sequences, or idle with a hash, or free. Page 0 is scratch."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * (size + 1)
        # A stack, so that a page that has cost memory already is taken before one that has not.
        self._free = list(range(size, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._pages: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def find(self, page_hash: bytes) -> int | None:
        return self._pages.get(page_hash)

    def allocate(self) -> int:
        """Hold a free page, or else the one that has been idle longest."""
        if not self._free:
            self.forget(next(iter(self._idle)))
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        """Share a page that `find` gave."""
        self._idle.pop(page, None)
        self._holders[page] += 1

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._hashes:
            self._idle[page] = None
        else:
            self._free.append(page)

    def publish(self, page: int, page_hash: bytes) -> int:
        """Let others find a full page, and return the page that its holder has from now on.

        Equal hashes mean equal bits, so a second copy is traded for the first.
        """
        first = self._pages.setdefault(page_hash, page)
        if first == page:
            self._hashes[page] = page_hash
        else:
            self.hold(first)
            self.release(page)
        return first

    def forget(self, page: int) -> None:
        """Let nobody find a page again. Its holders keep it."""
        if page in self._hashes:
            del self._pages[self._hashes.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)
