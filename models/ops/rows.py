"""Ops that treat each token's row alone: arithmetic, norms, and moving values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from precast.models.ops import formulas
from precast.models.ops.declaration import Op, Tensor, Weight, fixed_vector, rows_of, width_of
from precast.models.ops.formulas import Formula

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "sigmoid"]


@dataclass(frozen=True)
class Operand:
    width: int
    per_token: bool = True
    """Whether it has a row for each token, or is a weight that all of them share."""


class Elementwise(Op, frozen=True):
    row_wise = True
    formula: Formula
    operands: tuple[Operand, ...]

    @property
    def width(self) -> int:
        return max(operand.width for operand in self.operands)


def elementwise(function: Callable[..., Formula], *inputs: Tensor | Weight) -> Tensor:
    """Apply a function written with `formulas` to each column of some activations and vectors of weights.

    In an input that is narrower than the widest, each value serves an equal run of columns.
    """
    operands = [Operand(x.shape[0], False) if isinstance(x, Weight) else Operand(width_of(x)) for x in inputs]
    op = Elementwise(function(*map(formulas.operand, range(len(inputs)))), tuple(operands))
    if any(op.width % operand.width for operand in operands):
        raise ValueError(f"The widths {[operand.width for operand in operands]} do not all divide the largest.")
    return op(inputs, rows_of(next(x for x in inputs if not isinstance(x, Weight)), op.width))


def add(first: Tensor, second: Tensor) -> Tensor:
    return elementwise(lambda x, y: x + y, first, second)


def scale(x: Tensor, factor: float) -> Tensor:
    return elementwise(lambda x: x * factor, x)


def sigmoid_gate(gates: Tensor, values: Tensor) -> Tensor:
    return elementwise(lambda x, y: y * formulas.sigmoid(x), gates, values)


def activate(x: Tensor, activation: Activation) -> Tensor:
    return elementwise(getattr(formulas, activation), x)


def gate(gates: Tensor, values: Tensor, activation: Activation, limit: float = 0.0) -> Tensor:
    """activation(gates) * values. A `limit` caps the first factor from above and the second both ways."""
    function = getattr(formulas, activation)
    if limit:
        return elementwise(lambda x, y: formulas.at_most(function(x), limit) * formulas.clamp(y, limit), gates, values)
    return elementwise(lambda x, y: function(x) * y, gates, values)


class RmsNorm(Op, frozen=True):
    row_wise = True
    width: int
    epsilon: float
    quantized: bool = False
    """Whether it ends as `Quantize` does."""


class HeadNorm(Op, frozen=True):
    row_wise = True
    width: int
    head_size: int
    epsilon: float
    weighted: bool = True


def unit_norm(x: Tensor, head_size: int, epsilon: float) -> Tensor:
    """Normalize each head, with no weight."""
    return HeadNorm(width_of(x), head_size, epsilon, weighted=False)([x], x.ty)


def rms_norm(x: Tensor, weight: Weight, epsilon: float) -> Tensor:
    """Normalize each row, or each of its heads where `weight` has the size of a head."""
    width, (size,) = width_of(x), weight.shape
    return (HeadNorm(width, size, epsilon) if size < width else RmsNorm(width, epsilon))([x, weight], x.ty)


class LayerNorm(Op, frozen=True):
    row_wise = True
    width: int
    epsilon: float
    quantized: bool = False


def layer_norm(x: Tensor, weight: Weight | Tensor, bias: Weight | Tensor | None, epsilon: float) -> Tensor:
    shift = fixed_vector(np.zeros(width_of(x))) if bias is None else bias
    return LayerNorm(width_of(x), epsilon)([x, weight, shift], x.ty)


@dataclass(frozen=True)
class Columns:
    """`count` columns of each head of x, `stride` apart from the `first` on. With no x, they are zeros."""

    x: Tensor | None
    count: int
    first: int = 0
    stride: int = 1


class Arrange(Op, frozen=True):
    heads: int
    widths: tuple[int, ...]
    """Those of the inputs."""
    runs: tuple[tuple[int | None, int, int, int], ...]
    """(input, count, first, stride) for each, with an input of None for zeros."""


def arrange(heads: int, *runs: Columns) -> Tensor:
    """Make each head of the result from runs of the same head's columns in other tensors."""
    runs = tuple(run for run in runs if run.count)
    inputs = list(dict.fromkeys(run.x for run in runs if run.x is not None))
    width = heads * sum(run.count for run in runs)
    if len(runs) == 1 and width_of(inputs[0]) == width:
        return inputs[0]
    places = {x: place for place, x in enumerate(inputs)}
    listed = tuple((places.get(run.x), run.count, run.first, run.stride) for run in runs)
    return Arrange(heads, tuple(map(width_of, inputs)), listed)(inputs, rows_of(inputs[0], width))


class TakeColumns(Op, frozen=True):
    row_wise = True
    width: int
    count: int
    layer: int


def take_columns(x: Tensor, count: int, layer: int) -> Tensor:
    """Return one layer's run of columns, where x has `count` for each layer."""
    return TakeColumns(width_of(x), count, layer)([x], rows_of(x, count))


class TakeRows(Op, frozen=True):
    width: int


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    return TakeRows(width_of(x))([x, rows], rows_of(rows, width_of(x)))


class PlaceRows(Op, frozen=True):
    width: int
    source_width: int
    add: bool
    layer: int


def place_rows(x: Tensor, source: Tensor, rows: Tensor, part: int, add: bool) -> Tensor:
    """Replace each row of x by the row of `source` that `rows` names for it, or add that. Row 0 names none.

    `source` has several parts side by side, each as wide as x.
    """
    return PlaceRows(width_of(x), width_of(source), add, part)([x, source, rows], x.ty)
