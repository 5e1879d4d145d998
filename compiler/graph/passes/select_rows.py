"""Computing only the rows that a step returns."""

from msgspec.structs import replace
from tvm import ir

from precast.compiler.graph.passes.graph import Graph, Node, variable
from precast.models.ops import Attention, ChooseAll, Experts, Load, Op, PlanExperts, TakeRows, Tensor, rows_of, width_of


def select_rows_early(graph: Graph) -> None:
    """Move the selection of output rows up to the last attention that has a cache of its own.

    That spares a prompt most of its last layer, and all of the layers that share an earlier one's cache.
    """
    for selection in graph.calls(TakeRows):
        source, rows = selection.inputs
        tail: list[Node[Op]] = [selection]
        for node in reversed(graph.nodes[: graph.nodes.index(selection)]):
            if _is_row_wise(graph, node) and all(user in tail for each in node.outputs for user in graph.users(each)):
                tail.insert(0, node)
        if len(tail) > 1:
            graph.replace(tail, _on_rows(graph, tail[:-1], rows, {source: selection.output}))


def _is_row_wise(graph: Graph, node: Node[Op]) -> bool:
    if isinstance(op := node.op, Attention):
        cache = op.layout, op.window, op.layer
        return node is not next(n for n in graph.calls(Attention) if (n.op.layout, n.op.window, n.op.layer) == cache)
    if isinstance(node.op, Experts) and (plan := graph.producer(node.inputs[1], PlanExperts)):
        # The plan that gives each head its matrix was made once, for all rows.
        return graph.producer(plan.inputs[0], ChooseAll) is None
    return node.op.row_wise


def _on_rows(graph: Graph, tail: list[Node[Op]], rows: Tensor, selected: dict[Tensor, Tensor]) -> list[Node[Op]]:
    """Copy `tail` to work on some rows, selecting them from whatever it reads from outside."""
    copies: list[Node[Op]] = []

    def narrowed(tensor: Tensor) -> Tensor:
        if tensor not in selected:
            selected[tensor] = variable(rows_of(rows, width_of(tensor), tensor.ty.dtype))
        return selected[tensor]

    def operand(tensor: Tensor) -> Tensor:
        if graph.producer(tensor, Load) or isinstance(tensor, ir.GenericConst):
            return tensor
        if tensor not in selected:
            copies.append(Node(TakeRows(width_of(tensor)), [tensor, rows], [narrowed(tensor)]))
        return selected[tensor]

    for node in tail:
        if isinstance(op := node.op, Attention):
            op, inputs = replace(op, selected=True), [operand(node.inputs[0]), rows, *node.inputs[1:]]
        else:
            inputs = [operand(tensor) for tensor in node.inputs]
        copies.append(Node(op, inputs, [narrowed(tensor) for tensor in node.outputs]))
    return copies
