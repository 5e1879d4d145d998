"""Decides which tokens run in each step. It makes no device call.

The oldest sequence comes first: it is admitted first, is never preempted, and always gets a share of
the step. So every request finishes. The cost of a step does not depend on the queue or the cache.
"""

import bisect
import itertools
import math
from operator import attrgetter

from precast.runtime.cache.groups import Cache
from precast.runtime.cache.sequence import Batch, Chunk, Move, Sequence
from precast.runtime.cache.sizing import Capacity
from precast.runtime.engine.pacing import LEAST_COST, Pacer

_ARRIVAL = attrgetter("arrival")


class Scheduler:
    def __init__(self, cache: Cache, capacity: Capacity, pacer: Pacer) -> None:
        self.cache = cache
        self.pacer = pacer
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        """Like `waiting`, in order of arrival."""
        self.preemptions = 0
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self._capacity = capacity
        self._serial = itertools.count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._serial)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, *, suspect: bool = False) -> None:
        """End a sequence in any state. Pages that are `suspect` are offered to no other."""
        if sequence.running:
            self.running.remove(sequence)
            self.cache.finish(sequence, suspect=suspect)
        else:
            del self.waiting[bisect.bisect_left(self.waiting, sequence.arrival, key=_ARRIVAL)]

    def restart(self, sequence: Sequence) -> None:
        """Take a running sequence's place in the cache. It waits, and resumes from what can still be found there."""
        self.running.remove(sequence)
        self.cache.release(sequence)
        bisect.insort(self.waiting, sequence, key=_ARRIVAL)

    def schedule(self) -> Batch:
        self._grow()
        batch = Batch([], self._admit() if self.waiting else [])
        prompts = []
        for sequence in self.running:
            if (end := len(sequence.tokens)) == sequence.computed + 1:
                batch.chunks.append(Chunk(sequence, sequence.computed, end))
            else:
                prompts.append(sequence)
        if prompts:
            batch.chunks += self._share(prompts, batch.chunks)
        return batch

    def reserve(self, chunk: Chunk, tokens: int) -> int:
        """Return how many of some draft tokens may follow a chunk, taking pages that nobody holds."""
        return self.cache.extend(chunk.sequence, min(chunk.stop + tokens, chunk.sequence.limit - 1)) - chunk.stop

    def commit(self, chunk: Chunk) -> None:
        """Take note that a chunk has run, after the tokens that it gave were added to its sequence."""
        sequence = chunk.sequence
        # A draft token counts only if it was picked, and the newest token has not run yet.
        self.cache.advance(chunk, min(chunk.end, len(sequence.tokens) - 1) if sequence.samples else chunk.end)

    def _grow(self) -> None:
        """Give each running sequence a slot for its newest token, preempting the youngest where pages run out."""
        for sequence in self.running:
            for manager in self.cache.managers:
                while sequence.running and not manager.grow(sequence):
                    self.restart(self.running[-1])
                    self.preemptions += 1

    def _admit(self) -> list[Move]:
        """Start waiting sequences while there is room, and return the copies that they need."""
        index, moves, managers = 0, [], self.cache.managers
        # A sequence that is held back keeps its seat, which bounds this loop.
        while index < len(self.waiting) and index + len(self.running) < self._capacity.step_sequences:
            sequence = self.waiting[index]
            match = self.cache.match(sequence)
            # The last kind resumes at the fewest positions, so it sets how far a hit will reach.
            if managers[-1].expect(sequence, match):
                index += 1
                continue
            if any(manager.cost(sequence, match) > manager.pool.available for manager in managers):
                break
            bisect.insort(self.running, self.waiting.pop(index), key=_ARRIVAL)
            moves += self.cache.start(sequence, match)
            if sequence.cached_tokens is None:
                prompt, runs = len(sequence.request.prompt), (range(sequence.computed), *sequence.moved)
                sequence.cached_tokens = sum(len(range(run.start, min(run.stop, prompt))) for run in runs)
                self.prompt_tokens += prompt
                self.cached_tokens += sequence.cached_tokens
        return moves

    def _share(self, prompts: list[Sequence], decoding: list[Chunk]) -> list[Chunk]:
        """Divide what is left of the step: up to half for the oldest prompt, then the shortest first."""
        tokens = self._capacity.step_tokens - len(decoding)
        cost = math.inf
        if decoding:
            spent = sum(self.pacer.token_cost(chunk.start) for chunk in decoding)
            cost = max(LEAST_COST, self.pacer.allowance - spent)
        chunks: dict[Sequence, Chunk] = {}
        turns = [(prompts[0], 0.5), *((sequence, 1.0) for sequence in sorted(prompts, key=attrgetter("pending")))]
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
        return list(chunks.values())
