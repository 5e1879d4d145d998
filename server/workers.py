"""Threads for the work that a request causes before the model runs: parsing, the template and tokenizing."""

import asyncio
import ctypes
import gc
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from precast.runtime.errors import RequestError
from precast.runtime.host.resources import return_freed_memory
from precast.server import limits

Result = TypeVar("Result")

_LANES = {limits.SMALL_BODY_BYTES: 4, 2**20: 2, math.inf: 1}
"""Threads by the most bytes of input. The largest inputs take turns, since each may need many times its size."""
_POLL_SECONDS = 0.25
_SETTLING_SECONDS = 0.5


class _Stopped(BaseException):
    """Raised in a thread whose work is no longer wanted. It is no `Exception`, so that the work cannot catch it."""


class _Task(Generic[Result]):
    """A call that another thread can stop, at any line of Python. Native code first runs to its end."""

    def __init__(self, function: Callable[[], Result], running: set["_Task[Any]"]) -> None:
        self._function = function
        self._running = running
        self._lock = threading.Lock()
        self._thread: int | None = None
        self._stopped = False
        self._started = math.inf

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def run(self) -> Result:
        self._started = time.monotonic()
        self._running.add(self)
        try:
            return self._run_until_stopped()
        finally:
            self._running.remove(self)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(_Stopped))

    def _run_until_stopped(self) -> Result:
        try:
            with self._lock:
                if self._stopped:
                    raise _Stopped
                self._thread = threading.get_ident()
            return self._function()
        finally:
            with self._lock:
                self._thread = None


class _Lane:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.pool = ThreadPoolExecutor(threads, "precast-prepare")
        self.running: set[_Task[Any]] = set()


class Workers:
    """Runs functions that change nothing shared, in lanes by size, so that small work never waits behind large."""

    def __init__(self) -> None:
        self._lanes = {size: _Lane(threads) for size, threads in _LANES.items()}
        self._returning = False

    @property
    def stalled(self) -> bool:
        """Whether all the threads of a lane are long past their time, in native code that cannot be stopped."""
        return any(
            sum(task.seconds > 2 * limits.PREPARING_SECONDS for task in lane.running.copy()) == lane.threads
            for lane in self._lanes.values()
        )

    async def run(self, function: Callable[[], Result], size: int) -> Result:
        """Return what a function makes of `size` bytes. It is stopped once it is cancelled, or has taken too long."""
        lane = next(lane for most, lane in self._lanes.items() if size <= most)
        task = _Task(function, lane.running)
        future = asyncio.wrap_future(lane.pool.submit(task.run))
        try:
            while not (await asyncio.wait([future], timeout=_POLL_SECONDS))[0]:
                if task.seconds > limits.PREPARING_SECONDS:
                    raise RequestError(
                        f"Reading this request took past the limit of {limits.PREPARING_SECONDS:g} seconds. "
                        "Send fewer messages, or simpler tools, schemas or grammars."
                    )
            return future.result()
        finally:
            if future.cancel():
                task.stop()
            # An error's traceback holds this frame, and the future holds the error: a cycle around the whole request.
            del future

    def return_memory_soon(self) -> None:
        """Give the system back what a large request has freed, once for all that end at about the same time."""

        def start() -> None:
            self._returning = False
            self._lanes[math.inf].pool.submit(_return_memory)

        if not self._returning:
            self._returning = True
            asyncio.get_running_loop().call_later(_SETTLING_SECONDS, start)


def _return_memory() -> None:
    gc.collect()
    return_freed_memory()
