"""Llama 2 and 3, and the many models that share their shape, such as SmolLM2. Other families state how they differ."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from precast.models.config import Fields
from precast.models.layers import Attention, Block, Decoder, DecoderConfig, ExpertsConfig, GatedMLP, RMSNorm
from precast.models.ops import Activation, Tensor, Weight
from precast.models.rope import Rope, read_rope, rope_parameters
from precast.models.step import AttentionCache, Step

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_PREDICTION_FIELDS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


class Llama:
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}
    """What transformers takes for a field that config.json leaves out."""
    activation_field = "hidden_act"
    embedding_name = "model.embed_tokens.weight"

    def __init__(self, fields: Fields) -> None:
        self.fields = fields.with_defaults(self.defaults)
        self.config = self.read_config()

    def read_config(self) -> DecoderConfig:
        fields = self.fields
        hidden_size, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
        kv_heads, head_size = fields.count("num_key_value_heads", heads), fields.count("head_dim", hidden_size // heads)
        if heads % kv_heads:
            raise fields.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
        if head_size % 2:
            raise fields.refuse("head_dim", f"an even head size, not {head_size}")
        return DecoderConfig(
            vocab_size=fields.count("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=fields.count("intermediate_size"),
            layers=fields.count("num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            norm_epsilon=fields.number("rms_norm_eps", 1e-6),
            rope=self.read_rope(head_size),
            tied_head=fields.flag("tie_word_embeddings", False),
            activation=_ACTIVATIONS[fields.choice(self.activation_field, _ACTIVATIONS, "silu")],
            qkv_bias=fields.flag("attention_bias", False),
            output_bias=fields.flag("attention_bias", False),
            mlp_bias=fields.flag("mlp_bias", False),
        )

    def read_rope(self, head_size: int) -> Rope:
        return read_rope(self.fields, rope_parameters(self.fields), head_size, self.fields.number("rope_theta", 1e4))

    def with_window(self, config: DecoderConfig, sliding: Iterable[int]) -> DecoderConfig:
        """Give some layers the config's sliding window."""
        layers = frozenset(sliding)
        return replace(config, window=self.fields.count("sliding_window"), sliding_layers=layers) if layers else config

    def sliding_layers(self, config: DecoderConfig, otherwise: Callable[[int], bool]) -> list[int]:
        """Follow `layer_types`, or a family's rule where a config has none."""
        if "layer_types" not in self.fields:
            return [layer for layer in range(config.layers) if otherwise(layer)]
        types = self.fields.choices("layer_types", ("full_attention", "sliding_attention"), config.layers)
        return [layer for layer, kind in enumerate(types) if kind == "sliding_attention"]

    def recurrent_layers(self, config: DecoderConfig, period_field: str) -> frozenset[int]:
        """Follow `layer_types`, or else let the last layer of each period attend."""
        if "layer_types" in self.fields:
            field, types = "layer_types", ("full_attention", "linear_attention")
            recurrent = [kind == "linear_attention" for kind in self.fields.choices(field, types, config.layers)]
        else:
            field, period = period_field, self.fields.count(period_field)
            recurrent = [(layer + 1) % period > 0 for layer in range(config.layers)]
        if all(recurrent):
            raise self.fields.refuse(field, "at least one layer of full attention")
        return frozenset(layer for layer in range(config.layers) if recurrent[layer])

    def read_experts(self, size_field: str, renormalize: bool) -> ExpertsConfig:
        count = self.fields.count(self.fields.first_of("num_local_experts", "n_routed_experts", "num_experts"))
        chosen = self.fields.count("num_experts_per_tok")
        if chosen > count:
            raise self.fields.refuse("num_experts_per_tok", f"no more than the {count} experts")
        return ExpertsConfig(
            count=count, chosen=chosen, inner_size=self.fields.count(size_field), renormalize=renormalize
        )

    def attention(self, name: str, layer: int) -> Callable[[Tensor, Step], Tensor]:
        return Attention(f"{name}.self_attn", self.config, layer)

    def mlp(self, name: str, layer: int) -> Callable[[Tensor], Tensor]:
        return GatedMLP(f"{name}.mlp", self.config)

    def block(self, name: str, layer: int) -> Block:
        return Block(
            RMSNorm(f"{name}.input_layernorm", self.config),
            self.attention(name, layer),
            RMSNorm(f"{name}.post_attention_layernorm", self.config),
            self.mlp(name, layer),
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
            caches=[
                AttentionCache(len(layers), config.kv_heads, config.head_size, *config.reach(layers[0]), config.latent)
                for layers in config.cache_groups()
            ],
            skipped_layers=self.fields.count(self.fields.first_of(*_PREDICTION_FIELDS), 0, zero=True),
        )
