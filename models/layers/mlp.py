"""MLPs, and mixtures of them."""

from dataclasses import dataclass

from precast.models import ops
from precast.models.layers.basic import DecoderConfig, Linear, exact_linear, linear
from precast.models.layers.caches import Step
from precast.models.ops import Tensor, Weight


class MLP:
    """Two matrices with an activation between them, and no gate."""

    def __init__(self, name: str, config: DecoderConfig) -> None:
        self.up = linear(f"{name}.up_proj", config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.down = linear(f"{name}.down_proj", config.intermediate_size, config.hidden_size, config.mlp_bias)
        self.activation = config.activation

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.down(ops.activate(self.up(x), self.activation))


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
    names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """Experts with only two matrices have no gate."""
    router_name: str = "gate"
    bias: bool = False
    """Whether the router and the experts have biases."""
    limit: float = 0.0
    """As `ops.gate` takes it."""


@dataclass(frozen=True)
class Stack:
    """One matrix of every expert, and perhaps their biases."""

    matrices: Weight
    biases: Weight | None

    def __call__(self, x: Tensor, routing: ops.Routing, shared_input: bool = True) -> Tensor:
        return ops.experts(x, routing.plan, self.matrices, self.biases, shared_input)


class MixtureOfExperts:
    """MLPs, of which a router picks a few for each token. Experts read and write `width` values, or a hidden state."""

    def __init__(self, name: str, config: DecoderConfig, experts: ExpertsConfig, width: int | None = None) -> None:
        self.experts, self.activation, self.width = experts, config.activation, width or config.hidden_size
        self.router = exact_linear(f"{name}.{experts.router_name}", config.hidden_size, experts.count, experts.bias)
        (*inputs, down), inner = experts.names, experts.inner_size
        # Some checkpoints keep all the experts of a layer in two tensors.
        whole = "gate_up_proj" if len(inputs) > 1 else "up_proj"
        self.inputs = [
            self.stack(f"{name}.experts", matrix, (inner, self.width), whole, part, len(inputs))
            for part, matrix in enumerate(inputs)
        ]
        self.down = self.stack(f"{name}.experts", down, (self.width, inner), "down_proj", 0, 1)

    def stack(self, name: str, matrix: str, shape: tuple[int, int], whole: str, part: int, parts: int) -> Stack:
        """The matrices may be stored as one of the `parts` of `whole`."""
        count, rows = self.experts.count, shape[0]
        place = f"{name}.{whole}", part * rows, parts * rows
        return Stack(
            Weight(f"{name}.*.{matrix}.weight", (count, *shape), "matrix", part_of=place),
            Weight(f"{name}.{matrix}.bias", (count * rows,), "vector", runs=count) if self.experts.bias else None,
        )

    def route(self, logits: Tensor) -> ops.Routing:
        return ops.route(logits, self.experts.chosen, self.experts.renormalize)

    def activate(self, *products: Tensor) -> Tensor:
        if len(products) == 1:
            return ops.activate(products[0], self.activation)
        return ops.gate(products[0], products[1], self.activation, self.experts.limit)

    def run(self, x: Tensor, routing: ops.Routing) -> Tensor:
        inner = self.activate(*(stack(x, routing) for stack in self.inputs))
        return ops.mix(self.down(inner, routing, shared_input=False), routing, self.width)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.run(x, self.route(self.router(x)))
