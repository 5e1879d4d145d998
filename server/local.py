"""The `EngineClient` of a model that is loaded in this process."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace

from precast.runtime.engine.components import LoadedModel
from precast.runtime.engine.embedder import is_one_input
from precast.runtime.engine.pooling import Vector
from precast.runtime.errors import RequestError
from precast.runtime.request import Constraint, EngineStats, Request, Sampling, TokenEvent
from precast.server import limits
from precast.server.served import EmbeddingRequest, Embeddings
from precast.server.workers import Workers

TURN_TOKENS = 256
"""Tokens that a request embeds before it gives way to the others, or notices that its client has gone."""
STALLED_STEP_SECONDS = 300.0
"""Far longer than a step of a large model on a small machine."""


class LocalClient:
    """Generation runs on the engine's thread. Embedding runs on one more, where requests take turns."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._embedding_thread = ThreadPoolExecutor(1, "precast-encoder")
        self._workers = Workers()
        self._embedding_requests = self._embedded_tokens = 0

    def warm_up(self) -> None:
        """Start the process that runs grammars, for which the first constrained request would otherwise wait."""
        warm_up = Request(prompt=(0,), sampling=Sampling(), seed=0, max_tokens=0, constraint=Constraint())
        with contextlib.suppress(RequestError):
            list(self._loaded.engine.generate_blocking(warm_up))

    @property
    def healthy(self) -> bool:
        return self._loaded.healthy

    @property
    def stalled(self) -> bool:
        stuck = self._loaded.stats() is not None and self._loaded.engine.step_seconds > STALLED_STEP_SECONDS
        return stuck or self._workers.stalled

    def check(self, request: Request) -> None:
        self._loaded.engine.check(request)

    def generate(self, request: Request) -> AsyncGenerator[TokenEvent, None]:
        return self._loaded.engine.generate(request)

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        given = [request.inputs] if is_one_input(request.inputs) else request.inputs
        size = sum(len(each) if isinstance(each, str | list) else 1 for each in given)
        inputs = await self._workers.run(lambda: self._checked_inputs(request), size)
        vectors: list[Vector] = []
        self._embedding_requests += 1
        try:
            while len(vectors) < len(inputs):
                await asyncio.wrap_future(self._embedding_thread.submit(self._take_turn, inputs, vectors))
        finally:
            self._embedding_requests -= 1
        return Embeddings(vectors, sum(map(len, inputs)))

    def stats(self) -> EngineStats:
        if stats := self._loaded.stats():
            return stats
        idle, running = EngineStats(**{each.name: 0 for each in fields(EngineStats)}), min(self._embedding_requests, 1)
        waiting = self._embedding_requests - running
        return replace(idle, running=running, waiting=waiting, prompt_tokens=self._embedded_tokens)

    def close(self) -> None:
        self._embedding_thread.shutdown(cancel_futures=True)
        self._loaded.close()

    def _checked_inputs(self, request: EmbeddingRequest) -> list[list[int]]:
        embedder = self._loaded.embedder
        if request.dimensions not in (None, embedder.dimensions):
            raise RequestError(
                f"dimensions is {request.dimensions}, but this model's vectors have {embedder.dimensions}, "
                "and are not shortened. Leave it out.",
                "dimensions",
            )
        inputs, tokens = [], 0
        for ids in embedder.prepare_all(request.inputs):
            inputs.append(ids)
            tokens += len(ids)
            limits.check_size("The number of tokens in the inputs", tokens, limits.EMBEDDING_TOKENS, "input")
        return inputs

    def _take_turn(self, inputs: Sequence[Sequence[int]], vectors: list[Vector]) -> None:
        """Append the vectors of the next few inputs."""
        end = self._embedded_tokens + TURN_TOKENS
        while len(vectors) < len(inputs) and self._embedded_tokens < end:
            self._embedded_tokens += len(ids := inputs[len(vectors)])
            vectors.append(self._loaded.embedder.embed(ids))
