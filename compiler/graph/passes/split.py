"""Cutting a long reduction in two for a GPU: many blocks each take a fixed part, and a second kernel merges them."""

from msgspec.structs import astuple

from precast.compiler.graph.passes.graph import Graph, Node, variable
from precast.compiler.kernels.gpu.attention import SPLITS, part_size
from precast.compiler.kernels.gpu.latent import parts_shape
from precast.compiler.kernels.gpu.logits import stretches
from precast.compiler.kernels.layouts import PageLayout
from precast.models.ops import Attention, LatentAttention, Op, Summarize, rows_of, tensor_type, width_of


class AttendSplits(Attention, frozen=True):
    pass


class MergeSplits(Op, frozen=True):
    heads: int
    head_size: int


def split_attention(graph: Graph) -> None:
    for node in graph.calls(Attention):
        merge = MergeSplits(node.op.heads, node.op.layout.head_size)
        parts = variable(rows_of(node.output, merge.heads * SPLITS * part_size(merge.head_size)))
        attend = Node(AttendSplits(*astuple(node.op)), node.inputs, [parts])
        graph.replace([node], [attend, Node(merge, [parts], node.outputs)])


def split_latent_attention(graph: Graph) -> None:
    """A whole step's parts would take a gigabyte, so the kernel merges as it goes, and gets room for a few tokens'."""
    for node in graph.calls(LatentAttention):
        parts = variable(tensor_type(parts_shape(PageLayout(**vars(node.op.layout)), node.op.heads)))
        graph.replace([node], [Node(node.op, node.inputs, [parts, node.output])])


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
