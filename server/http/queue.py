"""How many requests are let in, and how they are ended when the server stops."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from precast.server import limits
from precast.server.errors import ApiError

MAX_QUEUE = 512
GRACE_PERIOD = 25

_RETRY = {"Retry-After": "1"}


class Ticket:
    """One admitted request. It takes a place in the queue for each of its answers."""

    def __init__(self, deadline: asyncio.Timeout) -> None:
        self.places = 0
        self.body_bytes = 0
        self.reason: ApiError | None = None
        self._deadline = deadline

    def interrupt(self, reason: ApiError) -> None:
        """Raise `reason` in the request, wherever it is waiting."""
        if self.reason is None:
            self.reason = reason
            self._deadline.reschedule(0)


class RequestQueue:
    """Counts the answers that are running or waiting, and refuses a request that would pass the limit."""

    def __init__(self, max_queue: int) -> None:
        self.draining = False
        self.max_requests = max_queue
        """Lower than `max_queue` where there are not that many connections to be had."""
        self._max_queue = max_queue
        self._max_bytes = limits.QUEUED_BYTES * max(max_queue, MAX_QUEUE) // MAX_QUEUE
        self._taken = self._body_bytes = 0
        self._tickets: set[Ticket] = set()

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[Ticket]:
        if self.draining:
            raise shutting_down()
        if self.max_requests <= len(self._tickets) < self._max_queue:
            raise _full(f"{self.max_requests} requests, for lack of connections", "the limit on open files (ulimit -n)")
        try:
            async with asyncio.timeout(None) as deadline:
                ticket = Ticket(deadline)
                self.reserve(ticket, 1)
                self._tickets.add(ticket)
                try:
                    yield ticket
                finally:
                    self._tickets.remove(ticket)
                    self._taken -= ticket.places
                    self._body_bytes -= ticket.body_bytes
        except TimeoutError:
            if ticket.reason is None:
                raise
            raise ticket.reason from None

    def reserve(self, ticket: Ticket, places: int) -> None:
        others = self._taken - ticket.places
        # A request that is alone may always run, or retrying it would never help.
        if others and others + places > self._max_queue:
            raise _full(f"{self._max_queue} answers", "--max-queue")
        self._taken, ticket.places = others + places, places

    def add_bytes(self, ticket: Ticket, count: int) -> None:
        """Count more of a request's body. What is made from it stays in memory until the request ends."""
        ticket.body_bytes += count
        self._body_bytes += count
        if self._body_bytes > self._max_bytes and ticket.body_bytes > limits.SMALL_BODY_BYTES:
            raise _full(f"{self._max_bytes:,} bytes of bodies", "--max-queue")

    def end_all(self) -> None:
        for ticket in self._tickets:
            ticket.interrupt(shutting_down())


def _full(limit: str, setting: str) -> ApiError:
    message = f"The queue is full, at {limit}. Retry shortly, or raise {setting}."
    return ApiError(429, message, code="rate_limit_exceeded", headers=_RETRY)


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Retry the request.", code="shutting_down", headers=_RETRY)
