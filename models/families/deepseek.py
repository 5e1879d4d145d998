"""DeepSeek-V3, and GLM-4.7-Flash and Kimi K2, which have its shape and its GGUF form."""

from dataclasses import replace

from precast.models import ops
from precast.models.config import ConfigError, ConfigFields
from precast.models.families.llama import Llama, text_half
from precast.models.gguf import Config, GGUFForm
from precast.models.layers.basic import DecoderConfig
from precast.models.layers.caches import Step
from precast.models.layers.decoder import Layer
from precast.models.layers.latent import LatentAttention, LatentConfig
from precast.models.layers.mlp import ExpertsConfig, GatedMLP, MixtureOfExperts
from precast.models.ops import Tensor, Weight

_SOFTMAX, _SIGMOID = 1, 2
"""Values of `expert_gating_func` in GGUF."""


class GroupedExperts(MixtureOfExperts):
    """Experts chosen by sigmoid from the best few groups, beside an MLP that every token runs."""

    def __init__(
        self,
        name: str,
        config: DecoderConfig,
        experts: ExpertsConfig,
        fields: ConfigFields,
        bias: str,
        shared_limit: float,
    ) -> None:
        super().__init__(name, config, experts)
        self.bias = Weight(f"{name}.gate.{bias}", (experts.count,), "vector")
        self.groups, self.kept = fields.count("n_group"), fields.count("topk_group")
        self.scale = fields.number("routed_scaling_factor")
        if experts.count % self.groups or (self.kept < self.groups and experts.count < 2 * self.groups):
            raise fields.refuse("n_group", f"a divisor of the {experts.count} experts that leaves two in each group")
        if self.kept > self.groups or self.kept * (experts.count // self.groups) < experts.chosen:
            raise fields.refuse("topk_group", f"enough of the {self.groups} groups to hold {experts.chosen} experts")
        for field in ("scoring_func", "score_function"):
            fields.choice(field, ["sigmoid"], "sigmoid")
        fields.choice("topk_method", ["noaux_tc"], "noaux_tc")
        each = fields.count("moe_shared_expert_intermediate_size", experts.inner_size)
        size = each * fields.count("n_shared_experts", least=0)
        shared = replace(config, intermediate_size=size)
        self.shared = GatedMLP(f"{name}.shared_experts", shared, shared_limit) if size else None

    def route(self, logits: Tensor) -> ops.Routing:
        choice = self.experts.chosen, self.experts.renormalize
        return ops.route_in_groups(logits, self.bias, *choice, groups=self.groups, kept=self.kept, scale=self.scale)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        routed = super().__call__(x, step)
        return ops.add(routed, self.shared(x, step)) if self.shared else routed


class DeepseekV3(Llama):
    """Latent attention, and grouped experts in all but the first layers."""

    defaults = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }

    def read_config(self) -> DecoderConfig:
        return replace(super().read_config(), mlp_bias=False)

    def head_size(self, field: str = "qk_rope_head_dim") -> int:
        """Only the part of a head that has RoPE counts, as in transformers."""
        return super().head_size(field)

    def attention(self, name: str, layer: int) -> Layer:
        return LatentAttention(f"{name}.self_attn", self.config, LatentConfig.read(self.fields), layer)

    def is_dense(self, layer: int) -> bool:
        return layer < self.fields.count("first_k_dense_replace", least=0)

    def mlp(self, name: str, layer: int) -> Layer:
        if self.is_dense(layer):
            return super().mlp(name, layer)
        experts = self.read_experts("moe_intermediate_size", self.fields.flag("norm_topk_prob", True))
        return self.experts(f"{name}.mlp", experts, layer)

    def experts(self, name: str, experts: ExpertsConfig, layer: int) -> GroupedExperts:
        return GroupedExperts(name, self.config, experts, self.fields, "e_score_correction_bias", shared_limit=0.0)


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash, which lists its dense layers."""

    defaults = {
        **DeepseekV3.defaults,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }
    skipped_fields = "qk_head_dim|first_k_dense_replace"

    def is_dense(self, layer: int) -> bool:
        if "mlp_layer_types" not in self.fields:
            return layer == 0
        return self.fields.choices("mlp_layer_types", ("dense", "sparse"), self.config.layers)[layer] == "dense"


class KimiK2(DeepseekV3):
    """As a text model, or as the text half of K2.5."""

    def __init__(self, fields: ConfigFields) -> None:
        super().__init__(text_half(fields) if "text_config" in fields else fields)
        if self.fields.count("moe_layer_freq", 1) != 1:
            raise self.fields.refuse("moe_layer_freq", "1")


class DeepseekV3GGUF(GGUFForm):
    model_type = "deepseek_v3"
    names = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}

    def key_shape(self) -> tuple[int, int]:
        return 1, self.keys.count("rope.dimension_count")

    def rope(self, default_base: float = 10000.0) -> Config:
        parameters = super().rope(default_base)
        if parameters["rope_type"] in ("linear", "yarn"):
            parameters["mscale_all_dim"] = 10 * self.keys.number("rope.scaling.yarn_log_multiplier", 0, zero=True)
        return parameters

    def yarn_gain(self, keys: ConfigFields, factor: float) -> float:
        # The converter leaves out `mscale`. In DeepSeek's own models it cancels `mscale_all_dim`.
        return 1.0 if keys.number("yarn_log_multiplier", 0, zero=True) else super().yarn_gain(keys, factor)

    def config(self) -> Config:
        sizes, dense_layers = self.keys.section("attention"), self.keys.count("leading_dense_block_count", 0, least=0)
        if sizes.number("temperature_scale", 0, zero=True):
            raise ConfigError("It scales its queries by their position, which is not supported. Choose another model.")
        # An older file states the sizes of whole heads under the plain keys.
        ending = "_mla" if "key_length_mla" in sizes else ""
        latent = {
            "q_lora_rank": sizes.count("q_lora_rank", 0, least=0) or None,
            "kv_lora_rank": sizes.count("kv_lora_rank"),
            "qk_nope_head_dim": sizes.count(f"key_length{ending}", least=self.head_size + 1) - self.head_size,
            "qk_rope_head_dim": self.head_size,
            "v_head_dim": sizes.count(f"value_length{ending}"),
            "first_k_dense_replace": dense_layers,
        }
        return super().config() | latent | (self._routing() if dense_layers < self.layers else {})

    def _routing(self) -> Config:
        keys = self.keys
        # GLM-4.7-Flash's config names no function, and so its files are known by their sizes, as in llama.cpp.
        is_glm = self.layers in (47, 48) and self.tensors.rows("token_embd.weight") == 154880
        if (function := keys.count("expert_gating_func", 0, least=0) or (_SIGMOID if is_glm else _SOFTMAX)) == _SOFTMAX:
            raise ConfigError(
                "It routes to its experts by softmax, as DeepSeek-V2 does, and precast runs only DeepSeek-V3's routing "
                'by sigmoid. Choose another model. If this one has that, convert it again with "scoring_func": '
                '"sigmoid" in its config.json.'
            )
        if function != _SIGMOID:
            raise keys.refuse("expert_gating_func", f"{_SIGMOID}, which is routing by sigmoid")
        inner, groups = keys.count("expert_feed_forward_length"), keys.count("expert_group_count", 0, least=0) or 1
        # All the shared experts together are one MLP.
        each = keys.count("expert_shared_feed_forward_length", 0, least=0) or inner
        shared = keys.count("expert_shared_count", least=0) * each
        return {
            "n_routed_experts": self.experts,
            "num_experts_per_tok": keys.count("expert_used_count"),
            "moe_intermediate_size": inner,
            "n_shared_experts": int(shared > 0),
            "moe_shared_expert_intermediate_size": shared or None,
            "n_group": groups,
            "topk_group": keys.count("expert_group_used_count") if groups > 1 else 1,
            "routed_scaling_factor": keys.number("expert_weights_scale", 0, zero=True) or 1.0,
            "norm_topk_prob": keys.flag("expert_weights_norm", False),
        }


FAMILIES = {"deepseek_v3": DeepseekV3, "glm4_moe_lite": Glm4MoeLite, "kimi_k2": KimiK2, "kimi_k25": KimiK2}
GGUF_FORMS = {"deepseek2": DeepseekV3GGUF}
