"""Mistral and Mixtral, whose GGUF form is Llama's, and Ministral 3."""

import math
from dataclasses import replace
from functools import partial

from precast.models.config import ConfigFields
from precast.models.families.llama import Llama, LlamaGGUF, text_half
from precast.models.gguf import Config
from precast.models.layers.attention import AttentionConfig
from precast.models.layers.mlp import MixtureOfExperts
from precast.models.ops import Gains
from precast.models.rope import rope_parameters

MAX_PERIODS = 1 << 12


class Mistral(Llama):
    """Llama with a sliding window, if its config has one."""

    defaults = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def slides(self, layer: int) -> bool:
        # transformers loads a Mistral that has `layer_types` as a Ministral, which follows them.
        return self.has_type(layer, "sliding_attention", "sliding_window" in self.fields)


class Mixtral(Mistral):
    """Mistral with a mixture of experts in every layer."""

    defaults = {
        **Mistral.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }

    def mlp(self, name: str, layer: int) -> MixtureOfExperts:
        experts = replace(self.read_experts("intermediate_size", renormalize=True), names=("w1", "w3", "w2"))
        return MixtureOfExperts(f"{name}.block_sparse_moe", self.config, experts)


class Ministral3(Mistral):
    """Mistral whose queries grow each time that the position passes another original context."""

    defaults = {
        **Mistral.defaults,
        "max_position_embeddings": 262144,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    }

    def attention_config(self, layer: int) -> AttentionConfig:
        config, parameters = super().attention_config(layer), rope_parameters(self.fields)
        if not (beta := parameters.number("llama_4_scaling_beta", zero=True)):
            return config
        period = parameters.count("original_max_position_embeddings", least=-(-self.config.context // MAX_PERIODS))
        factors = tuple(1 + beta * math.log1p(passed) for passed in range(-(-self.config.context // period)))
        return replace(config, query_gains=Gains(period, factors))


def _text_model(fields: ConfigFields, default: str) -> Mistral:
    """Beside a vision tower, the inner config names its own family."""
    inner = text_half(fields) if "text_config" in fields else fields
    families = {"mistral": Mistral, "ministral3": Ministral3}
    return families[inner.choice("model_type", families, default)](inner)


class Mistral3GGUF(LlamaGGUF):
    model_type = "ministral3"

    def yarn_gain(self, keys: ConfigFields, factor: float) -> float:
        # The converter writes `mscale_all_dim` here, and leaves out `mscale`, which is 1 in Mistral's own models.
        growth = 0.1 * math.log(max(factor, 1))
        return (1 + growth) / (1 + growth * keys.number("yarn_log_multiplier", 0, zero=True))

    def rope(self, default_base: float = 10000.0) -> Config:
        beta = self.keys.number("attention.temperature_scale", 0, zero=True)
        scaling = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": self.original_context()}
        return super().rope(default_base) | scaling


FAMILIES = {
    "mistral": Mistral,
    "mixtral": Mixtral,
    "mistral3": partial(_text_model, default="mistral"),
    "ministral3": partial(_text_model, default="ministral3"),
}
GGUF_FORMS = {"mistral3": Mistral3GGUF}
