"""Gemma 2."""

from dataclasses import replace

from precast.models.families.llama import Llama
from precast.models.gguf import Config, GGUFForm
from precast.models.layers.attention import AttentionConfig
from precast.models.layers.basic import DecoderConfig, RMSNorm
from precast.models.layers.decoder import Block, Layer, Residual


class Gemma2(Llama):
    """A sliding window in every other layer, soft caps, and a norm after each branch as well as before."""

    defaults = {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    activation_field = "hidden_activation"
    skipped_fields = "hidden_act|sliding_window_size"

    def read_config(self) -> DecoderConfig:
        config = super().read_config()
        if not self.is_causal():
            raise self.fields.refuse(
                "use_bidirectional_attention", "causal attention, as in a model that generates text"
            )
        cap = self.soft_cap("final_logit_softcapping")
        return replace(config, norm_offset=1.0, embedding_scale=config.hidden_size**0.5, logit_cap=cap)

    def is_causal(self) -> bool:
        return not self.fields.flag("use_bidirectional_attention", False)

    def soft_cap(self, field: str) -> float | None:
        return self.fields.number(field) if field in self.fields else None

    def slides(self, layer: int) -> bool:
        return self.has_type(layer, "sliding_attention", layer % 2 == 0)

    def attention_config(self, layer: int) -> AttentionConfig:
        scale = self.fields.number("query_pre_attn_scalar", 256) ** -0.5
        return replace(super().attention_config(layer), scale=scale, cap=self.soft_cap("attn_logit_softcapping"))

    def norm(self, name: str, place: str) -> RMSNorm:
        return RMSNorm(f"{name}.{place}_layernorm", self.config)

    def feed_forward(self, name: str, layer: int) -> Layer:
        return Residual(self.norm(name, "pre_feedforward"), self.mlp(name, layer), self.norm(name, "post_feedforward"))

    def block(self, name: str, layer: int) -> Layer:
        attention = Residual(self.norm(name, "input"), self.attention(name, layer), self.norm(name, "post_attention"))
        return Block(attention, self.feed_forward(name, layer))


class Gemma2GGUF(GGUFForm):
    model_type = "gemma2"
    period, layers_of_27b = 2, 46
    caps: tuple[str, ...] = ("attn_logit_softcapping", "final_logit_softcapping")

    def config(self) -> Config:
        # The file does not say. Only the 27B model, known by its layers, does not scale by its head size.
        scalar = self.width // self.heads if self.layers == self.layers_of_27b else self.head_size
        return super().config() | {
            "hidden_activation": "gelu_pytorch_tanh",
            **self.windows(self.period),
            "query_pre_attn_scalar": scalar,
            **{name: self.keys.number(name, 0.0, zero=True) or None for name in self.caps},
        }


FAMILIES = {"gemma2": Gemma2}
GGUF_FORMS = {"gemma2": Gemma2GGUF}
