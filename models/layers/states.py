"""What recurrent layers share: the arrays of their state, and the short convolution."""

from precast.models import ops
from precast.models.layers.caches import Cache, State, Step
from precast.models.ops import Activation, StateArray, StateSlots, Tensor, Weight


def state_slots(step: Step, cache: Cache, name: str) -> StateSlots:
    """Find one named array of a layer's state."""
    assert isinstance(cache.contents, State)
    (pool, layer), shapes = step.states[cache], dict(cache.contents.shapes)
    array = StateArray(pool.layers, tuple(shapes.values()), list(shapes).index(name))
    return StateSlots(array, layer, pool.data, step.query_starts, pool.state_in, pool.state_out)


def convolution_taps(name: str, channels: int, taps: int) -> Weight:
    return Weight(f"{name}.weight", (taps * channels,), "vector", taps=taps)


class Convolution:
    """A causal convolution of each channel by itself. The layer that holds it declares a state array of `history`."""

    def __init__(
        self, name: str, channels: int, taps: int, activation: Activation | None, bias: bool = False, dilation: int = 1
    ) -> None:
        self.taps = convolution_taps(name, channels, taps)
        self.bias = Weight(f"{name}.bias", (channels,), "vector") if bias else None
        self.activation, self.dilation, self.history = activation, dilation, ((taps - 1) * dilation, channels)

    def __call__(self, x: Tensor, slots: StateSlots) -> Tensor:
        return ops.convolve([(x, self.taps)], slots, activation=self.activation, bias=self.bias, dilation=self.dilation)
