"""Qwen2 (which Qwen2.5 is too), Qwen3 and Qwen3-MoE."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from precast.models.families.llama import Llama
from precast.models.layers import DecoderConfig, MixtureOfExperts
from precast.models.ops import Tensor


class _Qwen(Llama):
    """Llama with a sliding window in its later layers, if its config switches that on."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
    }

    def read_config(self) -> DecoderConfig:
        config = super().read_config()
        if "dual_chunk_attention_config" in self.fields:
            raise self.fields.refuse("dual_chunk_attention_config", "a config without it")
        if not (self.fields.flag("use_sliding_window", False) and "sliding_window" in self.fields):
            if self.sliding_layers(config, lambda _: False):
                raise self.fields.refuse("layer_types", "use_sliding_window and a sliding_window for sliding layers")
            return config
        return self.with_window(config, self.sliding_layers(config, self.slides))

    def slides(self, layer: int) -> bool:
        return layer >= self.fields.count("max_window_layers", 28, zero=True)


class Qwen2(_Qwen):
    """Queries, keys and values have biases."""

    def read_config(self) -> DecoderConfig:
        return replace(super().read_config(), qkv_bias=True, output_bias=False)


class Qwen3(_Qwen):
    """Queries and keys are normalized per head."""

    defaults: ClassVar[Mapping[str, Any]] = {**_Qwen.defaults, "head_dim": 128}

    def read_config(self) -> DecoderConfig:
        return replace(super().read_config(), qk_norm=True)


class Qwen3Moe(Qwen3):
    """Qwen3 with a mixture of experts in some layers or all."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **_Qwen.defaults,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }

    def slides(self, layer: int) -> bool:
        return True

    def mlp(self, name: str, layer: int) -> Callable[[Tensor], Tensor]:
        if layer in self.fields.indices("mlp_only_layers") or (layer + 1) % self.fields.count("decoder_sparse_step", 1):
            return super().mlp(name, layer)
        experts = self.read_experts("moe_intermediate_size", self.fields.flag("norm_topk_prob", False))
        return MixtureOfExperts(f"{name}.mlp", self.config, experts)
