"""Mamba-2, which keeps a state of fixed size in place of keys and values."""

import math
from dataclasses import dataclass, replace

from precast.models import ops
from precast.models.config import ConfigFields
from precast.models.layers.basic import DecoderConfig, Linear, linear, stacked_linears
from precast.models.layers.caches import Cache, State, Step
from precast.models.layers.states import Convolution, state_slots
from precast.models.ops import Tensor, Weight, formulas
from precast.models.ops.formulas import Formula

_NO_LIMIT = (None, math.inf, {"__float__": "Infinity"})
"""The ways in which JSON files spell infinity."""


@dataclass(frozen=True, kw_only=True)
class MambaConfig:
    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int
    convolution_bias: bool
    time_step_limits: tuple[float, float | None]


def read_time_step_limits(fields: ConfigFields, name: str) -> tuple[float, float | None]:
    limits = fields.values[name] if name in fields else [0, None]
    match limits:
        case [int() | float() as least, most] if 0 <= least < 1e38:
            if most in _NO_LIMIT:
                return float(least), None
            if isinstance(most, int | float) and least <= most < 1e38:
                return float(least), float(most)
    raise fields.refuse(name, "the least and the largest time step, neither negative")


class Mamba2:
    """A short convolution, the recurrence of `ops.selective_scan`, a gate, and a norm of each group of heads."""

    def __init__(self, name: str, config: DecoderConfig, sizes: MambaConfig, layer: int) -> None:
        self.sizes, self.epsilon, inner = sizes, config.norm_epsilon, sizes.heads * sizes.head_size
        channels = inner + 2 * sizes.groups * sizes.state_size
        self.gate, self.mixed, time_steps = stacked_linears(
            f"{name}.in_proj", config.hidden_size, [inner, channels, sizes.heads]
        )
        # An error in a time step stays in the state, and these rows are few.
        self.time_steps = Linear(replace(time_steps.matrix, role="router"))
        self.convolution = Convolution(f"{name}.conv1d", channels, sizes.taps, "silu", sizes.convolution_bias)
        self.time_step_bias, self.log_rates, self.skips = (
            Weight(f"{name}.{vector}", (sizes.heads,), "vector") for vector in ("dt_bias", "A_log", "D")
        )
        self.norm = Weight(f"{name}.norm.weight", (inner,), "vector")
        self.output = linear(f"{name}.out_proj", inner, config.hidden_size)
        matrices = sizes.heads, sizes.state_size, sizes.head_size
        self.cache = Cache(layer, State((("history", self.convolution.history), ("matrices", matrices))))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        gates, mixed, groups = self.gate(x), self.mixed(x), self.sizes.groups
        time_steps = ops.elementwise(self._time_step, self.time_steps(x), self.time_step_bias)
        mixed = self.convolution(mixed, state_slots(step, self.cache, "history"))
        slots = state_slots(step, self.cache, "matrices")
        values = ops.selective_scan(mixed, time_steps, self.log_rates, self.skips, slots, groups=groups)
        gated = ops.gate(gates, values, "silu")
        if groups == 1:
            return self.output(ops.rms_norm(gated, self.norm, self.epsilon))
        normed = ops.unit_norm(gated, self.norm.shape[0] // groups, self.epsilon)
        return self.output(ops.elementwise(lambda x, weight: x * weight, normed, self.norm))

    def _time_step(self, x: Formula, bias: Formula) -> Formula:
        least, most = self.sizes.time_step_limits
        time_step = formulas.at_least(formulas.softplus(x + bias), least)
        return time_step if most is None else formulas.at_most(time_step, most)
