"""Computing only the rows that a step returns."""

from precast.compiler.graph.passes.graph import Graph, Op, variable
from precast.models.ops import Tensor, tensor_type

_ROW_WISE = {
    *("add", "linear", "rms_norm", "swiglu", "geglu", "clamped_swiglu", "sigmoid_gate"),
    *("route", "route_in_groups", "plan_experts", "experts", "mix"),
}
"""Ops that can run on fewer rows. A plan's rows are not tokens, but it moves with the `experts` that read it."""


def select_rows_early(graph: Graph) -> None:
    """Move the selection of output rows up to the last attention, which spares a prompt most of its last layer."""
    for selection in graph.named("take_rows"):
        source, rows = selection.inputs
        tail = [selection]
        for op in reversed(graph.ops[: graph.ops.index(selection)]):
            if _is_row_wise(graph, op) and all(user in tail for tensor in op.outputs for user in graph.users(tensor)):
                tail.insert(0, op)
        if len(tail) > 1:
            graph.replace(tail, _on_rows(graph, tail[:-1], rows, {source: selection.output}))


def _is_row_wise(graph: Graph, op: Op) -> bool:
    if op.name == "experts" and (plan := graph.producer(op.inputs[1])):
        # The plan that gives each head its matrix was made once, for all rows.
        return graph.private_producer(plan.inputs[0], "choose_all") is None
    return op.name in _ROW_WISE


def _on_rows(graph: Graph, tail: list[Op], rows: Tensor, selected: dict[Tensor, Tensor]) -> list[Op]:
    """Copy `tail` to work on some rows, selecting them from whatever it reads from outside."""
    copies = []

    def narrowed(tensor: Tensor) -> Tensor:
        if tensor not in selected:
            selected[tensor] = variable(tensor_type((rows.ty.shape[0], tensor.ty.shape[1]), tensor.ty.dtype))
        return selected[tensor]

    def operand(tensor: Tensor) -> Tensor:
        producer = graph.producer(tensor)
        if producer is not None and producer.name == "weight":
            return tensor
        if tensor not in selected:
            copies.append(Op("take_rows", [tensor, rows], [narrowed(tensor)]))
        return selected[tensor]

    for op in tail:
        inputs = [operand(tensor) for tensor in op.inputs]
        copies.append(Op(op.name, inputs, [narrowed(tensor) for tensor in op.outputs], op.attributes))
    return copies
