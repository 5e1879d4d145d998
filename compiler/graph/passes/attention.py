"""Giving a GPU's attention, and what leads up to it, few launches."""

from typing import Any

from msgspec.structs import asdict

from precast.compiler.graph.passes.graph import Graph, Node, variable
from precast.compiler.graph.passes.quantize import Quantize
from precast.compiler.kernels.gpu.attention import Attend, parts_shape
from precast.compiler.kernels.gpu.heads import PrepareHeads, ProjectHeads, Steps
from precast.compiler.kernels.gpu.key_blocks import operand_type
from precast.compiler.kernels.layouts import PageLayout
from precast.models.ops import (
    Append,
    ApplyRope,
    Attention,
    HeadNorm,
    LatentAttention,
    Linear,
    Op,
    Tensor,
    tensor_type,
    width_of,
)


def fuse_heads(graph: Graph) -> None:
    """Make one op of a layer's norms of heads, its RoPE and its append, and of their matmul if they share one."""
    for append in graph.calls(Append):
        attention = min(graph.users(append.output), key=graph.nodes.index, default=append)
        if not isinstance(attention.op, Attention | LatentAttention):
            continue
        # The queries must be ready when the keys are stored, and have a row for each of them.
        asking = graph.producer(attention.inputs[0], Op)
        if (
            getattr(attention.op, "selected", False)
            or not asking
            or graph.nodes.index(asking) > graph.nodes.index(append)
        ):
            continue
        pool, *sides, slots = append.inputs
        old: list[Node[Op]] = [append]
        traced = [_trace_back(graph, each, append.op.layout.head_size, old) for each in (attention.inputs[0], *sides)]
        sources, steps = [source for source, _, _ in traced], tuple(each for _, each, _ in traced)
        inputs = [pool, slots, *(each for _, _, operands in traced for each in operands)]
        queries, linear = variable(attention.inputs[0].ty), graph.producer(sources[0], Linear)
        if linear and _makes_only(graph, linear, sources):
            op = ProjectHeads(append.op.layout, append.op.layer, steps, linear.op.bias)
            fused = Node[Op](op, [*inputs, *linear.inputs], [append.output, *sources, queries])
            old.append(linear)
        else:
            prepare = PrepareHeads(append.op.layout, append.op.layer, steps)
            fused = Node[Op](prepare, [*inputs, *sources], [append.output, queries])
        graph.replace([attention], [Node(attention.op, [queries, *attention.inputs[1:]], attention.outputs)])
        graph.replace(old, [fused])


def _trace_back(
    graph: Graph, side: Tensor, head_size: int, nodes: list[Node[Op]]
) -> tuple[Tensor, Steps, list[Tensor]]:
    """Return where a side's heads come from, what is done to them and with which operands, and add to `nodes`."""
    heads, turning, operands = width_of(side) // head_size, 0, []
    if (rope := graph.private_producer(side, ApplyRope)) and rope.op.head_size == head_size:
        nodes.append(rope)
        side, turning, operands = rope.inputs[0], rope.op.turning, rope.inputs[1:]
    if (norm := graph.private_producer(side, HeadNorm)) and norm.op.head_size == head_size:
        nodes.append(norm)
        return norm.inputs[0], Steps(heads, norm.op.epsilon, norm.op.weighted, turning), [*norm.inputs[1:], *operands]
    return side, Steps(heads, turning=turning), operands


def _makes_only(graph: Graph, node: Node[Op], tensors: list[Tensor]) -> bool:
    """Whether a node's outputs are these, each with one user."""
    pairs = zip(node.outputs, tensors, strict=True)
    return len(node.outputs) == len(tensors) and all(a.same_as(b) and len(graph.users(a)) == 1 for a, b in pairs)


def tile_attention(graph: Graph) -> None:
    """Give attention its room for parts, and let it write a matmul's input itself."""
    for node in graph.calls(Attention, LatentAttention):
        fields: dict[str, Any] = {"window": None, **asdict(node.op)}
        layout, users = PageLayout(**vars(fields["layout"])), graph.users(node.output)
        quantized = len(users) == 1 and isinstance(users[0].op, Quantize) and operand_type(layout) == "float16"
        op = Attend(**fields, quantized=quantized)
        parts, old = variable(tensor_type(parts_shape(layout, op.heads))), [node, *(users if quantized else [])]
        graph.replace(old, [Node(op, node.inputs, [parts, old[-1].output])])
