"""SmolLM3."""

from dataclasses import replace

from precast.models.families.llama import Llama, LlamaGGUF
from precast.models.gguf import Config
from precast.models.layers.attention import AttentionConfig


class SmolLM3(Llama):
    """Llama with no RoPE in every fourth layer. Those layers may have a sliding window."""

    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def has_rope(self, layer: int) -> bool:
        if "no_rope_layers" in self.fields:
            # Despite the name, a 1 is a layer with RoPE.
            return bool(self.fields.per_layer("no_rope_layers", self.config.layers)[layer])
        return (layer + 1) % self.fields.count("no_rope_layer_interval", 4) > 0

    def slides(self, layer: int) -> bool:
        enabled = self.fields.flag("use_sliding_window", False) and "sliding_window" in self.fields
        return self.has_type(layer, "sliding_attention", enabled and not self.has_rope(layer))

    def attention_config(self, layer: int) -> AttentionConfig:
        return replace(super().attention_config(layer), rope=self.config.rope if self.has_rope(layer) else None)


class SmolLM3GGUF(LlamaGGUF):
    model_type = "smollm3"

    def config(self) -> Config:
        if "attention.rope_pattern" not in self.keys:
            return super().config()
        pattern = self.keys.per_layer("attention.rope_pattern", self.layers)
        return super().config() | {"no_rope_layers": list(map(int, pattern))}


FAMILIES = {"smollm3": SmolLM3}
GGUF_FORMS = {"smollm3": SmolLM3GGUF}
