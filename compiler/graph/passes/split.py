"""Cutting a long reduction in two for a GPU: many blocks each take a fixed part, and a second kernel merges them."""

from collections.abc import Sequence

from precast.compiler.graph.passes.graph import Graph, Op, variable, width_of
from precast.compiler.kernels.backend import page_layout
from precast.compiler.kernels.gpu.attention import SPLITS, part_size
from precast.compiler.kernels.gpu.latent import parts_shape
from precast.compiler.kernels.gpu.logits import stretches
from precast.compiler.kernels.layouts import PageLayout
from precast.models.ops import tensor_type


def split_attention(graph: Graph, layouts: Sequence[PageLayout]) -> None:
    for op in graph.named("attention"):
        head_size = page_layout(op, layouts).head_size
        width = width_of(op.output) // head_size * SPLITS * part_size(head_size)
        parts = variable(tensor_type((op.output.ty.shape[0], width)))
        merge = Op("merge_splits", [parts], op.outputs, {"head_size": head_size})
        graph.replace([op], [Op("attend_splits", op.inputs, [parts], op.attributes), merge])


def split_latent_attention(graph: Graph, layouts: Sequence[PageLayout]) -> None:
    """A whole step's parts would take a gigabyte, so the kernel merges as it goes, and gets room for a few tokens'."""
    for op in graph.named("latent_attention"):
        layout = page_layout(op, layouts)
        parts = variable(tensor_type(parts_shape(layout, width_of(op.output) // layout.latent)))
        graph.replace([op], [Op("attend_latents", op.inputs, [parts, op.output], op.attributes)])


def split_summaries(graph: Graph) -> None:
    for op in graph.named("summarize"):
        logits, wanted = op.inputs
        width = stretches(width_of(logits)) * width_of(op.output)
        parts = variable(tensor_type((op.output.ty.shape[0], width), "int32"))
        merge = Op("merge_summaries", [parts, wanted], op.outputs, op.attributes)
        graph.replace([op], [Op("summarize_stretches", op.inputs, [parts], op.attributes), merge])
