"""LFM2, LFM2-MoE and LFM3, in which gated short convolutions take the place of most attention."""

from dataclasses import replace

from precast.models import ops
from precast.models.config import ConfigFields
from precast.models.families.deepseek import GroupedExperts
from precast.models.families.llama import Llama
from precast.models.gguf import Config
from precast.models.gguf_hybrids import HybridGGUF
from precast.models.layers.attention import Attention, AttentionConfig
from precast.models.layers.basic import DecoderConfig, Linear, RMSNorm, exact_linear, linear, stacked_linears
from precast.models.layers.caches import Cache, State, Step
from precast.models.layers.decoder import Block, Decoder, Layer, Residual
from precast.models.layers.mlp import GatedMLP
from precast.models.layers.states import Convolution, state_slots
from precast.models.ops import Tensor
from precast.models.rope import Rope, read_rope

_SPELLINGS = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size", "norm_eps": "rms_norm_eps"}
"""LFM's name for a field. It wins over Llama's, as it does in transformers."""

_SIGMOID = 2
"""A value of `expert_gating_func` in GGUF."""


class GatedConvolution:
    """A short convolution with no activation, between two gates."""

    def __init__(self, name: str, width: int, taps: int, layer: int) -> None:
        self.before, self.after, self.values = stacked_linears(f"{name}.in_proj", width, [width] * 3)
        self.convolution = Convolution(f"{name}.conv", width, taps, activation=None)
        self.output = linear(f"{name}.out_proj", width, width)
        self.cache = Cache(layer, State((("history", self.convolution.history),)))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        gated, after = ops.elementwise(lambda x, y: x * y, self.before(x), self.values(x)), self.after(x)
        convolved = self.convolution(gated, state_slots(step, self.cache, "history"))
        return self.output(ops.elementwise(lambda x, y: x * y, after, convolved))


class NumberedMLP(GatedMLP):
    """Its matrices are named w1, w3 and w2."""

    def __init__(self, name: str, config: DecoderConfig) -> None:
        super().__init__(name, config)
        self.down = linear(f"{name}.w2", config.intermediate_size, config.hidden_size)

    def projections(self, name: str, config: DecoderConfig) -> list[Linear]:
        return [linear(f"{name}.{matrix}", config.hidden_size, config.intermediate_size) for matrix in ("w1", "w3")]


class Lfm2Attention(Attention):
    """Attention with normalized queries and keys, under other names."""

    def __init__(self, name: str, decoder: DecoderConfig, config: AttentionConfig, layer: int) -> None:
        super().__init__(name, decoder, replace(config, qk_norm=True), layer)
        self.norms = [RMSNorm(f"{name}.{side}_layernorm", decoder, config.head_size) for side in "qk"]
        self.output = linear(f"{name}.out_proj", config.heads * config.head_size, decoder.hidden_size)


class HeadGatedAttention(Attention):
    """Each head's output has a gate."""

    def __init__(self, name: str, decoder: DecoderConfig, config: AttentionConfig, layer: int) -> None:
        super().__init__(name, decoder, config, layer)
        gate = exact_linear(f"{name}.gate_proj", decoder.hidden_size, config.heads).matrix
        # The published name is the first, and transformers' own the second.
        self.gate = Linear(replace(gate, part_of=(f"{name}.g_proj.weight", 0, config.heads)))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        values = self.attend([projection(x) for projection in self.inputs], step)
        return self.output(ops.sigmoid_gate(self.gate(x), values))


class Lfm2(Llama):
    defaults = {
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_ffn_dim_multiplier": 1.0,
    }
    skipped_fields = r"block_\w+|conv_(dim|dim_out|use_xavier_init)|num_heads|use_pos_enc"
    layer_kinds: tuple[str, ...] = ("conv", "full_attention")

    def __init__(self, fields: ConfigFields) -> None:
        respelled = {name: fields.values[own] for own, name in _SPELLINGS.items() if own in fields}
        super().__init__(fields.with_values(respelled))
        if self.fields.flag("conv_bias", False):
            raise self.fields.refuse("conv_bias", "false")
        self.kinds = self.default_kinds()
        if "layer_types" in self.fields:
            self.kinds = self.fields.choices("layer_types", self.layer_kinds, self.config.layers)
        if set(self.kinds) == {"conv"}:
            raise self.fields.refuse(self.fields.first_of("full_attn_idxs", "layer_types"), "a layer of attention")

    def default_kinds(self) -> list[str]:
        layers = range(self.config.layers)
        attending = self.fields.indices("full_attn_idxs") if "full_attn_idxs" in self.fields else layers
        return ["full_attention" if layer in attending else "conv" for layer in layers]

    def read_config(self) -> DecoderConfig:
        self.fields.choice("hidden_act", ("silu", "swish"), "silu")
        return replace(super().read_config(), intermediate_size=self.mlp_size(), mlp_bias=False)

    def mlp_size(self) -> int:
        fields, size = self.fields, self.fields.count("intermediate_size")
        if not fields.flag("block_auto_adjust_ff_dim", True):
            return size
        size, multiple = int(2 * size / 3), fields.count("block_multiple_of", 256)
        if "block_ffn_dim_multiplier" in fields:
            size = -(-int(fields.number("block_ffn_dim_multiplier") * size) // multiple) * multiple
        if not 0 < size < 2**31:
            raise fields.refuse("intermediate_size", f"a size that is not adjusted to {size}")
        return size

    def attention(self, name: str, layer: int) -> Layer:
        config = replace(self.attention_config(layer), qkv_bias=False, output_bias=False)
        return Lfm2Attention(f"{name}.self_attn", self.config, config, layer)

    def mlp(self, name: str, layer: int) -> Layer:
        return NumberedMLP(f"{name}.feed_forward", self.config)

    def post_norm(self, name: str) -> RMSNorm | None:
        return None

    def block(self, name: str, layer: int) -> Layer:
        config, taps = self.config, self.fields.count("conv_L_cache", least=2)
        convolves = self.kinds[layer] == "conv"
        mixer = GatedConvolution(f"{name}.conv", config.hidden_size, taps, layer) if convolves else None
        branches = {"operator": mixer or self.attention(name, layer), "ffn": self.mlp(name, layer)}
        return Block(
            *(
                Residual(RMSNorm(f"{name}.{role}_norm", config), branch, self.post_norm(f"{name}.post_{role}_norm"))
                for role, branch in branches.items()
            )
        )

    def decoder(self) -> Decoder:
        return replace(super().decoder(), norm=RMSNorm("model.embedding_norm", self.config))


class Lfm2Moe(Lfm2):
    """Experts chosen by sigmoid, in all but the first layers."""

    defaults = {
        **Lfm2.defaults,
        "num_dense_layers": 2,
        "moe_intermediate_size": 1792,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.0,
    }

    def mlp_size(self) -> int:
        return self.fields.count("intermediate_size")

    def mlp(self, name: str, layer: int) -> Layer:
        fields = self.fields
        if layer < fields.count("num_dense_layers", least=0):
            return super().mlp(name, layer)
        if not fields.flag("use_expert_bias", True):
            raise fields.refuse("use_expert_bias", "true")
        experts = self.read_experts("moe_intermediate_size", fields.flag("norm_topk_prob", True))
        ungrouped = fields.with_values({"n_group": 1, "topk_group": 1, "n_shared_experts": 0})
        name, experts = f"{name}.feed_forward", replace(experts, names=("w1", "w3", "w2"))
        mixture = GroupedExperts(name, self.config, experts, ungrouped, "expert_bias", shared_limit=0.0)
        mixture.bias = replace(mixture.bias, name=f"{name}.expert_bias")
        return mixture


class Lfm3(Lfm2):
    """Sliding layers with a RoPE of their own, gated attention, and a norm after each branch."""

    defaults = {
        **Lfm2.defaults,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
    }
    layer_kinds = (*Lfm2.layer_kinds, "sliding_attention")

    def default_kinds(self) -> list[str]:
        period = ("sliding_attention", "conv", "full_attention", "conv")
        return [period[layer % 4] if layer else "conv" for layer in range(self.config.layers)]

    def mlp_size(self) -> int:
        return self.fields.count("intermediate_size")

    def read_rope(self, head_size: int, kind: str = "full_attention") -> Rope:
        fields = self.fields
        if "rope_scaling" in fields:
            raise fields.refuse("rope_scaling", "rope_parameters for each kind of layer in its place")
        if "rope_parameters" not in fields:
            full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
            kinds = {"full_attention": full, "sliding_attention": {"rope_theta": 1e4}}
            fields = fields.with_values({"rope_parameters": kinds})
        parameters = fields.section("rope_parameters")
        if kind not in parameters:
            raise parameters.refuse(kind, "the RoPE of those layers")
        return read_rope(fields, parameters.section(kind), head_size, fields.number("rope_theta"))

    def slides(self, layer: int) -> bool:
        return self.kinds[layer] == "sliding_attention"

    def attention(self, name: str, layer: int) -> Layer:
        rope = self.read_rope(self.head_size(), self.kinds[layer])
        config = replace(self.attention_config(layer), rope=rope, qk_norm=True)
        kind = HeadGatedAttention if self.fields.flag("use_attention_gate", True) else Attention
        return kind(f"{name}.self_attn", self.config, config, layer)

    def post_norm(self, name: str) -> RMSNorm | None:
        return RMSNorm(name, self.config) if self.fields.flag("use_sandwich_norm", True) else None


class Lfm2GGUF(HybridGGUF):
    model_type = "lfm2"

    def layer_types(self) -> list[str]:
        if self.keys.count("attention.sliding_window", 0, least=0):
            raise self.keys.refuse("attention.sliding_window", "0")
        return ["full_attention" if attends else "conv" for attends in self.attending]

    def config(self) -> Config:
        return super().config() | {
            "layer_types": self.layer_types(),
            "conv_L_cache": self.keys.count("shortconv.l_cache", least=2),
            "block_auto_adjust_ff_dim": False,
        }


class Lfm2MoeGGUF(Lfm2GGUF):
    model_type = "lfm2_moe"
    names = {
        "feed_forward.expert_bias": "exp_probs_b.bias",
        "feed_forward.experts.w1.weight": "ffn_gate_exps.weight",
        "feed_forward.experts.w3.weight": "ffn_up_exps.weight",
        "feed_forward.experts.w2.weight": "ffn_down_exps.weight",
    }

    def config(self) -> Config:
        keys = self.keys
        if keys.count("expert_gating_func", least=0) != _SIGMOID:
            raise keys.refuse("expert_gating_func", f"{_SIGMOID}, which is routing by sigmoid")
        return super().config() | {
            "num_dense_layers": keys.count("leading_dense_block_count", 0, least=0),
            "num_experts": self.experts,
            "num_experts_per_tok": keys.count("expert_used_count"),
            "moe_intermediate_size": keys.count("expert_feed_forward_length"),
            "routed_scaling_factor": keys.number("expert_weights_scale", 0, zero=True) or 1.0,
        }


class Lfm3GGUF(Lfm2GGUF):
    model_type = "lfm3"
    names_like = "lfm2"
    names = {
        "self_attn.gate_proj.weight": "attn_gate.weight",
        "post_operator_norm.weight": "post_attention_norm.weight",
        "post_ffn_norm.weight": "post_ffw_norm.weight",
    }

    def tensor_name(self, name: str) -> str | None:
        return "output_norm.weight" if name == "model.embedding_norm.weight" else super().tensor_name(name)

    def layer_types(self) -> list[str]:
        sliding = self.keys.per_layer("attention.sliding_window_pattern", self.layers)
        kinds = ("sliding_attention" if slides else "full_attention" for slides in sliding)
        return [kind if attends else "conv" for kind, attends in zip(kinds, self.attending, strict=True)]

    def config(self) -> Config:
        config, sliding = super().config(), {"rope_theta": self.keys.number("rope.freq_base_swa")}
        return config | {
            "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": sliding},
            "sliding_window": self.keys.count("attention.sliding_window"),
            "use_sandwich_norm": "blk.0.post_ffw_norm.weight" in self.tensors,
            "use_attention_gate": f"blk.{self.attending.index(True)}.attn_gate.weight" in self.tensors,
        }


FAMILIES = {"lfm2": Lfm2, "lfm2_moe": Lfm2Moe, "lfm3": Lfm3}
GGUF_FORMS = {"lfm2": Lfm2GGUF, "lfm2moe": Lfm2MoeGGUF, "lfm3": Lfm3GGUF}
