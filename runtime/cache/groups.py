"""All of a model's cache groups behind one interface. This is the only module that lists their kinds."""

from collections import Counter
from collections.abc import Collection

from precast.runtime.bundle.manifest import CacheGroup
from precast.runtime.cache.disk import DiskCache
from precast.runtime.cache.full import FullManager
from precast.runtime.cache.hashes import extend_hashes
from precast.runtime.cache.manager import Manager, Match
from precast.runtime.cache.recurrent import RecurrentManager
from precast.runtime.cache.sequence import Chunk, Move, Sequence
from precast.runtime.cache.shifting import MovedRuns
from precast.runtime.cache.window import WindowManager

KINDS: dict[str, type[Manager]] = {
    "full": FullManager,
    "latent": FullManager,
    "window": WindowManager,
    "recurrent": RecurrentManager,
}
"""From the kind that can resume at the most positions to the one that can at the fewest."""


def managers_for(groups: Collection[CacheGroup], step_tokens: int) -> list[Manager]:
    """Return an unsized manager for each kind and window among some groups, in the order of `KINDS`.

    The first is always a `FullManager`, since its pages are the index of the cached texts. In a model with no such
    layers, they take no memory.
    """
    page_bytes: Counter[tuple[type[Manager], int | None]] = Counter({(FullManager, None): 0})
    for group in sorted(groups, key=lambda group: (list(KINDS).index(group.kind), group.window or 0)):
        page_bytes[KINDS[group.kind], group.window] += group.page_bytes
    (page_tokens,) = {group.page_tokens for group in groups}
    return [
        kind(page_tokens=page_tokens, page_bytes=size, window=window, step_tokens=step_tokens)
        for (kind, window), size in page_bytes.items()
    ]


class Cache:
    """Gives a sequence its place in every group."""

    def __init__(self, managers: list[Manager], shortest_moved_run: int = 0) -> None:
        self.managers = managers
        self.pool, self.page_tokens = managers[0].pool, managers[0].page_tokens
        for manager in managers:
            manager.prefixes = self.pool
        self._moved_runs = MovedRuns(self.pool, self.page_tokens, shortest_moved_run) if shortest_moved_run else None
        self.disk: DiskCache | None = None
        """Set once the pools exist."""

    @property
    def busy(self) -> bool:
        """Whether `transfer` has work left, even with no sequence."""
        return self.disk is not None and self.disk.busy

    def manager_of(self, group: CacheGroup) -> Manager:
        return next(each for each in self.managers if (type(each), each.window) == (KINDS[group.kind], group.window))

    def match(self, sequence: Sequence) -> Match:
        """Look up the start of a waiting sequence."""
        extend_hashes(sequence.hashes, sequence.request, sequence.tokens, self.page_tokens, len(sequence.tokens))
        # Logits are not cached, so the positions that need them are computed.
        unscored = sequence.unscored
        reach = (unscored.start if unscored else len(sequence.tokens) - 1) // self.page_tokens
        stored = self.disk.stored(sequence) if self.disk else {}

        def first_missing(manager: Manager, end: int) -> int:
            find, on_disk, hashes = manager.pool.find, stored.get(manager, ()), sequence.hashes
            return next((at for at in manager.needed(end) if not (find(hashes[at]) or hashes[at] in on_disk)), end)

        hits = known = first_missing(self.managers[0], reach)
        agreed = None
        while agreed != hits:
            agreed = hits
            for manager in self.managers[1:]:
                # A shorter hit that still covers the missing page would need it too.
                while (end := first_missing(manager, hits)) < hits:
                    hits = end
        return Match(hits, known, reach)

    def expect(self, sequence: Sequence, match: Match) -> bool:
        """Tell whether more of a waiting sequence's start may soon be cached, so that it had better wait."""
        # The last kind resumes at the fewest positions, so it sets how far a hit will reach.
        return self.managers[-1].expect(sequence, match) or bool(self.disk and self.disk.expect(sequence, match))

    def has_room(self, sequence: Sequence, match: Match) -> bool:
        return all(manager.cost(sequence, match) <= manager.pool.available for manager in self.managers)

    def start(self, sequence: Sequence, match: Match) -> list[Move]:
        """Resume a sequence after its hits, and return the copies that fill its `moved` positions."""
        sequence.running, sequence.computed = True, match.hits * self.page_tokens
        if self.disk:
            needed = ((manager, index) for manager in self.managers for index in manager.needed(match.hits))
            self.disk.start(sequence, [(each, at) for each, at in needed if not each.pool.find(sequence.hashes[at])])
        for manager in self.managers:
            manager.start(sequence, match)
        # A moved run is found by its tokens, which say nothing of an image.
        if not self._moved_runs or sequence.unscored or sequence.request.tiles:
            return []
        (full,) = self.managers
        assert isinstance(full, FullManager), "no other kind can shift"
        return self._moved_runs.fill(sequence, full.tables[sequence])

    def extend(self, sequence: Sequence, end: int) -> int:
        for manager in self.managers:
            end = manager.extend(sequence, end)
        return end

    def advance(self, chunk: Chunk, computed: int) -> None:
        """Take note that a chunk has run, and that the positions below `computed` are final."""
        sequence = chunk.sequence
        if chunk.draft and computed < chunk.end and not all(manager.can_rewind for manager in self.managers):
            return
        before, sequence.computed = sequence.computed, computed
        if sequence.features:
            ahead = {tile.start for tile in sequence.request.tiles_within(computed, len(sequence.tokens))}
            sequence.features = {start: each for start, each in sequence.features.items() if start in ahead}
        while sequence.moved and sequence.moved[0].start < computed:
            del sequence.moved[0]
        if computed // self.page_tokens > before // self.page_tokens:
            extend_hashes(sequence.hashes, sequence.request, sequence.tokens, self.page_tokens, computed)
        for manager in self.managers:
            manager.advance(chunk, before)
        if self.disk and computed // self.page_tokens > before // self.page_tokens:
            self.disk.advance(sequence, before)

    def finish(self, sequence: Sequence, *, suspect: bool) -> None:
        """Release a sequence for good. What is `suspect` is offered to no other."""
        if suspect:
            for manager in self.managers:
                manager.forget(sequence)
            if self.disk:
                self.disk.forget(sequence)
        elif self._moved_runs and not sequence.request.tiles:
            self._moved_runs.remember(sequence)
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        """Take back all that a sequence has, whether it runs or waits."""
        if self.disk:
            self.disk.release(sequence)
        for manager in self.managers if sequence.running else ():
            manager.release(sequence)
        del sequence.hashes[:], sequence.moved[:]
        sequence.features.clear()
        sequence.running, sequence.computed, sequence.exact = False, 0, sequence.limit

    def transfer(self, *, wait: bool) -> list[Sequence]:
        """Between steps, move pages to and from the disk. Return the sequences that must start again."""
        return self.disk.transfer(wait=wait) if self.disk else []

    def close(self) -> None:
        """Save what is left to save."""
        if self.disk:
            self.disk.close()
