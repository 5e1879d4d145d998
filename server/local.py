"""The `EngineClient` of a model that is loaded in this process."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor

from precast.runtime.engine.components import LoadedModel
from precast.runtime.engine.embedder import Embedder
from precast.runtime.engine.encoder_inputs import Input, is_one_input
from precast.runtime.errors import RequestError
from precast.runtime.request import Constraint, EngineStats, Request, Sampling, TokenEvent
from precast.server import limits
from precast.server.served import EmbeddingRequest, Embeddings
from precast.server.workers import Workers

STALLED_STEP_SECONDS = 300.0
"""Far longer than a step of a large model on a small machine."""


class LocalClient:
    """Generation runs on the engine's thread. Embedding runs on one more, where requests take turns."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._embedding_thread = ThreadPoolExecutor(1, "precast-encoder")
        self._workers = Workers()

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
        return self._loaded.step_seconds > STALLED_STEP_SECONDS or self._workers.stalled

    def check(self, request: Request) -> None:
        self._loaded.engine.check(request)

    def generate(self, request: Request) -> AsyncGenerator[TokenEvent, None]:
        return self._loaded.engine.generate(request)

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        embedder = self._loaded.embedder(scores=request.query is not None)
        given = [request.inputs] if is_one_input(request.inputs) else request.inputs
        shared = len(request.query or "") + len(request.reading.prompt or "")
        size = sum(shared + (len(each) if isinstance(each, str | list) else 1) for each in given)
        with embedder.job(await self._workers.run(lambda: _checked_inputs(embedder, request), size)) as job:
            # Between steps, a request gives way to the others, or notices that its client has gone.
            while job.tokens_left:
                await asyncio.wrap_future(self._embedding_thread.submit(embedder.step, job))
        rows = await self._workers.run(lambda: embedder.result(job, request.dimensions), size)
        return Embeddings(rows, sum(len(each.ids) for each in job.inputs))

    def stats(self) -> EngineStats:
        return self._loaded.stats()

    def close(self) -> None:
        self._embedding_thread.shutdown(cancel_futures=True)
        self._loaded.close()


def _checked_inputs(embedder: Embedder, request: EmbeddingRequest) -> list[Input]:
    embedder.check_dimensions(request.dimensions)
    if request.query is None:
        field, read = "input", embedder.reader.texts(request.inputs, request.reading)
    else:
        field, read = "documents", embedder.reader.pairs(request.query, request.inputs, request.reading)
    inputs, tokens = [], 0
    for each in read:
        inputs.append(each)
        tokens += len(each.ids)
        limits.check_size("The number of tokens in the inputs", tokens, limits.EMBEDDING_TOKENS, field)
    return inputs
