"""Prometheus metrics, and one log line for each request."""

import time
from collections import Counter as Tally
from collections.abc import Collection, Iterator
from dataclasses import asdict
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from precast.server.errors import ERROR_KEY, ApiError, logger
from precast.server.protocols.replies import Reply
from precast.server.registry import Entry, Registry
from precast.server.served import Remote

REPLY_KEY = "precast.reply"
"""Where an endpoint leaves its reply in the request's scope."""
MODEL_KEY = "precast.model"
"""And the id of its model, which is never a client's own text."""

_GAUGES = {
    "healthy": ("healthy", "1 unless the model has stopped, or failed to load."),
    "loaded": ("model_loaded", "1 while the model is in memory."),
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
    def __init__(self, models: Registry) -> None:
        self.models = models
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "precast_http_requests", "Requests ended.", ["route", "status", "model"], registry=self.registry
        )
        self.first_token = Histogram(
            "precast_time_to_first_token_seconds",
            "From joining the queue to the first token.",
            ["model"],
            buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150),
            registry=self.registry,
        )
        self.speed = Histogram(
            "precast_tokens_per_second",
            "A request's speed after its first token.",
            ["model"],
            buckets=(1, 2, 5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000),
            registry=self.registry,
        )
        for choice in models.choices:
            self.first_token.labels(choice.name)
            self.speed.labels(choice.name)

    def collect(self) -> Iterator[Metric]:
        figures = {entry.card.name: _figures(entry) for entry in self.models.entries}
        families = {
            field: GaugeMetricFamily(f"precast_{name}", description, labels=["model"])
            for field, (name, description) in _GAUGES.items()
        } | {
            field: CounterMetricFamily(f"precast_{field}", description, labels=["model"])
            for field, description in (COUNTERS | {"model_loads": "Times that the model was loaded."}).items()
        }
        for field, family in families.items():
            for name, values in figures.items():
                family.add_metric([name], values[field])
            yield family
        for entry in self.models.entries:
            if entry.running and isinstance(entry.running.engine, Remote):
                yield from entry.running.engine.collect()


def _figures(entry: Entry) -> Tally[str]:
    figures = Tally({field: entry.past_counts[field] for field in COUNTERS})
    healthy = entry.error is None
    if entry.running:
        engine = entry.running.engine
        figures.update(asdict(engine.stats()))
        healthy = engine.reachable if isinstance(engine, Remote) else engine.healthy
    figures.update(healthy=healthy, loaded=bool(entry.running), model_loads=entry.loads, waiting=len(entry.waiting))
    return figures


class Monitor:
    """Middleware that records each request once it has ended. Of a client's text it logs the path and names alone."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str], chatter: Collection[str]) -> None:
        """The routes of `chatter` are called too often to log, unless they fail."""
        self._app = app
        self._metrics = metrics
        self._routes = routes
        self._chatter = chatter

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
        status, path, model = error.status if error else status, scope["path"], scope.get(MODEL_KEY, "")
        self._metrics.requests.labels(path if path in self._routes else "other", status, model).inc()
        if status == 200 and path in self._chatter:
            return
        line = f"{quote(scope['method'][:10])} {quote(path[:100], errors='replace')} {status} {seconds:.2f}s"
        if model and not self._metrics.models.lone:
            line += f" model={model}"
        if reply and reply.output_tokens:
            timings = reply.timings()
            self._metrics.first_token.labels(model).observe(timings["prompt_ms"] / 1000)
            if speed := timings["predicted_per_second"]:
                self._metrics.speed.labels(model).observe(speed)
            line += (
                f" prompt={reply.prompt_tokens} cached={reply.cached_tokens} output={reply.output_tokens}"
                f" first_token={timings['prompt_ms'] / 1000:.2f}s speed={speed:.1f}/s"
            )
        if error:
            named = error.code or error.field
            line += f" {quote(named[:100], '[]')}: {error.cause()}" if named else f" {error.cause()}"
        logger.info("%s", line)
