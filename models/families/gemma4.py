"""Gemma 4, dense or with experts, as a text model or as the text half of one that also sees and hears."""

import re
from dataclasses import replace

import numpy as np

from precast.models import ops
from precast.models.config import ConfigFields
from precast.models.families.gemma2 import Gemma2
from precast.models.families.llama import text_half
from precast.models.gguf import Config, GGUFForm, Vector
from precast.models.layers.attention import AttentionConfig
from precast.models.layers.basic import DecoderConfig, RMSNorm, linear
from precast.models.layers.caches import Step
from precast.models.layers.decoder import Block, Decoder, Layer, Residual
from precast.models.layers.mlp import ExpertsConfig, GatedMLP, MixtureOfExperts
from precast.models.ops import Tensor, Weight
from precast.models.rope import Rope, read_rope


class LayerEmbeddings:
    """A small input for each block: a token's row of a second table, plus a projection of its embedding."""

    def __init__(self, config: DecoderConfig, rows: int, size: int) -> None:
        self.table = Weight("model.embed_tokens_per_layer.weight", (rows, config.layers * size), "vocabulary")
        self.projection = linear("model.per_layer_model_projection", config.hidden_size, config.layers * size)
        self.norm = RMSNorm("model.per_layer_projection_norm", config, size)
        self.table_scale, self.projection_scale = size**0.5, config.hidden_size**-0.5

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        projected = self.norm(ops.scale(self.projection(embedded), self.projection_scale))
        rows = ops.embed(tokens, self.table)
        return ops.elementwise(lambda x, y: (x + y * self.table_scale) * 0.5**0.5, projected, rows)


class LayerEmbeddingMLP:
    """A gated MLP whose values are the block's input from `LayerEmbeddings`."""

    def __init__(self, name: str, config: DecoderConfig, size: int) -> None:
        self.gate = linear(f"{name}.per_layer_input_gate", config.hidden_size, size)
        self.down = linear(f"{name}.per_layer_projection", size, config.hidden_size)
        self.activation = config.activation

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.down(ops.gate(self.gate(x), step.layer_input, self.activation))


class ExpertsBesideMLP(MixtureOfExperts):
    """Both have a norm before and after, and the router has one of its own."""

    def __init__(self, name: str, config: DecoderConfig, experts: ExpertsConfig, mlp: Layer) -> None:
        super().__init__(name, config, experts)
        self.mlp, self.epsilon = mlp, config.norm_epsilon
        self.before = [RMSNorm(f"{name}.pre_feedforward_layernorm{ending}", config) for ending in ("", "_2")]
        self.after = [RMSNorm(f"{name}.post_feedforward_layernorm{ending}", config) for ending in ("_1", "_2")]
        self.router_norm = Weight(f"{name}.router.scale", (self.width,), "vector")
        self.scales = Weight(f"{name}.router.per_expert_scale", (experts.count,), "vector")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        dense = self.after[0](self.mlp(self.before[0](x), step))
        logits = ops.scale(self.router(ops.rms_norm(x, self.router_norm, self.epsilon)), self.width**-0.5)
        routing = ops.scale_shares(self.route(logits), self.scales)
        return ops.add(dense, self.after[1](self.run(self.before[1](x), routing)))


class Scaled:
    def __init__(self, name: str) -> None:
        self.factor = Weight(name, (1,), "vector")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return ops.elementwise(lambda x, factor: x * factor, x, self.factor)


class Gemma4(Gemma2):
    """Full layers have heads of their own size, and the last layers may read the caches of earlier ones."""

    defaults = {
        **Gemma2.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "final_logit_softcapping": None,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
    }
    skipped_tensors = r"self_attn\.[kv]_(proj|norm)\."
    """Those that a checkpoint has in the layers that share a cache."""

    def __init__(self, fields: ConfigFields) -> None:
        super().__init__(text_half(fields, tied=True) if "text_config" in fields else fields)
        self.first_shared = self.config.layers - self.fields.count("num_kv_shared_layers", 0, least=0)
        self.input_size = self.fields.count("hidden_size_per_layer_input", 0, least=0)

    def read_config(self) -> DecoderConfig:
        return replace(super().read_config(), norm_offset=0.0, mlp_bias=False)

    def is_causal(self) -> bool:
        return self.fields.choice("use_bidirectional_attention", ("all", "vision"), "vision") == "vision"

    def slides(self, layer: int) -> bool:
        # transformers makes the last layer a full one, whatever the config says.
        return self.has_type(layer, "sliding_attention", (layer + 1) % 6 > 0) and layer < self.config.layers - 1

    def heads_of(self, layer: int) -> ConfigFields:
        """Return the config with a layer's own `head_dim` and `num_key_value_heads`."""
        fields = self.fields
        if "per_layer_config" in fields:
            listed = fields.section("per_layer_config")
            own = listed.section(next((key for key in listed.values if key.lstrip("0") == str(layer or "")), ""))
            if others := own.without("head_dim", "num_key_value_heads").values:
                raise own.refuse(next(iter(others)), "the same in every layer")
            return fields.with_values(own.values)
        if self.slides(layer):
            return fields
        sizes = {"head_dim": fields.count("global_head_dim", 512)}
        if fields.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in fields:
            sizes["num_key_value_heads"] = fields.count("num_global_key_value_heads")
        return fields.with_values(sizes)

    def read_rope(self, head_size: int, kind: str = "full_attention") -> Rope:
        parameters, full = self.rope_parameters_of(kind), kind == "full_attention"
        if full and "rope_parameters" not in self.fields:
            parameters = parameters.with_defaults({"rope_type": "proportional", "partial_rotary_factor": 0.25})
        return read_rope(self.fields, parameters, head_size, 1e6 if full else 1e4)

    def attention_config(self, layer: int) -> AttentionConfig:
        fields, slides = self.heads_of(layer), self.slides(layer)
        config = self.read_heads(fields)
        return replace(
            config,
            rope=self.read_rope(config.head_size, "sliding_attention" if slides else "full_attention"),
            window=fields.count("sliding_window") if slides else None,
            scale=1.0,
            qk_norm=True,
            value_norm=True,
            values_from_keys=fields.flag("attention_k_eq_v", False) and not slides and layer < self.first_shared,
            kv_layer=self.kv_layer(layer),
        )

    def kv_layer(self, layer: int) -> int | None:
        """A shared layer reads the cache of the last one of its type that is not."""
        if layer < self.first_shared:
            return None
        alike = [other for other in range(self.first_shared) if self.slides(other) == self.slides(layer)]
        if not alike:
            raise self.fields.refuse("num_kv_shared_layers", "a layer of each type before those that share")
        if self.heads_of(alike[-1]).values != self.heads_of(layer).values:
            raise self.fields.refuse("per_layer_config", "the same heads in layers that share a cache")
        return alike[-1]

    def mlp(self, name: str, layer: int) -> Layer:
        wide = self.fields.flag("use_double_wide_mlp", False) and layer >= self.first_shared
        return GatedMLP(f"{name}.mlp", replace(self.config, intermediate_size=self.config.intermediate_size << wide))

    def feed_forward(self, name: str, layer: int) -> Layer:
        if not self.fields.flag("enable_moe_block", False):
            return super().feed_forward(name, layer)
        experts = self.read_experts("moe_intermediate_size", renormalize=True, chosen_field="top_k_experts")
        both = ExpertsBesideMLP(name, self.config, replace(experts, router_name="router.proj"), self.mlp(name, layer))
        return Residual(None, both, self.norm(name, "post_feedforward"))

    def block(self, name: str, layer: int) -> Layer:
        layers = [super().block(name, layer)]
        if self.input_size:
            norm = RMSNorm(f"{name}.post_per_layer_input_norm", self.config)
            layers.append(Residual(None, LayerEmbeddingMLP(name, self.config, self.input_size), norm))
        return Block(*layers, Scaled(f"{name}.layer_scalar"))

    def decoder(self) -> Decoder:
        if not self.input_size:
            return super().decoder()
        rows = self.fields.count("vocab_size_per_layer_input", least=self.config.vocab_size)
        return replace(super().decoder(), layer_inputs=LayerEmbeddings(self.config, rows, self.input_size))


class Gemma4Unified(Gemma4):
    """It has neither experts nor inputs for each layer."""

    defaults = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }


class Gemma4GGUF(GGUFForm):
    model_type = "gemma4_text"
    names = {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_proj.weight": "ffn_gate_exps.weight",
        "experts.up_proj.weight": "ffn_up_exps.weight",
        "experts.down_proj.weight": "ffn_down_exps.weight",
    }

    def key_shape(self) -> tuple[int, int]:
        """Those of the last layer, which is a full one."""
        return self.sizes("attention.head_count_kv")[-1], self.keys.count("attention.key_length")

    def sizes(self, key: str) -> list[int]:
        # The number of layers has not been checked against the tensors yet.
        return list(map(int, self.keys.per_layer(key, min(self.layers, 1 << 12))))

    @property
    def first_shared(self) -> int:
        return self.layers - self.keys.count("attention.shared_kv_layers", 0, least=0)

    def mlp_size(self) -> int:
        return self.sizes("feed_forward_length")[0]

    def rope(self, default_base: float = 1e6) -> Config:
        size = self.keys.count("attention.key_length_swa")
        if self.keys.count("rope.dimension_count_swa", size) != size:
            raise self.keys.refuse("rope.dimension_count_swa", f"the head size of {size}")
        local = {"rope_type": "default", "rope_theta": self.keys.number("rope.freq_base_swa", 1e4)}
        return {"full_attention": super().rope(default_base), "sliding_attention": local}

    def config(self) -> Config:
        keys, slides = self.keys, self.sliding_layers(6)
        heads = [
            {"head_dim": keys.count("attention.key_length_swa") if local else self.head_size, "num_key_value_heads": kv}
            for local, kv in zip(slides, self.sizes("attention.head_count_kv"), strict=False)
        ]
        full = next((layer for layer, local in enumerate(slides) if not local), 0)
        config = super().config() | {
            "hidden_activation": "gelu_pytorch_tanh",
            **self.windows(6),
            **heads[0],
            "per_layer_config": {str(layer): each for layer, each in enumerate(heads) if each != heads[0]},
            "attention_k_eq_v": not any(f"blk.{full}.attn_{part}.weight" in self.tensors for part in ("v", "qkv")),
            "num_kv_shared_layers": self.layers - self.first_shared,
            "use_double_wide_mlp": self.sizes("feed_forward_length")[-1] != self.mlp_size(),
            "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0, zero=True) or None,
            "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0, least=0),
        }
        if config["hidden_size_per_layer_input"]:
            config["vocab_size_per_layer_input"] = self.tensors.rows("per_layer_token_embd.weight")
        if self.experts:
            config |= {
                "enable_moe_block": True,
                "num_experts": self.experts,
                "top_k_experts": keys.count("expert_used_count"),
                "moe_intermediate_size": keys.count("expert_feed_forward_length"),
            }
        return config

    def restore(self, name: str, values: Vector) -> Vector:
        # In NVFP4, these have gone into the scales of the matrices, which have the same name in the file.
        layer = re.fullmatch(r"model\.layers\.(\d+)\.router\.per_expert_scale", name)
        folded = layer and any(f"blk.{layer[1]}.ffn_{part}_exps.scale" in self.tensors for part in ("up", "gate_up"))
        return np.ones_like(values) if folded else values

    def is_spare(self, name: str) -> bool:
        """Checkpoints have had projections of keys and values in the layers that share them too."""
        layer = re.match(r"blk\.(\d+)\.attn_(k|v|k_norm)\.", name)
        return layer is not None and int(layer[1]) >= self.first_shared


FAMILIES = {
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4Unified,
}
GGUF_FORMS = {"gemma4": Gemma4GGUF}
