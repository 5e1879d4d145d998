"""Gemma 3, as a text model or as the text half of one that also sees."""

from dataclasses import replace

from precast.models.config import ConfigFields
from precast.models.families.gemma2 import Gemma2, Gemma2GGUF
from precast.models.families.llama import text_half
from precast.models.gguf import Config
from precast.models.layers.attention import AttentionConfig
from precast.models.layers.basic import DecoderConfig
from precast.models.rope import Rope, read_rope


class Gemma3(Gemma2):
    """Gemma 2 with a norm of queries and keys in place of soft caps, and a RoPE of their own in the sliding layers."""

    # The published configs with a vision tower leave out every field that has its default.
    defaults = {
        **Gemma2.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }

    def read_config(self) -> DecoderConfig:
        # transformers applies the second in only one of its two classes, and the first in neither.
        for name in ("attn_logit_softcapping", "final_logit_softcapping"):
            if name in self.fields:
                raise self.fields.refuse(name, "null")
        return super().read_config()

    def slides(self, layer: int) -> bool:
        period = self.fields.count("sliding_window_pattern", 6)
        return self.has_type(layer, "sliding_attention", (layer + 1) % period > 0)

    def attention_config(self, layer: int) -> AttentionConfig:
        fields, config = self.fields, super().attention_config(layer)
        local = self.rope_parameters_of("sliding_attention")
        local_rope = read_rope(fields, local, config.head_size, fields.number("rope_local_base_freq", 1e4))
        return replace(config, qk_norm=True, rope=local_rope if config.window else config.rope)

    def read_rope(self, head_size: int) -> Rope:
        parameters = self.rope_parameters_of("full_attention")
        return read_rope(self.fields, parameters, head_size, self.fields.number("rope_theta", 1e6))


class Gemma3BesideVision(Gemma3):
    def __init__(self, fields: ConfigFields) -> None:
        super().__init__(text_half(fields, tied=True))


class Gemma3GGUF(Gemma2GGUF):
    model_type = "gemma3_text"
    period, layers_of_27b = 6, 62
    caps = ("final_logit_softcapping",)

    def rope(self, default_base: float = 1e6) -> Config:
        local = {"rope_type": "default", "rope_theta": self.keys.number("rope.freq_base_swa", 10000.0)}
        return {"full_attention": super().rope(default_base), "sliding_attention": local}


FAMILIES = {"gemma3_text": Gemma3, "gemma3": Gemma3BesideVision}
GGUF_FORMS = {"gemma3": Gemma3GGUF}
