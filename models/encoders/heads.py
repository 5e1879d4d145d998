"""The layers that a recipe's modules stand for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from precast.models import ops
from precast.models.config import ConfigError, ConfigFields
from precast.models.layers.basic import LayerNorm, Linear, exact_linear
from precast.models.ops import Tensor, Weight, formulas
from precast.models.recipe import Dense, Function, LogitScore, Module, Norm, Normalize

_ACTIVATIONS: dict[str, Function] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}


def read_activation(fields: ConfigFields, name: str) -> Function:
    return _ACTIVATIONS[fields.choice(name, _ACTIVATIONS, "gelu")]


@dataclass(frozen=True)
class Apply:
    function: Function

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.function == "identity" else ops.elementwise(getattr(formulas, self.function), x)


@dataclass(frozen=True)
class _Difference:
    rows: Sequence[Linear]

    def __call__(self, x: Tensor) -> Tensor:
        first, *others = [row(x) for row in self.rows]
        return ops.elementwise(lambda yes, no: yes - no, first, *others) if others else first


def _logit_score(module: LogitScore, width: int, own: Weight | None) -> _Difference:
    if module.head is None and own is None:
        raise ConfigError("Its LogitScore module needs a model that has a head for tokens, and this one has none.")
    name, height = module.head or (own.name, own.shape[0])  # type: ignore[union-attr]
    if max(module.rows) >= height:
        raise ConfigError(f"Its LogitScore module reads the token {max(module.rows)}, of only {height}.")
    row = Weight(name, (1, width), "router")
    return _Difference(
        [Linear(replace(row, name=f"{name}[{at}:{at + 1}]", part_of=(name, at, height))) for at in module.rows]
    )


def build_head(
    modules: Sequence[Module], score: Function | None, width: int, decoder_head: Weight | None
) -> tuple[list[Callable[[Tensor], Tensor]], int]:
    """Return the layers, and the width of their result. They run once for a sequence, and are never quantized."""
    layers: list[Callable[[Tensor], Tensor]] = []
    for module in modules:
        match module:
            case Dense():
                layers += exact_linear(module.name, width, module.outputs, module.bias), Apply(module.activation)
                width = module.outputs
            case Norm():
                layers.append(LayerNorm(module.name, width, module.epsilon, module.bias))
            case Normalize():
                layers.append(ops.normalize)
            case LogitScore():
                layers.append(_logit_score(module, width, decoder_head))
                width = 1
    if score and width != 1:
        raise ConfigError(
            f"It gives {width} scores for a pair of texts, and a reranker gives one. Choose another model."
        )
    return [*layers, Apply(score or "identity")], width
