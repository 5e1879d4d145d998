"""The child processes of `remote.py`: one that reads the vocabulary, and a fork of it for each call.

llguidance has limits of its own, but some of its work escapes them, none of it can be interrupted, and it aborts when
memory or stack runs out. So the system enforces the budget, by ending the process.
"""

import gc
import os
import pickle
import resource
import select
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from io import BufferedIOBase

import numpy as np

from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import RequestError
from precast.runtime.host.resources import limit_memory, return_freed_memory
from precast.runtime.sampling.grammar import Guides
from precast.runtime.sampling.remote import (
    GRAMMAR_MEMORY,
    GRAMMAR_SECONDS,
    SECONDS_PER_TOKEN,
    TRIAL_MEMORY,
    TRIAL_SECONDS,
    Answer,
    send,
)
from precast.runtime.sampling.sampler import Guide

_STACK = 64 * 2**20
"""llguidance recurses once for each rule, `$ref` or property of a chain. Only what is used costs memory."""
_NICENESS = 5


def main() -> None:
    control = socket.socket(fileno=0)
    with control.makefile("rwb") as stream:
        tokenizer_json, stop_tokens = pickle.load(stream)
        send(stream, None)
    guides = Guides(Tokenizer(tokenizer_json), stop_tokens)
    del tokenizer_json
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    @cache
    def prepare(closing: str) -> None:
        """Do here, once, what each fork would otherwise repeat."""
        with suppress(RequestError):
            guides.prepare(closing)
        gc.freeze()
        return_freed_memory()

    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with (
            suppress(OSError, EOFError),
            socket.socket(fileno=descriptors[0]) as connection,
            connection.makefile("rwb") as stream,
        ):
            prepare(pickle.load(stream))
            if os.fork() == 0:
                try:
                    control.close()
                    _work(guides, connection, stream)
                finally:
                    os._exit(0)


def _work(guides: Guides, connection: socket.socket, stream: BufferedIOBase) -> None:
    """Answer on another thread, and return as soon as the engine hangs up."""

    def answer() -> None:
        try:
            limit_memory(GRAMMAR_MEMORY)
            _answer(guides, stream)
        finally:
            os._exit(0)

    os.nice(_NICENESS)
    # Rust reports there before it aborts, and the request is told instead.
    os.dup2(1, 2)
    threading.stack_size(_STACK)
    threading.Thread(target=answer).start()
    hang_up = select.poll()
    hang_up.register(connection, select.POLLHUP)
    hang_up.poll()


def _allow_time(seconds: float) -> None:
    """Put off the SIGPROF that ends this process."""
    left, _ = signal.getitimer(signal.ITIMER_PROF)
    signal.setitimer(signal.ITIMER_PROF, min(GRAMMAR_SECONDS, left + seconds))


def _withhold_memory(size: int) -> None:
    """Keep back some of what `limit_memory` allowed, where it could set a limit."""
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    if most != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (max(most - size, 0), most))


def _answer(guides: Guides, stream: BufferedIOBase) -> None:
    send(stream, None)
    constraint, stop_token_ids, on_trial = pickle.load(stream)
    _allow_time(TRIAL_SECONDS if on_trial else GRAMMAR_SECONDS)
    _withhold_memory(GRAMMAR_MEMORY - TRIAL_MEMORY if on_trial else 0)
    start: Callable[[], Guide] | RequestError
    try:
        start = guides.compile(constraint, stop_token_ids)
    except RequestError as error:
        start = error
    running: dict[int, Guide] = {}
    while True:
        number, tokens = pickle.load(stream)
        answer: Answer = None
        if isinstance(start, RequestError):
            answer = start
        elif tokens is None:
            running.pop(number, None)
        else:
            try:
                guide = running[number] = running.get(number) or start()
                for token in tokens:
                    _allow_time(SECONDS_PER_TOKEN)
                    guide.advance(token)
                answer = None if (allowed := guide.allowed()) is None else np.packbits(allowed)
            except RequestError as error:
                answer = error
        if on_trial:
            if isinstance(answer, RequestError):
                # llguidance reports some lack of memory as a grammar's fault, so only the whole budget may refuse.
                return
            on_trial = False
            _allow_time(GRAMMAR_SECONDS - TRIAL_SECONDS)
            _withhold_memory(0)
        send(stream, answer)


if __name__ == "__main__":
    main()
