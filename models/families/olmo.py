"""OLMo 2 and OLMo 3."""

from dataclasses import replace

from precast.models.families.llama import Llama
from precast.models.gguf import Config, GGUFForm
from precast.models.layers.attention import AttentionConfig
from precast.models.layers.basic import RMSNorm
from precast.models.layers.decoder import Block, Layer, Residual
from precast.models.rope import Rope, read_rope


class Olmo2(Llama):
    """A norm after each branch and none before, and one over all the heads of queries and of keys."""

    defaults = {**Llama.defaults, "rms_norm_eps": 1e-5}

    def attention_config(self, layer: int) -> AttentionConfig:
        return replace(super().attention_config(layer), qk_norm=True, norm_across_heads=True)

    def block(self, name: str, layer: int) -> Layer:
        return Block(
            Residual(None, self.attention(name, layer), RMSNorm(f"{name}.post_attention_layernorm", self.config)),
            Residual(None, self.mlp(name, layer), RMSNorm(f"{name}.post_feedforward_layernorm", self.config)),
        )


class Olmo3(Olmo2):
    """OLMo 2 with a sliding window in three layers of four, whose RoPE is not scaled."""

    defaults = {**Olmo2.defaults, "sliding_window": 4096}

    def read_rope(self, head_size: int, kind: str = "full_attention") -> Rope:
        return read_rope(self.fields, self.rope_parameters_of(kind), head_size, self.fields.number("rope_theta", 5e5))

    def slides(self, layer: int) -> bool:
        return self.has_type(layer, "sliding_attention", (layer + 1) % 4 > 0)

    def attention_config(self, layer: int) -> AttentionConfig:
        config = super().attention_config(layer)
        return replace(config, rope=self.read_rope(config.head_size, "sliding_attention")) if config.window else config


class OlmoGGUF(GGUFForm):
    """A file of OLMo 3 is one with a window."""

    model_type = "olmo2"

    def config(self) -> Config:
        config: Config = super().config() | {"attention_bias": self.qkv_bias}
        if not self.keys.count("attention.sliding_window", 0, least=0):
            return config
        full = config["rope_parameters"]
        local = {"rope_type": "default", "rope_theta": self.keys.number("rope.freq_base_swa", full["rope_theta"])}
        by_type = {"full_attention": full, "sliding_attention": local}
        return config | self.windows(4) | {"model_type": "olmo3", "rope_parameters": by_type}


FAMILIES = {"olmo2": Olmo2, "olmo3": Olmo3}
GGUF_FORMS = {"olmo2": OlmoGGUF}
