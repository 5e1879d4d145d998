"""The slots of recurrent layers: one that each running sequence writes, and checkpoints to resume from.

A state sums up all the tokens before it, so it serves only a sequence that goes on from that very position. A
checkpoint costs no copy. A chunk ends at a page boundary, its slot is kept under that page's hash, and the next chunk
reads it and writes another. Checkpoints give way to sequences, so no sequence ever waits for a slot once it runs.

A state cannot take a token back. So a chunk with draft tokens writes to a spare slot, which counts only if all of them
are accepted. Otherwise the next chunk starts from the old state again, and those that were right cost it little.
"""

import bisect
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Self

import numpy as np

from precast.runtime.cache.manager import Manager, Match, all_below
from precast.runtime.cache.sequence import Chunk, Sequence
from precast.runtime.device.arrays import INT32, Ints
from precast.runtime.host.resources import format_bytes

LEAST_SLOTS = 2
"""One for a sequence, and one for the checkpoint that it resumes from."""
TOKENS_PER_CHECKPOINT = 512
LEAST_CHECKPOINTS, MOST_CHECKPOINTS = 8, 512
SPACING = 256
"""Tokens between the checkpoints along a text. They are taken where a chunk ends anyway."""
LEAST_SAVING = 32
"""A cut costs a further step, so a prompt is cut only for a checkpoint this far past the last."""
REWRITTEN_TOKENS = 8
"""A chat's next turn may change this much of the end of a prompt, where a template opens the reasoning."""
LATEST = 2
"""An answer keeps the states of its last pages: one for the next turn, and one in case that changes its end."""
LIKELY = 8
"""How much more often a sequence resumes where a prompt or an answer ended, or where texts part, than anywhere else."""
LIKELIEST = 64
"""Each further sequence that resumes from a checkpoint makes it likelier, up to this."""


def checkpoints_for(cache_tokens: int) -> int:
    return min(max(cache_tokens // TOKENS_PER_CHECKPOINT, LEAST_CHECKPOINTS), MOST_CHECKPOINTS)


@dataclass(eq=False, slots=True)
class _Checkpoint:
    page_hash: bytes
    position: int
    slot: int
    """0 once it is dropped."""
    earlier: "_Checkpoint | None"
    likelihood: int
    last_used: int
    resumes: int = 0

    def previous(self) -> "_Checkpoint | None":
        """Return the nearest one before it in its text that is still kept."""
        while self.earlier and not self.earlier.slot:
            self.earlier = self.earlier.earlier
        return self.earlier

    def with_earlier(self) -> Iterator["_Checkpoint"]:
        checkpoint: _Checkpoint | None = self
        while checkpoint:
            yield checkpoint
            checkpoint = checkpoint.previous()

    def saving(self) -> int:
        previous = self.previous()
        return self.position - (previous.position if previous else 0)


@dataclass(slots=True)
class _Trail:
    """The slots and checkpoints of a running sequence."""

    last: _Checkpoint | None
    state_in: int
    state_out: int = 0
    """With `state_in`, the slots that its next chunk writes and reads."""
    cuts: list[int] = field(default_factory=list)
    """Positions ahead at which a chunk must end, in order."""
    latest: list[_Checkpoint] = field(default_factory=list)
    """Those of its answer that later ones will replace."""

    @property
    def position(self) -> int:
        return self.last.position if self.last else 0

    def checkpoints(self) -> Iterator[_Checkpoint]:
        return self.last.with_earlier() if self.last else iter(())

    def add_cut(self, position: int) -> None:
        index = bisect.bisect_right(self.cuts, position)
        if position - (self.cuts[index - 1] if index else self.position) >= LEAST_SAVING:
            self.cuts.insert(index, position)

    def drop_cuts(self, position: int) -> None:
        """Drop those that a checkpoint at a position makes needless."""
        self.cuts = [cut for cut in self.cuts if cut - position >= LEAST_SAVING]


@dataclass(eq=False, kw_only=True)
class RecurrentManager(Manager):
    """Its pages are slots, each with the state of one sequence, whatever its length."""

    checkpoints: int = 0
    """The most slots that are kept to resume from."""
    trails: dict[Sequence, _Trail] = field(default_factory=dict, init=False)
    _checkpoints: dict[int, _Checkpoint] = field(default_factory=dict, init=False)
    """By slot."""
    _clock: int = field(default=0, init=False)

    inputs = ("state_in", "state_out")
    contents = "recurrent states"
    paged = False
    can_rewind = False

    def least_bytes(self, cache_pages: int) -> int:
        return (LEAST_SLOTS + 1) * self.page_bytes

    def wanted_bytes(self, cache_pages: int, sequences: int) -> int:
        slots = min(sequences, cache_pages) + checkpoints_for(cache_pages * self.page_tokens)
        return (slots - LEAST_SLOTS) * self.page_bytes

    def sized(self, cache_pages: int, further_bytes: int = 0) -> Self:
        slots = LEAST_SLOTS + further_bytes // self.page_bytes
        return replace(self, pages=slots, checkpoints=min(checkpoints_for(cache_pages * self.page_tokens), slots - 1))

    @property
    def most_sequences(self) -> int:
        # They leave up to a third of the slots, so that load does not end all reuse.
        return self.pages - min(self.checkpoints, -(-self.pages // 3))

    def describe(self, sequences: int) -> list[str]:
        return [
            f"States   up to {format_bytes(self.pages * self.page_bytes)} for {self.pages} recurrent states: "
            f"at most {sequences} running and {self.checkpoints} kept as checkpoints"
        ]

    def needed(self, hits: int) -> range:
        return range(max(hits - 1, 0), hits)

    def expect(self, sequence: Sequence, match: Match) -> bool:
        """Have a running sequence leave a checkpoint where the waiting one parts from it."""
        size, hashes = self.page_tokens, sequence.hashes
        for other, trail in self.trails.items():
            first, end = other.computed // size, min(match.reach, len(other.hashes))
            if match.hits <= first < end and hashes[first] == other.hashes[first]:
                shared = _common_length(hashes, other.hashes, end) * size
                trail.add_cut(shared)
                if trail.cuts and trail.cuts[0] <= shared:
                    return True
        return False

    def cost(self, sequence: Sequence, match: Match) -> int:
        return 1 + self.pool.count_idle([self._find(sequence, match.hits)])

    def start(self, sequence: Sequence, match: Match) -> None:
        slot = self._find(sequence, match.hits)
        trail = self.trails[sequence] = _Trail(self._checkpoints.get(slot), slot)
        if trail.last:
            self.pool.hold(trail.state_in)
            self._reconsider(trail.last)
        if self.pool.available == self.pool.idle:
            self._evict()
        trail.state_out = self.pool.allocate()
        trail.add_cut(self._round_down(len(sequence.request.prompt) - REWRITTEN_TOKENS))
        # Where it parts from a text that the cache has seen.
        trail.add_cut(match.known * self.page_tokens)

    def restore(self, sequence: Sequence, index: int, fill: Callable[[int], None]) -> None:
        trail = self.trails[sequence]
        fill(trail.state_out)
        trail.state_in = trail.state_out
        trail.drop_cuts(sequence.computed)
        self._keep(sequence, LIKELY)

    def extend(self, sequence: Sequence, end: int) -> int:
        known, trail = len(sequence.tokens), self.trails[sequence]
        if end <= known:
            return end
        # Draft tokens stop at a page boundary, where a checkpoint may be due.
        end = min(end, self._round_down(known - 1) + self.page_tokens)
        if end > known and trail.state_in == trail.state_out:
            if self.pool.available == self.pool.idle:
                return known
            trail.state_out = self.pool.allocate()
        return end

    def barrier(self, sequence: Sequence) -> int:
        cuts = self.trails[sequence].cuts
        return cuts[0] if cuts else len(sequence.tokens)

    def align(self, chunk: Chunk) -> int:
        """Shorten a chunk by less than a page if a checkpoint is due, unless it ends its prompt."""
        boundary = self._round_down(chunk.stop)
        due = boundary - self.trails[chunk.sequence].position >= SPACING
        return boundary if due and chunk.start < boundary and chunk.stop < len(chunk.sequence.tokens) else chunk.stop

    def indices(self, chunks: list[Chunk], longest: int) -> tuple[Ints, Ints]:
        """Return `state_in[S]` and `state_out[S]`: the slots with each sequence's state before and after its chunk.

        Slot 0 reads as zeros, and is scratch to write. Sequences run in any order, so one may write the slot that it
        reads, but none that another reads or writes.
        """
        trails = [self.trails[chunk.sequence] for chunk in chunks]
        reads = array("i", [trail.state_in for trail in trails])
        writes = array("i", [trail.state_out for trail in trails])
        if not all_below(reads + writes, self.pool.size + 1) or 0 in writes:
            raise IndexError("A recurrent state is outside the pool.")
        written, only_read = set(writes), [trail.state_in for trail in trails if trail.state_in != trail.state_out]
        if len(written) < len(writes) or written.intersection(only_read):
            raise IndexError("A sequence would overwrite the recurrent state of another.")
        for chunk, read, write in zip(chunks, reads, writes, strict=True):
            if (chunk.start == 0) != (read == 0) or (chunk.draft and read == write):
                raise IndexError("A recurrent state must start from zeros at position 0 only, and outlast any draft.")
        return np.frombuffer(reads, INT32), np.frombuffer(writes, INT32)

    def repeatable(self, sequence: Sequence) -> bool:
        trail = self.trails[sequence]
        return trail.state_in != trail.state_out

    def advance(self, chunk: Chunk, before: int) -> None:
        sequence = chunk.sequence
        # A sequence that failed to pick a token is ending, with a state one position past what counts as computed.
        if sequence.computed != chunk.end:
            return
        trail = self.trails[sequence]
        if trail.state_in not in (0, trail.state_out):
            self.pool.release(trail.state_in)
        trail.state_in, position = trail.state_out, sequence.computed
        if position % self.page_tokens:
            return
        if position in trail.cuts[:1]:
            del trail.cuts[0]
            self._keep(sequence, LIKELY)
        elif position >= len(sequence.request.prompt):
            self._keep_latest(sequence)
        elif position - trail.position >= SPACING:
            self._keep(sequence, 1)

    def forget(self, sequence: Sequence) -> None:
        for page_hash in sequence.hashes:
            if slot := self.pool.find(page_hash):
                self._drop(self._checkpoints[slot])

    def release(self, sequence: Sequence) -> None:
        trail = self.trails.pop(sequence)
        for checkpoint in trail.checkpoints():
            checkpoint.last_used = self._clock
        for slot in {trail.state_in, trail.state_out} - {0}:
            self.pool.release(slot)

    def _reconsider(self, hit: _Checkpoint) -> None:
        """Learn from a hit. The first is as a rule a chat moving on, and further ones show a text that many share."""
        hit.resumes += 1
        if hit.resumes > 1:
            hit.likelihood = min(hit.resumes * LIKELY, LIKELIEST)
            return
        # What followed it before, such as reasoning that has been dropped, is no longer that chat's text.
        left = {hit}
        for checkpoint in sorted(self._checkpoints.values(), key=attrgetter("position")):
            if checkpoint.previous() in left:
                left.add(checkpoint)
        for checkpoint in left.union(hit.with_earlier()):
            if checkpoint.resumes <= 1:
                checkpoint.likelihood = 1

    def _keep_latest(self, sequence: Sequence) -> None:
        trail = self.trails[sequence]
        trail.latest = [checkpoint for checkpoint in trail.latest if checkpoint.slot]
        if len(trail.latest) == LATEST:
            oldest = trail.latest.pop(0)
            if oldest.saving() >= SPACING:
                oldest.likelihood = 1
            else:
                self._drop(oldest)
        # Further choices resume at the end of the prompt, and so does a chat that drops its reasoning.
        prompt_end = next((each for each in trail.checkpoints() if each.position < len(sequence.request.prompt)), None)
        if checkpoint := self._keep(sequence, LIKELY, spare=prompt_end):
            trail.latest.append(checkpoint)

    def _keep(self, sequence: Sequence, likelihood: int, spare: _Checkpoint | None = None) -> _Checkpoint | None:
        """Turn a sequence's slot into a checkpoint and give it another, unless there is no need or no room."""
        trail, position = self.trails[sequence], sequence.computed
        page_hash = sequence.hashes[position // self.page_tokens - 1]
        made = None
        if slot := self.pool.find(page_hash):
            found = self._checkpoints[slot]
            if trail.position > position - found.saving():
                found.earlier = trail.last
            trail.last = found
        else:
            full = len(self._checkpoints) == self.checkpoints or self.pool.available == self.pool.idle
            if full and not self._evict(spare):
                return None
            slot = self.pool.publish(trail.state_out, page_hash)
            made = _Checkpoint(page_hash, position, slot, trail.last, likelihood, self._clock)
            trail.last = self._checkpoints[slot] = made
            trail.state_out = self.pool.allocate()
        trail.drop_cuts(position)
        return made

    def _evict(self, spare: _Checkpoint | None = None) -> bool:
        """Drop the idle checkpoint that is worth least, and tell whether there was one.

        Its worth is the tokens that it saves, times its likelihood, less its age. The next one in its text then saves
        more, so a long text thins out evenly. Age is counted as in the GreedyDual algorithm, by the worth of what has
        been dropped, and a running sequence's text has none.
        """
        idle = [each for slot, each in self._checkpoints.items() if self.pool.count_idle([slot]) and each is not spare]
        if not idle:
            return False
        in_use = {checkpoint for trail in self.trails.values() for checkpoint in trail.checkpoints()}

        def worth(checkpoint: _Checkpoint) -> int:
            if self.prefixes.find(checkpoint.page_hash) is None:
                return -1
            age = 0 if checkpoint in in_use else self._clock - checkpoint.last_used
            return max(0, checkpoint.saving() * checkpoint.likelihood - age)

        least = min(idle, key=worth)
        if least not in in_use:
            self._clock += max(0, worth(least))
        self._drop(least)
        return True

    def _drop(self, checkpoint: _Checkpoint) -> None:
        self.pool.forget(checkpoint.slot)
        del self._checkpoints[checkpoint.slot]
        checkpoint.slot = 0

    def _find(self, sequence: Sequence, hits: int) -> int:
        return (self.pool.find(sequence.hashes[hits - 1]) or 0) if hits else 0

    def _round_down(self, position: int) -> int:
        return position - position % self.page_tokens


def _common_length(first: list[bytes], second: list[bytes], most: int) -> int:
    # A hash covers all before it, so two chains never agree again once they differ.
    return bisect.bisect_left(range(most), True, key=lambda index: first[index] != second[index])
