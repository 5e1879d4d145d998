"""Cutting a long reduction in two for a GPU: many blocks each take a fixed part, and a second kernel merges them."""

from msgspec.structs import astuple

from precast.compiler.graph.passes.graph import Graph, Node, variable
from precast.compiler.kernels.gpu.logits import stretches
from precast.models.ops import Op, Summarize, rows_of, width_of


class SummarizeStretches(Summarize, frozen=True):
    pass


class MergeSummaries(Op, frozen=True):
    count: int
    top_k: int


def split_summaries(graph: Graph) -> None:
    for node in graph.calls(Summarize):
        merge = MergeSummaries(stretches(node.op.width), node.op.top_k)
        parts = variable(rows_of(node.output, merge.count * width_of(node.output), "int32"))
        summarize = Node(SummarizeStretches(*astuple(node.op)), node.inputs, [parts])
        graph.replace([node], [summarize, Node(merge, [parts, node.inputs[1]], node.outputs)])
