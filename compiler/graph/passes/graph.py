"""A Relax function of high-level ops, seen as a list that a pass can edit."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
from tvm import relax

from precast.models import ops
from precast.models.ops import Tensor, Weight


@dataclass(eq=False)
class Op:
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def output(self) -> Tensor:
        (only,) = self.outputs
        return only


def variable(result: Any) -> Tensor:
    """Name a value of some type that a new op will produce."""
    return relax.Var("value", result)


def matrix_of(op: Op) -> Tensor:
    """Return the first matrix of a `linear` or an `experts`, which takes its plan before it."""
    return op.inputs[2 if op.name == "experts" else 1]


def static_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(int(extent) for extent in tensor.ty.shape)


def width_of(tensor: Tensor) -> int:
    return int(tensor.ty.shape[1])


class Graph:
    def __init__(self, function: Any) -> None:
        self.parameters, self.attributes = list(function.params), dict(function.attrs)
        self.ops: list[Op] = []
        result = function.body.body
        for block in function.body.blocks:
            for binding in block.bindings:
                value = binding.value
                if isinstance(value, relax.TupleGetItem):
                    self.ops[-1].outputs.append(binding.var)
                elif isinstance(value, relax.Tuple):
                    result = value
                else:
                    attributes, *inputs = value.args[1].fields
                    outputs = [] if isinstance(binding.var.ty, relax.TupleType) else [binding.var]
                    name = value.args[0].global_symbol.removeprefix(ops.PREFIX)
                    self.ops.append(Op(name, inputs, outputs, json.loads(attributes.value)))
        self.results = list(result.fields) if isinstance(result, relax.Tuple) else [result]
        self._producers: dict[Tensor, Op] = {}
        self._users: dict[Tensor, list[Op]] = {}
        for op in self.ops:
            self._link(op)

    def named(self, *names: str) -> Iterator[Op]:
        """Yield the ops of some kinds, in order, skipping any that the caller removes on the way."""
        return (op for op in list(self.ops) if op.name in names and self._producers.get(op.outputs[0]) is op)

    def producer(self, tensor: Tensor) -> Op | None:
        return self._producers.get(tensor)

    def users(self, tensor: Tensor) -> list[Op]:
        return list(self._users.get(tensor, ()))

    def private_producer(self, tensor: Tensor, *names: str) -> Op | None:
        """Return the op that makes `tensor` and nothing else, if it is of one of these kinds and has one user."""
        op = self.producer(tensor)
        if op is None or op.name not in names or len(op.outputs) > 1 or len(self.users(tensor)) > 1:
            return None
        return None if any(tensor.same_as(result) for result in self.results) else op

    def weight(self, tensor: Tensor) -> Weight:
        attributes = self._producers[tensor].attributes
        part_of = attributes["part_of"] and tuple(attributes["part_of"])
        return replace(Weight(shape=static_shape(tensor), **attributes), part_of=part_of)

    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(self.weight(op.output) for op in self.named("weight")))

    def matrix_readers(self) -> dict[tuple[Tensor, ...], list[Weight]]:
        """The matrices that read each value. For experts, the value comes with the tokens' choices."""
        readers: dict[tuple[Tensor, ...], list[Weight]] = {}
        for op in self.named("linear", "experts"):
            plan = self.producer(op.inputs[1]) if op.name == "experts" else None
            readers.setdefault((op.inputs[0], *(plan.inputs if plan else ())), []).append(self.weight(matrix_of(op)))
        return readers

    def structure(self) -> str:
        """Describe the function without the names of its weights or its place in the cache."""
        calls = [(op.name, op.attributes | {"name": None, "part_of": None, "layer": None}) for op in self.ops]
        constants = [value.value.numpy().tolist() for op in self.named("rotations") for value in op.inputs[1:]]
        return json.dumps([calls, constants])

    def replace(self, old: Sequence[Op], new: Sequence[Op]) -> None:
        """Put `new` where the last of `old` stood."""
        places = sorted(self.ops.index(op) for op in old)
        self.ops[places[-1] + 1 : places[-1] + 1] = new
        for place in reversed(places):
            op = self.ops.pop(place)
            for tensor in op.inputs:
                self._users[tensor].remove(op)
            for tensor in op.outputs:
                del self._producers[tensor]
        for op in new:
            self._link(op)

    def build(self, builder: Any, name: str, emit: Callable[[Op, list[Tensor]], list[Tensor]]) -> None:
        """Add the function to a module, with `emit` turning an op and its inputs into its outputs."""
        values: dict[Tensor, Tensor] = {}
        with builder.function(name, self.parameters, self.attributes):
            for op in self.ops:
                outputs = emit(op, [values.get(tensor, tensor) for tensor in op.inputs])
                values.update(zip(op.outputs, outputs, strict=True))
            results = [values[tensor] for tensor in self.results]
            builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))

    def _link(self, op: Op) -> None:
        for tensor in op.inputs:
            self._users.setdefault(tensor, []).append(op)
        self._producers.update(dict.fromkeys(op.outputs, op))


def graphs(module: Any) -> dict[str, Graph]:
    return {name.name_hint: Graph(function) for name, function in module.functions_items()}


def graph_pass(rewrite: Callable[..., None], *arguments: Any) -> Any:
    """Make a TVM pass that calls `rewrite(graph, *arguments)` on each function."""

    def emit(op: Op, inputs: list[Tensor]) -> list[Tensor]:
        return ops.emit_many(op.name, inputs, [tensor.ty for tensor in op.outputs], op.attributes)

    def transform(module: Any, _context: Any) -> Any:
        builder = relax.BlockBuilder()
        for name, graph in graphs(module).items():
            rewrite(graph, *arguments)
            graph.build(builder, name, emit)
        return builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name=rewrite.__name__)
