"""Nemotron-H, each of whose layers is one branch: Mamba-2, attention with no RoPE, an MLP, or experts."""

from dataclasses import replace

from precast.models import ops
from precast.models.config import ConfigFields
from precast.models.families.deepseek import GroupedExperts
from precast.models.families.llama import Llama
from precast.models.gguf import Config
from precast.models.gguf_hybrids import MambaGGUF
from precast.models.layers.attention import Attention
from precast.models.layers.basic import DecoderConfig, RMSNorm, exact_linear, linear
from precast.models.layers.caches import Step
from precast.models.layers.decoder import Decoder, Layer, Residual
from precast.models.layers.mamba import Mamba2, MambaConfig, read_time_step_limits
from precast.models.layers.mlp import MLP, ExpertsConfig
from precast.models.ops import Tensor
from precast.models.rope import Rope

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
"""What stands for each kind of layer in `hybrid_override_pattern`."""

_SPELLINGS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}
"""An older name for a field. It wins over the newer, as it does in transformers."""


class UngatedExperts(GroupedExperts):
    """Experts with no gate, which may work in a narrower latent space, beside an MLP that every token runs."""

    def __init__(self, name: str, config: DecoderConfig, experts: ExpertsConfig, fields: ConfigFields) -> None:
        width, bias = config.hidden_size, config.mlp_bias
        latent = fields.count("moe_latent_size") if "moe_latent_size" in fields else None
        super().__init__(
            name,
            replace(config, hidden_size=latent or width),
            replace(experts, names=("up_proj", "down_proj")),
            fields.with_values({"n_shared_experts": 0}),
            "e_score_correction_bias",
            shared_limit=0.0,
        )
        self.router = exact_linear(f"{name}.gate", width, experts.count)
        self.into_latent = linear(f"{name}.fc1_latent_proj", width, latent, bias) if latent else None
        self.from_latent = linear(f"{name}.fc2_latent_proj", latent, width, bias) if latent else None
        size = fields.count("moe_shared_expert_intermediate_size")
        self.beside = MLP(f"{name}.shared_experts", replace(config, intermediate_size=size))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        routing = self.route(self.router(x))
        routed = self.run(self.into_latent(x) if self.into_latent else x, routing)
        return ops.add(self.from_latent(routed) if self.from_latent else routed, self.beside(x, step))


class NemotronH(Llama):
    defaults = {
        "max_position_embeddings": 4096,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "layer_norm_epsilon": 1e-5,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
    }
    embedding_name = "backbone.embeddings.weight"
    skipped_fields = (
        r"chunk_size|expand|time_step_(min|max|floor|rank)|use_mamba_kernels|mamba_ssm_cache_dtype|num_logits_to_keep"
        r"|rescale_prenorm_residual|residual_in_fp32|(rms_)?norm_eps|rope_theta|partial_rotary_factor|num_hidden_layers"
        r"|n_shared_experts|moe_shared_expert_overlap|mtp_\w+"
    )

    def __init__(self, fields: ConfigFields) -> None:
        respelled = {name: fields.values[older] for older, name in _SPELLINGS.items() if older in fields}
        if "attention_head_dim" in fields and "head_dim" not in fields:
            respelled["head_dim"] = fields.count("attention_head_dim")
        super().__init__(fields.with_values(respelled))

    def read_pattern(self) -> str:
        fields = self.fields
        field = fields.first_of("layer_types", "layers_block_type", "hybrid_override_pattern")
        if isinstance(kinds := fields.values.get(field), list):
            pattern = "".join(_LETTERS[kind] for kind in fields.choices(field, tuple(_LETTERS), len(kinds)))
        else:
            pattern = fields.text(field)
        if "*" not in pattern or not set(pattern) <= set(_LETTERS.values()):
            raise fields.refuse(field, "layers of M, *, - and E, with at least one of attention")
        return pattern

    def read_config(self) -> DecoderConfig:
        fields, self.pattern = self.fields, self.read_pattern()
        fields.choice("mlp_hidden_act", ["relu2"], "relu2")
        fields.choice("mamba_hidden_act", ("silu", "swish"), "silu")
        for field in ("use_bias", "mamba_proj_bias", "attention_bias"):
            if fields.flag(field, False):
                raise fields.refuse(field, "false")
        if "sliding_window" in fields:
            raise fields.refuse("sliding_window", "null")
        self.fields = fields.with_values({"num_hidden_layers": len(self.pattern)})
        return replace(super().read_config(), norm_epsilon=fields.number("layer_norm_epsilon"), activation="relu2")

    def read_rope(self, head_size: int) -> Rope:
        return Rope((), self.fields.count("max_position_embeddings"))

    def mamba_config(self) -> MambaConfig:
        fields = self.fields
        heads, groups = fields.count("mamba_num_heads"), fields.count("n_groups")
        if heads % groups:
            raise fields.refuse("n_groups", f"a divisor of the {heads} heads")
        return MambaConfig(
            heads=heads,
            head_size=fields.count("mamba_head_dim"),
            groups=groups,
            state_size=fields.count("ssm_state_size"),
            taps=fields.count("conv_kernel", least=2),
            convolution_bias=fields.flag("use_conv_bias", False),
            time_step_limits=read_time_step_limits(fields, "time_step_limit"),
        )

    def mixer(self, name: str, layer: int) -> Layer:
        match self.pattern[layer]:
            case "M":
                return Mamba2(name, self.config, self.mamba_config(), layer)
            case "*":
                return Attention(name, self.config, replace(self.attention_config(layer), rope=None), layer)
            case "-":
                return MLP(name, self.config)
        experts = self.read_experts("moe_intermediate_size", self.fields.flag("norm_topk_prob", True))
        return UngatedExperts(name, self.config, experts, self.fields)

    def block(self, name: str, layer: int) -> Layer:
        name = f"backbone.layers.{layer}"
        return Residual(RMSNorm(f"{name}.norm", self.config), self.mixer(f"{name}.mixer", layer))

    def decoder(self) -> Decoder:
        return replace(super().decoder(), norm=RMSNorm("backbone.norm_f", self.config))


class NemotronHGGUF(MambaGGUF):
    model_type = "nemotron_h"
    permutes_heads = True
    names = {
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.experts.up_proj.weight": "ffn_up_exps.weight",
        "mixer.experts.down_proj.weight": "ffn_down_exps.weight",
        "mixer.fc1_latent_proj.weight": "ffn_latent_down.weight",
        "mixer.fc2_latent_proj.weight": "ffn_latent_up.weight",
    }

    def tensor_name(self, name: str) -> str | None:
        return super().tensor_name(name.replace("backbone.layers.", "model.layers."))

    def name_in_layer(self, name: str, layer: int) -> str | None:
        found = self._look_up(f"backbone.layers.0.{name}")
        return found.removeprefix("blk.0.") if found else super().name_in_layer(name, layer)

    def rope(self, default_base: float = 10000.0) -> Config:
        return {}

    def config(self) -> Config:
        keys, sizes, config = self.keys, self.mamba_config(), super().config()
        mlps = keys.per_layer("feed_forward_length", self.layers)
        letters = (
            ("E" if self.experts else "-") if mlp else "*" if attends else "M"
            for mlp, attends in zip(mlps, self.attending, strict=True)
        )
        config |= {
            "hybrid_override_pattern": "".join(letters),
            "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon", config["rms_norm_eps"]),
            "mlp_bias": any(f"blk.{layer}.ffn_up.bias" in self.tensors for layer in range(self.layers)),
            "mamba_num_heads": sizes.heads,
            "mamba_head_dim": sizes.head_size,
            "n_groups": sizes.groups,
            "ssm_state_size": sizes.state_size,
            "conv_kernel": sizes.taps,
            "use_conv_bias": sizes.convolution_bias,
        }
        if not self.experts:
            return config
        groups = keys.count("expert_group_count", 0, least=0) or 1
        return config | {
            "n_routed_experts": self.experts,
            "num_experts_per_tok": keys.count("expert_used_count"),
            "moe_intermediate_size": keys.count("expert_feed_forward_length"),
            "moe_shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
            "moe_latent_size": keys.count("moe_latent_size", 0, least=0) or None,
            "n_group": groups,
            "topk_group": keys.count("expert_group_used_count") if groups > 1 else 1,
            "routed_scaling_factor": keys.number("expert_weights_scale", 0, zero=True) or 1.0,
            "norm_topk_prob": keys.flag("expert_weights_norm", False),
        }


FAMILIES = {"nemotron_h": NemotronH}
GGUF_FORMS = {"nemotron_h": NemotronHGGUF, "nemotron_h_moe": NemotronHGGUF}
