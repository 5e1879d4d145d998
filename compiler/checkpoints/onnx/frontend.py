"""From an ONNX graph to a Relax function of one sequence, by TVM's front end."""

import contextlib
import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from tvm import relax, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from precast.compiler.checkpoints.onnx.sizes import Known, Size, Sizes, is_symbolic
from precast.models.ops import Tensor, tensor_type
from precast.runtime.errors import CompileError

TOKEN_IDS = "input_ids"
FILLED_INPUTS = {"attention_mask": 1, "token_type_ids": 0}
"""A sequence runs alone and with no padding, so these hold one value throughout."""
POSITIONS = "position_ids"

_DEPENDS_ON_VALUES = "a shape depends on the values of a tensor"

Value: TypeAlias = Tensor | Known


@dataclass(frozen=True)
class Imported:
    function: Any
    """From token ids int64[1, tokens] and the weights to the graph's one output."""
    weights: dict[Tensor, str]
    """The name of each parameter but the first."""
    kernels: dict[Any, Any]
    """What the front end wrote itself for the function to call."""
    sizes: Sizes
    values: dict[str, Value]
    """By their names in the graph."""
    opset: int


def shape_of(tensor: Tensor) -> list[Size]:
    if not isinstance(tensor.ty.shape, relax.ShapeExpr):
        raise ValueError(_DEPENDS_ON_VALUES)
    return [int(extent) if isinstance(extent, tirx.IntImm) else extent for extent in tensor.ty.shape]


def unsupported_operators(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """Operators of other domains have only names in common with the converters, and control flow has no kernels."""
    known = onnx_frontend._get_convert_map().keys() - {"If", "Loop", "Scan"}
    names = {node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}" for node in nodes}
    return sorted(names - known)


def import_graph(model: onnx.ModelProto, context: int) -> Imported:
    """Every input that is not part of the text becomes a parameter."""
    importer = _Importer(context)
    importer.opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 1)
    # The front end reports its troubles twice, and once on standard output.
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return importer.run(model.graph)


class _Importer(onnx_frontend.ONNXGraphImporter):  # type: ignore[misc]
    """Converts the nodes that compute. Those that only work out a shape are evaluated on the way."""

    def __init__(self, context: int) -> None:
        super().__init__({}, "float32")
        self.sizes = Sizes(context)
        self.values: dict[str, Value] = {}

    def run(self, graph: onnx.GraphProto) -> Imported:
        self.values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        inputs = {each.name: each.type.tensor_type for each in graph.input if each.name not in self.values}
        ids = relax.Var("token_ids", tensor_type((1, self.sizes.tokens), "int64"))
        weights = {
            relax.Var("weight", tensor_type([dimension.dim_value for dimension in kind.shape.dim])): name
            for name, kind in inputs.items()
            if name not in (TOKEN_IDS, POSITIONS, *FILLED_INPUTS)
        }
        self.values |= {name: parameter for parameter, name in weights.items()}
        failure = None
        with self.bb.function("main", [ids, *weights]):
            for name in inputs.keys() - weights.values():
                dtype = onnx.helper.tensor_dtype_to_np_dtype(inputs[name].elem_type).name
                value = self.text_input(name, ids, dtype)
                self.values[name] = value if isinstance(value, relax.Var) else self.bb.emit(value)
            for node in graph.node:
                try:
                    self.values.update(zip(node.output, self.convert(node), strict=False))
                except Exception as error:  # The front end raises every kind.
                    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
                    failure = f"Its operator {node.op_type} ({node.name or node.output[0]}) is not supported: {reason}."
                    break
            # TVM logs a warning about a function that is left unfinished.
            self.bb.emit_func_output(ids if failure else self.tensor(self.values[graph.output[0].name]))
        if failure:
            raise CompileError(failure)
        module = self.bb.get()
        kernels = {name: each for name, each in module.functions_items() if isinstance(each, tirx.PrimFunc)}
        return Imported(module["main"], weights, kernels, self.sizes, self.values, self.opset)

    def text_input(self, name: str, ids: Tensor, dtype: str) -> Tensor:
        if name == TOKEN_IDS:
            return ids if dtype == "int64" else relax.op.astype(ids, dtype)
        if name == POSITIONS:
            return relax.op.reshape(relax.op.arange(0, self.sizes.tokens, 1, dtype), ids.ty.shape)
        return relax.op.full(ids.ty.shape, relax.const(FILLED_INPUTS[name], dtype))

    def convert(self, node: onnx.NodeProto) -> Sequence[Value]:
        inputs = [self.values[name] if name else None for name in node.input]
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Shape":
            shape = inputs[0].shape if isinstance(inputs[0], np.ndarray) else shape_of(inputs[0])
            return [self.sizes.array(shape[attributes.get("start") : attributes.get("end")])]
        is_known = all(value is None or isinstance(value, np.ndarray) for value in inputs)
        if is_known and (outputs := self.sizes.evaluate(node, inputs, self.opset)):
            return outputs
        result = self.convert_sized(node.op_type, inputs, attributes)
        if result is None:
            operands = onnx_frontend.onnx_input(None if value is None else self.tensor(value) for value in inputs)
            details = {"tvm_custom": {"name": node.name, "num_outputs": len(node.output)}}
            result = self._convert_operator(
                node.op_type, operands, self._parse_attr(node.attribute) | details, self.opset
            )
        result = self.bb.normalize(result)
        parts = [result[n] for n in range(len(node.output))] if isinstance(result.ty, relax.TupleType) else [result]
        outputs = [part if isinstance(part, relax.Var) else self.bb.emit(part) for part in parts]
        extents = [extent for output in outputs for extent in shape_of(output) if not isinstance(extent, int)]
        if any(not name.same_as(self.sizes.tokens) for each in extents for name in tirx.analysis.undefined_vars(each)):
            raise ValueError(_DEPENDS_ON_VALUES)
        return outputs

    def convert_sized(self, name: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Tensor | None:
        """Convert the operators that take sizes or indices. No index may leave its tensor: kernels do not check."""
        match name, inputs:
            case "Reshape", [data, np.ndarray() as wanted]:
                data = self.tensor(data)
                shape = self.reshaped(shape_of(data), wanted.tolist())
                return data if self.sizes.equal(shape, shape_of(data)) else relax.op.reshape(data, shape)
            case "Expand", [data, np.ndarray() as wanted]:
                data = self.tensor(data)
                old, new = shape_of(data), wanted.tolist()
                old, new = [1] * (len(new) - len(old)) + old, [1] * (len(old) - len(new)) + new
                shape = [one if self.sizes.equal([other], [1]) else other for one, other in zip(old, new, strict=True)]
                return data if self.sizes.equal(shape, shape_of(data)) else relax.op.broadcast_to(data, shape)
            case "ConstantOfShape", [np.ndarray() as shape]:
                value = onnx.numpy_helper.to_array(attributes["value"]) if attributes else np.float32(0)
                return relax.op.full(shape.tolist(), self.tensor(value.reshape(())))
            case "Range", [np.ndarray() as start, np.ndarray() as limit, np.ndarray() as step] if step.item() == 1:
                count = self.sizes.simplify(limit.item() - start.item())
                return relax.op.add(relax.op.arange(0, count, 1, "int64"), self.tensor(start))
            case "Slice", [data, *bounds] if bounds and any(is_symbolic(bound) for bound in bounds[:2]):
                return self.sliced(self.tensor(data), *bounds)
            case "Gather", [data, indices]:
                return relax.op.take(self.tensor(data), self.tensor(indices), attributes.get("axis", 0), "wrap")
            case "GatherElements", [data, indices]:
                data, indices, axis = self.tensor(data), self.tensor(indices), attributes.get("axis", 0)
                extent = relax.op.astype(self.tensor(self.sizes.array([shape_of(data)[axis]], ())), indices.ty.dtype)
                return relax.op.gather_elements(data, relax.op.floor_mod(indices, extent), axis)
        return None

    def reshaped(self, old: Sequence[Size], wanted: Sequence[Size]) -> list[Size]:
        """A 0 keeps an extent, and a -1 takes what is left."""
        shape = [old[at] if isinstance(size, int) and size == 0 else size for at, size in enumerate(wanted)]
        for at, size in enumerate(shape):
            if isinstance(size, int) and size == -1:
                shape[at] = self.sizes.simplify(math.prod(old) // math.prod(shape[:at] + shape[at + 1 :]))
        if not self.sizes.equal([math.prod(shape)], [math.prod(old)]):
            raise ValueError(f"it reshapes {old} to {shape}, so it was exported for one length")
        return shape

    def sliced(
        self, data: Tensor, starts: Known, ends: Known, axes: Known | None = None, steps: Known | None = None
    ) -> Tensor:
        if steps is not None and (steps != 1).any():
            raise ValueError("its step is not 1")
        chosen = list(range(len(starts))) if axes is None else [axis % data.ty.ndim for axis in axes.tolist()]

        def inside(bound: Size, extent: Size) -> Size:
            if isinstance(bound, int) and bound >= 2**31 - 1:
                return extent
            bound = self.sizes.simplify(bound + extent) if self.sizes.holds(bound < 0) else bound
            if self.sizes.holds(bound >= 0) and self.sizes.holds(bound <= extent):
                return bound
            raise ValueError(
                f"it has {extent} positions, too few for {self.sizes.context} tokens. "
                "Give the right max_position_embeddings in config.json"
            )

        extents = [shape_of(data)[axis] for axis in chosen]
        first, last = (list(map(inside, bounds.tolist(), extents)) for bounds in (starts, ends))
        return relax.op.strided_slice(data, chosen, first, last, assume_inbound=True)

    def tensor(self, value: Value) -> Tensor:
        if not isinstance(value, np.ndarray):
            return value
        if not is_symbolic(value):
            return relax.const(value, value.dtype.name)
        parts = [
            relax.const([size], "int64") if isinstance(size, int) else relax.op.arange(size, size + 1, 1, "int64")
            for size in value.ravel()
        ]
        return self.bb.emit(relax.op.reshape(relax.op.concat(parts), list(value.shape)))
