"""All that the server knows of a model behind it: its description, and the interface that runs it."""

import hashlib
import math
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from prometheus_client.core import Metric

from precast.runtime.bundle.manifest import Manifest
from precast.runtime.chat.dialects.dialect import Dialect
from precast.runtime.chat.images import ImageReader
from precast.runtime.chat.infill import Infiller, can_infill
from precast.runtime.chat.prompts import Prompter
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.arrays import Floats
from precast.runtime.engine.components import NO_RERANKER
from precast.runtime.engine.encoder_inputs import Reading
from precast.runtime.errors import RequestError
from precast.runtime.request import EngineStats, Request, Sampling, TokenEvent
from precast.server import limits

Ability = Literal["completion", "chat", "tools", "reasoning", "vision", "embedding", "rerank"]

_LACKING: dict[Ability, str] = {
    "completion": "is an encoder, and generates no text. Use /v1/embeddings, or /v1/rerank for a reranker.",
    "embedding": "generates text or reranks, and gives no embeddings. Serve an embedding model.",
    "rerank": NO_RERANKER,
}
"""The refusal for each ability that a route needs."""


def abilities_of(manifest: Manifest, dialect: Dialect | None) -> tuple[Ability, ...]:
    """Return what a model can do. `dialect` is None where it has no chat template."""
    generates, encoder = manifest.components.decoder is not None, manifest.components.text_encoder
    has: dict[Ability, object] = {
        "completion": generates,
        "chat": generates and dialect,
        "tools": generates and dialect and dialect.declares_tools,
        "reasoning": generates and dialect and dialect.reasoning,
        "vision": dialect and manifest.components.image_encoder,
        "embedding": encoder and not encoder.scores,
        "rerank": encoder and encoder.scores,
    }
    return tuple(ability for ability, present in has.items() if present)


class Details(NamedTuple):
    """What a listing says of a model's bundle."""

    family: str = ""
    parameters: int = 0
    quantization: str = ""
    width: int = 0
    size: int = 0
    digest: str = "0" * 64
    on_gpu: bool = False
    infills: bool = False
    chat_template: str | None = None

    @classmethod
    def of(cls, manifest: Manifest, tokenizer: Tokenizer, chat_template: str | None) -> "Details":
        encoder, files = manifest.components.text_encoder, manifest.files.values()
        return cls(
            family=str(manifest.config.get("model_type", "")),
            parameters=sum(math.prod(tensor.shape) for tensor in manifest.tensors),
            quantization=manifest.quantization,
            width=encoder.dimensions if encoder else manifest.main.hidden_size,
            size=sum(file.size for file in files),
            digest=hashlib.sha256(" ".join(sorted(file.sha256 for file in files)).encode()).hexdigest(),
            on_gpu=manifest.target.device != "cpu",
            infills=not encoder and can_infill(tokenizer),
            chat_template=chat_template,
        )


class Card(NamedTuple):
    """What is known of a model whether or not it is loaded."""

    name: str
    context: int
    abilities: tuple[Ability, ...]
    """There are none for a bundle that could not be read, whose requests get that error."""
    adapters: tuple[str, ...] = ()
    """Names that select it with an adapter."""
    sampling: Sampling = Sampling()
    details: Details = Details()

    def require(self, ability: Ability) -> None:
        if self.abilities and ability not in self.abilities:
            raise RequestError(f"{self.name} {_LACKING[ability]}", "model")


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """What a protocol needs to read a request and write its reply. It holds no weights."""

    name: str
    tokenizer: Tokenizer
    prompter: Prompter | None
    context: int
    default_sampling: Sampling
    abilities: tuple[Ability, ...] = ("completion", "chat")
    adapter: str | None = None
    """The adapter that the request's `model` chose."""
    adapters: Mapping[str, "ServedModel"] = field(default_factory=dict)
    """The model as each of its adapters makes it."""
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    details: Details = field(default_factory=Details)

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        tokenizer: Tokenizer,
        context: int,
        alias: str | None,
        template: str | None,
        trust_special_tokens: bool = False,
        max_image_tokens: int | None = None,
    ) -> "ServedModel":
        tokenizer.check_large = partial(limits.check_text, context)
        images = ImageReader.of(manifest, tokenizer, context, max_image_tokens)

        @cache
        def with_template(template: str | None) -> "ServedModel":
            prompter = None
            if template:
                chat_template = ChatTemplate(template, manifest.text.special_tokens)
                prompter = Prompter(chat_template, tokenizer, trust_special_tokens, images)
            return cls(
                name=alias or manifest.name,
                tokenizer=tokenizer,
                prompter=prompter,
                context=context,
                default_sampling=Sampling(**manifest.text.sampling_defaults),  # type: ignore[arg-type]
                abilities=abilities_of(manifest, prompter.dialect if prompter else None),
                special_tokens=manifest.text.special_tokens,
                chat_template=template,
                details=Details.of(manifest, tokenizer, template),
            )

        adapters = {
            each.name: replace(with_template(each.chat_template or template), name=each.name, adapter=each.name)
            for each in manifest.adapters
        }
        return replace(with_template(template), adapters=adapters)

    @property
    def card(self) -> Card:
        return Card(self.name, self.context, self.abilities, tuple(self.adapters), self.default_sampling, self.details)

    @property
    def generates(self) -> bool:
        return "completion" in self.abilities

    def with_adapter(self, adapter: str | None) -> "ServedModel":
        return self if adapter is None else self.adapters[adapter]

    @cached_property
    def infiller(self) -> Infiller:
        """Raises `RequestError` for a model that cannot fill in a middle."""
        return Infiller(self.tokenizer, self.name)

    def require_prompter(self) -> Prompter:
        if self.prompter is None:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template FILE."
            )
        return self.prompter


class EmbeddingRequest(NamedTuple):
    inputs: str | Sequence[Any]
    reading: Reading
    dimensions: int | None = None
    query: str | None = None
    """With one, the inputs are a reranker's documents, and each row is a score."""


class Embeddings(NamedTuple):
    rows: Floats
    tokens: int


class EngineClient(Protocol):
    """Runs requests, on a model in this process or on replicas. No method may block."""

    @property
    def healthy(self) -> bool: ...

    @property
    def stalled(self) -> bool:
        """Whether it has work, and has long got nowhere with it."""

    def check(self, request: Request) -> None:
        """Raise `RequestError` for a request that `generate` would refuse at once. It runs on one of `Workers`."""

    def generate(self, request: Request) -> AsyncGenerator[TokenEvent, None]:
        """Yield an answer's tokens. Closing the generator cancels the request."""

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        """Return a row for each input. All are checked before any is run."""

    def stats(self) -> EngineStats: ...


@runtime_checkable
class Remote(Protocol):
    """What an `EngineClient` adds when its engines are in other processes."""

    @property
    def reachable(self) -> bool:
        """Whether any engine answered the last poll."""

    async def poll(self) -> bool:
        """Bring `stats`, `collect` and `reachable` up to date, and return the last."""

    def collect(self) -> Iterator[Metric]: ...
