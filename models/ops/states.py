"""Ops that carry a recurrent state from token to token. Each keeps one array of a layer's state."""

from collections.abc import Sequence
from dataclasses import dataclass

from precast.models.ops.declaration import Op, Tensor, Weight, rows_of, width_of
from precast.models.ops.rows import Activation


@dataclass(frozen=True)
class StateArray:
    """One of the arrays that each layer of a group keeps for a sequence."""

    layers: int
    shapes: tuple[tuple[int, ...], ...]
    """Those of all a layer's arrays."""
    place: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[self.place]


@dataclass(frozen=True)
class StateSlots:
    """Where each sequence's array is read from and written to. An op touches no other part of a slot.

    A `state_in` of 0 stands for zeros. It may equal the `state_out`, or be shared with other sequences if it does not.
    """

    array: StateArray
    layer: int
    pool: Tensor
    query_starts: Tensor
    state_in: Tensor
    state_out: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [self.pool, self.query_starts, self.state_in, self.state_out]


class Convolve(Op, frozen=True):
    layout: StateArray
    layer: int
    widths: tuple[int, ...]
    activation: Activation | None
    bias: bool
    dilation: int


def convolve(
    parts: Sequence[tuple[Tensor, Weight]],
    slots: StateSlots,
    *,
    activation: Activation | None,
    bias: Weight | None = None,
    dilation: int = 1,
) -> Tensor:
    """A causal convolution of each channel by itself. Its state is its last inputs [(taps - 1) * dilation, channels].

    The last tap multiplies the token's own input, and each other lies `dilation` tokens before the next. The parts,
    each an input followed by its taps, lie side by side in the result, and the bias covers them all.
    """
    widths = tuple(width_of(x) for x, _ in parts)
    inputs = [*(value for part in parts for value in part), *([bias] if bias else []), *slots.tensors]
    op = Convolve(slots.array, slots.layer, widths, activation, bias is not None, dilation)
    return op(inputs, rows_of(parts[0][0], sum(widths)))


class DeltaRule(Op, frozen=True):
    layout: StateArray
    layer: int
    key_heads: int
    decays: int
    floor: float | None
    tiled: bool


def delta_rule(
    mixed: Tensor,
    strengths: Tensor,
    decays: Tensor,
    log_rates: Weight,
    decay_bias: Weight,
    slots: StateSlots,
    *,
    key_heads: int,
    floor: float | None,
    tiled: bool,
) -> Tensor:
    """The gated delta rule. Its state is [value heads, key size, value size]. Token by token, a head's S does this:

        q, k = each over sqrt(its sum of squares + 1e-6), and q over sqrt(key size) as well
        S    = S * exp(g)
        S    = S + outer(k, sigmoid(strength) * (v - k @ S))
        out  = q @ S

    `mixed` holds queries, then keys, then values. `strengths` and `log_rates` have a value for each value head.
    `decays` and their bias have one too, or one for each row of its S. With x = decay + bias and rate = exp(log rate),
    g is -rate * softplus(x), or floor * sigmoid(rate * x) where there is a `floor`, which is negative.

    A key head serves a run of value heads. If `tiled`, value head h has key head h % key heads instead.
    """
    heads, _, value_size = slots.array.shape
    op = DeltaRule(slots.array, slots.layer, key_heads, width_of(decays), floor, tiled)
    return op([mixed, strengths, decays, log_rates, decay_bias, *slots.tensors], rows_of(mixed, heads * value_size))


class SelectiveScan(Op, frozen=True):
    layout: StateArray
    layer: int
    groups: int


def selective_scan(
    mixed: Tensor, time_steps: Tensor, log_rates: Weight, skips: Weight, slots: StateSlots, *, groups: int
) -> Tensor:
    """Mamba-2's scan. Its state is [heads, state size, head size]. Token by token, a head's S does this:

        S   = S * exp(-exp(log rate) * time step) + outer(B, time step * x)
        out = C @ S + skip * x

    `mixed` holds each head's x, then each group's B, then each group's C. A group serves a run of heads. The other
    inputs have a value for each head.
    """
    heads, _, head_size = slots.array.shape
    op = SelectiveScan(slots.array, slots.layer, groups)
    return op([mixed, time_steps, log_rates, skips, *slots.tensors], rows_of(mixed, heads * head_size))
