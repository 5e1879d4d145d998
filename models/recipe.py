"""An encoder's recipe: the steps from a row for each token to one vector or score, as sentence-transformers has them.

A bundle keeps it in its config, under `RECIPE`.
"""

from typing import Any, Literal

import msgspec
from msgspec import Struct

RECIPE = "precast_recipe"

Function = Literal["identity", "tanh", "sigmoid", "relu", "gelu", "gelu_tanh", "silu"]


class Dense(Struct, frozen=True, tag=True):
    name: str
    """That of its tensors, without `.weight` or `.bias`."""
    outputs: int
    bias: bool = True
    activation: Function = "identity"


class Norm(Struct, frozen=True, tag=True):
    """A layer norm."""

    name: str
    epsilon: float = 1e-5
    bias: bool = True


class Normalize(Struct, frozen=True, tag=True):
    """Scales to unit length."""


class LogitScore(Struct, frozen=True, tag=True):
    """The logit of one row of a head, less that of any second, such as those of `yes` and `no`."""

    rows: tuple[int, ...]
    head: tuple[str, int] | None = None
    """The name and height of a matrix that stands for the decoder's own head."""


Module = Dense | Norm | Normalize | LogitScore


class Recipe(Struct, frozen=True):
    pooling: tuple[str, ...] = ()
    """With none, the family's own classifier comes before the modules."""
    modules: tuple[Module, ...] = ()
    score: Function | None = None
    """What a reranker applies to its logit. An embedder has none."""

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Recipe":
        return msgspec.convert(config[RECIPE], cls)

    def added_to(self, config: dict[str, Any]) -> dict[str, Any]:
        return config | {RECIPE: msgspec.json.decode(msgspec.json.encode(self))}
