"""Granite: dense, with experts, and with Mamba-2 layers."""

from dataclasses import replace

from precast.models import ops
from precast.models.families.llama import Llama
from precast.models.gguf import Config
from precast.models.gguf_hybrids import HybridGGUF, MambaGGUF
from precast.models.layers.attention import AttentionConfig
from precast.models.layers.basic import DecoderConfig, Linear, RMSNorm, linear
from precast.models.layers.caches import Step
from precast.models.layers.decoder import Block, Layer, Residual
from precast.models.layers.mamba import Mamba2, MambaConfig, read_time_step_limits
from precast.models.layers.mlp import ExpertsConfig, GatedMLP, MixtureOfExperts, Stack
from precast.models.ops import Tensor
from precast.models.rope import Rope

_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")
"""The published name of each kind of layer, and transformers' own."""


class SharedMLP(GatedMLP):
    """Its first two matrices are stored as one."""

    def __init__(self, name: str, config: DecoderConfig) -> None:
        super().__init__(name, config)
        self.down = linear(f"{name}.output_linear", config.intermediate_size, config.hidden_size)

    def projections(self, name: str, config: DecoderConfig) -> list[Linear]:
        size, whole = config.intermediate_size, f"{name}.input_linear.weight"
        parts = enumerate(super().projections(name, config))
        return [Linear(replace(part.matrix, part_of=(whole, at * size, 2 * size))) for at, part in parts]


class GraniteExperts(MixtureOfExperts):
    """Experts that are stored in two tensors, perhaps beside an MLP that every token runs."""

    def __init__(self, name: str, config: DecoderConfig, experts: ExpertsConfig, shared: SharedMLP | None) -> None:
        super().__init__(name, config, replace(experts, router_name="router.layer"))
        self.shared = shared

    def stack(self, name: str, matrix: str, shape: tuple[int, int], whole: str, part: int, parts: int) -> Stack:
        stack, rows = super().stack(name, matrix, shape, whole, part, parts), shape[0]
        whole = f"{name.removesuffix('.experts')}.{'input' if parts > 1 else 'output'}_linear.weight"
        return replace(stack, matrices=replace(stack.matrices, part_of=(whole, part * rows, parts * rows)))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        routed = super().__call__(x, step)
        return ops.add(routed, self.shared(x, step)) if self.shared else routed


class Granite(Llama):
    """Llama with a multiplier on the embedding, the attention scores, each branch and the logits."""

    skipped_fields = "init_method"

    def read_config(self) -> DecoderConfig:
        return replace(
            super().read_config(),
            embedding_scale=self.fields.number("embedding_multiplier", 1.0),
            logit_scale=1 / self.fields.number("logits_scaling", 1.0),
        )

    def has_rope(self) -> bool:
        return self.fields.choice("position_embedding_type", ("rope", "nope"), "rope") == "rope"

    def read_rope(self, head_size: int) -> Rope:
        return (
            super().read_rope(head_size) if self.has_rope() else Rope((), self.fields.count("max_position_embeddings"))
        )

    def attention_config(self, layer: int) -> AttentionConfig:
        rope, scale = self.config.rope if self.has_rope() else None, self.fields.number("attention_multiplier", 1.0)
        return replace(super().attention_config(layer), rope=rope, scale=scale)

    def block(self, name: str, layer: int) -> Layer:
        config, scale = self.config, self.fields.number("residual_multiplier", 1.0)
        return Block(
            Residual(RMSNorm(f"{name}.input_layernorm", config), self.attention(name, layer), scale=scale),
            Residual(RMSNorm(f"{name}.post_attention_layernorm", config), self.mlp(name, layer), scale=scale),
        )


class GraniteMoe(Granite):
    """Experts in every layer, an MLP that every token runs, or both."""

    defaults = {**Granite.defaults, "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 0}

    def read_config(self) -> DecoderConfig:
        return replace(super().read_config(), mlp_bias=False)

    def mlp(self, name: str, layer: int) -> Layer:
        has_experts = self.fields.count("num_local_experts", least=0) > 0
        size = self.fields.count("shared_intermediate_size", least=int(not has_experts))
        shared = SharedMLP(f"{name}.shared_mlp", replace(self.config, intermediate_size=size))
        if not has_experts:
            return shared
        experts = self.read_experts("intermediate_size", renormalize=True)
        return GraniteExperts(f"{name}.block_sparse_moe", self.config, experts, shared if size else None)


class GraniteHybrid(GraniteMoe):
    """Mamba-2 in some layers, and no RoPE unless the config asks for it."""

    defaults = {
        **GraniteMoe.defaults,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_head": "auto",
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    }
    skipped_fields = "init_method|mamba_chunk_size|normalization_function|rope_theta|rope_parameters"

    def has_rope(self) -> bool:
        return "position_embedding_type" in self.fields and super().has_rope()

    def attention(self, name: str, layer: int) -> Layer:
        field = self.fields.first_of("layers_block_type", "layer_types")
        kinds = self.fields.choices(field, (*_MAMBA, *_ATTENTION), self.config.layers)
        if all(kind in _MAMBA for kind in kinds):
            raise self.fields.refuse(field, "at least one layer of attention")
        if kinds[layer] in _ATTENTION:
            return super().attention(name, layer)
        return Mamba2(f"{name}.mamba", self.config, self.mamba_config(), layer)

    def mamba_config(self) -> MambaConfig:
        fields = self.fields
        fields.choice("hidden_act", ("silu", "swish"), "silu")
        if fields.flag("mamba_proj_bias", False):
            raise fields.refuse("mamba_proj_bias", "false")
        heads, groups = fields.count("mamba_n_heads"), fields.count("mamba_n_groups")
        if heads % groups:
            raise fields.refuse("mamba_n_groups", f"a divisor of the {heads} heads")
        if (inner := fields.count("mamba_expand") * self.config.hidden_size) % heads:
            raise fields.refuse("mamba_n_heads", f"a divisor of the inner size of {inner}")
        if fields.values["mamba_d_head"] not in ("auto", inner // heads):
            raise fields.refuse("mamba_d_head", f"{inner // heads}, which is the inner size over the heads")
        return MambaConfig(
            heads=heads,
            head_size=inner // heads,
            groups=groups,
            state_size=fields.count("mamba_d_state"),
            taps=fields.count("mamba_d_conv", least=2),
            convolution_bias=fields.flag("mamba_conv_bias", False),
            time_step_limits=read_time_step_limits(fields, "time_step_limit"),
        )


class GraniteGGUF(HybridGGUF):
    """Also Granite 4 with no Mamba-2 layer and no experts."""

    model_type = "granite"
    permutes_heads = True

    def config(self) -> Config:
        keys = self.keys
        return super().config() | {
            "attention_bias": any(f"blk.{layer}.attn_output.bias" in self.tensors for layer in range(self.layers)),
            "mlp_bias": "blk.0.ffn_up.bias" in self.tensors,
            "embedding_multiplier": keys.number("embedding_scale", 0, zero=True) or 1.0,
            "attention_multiplier": keys.number("attention.scale", 0, zero=True) or self.head_size**-0.5,
            "residual_multiplier": keys.number("residual_scale", 0, zero=True) or 1.0,
            "logits_scaling": keys.number("logit_scale", 0, zero=True) or 1.0,
            # llama.cpp takes this key as Granite's switch for RoPE.
            "position_embedding_type": "rope" if keys.flag("rope.scaling.finetuned", True) else "nope",
        }


class GraniteMoeGGUF(GraniteGGUF):
    model_type = "granitemoeshared"

    def name_in_layer(self, name: str, layer: int) -> str | None:
        sides = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "output_linear": "down"}
        match name.split("."):
            case ["block_sparse_moe", "experts", matrix, "weight"]:
                return f"ffn_{sides[matrix]}_exps.weight"
            case ["shared_mlp", matrix, "weight"] if matrix in sides:
                return f"ffn_{sides[matrix]}{'_shexp' if self.experts else ''}.weight"
        return super().name_in_layer(name, layer)

    def config(self) -> Config:
        return super().config() | {
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.keys.count("expert_used_count") if self.experts else 0,
            "shared_intermediate_size": self.keys.count("expert_shared_feed_forward_length", 0, least=0),
        }


class GraniteHybridGGUF(GraniteMoeGGUF, MambaGGUF):
    model_type = "granitemoehybrid"

    def config(self) -> Config:
        sizes = self.mamba_config()
        if (inner := sizes.heads * sizes.head_size) % self.width:
            raise self.keys.refuse("ssm.inner_size", f"a multiple of the width of {self.width}")
        return super().config() | {
            "layer_types": ["attention" if attends else "mamba" for attends in self.attending],
            "mamba_n_heads": sizes.heads,
            "mamba_n_groups": sizes.groups,
            "mamba_d_state": sizes.state_size,
            "mamba_d_conv": sizes.taps,
            "mamba_expand": inner // self.width,
            "mamba_conv_bias": sizes.convolution_bias,
        }


FAMILIES = {
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoeshared": GraniteMoe,
    "granitemoehybrid": GraniteHybrid,
}
GGUF_FORMS = {"granite": GraniteGGUF, "granitemoe": GraniteMoeGGUF, "granitehybrid": GraniteHybridGGUF}
