"""A decoder's config, linear layers and norms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from precast.models import ops
from precast.models.ops import Activation, Tensor, Weight
from precast.models.rope import Rope


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """What all the layers of a decoder share. Heads, windows and states belong to each layer."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    norm_epsilon: float
    rope: Rope
    """The RoPE that sets the context. A layer may have another, or none."""
    tied_head: bool
    activation: Activation = "silu"
    mlp_bias: bool = False
    norm_offset: float = 0.0
    """Added to the stored weights of every norm."""
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    """A soft cap, after the scale."""

    @property
    def context(self) -> int:
        return self.rope.context


@dataclass(frozen=True)
class Linear:
    matrix: Weight
    bias: Weight | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.matrix, self.bias)


def linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Linear:
    matrix = Weight(f"{name}.weight", (outputs, inputs), "matrix")
    return Linear(matrix, Weight(f"{name}.bias", (outputs,), "vector") if bias else None)


def exact_linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Linear:
    """A small matrix, such as a router, that is never quantized because its rounding errors would spread far."""
    plain = linear(name, inputs, outputs, bias)
    return replace(plain, matrix=replace(plain.matrix, role="router"))


def stacked_linears(name: str, inputs: int, outputs: Sequence[int]) -> list[Linear]:
    """Matrices that a checkpoint stores as one, each below the last."""
    *firsts, total = accumulate(outputs, initial=0)
    whole = linear(name, inputs, total).matrix
    return [
        Linear(
            replace(
                whole,
                name=f"{whole.name}[{first}:{first + rows}]",
                shape=(rows, inputs),
                part_of=(whole.name, first, total),
            )
        )
        for first, rows in zip(firsts, outputs, strict=True)
    ]


class RMSNorm:
    """Normalizes each run of `width` values: a whole hidden state, unless told otherwise."""

    def __init__(self, name: str, config: DecoderConfig, width: int | None = None) -> None:
        self.weight = Weight(f"{name}.weight", (width or config.hidden_size,), "vector", offset=config.norm_offset)
        self.epsilon = config.norm_epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.epsilon)


class LayerNorm:
    def __init__(self, name: str, width: int, epsilon: float, bias: bool = True) -> None:
        self.weight, self.epsilon = Weight(f"{name}.weight", (width,), "vector"), epsilon
        self.bias = Weight(f"{name}.bias", (width,), "vector") if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.epsilon)
