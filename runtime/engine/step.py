"""One step of the engine: schedule, execute, sample, commit. It knows nothing of threads."""

import itertools
import logging
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any

from precast.runtime.cache.sequence import Batch, Chunk, Sequence
from precast.runtime.device.arrays import Ints
from precast.runtime.device.logits import report
from precast.runtime.device.orders import NOT_FINITE, Order, pack
from precast.runtime.engine.executor import Executor
from precast.runtime.engine.scheduler import Scheduler
from precast.runtime.engine.speculation import Drafter
from precast.runtime.engine.tower import Tower
from precast.runtime.errors import GenerationError, PrecastError, RequestError
from precast.runtime.request import Finish, Logprob, TokenEvent
from precast.runtime.sampling.remote import RemoteGuide
from precast.runtime.sampling.sampler import Guide, Sampler

Result = TokenEvent | PrecastError
_Row = tuple[Chunk, int]
"""The chunk and position of a row of logits."""

_LEAST_PATIENCE, _MOST_PATIENCE = 0.002, 0.05
"""Seconds. Between these, a step waits for grammars a quarter as long as the last one took."""

_logger = logging.getLogger(__name__)


class _NonFiniteLogits(GenerationError):
    def __init__(self, position: int) -> None:
        super().__init__(
            f"The model gave non-finite logits at position {position}. If its keys or values overflow f16, compile "
            "it with --kv-dtype bf16. Otherwise run `precast check` on the bundle."
        )


@dataclass(slots=True)
class _Prepared:
    """A step of one token a sequence, built before those tokens were known."""

    batch: Batch
    inputs: dict[str, Ints]
    changes: int
    """The scheduler's, when it was built."""


@dataclass(kw_only=True)
class EngineCore:
    scheduler: Scheduler
    executor: Executor
    drafter: Drafter | None
    vocabulary: int
    """The ids that the tokenizer has. The head may have more rows, which are never picked."""
    stop_tokens: tuple[int, ...]
    suppress_tokens: tuple[int, ...] = ()
    token_bytes: Callable[[int], bytes]
    tower: Tower | None = None

    def __post_init__(self) -> None:
        self.generated_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._samplers: dict[Sequence, Sampler] = {}
        self._guides: dict[Sequence, Guide] = {}
        self._awaited: dict[Sequence, RemoteGuide] = {}
        """The guides that have been asked for a mask, until it is seen to have come."""
        self._late: set[Sequence] = set()
        """Those that keep their place but sit this step out, for want of a mask."""
        self._patience = _LEAST_PATIENCE
        self._results: list[tuple[Sequence, Result]] = []
        self._ending: dict[Sequence, bool] = {}
        """The sequences that this step ends, and whether their pages are suspect."""
        self._spoiled: set[Sequence] = set()
        """Those whose chunk failed in company, and cannot run again."""
        self._apart: dict[Sequence, int] = {}
        """For a sequence that was spoiled, the position up to which it runs by itself."""
        self._prepared: _Prepared | None = None
        self._ahead: set[Sequence] = set()
        """Those whose chunk was committed before its token came. Until then, their last token only holds its place."""

    @property
    def busy(self) -> bool:
        return bool(self._samplers) or self.scheduler.cache.busy

    def add(self, sequence: Sequence, guide: Guide | None = None) -> None:
        self._samplers[sequence] = Sampler(
            sequence.request, guide, self.vocabulary, self.token_bytes, self.stop_tokens, self.suppress_tokens
        )
        if guide:
            self._guides[sequence] = guide
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence, *, suspect: bool = False) -> None:
        """End a sequence, if it has not ended, and return its pages."""
        if self._samplers.pop(sequence, None):
            self.scheduler.remove(sequence, suspect=suspect)
            self._apart.pop(sequence, None)
            self._awaited.pop(sequence, None)
            self._guides.pop(sequence, None)
            if self.drafter:
                self.drafter.forget(sequence)
            if self.tower:
                self.tower.forget(sequence)

    def step(self) -> list[tuple[Sequence, Result]]:
        for sequence, error in self.tower.advance(self.scheduler.running) if self.tower else ():
            self._fail(sequence, error, suspect=False)
        self._await_masks()
        started = time.perf_counter()
        batch, inputs = self._schedule()
        self._execute(batch, inputs)
        results = self._commit(batch)
        for sequence in self.scheduler.cache.transfer(wait=not batch.chunks):
            self.scheduler.restart(sequence)
        seconds = time.perf_counter() - started
        self.scheduler.pacer.record(batch, seconds)
        self._patience = min(_LEAST_PATIENCE + seconds / 4, _MOST_PATIENCE)
        if self._awaited and not batch.chunks:
            futures.wait([guide.answer for guide in self._awaited.values()], _LEAST_PATIENCE, futures.FIRST_COMPLETED)
        return results

    def _schedule(self) -> tuple[Batch, dict[str, Ints] | None]:
        """Return the next step, and its inputs if they were prepared."""
        prepared, self._prepared = self._prepared, None
        if prepared and prepared.changes == self.scheduler.changes and not self._late:
            prepared.inputs["token_ids"][:] = [chunk.sequence.tokens[-1] for chunk in prepared.batch.chunks]
            return prepared.batch, prepared.inputs
        batch = self.scheduler.schedule()
        batch.chunks = [chunk for chunk in batch.chunks if not (chunk.sequence in self._late and chunk.samples)]
        self._draft(batch)
        return batch, None

    def _prepare_next(self, batch: Batch) -> None:
        """While a device picks a batch's tokens, commit it and build the next step, if that will be just like it."""
        if self._apart or self._ending or (self.drafter and not self.drafter.ignores(batch)):
            return
        if self.scheduler.will_repeat(batch):
            self._ahead = {chunk.sequence for chunk in batch.chunks}
            for chunk in batch.chunks:
                chunk.sequence.tokens.append(0)
                self.scheduler.commit(chunk)
            following = self.scheduler.schedule()
            inputs = self.executor.inputs(following.chunks, [[chunk.start] for chunk in following.chunks])
            self._prepared = _Prepared(following, inputs, self.scheduler.changes)

    def _await_masks(self) -> None:
        """Wait a little for the masks that were asked for. One that is late already is not waited for again."""
        self._awaited = {
            sequence: guide
            for sequence, guide in self._awaited.items()
            if not (guide.answer.done() if sequence in self._late else self._has_mask(guide))
        }
        self._late = set(self._awaited)

    def _has_mask(self, guide: RemoteGuide) -> bool:
        if not guide.answer.done() and self._patience > 0:
            started = time.perf_counter()
            futures.wait([guide.answer], self._patience)
            self._patience -= time.perf_counter() - started
        return guide.answer.done()

    def _draft(self, batch: Batch) -> None:
        if self.drafter:
            try:
                self.drafter.propose(batch, self.scheduler.reserve)
            except Exception:
                _logger.exception("Drafting failed, and is off from now on. Answers do not depend on it.")
                self.drafter = None

    def _execute(self, batch: Batch, inputs: dict[str, Ints] | None) -> None:
        """Run a batch, and use its logits. If that fails, each chunk runs by itself, so that only the cause fails."""
        for move in batch.moves:
            try:
                self.executor.move(move)
            except Exception as error:
                self._fail(move.sequence, error, suspect=True)
        # Listed now, since sampling changes them.
        outputs = {chunk.sequence: chunk.outputs() for chunk in batch.chunks}
        alone = [chunk for chunk in batch.chunks if chunk.start < self._apart.get(chunk.sequence, 0)]
        together = [chunk for chunk in batch.chunks if chunk not in alone] if alone else batch.chunks
        try:
            if together:
                self._run(together, [outputs[chunk.sequence] for chunk in together], inputs)
        except Exception as error:
            if self._ahead:
                # Too late to run any of it again.
                for sequence in self._ahead:
                    self._fail(sequence, error, suspect=True)
                return
            # Running a chunk again writes the same bits, and a row that was used already is passed over.
            for manager in self.scheduler.cache.managers:
                self._spoiled.update(chunk.sequence for chunk in together if not manager.repeatable(chunk.sequence))
            alone += [chunk for chunk in together if chunk.sequence not in self._spoiled]
        for chunk in alone:
            try:
                self._run([chunk], [outputs[chunk.sequence]])
            except Exception as error:
                self._fail(chunk.sequence, error, suspect=True)

    def _run(self, chunks: list[Chunk], outputs: list[list[int]], inputs: dict[str, Ints] | None = None) -> None:
        rows = [(chunk, position) for chunk, positions in zip(chunks, outputs, strict=True) for position in positions]
        inputs, size = inputs or self.executor.inputs(chunks, outputs), self.executor.limits.head_rows
        orders, due = self._orders(rows[:size])
        pieces = self.executor.launch(inputs | {"orders": orders}, len(rows))
        for start, logits in zip(itertools.count(0, size), pieces):
            piece = rows[start : start + size]
            if start:
                orders, due = self._orders(piece)
            # In rounds, since the row after a draft token is of use only once that has been picked.
            while due:
                wait = self.executor.program.sample(logits, orders)
                if len(due) == len(rows) == len(chunks):
                    self._prepare_next(Batch(chunks))
                picks = wait()
                for index in due:
                    if (chunk := piece[index][0]).sequence not in self._ending:
                        try:
                            self._use(chunk, piece[index][1], logits, index, picks[index])
                        except Exception as error:
                            self._fail(chunk.sequence, error, suspect=isinstance(error, _NonFiniteLogits))
                orders, due = self._orders(piece if len(due) < len(piece) else [])

    def _orders(self, rows: list[_Row]) -> tuple[Ints, list[int]]:
        """Return the orders for the rows that can be used now, and list those."""
        orders: dict[int, Order] = {}
        for index, (chunk, position) in enumerate(rows):
            if chunk.sequence not in self._ending:
                try:
                    if order := self._order(chunk, position):
                        orders[index] = order
                except Exception as error:
                    self._fail(chunk.sequence, error, suspect=False)
        return pack(orders, len(rows), self.vocabulary)

    def _order(self, chunk: Chunk, position: int) -> Order | None:
        sequence, tokens = chunk.sequence, chunk.sequence.tokens
        if sequence.scores is not None and position in sequence.unscored:
            return Order(task=tokens[position + 1])
        if position != len(tokens) - 1:
            return None
        if position >= chunk.stop and tokens[position] != chunk.draft[position - chunk.stop]:
            # These logits follow a rejected draft token.
            return None
        if sequence in self._awaited and not self._has_mask(self._awaited[sequence]):
            # They follow an accepted one, and are computed again once the mask has come.
            return None
        return self._samplers[sequence].order(tokens)

    def _use(self, chunk: Chunk, position: int, logits: Any, index: int, pick: Ints) -> None:
        """Score or add the token after a position."""
        sequence = chunk.sequence
        tokens, request, token = sequence.tokens, sequence.request, pick.item(0)
        if token == NOT_FINITE:
            raise _NonFiniteLogits(position)
        if sequence.scores is not None and position in sequence.unscored:
            sequence.scores.append(self._logprob(logits, index, pick, request.logprobs))
            return
        # Over any token that held its place.
        del tokens[position + 1 :]
        tokens.append(token)
        logprob = None if request.logprobs is None else self._logprob(logits, index, pick, request.logprobs)
        self.generated_tokens += 1
        self.accepted_tokens += position >= chunk.stop
        if token in request.stop_token_ids or (token in self.stop_tokens and not request.ignore_eos):
            self._emit(sequence, token, logprob, "stop")
        else:
            self._emit(sequence, token, logprob, "length" if len(tokens) >= sequence.limit else None)
        if (guide := self._guides.get(sequence)) and sequence not in self._ending:
            guide.advance(token)
            if isinstance(guide, RemoteGuide):
                self._awaited[sequence] = guide

    def _logprob(self, logits: Any, index: int, pick: Ints, alternatives: int | None) -> Logprob:
        return report(self.executor.program, logits, index, pick, alternatives, self.vocabulary)

    def _commit(self, batch: Batch) -> list[tuple[Sequence, Result]]:
        for chunk in batch.chunks:
            sequence = chunk.sequence
            if sequence in self._spoiled:
                if sequence not in self._ending:
                    self._apart[sequence] = chunk.end
                    self.scheduler.restart(sequence)
            elif sequence not in self._ahead and not self._ending.get(sequence):
                self.scheduler.commit(chunk)
                self.drafted_tokens += len(chunk.draft)
                if not sequence.samples and not sequence.pending and sequence not in self._ending:
                    self._emit(sequence, None, None, "length")
                if sequence.request.report_progress and sequence not in self._ending:
                    self._report_progress(sequence)
        for sequence, suspect in self._ending.items():
            self.remove(sequence, suspect=suspect)
        results = self._results
        self._results, self._ending, self._spoiled, self._ahead = [], {}, set(), set()
        return results

    def _report_progress(self, sequence: Sequence) -> None:
        if len(sequence.tokens) == len(sequence.request.prompt):
            read = sequence.computed + sum(map(len, sequence.moved))
            event = TokenEvent(token=None, progress=read, cached_tokens=sequence.cached_tokens or 0)
            self._results.append((sequence, event))

    def _emit(self, sequence: Sequence, token: int | None, logprob: Logprob | None, finish: Finish | None) -> None:
        scores, sequence.scores = sequence.scores, None
        event = TokenEvent(
            token=token,
            logprob=logprob,
            finish=finish,
            cached_tokens=sequence.cached_tokens or 0,
            prompt_logprobs=None if scores is None else tuple(scores),
        )
        self._results.append((sequence, event))
        if finish:
            self._ending[sequence] = False

    def _fail(self, sequence: Sequence, error: Exception, *, suspect: bool) -> None:
        if sequence not in self._ending:
            if not isinstance(error, PrecastError):
                _logger.error("A request failed.", exc_info=error)
            message = str(error) if isinstance(error, PrecastError) else f"The request failed: {error!r}"
            kind = RequestError if isinstance(error, RequestError) else GenerationError
            self._results.append((sequence, kind(message)))
        self._ending[sequence] = suspect or self._ending.get(sequence, False)
