"""DeepSeek-V3."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from precast.models import ops
from precast.models.config import Fields
from precast.models.families.llama import Llama
from precast.models.latent import LatentAttention, LatentConfig
from precast.models.layers import DecoderConfig, ExpertsConfig, GatedMLP, MixtureOfExperts
from precast.models.ops import Tensor, Weight
from precast.models.step import Step


class GroupedExperts(MixtureOfExperts):
    """Experts chosen by sigmoid from the best few groups, beside an MLP that every token runs."""

    def __init__(
        self, name: str, config: DecoderConfig, experts: ExpertsConfig, fields: Fields, bias: str, shared_limit: float
    ) -> None:
        super().__init__(name, config, experts)
        self.bias = Weight(f"{name}.gate.{bias}", (experts.count,), "vector")
        self.groups, self.kept = fields.count("n_group"), fields.count("topk_group")
        self.scale = fields.number("routed_scaling_factor")
        if experts.count % self.groups or (self.kept < self.groups and experts.count < 2 * self.groups):
            raise fields.refuse("n_group", f"a divisor of the {experts.count} experts that leaves two in each group")
        if self.kept > self.groups or self.kept * (experts.count // self.groups) < experts.chosen:
            raise fields.refuse("topk_group", f"enough of the {self.groups} groups to hold {experts.chosen} experts")
        for field in ("scoring_func", "score_function"):
            fields.choice(field, ["sigmoid"], "sigmoid")
        fields.choice("topk_method", ["noaux_tc"], "noaux_tc")
        each = fields.count("moe_shared_expert_intermediate_size", experts.inner_size)
        size = each * fields.count("n_shared_experts", zero=True)
        shared = replace(config, intermediate_size=size)
        self.shared = GatedMLP(f"{name}.shared_experts", shared, shared_limit) if size else None

    def route(self, logits: Tensor) -> ops.Routing:
        choice = self.experts.chosen, self.experts.renormalize
        return ops.route_in_groups(logits, self.bias, *choice, groups=self.groups, kept=self.kept, scale=self.scale)

    def __call__(self, x: Tensor) -> Tensor:
        routed = super().__call__(x)
        return ops.add(routed, self.shared(x)) if self.shared else routed


class DeepseekV3(Llama):
    """Latent attention, and grouped experts in all but the first layers."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }

    def read_config(self) -> DecoderConfig:
        self.latent = LatentConfig.read(self.fields, self.fields.flag("rope_interleave", True))
        # These describe the keys that a latent stands for, and transformers overrides them too.
        self.fields = self.fields.with_values({"head_dim": self.latent.turning_size, "num_key_value_heads": 1})
        return replace(self.latent.apply_to(super().read_config(), self.fields), mlp_bias=False)

    def attention(self, name: str, layer: int) -> Callable[[Tensor, Step], Tensor]:
        return LatentAttention(f"{name}.self_attn", self.config, self.latent, layer)

    def is_dense(self, layer: int) -> bool:
        return layer < self.fields.count("first_k_dense_replace", zero=True)

    def mlp(self, name: str, layer: int) -> Callable[[Tensor], Tensor]:
        if self.is_dense(layer):
            return super().mlp(name, layer)
        experts = self.read_experts("moe_intermediate_size", self.fields.flag("norm_topk_prob", True))
        return self.experts(f"{name}.mlp", experts, layer)

    def experts(self, name: str, experts: ExpertsConfig, layer: int) -> GroupedExperts:
        return GroupedExperts(name, self.config, experts, self.fields, "e_score_correction_bias", shared_limit=0.0)
