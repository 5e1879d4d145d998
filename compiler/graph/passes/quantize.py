"""Giving matrices the narrow activations that they multiply: int8 on a CPU, and f16 on a GPU."""

from precast.compiler.graph.passes.graph import Graph, Op, matrix_of, variable, width_of
from precast.compiler.kernels.backend import Backend
from precast.models.ops import Tensor, tensor_type


def quantize_activations(graph: Graph, backend: Backend) -> None:
    """Quantize each input once, however many matrices read it."""
    quantized: dict[Tensor, Tensor] = {}
    for op in graph.named("linear", "experts"):
        source, *rest = op.inputs
        row_bytes = backend.operand_bytes(backend.formats[graph.weight(matrix_of(op)).name], width_of(source))
        if row_bytes is None:
            continue
        steps = []
        if source not in quantized:
            quantized[source] = variable(tensor_type((source.ty.shape[0], row_bytes), "uint8"))
            steps.append(Op("quantize", [source], [quantized[source]]))
        graph.replace([op], [*steps, Op(op.name, [quantized[source], *rest], op.outputs, op.attributes)])
