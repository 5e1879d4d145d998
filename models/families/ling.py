"""Ling 3.0, whose `model_type` is `bailing_hybrid`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from precast.models import ops
from precast.models.config import Fields
from precast.models.delta import DeltaRule, convolution, with_state
from precast.models.families.deepseek import DeepseekV3, GroupedExperts
from precast.models.latent import LatentAttention, LatentConfig
from precast.models.layers import DecoderConfig, ExpertsConfig, Linear, linear, steering
from precast.models.ops import DeltaState, Tensor
from precast.models.step import Step

_SPELLINGS = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "linear_head_dim": "head_dim",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
}
"""What transformers writes for a field. It wins over the published name, as it does there."""


def _also_named(layer: Linear, name: str) -> Linear:
    """The published weights call one kind of layer's output `dense` and the other's `o_proj`; transformers, both."""
    matrix = replace(layer.matrix, part_of=(f"{name}.weight", 0, layer.matrix.shape[0]))
    return replace(layer, matrix=matrix)


class GatedLatentAttention(LatentAttention):
    """Each head's output has a gate."""

    def __init__(self, name: str, config: DecoderConfig, sizes: LatentConfig, layer: int) -> None:
        super().__init__(name, config, sizes, layer)
        self.gate = steering(f"{name}.g_proj", config.hidden_size, config.heads)
        dense = linear(f"{name}.dense", config.heads * sizes.value_size, config.hidden_size, config.output_bias)
        self.output = _also_named(dense, f"{name}.o_proj")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.output(ops.sigmoid_gate(self.gate(x), self.attend(x, step)))


class KimiDeltaAttention:
    """A delta rule with a decay for each channel."""

    def __init__(self, name: str, config: DecoderConfig, state: DeltaState, layer: int, floor: float | None) -> None:
        width, inner = config.hidden_size, state.value_heads * state.value_size
        self.projections = [linear(f"{name}.{part}_proj", width, inner) for part in "qkvfg"]
        self.taps = [convolution(f"{name}.{part}_conv1d", inner, state.taps) for part in "qkv"]
        self.strength = steering(f"{name}.b_proj", width, state.value_heads)
        self.rule = DeltaRule(name, config, state, layer, norm_name="o_norm", decays=inner, floor=floor)
        self.output = _also_named(linear(f"{name}.o_proj", inner, width), f"{name}.dense")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        *mixed, decays, gates = (projection(x) for projection in self.projections)
        values = self.rule(list(zip(mixed, self.taps, strict=True)), self.strength(x), decays, step)
        return self.output(ops.sigmoid_gate(gates, values))


class Ling3(DeepseekV3):
    """Kimi delta attention between gated latent attention layers, and experts whose SwiGLU may be clamped."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **DeepseekV3.defaults,
        "max_position_embeddings": 262144,
        "q_lora_rank": None,
        "first_k_dense_replace": 2,
        "moe_intermediate_size": 768,
        "n_routed_experts": None,
        "num_experts": 512,
        "rope_theta": 6e6,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "layer_group_size": 6,
        "kda_lower_bound": -5.0,
    }
    embedding_name = "model.word_embeddings.weight"

    def __init__(self, fields: Fields) -> None:
        respelled = {name: fields.values[written] for written, name in _SPELLINGS.items() if written in fields}
        # The published share of a head that turns says again what qk_rope_head_dim does.
        parameters = fields.section("rope_parameters").without("partial_rotary_factor").values
        fields = fields.with_values(respelled | {"rope_parameters": parameters, "rope_interleave": True})
        super().__init__(fields.without("partial_rotary_factor"))

    def read_config(self) -> DecoderConfig:
        fields, config = self.fields, super().read_config()
        fields.choice("hidden_act", ("silu", "swish"), "silu")
        fields.choice("gated_attention_proj_granularity_type", ["head_wise"], "head_wise")
        if not fields.flag("no_kda_lora", True):
            raise fields.refuse("no_kda_lora", "true")
        layers = self.recurrent_layers(config, "layer_group_size")
        heads, size = fields.count("linear_num_heads", config.heads), fields.count("head_dim")
        self.state = DeltaState(len(layers), heads, heads, size, size, taps=fields.count("short_conv_kernel_size"))
        return with_state(config, layers, self.state)

    def attention(self, name: str, layer: int) -> Callable[[Tensor, Step], Tensor]:
        if layer not in self.config.recurrent_layers:
            return GatedLatentAttention(f"{name}.attention", self.config, self.latent, layer)
        floor = self.fields.negative("kda_lower_bound") if self.fields.flag("kda_safe_gate", True) else None
        return KimiDeltaAttention(f"{name}.attention", self.config, self.state, layer, floor)

    def is_dense(self, layer: int) -> bool:
        if "mlp_layer_types" not in self.fields:
            return super().is_dense(layer)
        return self.fields.choices("mlp_layer_types", ("dense", "sparse"), self.config.layers)[layer] == "dense"

    def experts(self, name: str, experts: ExpertsConfig, layer: int) -> GroupedExperts:
        routed, shared = (
            self.fields.limits(f"{kind}_swiglu_limit_list", self.config.layers)[layer]
            for kind in ("expert", "share_expert")
        )
        return GroupedExperts(name, self.config, replace(experts, limit=routed), self.fields, "expert_bias", shared)
