"""One step of the engine: schedule, run, sample, commit. It knows nothing of threads."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from precast.runtime.device.logits import row_of
from precast.runtime.engine.executor import Executor
from precast.runtime.engine.pacing import Pacer
from precast.runtime.engine.scheduler import Scheduler
from precast.runtime.engine.sequence import Batch, Chunk, Progress
from precast.runtime.engine.speculation import Drafter
from precast.runtime.errors import GenerationError, PrecastError
from precast.runtime.request import Finish, Logprob, TokenEvent
from precast.runtime.sampling.sampler import Guide, Sampler

Result = TokenEvent | GenerationError

_logger = logging.getLogger(__name__)


class _NonFiniteLogits(GenerationError):
    def __init__(self, position: int) -> None:
        super().__init__(
            f"The model gave non-finite logits at position {position}. If its keys or values overflow f16, compile "
            "it with --kv-dtype bf16. Otherwise run `precast check` on the bundle."
        )


class Worker:
    def __init__(
        self,
        *,
        scheduler: Scheduler,
        executor: Executor,
        pacer: Pacer,
        drafter: Drafter | None,
        vocabulary: int,
        stop_tokens: Sequence[int],
        token_bytes: Callable[[int], bytes],
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.generated_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._pacer = pacer
        self._drafter = drafter
        self._vocabulary = vocabulary
        """The ids that the tokenizer has. The head may have more rows, which are never picked."""
        self._stop_tokens = frozenset(stop_tokens)
        self._token_bytes = token_bytes
        self._samplers: dict[Progress, Sampler] = {}
        self._results: list[tuple[Progress, Result]] = []
        self._ending: dict[Progress, bool] = {}
        """The requests that this step ends, and whether their pages are suspect."""
        self._apart: dict[Progress, int] = {}
        """For a request that lost its state in a failed step, the position up to which it runs by itself."""

    @property
    def busy(self) -> bool:
        return bool(self._samplers)

    def add(self, progress: Progress, guide: Guide | None = None) -> None:
        self._samplers[progress] = Sampler(progress.request, guide, self.executor.program.exp, self._token_bytes)
        self.scheduler.add(progress)

    def remove(self, progress: Progress, *, suspect: bool = False) -> None:
        """End a request, if it has not ended, and return its pages."""
        if self._samplers.pop(progress, None):
            self.scheduler.remove(progress, suspect=suspect)
            self._apart.pop(progress, None)
            if self._drafter:
                self._drafter.forget(progress)

    def step(self) -> list[tuple[Progress, Result]]:
        started = time.perf_counter()
        self._results, self._ending = [], {}
        batch = self.scheduler.schedule()
        self._prepare(batch)
        spoiled = self._run_apart_on_failure(batch.chunks)
        for chunk in batch.chunks:
            if chunk.progress not in spoiled:
                if not self._ending.get(chunk.progress):
                    self._commit(chunk)
            elif chunk.progress not in self._ending:
                self._apart[chunk.progress] = chunk.end
                self.scheduler.restart(chunk.progress)
        for progress, suspect in self._ending.items():
            self.remove(progress, suspect=suspect)
        self._pacer.record(batch, time.perf_counter() - started)
        return self._results

    def _prepare(self, batch: Batch) -> None:
        for progress, move in batch.moves:
            try:
                self.executor.move(move)
            except Exception as error:
                self._fail(progress, error, suspect=True)
        if self._drafter:
            try:
                self._drafter.propose(batch, self.scheduler.reserve)
            except Exception:
                _logger.exception("Drafting failed, and is off from now on. Answers do not depend on it.")
                self._drafter = None

    def _run_apart_on_failure(self, chunks: list[Chunk]) -> set[Progress]:
        """Return the requests whose recurrent state a failure may have left half written."""
        outputs = {chunk.progress: chunk.outputs() for chunk in chunks}
        alone = [chunk for chunk in chunks if chunk.start < self._apart.get(chunk.progress, 0)]
        together = [chunk for chunk in chunks if chunk not in alone] if alone else chunks
        spoiled = set()
        try:
            if together:
                self._run(together, [outputs[chunk.progress] for chunk in together])
        except Exception:
            # Running a chunk again writes the same bits, and a row that was used already is passed over.
            alone += [chunk for chunk in together if chunk.repeatable]
            spoiled = {chunk.progress for chunk in together if not chunk.repeatable}
        for chunk in alone:
            try:
                self._run([chunk], [outputs[chunk.progress]])
            except Exception as error:
                self._fail(chunk.progress, error, suspect=True)
        return spoiled

    def _run(self, chunks: list[Chunk], outputs: list[list[int]]) -> None:
        rows = [(chunk, position) for chunk, positions in zip(chunks, outputs, strict=True) for position in positions]
        done = 0
        for logits in self.executor.run(chunks, outputs):
            # Indexed, because iterating over an array ends with a costly exception.
            for row in range(len(logits)):
                chunk, position = rows[done + row]
                if chunk.progress not in self._ending:
                    try:
                        self._use(chunk, position, logits, row)
                    except Exception as error:
                        self._fail(chunk.progress, error, suspect=isinstance(error, _NonFiniteLogits))
            done += len(logits)

    def _use(self, chunk: Chunk, position: int, logits: Any, index: int) -> None:
        """Score or pick the token after a position."""
        progress = chunk.progress
        tokens, request = progress.tokens, progress.request
        scoring = progress.scores is not None and position in progress.unscored[:1]
        if not scoring:
            if position != len(tokens) - 1:
                return
            if position >= chunk.stop and tokens[position] != chunk.draft[position - chunk.stop]:
                # These logits follow a wrong guess.
                return
        sampler = self._samplers[progress]
        ranks = max(0 if scoring else sampler.leaders, request.logprobs or 0)
        row = row_of(self.executor.program, logits, index, self._vocabulary, ranks)
        if not row.finite:
            raise _NonFiniteLogits(position)
        if scoring:
            assert progress.scores is not None
            progress.scores.append(row.reporter()(tokens[position + 1], request.logprobs))
            return

        report = None if request.logprobs is None else row.reporter()
        token = row.pick(sampler, tokens)
        logprob = None if report is None else report(token, request.logprobs)
        tokens.append(token)
        self.generated_tokens += 1
        self.accepted_tokens += position >= chunk.stop
        if token in self._stop_tokens and not request.ignore_eos:
            self._emit(progress, token, logprob, "stop")
        else:
            self._emit(progress, token, logprob, "length" if len(tokens) >= progress.limit else None)

    def _commit(self, chunk: Chunk) -> None:
        progress = chunk.progress
        self.scheduler.commit(chunk)
        self.drafted_tokens += len(chunk.draft)
        if not progress.samples and not progress.pending and progress not in self._ending:
            self._emit(progress, None, None, "length")

    def _emit(self, progress: Progress, token: int | None, logprob: Logprob | None, finish: Finish | None) -> None:
        scores, progress.scores = progress.scores, None
        event = TokenEvent(
            token=token,
            logprob=logprob,
            finish=finish,
            cached_tokens=progress.cached_tokens or 0,
            prompt_logprobs=None if scores is None else tuple(scores),
        )
        self._results.append((progress, event))
        if finish:
            self._ending[progress] = False

    def _fail(self, progress: Progress, error: Exception, *, suspect: bool) -> None:
        if progress not in self._ending:
            if not isinstance(error, PrecastError):
                _logger.error("A request failed.", exc_info=error)
            message = str(error) if isinstance(error, PrecastError) else f"The request failed: {error!r}"
            self._results.append((progress, GenerationError(message)))
        self._ending[progress] = suspect or self._ending.get(progress, False)
