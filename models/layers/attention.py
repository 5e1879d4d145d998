"""Grouped-query attention."""

from collections.abc import Sequence
from dataclasses import dataclass

from precast.models.layers.basic import DecoderConfig, Linear, RMSNorm, linear
from precast.models.layers.caches import Cache, Pages, Step
from precast.models.ops import Tensor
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
    kv_layer: int | None = None
    """An earlier layer of the same config, whose keys and values this one reads in place of its own."""


class Attention:
    def __init__(self, name: str, decoder: DecoderConfig, config: AttentionConfig, layer: int) -> None:
        self.config, size, shared = config, config.head_size, config.kv_layer is not None
        sides = {"q": config.heads} if shared else {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        self.inputs = self.projections(name, decoder.hidden_size, [heads * size for heads in sides.values()])
        self.output = linear(f"{name}.o_proj", config.heads * size, decoder.hidden_size, config.output_bias)
        self.norms = [RMSNorm(f"{name}.{side}_norm", decoder, size) for side in sides if config.qk_norm and side != "v"]
        pages = Pages(heads=config.kv_heads, head_size=size, rope=config.rope, window=config.window)
        self.cache = Cache(layer if config.kv_layer is None else config.kv_layer, pages)

    def projections(self, name: str, inputs: int, widths: Sequence[int]) -> list[Linear]:
        """Return the projections of queries, and of keys and values where the layer has its own."""
        sides = zip("qkv", widths, strict=False)
        return [linear(f"{name}.{side}_proj", inputs, width, self.config.qkv_bias) for side, width in sides]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.output(self.attend([projection(x) for projection in self.inputs], step))

    def attend(self, projected: Sequence[Tensor], step: Step) -> Tensor:
        config, sides = self.config, projected[:2]
        if self.norms:
            sides = [norm(side) for norm, side in zip(self.norms, sides, strict=True)]
        queries, *keys = (step.rotate(side, config.rope, config.head_size) for side in sides)
        if keys:
            step.append(self.cache, keys[0], projected[2])
        return step.attend(self.cache, queries, config.scale or config.head_size**-0.5)
