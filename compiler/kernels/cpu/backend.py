"""The kernel of each op on a CPU."""

from dataclasses import dataclass

from precast.compiler.graph.passes.graph import Graph, Op, width_of
from precast.compiler.kernels.backend import Backend, Recipe, page_layout
from precast.compiler.kernels.cpu import (
    activations,
    attention,
    delta,
    embedding,
    experts,
    latent,
    linear,
    logits,
    pages,
    rope,
    routers,
    rows,
    states,
)
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.runtime.bundle.manifest import TensorFormat


@dataclass(frozen=True)
class CpuBackend(Backend):
    instructions: InstructionSet

    def operand_bytes(self, format: TensorFormat, width: int) -> int | None:
        return activations.row_bytes(width) if format.encoding == "int" else None

    def recipe(self, graph: Graph, op: Op) -> Recipe:
        first, attributes = op.inputs[0], op.attributes
        match op.name:
            case "embed":
                return embedding.embed, self.packing(graph, op.inputs[1])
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
                return rows.arrange, attributes["heads"], tuple(map(width_of, op.inputs)), runs
            case "linear":
                return linear.linear, self.instructions, self.linear_shape(graph, op)
            case "route":
                return routers.route, width_of(first), width_of(op.outputs[0]), attributes["renormalize"]
            case "route_in_groups":
                choice = attributes["renormalize"], attributes["groups"], attributes["kept"], attributes["scale"]
                return routers.route_in_groups, width_of(first), width_of(op.outputs[0]), *choice
            case "choose_all":
                return routers.choose_all, width_of(op.output)
            case "plan_experts":
                return experts.plan_experts, attributes["experts"], width_of(first)
            case "experts":
                return experts.experts, self.instructions, self.experts_shape(graph, op)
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
            case "attention":
                layout = page_layout(op, self.layouts)
                heads = width_of(first) // layout.head_size
                return attention.attention, self.instructions, layout, heads, attributes["scale"], attributes["window"]
            case "latent_attention":
                layout = page_layout(op, self.layouts)
                heads = width_of(first) // layout.head_size
                return latent.latent_attention, self.instructions, layout, heads, attributes["scale"]
            case "convolve":
                return states.convolve, self.state_layout(op), tuple(map(width_of, op.inputs[:-4:2]))
            case "delta_rule":
                decays = width_of(op.inputs[2])
                rule = delta.Rule(self.state_layout(op), decays, attributes["floor"], attributes["tiled"])
                return delta.delta_rule, self.instructions, rule
            case "log_softmax":
                return logits.log_softmax, width_of(first)
            case "top_k":
                return logits.top_k, width_of(first), width_of(op.output)
            case "exp":
                return (logits.exp,)
        raise NotImplementedError(f"No kernel for {op.name}")
