"""How many connections are open, and how long each may keep the server waiting."""

import asyncio
import math
import os
import resource
import socket
import time
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from precast.server import limits
from precast.server.errors import logger

_SPARE_DESCRIPTORS = 160
"""For the files that the process opens while it serves, and a pipe to each of up to 128 running grammars."""
_READ_BYTES = 2**14
"""What is parsed at a time. A body in chunks of one byte costs microseconds for each."""
_NEWCOMER_SECONDS = 0.25
"""How long an idle connection is safe from being closed for another, so that it has time to send its request."""
_POLL_SECONDS = 0.05
_LOG_SECONDS = 60


class Connections:
    """Accepts connections up to a limit. There, the one that has been idle longest makes room for the next."""

    def __init__(self, config: uvicorn.Config, state: ServerState) -> None:
        self.config, self.state = config, state
        self.limit = _connection_limit()
        self.idle: dict[_Connection, float] = {}
        """Those with no request in progress, and since when, the earliest first."""
        self.buffer = memoryview(bytearray(_READ_BYTES))
        self._quiet_until: dict[str, float] = {}

    async def accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
                await loop.connect_accepted_socket(lambda: _Connection(self), accepted)
            except OSError as error:
                self.warn(f"A connection could not be accepted: {error.strerror}.")
                await asyncio.sleep(_POLL_SECONDS)
            while len(self.state.connections) > self.limit:
                self.warn(f"The limit of {self.limit} connections is reached. Idle ones are closed to make room.")
                oldest, since = next(iter(self.idle.items()), (None, math.inf))
                if oldest and time.monotonic() - since > _NEWCOMER_SECONDS:
                    oldest.transport.abort()
                    await asyncio.sleep(0)
                else:
                    await asyncio.sleep(_POLL_SECONDS)

    def warn(self, message: str) -> None:
        """Log a line, at most once a minute however many connections cause it."""
        if (now := time.monotonic()) >= self._quiet_until.get(message, now):
            self._quiet_until[message] = now + _LOG_SECONDS
            logger.warning("%s", message)


class _Connection(H11Protocol, asyncio.BufferedProtocol):
    """uvicorn's connection, with deadlines for a request's headers and for reading a reply."""

    def __init__(self, owner: Connections) -> None:
        super().__init__(owner.config, owner.state, {})
        self._owner = owner
        self._application, self.app = self.app, self._serve
        self._requests = 0
        self._deadlines: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Any byte that the system does not take then pauses writing, the last few of a reply too.
        transport.set_write_buffer_limits(0)
        self._owner.idle[self] = time.monotonic()
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._owner.idle.pop(self, None)
        for name in list(self._deadlines):
            self._end_deadline(name)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._owner.buffer

    def buffer_updated(self, nbytes: int) -> None:
        # uvicorn limits the silence between requests, but forgets that limit at the first byte.
        if not self._requests:
            self._await_headers()
        self.data_received(bytes(self._owner.buffer[:nbytes]))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_deadline("read its reply", limits.STALL_SECONDS)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._end_deadline("read its reply")

    async def _serve(self, scope: Any, receive: Any, send: Any) -> None:
        self._end_deadline("send a request")
        self._owner.idle.pop(self, None)
        self._requests += 1
        try:
            await self._application(scope, receive, send)
        finally:
            self._requests -= 1
            if not self._requests and self in self.connections:
                self._owner.idle[self] = time.monotonic()
                if self.timeout_keep_alive_task is None:
                    self._await_headers()

    def _await_headers(self) -> None:
        self._start_deadline("send a request", limits.HEADER_SECONDS)

    def _start_deadline(self, duty: str, seconds: float) -> None:
        def expire() -> None:
            self._owner.warn(f"A client did not {duty} within {seconds:g} seconds. Such connections are closed.")
            self.transport.abort()

        if duty not in self._deadlines:
            self._deadlines[duty] = self.loop.call_later(seconds, expire)

    def _end_deadline(self, duty: str) -> None:
        if deadline := self._deadlines.pop(duty, None):
            deadline.cancel()


def _connection_limit() -> int:
    """Raise the process's limit on descriptors as far as is needed and allowed, and return how many connections fit."""
    taken = len(os.listdir("/dev/fd")) + _SPARE_DESCRIPTORS  # noqa: PTH208
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = limits.CONNECTIONS + taken if hard == resource.RLIM_INFINITY else min(limits.CONNECTIONS + taken, hard)
    if 0 <= soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(allowed - taken, 2)
