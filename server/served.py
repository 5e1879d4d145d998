"""All that the server knows of the model behind it."""

from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

from prometheus_client.core import Metric

from precast.runtime.bundle.manifest import Manifest
from precast.runtime.chat.prompts import Prompter
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import RequestError
from precast.runtime.request import EngineStats, Request, Sampling, TokenEvent


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """What a protocol needs to read a request and write its reply. It holds no weights."""

    name: str
    tokenizer: Tokenizer
    prompter: Prompter | None
    context: int
    default_sampling: Sampling

    @classmethod
    def of(
        cls, manifest: Manifest, tokenizer: Tokenizer, context: int, alias: str | None, template: str | None = None
    ) -> Self:
        return cls(
            name=alias or manifest.name,
            tokenizer=tokenizer,
            prompter=Prompter(ChatTemplate(template, manifest.text.special_tokens), tokenizer) if template else None,
            context=context,
            default_sampling=Sampling(**manifest.text.sampling_defaults),  # type: ignore[arg-type]
        )

    def require_prompter(self) -> Prompter:
        if self.prompter is None:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template FILE."
            )
        return self.prompter


class EngineClient(Protocol):
    """Turns requests into tokens: an engine in this process, or replicas. No method may block."""

    @property
    def healthy(self) -> bool: ...

    def check(self, request: Request) -> None:
        """Raise `RequestError` for a request that `generate` would refuse at once. Called from any thread."""

    def generate(self, request: Request) -> AsyncGenerator[TokenEvent, None]:
        """Yield an answer's tokens. Closing the generator cancels the request."""

    def stats(self) -> EngineStats: ...


@runtime_checkable
class Remote(Protocol):
    """What a client adds when its engines are in other processes."""

    @property
    def reachable(self) -> bool:
        """Whether any engine answered the last survey."""

    async def survey(self) -> bool:
        """Bring `stats`, `collect` and `reachable` up to date, and return the last."""

    def collect(self) -> Iterator[Metric]: ...
