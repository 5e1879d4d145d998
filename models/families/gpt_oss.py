"""gpt-oss."""

from dataclasses import replace

from precast.models import ops
from precast.models.families.llama import Llama
from precast.models.gguf import Config, GGUFForm
from precast.models.layers.attention import AttentionConfig
from precast.models.layers.basic import DecoderConfig
from precast.models.layers.decoder import Layer
from precast.models.layers.mlp import ExpertsConfig, MixtureOfExperts, Stack
from precast.models.ops import Tensor, formulas
from precast.models.ops.formulas import Formula
from precast.models.rope import Rope, read_rope, rope_parameters

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class ClampedExperts(MixtureOfExperts):
    """Experts with biases, whose gates and values are stored in alternate rows and are clamped before they meet."""

    def __init__(self, name: str, config: DecoderConfig, experts: ExpertsConfig, slope: float) -> None:
        super().__init__(name, config, experts)
        self.slope = slope

    def stack(self, name: str, matrix: str, shape: tuple[int, int], whole: str, part: int, parts: int) -> Stack:
        plain, place = super().stack(name, matrix, shape, whole, part, parts), (part, parts * shape[0])
        return Stack(
            replace(plain.matrices, part_of=(f"{name}.{whole}", *place), stride=parts, stored_by_column=True),
            plain.biases and replace(plain.biases, part_of=(f"{name}.{whole}_bias", *place), stride=parts),
        )

    def activate(self, *products: Tensor) -> Tensor:
        def gated(gate: Formula, value: Formula) -> Formula:
            gate, value = formulas.at_most(gate, self.experts.limit), formulas.clamp(value, self.experts.limit)
            return gate / (formulas.exp(gate * -self.slope) + 1) * (value + 1)

        return ops.elementwise(gated, *products)


class GptOss(Llama):
    """Attention with sinks, which slides in every other layer, and experts in all."""

    defaults = {
        "max_position_embeddings": 131072,
        "head_dim": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    }
    skipped_fields = "experts_per_token|initial_context_length"

    def read_rope(self, head_size: int) -> Rope:
        parameters = rope_parameters(self.fields)
        stated = parameters or parameters.with_values(_YARN)
        return read_rope(self.fields, stated, head_size, self.fields.number("rope_theta", 1.5e5))

    def slides(self, layer: int) -> bool:
        return self.has_type(layer, "sliding_attention", layer % 2 == 0)

    def attention_config(self, layer: int) -> AttentionConfig:
        return replace(super().attention_config(layer), sinks=True)

    def mlp(self, name: str, layer: int) -> Layer:
        experts, limit = self.read_experts("intermediate_size", renormalize=True), self.fields.number("swiglu_limit", 7)
        experts = replace(experts, router_name="router", bias=True, limit=limit)
        return ClampedExperts(f"{name}.mlp", self.config, experts, self.fields.number("swiglu_alpha", 1.702))


class GptOssGGUF(GGUFForm):
    model_type = "gpt_oss"
    names = {"self_attn.sinks": "attn_sinks.weight"}

    def inner_size(self) -> int:
        return self.keys.count("expert_feed_forward_length")

    def rope(self, default_base: float = 1.5e5) -> Config:
        # The first files do not say that YaRN's ramp is not truncated.
        return super().rope(default_base) | {"truncate": self.keys.flag("rope.scaling.yarn_truncate", False)}

    def config(self) -> Config:
        return super().config() | {
            **self.windows(2),
            "attention_bias": self.qkv_bias,
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.keys.count("expert_used_count"),
        }


FAMILIES = {"gpt_oss": GptOss}
GGUF_FORMS = {"gpt-oss": GptOssGGUF}
