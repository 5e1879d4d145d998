"""SigLIP, as SmolVLM and Gemma 3 have it: square tiles of one size."""

import math
from dataclasses import replace
from typing import Any

from precast.models import ops
from precast.models.config import IMAGES, ConfigFields
from precast.models.layers.basic import DecoderConfig, LayerNorm, Linear, RMSNorm, linear
from precast.models.layers.caches import MediaUse, Pages
from precast.models.layers.decoder import Residual
from precast.models.ops import Weight
from precast.models.towers.tower import (
    Chain,
    Function,
    PatchEmbedding,
    Tower,
    TowerAttention,
    TowerBlock,
    activation,
    patch_projection,
    read_head_size,
    read_layers,
    read_pixels,
)

_BILINEAR, _LANCZOS = 2, 1
_SIGLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_SIGLIP |= {"image_size": 224, "patch_size": 16}
_IDEFICS = _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


def _block(name: str, vision: ConfigFields, layer: int) -> TowerBlock:
    width, inner, size = (
        vision.count("hidden_size"),
        vision.count("intermediate_size"),
        read_head_size(vision, "num_attention_heads"),
    )
    first, second = (LayerNorm(f"{name}.layer_norm{n}", width, vision.number("layer_norm_eps", 1e-6)) for n in (1, 2))
    q, k, v, out = (linear(f"{name}.self_attn.{side}_proj", width, width, True) for side in ("q", "k", "v", "out"))
    pages = Pages(heads=width // size, head_size=size, rope=None)
    attention = TowerAttention(queries=q, keys=k, values=v, output=out, pages=pages, scale=size**-0.5, layer=layer)
    up, down = linear(f"{name}.mlp.fc1", width, inner, True), linear(f"{name}.mlp.fc2", inner, width, True)
    return TowerBlock(first, attention, None, Residual(second, Chain(up, activation(vision, "hidden_act"), down)))


def _side(vision: ConfigFields) -> int:
    """In patches. Pixels past the last whole one are not seen."""
    return vision.count("image_size") // vision.count("patch_size")


def _siglip(name: str, vision: ConfigFields, output: Function, use: MediaUse, processing: dict[str, Any]) -> Tower:
    width, patch, side = vision.count("hidden_size"), vision.count("patch_size"), _side(vision)
    projection = patch_projection(f"{name}.embeddings.patch_embedding", (width, 3, patch, patch), 3 * patch**2)
    table = Weight(f"{name}.embeddings.position_embedding.weight", (side**2, width), "router")
    layers = read_layers(vision, "num_hidden_layers")
    return Tower(
        width=width,
        embedding=PatchEmbedding(projection, table),
        stages=[
            *(_block(f"{name}.encoder.layers.{layer}", vision, layer) for layer in layers),
            Chain(LayerNorm(f"{name}.post_layernorm", width, vision.number("layer_norm_eps", 1e-6))),
        ],
        outputs=[(len(layers) + 1, output)],
        use=use,
        processing=processing | {"patch": patch, "table": "grid", "table_side": side},
    )


def smolvlm(fields: ConfigFields, decoder: DecoderConfig) -> Tower:
    """A token's patches are put side by side, and projected."""
    vision, merge = fields.section("vision_config").with_defaults(_IDEFICS), fields.count("scale_factor", 2)
    processor, tile = fields.section(IMAGES), vision.count("image_size")
    if _side(vision) % merge or not _side(vision):
        raise fields.refuse("scale_factor", f"a divisor of the {_side(vision)} patches along a tile")
    if processor.section("max_image_size").count("longest_edge", 364) != tile:
        raise processor.refuse("max_image_size", f"a longest_edge of {tile}, as in vision_config")
    sizing = {"type": "tiles", "side": tile, "longest_side": processor.section("size").count("longest_edge", 4 * 364)}
    processing = read_pixels(fields, _LANCZOS) | {
        "sizing": sizing | {"split": processor.flag("do_image_splitting", True)},
        "merge": merge,
        "marker": "<image>",
        "token": "<image>",
        "before": "<fake_token_around_image><global-img>",
        "after": "<fake_token_around_image>",
    }
    inputs = vision.count("hidden_size") * merge**2
    output = linear("model.connector.modality_projection.proj", inputs, decoder.hidden_size)
    return _siglip("model.vision_model", vision, output, MediaUse(), processing)


def gemma3(fields: ConfigFields, decoder: DecoderConfig) -> Tower:
    """A token's patches are averaged, and an image's tokens see each other in every layer of the decoder."""
    vision, processor = fields.section("vision_config").with_defaults(_SIGLIP), fields.section(IMAGES)
    tokens, width, side = (
        fields.count("mm_tokens_per_image", 256),
        vision.count("hidden_size"),
        vision.count("image_size"),
    )
    merge = _side(vision) // math.isqrt(tokens)
    if merge**2 * tokens != _side(vision) ** 2 or not merge:
        raise fields.refuse("mm_tokens_per_image", f"the square of a divisor of {_side(vision)}")
    if any(processor.section("size").count(edge, 224) != side for edge in ("height", "width")):
        raise processor.refuse("size", f"a height and a width of {side}, as in vision_config")
    processing = read_pixels(fields, _BILINEAR) | {
        "sizing": {"type": "square", "side": side},
        "merge": merge,
        "marker": "<start_of_image>",
        "token": processor.text("image_token", "<image_soft_token>"),
        "before": "\n\n<start_of_image>",
        "after": "<end_of_image>\n\n",
    }
    name, norms = "model.multi_modal_projector", replace(decoder, norm_epsilon=vision.number("layer_norm_eps", 1e-6))
    stored = f"{name}.mm_input_projection_weight", 0, width
    matrix = Weight(f"{name}.projection", (decoder.hidden_size, width), "matrix", part_of=stored, transposed=True)
    norm = RMSNorm(f"{name}.mm_soft_emb_norm", norms, width)
    output = Chain(lambda x: ops.mean_of_streams(x, merge**2), norm, Linear(matrix))
    use = MediaUse(two_way="all", most_tokens=tokens)
    return _siglip("model.vision_tower.vision_model", vision, output, use, processing)


TOWERS = {"idefics3": smolvlm, "smolvlm": smolvlm, "gemma3": gemma3}
