"""Decides which tokens run in each step. It makes no device call.

Calls share seats, pages and the step's tokens evenly, however many sequences each has. The sequence that started first
is never preempted and always gets a share of the step, so every request finishes. The cost of a step does not depend on
the queue or the cache.
"""

import bisect
import itertools
import math
from collections import Counter
from operator import attrgetter

from precast.runtime.cache.groups import Cache
from precast.runtime.cache.sequence import Batch, Chunk, Move, Sequence
from precast.runtime.cache.sizing import Capacity
from precast.runtime.engine.fairness import FairQueue
from precast.runtime.engine.pacing import LEAST_COST, Pacer
from precast.runtime.request import Tile

_CALL, _STARTED = attrgetter("call"), attrgetter("started")


class Scheduler:
    def __init__(self, cache: Cache, capacity: Capacity, pacer: Pacer) -> None:
        self.cache = cache
        self.pacer = pacer
        self.waiting = FairQueue()
        self.running: list[Sequence] = []
        """The oldest first, by when they first started."""
        self.changes = 0
        """Counts the sequences that came, went or restarted. A schedule holds until it changes."""
        self.preemptions = 0
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self._capacity = capacity
        self._serial = itertools.count(1)

    def add(self, sequence: Sequence) -> None:
        self.changes += 1
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence, *, suspect: bool = False) -> None:
        """End a sequence in any state. Pages that are `suspect` are offered to no other."""
        self.changes += 1
        self.waiting.remove(sequence)
        if sequence.running:
            self.running.remove(sequence)
            self.cache.finish(sequence, suspect=suspect)
        else:
            self.cache.release(sequence)

    def restart(self, sequence: Sequence) -> None:
        """Take a running sequence's place in the cache. It waits, and resumes from what can still be found there."""
        self.changes += 1
        self.running.remove(sequence)
        self.cache.release(sequence)
        self.waiting.unseat(sequence)

    def schedule(self) -> Batch:
        """Return the next step, which has no chunk if every sequence is waiting for the disk."""
        self._grow()
        batch = Batch([], self._admit() if self.waiting else [])
        prompts = []
        for sequence in self.running:
            if sequence.restoring:
                continue
            if sequence.cached_tokens is None:
                self._count_cached(sequence)
            if (end := len(sequence.tokens)) == sequence.computed + 1:
                batch.chunks.append(Chunk(sequence, sequence.computed, end))
            else:
                prompts.append(sequence)
        if prompts:
            unread: Counter[object] = Counter()
            for sequence in prompts:
                unread[sequence.call] += sequence.pending
            batch.chunks = self._make_way(batch.chunks, unread)
            batch.chunks += self._share(prompts, batch.chunks, unread)
        return batch

    def will_repeat(self, batch: Batch) -> bool:
        """Tell whether the next step will be this one a token further on, unless an answer stops or a call comes."""
        chunks = batch.chunks
        return (
            not self.waiting
            and len(chunks) == len(self.running)
            and all(manager.pool.available >= len(chunks) for manager in self.cache.managers if manager.paged)
            and all(
                chunk.start + 1 == chunk.end == len(chunk.sequence.tokens) < chunk.sequence.limit - 1
                for chunk in chunks
            )
        )

    def reserve(self, chunk: Chunk, tokens: int) -> int:
        """Return how many of some draft tokens may follow a chunk, taking pages that nobody holds."""
        return self.cache.extend(chunk.sequence, min(chunk.stop + tokens, chunk.sequence.limit - 1)) - chunk.stop

    def commit(self, chunk: Chunk) -> None:
        """Take note that a chunk has run, after the tokens that it gave were added to its sequence."""
        sequence = chunk.sequence
        # A draft token counts only if it was picked, and the newest token has not run yet.
        self.cache.advance(chunk, min(chunk.end, len(sequence.tokens) - 1) if sequence.samples else chunk.end)

    def _grow(self) -> None:
        """Give each running sequence a slot for its newest token, preempting others where pages run out."""
        for sequence in self.running.copy():
            for manager in self.cache.managers:
                while sequence.running and not manager.grow(sequence):
                    self._preempt(0)
            # Part of an image that cannot be cut is of no use, and would be held while others wait for it too.
            if sequence.features and (tile := self._uncut_at(sequence, sequence.computed)):
                while sequence.running and self.cache.extend(sequence, tile.end) < tile.end:
                    self._preempt(0)

    def _uncut_at(self, sequence: Sequence, position: int) -> Tile | None:
        """Return the image at a position, if its tokens see each other and so must run together."""
        tiles = sequence.request.tiles_within(position, position + 1) if self._capacity.uncut_step_tokens else ()
        return tiles[0] if tiles else None

    def _admit(self) -> list[Move]:
        """Start waiting sequences while there is room, or a larger call to take it from. Return the copies to make."""
        moves: list[Move] = []
        # A sequence that is held back keeps its seat, which bounds this loop.
        held: list[Sequence] = []
        while self.waiting:
            sequence = self.waiting.first()
            if len(held) + len(self.running) < self._capacity.step_sequences:
                match = self.cache.match(sequence)
                if self.cache.expect(sequence, match):
                    self.waiting.seat(sequence, uses_turn=False)
                    held.append(sequence)
                    continue
                if self.cache.has_room(sequence, match):
                    self.waiting.seat(sequence, uses_turn=True)
                    sequence.started = sequence.started or next(self._serial)
                    bisect.insort(self.running, sequence, key=_STARTED)
                    moves += self.cache.start(sequence, match)
                    continue
            # Only from a call that is left with as many as this one gets, or the two would trade a seat for ever.
            if not self._preempt(self.waiting.seats(sequence) + 1):
                break
            moves = [move for move in moves if move.sequence.running]
        for sequence in reversed(held):
            self.waiting.unseat(sequence)
        return moves

    def _preempt(self, spared: int) -> bool:
        """Restart the youngest sequence of the call that runs the most, if that is more than `spared`."""
        counts = Counter(map(_CALL, self.running))
        if (most := max(counts.values(), default=0)) <= spared:
            return False
        self.restart(next(sequence for sequence in reversed(self.running) if counts[sequence.call] == most))
        self.preemptions += 1
        return True

    def _count_cached(self, sequence: Sequence) -> None:
        prompt, runs = len(sequence.request.prompt), (range(sequence.computed), *sequence.moved)
        sequence.cached_tokens = sum(len(range(run.start, min(run.stop, prompt))) for run in runs)
        self.prompt_tokens += prompt
        self.cached_tokens += sequence.cached_tokens

    def _make_way(self, decoding: list[Chunk], unread: Counter[object]) -> list[Chunk]:
        """Leave out the youngest answers of calls with over an even share of the step, if others' prompts need that."""
        counts = Counter(chunk.sequence.call for chunk in decoding)
        even = self._capacity.step_tokens // len(counts.keys() | unread.keys())
        owed = sum(max(0, min(tokens, even - counts[call])) for call, tokens in unread.items())
        excess, kept = len(decoding) + owed - self._capacity.step_tokens, []
        for chunk in reversed(decoding):
            if excess > 0 and counts[chunk.sequence.call] > even:
                counts[chunk.sequence.call] -= 1
                excess -= 1
            else:
                kept.append(chunk)
        return kept[::-1]

    def _share(self, prompts: list[Sequence], decoding: list[Chunk], unread: Counter[object]) -> list[Chunk]:
        """Divide what is left of the step: up to half for the oldest prompt, then the shortest call's first."""
        tokens = self._capacity.step_tokens - len(decoding)
        cost = math.inf
        if decoding:
            spent = sum(self.pacer.token_cost(chunk.start) for chunk in decoding)
            cost = max(LEAST_COST, self.pacer.allowance - spent)
        chunks: dict[Sequence, Chunk] = {}
        # A call that is answering already has had some of this step.
        answering = Counter(chunk.sequence.call for chunk in decoding)
        shortest = sorted(prompts, key=lambda each: (answering[each.call], unread[each.call], each.pending))
        turns = [(prompts[0], 0.5), *((sequence, 1.0) for sequence in shortest)]
        for sequence, share in turns:
            gap = sequence.next_gap()
            chunk = chunks.get(sequence) or Chunk(sequence, gap.start, gap.start)
            price = self.pacer.token_cost(chunk.stop)
            affordable = chunk.stop + math.ceil(share * min(tokens, cost / price))
            barriers = (manager.barrier(sequence) for manager in self.cache.managers)
            count = self.cache.extend(sequence, min(affordable, gap.stop, *barriers)) - chunk.stop
            if count > 0:
                chunk.stop += count
                chunks[sequence] = chunk
                tokens -= count
                cost -= count * price
        for chunk in chunks.values():
            chunk.stop = min(manager.align(chunk) for manager in self.cache.managers)
        return self._keep_images_whole(list(chunks.values()), len(decoding))

    def _keep_images_whole(self, chunks: list[Chunk], taken: int) -> list[Chunk]:
        """End a chunk before an image that cannot be cut. One chunk that begins with it may run on to its end."""
        if not self._capacity.uncut_step_tokens:
            return chunks
        kept, overran = [], False
        for chunk in chunks:
            tile = self._uncut_at(chunk.sequence, chunk.stop)
            overruns = tile is not None and tile.start <= chunk.start
            if tile:
                chunk.stop = tile.end if overruns else tile.start
            fits = taken + chunk.stop - chunk.start <= self._capacity.uncut_step_tokens
            if fits and not (overruns and overran) and self.cache.extend(chunk.sequence, chunk.stop) == chunk.stop:
                kept.append(chunk)
                taken, overran = taken + chunk.stop - chunk.start, overran or overruns
        return kept
