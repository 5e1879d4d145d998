"""Adding each row's own LoRA adapter to the products of the matrices that any adapter changes."""

from collections.abc import Sequence
from typing import Any

from precast.compiler.graph.passes.graph import Graph, Node, variable
from precast.models.ops import Linear, Op, width_of

ADAPTED = "precast.adapted"
"""The attribute in which a traced function lists those matrices."""


class Adapt(Op, frozen=True):
    """Reads a matrix's products, its inputs, each row's adapter and the pool, and adds the low-rank update.

    A row whose adapter does not change this matrix, or that has none, is not touched.
    """

    in_place = True
    rows: int
    columns: int
    layer: int
    """The matrix's place among the bundle's tensors, and so in an adapter's table."""


def is_adapted(module: Any) -> bool:
    return any(ADAPTED in function.attrs for function in module.functions.values())


def add_adapters(graph: Graph, tensors: Sequence[str]) -> None:
    adapted = set(map(str, graph.attributes.pop(ADAPTED, ())))
    parameters = {str(each.name): each for each in graph.parameters}
    for node in graph.calls(Linear):
        if (name := graph.weight(node.matrix).name) not in adapted:
            continue
        source, products = node.inputs[0], variable(node.output.ty)
        # After `select_rows_early`, the last matrices run on the output rows alone.
        on_all_rows = source.ty.shape[0].same_as(parameters["adapters"].ty.shape[0])
        adapters = parameters["adapters" if on_all_rows else "output_adapters"]
        op = Adapt(width_of(products), width_of(source), tensors.index(name))
        update = Node[Op](op, [products, source, adapters, parameters["adapter_pool"]], node.outputs)
        plain = Node[Op](node.op, node.inputs, [products])
        graph.replace([node], [plain])
        # As late as it may be, so that neighbouring matrices still share a launch.
        user = min(graph.users(node.output), key=graph.nodes.index, default=None)
        graph.replace([user or plain], [update, user] if user else [plain, update])
