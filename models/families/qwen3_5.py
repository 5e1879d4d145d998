"""Qwen3.5 and Qwen3.5-MoE, as text models or as the text half of ones that also see."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from precast.models import ops
from precast.models.config import LONG_CONTEXT, TILED_HEADS, Fields
from precast.models.delta import DeltaRule, convolution, with_state
from precast.models.families.llama import Llama
from precast.models.layers import (
    Attention,
    DecoderConfig,
    ExpertsConfig,
    GatedMLP,
    Linear,
    MixtureOfExperts,
    linear,
    steering,
)
from precast.models.ops import Columns, DeltaState, Tensor
from precast.models.rope import Rope, read_rope, rope_parameters
from precast.models.step import Step


class GatedAttention(Attention):
    """Each query head is followed by a gate for its output."""

    def projections(self, name: str, config: DecoderConfig, widths: Sequence[int]) -> list[Linear]:
        return super().projections(name, config, [2 * widths[0], *widths[1:]])

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        both, keys, values, size = self.query(x), self.key(x), self.value(x), self.head_size
        heads = self.query.matrix.shape[0] // (2 * size)
        queries, gates = (ops.arrange(heads, Columns(both, size, first)) for first in (0, size))
        return self.output(ops.sigmoid_gate(gates, self.attend(queries, keys, values, step)))


class GatedDeltaNet:
    """A delta rule with one decay for each head."""

    def __init__(self, name: str, config: DecoderConfig, state: DeltaState, layer: int, tiled: bool) -> None:
        width, heads = config.hidden_size, state.value_heads
        self.mixed = linear(f"{name}.in_proj_qkv", width, state.channels)
        self.gate = linear(f"{name}.in_proj_z", width, heads * state.value_size)
        self.strength, self.decay = (steering(f"{name}.in_proj_{part}", width, heads) for part in "ba")
        self.taps = convolution(f"{name}.conv1d", state.channels, state.taps)
        self.rule = DeltaRule(name, config, state, layer, norm_name="norm", decays=heads, tiled=tiled)
        self.output = linear(f"{name}.out_proj", heads * state.value_size, width)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        mixed, gates = self.mixed(x), self.gate(x)
        values = self.rule([(mixed, self.taps)], self.strength(x), self.decay(x), step)
        return self.output(ops.gate(gates, values, "silu"))


class Qwen35(Llama):
    """Gated delta-rule layers between gated attention layers."""

    defaults: ClassVar[Mapping[str, Any]] = {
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

    def __init__(self, fields: Fields) -> None:
        if "text_config" in fields:
            # The head belongs to the outer model, where that says anything of it.
            outer = {name: fields.flag(name, False) for name in ("tie_word_embeddings", LONG_CONTEXT) if name in fields}
            fields = fields.section("text_config").with_values(outer)
        super().__init__(fields)

    def read_config(self) -> DecoderConfig:
        fields, config = self.fields, replace(super().read_config(), qk_norm=True, norm_offset=1.0, mlp_bias=False)
        fields.choice("hidden_act", ("silu", "swish"), "silu")
        if not fields.flag("attn_output_gate", True):
            raise fields.refuse("attn_output_gate", "true")
        layers = self.recurrent_layers(config, "full_attention_interval")
        self.state = DeltaState(
            layers=len(layers),
            key_heads=fields.count("linear_num_key_heads"),
            value_heads=fields.count("linear_num_value_heads"),
            key_size=fields.count("linear_key_head_dim"),
            value_size=fields.count("linear_value_head_dim"),
            taps=fields.count("linear_conv_kernel_dim"),
        )
        if self.state.value_heads % self.state.key_heads:
            raise fields.refuse("linear_num_key_heads", f"a divisor of the {self.state.value_heads} value heads")
        return with_state(config, layers, self.state)

    def read_rope(self, head_size: int) -> Rope:
        # Sections give pictures positions in three dimensions. For text, all three are the same.
        parameters = rope_parameters(self.fields).without("mrope_section")
        return read_rope(self.fields, parameters, head_size, self.fields.number("rope_theta", 1e4), partial=True)

    def attention(self, name: str, layer: int) -> Callable[[Tensor, Step], Tensor]:
        if layer not in self.config.recurrent_layers:
            return GatedAttention(f"{name}.self_attn", self.config, layer)
        tiled = self.fields.flag(TILED_HEADS, False)
        return GatedDeltaNet(f"{name}.linear_attn", self.config, self.state, layer, tiled)


class ExpertsBesideSharedOne(MixtureOfExperts):
    """Every token also runs one more MLP, as far as a gate lets it."""

    def __init__(self, name: str, config: DecoderConfig, experts: ExpertsConfig) -> None:
        super().__init__(name, config, experts)
        self.shared = GatedMLP(f"{name}.shared_expert", config)
        self.shared_gate = steering(f"{name}.shared_expert_gate", config.hidden_size, 1)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.add(super().__call__(x), ops.sigmoid_gate(self.shared_gate(x), self.shared(x)))


class Qwen35Moe(Qwen35):
    """Qwen3.5 with a mixture of experts in every layer."""

    defaults: ClassVar[Mapping[str, Any]] = {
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

    def mlp(self, name: str, layer: int) -> Callable[[Tensor], Tensor]:
        experts = self.read_experts("moe_intermediate_size", renormalize=True)
        return ExpertsBesideSharedOne(f"{name}.mlp", self.config, experts)
