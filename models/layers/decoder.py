"""Residual blocks, and the decoder that is made of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from precast.models import ops
from precast.models.layers.basic import DecoderConfig, RMSNorm
from precast.models.layers.caches import Cache, Group, Media, Step, group_caches
from precast.models.layers.mlp import ExpertsConfig
from precast.models.ops import Tensor, Weight, formulas

Layer = Callable[[Tensor, Step], Tensor]
"""It holds its weights, caches and inner layers as attributes, alone or in lists, where `Decoder.parts` finds them."""

Norm = Callable[[Tensor], Tensor]

_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Residual:
    """A layer whose output, times `scale`, is added to its input. It may have a norm before it and one after."""

    norm: Norm | None
    layer: Layer
    post_norm: Norm | None = None
    scale: float = 1.0

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        output = self.layer(self.norm(x) if self.norm else x, step)
        if self.post_norm:
            output = self.post_norm(output)
        return ops.add(x, output) if self.scale == 1 else ops.elementwise(lambda x, y: x + y * self.scale, x, output)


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
    norm: RMSNorm | None
    output: Weight
    layer_inputs: Callable[[Tensor, Tensor], Tensor] | None = None
    """From the tokens and their embeddings to an equal run of columns for each block, which it finds in the step."""
    skipped_layers: int = 0
    """Those that a checkpoint has for multi-token prediction."""

    def parts(self, kind: type[_Part]) -> list[_Part]:
        """Return the distinct values of a type that the model's layers hold, such as its weights."""
        return list(
            dict.fromkeys(find_parts(kind, [self.embedding, self.layer_inputs, self.blocks, self.norm, self.output]))
        )

    @cached_property
    def groups(self) -> list[Group]:
        return group_caches(self.parts(Cache), self.config.context)

    @property
    def chosen_experts(self) -> int:
        """How many of a layer's experts a token uses, or 0 in a dense model."""
        return next((experts.chosen for experts in self.parts(ExpertsConfig)), 0)

    def embed(self, tokens: Tensor, media: Media | None = None) -> list[Tensor]:
        """Return the first hidden states, and any `layer_inputs`."""
        x = ops.embed(tokens, self.embedding)
        if self.config.embedding_scale != 1:
            x = ops.scale(x, self.config.embedding_scale)
        x = media.place(x, 0) if media else x
        return [x, self.layer_inputs(tokens, x)] if self.layer_inputs else [x]

    def forward(self, tokens: Tensor, step: Step) -> Tensor:
        x, *inputs = self.embed(tokens, step.media)
        for layer, block in enumerate(self.blocks):
            if inputs:
                step.layer_input = ops.take_columns(inputs[0], ops.width_of(inputs[0]) // len(self.blocks), layer)
            x = block(x, step)
            x = step.media.place(x, layer + 1) if step.media else x
        return self.norm(x) if self.norm else x

    def head(self, hidden: Tensor) -> Tensor:
        logits, scale, cap = ops.linear(hidden, self.output), self.config.logit_scale, self.config.logit_cap
        if cap:
            return ops.elementwise(lambda x: formulas.soft_cap(x * scale, cap), logits)
        return logits if scale == 1 else ops.scale(logits, scale)


def find_parts(kind: type[_Part], value: object) -> Iterator[_Part]:
    """Yield the values of a type that some layers hold."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple) or callable(value):
        for part in value if isinstance(value, list | tuple) else vars(value).values():
            yield from find_parts(kind, part)
