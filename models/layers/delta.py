"""The gated delta rule, which keeps a state of fixed size in place of keys and values."""

from collections.abc import Sequence
from dataclasses import replace

from precast.models import ops
from precast.models.layers.basic import DecoderConfig, RMSNorm
from precast.models.layers.caches import Cache, State, Step
from precast.models.ops import DeltaState, StateSlots, Tensor, Weight


def convolution(name: str, channels: int, taps: int) -> Weight:
    return Weight(f"{name}.weight", (taps * channels,), "vector", taps=taps)


class DeltaRule:
    """A short convolution, the recurrence of `ops.delta_rule`, and a norm of each head. `sizes` are one layer's."""

    def __init__(
        self,
        name: str,
        config: DecoderConfig,
        sizes: DeltaState,
        layer: int,
        *,
        norm_name: str,
        decays: int,
        floor: float | None = None,
        tiled: bool = False,
    ) -> None:
        self.log_rates = Weight(f"{name}.A_log", (sizes.value_heads,), "vector")
        self.decay_bias = Weight(f"{name}.dt_bias", (decays,), "vector")
        self.norm = RMSNorm(f"{name}.{norm_name}", replace(config, norm_offset=0.0), sizes.value_size)
        self.sizes, self.floor, self.tiled = sizes, floor, tiled
        history, matrices = (sizes.taps - 1, sizes.channels), (sizes.value_heads, sizes.key_size, sizes.value_size)
        self.cache = Cache(layer, State((("history", history), ("matrices", matrices))))

    def __call__(self, parts: Sequence[tuple[Tensor, Weight]], strengths: Tensor, decays: Tensor, step: Step) -> Tensor:
        pool, layer = step.states[self.cache]
        sizes = replace(self.sizes, layers=pool.layers)
        slots = StateSlots(sizes, pool.data, step.query_starts, pool.state_in, pool.state_out)
        inputs = ops.convolve(parts, slots, layer=layer), strengths, decays, self.log_rates, self.decay_bias
        return self.norm(ops.delta_rule(*inputs, slots, layer=layer, floor=self.floor, tiled=self.tiled))
