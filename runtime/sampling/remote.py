"""Guides that run in child processes, where a grammar can be limited in time and memory, and stopped at any point.

Each call gets a process (`worker.py`), which its choices share, and a thread here that talks to it. Nothing else in
this process waits for one unless it chooses to.
"""

import itertools
import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from io import BufferedIOBase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.runtime.errors import GenerationError, PrecastError, RequestError
from precast.runtime.request import Request

GRAMMAR_SECONDS = 5.0
"""Processor time that a call's grammar has in hand, for compiling and for masks."""
SECONDS_PER_TOKEN = 0.1
"""What each token gives back of that."""
GRAMMAR_MEMORY = 192 * 2**20
TRIAL_SECONDS, TRIAL_MEMORY = 0.5, 16 * 2**20
"""What any number of calls may each spend at once, up to the first mask. One that fails starts again, in turn."""
MOST_COSTLY = 2
"""Of calls that compile with the whole budget at once."""
MOST_WORKERS = 128
"""As many as can have a place in the batch. Further calls wait, as they would for that place."""

Answer = NDArray[np.uint8] | PrecastError | None
"""A mask with a bit for each token, why there is none, or None where any token may come next."""
_Question = tuple[int, Sequence[int] | None, "Future[Answer]"]
"""A guide's number, and the tokens that it has gained, or None once it has ended."""


def send(stream: BufferedIOBase, message: Any) -> None:
    pickle.dump(message, stream)
    stream.flush()


class RemoteGuide:
    """A guide that starts on each mask as soon as it has the token before it."""

    def __init__(self, worker: "_Worker", number: int, generated: Sequence[int]) -> None:
        self._worker = worker
        self._number = number
        self.answer = worker.ask(number, generated)

    def allowed(self) -> NDArray[np.bool_] | None:
        """Blocks unless `answer` is done."""
        if isinstance(answer := self.answer.result(), PrecastError):
            raise answer
        return None if answer is None else np.unpackbits(answer).view(np.bool_)

    def advance(self, token: int) -> None:
        self.answer = self._worker.ask(self._number, (token,))

    def close(self) -> None:
        self._worker.release(self._number)


class Workers:
    """Opens guides for one model, from any thread, without blocking."""

    def __init__(self, tokenizer_json: str, stop_tokens: Sequence[int]) -> None:
        self.lock = threading.Lock()
        self.by_call: dict[Hashable, _Worker] = {}
        self.costly_turns = threading.Semaphore(MOST_COSTLY)
        self._forker = _Forker((tokenizer_json, stop_tokens))
        self._waiting: deque[_Worker] = deque()
        self._threads = 0
        self._numbers = itertools.count()

    def open(self, request: Request) -> RemoteGuide:
        key = (request.call, request.seed, request.constraint, request.stop_token_ids)
        with self.lock:
            if (worker := self.by_call.get(key)) is None:
                if self._threads < MOST_WORKERS:
                    threading.Thread(target=self._serve, name="precast-grammar", daemon=True).start()
                    self._threads += 1
                worker = self.by_call[key] = _Worker(self, key, request)
                self._waiting.append(worker)
            worker.guides.add(number := next(self._numbers))
        return RemoteGuide(worker, number, request.generated)

    def close(self) -> None:
        with self.lock:
            guides = [(worker, number) for worker in self.by_call.values() for number in worker.guides]
        for worker, number in guides:
            worker.release(number)
        self._forker.close()

    def _serve(self) -> None:
        while True:
            with self.lock:
                if not self._waiting:
                    self._threads -= 1
                    return
                worker = self._waiting.popleft()
            worker.run(self._forker)


class _Worker:
    """This side of one call's process, which lives until the last of its guides is released."""

    def __init__(self, workers: Workers, key: Hashable, request: Request) -> None:
        self.guides: set[int] = set()
        self._workers = workers
        self._key = key
        self._request = request
        self._questions: queue.SimpleQueue[_Question | None] = queue.SimpleQueue()
        self._connection: socket.socket | None = None
        self._pending: _Question | None = None
        self._compiled = False

    def ask(self, number: int, tokens: Sequence[int] | None) -> "Future[Answer]":
        self._questions.put((number, tokens, answer := Future[Answer]()))
        return answer

    def release(self, number: int) -> None:
        with self._workers.lock:
            if number not in self.guides:
                return
            self.guides.remove(number)
            if self.guides:
                self.ask(number, None)
                return
            del self._workers.by_call[self._key]
            self._questions.put(None)
            if self._connection:
                with suppress(OSError):
                    self._connection.shutdown(socket.SHUT_RDWR)

    def run(self, forker: "_Forker") -> None:
        """Have each question answered. Once the process has gone, the answer is why."""
        failure = self._converse(forker, None)
        if failure and not self._compiled:
            with ExitStack() as turn:
                turn.enter_context(self._workers.costly_turns)
                failure = self._converse(forker, turn)
        while failure and self.guides and (question := self._pending or self._questions.get()):
            question[2].set_result(failure)
            self._pending = None

    def _converse(self, forker: "_Forker", turn: ExitStack | None) -> PrecastError | None:
        """Return why the process went early, if it did. It is on trial, unless it has a `turn` until its first mask."""
        if not self.guides:
            return None
        failure: PrecastError = GenerationError("No process could be started for the grammar. Try again.")
        with suppress(OSError, EOFError, pickle.UnpicklingError), forker.fork() as connection:
            with self._workers.lock:
                self._connection = connection
            try:
                with connection.makefile("rwb") as stream:
                    constraint = self._request.constraint
                    send(stream, constraint.reasoning.closing if constraint and constraint.reasoning else "")
                    pickle.load(stream)
                    failure = RequestError(
                        f"The schema, regex or grammar needs more than {GRAMMAR_SECONDS:g} s of processor time or "
                        f"{GRAMMAR_MEMORY >> 20} MiB of memory. Simplify it, or ask for fewer answers."
                    )
                    if not self.guides:
                        return None
                    send(stream, (constraint, self._request.stop_token_ids, turn is None))
                    while question := self._pending or self._questions.get():
                        self._pending = question
                        send(stream, question[:2])
                        question[2].set_result(pickle.load(stream))
                        self._pending, self._compiled = None, True
                        if turn:
                            turn.close()
                    return None
            finally:
                with self._workers.lock:
                    self._connection = None
        return failure


class _Forker:
    """The process that holds the vocabulary, and forks a worker for each socket that it is sent."""

    def __init__(self, model: tuple[str, Sequence[int]]) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._closed = False

    def fork(self) -> socket.socket:
        with self._lock:
            if self._closed:
                raise EOFError
            if not (self._control and self._process and self._process.poll() is None):
                self._control = self._start()
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
        return ours

    def close(self) -> None:
        self._closed = True
        with self._lock:
            if self._control and self._process:
                self._control.close()
                self._process.kill()
                self._process.wait()

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        # A process that forks must have no threads, and glibc reserves 64 MB of addresses for each arena.
        settings = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "MALLOC_ARENA_MAX": "1"}
        # Rust deadlocks if memory runs out while it takes a backtrace, and a process that sleeps meets no limit.
        settings |= {"RUST_BACKTRACE": "0", "RUST_LIB_BACKTRACE": "0"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "precast.runtime.sampling.worker"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={**os.environ, **settings, "PYTHONPATH": os.pathsep.join(sys.path)},
                # Out of reach of Ctrl-C, which is this process's to handle.
                process_group=0,
            )
        with ours.makefile("rwb") as stream:
            send(stream, self._model)
            pickle.load(stream)
        return ours
