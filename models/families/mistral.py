"""Mistral and Mixtral. Their GGUF form is Llama's."""

from dataclasses import replace

from precast.models.families.llama import Llama
from precast.models.layers.mlp import MixtureOfExperts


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


FAMILIES = {"mistral": Mistral, "mixtral": Mixtral}
