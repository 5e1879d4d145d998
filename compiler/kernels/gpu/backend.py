"""The kernel of each op on CUDA and Metal."""

from dataclasses import dataclass
from typing import Any

from precast.compiler.graph.passes.graph import Graph, Op, graph_pass, width_of
from precast.compiler.graph.passes.split import split_attention, split_latent_attention, split_summaries
from precast.compiler.graph.passes.workspace import pass_in_workspace
from precast.compiler.kernels.backend import Backend, Recipe, page_layout
from precast.compiler.kernels.gpu import (
    activations,
    attention,
    choices,
    delta,
    experts,
    latent,
    linear,
    logits,
    pages,
    rope,
    rows,
)
from precast.runtime.bundle.manifest import TensorFormat


@dataclass(frozen=True)
class GpuBackend(Backend):
    def operand_bytes(self, format: TensorFormat, width: int) -> int:
        return activations.row_bytes(width)

    def graph_passes(self) -> list[Any]:
        return [
            graph_pass(split_attention, self.layouts),
            graph_pass(split_latent_attention, self.layouts),
            graph_pass(split_summaries),
        ]

    def memory_passes(self) -> list[Any]:
        return [pass_in_workspace()]

    def recipe(self, graph: Graph, op: Op) -> Recipe:
        first, attributes = op.inputs[0], op.attributes
        match op.name:
            case "embed":
                return rows.embed, self.packing(graph, op.inputs[1])
            case "rms_norm":
                return rows.rms_norm, width_of(first), attributes["epsilon"], op.output.ty.dtype != first.ty.dtype
            case "head_norm":
                return rows.head_norm, width_of(first), attributes["head_size"], attributes["epsilon"]
            case "scale":
                return rows.scale, width_of(first), attributes["factor"]
            case "add" | "quantize" | "swiglu" | "geglu" | "take_rows":
                return getattr(rows, op.name), width_of(first)
            case "clamped_swiglu":
                return rows.clamped_swiglu, width_of(first), attributes["limit"]
            case "sigmoid_gate":
                return rows.sigmoid_gate, width_of(first), width_of(op.output)
            case "arrange":
                runs = tuple(map(tuple, attributes["runs"]))
                return rows.arrange, tuple(map(width_of, op.inputs)), attributes["heads"], runs
            case "linear":
                return linear.linear, self.linear_shape(graph, op)
            case "route":
                return choices.route, width_of(first), width_of(op.outputs[0]), attributes["renormalize"]
            case "route_in_groups":
                rule = attributes["renormalize"], attributes["groups"], attributes["kept"], attributes["scale"]
                return choices.route_in_groups, width_of(first), width_of(op.outputs[0]), *rule
            case "choose_all":
                return choices.choose_all, width_of(op.output)
            case "plan_experts":
                return experts.plan_experts, attributes["experts"], width_of(first)
            case "experts":
                return experts.experts, self.experts_shape(graph, op)
            case "mix":
                return experts.mix, width_of(op.output), width_of(op.inputs[1])
            case "rotations":
                return rope.rotations, width_of(op.output), attributes["magnitude"]
            case "rope":
                head_size = attributes["head_size"]
                return rope.rope, width_of(first) // head_size, head_size, width_of(op.inputs[1])
            case "rotate_keys":
                return pages.rotate_keys, page_layout(op, self.layouts), int(op.inputs[3].ty.shape[0])
            case "append" | "append_latent":
                return pages.append, page_layout(op, self.layouts)
            case "copy_pages":
                return pages.copy_pages, page_layout(op, self.layouts)
            case "attend_splits":
                layout = page_layout(op, self.layouts)
                heads = width_of(first) // layout.head_size
                return attention.attend_splits, layout, heads, attributes["scale"], attributes["window"]
            case "merge_splits":
                return attention.merge_splits, width_of(op.output) // attributes["head_size"], attributes["head_size"]
            case "attend_latents":
                layout = page_layout(op, self.layouts)
                return latent.attend_latents, layout, width_of(first) // layout.head_size, attributes["scale"]
            case "convolve":
                return delta.convolve, self.state_layout(op), tuple(map(width_of, op.inputs[:-4:2]))
            case "delta_rule":
                decays = width_of(op.inputs[2])
                return delta.delta_rule, self.state_layout(op), decays, attributes["floor"], attributes["tiled"]
            case "summarize_stretches":
                return logits.summarize_stretches, width_of(first), attributes["top_k"]
            case "merge_summaries":
                return logits.merge_summaries, width_of(first) // width_of(op.output), attributes["top_k"]
        raise NotImplementedError(f"No GPU kernel for {op.name}")
