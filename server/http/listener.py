"""Listens on a socket, and runs the application there until a signal says to stop."""

import asyncio
import errno
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from precast.runtime.errors import PrecastError
from precast.server.errors import logger
from precast.server.http.connections import Connections
from precast.server.http.queue import RequestQueue

_BACKLOG = 2048
# Longer than clients and proxies keep an idle connection, so that they never send on one that is being closed.
_KEEP_ALIVE_SECONDS = 120
_FINAL_WRITE_SECONDS = 2


def listen(host: str, port: int) -> socket.socket:
    """Take an address. Connections wait there until `serve` is called."""
    try:
        # asyncio turns off Nagle's algorithm only where the socket names its protocol.
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    except (OSError, UnicodeError):
        raise PrecastError(f"The host {host!r} is unknown. Give --host an address of this machine.") from None
    family, kind, protocol, _, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise PrecastError(f"Port {port} on {host} is in use. Stop what uses it, or pick another --port.") from None
        raise PrecastError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Pick another --host or --port."
        ) from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """The first signal stops admitting requests. The end of the grace period, or a second, ends those that remain."""

    def __init__(self, app: ASGIApp, queue: RequestQueue, grace_period: float, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            # Named, or installing Ray would swap in uvloop and httptools, which come with it.
            loop="asyncio",
            http="h11",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._queue = queue
        self._grace_period = grace_period
        self._on_ready = on_ready
        self._signalled_again = False
        self.signals: SimpleQueue[int] = SimpleQueue()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn is given no socket, because it would accept connections until the process had no descriptor left.
        await super().startup([])
        connections = Connections(self.config, self.server_state)
        # The rest are left for /health, and for telling the others to retry.
        self._queue.max_requests = connections.limit * 7 // 8
        self._accepting = [asyncio.create_task(connections.accept(listener)) for listener in sockets or ()]
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signalled_again = self.should_exit
        self.should_exit = self._queue.draining = True
        self.signals.put(sig)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            logger.info("Stopping. Requests have %g s to finish; signal again to end them now.", self._grace_period)
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        closing = asyncio.create_task(super().shutdown(sockets))
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._grace_period
        while not (closing.done() or self._signalled_again or clock() >= deadline):
            await asyncio.wait([closing], timeout=0.05)
        self._queue.end_all()
        await asyncio.wait([closing], timeout=_FINAL_WRITE_SECONDS)
        closing.cancel()


def serve(
    app: ASGIApp,
    listener: socket.socket,
    queue: RequestQueue,
    grace_period: float,
    exit_seconds: float,
    on_ready: Callable[[], None],
) -> None:
    """Run until a signal has come and the requests have ended. `on_ready` is called once signals are handled.

    The process is ended by force if it is still there `exit_seconds` after the grace period.
    """
    server = Server(app, queue, grace_period, on_ready)
    watchdog = (server.signals, grace_period, exit_seconds)
    threading.Thread(target=_force_exit, args=watchdog, name="precast-watchdog", daemon=True).start()
    server.run([listener])


def _force_exit(signals: SimpleQueue[int], grace_period: float, exit_seconds: float) -> None:
    signals.get()
    with suppress(Empty):
        signals.get(timeout=min(grace_period, threading.TIMEOUT_MAX))
    time.sleep(exit_seconds)
    # On a timer, since what is stuck may be the log itself, on a pipe that nobody reads.
    threading.Timer(0.2, os._exit, [0]).start()
    logger.warning("Some work did not stop, and is abandoned.")
