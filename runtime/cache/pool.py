"""Who holds each page of the cache, and which pages can be found again by their contents."""

from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

EXACT, APPROXIMATE = b"\x00" * 20, b"\xff" * 20
"""The parents with which chains of digests begin."""


def digest_of(parent: bytes, contents: bytes) -> bytes:
    """Name a page by its tokens and the digest of the page before it, and so by every token up to its end."""
    # A cryptographic hash: a collision would hand one tenant's keys and values to another.
    return blake2b(parent + contents, digest_size=20).digest()


class PagePool:
    """Pages 1 to `size`. Each is held by sequences, or idle with a digest, or free. Page 0 is scratch."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * (size + 1)
        # A stack, so that a page that has cost memory already is taken before one that has not.
        self._free = list(range(size, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._pages: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def find(self, digest: bytes) -> int | None:
        return self._pages.get(digest)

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
        if page in self._digests:
            self._idle[page] = None
        else:
            self._free.append(page)

    def publish(self, page: int, digest: bytes) -> int:
        """Let others find a full page, and return the page that its holder has from now on.

        Equal digests mean equal bits, so a second copy is traded for the first.
        """
        first = self._pages.setdefault(digest, page)
        if first == page:
            self._digests[page] = digest
        else:
            self.hold(first)
            self.release(page)
        return first

    def forget(self, page: int) -> None:
        """Let nobody find a page again. Its holders keep it."""
        if page in self._digests:
            del self._pages[self._digests.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)
