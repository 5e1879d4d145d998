"""Joining ops into fewer kernels. None of these changes a bit of the result."""

from msgspec.structs import replace

from precast.compiler.graph.passes.graph import Graph, Node
from precast.compiler.graph.passes.quantize import Formats, Quantize
from precast.models.ops import Elementwise, Experts, LayerNorm, Linear, Load, Op, RmsNorm, Tensor


def _is_plain_matmul(node: Node[Op]) -> bool:
    return isinstance(node.op, Linear | Experts) and node.op.epilogue is None and len(node.outputs) == 1


def _shared_inputs(node: Node[Op]) -> int:
    """How many inputs come before a matmul's weights."""
    return 2 if isinstance(node.op, Experts) else 1


def _alike(graph: Graph, formats: Formats, first: Node[Op], second: Node[Op]) -> bool:
    """Whether two nodes are matmuls that one kernel can run."""
    return (
        _is_plain_matmul(first)
        and _is_plain_matmul(second)
        and first.op == second.op
        and all(first.inputs[at].same_as(second.inputs[at]) for at in range(_shared_inputs(first)))
        and formats[graph.weight(first.matrix).name] == formats[graph.weight(second.matrix).name]
    )


def _joined_inputs(nodes: list[Node[Op]]) -> list[Tensor]:
    return [*nodes[0].inputs, *(tensor for node in nodes[1:] for tensor in node.inputs[_shared_inputs(node) :])]


def fuse_norm_and_quantize(graph: Graph) -> None:
    for node in graph.calls(Quantize):
        if norm := graph.private_producer(node.inputs[0], RmsNorm, LayerNorm):
            graph.replace([norm, node], [Node(replace(norm.op, quantized=True), norm.inputs, node.outputs)])


def fuse_epilogues(graph: Graph, formats: Formats) -> None:
    """Apply an elementwise op on the way out of the one or two matmuls that feed it, as a gate or a residual is."""
    for node in graph.calls(Elementwise):
        producers = (graph.private_producer(tensor, Linear, Experts) for tensor in node.inputs)
        matmuls = {at: each for at, each in enumerate(producers) if each and _is_plain_matmul(each)}
        if not matmuls or any(operand.width < node.op.width for operand in node.op.operands):
            continue
        last = matmuls[max(matmuls)]
        products = [at for at, each in matmuls.items() if _alike(graph, formats, each, last)][-2:]
        others = [at for at in range(len(node.inputs)) if at not in products]
        if isinstance(last.op, Experts) and others:
            continue
        # Such a matrix shares a launch with its neighbours, which saves as much.
        if len(products) == 1 and sum(isinstance(each.op, Linear) for each in graph.users(last.inputs[0])) > 1:
            continue
        order, fused = products + others, [matmuls[at] for at in products]
        epilogue = Elementwise(node.op.formula.reordered(order), tuple(node.op.operands[at] for at in order))
        inputs = [*_joined_inputs(fused), *(node.inputs[at] for at in others)]
        graph.replace([*fused, node], [Node(replace(last.op, epilogue=epilogue), inputs, node.outputs)])


def merge_projections(graph: Graph, formats: Formats) -> None:
    """Run neighbouring matrices that read one input, such as Q, K and V, in one launch."""
    runs: list[list[Node[Op]]] = [[]]
    for node in graph.nodes:
        if runs[-1] and isinstance(node.op, Linear) and _alike(graph, formats, runs[-1][0], node):
            runs[-1].append(node)
        elif not isinstance(node.op, Load):
            runs.append([node])
    for run in runs:
        if len(run) > 1:
            graph.replace(run, [Node(run[0].op, _joined_inputs(run), [node.output for node in run])])
