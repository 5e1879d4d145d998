"""The high-level ops that models are written in.

Each adds a call with no body to the Relax function being traced; the compiler's passes choose its kernel.
Activations are float32 [tokens, width]. A call's first argument holds its static attributes, as JSON.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import tvm
from tvm import relax

from precast.models.rope import Rope

Tensor: TypeAlias = Any
"""A Relax expression."""

Activation = Literal["silu", "gelu_tanh"]

PREFIX = "precast."


@dataclass(frozen=True)
class Weight:
    """A tensor of the checkpoint. A `vocabulary` matrix has a row for each token.

    A shape of three is a matrix for each expert or head, whose number stands for the `*` in the name. A `router` is
    any small matrix that steers others, and is never quantized.
    """

    name: str
    shape: tuple[int, ...]
    role: Literal["vector", "matrix", "vocabulary", "router"]
    offset: float = 0.0
    """Added to the stored values."""
    part_of: tuple[str, int, int] | None = None
    """Where to look if a checkpoint has no tensor of this name: a matrix, the first row to take, and its rows in all.

    With a shape of three, that tensor holds so many rows for each expert or head, one after another.
    """
    transposed: bool = False
    """Whether the rows of `part_of` are this matrix's columns."""
    taps: int = 0
    """For a convolution, which is stored as [channels, taps] and becomes a vector of [taps, channels]."""


@dataclass(frozen=True)
class Routing:
    """The experts that each token has chosen."""

    plan: Tensor
    """The choices of all tokens, listed expert by expert."""
    shares: Tensor
    """[tokens, chosen]"""


@dataclass(frozen=True)
class Columns:
    """`count` columns of each head of x, `stride` apart from the `first` on. With no x, they are zeros."""

    x: Tensor | None
    count: int
    first: int = 0
    stride: int = 1


def tensor_type(shape: Sequence[Any], dtype: str = "float32") -> Any:
    return relax.TensorType(list(shape), dtype)


def emit_many(name: str, inputs: Sequence[Tensor], types: Sequence[Any], attributes: dict[str, Any]) -> list[Tensor]:
    arguments = relax.Tuple([tvm.ir.StringImm(json.dumps(attributes)), *inputs])
    return bind(relax.call_dps_packed(PREFIX + name, arguments, list(types)), name, len(types))


def bind(call: Any, name: str, outputs: int) -> list[Tensor]:
    # Variables and functions share one supply of names, and a function must keep its own.
    builder, name = relax.BlockBuilder.current(), f"{name}_out"
    result = builder.emit(call, name)
    return [result] if outputs == 1 else [builder.emit(result[at], name) for at in range(outputs)]


def emit(name: str, inputs: Sequence[Tensor | Weight], result: Any, /, **attributes: Any) -> Tensor:
    tensors = [_load(value) if isinstance(value, Weight) else value for value in inputs]
    return emit_many(name, tensors, [result], attributes)[0]


def _load(weight: Weight) -> Tensor:
    source = {field: value for field, value in vars(weight).items() if field != "shape"}
    return emit("weight", [], tensor_type(weight.shape), **source)


def _rows_of(source: Tensor, width: Any, dtype: str = "float32") -> Any:
    return tensor_type((source.ty.shape[0], width), dtype)


def frequencies(rope: Rope) -> Tensor:
    return relax.const(np.array(rope.frequencies, np.float32))


def embed(tokens: Tensor, table: Weight) -> Tensor:
    return emit("embed", [tokens, table], _rows_of(tokens, table.shape[1]))


def rms_norm(x: Tensor, weight: Weight, epsilon: float) -> Tensor:
    """Normalize each row, or each of its heads where `weight` has the size of a head."""
    if weight.shape[0] < int(x.ty.shape[1]):
        return emit("head_norm", [x, weight], x.ty, epsilon=epsilon, head_size=weight.shape[0])
    return emit("rms_norm", [x, weight], x.ty, epsilon=epsilon)


def linear(x: Tensor, matrix: Weight, bias: Weight | None = None) -> Tensor:
    """x @ matrix.T + bias"""
    weights = [matrix] if bias is None else [matrix, bias]
    return emit("linear", [x, *weights], _rows_of(x, matrix.shape[0]), bias=bias is not None)


def add(first: Tensor, second: Tensor) -> Tensor:
    return emit("add", [first, second], first.ty)


def scale(x: Tensor, factor: float) -> Tensor:
    return emit("scale", [x], x.ty, factor=factor)


def arrange(heads: int, *runs: Columns) -> Tensor:
    """Make each head of the result from runs of the same head's columns in other tensors.

    The attribute `runs` holds (input, count, first, stride) for each, with an input of None for zeros.
    """
    runs = tuple(run for run in runs if run.count)
    inputs = list(dict.fromkeys(run.x for run in runs if run.x is not None))
    width = heads * sum(run.count for run in runs)
    if len(runs) == 1 and int(inputs[0].ty.shape[1]) == width:
        return inputs[0]
    places = {x: place for place, x in enumerate(inputs)}
    listed = [(places.get(run.x), run.count, run.first, run.stride) for run in runs]
    return emit("arrange", inputs, _rows_of(inputs[0], width), heads=heads, runs=listed)


def sigmoid_gate(gates: Tensor, values: Tensor) -> Tensor:
    """sigmoid(gates) * values. Where gates are fewer than values, each serves an equal run of them."""
    return emit("sigmoid_gate", [gates, values], values.ty)


def gate(gates: Tensor, values: Tensor, activation: Activation, limit: float = 0.0) -> Tensor:
    """activation(gates) * values. A `limit`, for SiLU, caps the first factor from above and the second both ways."""
    if limit:
        return emit("clamped_swiglu", [gates, values], gates.ty, limit=limit)
    return emit({"silu": "swiglu", "gelu_tanh": "geglu"}[activation], [gates, values], gates.ty)


def slot_width(width: int) -> int:
    """What one expert's output takes of a row. It is padded with zeros, so that no two are quantized together."""
    return -(-width // 32) * 32


def plan_width(chosen: int) -> int:
    return 4 * chosen + 1


def route(logits: Tensor, chosen: int, renormalize: bool) -> Routing:
    """Choose each token's likeliest experts."""
    types = [_rows_of(logits, chosen, "int32"), _rows_of(logits, chosen)]
    choices, shares = emit_many("route", [logits], types, {"renormalize": renormalize})
    return Routing(_plan(choices, int(logits.ty.shape[1])), shares)


def route_in_groups(
    logits: Tensor, bias: Weight, chosen: int, renormalize: bool, *, groups: int, kept: int, scale: float
) -> Routing:
    """Rank experts by sigmoid(logits) + bias, and choose among the `kept` groups whose best two add up highest.

    Ties go to the lower number. A share is the sigmoid, over the chosen ones' sum if `renormalize`, times `scale`.
    """
    types = [_rows_of(logits, chosen, "int32"), _rows_of(logits, chosen)]
    attributes = {"renormalize": renormalize, "groups": groups, "kept": kept, "scale": scale}
    choices, shares = emit_many("route_in_groups", [logits, _load(bias)], types, attributes)
    return Routing(_plan(choices, int(logits.ty.shape[1])), shares)


def plan_heads(positions: Tensor, heads: int) -> Tensor:
    """Return a plan in which every token chooses 0, 1, 2 and so on, so that `experts` gives each head its matrix."""
    return _plan(emit("choose_all", [positions], _rows_of(positions, heads, "int32")), heads)


def _plan(choices: Tensor, experts: int) -> Tensor:
    result = _rows_of(choices, plan_width(int(choices.ty.shape[1])), "int32")
    return emit("plan_experts", [choices], result, experts=experts)


def experts(x: Tensor, plan: Tensor, matrices: Weight, shared_input: bool = True) -> Tensor:
    """Give each chosen expert a slot in the token's row, for its matrix times the row of x, or that slot of it."""
    chosen = int(plan.ty.shape[1]) // 4
    result = _rows_of(x, chosen * slot_width(matrices.shape[1]))
    return emit("experts", [x, plan, matrices], result, chosen=chosen, shared_input=shared_input)


def mix(slots: Tensor, routing: Routing, width: int) -> Tensor:
    """Add up each token's slots, by their shares."""
    return emit("mix", [slots, routing.shares], _rows_of(slots, width))


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    return emit("take_rows", [x, rows], _rows_of(rows, x.ty.shape[1]))


def rotations(positions: Tensor, rope: Rope) -> Tensor:
    """For each position, the cosines and then the sines of its angles, times the rotation's magnitude."""
    result = _rows_of(positions, 2 * len(rope.frequencies))
    return emit("rotations", [positions, frequencies(rope)], result, magnitude=rope.magnitude)


def rope(x: Tensor, rotations: Tensor, head_size: int) -> Tensor:
    """Rotate each head of x [tokens, heads * head size]."""
    return emit("rope", [x, rotations], x.ty, head_size=head_size)


@dataclass(frozen=True)
class PageShape:
    """What a page of one cache group holds: keys and values of one type, for some layers."""

    dtype: str
    layers: int
    heads: int
    head_size: int
    latent: int = 0
    """Where there are no values: how many of a key's last dimensions serve as them."""


def _where(group: int, pages: PageShape | None) -> dict[str, Any]:
    return {"group": group, "pages": pages and vars(pages)}


def copy_pages(pool: Tensor, sources: Tensor, destinations: Tensor, *, pages: PageShape) -> Tensor:
    return emit("copy_pages", [pool, sources, destinations], pool.ty, **_where(0, pages))


def rotate_keys(pool: Tensor, slots: Tensor, distance: Tensor, rope: Rope, *, pages: PageShape) -> Tensor:
    return emit("rotate_keys", [pool, slots, distance, frequencies(rope)], pool.ty, **_where(0, pages))


def log_softmax(logits: Tensor) -> Tensor:
    return emit("log_softmax", [logits], logits.ty)


def top_k(values: Tensor, count: int) -> Tensor:
    return emit("top_k", [values], _rows_of(values, count, "int32"))


def exp(values: Tensor) -> Tensor:
    return emit("exp", [values], values.ty)


def summarize(logits: Tensor, wanted: Tensor, top_k: int, size: int) -> Tensor:
    return emit("summarize", [logits, wanted], _rows_of(logits, size, "int32"), top_k=top_k)


def append(
    pool: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    *,
    group: int = 0,
    pages: PageShape | None = None,
    layer: int,
) -> Tensor:
    """Write into the pool in place. Go on with the result: TVM deletes a call whose result is unused."""
    return emit("append", [pool, keys, values, slots], pool.ty, **_where(group, pages), layer=layer)


def attention(
    queries: Tensor,
    pool: Tensor,
    query_starts: Tensor,
    kv_lengths: Tensor,
    page_table: Tensor,
    *,
    group: int = 0,
    pages: PageShape | None = None,
    layer: int,
    scale: float,
    window: int | None,
) -> Tensor:
    """Causal attention of each sequence's last tokens over its cached positions, or the last `window` of them."""
    inputs = [queries, pool, query_starts, kv_lengths, page_table]
    return emit("attention", inputs, queries.ty, **_where(group, pages), layer=layer, scale=scale, window=window)


def append_latent(
    pool: Tensor, keys: Tensor, slots: Tensor, *, group: int = 0, pages: PageShape | None = None, layer: int
) -> Tensor:
    """Like `append`, for one key a token whose last dimensions, the latent, are also its value."""
    return emit("append_latent", [pool, keys, slots], pool.ty, **_where(group, pages), layer=layer)


def latent_attention(
    queries: Tensor,
    pool: Tensor,
    query_starts: Tensor,
    kv_lengths: Tensor,
    page_table: Tensor,
    *,
    width: int,
    group: int = 0,
    pages: PageShape | None = None,
    layer: int,
    scale: float,
) -> Tensor:
    """Causal attention of heads that all share those keys. Each gives a mix of latents, `width` values in all."""
    inputs = [queries, pool, query_starts, kv_lengths, page_table]
    return emit("latent_attention", inputs, _rows_of(queries, width), **_where(group, pages), layer=layer, scale=scale)


@dataclass(frozen=True)
class DeltaState:
    """A group of layers that each keep a matrix for every value head, and the last inputs of a convolution."""

    layers: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        """Queries, then keys, then values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class StateSlots:
    """Where each sequence's state is read from and written to. An op that takes these writes its own part of a slot.

    A `state_in` of 0 stands for zeros. It may equal the `state_out`, or be shared with other sequences if it does not.
    """

    shape: DeltaState
    pool: Tensor
    query_starts: Tensor
    state_in: Tensor
    state_out: Tensor

    def emit(self, name: str, inputs: Sequence[Tensor | Weight], width: int, **attributes: Any) -> Tensor:
        slots = [self.pool, self.query_starts, self.state_in, self.state_out]
        return emit(name, [*inputs, *slots], _rows_of(inputs[0], width), state=vars(self.shape), **attributes)


def convolve(parts: Sequence[tuple[Tensor, Weight]], slots: StateSlots, *, layer: int) -> Tensor:
    """SiLU of a causal convolution of each channel by itself. The last tap multiplies the token's own input.

    The parts, each an input followed by its taps, lie side by side in the result.
    """
    return slots.emit("convolve", [value for part in parts for value in part], slots.shape.channels, layer=layer)


def delta_rule(
    mixed: Tensor,
    strengths: Tensor,
    decays: Tensor,
    log_rates: Weight,
    decay_bias: Weight,
    slots: StateSlots,
    *,
    layer: int,
    floor: float | None,
    tiled: bool,
) -> Tensor:
    """The gated delta rule. Token by token, each value head's matrix S [key size, value size] does this:

        q, k = each over sqrt(its sum of squares + 1e-6), and q over sqrt(key size) as well
        S    = S * exp(g)
        S    = S + outer(k, sigmoid(strength) * (v - k @ S))
        out  = q @ S

    `mixed` is what `convolve` gives. `strengths` and `log_rates` have a value for each value head. `decays` and their
    bias have one too, or one for each row of its S. With x = decay + bias and rate = exp(log rate), g is
    -rate * softplus(x), or floor * sigmoid(rate * x) where there is a `floor`, which is negative.

    A key head serves a run of value heads. If `tiled`, value head h has key head h % key heads instead.
    """
    inputs, width = [mixed, strengths, decays, log_rates, decay_bias], slots.shape.value_heads * slots.shape.value_size
    return slots.emit("delta_rule", inputs, width, layer=layer, floor=floor, tiled=tiled)
