"""Decides which tokens run in each step, and in which pages. It makes no device call.

The oldest request comes first: it is admitted first, is never preempted, and always gets a share of
the step. So every request finishes. The cost of a step does not depend on the queue or the cache.

`pool` has pages for all of a sequence, even in a model whose layers all slide, where its pages take no memory.
Each sliding window has a further pool, and so have the states of recurrent layers.
"""

import bisect
import itertools
import math
from operator import attrgetter

from precast.runtime.cache.pool import APPROXIMATE, EXACT, PagePool, digest_of
from precast.runtime.cache.recurrent import States
from precast.runtime.cache.shifting import MovedRuns
from precast.runtime.cache.window import Window
from precast.runtime.engine.pacing import LEAST_COST, Pacer
from precast.runtime.engine.sequence import Batch, Chunk, Progress
from precast.runtime.settings import Capacity

_ARRIVAL = attrgetter("arrival")


class Scheduler:
    def __init__(self, capacity: Capacity, pacer: Pacer, cache_reuse: int = 0) -> None:
        self.pool = PagePool(capacity.pages)
        self.windows = [Window(each.window, each.pages, capacity.page_tokens) for each in capacity.windows]
        self.states = States(capacity.states, self.pool, capacity.page_tokens) if capacity.states else None
        self.waiting: list[Progress] = []
        self.running: list[Progress] = []
        """Like `waiting`, in order of arrival."""
        self.preemptions = 0
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self._capacity = capacity
        self._page_tokens = capacity.page_tokens
        self._pacer = pacer
        self._moved_runs = MovedRuns(self.pool, capacity.page_tokens, cache_reuse) if cache_reuse else None
        self._serial = itertools.count()

    def add(self, progress: Progress) -> None:
        progress.arrival = next(self._serial)
        self.waiting.append(progress)

    def remove(self, progress: Progress, *, suspect: bool = False) -> None:
        """End a request in any state. Pages that are `suspect` are offered to nobody else."""
        if not progress.pages:
            del self.waiting[bisect.bisect_left(self.waiting, progress.arrival, key=_ARRIVAL)]
            return
        if suspect:
            for page in progress.pages:
                self.pool.forget(page)
            for window in self.windows:
                window.forget(progress)
            if self.states:
                self.states.forget(progress)
        elif self._moved_runs:
            self._moved_runs.remember(progress)
        self._release(progress)

    def restart(self, progress: Progress) -> None:
        """Take a running request's place in the cache. It waits, and resumes from what can still be found there."""
        self._release(progress)
        bisect.insort(self.waiting, progress, key=_ARRIVAL)

    def schedule(self) -> Batch:
        batch = Batch([])
        self._grow()
        if self.waiting:
            self._admit(batch)
        prompts = []
        for progress in self.running:
            if progress.pending == 1:
                batch.chunks.append(Chunk(progress, progress.computed, progress.computed + 1))
            else:
                prompts.append(progress)
        if prompts:
            batch.chunks += self._share(prompts, batch.chunks)
        return batch

    def reserve(self, chunk: Chunk, tokens: int) -> int:
        """Return how many of some drafted tokens may follow a chunk, taking pages that nobody holds."""
        progress = chunk.progress
        tokens = min(tokens, progress.limit - chunk.stop - 1)
        while len(progress.pages) * self._page_tokens < chunk.stop + tokens and self.pool.available:
            progress.pages.append(self.pool.allocate())
        return self._room(chunk, min(tokens, len(progress.pages) * self._page_tokens - chunk.stop))

    def commit(self, chunk: Chunk) -> None:
        """Take note that a chunk has run, after the tokens that it gave were added to its request."""
        progress = chunk.progress
        # A drafted position counts only if its token was picked, and the newest token has not run yet.
        computed = min(chunk.end, len(progress.tokens) - 1) if progress.samples else chunk.end
        self._advance(progress, computed)
        # A request that failed to pick a token is ending, with a state one position past what counts as computed.
        if self.states and computed == chunk.end:
            self.states.advance(progress)

    def _grow(self) -> None:
        """Give each running request a slot for its newest token, preempting the youngest where pages run out."""
        for progress in self.running:
            while progress.pages and not self._top_up(progress):
                self.restart(self.running[-1])
                self.preemptions += 1

    def _top_up(self, progress: Progress) -> bool:
        while len(progress.pages) * self._page_tokens < len(progress.tokens):
            if not self.pool.available:
                return False
            progress.pages.append(self.pool.allocate())
        return not self.windows or all(window.top_up(progress) for window in self.windows)

    def _room(self, chunk: Chunk, tokens: int) -> int:
        """Return how many of some tokens after a chunk the windows have pages for, and take those."""
        for window in self.windows:
            tokens = window.extend(chunk.progress, chunk.stop + tokens) - chunk.stop
        return tokens

    def _admit(self, batch: Batch) -> None:
        index = 0
        # A request that is held back keeps its seat, which bounds this loop.
        while index < len(self.waiting) and index + len(self.running) < self._capacity.step_sequences:
            progress = self.waiting[index]
            known = self._look_up(progress)
            hits = known[: self._resumable(progress.digests[: len(known)])]
            if self._is_coming(progress, len(known), len(hits)):
                index += 1
                continue
            fresh = -(-len(progress.tokens) // self._page_tokens) - len(hits)
            if not self._has_room(progress, hits, fresh):
                return
            del self.waiting[index]
            self._start(progress, hits, fresh, batch)
            if self.states:
                self.states.start(progress, len(hits), len(known))

    def _reach(self, progress: Progress) -> int:
        """Count the pages that could come from the cache. Logits do not, so positions that need them are computed."""
        unscored = progress.unscored
        return (unscored.start if unscored else len(progress.tokens) - 1) // self._page_tokens

    def _look_up(self, progress: Progress) -> list[int]:
        """Return the cached pages that a request starts with."""
        self._name_pages(progress, len(progress.tokens) // self._page_tokens)
        pages: list[int] = []
        for digest in progress.digests[: self._reach(progress)]:
            page = self.pool.find(digest)
            if page is None:
                break
            pages.append(page)
        return pages

    def _resumable(self, digests: list[bytes]) -> int:
        """Count the cached pages that a hit can cover. It reaches only as far as every layer can resume."""
        resumable = [layers.resumable(digests) for layers in (*self.windows, self.states) if layers]
        count = len(digests)
        while not all(answers[count] for answers in resumable):
            count -= 1
        return count

    def _is_coming(self, progress: Progress, known: int, hits: int) -> bool:
        """Tell whether a running request is about to compute more of what a waiting one starts with."""
        reach = self._reach(progress)
        if self.states:
            return self.states.order(progress, hits, reach)
        return known < reach and any(
            other.computed // self._page_tokens <= known < len(other.digests)
            and other.digests[known] == progress.digests[known]
            for other in self.running
        )

    def _has_room(self, progress: Progress, hits: list[int], fresh: int) -> bool:
        # A page to spare for each running request keeps the newcomer from being preempted at once.
        spare = len(self.running)
        return (
            fresh + self.pool.count_idle(hits) + spare <= self.pool.available
            and all(window.cost(progress, len(hits)) + spare <= window.pool.available for window in self.windows)
            and (not self.states or self.states.has_room(progress, len(hits)))
        )

    def _start(self, progress: Progress, hits: list[int], fresh: int, batch: Batch) -> None:
        for page in hits:
            self.pool.hold(page)
        progress.pages.extend(hits)
        progress.pages.extend(self.pool.allocate() for _ in range(fresh))
        progress.computed = len(hits) * self._page_tokens
        for window in self.windows:
            window.start(progress, len(hits))
            window.top_up(progress)
        bisect.insort(self.running, progress, key=_ARRIVAL)
        if self._moved_runs and not progress.unscored:
            for run, move in self._moved_runs.find(progress):
                progress.moved.append(run)
                batch.moves.append((progress, move))
        if progress.cached_tokens is None:
            prompt = len(progress.request.prompt)
            runs = (range(progress.computed), *progress.moved)
            progress.cached_tokens = sum(len(range(run.start, min(run.stop, prompt))) for run in runs)
            self.prompt_tokens += prompt
            self.cached_tokens += progress.cached_tokens
        if progress.moved:
            # From here on its pages are approximate. They get names that no look-up by tokens can arrive at.
            exact = progress.moved[0].start // self._page_tokens
            progress.digests[exact:] = [digest_of(APPROXIMATE, next(self._serial).to_bytes(8))]

    def _share(self, prompts: list[Progress], decoding: list[Chunk]) -> list[Chunk]:
        """Divide what is left of the step: up to half for the oldest prompt, then the shortest first."""
        tokens = self._capacity.step_tokens - len(decoding)
        cost = math.inf
        if decoding:
            spent = sum(self._pacer.token_cost(chunk.start) for chunk in decoding)
            cost = max(LEAST_COST, self._pacer.allowance - spent)
        chunks: dict[Progress, Chunk] = {}
        turns = [(prompts[0], 0.5), *((progress, 1.0) for progress in sorted(prompts, key=attrgetter("pending")))]
        for progress, share in turns:
            start = self._first_missing(progress)
            chunk = chunks.get(progress) or Chunk(progress, start, start)
            barrier = next((run.start for run in progress.moved if run.start > start), len(progress.tokens))
            if self.states:
                barrier = min(barrier, self.states.barrier(progress))
            price = self._pacer.token_cost(chunk.stop)
            count = self._room(chunk, min(barrier - chunk.stop, math.ceil(share * min(tokens, cost / price))))
            if count > 0:
                chunk.stop += count
                chunks[progress] = chunk
                tokens -= count
                cost -= count * price
        if self.states:
            for chunk in chunks.values():
                self.states.align(chunk)
        return list(chunks.values())

    def _first_missing(self, progress: Progress) -> int:
        position = progress.computed
        for run in progress.moved:
            if run.start == position:
                position = run.stop
        return position

    def _advance(self, progress: Progress, computed: int) -> None:
        published, full = progress.computed // self._page_tokens, computed // self._page_tokens
        before, progress.computed = progress.computed, computed
        while progress.moved and progress.moved[0].start < computed:
            del progress.moved[0]
        if full > published:
            self._name_pages(progress, full)
            for index in range(published, full):
                progress.pages[index] = self.pool.publish(progress.pages[index], progress.digests[index])
        for window in self.windows:
            window.advance(progress, before)

    def _name_pages(self, progress: Progress, count: int) -> None:
        digests, size = progress.digests, self._page_tokens
        for index in range(len(digests), count):
            salt = progress.request.cache_salt
            parent = digests[-1] if digests else digest_of(EXACT, salt.encode(errors="surrogatepass"))
            digests.append(digest_of(parent, progress.tokens[index * size : (index + 1) * size].tobytes()))

    def _release(self, progress: Progress) -> None:
        self.running.remove(progress)
        # The end of a sequence is evicted first: it is of no use without the start.
        for page in reversed(progress.pages):
            self.pool.release(page)
        for window in self.windows:
            window.release(progress)
        if self.states:
            self.states.release(progress)
        del progress.pages[:], progress.digests[:], progress.moved[:]
        progress.computed = 0
