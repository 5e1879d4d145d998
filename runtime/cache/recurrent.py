"""The slots of recurrent layers: one that each running request writes, and checkpoints to resume from.

A state sums up all the tokens before it, so it serves only a request that goes on from that very position. A
checkpoint costs no copy. A chunk ends at a page boundary, its slot is kept under that page's digest, and the next chunk
reads it and writes another. Checkpoints give way to requests, so no request ever waits for a slot once it runs.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from precast.runtime.cache.pool import PagePool
from precast.runtime.engine.sequence import Chunk, Progress
from precast.runtime.settings import StatePool

SPACING = 256
"""Tokens between the checkpoints along a text. They are taken where a chunk ends anyway."""
LEAST_SAVING = 32
"""A cut costs a further step, so a prompt is cut only for a checkpoint this far past the last."""
REWRITTEN_TOKENS = 8
"""A chat's next turn may change this much of the end of a prompt, where a template opens the reasoning."""
LATEST = 2
"""An answer keeps the states of its last pages: one for the next turn, and one in case that changes its end."""
LIKELY = 8
"""How much more often a request resumes where a prompt or an answer ended, or where texts part, than anywhere else."""
LIKELIEST = 64
"""Each further request that resumes from a checkpoint makes it likelier, up to this."""


@dataclass(eq=False, slots=True)
class _Checkpoint:
    digest: bytes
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
    """The checkpoints of a running request."""

    last: _Checkpoint | None
    cuts: list[int] = field(default_factory=list)
    """Positions ahead at which a chunk must end, in order."""
    latest: list[_Checkpoint] = field(default_factory=list)
    """Those of its answer that later ones will replace."""

    @property
    def position(self) -> int:
        return self.last.position if self.last else 0

    def checkpoints(self) -> Iterator[_Checkpoint]:
        return self.last.with_earlier() if self.last else iter(())

    def plan(self, position: int) -> None:
        index = bisect.bisect_right(self.cuts, position)
        if position - (self.cuts[index - 1] if index else self.position) >= LEAST_SAVING:
            self.cuts.insert(index, position)


class States:
    def __init__(self, sizes: StatePool, pages: PagePool, page_tokens: int) -> None:
        self.pool = PagePool(sizes.slots)
        self._most_checkpoints = sizes.checkpoints
        self._pages = pages
        self._page_tokens = page_tokens
        self._checkpoints: dict[int, _Checkpoint] = {}
        """By slot."""
        self._trails: dict[Progress, _Trail] = {}
        self._clock = 0

    def resumable(self, digests: Sequence[bytes]) -> list[bool]:
        """Tell, for each count of pages from 0 on, whether there is a state to go on from."""
        return [True, *(self.pool.find(digest) is not None for digest in digests)]

    def order(self, progress: Progress, hits: int, reach: int) -> bool:
        """Have a running request leave a checkpoint where a waiting one parts from it, and tell whether one will.

        The waiting one could resume after `hits` pages now, and after `reach` at best.
        """
        size, digests = self._page_tokens, progress.digests
        for other, trail in self._trails.items():
            first, end = other.computed // size, min(reach, len(other.digests))
            if hits <= first < end and digests[first] == other.digests[first]:
                shared = _common_length(digests, other.digests, end) * size
                trail.plan(shared)
                if trail.cuts and trail.cuts[0] <= shared:
                    return True
        return False

    def has_room(self, progress: Progress, hits: int) -> bool:
        return 1 + self.pool.count_idle([self._find(progress, hits)]) <= self.pool.available

    def start(self, progress: Progress, hits: int, known: int) -> None:
        """Resume a request after `hits` pages. The cache has seen `known` of them, so there it parts from a text."""
        progress.state_in = self._find(progress, hits)
        trail = self._trails[progress] = _Trail(self._checkpoints.get(progress.state_in))
        if trail.last:
            self.pool.hold(progress.state_in)
            self._reconsider(trail.last)
        if self.pool.available == self.pool.idle:
            self._evict()
        progress.state_out = self.pool.allocate()
        trail.plan(self._round_down(len(progress.request.prompt) - REWRITTEN_TOKENS))
        trail.plan(known * self._page_tokens)

    def barrier(self, progress: Progress) -> int:
        """Return the position that a request's next chunk may not pass."""
        cuts = self._trails[progress].cuts
        return cuts[0] if cuts else len(progress.tokens)

    def align(self, chunk: Chunk) -> None:
        """Shorten a chunk by less than a page if a checkpoint is due, unless it ends its prompt."""
        boundary = self._round_down(chunk.stop)
        due = boundary - self._trails[chunk.progress].position >= SPACING
        if due and chunk.start < boundary and chunk.stop < len(chunk.progress.tokens):
            chunk.stop = boundary

    def advance(self, progress: Progress) -> None:
        """Take note that a request's own slot has the state after all that it has computed."""
        if progress.state_in not in (0, progress.state_out):
            self.pool.release(progress.state_in)
        progress.state_in, position = progress.state_out, progress.computed
        if position % self._page_tokens:
            return
        trail = self._trails[progress]
        if position in trail.cuts[:1]:
            del trail.cuts[0]
            self._keep(progress, LIKELY)
        elif position >= len(progress.request.prompt):
            self._keep_latest(progress)
        elif position - trail.position >= SPACING:
            self._keep(progress, 1)

    def forget(self, progress: Progress) -> None:
        """Let nobody resume from any state along a request's text."""
        for digest in progress.digests:
            if slot := self.pool.find(digest):
                self._drop(self._checkpoints[slot])

    def release(self, progress: Progress) -> None:
        for checkpoint in self._trails.pop(progress).checkpoints():
            checkpoint.last_used = self._clock
        for slot in {progress.state_in, progress.state_out} - {0}:
            self.pool.release(slot)
        progress.state_in = progress.state_out = 0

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

    def _keep_latest(self, progress: Progress) -> None:
        trail = self._trails[progress]
        trail.latest = [checkpoint for checkpoint in trail.latest if checkpoint.slot]
        if len(trail.latest) == LATEST:
            oldest = trail.latest.pop(0)
            if oldest.saving() >= SPACING:
                oldest.likelihood = 1
            else:
                self._drop(oldest)
        # Further choices resume at the end of the prompt, and so does a chat that drops its reasoning.
        prompt_end = next((each for each in trail.checkpoints() if each.position < len(progress.request.prompt)), None)
        if checkpoint := self._keep(progress, LIKELY, spare=prompt_end):
            trail.latest.append(checkpoint)

    def _keep(self, progress: Progress, likelihood: int, spare: _Checkpoint | None = None) -> _Checkpoint | None:
        """Turn a request's slot into a checkpoint and give it another, unless there is no need or no room."""
        trail, position = self._trails[progress], progress.computed
        digest = progress.digests[position // self._page_tokens - 1]
        made = None
        if slot := self.pool.find(digest):
            found = self._checkpoints[slot]
            if trail.position > position - found.saving():
                found.earlier = trail.last
            trail.last = found
        else:
            full = len(self._checkpoints) == self._most_checkpoints or self.pool.available == self.pool.idle
            if full and not self._evict(spare):
                return None
            slot = self.pool.publish(progress.state_out, digest)
            made = _Checkpoint(digest, position, slot, trail.last, likelihood, self._clock)
            trail.last = self._checkpoints[slot] = made
            progress.state_out = self.pool.allocate()
        trail.cuts = [cut for cut in trail.cuts if cut - position >= LEAST_SAVING]
        return made

    def _evict(self, spare: _Checkpoint | None = None) -> bool:
        """Drop the idle checkpoint that is worth least, and tell whether there was one.

        Its worth is the tokens that it saves, times its likelihood, less its age. The next one in its text then saves
        more, so a long text thins out evenly. Age is counted as in the GreedyDual algorithm, by the worth of what has
        been dropped, and a running request's text has none.
        """
        idle = [each for slot, each in self._checkpoints.items() if self.pool.count_idle([slot]) and each is not spare]
        if not idle:
            return False
        in_use = {checkpoint for trail in self._trails.values() for checkpoint in trail.checkpoints()}

        def worth(checkpoint: _Checkpoint) -> int:
            if self._pages.find(checkpoint.digest) is None:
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

    def _find(self, progress: Progress, hits: int) -> int:
        return (self.pool.find(progress.digests[hits - 1]) or 0) if hits else 0

    def _round_down(self, position: int) -> int:
        return position - position % self._page_tokens


def _common_length(first: Sequence[bytes], second: Sequence[bytes], most: int) -> int:
    # A digest covers all before it, so two chains never agree again once they differ.
    return bisect.bisect_left(range(most), True, key=lambda index: first[index] != second[index])
