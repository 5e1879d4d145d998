"""Giving a matrix its inputs in the basis in which `--max-size` has rounded its rows."""

from collections.abc import Mapping

from precast.compiler.graph.passes.graph import Graph, Node, variable
from precast.models.ops import Experts, Linear, Load, Op, Tensor, Weight, tensor_type, width_of


class RotateColumns(Op, frozen=True):
    """Multiplies columns by a vector, and then each whole group of 32 by the orthonormal Hadamard matrix.

    A row has `slots` runs of `stride` values. Each is so many `columns`, and then padding that comes out as zeros.
    """

    slots: int
    stride: int
    columns: int


def rotate_inputs(graph: Graph, rotations: Mapping[str, str]) -> None:
    """`rotations` names the vector of each matrix that has one."""
    rotated: dict[tuple[Tensor, str], Tensor] = {}
    for node in graph.calls(Linear, Experts):
        (source, *rest), matrix = node.inputs, graph.weight(node.matrix)
        if (name := rotations.get(matrix.name)) is None:
            continue
        steps: list[Node[Op]] = []
        if (source, name) not in rotated:
            columns = matrix.shape[-1]
            stride = node.op.input_slot if isinstance(node.op, Experts) else columns
            vector, rotated[source, name] = variable(tensor_type((columns,))), variable(source.ty)
            op = RotateColumns(width_of(source) // stride, stride, columns)
            steps += [
                Node(Load(Weight(name, (columns,), "vector")), [], [vector]),
                Node(op, [source, vector], [rotated[source, name]]),
            ]
        graph.replace([node], [*steps, Node(node.op, [rotated[source, name], *rest], node.outputs)])
