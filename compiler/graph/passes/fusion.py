"""Joining ops into fewer kernels. None of these changes a bit of the result.

A fused `linear` reads its input, then each matrix followed by any bias, then any residual. Its attributes say
which: `bias`, `residual`, and `gated` where its one output is silu(first) * second, or another `gate` of the two.
`experts` can be gated too.
"""

from collections.abc import Mapping

from precast.compiler.graph.passes.graph import Graph, Op, matrix_of
from precast.runtime.bundle.manifest import TensorFormat

Formats = Mapping[str, TensorFormat]


def _plain(op: Op) -> bool:
    return op.name == "linear" and op.attributes.keys() == {"bias"} and len(op.outputs) == 1


def _alike(graph: Graph, formats: Formats, first: Op, second: Op) -> bool:
    """Whether one kernel can run both of two linear ops."""
    return (
        _plain(first)
        and _plain(second)
        and first.inputs[0].same_as(second.inputs[0])
        and first.attributes == second.attributes
        and formats[graph.weight(first.inputs[1]).name] == formats[graph.weight(second.inputs[1]).name]
    )


def _alike_experts(graph: Graph, formats: Formats, first: Op, second: Op) -> bool:
    return (
        first.name == second.name == "experts"
        and all(one.same_as(other) for one, other in zip(first.inputs[:2], second.inputs[:2], strict=True))
        and formats[graph.weight(matrix_of(first)).name] == formats[graph.weight(matrix_of(second)).name]
    )


def fuse_norm_and_quantize(graph: Graph) -> None:
    for op in graph.named("quantize"):
        if norm := graph.private_producer(op.inputs[0], "rms_norm"):
            graph.replace([norm, op], [Op("rms_norm", norm.inputs, op.outputs, norm.attributes)])


def fuse_gates(graph: Graph, formats: Formats) -> None:
    for op in graph.named("swiglu", "geglu"):
        gate, up = (graph.private_producer(tensor, "linear", "experts") for tensor in op.inputs)
        if gate and up and (_alike(graph, formats, gate, up) or _alike_experts(graph, formats, gate, up)):
            weights = up.inputs[2 if up.name == "experts" else 1 :]
            attributes = gate.attributes | {"gated": True, "gate": op.name}
            graph.replace([gate, up, op], [Op(gate.name, gate.inputs + weights, op.outputs, attributes)])


def fuse_residuals(graph: Graph) -> None:
    for op in graph.named("add"):
        residual, branch = op.inputs
        if (linear := graph.private_producer(branch, "linear")) and _plain(linear):
            fused = Op("linear", [*linear.inputs, residual], op.outputs, linear.attributes | {"residual": True})
            graph.replace([linear, op], [fused])


def merge_projections(graph: Graph, formats: Formats) -> None:
    """Run neighbouring matrices that read one input, such as Q, K and V, in one launch."""
    runs: list[list[Op]] = [[]]
    for op in graph.ops:
        if runs[-1] and _alike(graph, formats, runs[-1][0], op):
            runs[-1].append(op)
        elif op.name != "weight":
            runs.append([op])
    for run in runs:
        if len(run) > 1:
            inputs = [run[0].inputs[0], *(tensor for op in run for tensor in op.inputs[1:])]
            graph.replace(run, [Op("linear", inputs, [op.output for op in run], run[0].attributes)])
