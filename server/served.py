"""All that the server knows of the model behind it: its description, and the interface that runs it."""

from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from prometheus_client.core import Metric

from precast.runtime.bundle.manifest import Manifest
from precast.runtime.chat.infill import Infiller
from precast.runtime.chat.prompts import Prompter
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.engine.pooling import Vector
from precast.runtime.errors import RequestError
from precast.runtime.request import EngineStats, Request, Sampling, TokenEvent
from precast.server import limits


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """What a protocol needs to read a request and write its reply. It holds no weights."""

    name: str
    tokenizer: Tokenizer
    prompter: Prompter | None
    context: int
    default_sampling: Sampling
    generates: bool = True
    embeds: bool = False
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    chat_template: str | None = None

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        tokenizer: Tokenizer,
        context: int,
        alias: str | None,
        template: str | None,
        trust_special_tokens: bool = False,
    ) -> Self:
        tokenizer.check_large = partial(limits.check_text, context)
        prompter = None
        if template:
            chat_template = ChatTemplate(template, manifest.text.special_tokens)
            prompter = Prompter(chat_template, tokenizer, trust_special_tokens=trust_special_tokens)
        return cls(
            name=alias or manifest.name,
            tokenizer=tokenizer,
            prompter=prompter,
            context=context,
            default_sampling=Sampling(**manifest.text.sampling_defaults),  # type: ignore[arg-type]
            generates=manifest.components.decoder is not None,
            embeds=manifest.components.text_encoder is not None,
            special_tokens=manifest.text.special_tokens,
            chat_template=template,
        )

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
    dimensions: int | None


class Embeddings(NamedTuple):
    vectors: list[Vector]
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
        """Return a vector for each input. All are checked before any is run."""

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
