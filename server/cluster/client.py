"""The `EngineClient` of a cluster. An answer that loses its replica resumes from its next token on another."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import asdict, fields, replace
from typing import Protocol

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from precast.runtime.engine.admission import Admission
from precast.runtime.errors import GenerationError, PrecastError
from precast.runtime.request import EngineStats, Request, TokenEvent
from precast.server.cluster.messages import Attempt, Declined, Lost, Message, Report
from precast.server.errors import ApiError, logger
from precast.server.metrics import COUNTERS
from precast.server.served import EmbeddingRequest, Embeddings

MAX_SHARED_RETRIES = 2
"""Replica crashes that a request may see before it is retried alone, in case it is their cause."""
NO_REPLICA_SECONDS = 120.0
"""How long a request waits while there is no replica at all."""
_POLL_SECONDS = 5.0
_RETRY_SECONDS = 0.25


class Transport(Protocol):
    """Carries calls from a front end to the replicas."""

    def send(self, attempt: Attempt) -> AsyncGenerator[Message, None]:
        """Yield a replica's messages, once one is found. Closing the generator cancels the work."""

    async def poll(self) -> list[Report]: ...


class ClusterClient:
    healthy = True
    """Ray replaces an engine that stops, and requests wait for that."""
    stalled = False

    def __init__(self, transport: Transport, fingerprint: str, admission: Admission | None) -> None:
        self.reports: list[Report] = []
        self._last_stats: dict[str, EngineStats] = {}
        """The last figures of every replica ever seen, so that a total does not fall when one ends."""
        self._resumptions = 0
        self._transport = transport
        self._fingerprint = fingerprint
        self._admission = admission
        self._poll: asyncio.Task[list[Report]] | None = None

    def check(self, request: Request) -> None:
        if self._admission:
            self._admission.check(request)

    async def generate(self, request: Request) -> AsyncGenerator[TokenEvent, None]:
        tokens: list[int] = []

        def rest() -> Request:
            # The prompt's scores came with the first token.
            return replace(request, generated=(*request.generated, *tokens), score_prompt=False) if tokens else request

        async with aclosing(self._run_with_retries(rest)) as messages:
            async for events in messages:
                assert isinstance(events, list)
                for event in events:
                    if event.token is not None:
                        tokens.append(event.token)
                    yield event

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        async with aclosing(self._run_with_retries(lambda: request)) as messages:
            embeddings = await anext(messages)
        assert isinstance(embeddings, Embeddings)
        return embeddings

    async def poll(self) -> bool:
        if self._poll is None or self._poll.done():
            self._poll = asyncio.create_task(self._transport.poll())
        reports = await asyncio.shield(self._poll)
        self.reports = [report for report in reports if report.fingerprint == self._fingerprint]
        self._last_stats |= {report.replica: report.stats for report in self.reports}
        return self.reachable

    @property
    def reachable(self) -> bool:
        return bool(self.reports)

    def stats(self) -> EngineStats:
        live, totals = {report.replica for report in self.reports}, Counter[str]()
        for replica, stats in self._last_stats.items():
            totals.update({name: n for name, n in asdict(stats).items() if replica in live or name in COUNTERS})
        return EngineStats(**{field.name: totals[field.name] for field in fields(EngineStats)})

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("precast_replicas", "Replicas that answer.", len(self.reports))
        yield CounterMetricFamily("precast_resumptions", "Times that a request lost its replica.", self._resumptions)
        labels = ["replica", "node", "process"]
        load = GaugeMetricFamily("precast_replica_requests", "Answers running or waiting.", labels=labels)
        tokens = CounterMetricFamily("precast_replica_generated_tokens", "Tokens generated.", labels=labels)
        for report in self.reports:
            values = [report.replica, report.node, str(report.process)]
            load.add_metric(values, report.stats.running + report.stats.waiting)
            tokens.add_metric(values, report.stats.generated_tokens)
        yield from (load, tokens)

    async def _run_with_retries(
        self, work_left: Callable[[], Request | EmbeddingRequest]
    ) -> AsyncGenerator[Message, None]:
        """Yield results from one replica after another, until one has finished the work."""
        deaths, wait = 0, _ReplicaWait(self)
        while True:
            attempt = Attempt(work=work_left(), fingerprint=self._fingerprint, alone=deaths >= MAX_SHARED_RETRIES)
            try:
                async with aclosing(self._transport.send(attempt)) as messages:
                    message = await wait.first_of(messages)
                    while isinstance(message, list | Embeddings):
                        attempt.finished = isinstance(message, Embeddings) or message[-1].finish is not None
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
                await wait.check()
                continue
            if attempt.alone:
                raise GenerationError(
                    f"{deaths + 1} replicas died while they ran this request, the last with no other request on it. "
                    "It may be the cause, and is not tried again. Ray's logs say how they died."
                )
            deaths += 1
            self._resumptions += 1
            logger.warning("A request lost its replica, and goes on %s.", "alone" if deaths > 1 else "on another")


class _ReplicaWait:
    """A request's wait for a replica: unlimited while they are busy, and limited while there is none."""

    def __init__(self, engine: ClusterClient) -> None:
        self._engine = engine
        self._missing_since: float | None = None

    async def check(self) -> None:
        now = time.monotonic()
        self._missing_since = None if await self._engine.poll() else self._missing_since or now
        if self._missing_since and now - self._missing_since >= NO_REPLICA_SECONDS:
            message = f"No replica has been running for {NO_REPLICA_SECONDS:g} seconds. Ray's logs say why."
            raise ApiError(503, message, code="no_replica", headers={"Retry-After": "5"})

    async def first_of(self, messages: AsyncGenerator[Message, None]) -> Message:
        first = asyncio.ensure_future(anext(messages, Lost()))
        try:
            while not (await asyncio.wait([first], timeout=_POLL_SECONDS))[0]:
                await self.check()
        except BaseException:
            # The generator cannot be closed until this task has left it.
            first.cancel()
            await asyncio.wait([first])
            raise
        if not isinstance(first.result(), Declined):
            self._missing_since = None
        return first.result()
