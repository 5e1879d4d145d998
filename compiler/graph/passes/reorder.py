"""Giving a matrix its inputs in the order of its columns, where a bundle stores those as act-order grouped them."""

from precast.compiler.formats import order_name
from precast.compiler.graph.passes.graph import Graph, Node, variable
from precast.compiler.graph.passes.quantize import Formats
from precast.models.ops import Linear, Load, Op, Weight, rows_of, tensor_type, width_of


class ReorderColumns(Op, frozen=True):
    """Column i of the result is column order[i] of the input."""

    width: int


def reorder_inputs(graph: Graph, formats: Formats) -> None:
    for node in graph.calls(Linear):
        source, *rest = node.inputs
        if (name := order_name(graph.weight(node.matrix).name)) in formats:
            width = width_of(source)
            order, reordered = variable(tensor_type((width,))), variable(rows_of(source, width))
            steps: list[Node[Op]] = [
                Node(Load(Weight(name, (width,), "vector")), [], [order]),
                Node(ReorderColumns(width), [source, order], [reordered]),
                Node(node.op, [reordered, *rest], node.outputs),
            ]
            graph.replace([node], steps)
