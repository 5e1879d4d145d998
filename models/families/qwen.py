"""Qwen2 (which Qwen2.5 is too), Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from precast.models.families.llama import Llama
from precast.models.gguf import Config, GGUFForm
from precast.models.layers.attention import AttentionConfig
from precast.models.layers.basic import DecoderConfig
from precast.models.layers.decoder import Layer
from precast.models.layers.mlp import MixtureOfExperts


class _Qwen(Llama):
    """Llama with a sliding window in its later layers, if its config switches that on."""

    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
    }

    def read_config(self) -> DecoderConfig:
        if "dual_chunk_attention_config" in self.fields:
            raise self.fields.refuse("dual_chunk_attention_config", "a config without it")
        return super().read_config()

    def slides(self, layer: int) -> bool:
        enabled = self.fields.flag("use_sliding_window", False) and "sliding_window" in self.fields
        slides = self.has_type(layer, "sliding_attention", enabled and layer >= self.first_sliding_layer())
        if slides and not enabled:
            raise self.fields.refuse("layer_types", "use_sliding_window and a sliding_window for sliding layers")
        return slides

    def first_sliding_layer(self) -> int:
        return self.fields.count("max_window_layers", 28, least=0)


class Qwen2(_Qwen):
    """Queries, keys and values have biases."""

    def attention_config(self, layer: int) -> AttentionConfig:
        return replace(super().attention_config(layer), qkv_bias=True, output_bias=False)


class Qwen3(_Qwen):
    """Queries and keys are normalized per head."""

    defaults = {**_Qwen.defaults, "head_dim": 128}

    def attention_config(self, layer: int) -> AttentionConfig:
        return replace(super().attention_config(layer), qk_norm=True)


class Qwen3Moe(Qwen3):
    """Qwen3 with a mixture of experts in some layers or all."""

    defaults = {
        **_Qwen.defaults,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }

    def first_sliding_layer(self) -> int:
        return 0

    def mlp(self, name: str, layer: int) -> Layer:
        if layer in self.fields.indices("mlp_only_layers") or (layer + 1) % self.fields.count("decoder_sparse_step", 1):
            return super().mlp(name, layer)
        experts = self.read_experts("moe_intermediate_size", self.fields.flag("norm_topk_prob", False))
        return MixtureOfExperts(f"{name}.mlp", self.config, experts)


class Qwen2GGUF(GGUFForm):
    model_type = "qwen2"


class Qwen3GGUF(GGUFForm):
    model_type = "qwen3"

    def config(self) -> Config:
        return super().config() | {"attention_bias": self.qkv_bias}


class Qwen3MoeGGUF(Qwen3GGUF):
    model_type = "qwen3_moe"

    def inner_size(self) -> int:
        return self.keys.count("expert_feed_forward_length")

    def config(self) -> Config:
        return super().config() | {
            "num_experts": self.experts,
            "num_experts_per_tok": self.keys.count("expert_used_count"),
            "moe_intermediate_size": self.inner_size(),
            # The converter does not record this, and llama.cpp takes it to be true, as it is in Qwen's own models.
            "norm_topk_prob": self.keys.flag("expert_weights_norm", True),
        }


FAMILIES = {"qwen2": Qwen2, "qwen3": Qwen3, "qwen3_moe": Qwen3Moe}
GGUF_FORMS = {"qwen2": Qwen2GGUF, "qwen3": Qwen3GGUF, "qwen3moe": Qwen3MoeGGUF}
