"""How many requests are let in, and how they are ended when the server stops."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from precast.server.errors import ApiError

MAX_QUEUE = 512
GRACE_PERIOD = 25

_RETRY = {"Retry-After": "1"}


class Ticket:
    """One admitted request. It takes a place in the queue for each of its answers."""

    def __init__(self, deadline: asyncio.Timeout) -> None:
        self.places = 0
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
        self._max_queue = max_queue
        self._taken = 0
        self._tickets: set[Ticket] = set()

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[Ticket]:
        if self.draining:
            raise shutting_down()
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
        except TimeoutError:
            if ticket.reason is None:
                raise
            raise ticket.reason from None

    def reserve(self, ticket: Ticket, places: int) -> None:
        others = self._taken - ticket.places
        # A request that is alone may always run, or retrying it would never help.
        if others and others + places > self._max_queue:
            message = f"The queue is full, at {self._max_queue} answers. Retry shortly, or raise --max-queue."
            raise ApiError(429, message, code="rate_limit_exceeded", headers=_RETRY)
        self._taken, ticket.places = others + places, places

    def end_all(self) -> None:
        for ticket in self._tickets:
            ticket.interrupt(shutting_down())


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Retry the request.", code="shutting_down", headers=_RETRY)
