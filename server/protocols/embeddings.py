"""POST /v1/embeddings, and an encoder in the place of the engine."""

import asyncio
import base64
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from typing import Literal, NoReturn

from msgspec import Struct

from precast.runtime.engine.embedder import Embedder, is_one_input
from precast.runtime.engine.pooling import Vector
from precast.runtime.errors import RequestError
from precast.runtime.request import EngineStats, Request, TokenEvent
from precast.server import limits
from precast.server.http.endpoint import Deferred
from precast.server.protocols.fields import Document, parse
from precast.server.served import ServedModel

TURN_TOKENS = 256
"""A request gives way to the others, or notices that its client has gone, after about this many tokens."""

# What vLLM, llama-server and Text Embeddings Inference take, each with the values that change nothing.
_UNSUPPORTED = {
    "add_special_tokens": (True,),
    "embd_normalize": (),
    "embed_dtype": ("float32",),
    "messages": (),
    "normalize": (),
    "pooling": (),
    "prompt_name": (),
    "stream": (False,),
    "truncate": (False,),
    "truncate_prompt_tokens": (),
}


class Body(Struct):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


@dataclass(frozen=True)
class _Work:
    inputs: Sequence[Sequence[int]]
    as_base64: bool

    def turns(self) -> Iterator[list[Sequence[int]]]:
        turn: list[Sequence[int]] = []
        for ids in self.inputs:
            if turn and sum(map(len, turn)) + len(ids) > TURN_TOKENS:
                yield turn
                turn = []
            turn.append(ids)
        yield turn


class Encodes(ABC):
    """A backend that gives embeddings, and refuses all else."""

    model: ServedModel

    @abstractmethod
    def create(self, data: bytes, *_: object) -> Deferred: ...

    def refuse(self, *_: object) -> NoReturn:
        raise RequestError(f"{self.model.name} is an encoder, and generates no text. Use /v1/embeddings.", "model")

    def check(self, request: Request) -> None:
        self.refuse()

    def generate(self, request: Request) -> AsyncGenerator[TokenEvent, None]:
        self.refuse()


class EncoderBackend(Encodes):
    """One thread runs every input, and requests take turns on it."""

    healthy = True

    def __init__(self, embedder: Embedder, alias: str | None) -> None:
        self.model = ServedModel.of(embedder.bundle.manifest, embedder.tokenizer, embedder.context, alias)
        self._embedder = embedder
        self._thread = ThreadPoolExecutor(1, "precast-encoder")
        self._requests = self._tokens = 0

    def stats(self) -> EngineStats:
        idle, running = EngineStats(**{field.name: 0 for field in fields(EngineStats)}), min(self._requests, 1)
        return replace(idle, running=running, waiting=self._requests - running, prompt_tokens=self._tokens)

    def describe(self) -> list[str]:
        return self._embedder.describe()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def create(self, data: bytes, *_: object) -> Deferred:
        """Every input is checked before any is run."""
        body, embedder = parse(data, Body, _UNSUPPORTED), self._embedder
        if body.dimensions not in (None, embedder.dimensions):
            raise RequestError(
                f"dimensions is {body.dimensions}, but the vectors of {self.model.name} have {embedder.dimensions}, "
                "and are not shortened. Leave it out.",
                "dimensions",
            )
        if not is_one_input(body.input):
            limits.check_size("The number of inputs", len(body.input), limits.EMBEDDING_INPUTS, "input")
        inputs, tokens = [], 0
        for ids in embedder.prepare_all(body.input):
            inputs.append(ids)
            tokens += len(ids)
            limits.check_size("The number of tokens in the inputs", tokens, limits.EMBEDDING_TOKENS, "input")
        if not inputs:
            raise RequestError("input is an empty list. Give at least one text.", "input")
        return Deferred(lambda: self._answer(_Work(inputs, body.encoding_format == "base64")))

    async def _answer(self, work: _Work) -> Document:
        loop = asyncio.get_running_loop()
        vectors: list[str | list[float]] = []
        self._requests += 1
        try:
            for turn in work.turns():
                vectors += await loop.run_in_executor(self._thread, self._run, turn, work.as_base64)
        finally:
            self._requests -= 1
        tokens = sum(map(len, work.inputs))
        return {
            "object": "list",
            "data": [{"object": "embedding", "index": at, "embedding": each} for at, each in enumerate(vectors)],
            "model": self.model.name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _run(self, inputs: Sequence[Sequence[int]], as_base64: bool) -> list[str | list[float]]:
        self._tokens += sum(map(len, inputs))
        return [_spell(self._embedder.embed(ids), as_base64) for ids in inputs]


def _spell(vector: Vector, as_base64: bool) -> str | list[float]:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else list(vector.tolist())
