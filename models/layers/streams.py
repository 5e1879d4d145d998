"""Hyper-connections: a residual of several streams, which each layer reads and writes through gates."""

from dataclasses import dataclass

from precast.models import ops
from precast.models.layers.basic import DecoderConfig, RMSNorm, linear
from precast.models.layers.caches import Step
from precast.models.layers.decoder import Layer
from precast.models.ops import Columns, Tensor, formulas


@dataclass(frozen=True)
class Streams:
    """How many there are. As a layer, it starts each from a copy of its input."""

    count: int
    rank: int
    """That of the gates through which they are read."""

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return ops.arrange(1, *[Columns(x, ops.width_of(x))] * self.count)


class StreamNorm(RMSNorm):
    """Normalizes each stream, with weights of its own."""

    def __init__(self, name: str, config: DecoderConfig, streams: Streams) -> None:
        super().__init__(name, config, streams.count * config.hidden_size)
        self.size = config.hidden_size

    def __call__(self, x: Tensor) -> Tensor:
        return ops.elementwise(lambda x, weight: x * weight, ops.unit_norm(x, self.size, self.epsilon), self.weight)


class Mixer:
    """Makes one hidden state of the streams: the mean of their norms, each value through a gate."""

    def __init__(self, name: str, config: DecoderConfig, streams: Streams) -> None:
        self.count, width = streams.count, streams.count * config.hidden_size
        self.norm = StreamNorm(f"{name}.hc_norm", config, streams)
        self.down = linear(f"{name}.input_mix_weight_down", width, streams.rank)
        self.up = linear(f"{name}.input_mix_weight_up", streams.rank, width)

    def mix(self, normed: Tensor, low: Tensor) -> Tensor:
        gates = self.up(ops.elementwise(lambda x: formulas.silu(x / self.count), low))
        return ops.mean_of_streams(ops.sigmoid_gate(gates, normed), self.count)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        normed = self.norm(x)
        return self.mix(normed, self.down(normed))


class HyperConnection(Mixer):
    """A layer that reads a mix of the streams, and whose output is added to each by a share between 0 and 2."""

    def __init__(self, name: str, config: DecoderConfig, streams: Streams, layer: Layer) -> None:
        super().__init__(name, config, streams)
        self.inject = linear(f"{name}.block_inject_weight", streams.count * config.hidden_size, streams.count)
        self.layer = layer

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        normed = self.norm(x)
        low, logits = self.down(normed), self.inject(normed)
        shares = ops.elementwise(lambda x: formulas.sigmoid(x / self.count) * 2, logits)
        return ops.add_to_streams(x, self.layer(self.mix(normed, low), step), shares)
