"""The tower of Qwen3-VL, Qwen3.5 and Qwen4: one tile of any shape, whose tokens have three coordinates each."""

import math
from dataclasses import replace
from functools import partial

from precast.models import ops
from precast.models.config import IMAGES, ConfigFields
from precast.models.layers.basic import DecoderConfig, LayerNorm, Linear, linear, stacked_linears
from precast.models.layers.caches import MediaUse, Pages
from precast.models.layers.decoder import Residual
from precast.models.ops import Weight
from precast.models.rope import rope_parameters
from precast.models.towers.tower import (
    Chain,
    Function,
    PatchEmbedding,
    Tower,
    TowerAttention,
    TowerBlock,
    activation,
    axial_rope,
    patch_projection,
    read_head_size,
    read_layers,
    read_pixels,
    require_same,
    text_fields,
)

_NAME, _EPSILON, _BICUBIC = "model.visual", 1e-6, 3
_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}


def _block(name: str, vision: ConfigFields, layer: int) -> TowerBlock:
    width, inner, size = (
        vision.count("hidden_size"),
        vision.count("intermediate_size"),
        read_head_size(vision, "num_heads"),
    )
    bias = f"{name}.attn.qkv.bias"
    q, k, v = (
        replace(each, bias=Weight(f"{bias}[{at}]", (width,), "vector", part_of=(bias, at * width, 3 * width)))
        for at, each in enumerate(stacked_linears(f"{name}.attn.qkv", width, [width] * 3))
    )
    pages = Pages(heads=width // size, head_size=size, rope=axial_rope(vision, size, 1e4, (0, 1)))
    out = linear(f"{name}.attn.proj", width, width, True)
    attention = TowerAttention(queries=q, keys=k, values=v, output=out, pages=pages, scale=size**-0.5, layer=layer)
    first, second = (LayerNorm(f"{name}.norm{number}", width, _EPSILON) for number in (1, 2))
    up, down = (
        linear(f"{name}.mlp.linear_fc1", width, inner, True),
        linear(f"{name}.mlp.linear_fc2", inner, width, True),
    )
    return TowerBlock(first, attention, None, Residual(second, Chain(up, activation(vision, "hidden_act"), down)))


def _merger(name: str, inputs: int, outputs: int) -> tuple[Linear, Function, Linear]:
    up, down = linear(f"{name}.linear_fc1", inputs, inputs, True), linear(f"{name}.linear_fc2", inputs, outputs, True)
    return up, lambda x: ops.activate(x, "gelu"), down


def _sections(fields: ConfigFields, default: list[int]) -> tuple[int, ...]:
    parameters = rope_parameters(text_fields(fields))
    sections = parameters.indices("mrope_section") or default
    if len(sections) < 3:
        raise parameters.refuse("mrope_section", "three numbers")
    return tuple(sections[:3])


def qwen(fields: ConfigFields, decoder: DecoderConfig, deepstack: bool = False) -> Tower:
    """With `deepstack`, some layers' rows are merged too, and added in the decoder's first blocks."""
    vision, processor = fields.section("vision_config").with_defaults(_DEFAULTS), fields.section(IMAGES)
    width, layers = vision.count("hidden_size"), read_layers(vision, "depth")
    patch, frames, merge = (vision.count(f"{name}_size") for name in ("patch", "temporal_patch", "spatial_merge"))
    for name, value in (("patch_size", patch), ("temporal_patch_size", frames), ("merge_size", merge)):
        require_same(processor, name, value)
    if (side := math.isqrt(rows := vision.count("num_position_embeddings"))) ** 2 != rows:
        raise vision.refuse("num_position_embeddings", "a square")
    field = "deepstack_visual_indexes"
    tapped = vision.with_defaults({field: [8, 16, 24]}).indices(field) if deepstack else []
    if tapped != sorted(set(tapped).intersection(layers)):
        raise vision.refuse(field, "layers of the tower, in rising order")

    merged, size = width * merge**2, processor.section("size")
    outputs = [(len(layers) + 1, Chain(*_merger(f"{_NAME}.merger", merged, decoder.hidden_size)))]
    for number, layer in enumerate(tapped):
        name = f"{_NAME}.deepstack_merger_list.{number}"
        norm = LayerNorm(f"{name}.norm", merged, _EPSILON)
        outputs.append((layer + 1, Chain(norm, *_merger(name, merged, decoder.hidden_size))))
    projection = patch_projection(f"{_NAME}.patch_embed.proj", (width, 3, frames, patch, patch), 3 * frames * patch**2)
    sizing = {
        "type": "bounds",
        "least_pixels": processor.count("min_pixels", size.count("shortest_edge", 56 * 56)),
        "most_pixels": processor.count("max_pixels", size.count("longest_edge", 28 * 28 * 1280)),
    }
    return Tower(
        width=width,
        embedding=PatchEmbedding(projection, Weight(f"{_NAME}.pos_embed.weight", (rows, width), "router")),
        stages=[
            *(_block(f"{_NAME}.blocks.{layer}", vision, layer) for layer in layers),
            Chain(LayerNorm(f"{_NAME}.merger.norm", width, _EPSILON)),
        ],
        outputs=outputs,
        use=MediaUse(sections=_sections(fields, [24, 20, 20] if deepstack else [11, 11, 10])),
        processing=read_pixels(fields, _BICUBIC)
        | {"sizing": sizing, "patch": patch, "merge": merge, "frames": frames, "table": "grid", "table_side": side}
        | {
            "marker": "<|vision_start|><|image_pad|><|vision_end|>",
            "token": "<|image_pad|>",
            "before": "<|vision_start|>",
            "after": "<|vision_end|>",
        },
    )


TOWERS = dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), partial(qwen, deepstack=True))
TOWERS |= dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"), partial(qwen))
