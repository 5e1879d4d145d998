"""The gated delta rule, which keeps a state of fixed size in place of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from precast.models import ops
from precast.models.layers.basic import DecoderConfig, RMSNorm
from precast.models.layers.caches import Cache, State, Step
from precast.models.layers.states import state_slots
from precast.models.ops import Tensor, Weight


@dataclass(frozen=True)
class DeltaConfig:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        """Queries, then keys, then values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


class DeltaRule:
    """A short convolution, the recurrence of `ops.delta_rule`, and a norm of each head."""

    def __init__(
        self,
        name: str,
        config: DecoderConfig,
        sizes: DeltaConfig,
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
        mixed = ops.convolve(parts, state_slots(step, self.cache, "history"), activation="silu")
        inputs = mixed, strengths, decays, self.log_rates, self.decay_bias, state_slots(step, self.cache, "matrices")
        return self.norm(ops.delta_rule(*inputs, key_heads=self.sizes.key_heads, floor=self.floor, tiled=self.tiled))
