"""Gemma 3, as a text model or as the text half of one that also sees."""

from dataclasses import replace

from precast.models.config import LONG_CONTEXT, ConfigFields
from precast.models.families.llama import Llama
from precast.models.gguf import Config, GGUFForm
from precast.models.layers.attention import AttentionConfig
from precast.models.layers.basic import DecoderConfig, RMSNorm
from precast.models.layers.decoder import Block, Residual
from precast.models.rope import Rope, read_rope


class Gemma3(Llama):
    """Sliding layers with a RoPE of their own between full ones, and a norm after each branch as well as before."""

    # The published configs with a vision tower leave out every field that has its default.
    defaults = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
    }
    activation_field = "hidden_activation"

    def read_config(self) -> DecoderConfig:
        fields, config = self.fields, super().read_config()
        for name in ("attn_logit_softcapping", "final_logit_softcapping"):
            if name in fields:
                raise fields.refuse(name, "null")
        if fields.flag("use_bidirectional_attention", False):
            raise fields.refuse("use_bidirectional_attention", "false, as in a model that generates text")
        return replace(config, norm_offset=1.0, embedding_scale=config.hidden_size**0.5)

    def slides(self, layer: int) -> bool:
        period = self.fields.count("sliding_window_pattern", 6)
        return self.has_type(layer, "sliding_attention", (layer + 1) % period > 0)

    def attention_config(self, layer: int) -> AttentionConfig:
        fields, config = self.fields, super().attention_config(layer)
        local = fields.section("rope_parameters").section("sliding_attention")
        local_rope = read_rope(fields, local, config.head_size, fields.number("rope_local_base_freq", 1e4))
        scale = fields.number("query_pre_attn_scalar", 256) ** -0.5
        return replace(config, qk_norm=True, scale=scale, rope=local_rope if config.window else config.rope)

    def read_rope(self, head_size: int) -> Rope:
        fields, by_layer = self.fields, self.fields.section("rope_parameters")
        if any(name in by_layer for name in ("rope_type", "type", "rope_theta")):
            raise fields.refuse("rope_parameters", "an entry for full_attention and one for sliding_attention")
        parameters = by_layer.section("full_attention")
        if "rope_scaling" in fields:
            parameters = fields.section("rope_scaling").with_defaults(parameters.values)
        return read_rope(fields, parameters, head_size, fields.number("rope_theta", 1e6))

    def block(self, name: str, layer: int) -> Block:
        def norm(place: str) -> RMSNorm:
            return RMSNorm(f"{name}.{place}_layernorm", self.config)

        return Block(
            Residual(norm("input"), self.attention(name, layer), norm("post_attention")),
            Residual(norm("pre_feedforward"), self.mlp(name, layer), norm("post_feedforward")),
        )


class Gemma3BesideVision(Gemma3):
    def __init__(self, fields: ConfigFields) -> None:
        if "text_config" not in fields:
            raise fields.refuse("text_config", "an object")
        # The head belongs to the outer model.
        outer = {
            "tie_word_embeddings": fields.flag("tie_word_embeddings", True),
            LONG_CONTEXT: fields.flag(LONG_CONTEXT, False),
        }
        super().__init__(fields.section("text_config").with_values(outer))


class Gemma3GGUF(GGUFForm):
    model_type = "gemma3_text"

    def rope(self, default_base: float = 1e6) -> Config:
        local = {"rope_type": "default", "rope_theta": self.keys.number("rope.freq_base_swa", 10000.0)}
        return {"full_attention": super().rope(default_base), "sliding_attention": local}

    def config(self) -> Config:
        keys, pattern = self.keys, "attention.sliding_window_pattern"
        window = keys.count("attention.sliding_window", 0, least=0)
        if isinstance(keys.values.get(pattern, 6), int):
            slides = [(layer + 1) % keys.count(pattern, 6) > 0 for layer in range(self.layers)]
        else:
            slides = list(map(bool, keys.per_layer(pattern, self.layers)))
        return super().config() | {
            "hidden_activation": "gelu_pytorch_tanh",
            "sliding_window": window or self.context,
            "layer_types": ["sliding_attention" if window and slide else "full_attention" for slide in slides],
            # The file does not say. Only the 27B model, known by its 62 layers, does not scale by its head size.
            "query_pre_attn_scalar": self.width // self.heads if self.layers == 62 else self.head_size,
            "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0, zero=True) or None,
        }


FAMILIES = {"gemma3_text": Gemma3, "gemma3": Gemma3BesideVision}
GGUF_FORMS = {"gemma3": Gemma3GGUF}
