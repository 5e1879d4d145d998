"""Multi-head latent attention, which caches one small vector a token for all of its heads."""

import math
from dataclasses import dataclass, replace

from precast.models import ops
from precast.models.config import ConfigFields
from precast.models.layers.basic import DecoderConfig, Linear, RMSNorm, linear
from precast.models.layers.caches import Cache, Pages, Step
from precast.models.ops import Columns, Tensor, Weight
from precast.models.rope import rope_parameters, type_field


@dataclass(frozen=True, kw_only=True)
class LatentConfig:
    heads: int
    rank: int
    query_rank: int | None
    nope_size: int
    """The dimensions of a query head that have no RoPE, and so meet the latent."""
    rope_size: int
    value_size: int
    interleaved: bool
    """Whether RoPE pairs dimensions with their neighbours, rather than with those half way along."""
    scale: float
    bias: bool

    @staticmethod
    def read(fields: ConfigFields) -> "LatentConfig":
        nope_size, rope_size = fields.count("qk_nope_head_dim"), fields.count("qk_rope_head_dim")
        parameters, scale = rope_parameters(fields), (nope_size + rope_size) ** -0.5
        weight = parameters.number("mscale_all_dim", 0, zero=True)
        if weight and parameters.values.get(type_field(parameters), "default") != "default":
            scale *= (1 + 0.1 * weight * math.log(max(parameters.number("factor"), 1))) ** 2
        return LatentConfig(
            heads=fields.count("num_attention_heads"),
            rank=fields.count("kv_lora_rank"),
            query_rank=fields.count("q_lora_rank") if "q_lora_rank" in fields else None,
            nope_size=nope_size,
            rope_size=rope_size,
            value_size=fields.count("v_head_dim"),
            interleaved=fields.flag("rope_interleave", True),
            scale=scale,
            bias=fields.flag("attention_bias", False),
        )


class LatentAttention:
    """Keys and values are never spelled out. Queries are taken into the latent's space, and the results out of it."""

    def __init__(self, name: str, config: DecoderConfig, sizes: LatentConfig, layer: int) -> None:
        width, heads, bias = config.hidden_size, sizes.heads, sizes.bias
        # transformers gives these two norms their default epsilon, whatever the config says.
        inner = replace(config, norm_epsilon=1e-6)
        query_width = heads * (sizes.nope_size + sizes.rope_size)
        self.query: list[Linear | RMSNorm] = [linear(f"{name}.q_proj", width, query_width)]
        if sizes.query_rank:
            self.query = [
                linear(f"{name}.q_a_proj", width, sizes.query_rank, bias),
                RMSNorm(f"{name}.q_a_layernorm", inner, sizes.query_rank),
                linear(f"{name}.q_b_proj", sizes.query_rank, query_width),
            ]
        self.compress = linear(f"{name}.kv_a_proj_with_mqa", width, sizes.rank + sizes.rope_size, bias)
        self.norm = RMSNorm(f"{name}.kv_a_layernorm", inner, sizes.rank)
        whole, rows = f"{name}.kv_b_proj.weight", sizes.nope_size + sizes.value_size
        self.into_latent = Weight(
            f"{name}.k_b_proj.*.weight",
            (heads, sizes.rank, sizes.nope_size),
            "matrix",
            part_of=(whole, 0, rows),
            transposed=True,
        )
        self.from_latent = Weight(
            f"{name}.v_b_proj.*.weight",
            (heads, sizes.value_size, sizes.rank),
            "matrix",
            part_of=(whole, sizes.nope_size, rows),
        )
        self.output = linear(f"{name}.o_proj", heads * sizes.value_size, width, bias)
        self.sizes, self.rope, self.key_size = sizes, config.rope, sizes.rope_size + sizes.rank
        # There is one key head: the RoPE dimensions, and then the latent.
        self.cache = Cache(layer, Pages(heads=1, head_size=self.key_size, rope=self.rope, latent=sizes.rank))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.output(self.attend(x, step))

    def attend(self, x: Tensor, step: Step) -> Tensor:
        sizes = self.sizes
        compressed, queries = self.compress(x), x
        for stage in self.query:
            queries = stage(queries)
        latents = self.norm(ops.arrange(1, Columns(compressed, sizes.rank)))
        keys = ops.arrange(1, *self._rope_columns(compressed, sizes.rank), Columns(latents, sizes.rank))
        absorbed = self._by_head(queries, self.into_latent, step)
        queries = ops.arrange(sizes.heads, *self._rope_columns(queries, sizes.nope_size), absorbed)
        queries, keys = (step.rotate(side, self.rope, self.key_size) for side in (queries, keys))
        mixed = step.attend_latent(self.cache, queries, keys, width=sizes.heads * sizes.rank, scale=sizes.scale)
        return ops.arrange(sizes.heads, self._by_head(mixed, self.from_latent, step))

    def _rope_columns(self, x: Tensor, first: int) -> list[Columns]:
        """Select the RoPE dimensions, in the order that `ops.rope` pairs them."""
        if not self.sizes.interleaved:
            return [Columns(x, self.sizes.rope_size, first)]
        return [Columns(x, self.sizes.rope_size // 2, first + odd, stride=2) for odd in (0, 1)]

    def _by_head(self, x: Tensor, matrices: Weight, step: Step) -> Columns:
        """Multiply the first columns of each head by a matrix of its own."""
        heads, outputs, inputs = matrices.shape
        slots = ops.arrange(heads, Columns(x, inputs), Columns(None, ops.slot_width(inputs) - inputs))
        return Columns(ops.experts(slots, step.head_plan(heads), matrices, shared_input=False), outputs)
