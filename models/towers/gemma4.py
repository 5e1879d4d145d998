"""The towers of Gemma 4: one tile of any shape, scaled to fill a budget of tokens."""

from dataclasses import dataclass, replace
from typing import Any

from precast.models import ops
from precast.models.config import IMAGES, ConfigFields
from precast.models.layers.basic import DecoderConfig, LayerNorm, RMSNorm, exact_linear, linear
from precast.models.layers.caches import MediaUse, Pages, Step
from precast.models.layers.decoder import Residual
from precast.models.ops import Columns, Tensor, Weight, formulas
from precast.models.towers.tower import (
    Chain,
    Function,
    PatchEmbedding,
    Tower,
    TowerAttention,
    TowerBlock,
    axial_rope,
    read_layers,
    read_pixels,
    require_same,
    text_fields,
)

_NAME, _BICUBIC, _MOST_TOKENS = "model.vision_tower", 3, 1120
_PROJECTION = "model.embed_vision.embedding_projection"
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "position_embedding_size": 10240,
}


class Clamp:
    def __init__(self, name: str) -> None:
        self.bounds = [Weight(f"{name}_{end}", (1,), "vector", bound=True) for end in ("min", "max")]

    def __call__(self, x: Tensor) -> Tensor:
        return ops.elementwise(lambda x, low, high: formulas.at_most(formulas.at_least(x, low), high), x, *self.bounds)


@dataclass(frozen=True)
class GatedMLP:
    gate: Function
    up: Function
    down: Function

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.down(ops.gate(self.gate(x), self.up(x), "gelu_tanh"))


class Standardize:
    def __init__(self, width: int) -> None:
        self.weights = [Weight(f"{_NAME}.std_{name}", (width,), "vector") for name in ("bias", "scale")]

    def __call__(self, x: Tensor) -> Tensor:
        return ops.elementwise(lambda x, bias, scale: (x - bias) * scale, x, *self.weights)


def _block(name: str, vision: ConfigFields, norms: DecoderConfig, layer: int) -> TowerBlock:
    width, inner, size = norms.hidden_size, vision.count("intermediate_size"), vision.count("head_dim")
    heads, kv_heads, quarter = vision.count("num_attention_heads"), vision.count("num_key_value_heads"), size // 4
    if heads % kv_heads:
        raise vision.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")

    def project(part: str, inputs: int, outputs: int) -> Function:
        own, plain = f"{name}.{part}_proj", linear(f"{name}.{part}_proj.linear", inputs, outputs)
        clamped = vision.flag("use_clipped_linears", False)
        return Chain(Clamp(f"{own}.input"), plain, Clamp(f"{own}.output")) if clamped else plain

    def paired(x: Tensor) -> Tensor:
        """Each half of a head turns within itself. This puts its pairs half a head apart, where RoPE has them."""
        return ops.arrange(ops.width_of(x) // size, *(Columns(x, quarter, quarter * at) for at in (0, 2, 1, 3)))

    queries, keys = (
        Chain(
            project(f"self_attn.{side}", width, count * size),
            RMSNorm(f"{name}.self_attn.{side}_norm", norms, size),
            paired,
        )
        for side, count in (("q", heads), ("k", kv_heads))
    )
    attention = TowerAttention(
        queries=queries,
        keys=keys,
        values=Chain(
            project("self_attn.v", width, kv_heads * size), lambda x: ops.unit_norm(x, size, norms.norm_epsilon)
        ),
        output=project("self_attn.o", heads * size, width),
        pages=Pages(heads=kv_heads, head_size=size, rope=axial_rope(vision, size, 100.0, (1, 0))),
        scale=1.0,
        layer=layer,
    )
    mlp = GatedMLP(
        project("mlp.gate", width, inner), project("mlp.up", width, inner), project("mlp.down", inner, width)
    )
    places = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    first, second, third, fourth = (RMSNorm(f"{name}.{place}_layernorm", norms) for place in places)
    return TowerBlock(first, attention, second, Residual(third, mlp, fourth))


def _shared(fields: ConfigFields, table_tokens: int, unified: bool) -> tuple[MediaUse, dict[str, Any]]:
    """`table_tokens` is how many tokens along one side the table of positions reaches."""
    vision, processor, text = fields.section("vision_config"), fields.section(IMAGES), text_fields(fields)
    for name, default in (("patch_size", 16), ("pooling_kernel_size", 3)):
        require_same(processor, name, vision.count(name, default))
    if (tokens := processor.count("max_soft_tokens", 280)) > (most := min(_MOST_TOKENS, table_tokens)):
        raise processor.refuse("max_soft_tokens", f"at most {most}")
    use = MediaUse()
    if text.values.get("use_bidirectional_attention", "vision" if unified else None) == "vision":
        use = MediaUse(two_way="all" if unified else "sliding", most_tokens=tokens)
    # There, a window hides nothing of a token's own image.
    if unified and use.two_way and tokens > (window := text.count("sliding_window", 1024)):
        raise processor.refuse("max_soft_tokens", f"at most the sliding window of {window}")
    return use, {
        **read_pixels(fields, _BICUBIC, normalize=False),
        "sizing": {"type": "budget", "tokens": tokens},
        "channels_last": True,
        "marker": "<|image|>",
        "token": "<|image|>",
        "before": "<|image>",
        "after": "<image|>",
        "step_token": text.count("pad_token_id", 0, least=0),
    }


def gemma4(fields: ConfigFields, decoder: DecoderConfig) -> Tower:
    vision = fields.section("vision_config").with_defaults(_DEFAULTS)
    width, side, layers = (
        vision.count("hidden_size"),
        vision.count("position_embedding_size"),
        read_layers(vision, "num_hidden_layers"),
    )
    patch, merge = vision.count("patch_size", 16), vision.count("pooling_kernel_size", 3)
    vision.choice("hidden_activation", ("gelu_pytorch_tanh",), "gelu_pytorch_tanh")
    norms = replace(decoder, hidden_size=width, norm_epsilon=vision.number("rms_norm_eps", 1e-6), norm_offset=0.0)
    name = f"{_NAME}.patch_embedder"
    projection = Chain(
        lambda x: ops.elementwise(lambda x: (x - 0.5) * 2, x), exact_linear(f"{name}.input_proj", 3 * patch**2, width)
    )
    table = Weight(f"{name}.position_embedding_table", (2 * side, width), "router", stored_shape=(2, side, width))
    output = Chain(
        lambda x: ops.scale(ops.mean_of_streams(x, merge**2), width**0.5),
        *([Standardize(width)] if vision.flag("standardize", False) else []),
        lambda x: ops.unit_norm(x, width, norms.norm_epsilon),
        linear(_PROJECTION, width, decoder.hidden_size),
    )
    use, processing = _shared(fields, side // merge, unified=False)
    return Tower(
        width=width,
        embedding=PatchEmbedding(projection, table),
        stages=[_block(f"{_NAME}.encoder.layers.{layer}", vision, norms, layer) for layer in layers],
        outputs=[(len(layers), output)],
        use=use,
        processing=processing | {"patch": patch, "merge": merge, "table": "stacked", "table_side": side},
    )


def gemma4_unified(fields: ConfigFields, decoder: DecoderConfig) -> Tower:
    """It has no layers: a token is one large patch, projected."""
    vision, name = fields.section("vision_config"), "model.vision_embedder"
    width, side = vision.count("mm_embed_dim", 3840), vision.count("mm_posemb_size", 1120)
    patch, epsilon = (
        vision.count("patch_size", 16) * vision.count("pooling_kernel_size", 3),
        vision.number("rms_norm_eps", 1e-6),
    )
    projection = Chain(
        LayerNorm(f"{name}.patch_ln1", 3 * patch**2, 1e-5),
        exact_linear(f"{name}.patch_dense", 3 * patch**2, width, True),
        LayerNorm(f"{name}.patch_ln2", width, 1e-5),
    )
    table = Weight(f"{name}.pos_embedding", (2 * side, width), "router", stored_shape=(side, 2, width))
    norm = LayerNorm(f"{name}.pos_norm", width, 1e-5)
    output = Chain(norm, lambda x: ops.unit_norm(x, width, epsilon), linear(_PROJECTION, width, decoder.hidden_size))
    use, processing = _shared(fields, side, unified=True)
    return Tower(
        width=width,
        embedding=PatchEmbedding(projection, table),
        stages=[],
        outputs=[(0, output)],
        use=use,
        processing=processing | {"patch": patch, "merge": 1, "table": "paired", "table_side": side},
    )


TOWERS = {"gemma4": gemma4, "gemma4_unified": gemma4_unified}
