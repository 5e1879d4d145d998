"""Grouped-query attention."""

from collections.abc import Sequence
from dataclasses import dataclass

from precast.models import ops
from precast.models.layers.basic import DecoderConfig, Linear, RMSNorm, linear
from precast.models.layers.caches import Cache, Pages, Step
from precast.models.ops import Gains, Picks, Tensor, Weight
from precast.models.rope import Rope


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The attention of one layer."""

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    window: int | None = None
    scale: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    """Whether queries and keys are normalized, head by head."""
    norm_across_heads: bool = False
    """Whether that norm takes all heads as one."""
    value_norm: bool = False
    """Whether values are normalized head by head, with no weight."""
    values_from_keys: bool = False
    """Whether the projection of keys gives the values too."""
    query_gains: Gains | None = None
    """Applied with RoPE, which must cover the whole head."""
    cap: float | None = None
    sinks: bool = False
    """As `ops.attention` takes them."""
    kv_layer: int | None = None
    """An earlier layer of the same config, whose keys and values this one reads in place of its own."""


class Attention:
    def __init__(self, name: str, decoder: DecoderConfig, config: AttentionConfig, layer: int) -> None:
        self.config, self.epsilon, size = config, decoder.norm_epsilon, config.head_size
        sides = "q" if config.kv_layer is not None else "qk" if config.values_from_keys else "qkv"
        widths = {side: size * (config.heads if side == "q" else config.kv_heads) for side in sides}
        self.inputs = self.projections(name, decoder.hidden_size, list(widths.values()))
        self.output = linear(f"{name}.o_proj", config.heads * size, decoder.hidden_size, config.output_bias)
        self.norms = [
            RMSNorm(f"{name}.{side}_norm", decoder, widths[side] if config.norm_across_heads else size)
            for side in (sides[:2] if config.qk_norm else "")
        ]
        self.sinks = Weight(f"{name}.sinks", (config.heads,), "vector") if config.sinks else None
        pages = Pages(heads=config.kv_heads, head_size=size, rope=config.rope, window=config.window)
        self.cache = Cache(layer if config.kv_layer is None else config.kv_layer, pages)

    def projections(self, name: str, inputs: int, widths: Sequence[int]) -> list[Linear]:
        """Return the projections of queries, and of keys and values where the layer has its own."""
        sides = zip("qkv", widths, strict=False)
        return [linear(f"{name}.{side}_proj", inputs, width, self.config.qkv_bias) for side, width in sides]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.output(self.attend([projection(x) for projection in self.inputs], step))

    def attend(self, projected: Sequence[Tensor], step: Step, picks: Picks | None = None) -> Tensor:
        config, sides = self.config, projected[:2]
        if self.norms:
            sides = [norm(side) for norm, side in zip(self.norms, sides, strict=True)]
        queries = step.rotate(sides[0], config.rope, config.head_size, config.query_gains)
        if config.kv_layer is None:
            keys, values = step.rotate(sides[1], config.rope, config.head_size), projected[-1]
            if config.value_norm:
                values = ops.unit_norm(values, config.head_size, self.epsilon)
            step.append(self.cache, keys, values)
        return step.attend(self.cache, queries, config.scale or config.head_size**-0.5, config.cap, self.sinks, picks)
