"""Recognizing our kernels' operations in the small steps that exporters break them into.

A match reads its inputs and nothing else, so it is right even where one of its inner values has another user.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import ir, relax

from precast.compiler.checkpoints.onnx.frontend import Imported, shape_of
from precast.models.ops import Tensor

Vector = NDArray[np.float32]

BY_TOKEN = [0, 2, 1, 3]
"""Turns [1, heads, tokens, head size] into [1, tokens, heads, head size], and back."""

MASKED = -1e4
"""A score at or below this has no weight in a softmax."""


@dataclass(frozen=True)
class Lookup:
    inputs: list[Tensor]
    """The ids."""
    table: str


@dataclass(frozen=True)
class Projection:
    inputs: list[Tensor]
    """The activations, then any residual."""
    matrix: str
    transposed: bool
    """Whether the graph holds a row for each input, where a bundle holds one for each output."""
    bias: Vector | None


@dataclass(frozen=True)
class LayerNorm:
    inputs: list[Tensor]
    weight: Vector
    bias: Vector
    epsilon: float


@dataclass(frozen=True)
class Gelu:
    inputs: list[Tensor]


@dataclass(frozen=True)
class Attention:
    inputs: list[Tensor]
    """Queries, keys and values, then terms of the scores: floats to add, or booleans that mask a score if true."""
    axes: list[list[int]]
    """What makes each of the first three [1, tokens, heads, head size]."""
    scale: float
    by_token: bool
    """Whether the result has that order too, rather than heads first."""


Match = Lookup | Projection | LayerNorm | Gelu | Attention


class Patterns:
    def __init__(self, imported: Imported) -> None:
        self._weights, self._sizes = imported.weights, imported.sizes
        body = imported.function.body
        self.result = body.body
        self.values = {binding.var: binding.value for block in body.blocks for binding in block.bindings}

    def cover(self) -> tuple[dict[Tensor, Match | None], set[Tensor]]:
        """Return the values that the result needs, in order, with their matches, and all that those read."""
        needed, steps = {self.result}, {}
        for variable, value in reversed(self.values.items()):
            if variable in needed:
                steps[variable] = match = self._match(variable)
                needed.update(match.inputs if match else relax.analysis.free_vars(value))
        return dict(reversed(steps.items())), needed

    def _match(self, result: Tensor) -> Match | None:
        if not isinstance(result.ty, relax.TensorType) or result.ty.dtype != "float32" or not result.ty.ndim:
            return None
        finders = (self._lookup, self._projection, self._layer_norm, self._gelu, self._attention)
        return next(filter(None, (find(result) for find in finders)), None)

    def _lookup(self, result: Tensor) -> Lookup | None:
        take = self._call(result, "take")
        if take is not None and take.attrs.axis == 0 and take.args[0] in self._weights:
            return Lookup([take.args[1]], self._weights[take.args[0]])
        return None

    def _projection(self, result: Tensor) -> Projection | None:
        for biased, *residual in [*self._either(result, "add"), (result,)]:
            if not all(self._same_shape(each, result) for each in (biased, *residual)):
                continue
            for product, *bias in [*self._either(biased, "add"), (biased,)]:
                matmul, vector = self._call(product, "matmul"), self._vector(bias[0], result) if bias else None
                if matmul is None or (bias and vector is None) or not self._same_shape(product, result):
                    continue
                matrix, axes = self._unpermuted(matmul.args[1])
                if matrix in self._weights:
                    return Projection([matmul.args[0], *residual], self._weights[matrix], axes == [0, 1], vector)
        return None

    def _layer_norm(self, result: Tensor) -> LayerNorm | None:
        if (norm := self._call(result, "nn.layer_norm")) is not None:
            weight, bias = (self._vector(each, result) for each in norm.args[1:])
            if weight is None or bias is None or not _is_last_axis(norm.attrs.axes, result):
                return None
            return LayerNorm([norm.args[0]], weight, bias, norm.attrs.epsilon)
        for scaled, shift in self._either(result, "add"):
            for unit, scale in self._either(scaled, "multiply"):
                weight, bias = self._vector(scale, result), self._vector(shift, result)
                if weight is not None and bias is not None and (found := self._standardized(unit)):
                    return LayerNorm([found[0]], weight, bias, found[1]) if self._same_shape(unit, result) else None
        return None

    def _standardized(self, result: Tensor) -> tuple[Tensor, float] | None:
        """Find x and epsilon in (x - mean) / sqrt(mean((x - mean) ** 2) + epsilon)."""
        centred, deviation = self._arguments(result, "divide", 2)
        source, mean = self._arguments(centred, "subtract", 2)
        for variance, epsilon in self._either(self._arguments(deviation, "sqrt", 1)[0], "add"):
            base, exponent = self._arguments(self._averaged(variance), "power", 2)
            if _same(self._averaged(mean), source) and _same(base, centred) and _scalar(exponent) == 2:
                return None if (number := _scalar(epsilon)) is None else (source, number)
        return None

    def _averaged(self, result: Tensor) -> Tensor | None:
        mean = self._call(result, "mean")
        return (
            mean.args[0]
            if mean is not None and mean.attrs.keepdims and _is_last_axis(mean.attrs.axis, result)
            else None
        )

    def _gelu(self, result: Tensor) -> Gelu | None:
        """Find x * (1 + erf(x / sqrt(2))) / 2, in any order."""
        if not isinstance(shape_of(result)[-1], int):
            return None
        if (gelu := self._call(result, "nn.gelu")) is not None:
            return Gelu([gelu.args[0]])
        product, outer = self._unscaled(result)
        for one, other in self._either(product, "multiply"):
            (source, first), (share, second) = self._unscaled(one), self._unscaled(other)
            for erf, offset in self._either(share, "add"):
                argument, rate = self._unscaled(self._arguments(erf, "erf", 1)[0])
                numbers = (_scalar(offset) or 0, outer * first * second, rate)
                if _same(argument, source) and np.allclose(numbers, (1, 0.5, math.sqrt(0.5)), rtol=1e-6):
                    return Gelu([source])
        return None

    def _attention(self, result: Tensor) -> Attention | None:
        mixed, order = self._unpermuted(result)
        weights, values = self._arguments(mixed, "matmul", 2)
        if values is None or order not in (BY_TOKEN, [0, 1, 2, 3]) or (scores := self._softmaxed(weights)) is None:
            return None
        _, heads, _, head_size = shape_of(mixed)
        square = [1, heads, self._sizes.tokens, self._sizes.tokens]
        if not isinstance(heads * head_size, int) or not self._sizes.equal(shape_of(scores), square):
            return None
        if (found := self._scored(scores)) is None:
            return None
        product, scale, terms = found
        inputs: list[Tensor] = []
        axes = []
        for operand, wanted in zip((*product.args, values), (BY_TOKEN, [0, 3, 1, 2], BY_TOKEN), strict=True):
            operand, factor = (operand, 1.0) if len(inputs) == 2 else self._unscaled(operand)
            source, moved = self._unpermuted(operand)
            shape = shape_of(operand)
            if len(shape) != 4 or not self._sizes.equal([shape[n] for n in wanted], [1, square[2], heads, head_size]):
                return None
            scale *= factor
            inputs.append(source)
            axes.append([moved[n] for n in wanted])
        return Attention([*inputs, *terms], axes, scale, order == BY_TOKEN)

    def _softmaxed(self, result: Tensor) -> Tensor | None:
        """Find the input of a softmax over the last axis. Older opsets flatten it to rows and back."""
        condition, zero, weights = self._arguments(result, "where", 3)
        # PyTorch guards against a row that is masked throughout, which takes padding.
        if _scalar(zero) == 0 and _same(self._arguments(condition, "isnan", 1)[0], weights):
            result = weights
        softmax = self._call(self._unreshaped(result), "nn.softmax")
        if softmax is None or not _is_last_axis([softmax.attrs.axis], softmax.args[0]):
            return None
        rows = softmax.args[0]
        scores = rows if self._same_shape(rows, result) else self._unreshaped(rows)
        is_whole = self._same_shape(scores, result) and self._sizes.equal(shape_of(rows)[-1:], shape_of(result)[-1:])
        return scores if is_whole else None

    def _scored(self, result: Tensor, depth: int = 3) -> tuple[Any, float, list[Tensor]] | None:
        """Find a matmul, its scale and the terms that are applied to it."""
        product, scale = self._unscaled(result)
        if (matmul := self._call(product, "matmul")) is not None:
            return matmul, scale, []
        options = list(self._either(result, "add"))
        condition, filling, rest = self._arguments(result, "where", 3)
        if (_scalar(filling) or 0) <= MASKED:
            options.append((rest, condition))
        for rest, term in options if depth else ():
            if found := self._scored(rest, depth - 1):
                return found[0], found[1], [*found[2], term]
        return None

    def _call(self, result: Tensor | None, name: str) -> Any:
        value: Any = self.values.get(result)
        while isinstance(value, relax.Var) or (self._is_call(value, "astype") and _keeps_type(value)):
            value = self.values.get(value if isinstance(value, relax.Var) else value.args[0])
        return value if self._is_call(value, name) else None

    @staticmethod
    def _is_call(value: Any, name: str) -> bool:
        return isinstance(value, relax.Call) and getattr(value.op, "name", None) == f"relax.{name}"

    def _arguments(self, result: Tensor | None, name: str, count: int) -> list[Tensor | None]:
        call = self._call(result, name)
        return [None] * count if call is None else list(call.args)

    def _either(self, result: Tensor | None, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        if (call := self._call(result, name)) is not None:
            first, second = call.args
            yield from ((first, second), (second, first))

    def _unreshaped(self, result: Tensor) -> Tensor:
        return result if (call := self._call(result, "reshape")) is None else call.args[0]

    def _unpermuted(self, result: Tensor) -> tuple[Tensor, list[int]]:
        """Return a source, and the order of its axes in the result."""
        order = list(range(result.ty.ndim))
        while (call := self._call(result, "permute_dims")) is not None:
            axes = call.attrs.axes or list(reversed(range(len(order))))
            result, order = call.args[0], [int(axes[axis]) % len(order) for axis in order]
        return result, order

    def _unscaled(self, result: Tensor | None) -> tuple[Tensor, float]:
        """Return a source, and the number that it was multiplied by."""
        dividend, divisor = self._arguments(result, "divide", 2)
        options = [(source, _scalar(factor)) for source, factor in self._either(result, "multiply")]
        if number := _scalar(divisor):
            options.append((dividend, 1 / number))
        for scaled, factor in options:
            if factor is not None and self._same_shape(scaled, result):
                source, inner = self._unscaled(scaled)
                return source, inner * factor
        return result, 1.0

    def _same_shape(self, first: Tensor, second: Tensor) -> bool:
        return self._sizes.equal(shape_of(first), shape_of(second))

    def _vector(self, value: Tensor, rows: Tensor) -> Vector | None:
        """Return a constant that has a number for each column of `rows`."""
        if not isinstance(value, ir.GenericConst):
            return None
        array = value.value.numpy()
        fits = array.shape[-1:] == (array.size,) and self._sizes.equal([array.size], shape_of(rows)[-1:])
        return np.asarray(array, np.float32).ravel() if fits else None


def _scalar(value: Tensor | None) -> float | None:
    if isinstance(value, ir.GenericConst) and math.prod(shape_of(value)) == 1:
        return float(value.value.numpy().item())
    return None


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is not None and second is not None and bool(first.same_as(second))


def _keeps_type(cast: Any) -> bool:
    return bool(cast.ty.dtype == cast.args[0].ty.dtype)


def _is_last_axis(axes: Any, tensor: Tensor) -> bool:
    return [int(axis) % tensor.ty.ndim for axis in axes or ()] == [tensor.ty.ndim - 1]
