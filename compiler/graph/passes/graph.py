"""A Relax function of high-level ops, seen as a list that a pass can edit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import tvm
from msgspec.structs import asdict
from tvm import relax

from precast.models.ops import Experts, Linear, Load, Op, Rotations, Tensor, Weight, read_op

Kind = TypeVar("Kind", bound=Op, covariant=True)


@dataclass(eq=False)
class Node(Generic[Kind]):
    """One call of an op."""

    op: Kind
    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def output(self) -> Tensor:
        (only,) = self.outputs
        return only

    @property
    def matrix(self) -> Tensor:
        """The first matrix of a `Linear`, or of an `Experts`, which takes its plan before it."""
        return self.inputs[2 if isinstance(self.op, Experts) else 1]


class Stock(Op, frozen=True):
    """An expression that a front end left to TVM, and the variables that it reads."""

    value: Any
    reads: tuple[Tensor, ...]

    def emit(self, inputs: Sequence[Tensor], results: Sequence[Any]) -> list[Tensor]:
        return [relax.BlockBuilder.current().emit(substitute(self.value, dict(zip(self.reads, inputs, strict=True))))]


def substitute(value: Any, replacements: dict[Tensor, Tensor]) -> Any:
    if isinstance(value, relax.Call):
        return relax.Call(value.op, [substitute(each, replacements) for each in value.args], value.attrs, value.ty_args)
    if isinstance(value, relax.Tuple):
        return relax.Tuple([substitute(each, replacements) for each in value.fields])
    if isinstance(value, relax.TupleGetItem):
        return relax.TupleGetItem(substitute(value.tuple_value, replacements), value.index)
    return replacements.get(value, value)


def variable(result: Any) -> Tensor:
    """Name a value of some type that a new node will produce."""
    return relax.Var("value", result)


class Graph:
    def __init__(self, function: Any) -> None:
        self.parameters, self.attributes = list(function.params), dict(function.attrs)
        self.nodes: list[Node[Op]] = []
        result = function.body.body
        tuples: dict[Tensor, Node[Op]] = {}
        for name, value in ((each.var, each.value) for block in function.body.blocks for each in block.bindings):
            if (op := read_op(value)) is not None:
                self.nodes.append(Node(op, list(value.args), [name]))
                if isinstance(name.ty, relax.TupleType):
                    tuples[self.nodes[-1].outputs.pop()] = self.nodes[-1]
            elif isinstance(value, relax.TupleGetItem) and value.tuple_value in tuples:
                tuples[value.tuple_value].outputs.append(name)
            elif isinstance(value, relax.Tuple) and name.same_as(result):
                result = value
            else:
                reads = list(relax.analysis.free_vars(value))
                self.nodes.append(Node(Stock(value, tuple(reads)), reads, [name]))
        self.results = list(result.fields) if isinstance(result, relax.Tuple) else [result]
        self._producers: dict[Tensor, Node[Op]] = {}
        self._users: dict[Tensor, list[Node[Op]]] = {}
        for node in self.nodes:
            self._link(node)

    def calls(self, *kinds: type[Kind]) -> Iterator[Node[Kind]]:
        """Yield the nodes of some kinds, in order, skipping any that the caller removes on the way."""
        for node in list(self.nodes):
            if (found := self.producer(node.outputs[0], *kinds)) is node:
                yield found

    def producer(self, tensor: Tensor, *kinds: type[Kind]) -> Node[Kind] | None:
        """Return the node that makes `tensor`, if it is of one of these kinds."""
        node: Any = self._producers.get(tensor)
        return node if node and isinstance(node.op, kinds) else None

    def private_producer(self, tensor: Tensor, *kinds: type[Kind]) -> Node[Kind] | None:
        """Like `producer`, if the node makes nothing else and `tensor` has one user."""
        node = self.producer(tensor, *kinds)
        if node is None or len(node.outputs) > 1 or len(self.users(tensor)) > 1:
            return None
        return None if any(tensor.same_as(result) for result in self.results) else node

    def users(self, tensor: Tensor) -> list[Node[Op]]:
        return list(self._users.get(tensor, ()))

    def weight(self, tensor: Tensor) -> Weight:
        load = self.producer(tensor, Load)
        assert load is not None
        return load.op.weight

    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(node.op.weight for node in self.calls(Load)))

    def matrix_readers(self) -> dict[tuple[Tensor, ...], list[Weight]]:
        """The matrices that read each value. For experts, the value comes with the tokens' choices."""
        readers: dict[tuple[Tensor, ...], list[Weight]] = {}
        for node in self.calls(Linear, Experts):
            choices = self._producers[node.inputs[1]].inputs if isinstance(node.op, Experts) else []
            readers.setdefault((node.inputs[0], *choices), []).append(self.weight(node.matrix))
        return readers

    def structure(self) -> str:
        """Describe the function without its weights or its place in the cache."""
        calls = [(node.op.name, asdict(node.op) | {"weight": None, "layer": None}) for node in self.nodes]
        return repr([calls, [node.inputs[1].value.numpy().tolist() for node in self.calls(Rotations)]])

    def replace(self, old: Sequence[Node[Op]], new: Sequence[Node[Op]]) -> None:
        """Put `new` where the last of `old` stood."""
        places = sorted(self.nodes.index(node) for node in old)
        self.nodes[places[-1] + 1 : places[-1] + 1] = new
        for place in reversed(places):
            node = self.nodes.pop(place)
            for tensor in node.inputs:
                self._users[tensor].remove(node)
            for tensor in node.outputs:
                del self._producers[tensor]
        for node in new:
            self._link(node)

    def build(self, builder: Any, name: str, emit: Callable[[Node[Op], list[Tensor]], list[Tensor]]) -> None:
        """Add the function to a module, with `emit` turning a node and its inputs into its outputs."""
        values: dict[Tensor, Tensor] = {}
        with builder.function(name, self.parameters, self.attributes):
            for node in self.nodes:
                outputs = emit(node, [values.get(tensor, tensor) for tensor in node.inputs])
                values.update(zip(node.outputs, outputs, strict=True))
            results = [values.get(tensor, tensor) for tensor in self.results]
            builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))

    def _link(self, node: Node[Op]) -> None:
        for tensor in node.inputs:
            self._users.setdefault(tensor, []).append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))


def graphs(module: Any) -> dict[str, Graph]:
    return {name.name_hint: Graph(each) for name, each in module.functions_items() if isinstance(each, relax.Function)}


def builder_after(module: Any) -> Any:
    """Start a new module with the kernels that a front end wrote itself."""
    kernels = {name: each for name, each in module.functions_items() if not isinstance(each, relax.Function)}
    return relax.BlockBuilder(tvm.IRModule(kernels))


def graph_pass(rewrite: Callable[..., None], *arguments: Any) -> Any:
    """Make a TVM pass that calls `rewrite(graph, *arguments)` on each function."""

    def transform(module: Any, _context: Any) -> Any:
        builder = builder_after(module)
        for name, graph in graphs(module).items():
            rewrite(graph, *arguments)
            graph.build(builder, name, lambda node, inputs: node.op.emit(inputs, [each.ty for each in node.outputs]))
        return builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name=rewrite.__name__)
