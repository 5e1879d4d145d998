"""Replacing each match with a call to a kernel, and each weight with its packed bytes."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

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
)
from precast.compiler.checkpoints.onnx.sizes import Size
from precast.compiler.formats import Packing
from precast.compiler.kernels.builder import PrimFunc
from precast.compiler.kernels.cpu import activations, embedding, encoder, linear, rows
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.weights.quantization.encode import encode_vector
from precast.models.ops import Tensor, tensor_type
from precast.runtime.bundle import manifest

OUR_KERNEL = "precast.kernel"
"""The attribute that tells our kernels from those that TVM writes for whatever matched nothing."""


def lower(imported: Imported, tensors: Sequence[manifest.Tensor], instructions: InstructionSet) -> Any:
    """Return a module that exports `encode(token_ids[1, tokens], weights) -> float32[rows, width]`."""
    return _Lowering(imported, tensors, instructions).run()


class _Lowering:
    def __init__(self, imported: Imported, tensors: Sequence[manifest.Tensor], instructions: InstructionSet) -> None:
        self.imported, self.sizes, self.instructions = imported, imported.sizes, instructions
        self.builder = relax.BlockBuilder(IRModule(imported.kernels))
        self.tensors = {tensor.name: (place, tensor) for place, tensor in enumerate(tensors)}
        self.weights = relax.Var("weights", relax.TupleType([tensor_type((each.size,), "uint8") for each in tensors]))
        self.kernels: dict[Hashable, Any] = {}
        self.viewed: dict[Tensor, Tensor] = {}
        self.quantized: dict[Tensor, Tensor] = {}

    def run(self) -> Any:
        patterns = Patterns(self.imported)
        # Parameters past `num_input` are not checked again at each call.
        attributes = {
            "num_input": 1,
            "tir_var_upper_bound": {"tokens": self.sizes.context},
            "relax.memory_plan_dynamic_func_output": True,
        }
        lowered: dict[Tensor, Tensor] = {}
        with self.builder.function("encode", [self.imported.function.params[0], self.weights], attributes):
            for variable, match in patterns.cover()[0].items():
                if match is None:
                    lowered[variable] = self.keep(patterns.values[variable], lowered)
                else:
                    inputs = [lowered.get(each, each) for each in match.inputs]
                    lowered[variable] = self.view(self.replace(match, inputs), shape_of(variable))
            self.builder.emit_func_output(self.as_rows(lowered[patterns.result]))
        return self.builder.get()

    def keep(self, value: Any, lowered: dict[Tensor, Tensor]) -> Tensor:
        if isinstance(value, relax.Call) and getattr(value.op, "name", None) == "relax.reshape":
            return self.view(lowered.get(value.args[0], value.args[0]), shape_of(value))
        return self.builder.emit(_substitute(value, lowered))

    def replace(self, match: Match, inputs: list[Tensor]) -> Tensor:
        match match:
            case Lookup():
                return self.lookup(match, inputs[0])
            case Projection():
                return self.project(match, *map(self.as_rows, inputs))
            case Attention():
                return self.attend(match, inputs)
            case LayerNorm():
                source = self.as_rows(inputs[0])
                operands = [source, relax.const(match.weight), relax.const(match.bias)]
                return self.call(encoder.layer_norm, (len(match.weight), match.epsilon), operands, source.ty)
            case Gelu():
                source = self.as_rows(inputs[0])
                return self.call(encoder.gelu, (shape_of(source)[1],), [source], source.ty)

    def lookup(self, match: Lookup, ids: Tensor) -> Tensor:
        """An id outside the table, as a position past the model's last would be, gives NaN and so an error."""
        table, packing = self.weight(match.table)
        count = math.prod(shape_of(ids))
        ids = self.builder.emit(relax.op.astype(self.view(ids, [count]), "int64"))
        extent = relax.const(packing.rows, "int64")
        safe = self.builder.emit(relax.op.astype(relax.op.floor_mod(ids, extent), "int32"))
        found = self.call(embedding.embed, (packing,), [safe, table], tensor_type((count, packing.columns)))
        inside = relax.op.logical_and(relax.op.less(ids, extent), relax.op.less_equal(relax.op.negative(ids), extent))
        return self.builder.emit(
            relax.op.where(self.view(self.builder.emit(inside), [count, 1]), found, relax.const(math.nan, "float32"))
        )

    def project(self, match: Projection, source: Tensor, *residual: Tensor) -> Tensor:
        matrix, packing = self.weight(match.matrix)
        count = shape_of(source)[0]
        if packing.quantized:
            if source not in self.quantized:
                codes = tensor_type((count, activations.row_bytes(packing.columns)), "uint8")
                self.quantized[source] = self.call(rows.quantize, (packing.columns,), [source], codes)
            source = self.quantized[source]
        bias = [] if match.bias is None else [relax.const(encode_vector(match.bias), "uint8")]
        shape = linear.Linear((packing,), bias=bool(bias), residual=bool(residual))
        operands, result = [source, matrix, *bias, *residual], tensor_type((count, packing.rows))
        name = f"linear_{packing.rows}x{packing.columns}"
        return self.call(linear.linear, (self.instructions, shape), operands, result, name)

    def attend(self, match: Attention, inputs: list[Tensor]) -> Tensor:
        operands = []
        for source, axes in zip(inputs, match.axes, strict=False):
            ordered = source if axes == sorted(axes) else self.builder.emit(relax.op.permute_dims(source, axes))
            _, tokens, heads, head_size = shape = shape_of(ordered)
            operands.append(self.view(ordered, [tokens, heads * head_size]))
        biases = []
        for term in inputs[3:]:
            if term.ty.dtype == "bool":
                masked, kept = (relax.const(number, "float32") for number in (-1e30, 0))
                term = self.builder.emit(relax.op.where(term, masked, kept))
            extents = [1, 1, 1, *shape_of(term)][-3:]
            operands.append(self.view(term, extents))
            biases.append(tuple(not self.sizes.equal([extent], [1]) for extent in extents))
        recipe = (self.instructions, heads, head_size, self.sizes.context, match.scale, tuple(biases))
        result = self.view(self.call(encoder.attention, recipe, operands, operands[0].ty), shape)
        return result if match.by_token else self.builder.emit(relax.op.permute_dims(result, BY_TOKEN))

    def weight(self, name: str) -> tuple[Tensor, Packing]:
        place, tensor = self.tensors[name]
        return self.builder.emit(self.weights[place], "weight"), Packing(tensor.format, *tensor.shape)

    def call(
        self,
        generate: Callable[..., PrimFunc],
        recipe: tuple[Hashable, ...],
        operands: list[Tensor],
        result: Any,
        name: str | None = None,
    ) -> Tensor:
        if (generate, recipe) not in self.kernels:
            kernel = generate(*recipe).with_attr(OUR_KERNEL, True)
            self.kernels[generate, recipe] = self.builder.add_func(kernel, name or f"{generate.__name__}_kernel")
        return self.builder.emit(relax.call_tir(self.kernels[generate, recipe], relax.Tuple(operands), result))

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


def _substitute(value: Any, lowered: dict[Tensor, Tensor]) -> Any:
    if isinstance(value, relax.Call):
        return relax.Call(value.op, [_substitute(each, lowered) for each in value.args], value.attrs, value.ty_args)
    if isinstance(value, relax.Tuple):
        return relax.Tuple([_substitute(each, lowered) for each in value.fields])
    if isinstance(value, relax.TupleGetItem):
        return relax.TupleGetItem(_substitute(value.tuple_value, lowered), value.index)
    return lowered.get(value, value)
