"""Qwen3.5 and Qwen3.5-MoE, as text models or as the text half of ones that also see."""

from collections.abc import Sequence
from dataclasses import replace

from precast.models import ops
from precast.models.config import LONG_CONTEXT, ConfigFields
from precast.models.families.llama import Llama
from precast.models.gguf import Config, GGUFForm, Vector, logarithm
from precast.models.layers.attention import Attention
from precast.models.layers.basic import DecoderConfig, Linear, exact_linear, linear
from precast.models.layers.caches import Step
from precast.models.layers.decoder import Layer
from precast.models.layers.delta import DeltaConfig, DeltaRule
from precast.models.layers.indexer import Indexer
from precast.models.layers.mlp import ExpertsConfig, GatedMLP, MixtureOfExperts
from precast.models.layers.states import convolution_taps
from precast.models.ops import Activation, Columns, Tensor
from precast.models.rope import Rope, read_rope, rope_parameters

TILED_HEADS = "precast_tiled_value_heads"
"""A config field of our own, which says that the value heads are in the order that GGUF files give them."""


class GatedAttention(Attention):
    """Each query head is followed by a gate for its output."""

    indexer: Indexer | None = None

    def projections(self, name: str, inputs: int, widths: Sequence[int]) -> list[Linear]:
        return super().projections(name, inputs, [2 * widths[0], *widths[1:]])

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        (both, *others), size = [projection(x) for projection in self.inputs], self.config.head_size
        queries, gates = (ops.arrange(self.config.heads, Columns(both, size, first)) for first in (0, size))
        picks = self.indexer(x, step) if self.indexer else None
        return self.output(ops.sigmoid_gate(gates, self.attend([queries, *others], step, picks)))


class GatedDeltaNet:
    """A delta rule with one decay for each head."""

    def __init__(
        self, name: str, config: DecoderConfig, state: DeltaConfig, layer: int, tiled: bool, activation: Activation
    ) -> None:
        width, heads = config.hidden_size, state.value_heads
        self.mixed = linear(f"{name}.in_proj_qkv", width, state.channels)
        self.gate = linear(f"{name}.in_proj_z", width, heads * state.value_size)
        self.strength, self.decay = (exact_linear(f"{name}.in_proj_{part}", width, heads) for part in "ba")
        self.taps = convolution_taps(f"{name}.conv1d", state.channels, state.taps)
        self.rule = DeltaRule(name, config, state, layer, norm_name="norm", decays=heads, tiled=tiled)
        self.output = linear(f"{name}.out_proj", heads * state.value_size, width)
        self.activation = activation

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        mixed, gates = self.mixed(x), self.gate(x)
        values = self.rule([(mixed, self.taps)], self.strength(x), self.decay(x), step)
        return self.output(ops.gate(gates, values, self.activation))


class Qwen35(Llama):
    """Gated delta-rule layers between gated attention layers."""

    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }

    def __init__(self, fields: ConfigFields) -> None:
        if "text_config" in fields:
            # The head belongs to the outer model, where that says anything of it.
            outer = {name: fields.flag(name, False) for name in ("tie_word_embeddings", LONG_CONTEXT) if name in fields}
            fields = fields.section("text_config").with_values(outer)
        super().__init__(fields)
        self.recurrent = self.recurrent_layers("full_attention_interval")

    def read_config(self) -> DecoderConfig:
        self.fields.choice("hidden_act", ("silu", "swish"), "silu")
        if not self.fields.flag("attn_output_gate", True):
            raise self.fields.refuse("attn_output_gate", "true")
        return replace(super().read_config(), norm_offset=1.0, mlp_bias=False)

    def read_rope(self, head_size: int) -> Rope:
        # Sections give pictures positions in three dimensions. For text, all three are the same.
        parameters = rope_parameters(self.fields).without("mrope_section")
        return read_rope(self.fields, parameters, head_size, self.fields.number("rope_theta", 1e4), partial=True)

    def attention(self, name: str, layer: int) -> Layer:
        fields = self.fields
        if layer not in self.recurrent:
            config = replace(self.attention_config(layer), qk_norm=True)
            return GatedAttention(f"{name}.self_attn", self.config, config, layer)
        sizes = DeltaConfig(
            key_heads=fields.count("linear_num_key_heads"),
            value_heads=fields.count("linear_num_value_heads"),
            key_size=fields.count("linear_key_head_dim"),
            value_size=fields.count("linear_value_head_dim"),
            taps=fields.count("linear_conv_kernel_dim"),
        )
        if sizes.value_heads % sizes.key_heads:
            raise fields.refuse("linear_num_key_heads", f"a divisor of the {sizes.value_heads} value heads")
        return GatedDeltaNet(
            f"{name}.linear_attn", self.config, sizes, layer, fields.flag(TILED_HEADS, False), self.output_gate()
        )

    def output_gate(self) -> Activation:
        """The activation of a delta-rule layer's gate."""
        return "silu"


class ExpertsBesideSharedOne(MixtureOfExperts):
    """Every token also runs one more MLP, as far as a gate lets it."""

    def __init__(self, name: str, config: DecoderConfig, experts: ExpertsConfig) -> None:
        super().__init__(name, config, experts)
        self.shared = GatedMLP(f"{name}.shared_expert", config)
        self.shared_gate = exact_linear(f"{name}.shared_expert_gate", config.hidden_size, 1)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return ops.add(super().__call__(x, step), ops.sigmoid_gate(self.shared_gate(x), self.shared(x, step)))


class Qwen35Moe(Qwen35):
    """Qwen3.5 with a mixture of experts in every layer."""

    defaults = {
        **Qwen35.defaults,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }

    def read_config(self) -> DecoderConfig:
        shared = self.fields.count("shared_expert_intermediate_size")
        self.fields = self.fields.with_values({"intermediate_size": shared})
        return super().read_config()

    def mlp(self, name: str, layer: int) -> Layer:
        experts = self.read_experts("moe_intermediate_size", renormalize=True)
        return ExpertsBesideSharedOne(f"{name}.mlp", self.config, experts)


class Qwen35GGUF(GGUFForm):
    """The converter's order of value heads is kept. Undoing it would cut through the blocks of the output matrix."""

    model_type = "qwen3_5_text"
    names = {"linear_attn.dt_bias": "ssm_dt.bias"}
    fused = {
        **GGUFForm.fused,
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }

    def restore(self, name: str, values: Vector) -> Vector:
        return logarithm(-values) if name.endswith("A_log") else values

    def recurs(self, layer: int) -> bool:
        if "attention.recurrent_layers" in self.keys:
            return bool(self.keys.per_layer("attention.recurrent_layers", self.blocks)[layer])
        return (layer + 1) % self.keys.count("full_attention_interval", 4) > 0

    def config(self) -> Config:
        state, recurrent = self.keys.section("ssm"), map(self.recurs, range(self.layers))
        value_heads, inner_size = state.count("time_step_rank"), state.count("inner_size")
        if inner_size % value_heads:
            raise state.refuse("inner_size", f"a multiple of the {value_heads} value heads")
        return super().config() | {
            "layer_types": ["linear_attention" if recurs else "full_attention" for recurs in recurrent],
            # This serves only where RoPE covers a whole head. Otherwise its parameters give the share.
            "partial_rotary_factor": 1.0,
            "linear_num_key_heads": state.count("group_count"),
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": state.count("state_size"),
            "linear_value_head_dim": inner_size // value_heads,
            "linear_conv_kernel_dim": state.count("conv_kernel"),
            TILED_HEADS: True,
        }


class Qwen35MoeGGUF(Qwen35GGUF):
    model_type = "qwen3_5_moe_text"

    def inner_size(self) -> int:
        return self.keys.count("expert_shared_feed_forward_length")

    def config(self) -> Config:
        return super().config() | {
            "num_experts": self.experts,
            "num_experts_per_tok": self.keys.count("expert_used_count"),
            "moe_intermediate_size": self.keys.count("expert_feed_forward_length"),
            "shared_expert_intermediate_size": self.inner_size(),
        }


FAMILIES = {"qwen3_5": Qwen35, "qwen3_5_text": Qwen35, "qwen3_5_moe": Qwen35Moe, "qwen3_5_moe_text": Qwen35Moe}
GGUF_FORMS = {"qwen35": Qwen35GGUF, "qwen35moe": Qwen35MoeGGUF}
