"""The prompt cache on disk: which pages go to its folder and come back, and when.

Only two threads of its own touch the disk. The engine's thread copies pages out of the pools and into them between
steps, a bounded amount at a time. A sequence that hits takes its place in the cache at once, and runs when the last of
its pages has come. Until a page has, nobody can find it.
"""

import itertools
import queue
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from precast.runtime.cache.folder import PageFolder, file_bytes
from precast.runtime.cache.manager import Manager, Match
from precast.runtime.cache.sequence import Sequence
from precast.runtime.device.arrays import Bytes
from precast.runtime.device.program import Program

BUFFER_BYTES = 64_000_000
"""The most that is on its way in each direction, and so copied between two steps. One larger page may go alone."""
FLUSH_SECONDS = 10
"""How long a stop waits for pages to be written."""
_LEAST_CHARGE = 250_000
"""What a small page counts for in a buffer, which bounds their number too."""
_POLL_SECONDS = 0.01
_LONG_PREFIX = 16
"""Sequences that share more pages than this look them up one after the other, since the first will bring them in."""

_T = TypeVar("_T")


class Part(NamedTuple):
    """One group's share of a manager's pages."""

    program: Program
    group: int
    size: int


class _Page(NamedTuple):
    manager: Manager
    hash: bytes
    used: int
    """In nanoseconds. It is earlier for each further page of a text, so that a text is evicted from its end."""


@dataclass(eq=False, slots=True)
class _Lookup:
    start: int
    hashes: list[bytes]
    found: Future[dict[Manager, set[bytes]]]


@dataclass(slots=True)
class _Restore:
    """The pages that a running sequence lacks, each as its manager and its index in the sequence."""

    unread: deque[tuple[Manager, int]]
    reading: deque[tuple[Manager, int, Future[Bytes | None]]] = field(default_factory=deque)

    @property
    def next_index(self) -> int:
        return (self.reading or self.unread)[0][1]


class Worker:
    """A thread that runs jobs in order. The standard library's pool takes none once the interpreter is exiting."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        self._jobs.put((future, job))
        return future

    def close(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        for future, job in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)


class DiskCache:
    def __init__(self, folder: PageFolder, parts: Mapping[Manager, list[Part]]) -> None:
        """`parts` has every manager, in the cache's order."""
        self.folder = folder
        self._parts = parts
        self._kinds = {manager: kind for kind, manager in enumerate(parts)}
        self._longest = folder.usable_bytes // sum(file_bytes(each.page_bytes) for each in parts if each.paged)
        """In pages. More of one text would evict its own start."""
        self._reader, self._writer = Worker("precast-cache-reader"), Worker("precast-cache-writer")
        self._lookups: dict[Sequence, _Lookup] = {}
        self._searching: list[_Lookup] = []
        self._restores: dict[Sequence, _Restore] = {}
        # These two are by page number, so that a slow disk cannot make them outgrow the pools.
        self._unsaved: OrderedDict[tuple[Manager, int], _Page] = OrderedDict()
        self._used: dict[tuple[Manager, int], _Page] = {}
        self._touching: Future[list[_Page]] | None = None
        self._writing: deque[tuple[int, Future[None]]] = deque()

    @property
    def busy(self) -> bool:
        """Whether there are pages left to save."""
        return bool(self._unsaved or self._used or self._touching or self._writing)

    def stored(self, sequence: Sequence) -> Mapping[Manager, set[bytes]]:
        """Return the hashes of a waiting sequence that its look-up has found, if that has ended."""
        lookup = self._lookups.get(sequence)
        return lookup.found.result() if lookup and lookup not in self._searching else {}

    def expect(self, sequence: Sequence, match: Match) -> bool:
        """Tell whether a waiting sequence should wait for its look-up, which this starts, or for another's pages."""
        hashes = sequence.hashes[: match.reach]
        if any(_agree(hashes, other.hashes, restore.next_index) for other, restore in self._restores.items()):
            return True
        lookup = self._lookups.get(sequence)
        if lookup and (lookup in self._searching or lookup.start <= match.hits):
            return lookup in self._searching
        if match.hits == match.reach:
            return False
        if not any(_agree(hashes, other.hashes, match.hits + _LONG_PREFIX) for other in self._searching):
            found = self._reader.submit(partial(self._look_up, hashes, match))
            self._lookups[sequence] = lookup = _Lookup(match.hits, hashes, found)
            self._searching.append(lookup)
        return True

    def start(self, sequence: Sequence, missing: list[tuple[Manager, int]]) -> None:
        self._lookups.pop(sequence, None)
        if missing:
            sequence.restoring, self._restores[sequence] = True, _Restore(deque(missing))

    def advance(self, sequence: Sequence, before: int) -> None:
        """Save the pages that a sequence has filled since a position."""
        for manager in self._parts:
            # A state is large, and each of an answer's is soon replaced. Its last ones are saved when it ends.
            if manager.paged or sequence.computed <= len(sequence.request.prompt):
                self._unsaved |= self._in_memory(self._pages(sequence, manager, before // manager.page_tokens))

    def forget(self, sequence: Sequence) -> None:
        keys = [self._key(manager, page_hash) for manager in self._parts for page_hash in sequence.hashes]
        self._writing.append((0, self._writer.submit(partial(self.folder.remove, keys))))

    def release(self, sequence: Sequence) -> None:
        """Drop what is under way for a sequence in any state, and count its pages as just used."""
        self._lookups.pop(sequence, None)
        if restore := self._restores.pop(sequence, None):
            for _, _, read in restore.reading:
                read.cancel()
        sequence.restoring = False
        for manager in self._parts:
            self._used |= self._in_memory(self._pages(sequence, manager, 0))

    def transfer(self, *, wait: bool) -> list[Sequence]:
        """Move pages both ways, and return the sequences for which one could not be read. They must start again.

        With `wait`, the engine has nothing else to do, so this first sleeps a moment unless the disk has answered.
        """
        if wait:
            awaited: list[Future[Any]] = [lookup.found for lookup in self._searching]
            awaited += [restore.reading[0][2] for restore in self._restores.values() if restore.reading]
            awaited += [write for _, write in itertools.islice(self._writing, 1)]
            awaited += [self._touching] if self._touching else []
            futures.wait(awaited, _POLL_SECONDS, futures.FIRST_COMPLETED)
        self._searching = [lookup for lookup in self._searching if not lookup.found.done()]
        failed = [sequence for sequence in list(self._restores) if not self._copy_in(sequence)]
        self._read_ahead()
        self._touch()
        self._copy_out()
        return failed

    def close(self) -> None:
        for sequence in list(self._restores):
            self.release(sequence)
        deadline = time.monotonic() + FLUSH_SECONDS
        while self.busy and time.monotonic() < deadline:
            self.transfer(wait=True)
        self._reader.close()
        self._writer.close()

    def _look_up(self, hashes: list[bytes], match: Match) -> dict[Manager, set[bytes]]:
        """On the reader's thread."""
        first, *others = self._parts

        def has(manager: Manager, page_hash: bytes) -> bool:
            return self.folder.has(self._key(manager, page_hash))

        found = {first: {each for each in hashes[match.hits : match.known] if has(first, each)}}
        further = list(itertools.takewhile(partial(has, first), hashes[match.known :]))
        found[first].update(further)
        seen = hashes[match.hits : match.known + len(further)]
        return found | {manager: {each for each in seen if has(manager, each)} for manager in others}

    def _read_ahead(self) -> None:
        restores = self._restores.values()
        buffered = sum(_charge(manager) for restore in restores for manager, _, _ in restore.reading)
        # A page for each sequence in turn, so that a short prompt does not wait for a long one.
        line = deque(sequence for sequence, restore in self._restores.items() if restore.unread)
        while line and _fits(self._restores[line[0]].unread[0][0], buffered):
            sequence = line.popleft()
            restore = self._restores[sequence] = self._restores.pop(sequence)
            manager, index = restore.unread.popleft()
            read = partial(self.folder.read, self._key(manager, sequence.hashes[index]), manager.page_bytes)
            restore.reading.append((manager, index, self._reader.submit(read)))
            buffered += _charge(manager)
            if restore.unread:
                line.append(sequence)

    def _copy_in(self, sequence: Sequence) -> bool:
        """Put the pages that have been read in their places, and tell whether all were sound."""
        restore = self._restores[sequence]
        while restore.reading and restore.reading[0][2].done():
            manager, index, read = restore.reading.popleft()
            if (data := read.result()) is None:
                return False
            manager.restore(sequence, index, partial(self._fill, manager, data))
        if not restore.reading and not restore.unread:
            sequence.restoring = False
            del self._restores[sequence]
        return True

    def _fill(self, manager: Manager, data: Bytes, page: int) -> None:
        for program, group, size in self._parts[manager]:
            program.write_page(group, page, data[:size])
            data = data[size:]

    def _touch(self) -> None:
        """Have the files of used pages marked, and save those of them that turn out to have none."""
        if self._touching and self._touching.done():
            self._unsaved |= self._in_memory(self._touching.result())
            self._touching = None
        if self._used and not self._touching:
            pages, self._used = self._used.values(), {}
            self._touching = self._writer.submit(
                lambda: [page for page in pages if not self.folder.touch(self._key(page.manager, page.hash), page.used)]
            )

    def _copy_out(self) -> None:
        while self._writing and self._writing[0][1].done():
            self._writing.popleft()
        buffered = sum(charge for charge, _ in self._writing)
        while self._unsaved and _fits(next(iter(self._unsaved))[0], buffered):
            _, (manager, page_hash, used) = self._unsaved.popitem(last=False)
            if page := manager.pool.find(page_hash):
                data = [program.read_page(group, page) for program, group, _ in self._parts[manager]]
                write = partial(self.folder.write, self._key(manager, page_hash), data, used)
                self._writing.append((_charge(manager), self._writer.submit(write)))
                buffered += _charge(manager)

    def _pages(self, sequence: Sequence, manager: Manager, start: int) -> Iterable[_Page]:
        now, end = time.time_ns(), min(min(sequence.computed, sequence.exact) // manager.page_tokens, self._longest)
        return (_Page(manager, sequence.hashes[index], now - 1000 * index) for index in range(start, end))

    def _in_memory(self, pages: Iterable[_Page]) -> dict[tuple[Manager, int], _Page]:
        return {(page.manager, number): page for page in pages if (number := page.manager.pool.find(page.hash))}

    def _key(self, manager: Manager, page_hash: bytes) -> bytes:
        return self.folder.key(self._kinds[manager], page_hash)


def _agree(first: list[bytes], second: list[bytes], index: int) -> bool:
    return index < min(len(first), len(second)) and first[index] == second[index]


def _charge(manager: Manager) -> int:
    return max(manager.page_bytes, _LEAST_CHARGE)


def _fits(manager: Manager, buffered: int) -> bool:
    return not buffered or buffered + _charge(manager) <= BUFFER_BYTES
