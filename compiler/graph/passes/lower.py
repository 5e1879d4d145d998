"""Replacing each high-level op with a call to a kernel, and each weight with its packed bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from precast.compiler.formats import Packing
from precast.compiler.graph.passes.graph import Graph, Node, Stock, builder_after, graphs
from precast.compiler.graph.passes.place import ToCpu, ToGpu, cpu_nodes
from precast.compiler.kernels.backend import Backend, Recipe
from precast.models.ops import Linear, Load, Op, Tensor, tensor_type, width_of
from precast.runtime.bundle import manifest


@dataclass(frozen=True)
class Host:
    """The CPU beside a GPU."""

    backend: Backend
    target: Any


def _kernel_name(node: Node[Op]) -> str:
    """Name a kernel for someone reading a profile."""
    if not isinstance(node.op, Linear):
        return f"{node.op.name}_kernel"
    return f"linear_{sum(map(width_of, node.outputs))}x{width_of(node.matrix)}{'_fused' if node.op.epilogue else ''}"


class _Lowering:
    def __init__(self, builder: Any, tensors: Sequence[manifest.Tensor], backend: Backend, host: Host | None) -> None:
        self.builder, self.tensors, self.backend, self.host = builder, tensors, backend, host
        self.kernels: dict[Recipe, Any] = {}
        self.places = {tensor.name: place for place, tensor in enumerate(tensors)}

    def add_function(self, name: str, graph: Graph) -> None:
        weights = relax.Var("weights", relax.TupleType([tensor_type((each.size,), "uint8") for each in self.tensors]))
        if graph.weights():
            # Parameters past `num_input` are not checked again at each call.
            graph.attributes["num_input"] = len(graph.parameters)
            graph.parameters.append(weights)

        on_cpu = cpu_nodes(graph)

        def emit(node: Node[Op], inputs: list[Tensor]) -> list[Tensor]:
            if isinstance(node.op, Load):
                return [self.builder.emit(weights[self.places[node.op.weight.name]], "weight")]
            if isinstance(node.op, Stock):
                return node.op.emit(inputs, [])
            if isinstance(node.op, ToCpu | ToGpu):
                return node.op.bind(node.op.call(*inputs))
            return node.op.bind(self.call(graph, node, inputs, self.host if node in on_cpu else None))

        graph.build(self.builder, name, emit)

    def call(self, graph: Graph, node: Node[Op], inputs: list[Tensor], host: Host | None) -> Any:
        weights = (graph.weight(tensor) for tensor in node.inputs if graph.producer(tensor, Load))
        packings = tuple(
            Packing(self.tensors[self.places[each.name]].format, *each.shape[-2:]) for each in weights if each.shape[1:]
        )
        recipe = (host.backend if host else self.backend).recipe(node.op, packings)
        if recipe not in self.kernels:
            generate, *arguments = recipe
            kernel, name = generate(*arguments), _kernel_name(node)
            if host:
                kernel, name = kernel.with_attr("target", host.target.with_host(host.target)), f"cpu_{name}"
            self.kernels[recipe] = self.builder.add_func(kernel, name)
        scalars = [relax.prim_value(node.op.layer)] if hasattr(node.op, "layer") else []
        operands, types = relax.Tuple([*inputs, *scalars]), [tensor.ty for tensor in node.outputs]
        if node.op.in_place:
            return relax.call_tir_inplace(self.kernels[recipe], operands, [0] + [-1] * (len(types) - 1), types)
        return relax.call_tir(self.kernels[recipe], operands, types)


def lower_to_kernels(tensors: Sequence[manifest.Tensor], backend: Backend, host: Host | None = None) -> Any:
    def transform(module: Any, _context: Any) -> Any:
        lowering = _Lowering(builder_after(module), tensors, backend, host)
        for name, graph in graphs(module).items():
            lowering.add_function(name, graph)
        return lowering.builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name="lower_to_kernels")
