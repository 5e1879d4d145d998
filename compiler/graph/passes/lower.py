"""Replacing each high-level op with a call to a kernel, and each weight with its packed bytes."""

from typing import Any

import tvm
from tvm import relax

from precast.compiler.graph.passes.graph import Graph, Op, graphs, width_of
from precast.compiler.kernels.backend import Backend, Recipe
from precast.models.ops import Tensor, bind, tensor_type

_IN_PLACE = {"append", "append_latent", "copy_pages", "rotate_keys"}
"""These update their first input."""


def _kernel_name(op: Op) -> str:
    """Name a kernel for someone reading a profile."""
    if op.name != "linear":
        return f"{op.name}_kernel"
    epilogues = "".join(f"_{name}" for name in ("gated", "residual") if op.attributes.get(name))
    return f"linear_{sum(map(width_of, op.outputs))}x{width_of(op.inputs[1])}{epilogues}"


class _Lowering:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.builder = backend, relax.BlockBuilder()
        self.kernels: dict[Recipe, Any] = {}
        self.places = {tensor.name: place for place, tensor in enumerate(backend.tensors)}

    def add_function(self, name: str, graph: Graph) -> None:
        types = [tensor_type((tensor.size,), "uint8") for tensor in self.backend.tensors]
        weights = relax.Var("weights", relax.TupleType(types))
        if graph.weights():
            # Parameters past `num_input` are not checked again at each call.
            graph.attributes["num_input"] = len(graph.parameters)
            graph.parameters.append(weights)

        def emit(op: Op, inputs: list[Tensor]) -> list[Tensor]:
            if op.name == "weight":
                return [self.builder.emit(weights[self.places[op.attributes["name"]]], "weight")]
            return bind(self.call(graph, op, inputs), op.name, len(op.outputs))

        graph.build(self.builder, name, emit)

    def call(self, graph: Graph, op: Op, inputs: list[Tensor]) -> Any:
        recipe = self.backend.recipe(graph, op)
        if recipe not in self.kernels:
            generate, *arguments = recipe
            self.kernels[recipe] = self.builder.add_func(generate(*arguments), _kernel_name(op))
        # The layer is an argument, so that all layers share one kernel.
        scalars = [relax.prim_value(op.attributes["layer"])] if "layer" in op.attributes else []
        operands, types = relax.Tuple([*inputs, *scalars]), [tensor.ty for tensor in op.outputs]
        if op.name in _IN_PLACE:
            return relax.call_tir_inplace(self.kernels[recipe], operands, 0, types)
        return relax.call_tir(self.kernels[recipe], operands, types)


def lower_to_kernels(backend: Backend) -> Any:
    def transform(module: Any, _context: Any) -> Any:
        lowering = _Lowering(backend)
        for name, graph in graphs(module).items():
            lowering.add_function(name, graph)
        return lowering.builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name="lower_to_kernels")
