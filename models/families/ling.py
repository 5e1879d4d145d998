"""Ling 3.0, whose `model_type` is `bailing_hybrid`."""

from dataclasses import replace

from precast.models import ops
from precast.models.config import ConfigError, ConfigFields
from precast.models.families.deepseek import DeepseekV3, DeepseekV3GGUF, GroupedExperts
from precast.models.gguf import Config, Vector, logarithm
from precast.models.layers.basic import DecoderConfig, Linear, exact_linear, linear
from precast.models.layers.caches import Step
from precast.models.layers.decoder import Layer
from precast.models.layers.delta import DeltaConfig, DeltaRule
from precast.models.layers.latent import LatentAttention, LatentConfig
from precast.models.layers.mlp import ExpertsConfig
from precast.models.layers.states import convolution_taps
from precast.models.ops import Tensor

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
        self.gate = exact_linear(f"{name}.g_proj", config.hidden_size, sizes.heads)
        dense = linear(f"{name}.dense", sizes.heads * sizes.value_size, config.hidden_size, sizes.bias)
        self.output = _also_named(dense, f"{name}.o_proj")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.output(ops.sigmoid_gate(self.gate(x), self.attend(x, step)))


class KimiDeltaAttention:
    """A delta rule with a decay for each channel."""

    def __init__(self, name: str, config: DecoderConfig, state: DeltaConfig, layer: int, floor: float | None) -> None:
        width, inner = config.hidden_size, state.value_heads * state.value_size
        self.projections = [linear(f"{name}.{part}_proj", width, inner) for part in "qkvfg"]
        self.taps = [convolution_taps(f"{name}.{part}_conv1d", inner, state.taps) for part in "qkv"]
        self.strength = exact_linear(f"{name}.b_proj", width, state.value_heads)
        self.rule = DeltaRule(name, config, state, layer, norm_name="o_norm", decays=inner, floor=floor)
        self.output = _also_named(linear(f"{name}.o_proj", inner, width), f"{name}.dense")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        *mixed, decays, gates = (projection(x) for projection in self.projections)
        values = self.rule(list(zip(mixed, self.taps, strict=True)), self.strength(x), decays, step)
        return self.output(ops.sigmoid_gate(gates, values))


class Ling3(DeepseekV3):
    """Kimi delta attention between gated latent attention layers, and experts whose SwiGLU may be clamped."""

    defaults = {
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

    def __init__(self, fields: ConfigFields) -> None:
        respelled = {name: fields.values[written] for written, name in _SPELLINGS.items() if written in fields}
        # The published partial_rotary_factor says again what qk_rope_head_dim does.
        parameters = fields.section("rope_parameters").without("partial_rotary_factor").values
        fields = fields.with_values(respelled | {"rope_parameters": parameters, "rope_interleave": True})
        super().__init__(fields.without("partial_rotary_factor"))
        self.recurrent = self.recurrent_layers("layer_group_size")

    def read_config(self) -> DecoderConfig:
        fields = self.fields
        fields.choice("hidden_act", ("silu", "swish"), "silu")
        fields.choice("gated_attention_proj_granularity_type", ["head_wise"], "head_wise")
        if not fields.flag("no_kda_lora", True):
            raise fields.refuse("no_kda_lora", "true")
        return super().read_config()

    def attention(self, name: str, layer: int) -> Layer:
        fields, latent = self.fields, LatentConfig.read(self.fields)
        if layer not in self.recurrent:
            return GatedLatentAttention(f"{name}.attention", self.config, latent, layer)
        heads, size = fields.count("linear_num_heads", latent.heads), fields.count("head_dim")
        sizes = DeltaConfig(heads, heads, size, size, taps=fields.count("short_conv_kernel_size"))
        floor = fields.negative("kda_lower_bound") if fields.flag("kda_safe_gate", True) else None
        return KimiDeltaAttention(f"{name}.attention", self.config, sizes, layer, floor)

    def is_dense(self, layer: int) -> bool:
        if "mlp_layer_types" not in self.fields:
            return super().is_dense(layer)
        return self.fields.choices("mlp_layer_types", ("dense", "sparse"), self.config.layers)[layer] == "dense"

    def experts(self, name: str, experts: ExpertsConfig, layer: int) -> GroupedExperts:
        routed, shared = (
            self.fields.per_layer(f"{kind}_swiglu_limit_list", self.config.layers)[layer]
            for kind in ("expert", "share_expert")
        )
        return GroupedExperts(name, self.config, replace(experts, limit=routed), self.fields, "expert_bias", shared)


class Ling3GGUF(DeepseekV3GGUF):
    model_type = "bailing_hybrid"
    names_like = "kimi-linear"
    names = {
        "self_attn.dense.weight": "attn_output.weight",
        "self_attn.f_proj.weight": "ssm_f_a.weight",
        "self_attn.dt_bias": "ssm_dt.bias",
        "mlp.gate.expert_bias": "exp_probs_b.bias",
    }

    def recurs(self, layer: int) -> bool:
        return not self.keys.per_layer("attention.head_count_kv", self.blocks)[layer]

    def name_in_layer(self, name: str, layer: int) -> str | None:
        if name == "attention.g_proj.weight":
            return "ssm_g_a.weight" if self.recurs(layer) else "attn_gate.weight"
        return super().name_in_layer(name.replace("attention.", "self_attn."), layer)

    def restore(self, name: str, values: Vector) -> Vector:
        return logarithm(values) if name.endswith("A_log") else values

    def config(self) -> Config:
        keys, layers = self.keys, self.layers
        if not keys.flag("kda.safe_gate", True):
            raise keys.refuse("kda.safe_gate", "true")
        if "rope.dimension_sections" in keys:
            raise ConfigError("It is Ling 3.0 VL, whose position embedding is not supported. Choose one for text.")
        return super().config() | {
            "layer_types": ["linear_attention" if self.recurs(layer) else "full_attention" for layer in range(layers)],
            "head_dim": keys.count("kda.head_dim"),
            "short_conv_kernel_size": keys.count("ssm.conv_kernel"),
            "kda_lower_bound": keys.negative("kda.gate_lower_bound"),
            "expert_swiglu_limit_list": keys.per_layer("swiglu_clamp_exp", layers),
            "share_expert_swiglu_limit_list": keys.per_layer("swiglu_clamp_shexp", layers),
        }


FAMILIES = {"bailing_hybrid": Ling3}
GGUF_FORMS = {"bailingmoe3": Ling3GGUF}
