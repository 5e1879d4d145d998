"""Residual blocks, and the decoder that is made of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from precast.models import ops
from precast.models.layers.basic import DecoderConfig, RMSNorm
from precast.models.layers.caches import Cache, Group, Step, group_caches
from precast.models.layers.mlp import ExpertsConfig
from precast.models.ops import Tensor, Weight

Layer = Callable[[Tensor, Step], Tensor]
"""It holds its weights, caches and inner layers as attributes, alone or in lists, where `Decoder.parts` finds them."""

_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Residual:
    """A layer whose output is added to its input, with a norm before it and perhaps one after."""

    norm: RMSNorm
    layer: Layer
    post_norm: RMSNorm | None = None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        output = self.layer(self.norm(x), step)
        return ops.add(x, self.post_norm(output) if self.post_norm else output)


class Block:
    """Layers that run one after another: usually a residual of attention, and one of an MLP."""

    def __init__(self, *layers: Layer) -> None:
        self.layers = layers

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        for layer in self.layers:
            x = layer(x, step)
        return x


@dataclass(frozen=True, kw_only=True)
class Decoder:
    config: DecoderConfig
    embedding: Weight
    blocks: Sequence[Layer]
    norm: RMSNorm
    output: Weight
    skipped_layers: int = 0
    """Those that a checkpoint has for multi-token prediction."""

    def parts(self, kind: type[_Part]) -> list[_Part]:
        """Return the distinct values of a type that the model's layers hold, such as its weights."""
        return list(dict.fromkeys(_find(kind, [self.embedding, self.blocks, self.norm, self.output])))

    @cached_property
    def groups(self) -> list[Group]:
        return group_caches(self.parts(Cache), self.config.context)

    @property
    def chosen_experts(self) -> int:
        """How many of a layer's experts a token uses, or 0 in a dense model."""
        return next((experts.chosen for experts in self.parts(ExpertsConfig)), 0)

    def embed(self, tokens: Tensor) -> Tensor:
        x = ops.embed(tokens, self.embedding)
        return x if self.config.embedding_scale == 1 else ops.scale(x, self.config.embedding_scale)

    def forward(self, tokens: Tensor, step: Step) -> Tensor:
        return self.norm(Block(*self.blocks)(self.embed(tokens), step))

    def head(self, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.output)


def _find(kind: type[_Part], value: object) -> Iterator[_Part]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple) or callable(value):
        for part in value if isinstance(value, list | tuple) else vars(value).values():
            yield from _find(kind, part)
