"""Running part of a GPU's function on the CPU: choosing each op's side, and copying the values that cross.

The sides take turns inside one function, whose CPU kernels are those of any CPU bundle.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import tvm
from tvm import relax

from precast.compiler.graph.passes.graph import Graph, Node, variable
from precast.models.ops import Load, Mix, Op, PlanExperts, Rotations, Tensor
from precast.runtime.bundle.manifest import ON_CPU

HOST_PARAMETERS = "precast.host_parameters"
"""The attribute in which a traced function lists the parameters that are in the CPU's memory."""
HOST_WEIGHTS = "precast.host_weights"
"""The one in which it lists such weights."""

_HOST_DEVICE = 1
"""Among those of the virtual machine."""
_DLPACK_CPU = 1
_HOST_SCOPE = "host"
_ALLOCATIONS = {"relax.builtin.alloc_tensor": (2, 3), "relax.memory.alloc_storage": (1, 2)}
"""Where each has its device and its scope among its arguments."""


class ToCpu(Op, frozen=True):
    """Waits for the GPU. In place of a kernel it calls TVM's runtime, as `ToGpu` does."""

    def call(self, source: Tensor) -> Any:
        device = relax.prim_value(_DLPACK_CPU), relax.prim_value(0)
        return relax.call_pure_packed("vm.builtin.to_device", source, *device, ty_args=source.ty)


class ToGpu(Op, frozen=True):
    def call(self, source: Tensor) -> Any:
        return relax.call_dps_packed("runtime.TVMTensorCopyFromTo", (source,), source.ty)


class _Elsewhere(Op, frozen=True):
    """Stands for an op of the other side, so that no pass knows it."""

    op: Any


def has_cpu_part(module: Any) -> bool:
    return any(HOST_PARAMETERS in function.attrs for function in module.functions.values())


def _host_parameters(graph: Graph) -> set[Tensor]:
    names = set(map(str, graph.attributes.get(HOST_PARAMETERS, ())))
    return {each for each in graph.parameters if str(each.name) in names}


class _Placer:
    """An op runs where its pool or its weights are. One with neither follows the input that was computed last."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._cpu_weights = graph, set(map(str, graph.attributes.pop(HOST_WEIGHTS, ())))
        named, host = {str(each.name): each for each in graph.parameters}, _host_parameters(graph)
        self._on_cpu = {each: each in host for each in graph.parameters}
        self._pools = {each for name, each in named.items() if name.startswith("pool")}
        self._copies = {each: named[ON_CPU + name] for name, each in named.items() if ON_CPU + name in named}
        """Each value's copy on the other side."""
        self._pulls: dict[Tensor, tuple[int, bool]] = {}
        """When a value was computed, and whether it draws its users to the CPU."""

    def run(self) -> None:
        graph = self._graph
        for order, node in enumerate(list(graph.nodes)):
            if not isinstance(node.op, Load):
                side = self._side(node)
                before: list[Node[Op]] = []
                self._add(node.op, node.inputs, node.outputs, bool(side), before)
                graph.replace([node], before)
                if side is not None:
                    # The experts' sum goes back to where the router ran.
                    pull = self._on_cpu[node.inputs[1]] if isinstance(node.op, Mix) else side
                    self._pulls |= dict.fromkeys(node.outputs, (order, pull))
        last: list[Node[Op]] = []
        graph.results = [each if each in self._pools else self._fetch(each, False, last) for each in graph.results]
        graph.replace(graph.nodes[-1:], [graph.nodes[-1], *last])

    def _side(self, node: Node[Op]) -> bool | None:
        """Return whether a node runs on the CPU, or None if it reads only the function's inputs."""
        graph = self._graph
        fixed = {self._on_cpu[each] for each in node.inputs if each in self._pools}
        fixed |= {graph.weight(each).name in self._cpu_weights for each in node.inputs if graph.producer(each, Load)}
        if len(fixed) > 1:
            raise ValueError(f"{node.op.name} reads a cache or weights on both the CPU and the GPU")
        if fixed:
            return fixed.pop()
        return max((self._pulls[each] for each in node.inputs if each in self._pulls), default=(0, None))[1]

    def _add(self, op: Op, inputs: list[Tensor], outputs: list[Tensor], on_cpu: bool, nodes: list[Node[Op]]) -> None:
        nodes.append(Node(op, [self._fetch(each, on_cpu, nodes) for each in inputs], outputs))
        self._on_cpu |= dict.fromkeys(outputs, on_cpu)
        if op.in_place and inputs[0] in self._pools:
            self._pools.add(outputs[0])

    def _fetch(self, tensor: Tensor, on_cpu: bool, nodes: list[Node[Op]]) -> Tensor:
        """Return a value on a side, adding to `nodes` whatever brings it there. Constants start on the GPU."""
        if self._graph.producer(tensor, Load) or self._on_cpu.get(tensor, False) == on_cpu:
            return tensor
        if tensor not in self._copies:
            copy = self._copies[tensor] = variable(tensor.ty)
            self._on_cpu[copy] = on_cpu
            # What these write is laid out for one back end's kernels, so each side makes its own.
            if made := self._graph.producer(tensor, PlanExperts, Rotations):
                self._add(made.op, made.inputs, [copy], on_cpu, nodes)
            else:
                nodes.append(Node(ToCpu() if on_cpu else ToGpu(), [tensor], [copy]))
            self._copies[copy] = tensor
        return self._copies[tensor]


def place_on_devices(graph: Graph) -> None:
    if HOST_PARAMETERS in graph.attributes:
        _Placer(graph).run()


def cpu_nodes(graph: Graph) -> set[Node[Op]]:
    """Return the nodes of a placed graph whose kernels are the CPU's."""
    values, nodes = _host_parameters(graph), set()
    for node in graph.nodes:
        if isinstance(node.op, ToCpu):
            values.update(node.outputs)
        elif not isinstance(node.op, ToGpu) and any(each in values for each in node.inputs):
            values.update(node.outputs)
            nodes.add(node)
    return nodes


def on_one_side(rewrite: Callable[..., None], on_cpu: bool) -> Callable[..., None]:
    """Keep a rewrite to the nodes of one side."""

    @wraps(rewrite)
    def kept(graph: Graph, *arguments: Any) -> None:
        on_the_cpu = cpu_nodes(graph)
        hidden = [node for node in graph.nodes if (node in on_the_cpu) != on_cpu and not isinstance(node.op, Load)]
        for node in hidden:
            node.op = _Elsewhere(node.op)
        rewrite(graph, *arguments)
        for node in graph.nodes:
            if isinstance(node.op, _Elsewhere):
                node.op = node.op.op

    return kept


def _reallocate(function: Any, chosen: Callable[[Any], bool], scope: str) -> Any:
    """Put the allocations of the chosen bindings on the host, in a scope."""
    bindings = []
    for binding in (binding for block in function.body.blocks for binding in block.bindings):
        call = binding.value
        places = _ALLOCATIONS.get(getattr(call.op, "name", "")) if isinstance(call, relax.Call) else None
        if places and chosen(binding):
            arguments = list(call.args)
            arguments[places[0]], arguments[places[1]] = relax.prim_value(_HOST_DEVICE), tvm.ir.StringImm(scope)
            moved = relax.BlockBuilder().normalize(relax.Call(call.op, arguments, call.attrs, call.ty_args))
            bindings.append(relax.VarBinding(binding.var, moved))
        else:
            bindings.append(binding)
    body = relax.BlockBuilder().normalize(relax.SeqExpr([relax.BindingBlock(bindings)], function.body.body))
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)


def _each_split_function(rewrite: Callable[[Any, Any], Any]) -> Any:
    def transform(module: Any, _context: Any) -> Any:
        module = module.clone()
        for name, function in list(module.functions_items()):
            if HOST_PARAMETERS in function.attrs:
                module[name] = rewrite(module, function)
        return module

    return tvm.transform.module_pass(transform, opt_level=0, name=rewrite.__name__)


def plan_both_memories() -> Any:
    """TVM's planner shares a buffer between devices, but not between scopes. So the CPU's get one, meanwhile."""

    def set_apart(module: Any, function: Any) -> Any:
        written: set[Tensor] = set()
        for call in (binding.value for block in function.body.blocks for binding in block.bindings):
            if isinstance(call, relax.Call) and isinstance(call.op, tvm.ir.GlobalVar):
                written.update(call.args if "target" in module[call.op].attrs else ())
        return _reallocate(function, lambda binding: binding.var in written, _HOST_SCOPE)

    def restore_scope(_module: Any, function: Any) -> Any:
        return _reallocate(function, lambda binding: is_on_host(binding.value), "global")

    steps = (
        _each_split_function(set_apart),
        relax.transform.StaticPlanBlockMemory(),
        _each_split_function(restore_scope),
    )
    return tvm.transform.Sequential(list(steps))


def is_on_host(allocation: Any) -> bool:
    return bool(allocation.args[_ALLOCATIONS[allocation.op.name][0]].value == _HOST_DEVICE)
