"""Runs requests from any thread or event loop on one thread of its own."""

import asyncio
import atexit
import copy
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.cache.sequence import Sequence
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.program import open_gpu
from precast.runtime.engine.admission import Admission
from precast.runtime.engine.loading import load
from precast.runtime.engine.step import Result
from precast.runtime.errors import GenerationError, PrecastError
from precast.runtime.host.resources import return_freed_memory
from precast.runtime.request import EngineStats, Request, Sampling, TokenEvent
from precast.runtime.sampling.remote import RemoteGuide, Workers
from precast.runtime.settings import EngineSettings

Deliver = Callable[[Result], None]

_logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, bundle: Bundle, settings: EngineSettings | None = None, memory: int | None = None) -> None:
        """`memory` is the most bytes to plan for, weights included, where the machine is shared."""
        self.bundle = bundle
        self.settings = settings or EngineSettings()
        self.tokenizer = Tokenizer(bundle.tokenizer_json)
        self.default_sampling = Sampling(**bundle.manifest.text.sampling_defaults)  # type: ignore[arg-type]
        loaded = load(bundle, self.settings, self.tokenizer, memory)
        return_freed_memory()
        self.context = loaded.capacity.context
        self.core = loaded.core
        """For the engine's own thread. Others may only read its counts."""
        self._gpu = open_gpu(bundle, self.settings.device)
        self._description = loaded.description
        self.check = Admission(bundle.manifest, self.tokenizer, self.context).check

        self._grammars = Workers(bundle.tokenizer_json, bundle.manifest.text.stop_tokens)
        self._lock = threading.Lock()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._readers: dict[Sequence, tuple[asyncio.AbstractEventLoop | None, Deliver, RemoteGuide | None]] = {}
        self._stopped: str | None = None
        self._step_started: float | None = None
        self._thread = threading.Thread(target=self._serve, name="precast-engine", daemon=True)
        self._thread.start()
        # A kernel must not be running when the interpreter unmaps its weights.
        atexit.register(self.close)

    @property
    def healthy(self) -> bool:
        return self._stopped is None

    @property
    def step_seconds(self) -> float:
        """How long the step in progress has run, or 0 between steps."""
        started = self._step_started
        return 0.0 if started is None else time.monotonic() - started

    def describe(self) -> list[str]:
        """Say what was loaded and what was chosen, in a few lines."""
        return list(self._description)

    def stats(self) -> EngineStats:
        core, scheduler, pool = self.core, self.core.scheduler, self.core.scheduler.cache.pool
        running = len(scheduler.running) if self.healthy else 0
        return EngineStats(
            waiting=max(0, len(self._readers) - running),
            running=running,
            pages=pool.size,
            pages_in_use=pool.size - pool.available,
            pages_cached=pool.idle,
            prompt_tokens=scheduler.prompt_tokens,
            cached_tokens=scheduler.cached_tokens,
            generated_tokens=core.generated_tokens,
            preemptions=scheduler.preemptions,
            drafted_tokens=core.drafted_tokens,
            accepted_tokens=core.accepted_tokens,
        )

    async def generate(self, request: Request) -> AsyncGenerator[TokenEvent, None]:
        """Yield a request's tokens. Closing the iterator, or cancelling its task, cancels the request.

        The engine never waits for a reader. What one leaves unread is at most one context of events.
        """
        self.check(request)
        results: asyncio.Queue[Result] = asyncio.Queue()
        cancel = self._enqueue(request, asyncio.get_running_loop(), results.put_nowait)
        try:
            while not (event := _unwrap(await results.get())).finish:
                yield event
            yield event
        finally:
            cancel()

    def generate_blocking(self, request: Request) -> Generator[TokenEvent, None, None]:
        """Like `generate`, for a caller with no event loop."""
        results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        cancel = self.submit(request, results.put)
        try:
            while not (event := _unwrap(results.get())).finish:
                yield event
            yield event
        finally:
            cancel()

    def submit(self, request: Request, deliver: Deliver) -> Callable[[], None]:
        """Start a request, and return a function that cancels it. `deliver` runs on the engine's thread.

        It returns before any grammar is compiled, so the refusal of one is delivered.
        """
        self.check(request)
        return self._enqueue(request, None, deliver)

    def close(self) -> None:
        """Stop after the current step. Unfinished requests get an error."""
        atexit.unregister(self.close)
        self._commands.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _enqueue(
        self, request: Request, loop: asyncio.AbstractEventLoop | None, deliver: Deliver
    ) -> Callable[[], None]:
        sequence = Sequence(request, self.context)
        with self._lock:
            if self._stopped is not None:
                raise GenerationError(self._stopped)
            guide = self._grammars.open(request) if request.constraint else None
            self._readers[sequence] = (loop, deliver, guide)
        if guide:
            # No prompt is read for a grammar that will be refused.
            guide.answer.add_done_callback(lambda _: self._commands.put(lambda: self._add(sequence, guide)))
        else:
            self._commands.put(lambda: self._add(sequence, None))
        return lambda: self._cancel(sequence)

    def _add(self, sequence: Sequence, guide: RemoteGuide | None) -> None:
        if guide and isinstance(refusal := guide.answer.result(), PrecastError):
            self._deliver([(sequence, copy.copy(refusal))])
        elif sequence in self._readers:
            self.core.add(sequence, guide)

    def _cancel(self, sequence: Sequence) -> None:
        # No lock: the garbage collector may close a generator on any thread, at any point.
        if reader := self._readers.pop(sequence, None):
            self._commands.put(lambda: self.core.remove(sequence))
            if guide := reader[2]:
                self._commands.put(guide.close)

    def _serve(self) -> None:
        reason = "The engine has been closed."
        try:
            while self._obey():
                self._step_started = time.monotonic()
                results = self.core.step()
                if self._gpu and any(isinstance(result, GenerationError) for _, result in results):
                    # A fatal error of a GPU never clears, and would fail every later request. This raises it again.
                    self._gpu.wait()
                self._deliver(results)
                self._step_started = None
        except BaseException as error:
            _logger.exception("The engine has stopped.")
            reason = f"The engine has stopped after an internal error, and must be restarted: {error!r}"
        with self._lock:
            self._stopped = reason
        self._deliver([(sequence, GenerationError(reason)) for sequence in self._readers.copy()])
        self.core.scheduler.cache.close()
        self._grammars.close()

    def _obey(self) -> bool:
        """Take in arrivals and cancellations, sleeping while there is no work. Return False to stop."""
        while not (self.core.busy and self._commands.empty()):
            command = self._commands.get()
            if command is None:
                return False
            command()
        return True

    def _deliver(self, results: list[tuple[Sequence, Result]]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Sequence, Deliver, Result]]] = {}
        for sequence, result in results:
            last = isinstance(result, PrecastError) or result.finish
            reader = self._readers.pop(sequence, None) if last else self._readers.get(sequence)
            if reader is None:
                continue
            loop, deliver, guide = reader
            if guide and last:
                guide.close()
            if loop is None:
                deliver(result)
            else:
                by_loop.setdefault(loop, []).append((sequence, deliver, result))
        for loop, deliveries in by_loop.items():
            try:
                loop.call_soon_threadsafe(_hand_over, deliveries)
            except RuntimeError:
                # The loop has been closed, with its readers still waiting.
                for sequence, _, _ in deliveries:
                    self._cancel(sequence)


def _hand_over(deliveries: list[tuple[Sequence, Deliver, Result]]) -> None:
    for _, deliver, result in deliveries:
        deliver(result)


def _unwrap(result: Result) -> TokenEvent:
    if isinstance(result, PrecastError):
        raise result
    return result
