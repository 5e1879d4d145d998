"""Divides the cores among the libraries that are busy at one time.

Threads spin between launches, and a launch waits for any that has lost its core. So there must be no more than cores.
"""

import math
import threading
import time
import weakref

from precast.runtime.host.resources import default_threads

LINGER_SECONDS = 0.05
"""How long a library counts as busy after a call, which bridges the gap between two steps."""

_shares: tuple["weakref.ref[Share]", ...] = ()
_lock = threading.Lock()


class Share:
    """One library's claim on the cores. Enter it around each call, to get the number of threads for that call."""

    def __init__(self, threads: int) -> None:
        global _shares
        self._threads, self._cores = threads, default_threads()
        self._caller, self._busy_until = 0, 0.0
        with _lock:
            _shares = (*(each for each in _shares if each()), weakref.ref(self))

    def __enter__(self) -> int:
        self._caller, self._busy_until, now = threading.get_ident(), math.inf, time.monotonic()
        # By calling thread, since a model and its draft take turns on one.
        others = {
            share._caller: share._threads
            for each in _shares
            if (share := each()) and share._busy_until > now and share._caller != self._caller
        }
        if not others:
            return self._threads
        return min(self._threads, max(1, self._cores // (len(others) + 1), self._cores - sum(others.values())))

    def __exit__(self, *error: object) -> None:
        self._busy_until = time.monotonic() + LINGER_SECONDS
