"""Llama 2 and 3, and the many models that share their shape, such as SmolLM2. Other families state how they differ."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from precast.models.config import LONG_CONTEXT, ConfigFields
from precast.models.gguf import Config, GGUFForm
from precast.models.layers.attention import Attention, AttentionConfig
from precast.models.layers.basic import DecoderConfig, RMSNorm
from precast.models.layers.decoder import Block, Decoder, Layer, Residual
from precast.models.layers.mlp import ExpertsConfig, GatedMLP
from precast.models.ops import Activation, Weight
from precast.models.rope import Rope, read_rope, rope_parameters

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_PREDICTION_FIELDS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


def _head_size(fields: ConfigFields, field: str) -> int:
    size = fields.count(field, fields.count("hidden_size") // fields.count("num_attention_heads"))
    if size % 2:
        raise fields.refuse(field, f"an even head size, not {size}")
    return size


def text_half(fields: ConfigFields, tied: bool | None = None) -> ConfigFields:
    """Return the `text_config` of a model that also sees. The outer config, or else `tied`, may decide on the head."""
    if "text_config" not in fields:
        raise fields.refuse("text_config", "an object")
    outer = (
        fields if tied is None or "tie_word_embeddings" in fields else fields.with_values({"tie_word_embeddings": tied})
    )
    shared = {name: outer.flag(name, False) for name in ("tie_word_embeddings", LONG_CONTEXT) if name in outer}
    return fields.section("text_config").with_values(shared)


class Llama:
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}
    """What transformers takes for a field that config.json leaves out."""
    activation_field = "hidden_act"
    embedding_name = "model.embed_tokens.weight"

    def __init__(self, fields: ConfigFields) -> None:
        self.fields = fields.with_defaults(self.defaults)
        self.config = self.read_config()

    def read_config(self) -> DecoderConfig:
        fields = self.fields
        return DecoderConfig(
            vocab_size=fields.count("vocab_size"),
            hidden_size=fields.count("hidden_size"),
            intermediate_size=fields.count("intermediate_size"),
            layers=fields.count("num_hidden_layers"),
            norm_epsilon=fields.number("rms_norm_eps", 1e-6),
            rope=self.read_rope(self.head_size()),
            tied_head=fields.flag("tie_word_embeddings", False),
            activation=_ACTIVATIONS[fields.choice(self.activation_field, _ACTIVATIONS, "silu")],
            mlp_bias=fields.flag("mlp_bias", False),
        )

    def head_size(self, field: str = "head_dim") -> int:
        return _head_size(self.fields, field)

    def read_rope(self, head_size: int) -> Rope:
        return read_rope(self.fields, rope_parameters(self.fields), head_size, self.fields.number("rope_theta", 1e4))

    def rope_parameters_of(self, kind: str) -> ConfigFields:
        """For a family whose `rope_parameters` go by layer type. The older `rope_scaling` is for full attention."""
        fields, by_type = self.fields, self.fields.section("rope_parameters")
        if any(name in by_type for name in ("rope_type", "type", "rope_theta")):
            raise fields.refuse("rope_parameters", "an entry for full_attention and one for sliding_attention")
        if kind == "full_attention" and "rope_scaling" in fields:
            return fields.section("rope_scaling").with_defaults(by_type.section(kind).values)
        return by_type.section(kind)

    def read_heads(self, fields: ConfigFields) -> AttentionConfig:
        heads, bias = fields.count("num_attention_heads"), fields.flag("attention_bias", False)
        if heads % (kv_heads := fields.count("num_key_value_heads", heads)):
            raise fields.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
        size, rope = _head_size(fields, "head_dim"), self.config.rope
        return AttentionConfig(
            heads=heads, kv_heads=kv_heads, head_size=size, rope=rope, qkv_bias=bias, output_bias=bias
        )

    def attention_config(self, layer: int) -> AttentionConfig:
        window = self.fields.count("sliding_window") if self.slides(layer) else None
        return replace(self.read_heads(self.fields), window=window)

    def slides(self, layer: int) -> bool:
        """Whether a layer has the config's sliding window."""
        return False

    def has_type(self, layer: int, kind: str, otherwise: bool) -> bool:
        """Whether `layer_types` gives a layer this kind in place of full attention. `otherwise` serves without it."""
        if "layer_types" not in self.fields:
            return otherwise
        return self.fields.choices("layer_types", ("full_attention", kind), self.config.layers)[layer] == kind

    def recurrent_layers(self, period_field: str) -> list[int]:
        """Follow `layer_types`, or else let the last layer of each period attend."""
        field, layers = self.fields.first_of("layer_types", period_field), range(self.config.layers)
        period = self.fields.count(field) if field == period_field else 1
        recurrent = [layer for layer in layers if self.has_type(layer, "linear_attention", (layer + 1) % period > 0)]
        if len(recurrent) == len(layers):
            raise self.fields.refuse(field, "at least one layer of full attention")
        return recurrent

    def read_experts(
        self, size_field: str, renormalize: bool, chosen_field: str = "num_experts_per_tok"
    ) -> ExpertsConfig:
        count = self.fields.count(self.fields.first_of("num_local_experts", "n_routed_experts", "num_experts"))
        chosen = self.fields.count(chosen_field)
        if chosen > count:
            raise self.fields.refuse(chosen_field, f"no more than the {count} experts")
        return ExpertsConfig(
            count=count, chosen=chosen, inner_size=self.fields.count(size_field), renormalize=renormalize
        )

    def attention(self, name: str, layer: int) -> Layer:
        return Attention(f"{name}.self_attn", self.config, self.attention_config(layer), layer)

    def mlp(self, name: str, layer: int) -> Layer:
        return GatedMLP(f"{name}.mlp", self.config)

    def block(self, name: str, layer: int) -> Layer:
        return Block(
            Residual(RMSNorm(f"{name}.input_layernorm", self.config), self.attention(name, layer)),
            Residual(RMSNorm(f"{name}.post_attention_layernorm", self.config), self.mlp(name, layer)),
        )

    def decoder(self) -> Decoder:
        config = self.config
        table = (config.vocab_size, config.hidden_size)
        embedding = Weight(self.embedding_name, table, "vocabulary")
        return Decoder(
            config=config,
            embedding=embedding,
            blocks=[self.block(f"model.layers.{layer}", layer) for layer in range(config.layers)],
            norm=RMSNorm("model.norm", config),
            output=embedding if config.tied_head else Weight("lm_head.weight", table, "vocabulary"),
            skipped_layers=self.fields.count(self.fields.first_of(*_PREDICTION_FIELDS), 0, least=0),
        )


class LlamaGGUF(GGUFForm):
    """Also Mistral, whose sliding window the converter leaves out, and Mixtral, which has experts."""

    model_type = "llama"
    permutes_heads = True

    def config(self) -> Config:
        config = super().config()
        if not self.experts:
            return config | {"attention_bias": self.qkv_bias, "mlp_bias": "blk.0.ffn_up.bias" in self.tensors}
        chosen = self.keys.count("expert_used_count")
        return config | {"model_type": "mixtral", "num_local_experts": self.experts, "num_experts_per_tok": chosen}


FAMILIES = {"llama": Llama}
GGUF_FORMS = {"llama": LlamaGGUF}
