"""An encoder: layers over whole sequences with no cache, then pooling and a head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from precast.models import ops
from precast.models.config import ConfigError
from precast.models.layers.basic import Linear
from precast.models.layers.caches import Cache, Pages, Step
from precast.models.layers.decoder import find_parts
from precast.models.ops import Picks, RelativeBias, Tensor, Weight
from precast.models.rope import Rope

_Part = TypeVar("_Part")


@dataclass(kw_only=True)
class Packed(Step):
    """A step of whole sequences. A decoder's layers run in it too, and their keys and values are not kept."""

    tokens: Tensor
    token_types: Tensor
    causal: bool
    _appended: dict[Cache, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def append(self, cache: Cache, keys: Tensor, values: Tensor) -> None:
        self._appended[cache] = keys, values

    def attend(
        self,
        cache: Cache,
        queries: Tensor,
        scale: float,
        cap: float | None = None,
        sinks: Weight | None = None,
        picks: Picks | None = None,
    ) -> Tensor:
        """A causal window counts the token itself, and one that looks both ways reaches that far on each side."""
        if cap or sinks or picks:
            raise ConfigError(
                "Its attention has a soft cap, sinks or an indexer, which only a model that generates may."
            )
        pages = cache.contents
        assert isinstance(pages, Pages)
        before, after = (pages.window and pages.window - 1, 0) if self.causal else (pages.window, pages.window)
        inputs = queries, *self._appended[cache], self.query_starts
        return ops.cacheless_attention(*inputs, head_size=pages.head_size, scale=scale, before=before, after=after)


@dataclass(frozen=True)
class SelfAttention:
    """Attention both ways, to all tokens or to those within `reach`."""

    inputs: Sequence[Linear]
    output: Linear
    head_size: int
    rope: Rope | None = None
    reach: int | None = None
    relative: RelativeBias | None = None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        size, reach, (queries, keys, values) = self.head_size, self.reach, [each(x) for each in self.inputs]
        inputs = step.rotate(queries, self.rope, size), step.rotate(keys, self.rope, size), values, step.query_starts
        return self.output(
            ops.cacheless_attention(*inputs, head_size=size, before=reach, after=reach, relative=self.relative)
        )


@dataclass(frozen=True, kw_only=True)
class Body:
    """What a family defines: the way from tokens to a row for each."""

    vocab_size: int
    hidden_size: int
    context: int
    layers: Callable[[Packed], Tensor]
    token_types: int = 0
    """How many it has embeddings for."""
    padding: int | None = None
    """As `ops.number_tokens` takes it."""
    causal: bool = False
    head: Weight | None = None
    """A decoder's, which only a reranker reads."""


@dataclass(frozen=True)
class Encoder:
    body: Body
    pooling: tuple[str, ...]
    head: Sequence[Callable[[Tensor], Tensor]]
    dimensions: int

    def parts(self, kind: type[_Part]) -> list[_Part]:
        return list(dict.fromkeys(find_parts(kind, [self.body.layers, self.head])))

    def forward(self, tokens: Tensor, token_types: Tensor, starts: Tensor, pool_starts: Tensor) -> Tensor:
        """Return a row for each sequence."""
        positions = ops.number_tokens(tokens, starts, self.body.padding)
        step = Packed(positions, starts, None, tokens=tokens, token_types=token_types, causal=self.body.causal)
        x = ops.pool(self.body.layers(step), starts, pool_starts, self.pooling)
        for layer in self.head:
            x = layer(x)
        return x
