"""Replicas in the place of the engine. An answer that loses its replica goes on from its next token on another."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Protocol

from prometheus_client.core import Metric

from precast.runtime.engine.admission import Admission
from precast.runtime.errors import GenerationError, PrecastError
from precast.runtime.request import EngineStats, Request, TokenEvent
from precast.server.cluster.census import Census
from precast.server.cluster.messages import Attempt, Declined, Lost, Message, Report
from precast.server.errors import ApiError, logger
from precast.server.http.endpoint import Deferred
from precast.server.protocols.embeddings import Encodes
from precast.server.protocols.fields import Document
from precast.server.served import ServedModel

DEATHS_IN_COMPANY = 2
"""Work that has outlived this many replicas may be what kills them, and gets one more, to itself."""
PATIENCE_SECONDS = 120.0
"""How long a request waits while there is no replica at all."""
_LOOK_SECONDS = 5.0
_RETRY_SECONDS = 0.25


class Link(Protocol):
    def send(self, attempt: Attempt) -> AsyncGenerator[Message, None]:
        """Yield a replica's messages, once one is found. Closing the generator cancels the work."""

    async def survey(self) -> list[Report]: ...


class Replicas:
    healthy = True
    """Ray replaces an engine that stops, and requests wait for that."""

    def __init__(self, link: Link, fingerprint: str) -> None:
        self.census = Census()
        self._link = link
        self._fingerprint = fingerprint
        self._survey: asyncio.Task[list[Report]] | None = None

    async def survey(self) -> bool:
        if self._survey is None or self._survey.done():
            self._survey = asyncio.create_task(self._link.survey())
        reports = await asyncio.shield(self._survey)
        self.census.update([report for report in reports if report.fingerprint == self._fingerprint])
        return self.reachable

    @property
    def reachable(self) -> bool:
        return bool(self.census.reports)

    def stats(self) -> EngineStats:
        return self.census.stats()

    def collect(self) -> Iterator[Metric]:
        return self.census.collect()

    async def _pursue(self, work_left: Callable[[], Request | bytes]) -> AsyncGenerator[Message, None]:
        """Yield results from one replica after another, until one has finished the work."""
        deaths, patience = 0, _Patience(self)
        while True:
            attempt = Attempt(work=work_left(), fingerprint=self._fingerprint, alone=deaths >= DEATHS_IN_COMPANY)
            try:
                async with aclosing(self._link.send(attempt)) as messages:
                    message = await patience.first_of(messages)
                    while isinstance(message, list | dict):
                        attempt.finished = isinstance(message, dict) or message[-1].finish is not None
                        yield message
                        if attempt.finished:
                            return
                        message = await anext(messages, Lost())
            finally:
                attempt.ended = True
            if isinstance(message, PrecastError):
                raise message
            if isinstance(message, Declined):
                await asyncio.sleep(_RETRY_SECONDS)
                await patience.look()
                continue
            if attempt.alone:
                raise GenerationError(
                    f"{deaths + 1} replicas died while they ran this request, the last with no other request on it. "
                    "It may be the cause, and is not tried again. Ray's logs say how they died."
                )
            deaths += 1
            self.census.resumptions += 1
            logger.warning("A request lost its replica, and goes on %s.", "alone" if deaths > 1 else "on another")


class _Patience:
    """Tells a long wait for a busy replica, which is endured, from a wait for one that does not exist."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._missing_since: float | None = None

    async def look(self) -> None:
        now = time.monotonic()
        self._missing_since = None if await self._replicas.survey() else self._missing_since or now
        if self._missing_since and now - self._missing_since >= PATIENCE_SECONDS:
            message = f"No replica has been running for {PATIENCE_SECONDS:g} seconds. Ray's logs say why."
            raise ApiError(503, message, code="no_replica", headers={"Retry-After": "5"})

    async def first_of(self, messages: AsyncGenerator[Message, None]) -> Message:
        first = asyncio.ensure_future(anext(messages, Lost()))
        try:
            while not (await asyncio.wait([first], timeout=_LOOK_SECONDS))[0]:
                await self.look()
        except BaseException:
            # The generator cannot be closed until this task has left it.
            first.cancel()
            await asyncio.wait([first])
            raise
        if not isinstance(first.result(), Declined):
            self._missing_since = None
        return first.result()


class Decoders(Replicas):
    def __init__(self, link: Link, fingerprint: str, admission: Admission) -> None:
        super().__init__(link, fingerprint)
        self._admission = admission

    def check(self, request: Request) -> None:
        self._admission.check(request)

    async def generate(self, request: Request) -> AsyncGenerator[TokenEvent, None]:
        tokens: list[int] = []

        def rest() -> Request:
            # The prompt's scores came with the first token.
            return replace(request, generated=(*request.generated, *tokens), score_prompt=False) if tokens else request

        async with aclosing(self._pursue(rest)) as messages:
            async for events in messages:
                assert isinstance(events, list)
                for event in events:
                    if event.token is not None:
                        tokens.append(event.token)
                    yield event


class Encoders(Replicas, Encodes):
    """A replica reads the body, since what it accepts depends on the loaded encoder."""

    def __init__(self, link: Link, fingerprint: str, model: ServedModel) -> None:
        super().__init__(link, fingerprint)
        self.model = model

    def create(self, data: bytes, *_: object) -> Deferred:
        async def finish() -> Document:
            async with aclosing(self._pursue(lambda: data)) as messages:
                document = await anext(messages)
            assert isinstance(document, dict)
            return document

        return Deferred(finish)
