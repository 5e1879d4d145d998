"""Giving matrices the narrow activations that they multiply: int8 on a CPU, and f16 on a GPU."""

from collections.abc import Mapping

from precast.compiler.graph.passes.graph import Graph, Node, variable
from precast.compiler.kernels.backend import Backend
from precast.models.ops import Experts, Linear, Op, Tensor, rows_of, width_of
from precast.runtime.bundle.manifest import TensorFormat

Formats = Mapping[str, TensorFormat]
"""By the name of a weight."""


class Quantize(Op, frozen=True):
    width: int


def quantize_activations(graph: Graph, formats: Formats, backend: Backend) -> None:
    """Quantize each input once, however many matrices read it."""
    quantized: dict[Tensor, Tensor] = {}
    for node in graph.calls(Linear, Experts):
        source, *rest = node.inputs
        row_bytes = backend.operand_bytes(formats[graph.weight(node.matrix).name], width_of(source))
        if row_bytes is None:
            continue
        steps = []
        if source not in quantized:
            quantized[source] = variable(rows_of(source, row_bytes, "uint8"))
            steps.append(Node(Quantize(width_of(source)), [source], [quantized[source]]))
        graph.replace([node], [*steps, Node(node.op, [quantized[source], *rest], node.outputs)])
