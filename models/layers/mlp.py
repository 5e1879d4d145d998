"""Gated MLPs, and mixtures of them."""

from dataclasses import dataclass

from precast.models import ops
from precast.models.layers.basic import DecoderConfig, Linear, exact_linear, linear
from precast.models.layers.caches import Step
from precast.models.ops import Tensor, Weight


class GatedMLP:
    def __init__(self, name: str, config: DecoderConfig, limit: float = 0.0) -> None:
        self.gate, self.up = self.projections(name, config)
        self.down = linear(f"{name}.down_proj", config.intermediate_size, config.hidden_size, config.mlp_bias)
        self.activation, self.limit = config.activation, limit

    def projections(self, name: str, config: DecoderConfig) -> list[Linear]:
        sizes = config.hidden_size, config.intermediate_size
        return [linear(f"{name}.{side}_proj", *sizes, config.mlp_bias) for side in ("gate", "up")]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.down(ops.gate(self.gate(x), self.up(x), self.activation, self.limit))


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    chosen: int
    inner_size: int
    renormalize: bool
    """Whether the chosen experts' probabilities are scaled to add up to 1."""
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    limit: float = 0.0
    """As `ops.gate` takes it."""


class MixtureOfExperts:
    """Gated MLPs, of which a router picks a few for each token."""

    def __init__(self, name: str, config: DecoderConfig, experts: ExpertsConfig) -> None:
        self.router = exact_linear(f"{name}.gate", config.hidden_size, experts.count)
        inner, width = experts.inner_size, config.hidden_size
        # Some checkpoints keep all the experts of a layer in two tensors.
        both, down = f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"
        self.gate, self.up, self.down = (
            Weight(f"{name}.experts.*.{matrix}.weight", (experts.count, *shape), "matrix", part_of=whole)
            for matrix, shape, whole in zip(
                experts.names,
                ((inner, width), (inner, width), (width, inner)),
                ((both, 0, 2 * inner), (both, inner, 2 * inner), (down, 0, width)),
                strict=True,
            )
        )
        self.experts, self.activation = experts, config.activation

    def route(self, logits: Tensor) -> ops.Routing:
        return ops.route(logits, self.experts.chosen, self.experts.renormalize)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        routing = self.route(self.router(x))
        gates, values = (ops.experts(x, routing.plan, matrices) for matrices in (self.gate, self.up))
        inner = ops.gate(gates, values, self.activation, self.experts.limit)
        return ops.mix(ops.experts(inner, routing.plan, self.down, shared_input=False), routing, self.down.shape[1])
