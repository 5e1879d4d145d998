"""All of a model's cache groups behind one interface. This is the only module that lists their kinds."""

from collections import Counter
from collections.abc import Iterable

from precast.runtime.bundle.manifest import CacheGroup
from precast.runtime.cache.full import FullManager, FullSpec
from precast.runtime.cache.hashes import extend_hashes
from precast.runtime.cache.kind import Manager, Match, Spec
from precast.runtime.cache.pool import PagePool
from precast.runtime.cache.recurrent import RecurrentSpec
from precast.runtime.cache.sequence import Chunk, Move, Sequence
from precast.runtime.cache.shifting import MovedRuns
from precast.runtime.cache.window import WindowSpec

KINDS: dict[str, type[Spec]] = {"full": FullSpec, "latent": FullSpec, "window": WindowSpec, "recurrent": RecurrentSpec}
"""From the kind that can resume at the most positions to the one that can at the fewest."""


def specs_for(groups: list[CacheGroup], step_tokens: int) -> list[Spec]:
    """Return a spec for each kind and window among some groups, in the order of `KINDS`.

    The first is always a `FullSpec`, since its pages are the index of the cached texts. In a model with no such
    layers, they take no memory.
    """
    page_bytes: Counter[tuple[type[Spec], int | None]] = Counter({(FullSpec, None): 0})
    for group in sorted(groups, key=lambda group: (list(KINDS).index(group.kind), group.window or 0)):
        page_bytes[KINDS[group.kind], group.window] += group.page_bytes
    return [
        kind(page_tokens=groups[0].page_tokens, page_bytes=size, window=window, step_tokens=step_tokens)
        for (kind, window), size in page_bytes.items()
    ]


class Cache:
    """Gives a sequence its place in every group. `Manager` says what each method does in one of them."""

    def __init__(self, specs: Iterable[Spec], shortest_moved_run: int = 0) -> None:
        specs = list(specs)
        self.page_tokens = specs[0].page_tokens
        self.pool = PagePool(specs[0].pages)
        """The prefix cache, with a page for every position of every cached text."""
        self._by_kind = {(type(spec), spec.window): spec.manager(self.pool) for spec in specs}
        self.managers = list(self._by_kind.values())
        self._moved_runs = MovedRuns(self.pool, self.page_tokens, shortest_moved_run) if shortest_moved_run else None

    def manager_of(self, group: CacheGroup) -> Manager:
        return self._by_kind[KINDS[group.kind], group.window]

    def match(self, sequence: Sequence) -> Match:
        """Look up the start of a waiting sequence."""
        extend_hashes(sequence.hashes, sequence.request, sequence.tokens, self.page_tokens, len(sequence.tokens))
        # Logits are not cached, so the positions that need them are computed.
        unscored = sequence.unscored
        reach = (unscored.start if unscored else len(sequence.tokens) - 1) // self.page_tokens
        known = 0
        while known < reach and self.pool.find(sequence.hashes[known]):
            known += 1
        resumable = [manager.resumable(sequence.hashes[:known]) for manager in self.managers]
        hits = known
        while not all(answers[hits] for answers in resumable):
            hits -= 1
        return Match(hits, known, reach)

    def expect(self, sequence: Sequence, match: Match) -> bool:
        """Ask the kind that resumes at the fewest positions, since it sets how far a hit will reach."""
        return self.managers[-1].expect(sequence, match)

    def has_room(self, sequence: Sequence, match: Match) -> bool:
        return all(manager.cost(sequence, match) <= manager.pool.available for manager in self.managers)

    def start(self, sequence: Sequence, match: Match) -> list[Move]:
        """Resume a sequence after its hits, and return the copies that fill its `moved` positions."""
        sequence.running, sequence.computed = True, match.hits * self.page_tokens
        for manager in self.managers:
            manager.start(sequence, match)
        if not self._moved_runs or sequence.unscored:
            return []
        (full,) = self.managers
        assert isinstance(full, FullManager), "no other kind can shift"
        return self._moved_runs.fill(sequence, full.tables[sequence])

    def grow(self, sequence: Sequence) -> bool:
        for manager in self.managers:  # noqa: SIM110  A generator costs more, for each sequence of each step.
            if not manager.grow(sequence):
                return False
        return True

    def barrier(self, sequence: Sequence) -> int:
        return min(manager.barrier(sequence) for manager in self.managers)

    def extend(self, sequence: Sequence, end: int) -> int:
        for manager in self.managers:
            end = manager.extend(sequence, end)
        return end

    def align(self, chunk: Chunk) -> None:
        for manager in self.managers:
            chunk.stop = manager.align(chunk)

    def repeatable(self, sequence: Sequence) -> bool:
        return all(manager.repeatable(sequence) for manager in self.managers)

    def advance(self, chunk: Chunk, computed: int) -> None:
        """Take note that a chunk has run, and that the positions below `computed` are final."""
        sequence = chunk.sequence
        before, sequence.computed = sequence.computed, computed
        while sequence.moved and sequence.moved[0].start < computed:
            del sequence.moved[0]
        if computed // self.page_tokens > before // self.page_tokens:
            extend_hashes(sequence.hashes, sequence.request, sequence.tokens, self.page_tokens, computed)
        for manager in self.managers:
            manager.advance(chunk, before)

    def finish(self, sequence: Sequence, *, suspect: bool) -> None:
        """Release a sequence for good. What is `suspect` is offered to no other."""
        if suspect:
            for manager in self.managers:
                manager.forget(sequence)
        elif self._moved_runs:
            self._moved_runs.remember(sequence)
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        for manager in self.managers:
            manager.release(sequence)
        del sequence.hashes[:], sequence.moved[:]
        sequence.running, sequence.computed = False, 0
