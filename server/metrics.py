"""Prometheus metrics, and one log line for each request."""

import time
from collections.abc import Collection, Iterator
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from precast.server.errors import ERROR_KEY, ApiError, logger
from precast.server.protocols.replies import Reply
from precast.server.served import EngineClient, Remote

REPLY_KEY = "precast.reply"
"""Where an endpoint leaves its reply in the request's scope."""

_GAUGES = {
    "waiting": ("requests_waiting", "Answers in the queue."),
    "running": ("requests_running", "Answers being computed."),
    "pages": ("cache_pages", "Pages that the KV cache holds."),
    "pages_in_use": ("cache_pages_in_use", "Pages held by running answers."),
    "pages_cached": ("cache_pages_cached", "Idle pages kept for the prefix cache."),
}
COUNTERS = {
    "prompt_tokens": "Tokens of prompts, cached ones included.",
    "cached_tokens": "Tokens of prompts that came from the prefix cache.",
    "generated_tokens": "Tokens generated.",
    "preemptions": "Times that an answer gave up its pages.",
    "drafted_tokens": "Draft tokens proposed by speculation.",
    "accepted_tokens": "Draft tokens that were accepted.",
}


class Metrics(Collector):
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter("precast_http_requests", "Requests ended.", ["route", "status"], registry=self.registry)
        self.first_token = Histogram(
            "precast_time_to_first_token_seconds",
            "From joining the queue to the first token.",
            buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150),
            registry=self.registry,
        )
        self.speed = Histogram(
            "precast_tokens_per_second",
            "A request's speed after its first token.",
            buckets=(1, 2, 5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000),
            registry=self.registry,
        )

    def collect(self) -> Iterator[Metric]:
        engine, stats = self._engine, self._engine.stats()
        healthy = engine.reachable if isinstance(engine, Remote) else engine.healthy
        yield GaugeMetricFamily("precast_healthy", "1 while an engine runs.", healthy)
        if isinstance(engine, Remote):
            yield from engine.collect()
        for field, (name, description) in _GAUGES.items():
            yield GaugeMetricFamily(f"precast_{name}", description, getattr(stats, field))
        for field, description in COUNTERS.items():
            yield CounterMetricFamily(f"precast_{field}", description, getattr(stats, field))


class Monitor:
    """Middleware that records each request once it has ended. Of a client's text it logs the path and names alone."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self._app = app
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status = time.perf_counter(), 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            self._record(scope, status, time.perf_counter() - started)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # Taken out, because the connection keeps its last scope for as long as it stays open.
        error: ApiError | None = scope.pop(ERROR_KEY, None)
        reply: Reply | None = scope.pop(REPLY_KEY, None)
        status, path = error.status if error else status, scope["path"]
        self._metrics.requests.labels(path if path in self._routes else "other", status).inc()
        line = f"{quote(scope['method'][:10])} {quote(path[:100], errors='replace')} {status} {seconds:.2f}s"
        if reply and reply.output_tokens:
            timings = reply.timings()
            self._metrics.first_token.observe(timings["prompt_ms"] / 1000)
            if speed := timings["predicted_per_second"]:
                self._metrics.speed.observe(speed)
            line += (
                f" prompt={reply.prompt_tokens} cached={reply.cached_tokens} output={reply.output_tokens}"
                f" first_token={timings['prompt_ms'] / 1000:.2f}s speed={speed:.1f}/s"
            )
        if error:
            named = error.code or error.field
            line += f" {quote(named[:100], '[]')}: {error.cause()}" if named else f" {error.cause()}"
        logger.info("%s", line)
