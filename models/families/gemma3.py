"""Gemma 3, as a text model or as the text half of one that also sees."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from precast.models.config import LONG_CONTEXT, Fields
from precast.models.families.llama import Llama
from precast.models.layers import Block, DecoderConfig, RMSNorm
from precast.models.rope import Rope, read_rope


class Gemma3(Llama):
    """Sliding layers with a rotation of their own between full ones, and a norm after each branch as well as before."""

    # The published configs with a vision tower leave out every field that has its default.
    defaults: ClassVar[Mapping[str, Any]] = {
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
        local = fields.section("rope_parameters").section("sliding_attention")
        config = replace(
            config,
            qk_norm=True,
            norm_offset=1.0,
            embedding_scale=config.hidden_size**0.5,
            attention_scale=fields.number("query_pre_attn_scalar", 256) ** -0.5,
            sliding_rope=read_rope(fields, local, config.head_size, fields.number("rope_local_base_freq", 1e4)),
        )
        period = fields.count("sliding_window_pattern", 6)
        return self.with_window(config, self.sliding_layers(config, lambda layer: (layer + 1) % period > 0))

    def read_rope(self, head_size: int) -> Rope:
        fields, by_layer = self.fields, self.fields.section("rope_parameters")
        if any(name in by_layer for name in ("rope_type", "type", "rope_theta")):
            raise fields.refuse("rope_parameters", "an entry for full_attention and one for sliding_attention")
        parameters = by_layer.section("full_attention")
        if "rope_scaling" in fields:
            parameters = fields.section("rope_scaling").with_defaults(parameters.values)
        return read_rope(fields, parameters, head_size, fields.number("rope_theta", 1e6))

    def block(self, name: str, layer: int) -> Block:
        attention, mlp = self.attention(name, layer), self.mlp(name, layer)
        before_attention, after_attention, before_mlp, after_mlp = (
            RMSNorm(f"{name}.{place}_layernorm", self.config)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        return Block(
            before_attention,
            lambda x, step: after_attention(attention(x, step)),
            before_mlp,
            lambda x: after_mlp(mlp(x)),
        )


class Gemma3BesideVision(Gemma3):
    def __init__(self, fields: Fields) -> None:
        if "text_config" not in fields:
            raise fields.refuse("text_config", "an object")
        # The head belongs to the outer model.
        outer = {
            "tie_word_embeddings": fields.flag("tie_word_embeddings", True),
            LONG_CONTEXT: fields.flag(LONG_CONTEXT, False),
        }
        super().__init__(fields.section("text_config").with_values(outer))
