"""From an encoder's graph to a traced module: each match becomes our ops, and the rest is left to TVM."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm import IRModule, relax

from precast.compiler.checkpoints.onnx.frontend import Imported, shape_of
from precast.compiler.checkpoints.onnx.patterns import (
    BY_TOKEN,
    Attention,
    Gelu,
    LayerNorm,
    Lookup,
    Match,
    Patterns,
    Projection,
    Vector,
)
from precast.compiler.checkpoints.onnx.sizes import Size
from precast.compiler.formats import GROUP
from precast.compiler.graph.encoding import FUNCTIONS
from precast.compiler.graph.passes.graph import substitute
from precast.models import ops
from precast.models.ops import Tensor, Weight
from precast.runtime.bundle.manifest import TextEncoder


def trace_graph(imported: Imported, encoder: TextEncoder) -> Any:
    """Return a module whose `encode` takes one sequence."""
    return _Tracer(imported).run(encoder)


def row_wise(
    match: Projection | LayerNorm | Gelu, rows: Sequence[Tensor], shapes: Mapping[str, tuple[int, ...]]
) -> Tensor:
    """Emit the ops of a match that treats each row alone. `shapes` are those of the graph's weights."""
    match match:
        case Projection():
            matrix = Weight(match.matrix, shapes[match.matrix][:: -1 if match.transposed else 1], "matrix")
            product = ops.linear(rows[0], matrix, None if match.bias is None else _packed(match.bias))
            return ops.add(rows[1], product) if rows[1:] else product
        case LayerNorm():
            return ops.layer_norm(rows[0], _packed(match.weight), _packed(match.bias), match.epsilon)
        case Gelu():
            return ops.activate(rows[0], "gelu")


def _packed(vector: Vector) -> Tensor:
    """A vector stays in the graph, so it is a constant of the library."""
    return relax.const(np.pad(vector, (0, -len(vector) % GROUP)).view(np.uint8), "uint8")


class _Tracer:
    def __init__(self, imported: Imported) -> None:
        self.imported, self.sizes = imported, imported.sizes
        self.builder = relax.BlockBuilder(IRModule(imported.kernels))
        self.shapes = {name: tuple(shape_of(parameter)) for parameter, name in imported.weights.items()}
        self.viewed: dict[Tensor, Tensor] = {}
        sizes = zip(FUNCTIONS["encode"], (self.sizes.tokens, self.sizes.tokens, 2, 1), strict=True)
        self.parameters = [relax.Var(name, ops.tensor_type([size], "int32")) for name, size in sizes]
        self.ids, _, self.starts, self.pool_starts = self.parameters

    def run(self, encoder: TextEncoder) -> Any:
        patterns = Patterns(self.imported)
        attributes = {
            "tir_var_upper_bound": {"tokens": self.sizes.context},
            "relax.memory_plan_dynamic_func_output": True,
        }
        with self.builder.function("encode", self.parameters, attributes):
            ids = self.view(self.builder.emit(relax.op.astype(self.ids, "int64")), [1, self.sizes.tokens])
            lowered = {self.imported.function.params[0]: ids}
            for variable, match in patterns.cover()[0].items():
                if match is None:
                    lowered[variable] = self.keep(patterns.values[variable], lowered)
                else:
                    inputs = [lowered.get(each, each) for each in match.inputs]
                    lowered[variable] = self.view(self.replace(match, inputs), shape_of(variable))
            rows = self.as_rows(lowered[patterns.result])
            pooled = ops.pool(rows, self.starts, self.pool_starts, encoder.pooling) if encoder.pooling else rows
            self.builder.emit_func_output(ops.normalize(pooled) if encoder.normalize else pooled)
        return self.builder.get()

    def keep(self, value: Any, lowered: dict[Tensor, Tensor]) -> Tensor:
        if isinstance(value, relax.Call) and getattr(value.op, "name", None) == "relax.reshape":
            return self.view(lowered.get(value.args[0], value.args[0]), shape_of(value))
        return self.builder.emit(substitute(value, lowered))

    def replace(self, match: Match, inputs: list[Tensor]) -> Tensor:
        if isinstance(match, Lookup):
            return self.lookup(match, inputs[0])
        if isinstance(match, Attention):
            return self.attend(match, inputs)
        return row_wise(match, list(map(self.as_rows, inputs)), self.shapes)

    def lookup(self, match: Lookup, ids: Tensor) -> Tensor:
        """An id outside the table, as a position past the model's last would be, gives NaN and so an error."""
        table = Weight(match.table, self.shapes[match.table], "vocabulary")
        count = math.prod(shape_of(ids))
        ids = self.builder.emit(relax.op.astype(self.view(ids, [count]), "int64"))
        extent = relax.const(table.shape[0], "int64")
        safe = self.builder.emit(relax.op.astype(relax.op.floor_mod(ids, extent), "int32"))
        found = ops.embed(safe, table)
        inside = relax.op.logical_and(relax.op.less(ids, extent), relax.op.less_equal(relax.op.negative(ids), extent))
        return self.builder.emit(
            relax.op.where(self.view(self.builder.emit(inside), [count, 1]), found, relax.const(math.nan, "float32"))
        )

    def attend(self, match: Attention, inputs: list[Tensor]) -> Tensor:
        operands = []
        for source, axes in zip(inputs, match.axes, strict=False):
            ordered = source if axes == sorted(axes) else self.builder.emit(relax.op.permute_dims(source, axes))
            _, tokens, heads, head_size = shape = shape_of(ordered)
            operands.append(self.view(ordered, [tokens, heads * head_size]))
        operands.append(self.starts)
        biases = []
        for term in inputs[3:]:
            if term.ty.dtype == "bool":
                masked, kept = (relax.const(number, "float32") for number in (-1e30, 0))
                term = self.builder.emit(relax.op.where(term, masked, kept))
            extents = [1, 1, 1, *shape_of(term)][-3:]
            operands.append(self.view(term, extents))
            biases.append(tuple(not self.sizes.equal([extent], [1]) for extent in extents))
        attend = ops.CachelessAttention(heads, heads, head_size, match.scale, biases=tuple(biases))
        result = self.view(attend(operands, operands[0].ty), shape)
        return result if match.by_token else self.builder.emit(relax.op.permute_dims(result, BY_TOKEN))

    def as_rows(self, tensor: Tensor) -> Tensor:
        *leading, width = shape_of(tensor)
        return self.view(tensor, [math.prod(leading), width])

    def view(self, tensor: Tensor, shape: Sequence[Size]) -> Tensor:
        """Reshape with no copy. A reshape of a reshape starts from the first tensor, so most of them cancel."""
        source = self.viewed.get(tensor, tensor)
        if self.sizes.equal(shape_of(source), shape):
            return source
        result = self.builder.emit(relax.op.reshape(source, [self.sizes.simplify(extent) for extent in shape]))
        self.viewed[result] = source
        return result
