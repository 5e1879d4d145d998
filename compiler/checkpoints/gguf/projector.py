"""An mmproj file, which holds the vision tower of a GGUF model, under the config and names that transformers has."""

import math
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import Offer, StoredTensor
from precast.compiler.checkpoints.gguf.file import Entry, GGUFFile
from precast.compiler.checkpoints.gguf.metadata import REMEDY, Metadata
from precast.compiler.checkpoints.gguf.weights import View
from precast.compiler.checkpoints.towers import SavedTower
from precast.models.config import IMAGES
from precast.models.families import define
from precast.models.ops import Weight
from precast.models.towers import define_tower

Config = dict[str, Any]

_NAMES = {
    r".*\.(?:layers|blocks)\.(\d+)\.": r"v.blk.\1.",
    r"\.linear\.weight": ".weight",
    r"(self_attn\.o(ut)?_proj|attn\.proj)\.": "attn_out.",
    r"self_attn\.([qkv])(?:_proj|(_norm))\.": r"attn_\1\2.",
    r"attn\.qkv": "attn_qkv",
    r"mlp\.(linear_)?fc1": "ffn_up",
    r"mlp\.(linear_)?fc2": "ffn_down",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"(?<=\d\.)(layer_norm1|norm1|input_layernorm)": "ln1",
    r"(?<=\d\.)(layer_norm2|norm2|pre_feedforward_layernorm)": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r".*\.(patch_embedding|patch_embed\.proj|input_proj|patch_dense)\.": "v.patch_embd.",
    r".*\.(position_embedding|pos_embed)(\.weight|_table|ding)$": "v.position_embd.weight",
    r".*\.(post_layernorm|merger\.norm)": "v.post_ln",
    r".*\.patch_ln(\d)": r"v.patch_norm.\1",
    r".*\.pos_norm": "v.patch_norm.3",
    r".*\.std_": "v.std_",
    r".*\.modality_projection\.proj": "mm.model.fc",
    r".*\.(mm_input_projection_|embedding_projection\.)weight": "mm.input_projection.weight",
    r".*\.mm_soft_emb_norm": "mm.soft_emb_norm",
    r".*\.merger\.linear_fc1": "mm.0",
    r".*\.merger\.linear_fc2": "mm.2",
}
"""From transformers' names to the file's. Each rule is applied in turn."""

_TEXT_MODELS = {
    "idefics3": "llama",
    "gemma3": "gemma3",
    "gemma4v": "gemma4",
    "gemma4uv": "gemma4",
    "qwen3vl_merger": "qwen3vl|qwen3vlmoe|qwen35|qwen35moe|qwen4exp",
}
"""The architectures that go with each type of projector."""

_QWEN_PIXELS = 1 << 16, 1 << 24
"""The least and the most. A file leaves them out, and these are what Qwen's own models have."""


class Projector:
    def __init__(self, path: Path, text_config: Config, text_keys: Metadata) -> None:
        """`text_keys` is the metadata of the model's own file."""
        file, self.name = GGUFFile(path), str(path)
        self._metadata, self._entries, self._text = file.metadata, file.entries, text_config
        clip, architecture = file.metadata.section("clip"), text_keys.text("general.architecture")
        if not clip.flag("has_vision_encoder", False):
            self._metadata.refuse_file("holds no vision tower. Give the mmproj file that came with the model.")
        self._keys, self._text_keys = clip.section("vision"), text_keys.section(architecture)
        holder = self._keys if "projector_type" in self._keys else clip
        self._kind = holder.choice("projector_type", _TEXT_MODELS)
        width = self._keys.count("projection_dim")
        if architecture not in _TEXT_MODELS[self._kind].split("|") or width != text_config["hidden_size"]:
            self._metadata.refuse_file(
                f"is a {self._kind} tower for a width of {width}, and the model is a {architecture} with a width of "
                f"{text_config['hidden_size']}. Give the mmproj file that came with it."
            )
        self._swapped = False
        self.config = self._read_config()
        tower = define_tower(text_config | self.config, define(text_config))
        assert tower is not None
        self._taken: set[str] = set()
        self._offers = dict(map(self._offer, tower.weights))
        self.tensors: Mapping[str, StoredTensor] = {name: offer.stored for name, offer in self._offers.items()}
        # Leaving one out would give a tower that runs, and sees differently. The others are for sound.
        if left := [name for name in self._entries.keys() - self._taken if re.match(r"v\.|mm\.(?!a\.)", name)]:
            self._metadata.refuse_file(f"has the tensor {min(left)!r}, which is no part of a {self._kind} tower.")

    def saved(self) -> SavedTower:
        return SavedTower(self.config, self)

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        return self._offers[name].read(rows)

    def _read_config(self) -> Config:
        keys = self._keys
        vision: Config = {"hidden_size": keys.count("embedding_length"), "patch_size": keys.count("patch_size")}
        processor = {"image_mean": keys.array("image_mean", 3), "image_std": keys.array("image_std", 3)}
        if self._kind == "gemma4uv":
            side = self._entry("v.position_embd.weight").shape[-2]
            vision |= {"mm_embed_dim": vision["hidden_size"], "mm_posemb_size": side, **self._gemma4_norms()}
            return {"vision_config": vision, IMAGES: self._gemma4_processor("gemma4_unified", side)}
        # Older files have the MLP's two matrices under each other's names, and some a wrong size in the header.
        outputs, inputs = self._entry("v.blk.0.ffn_up.weight").shape[-2:]
        self._swapped = inputs != vision["hidden_size"]
        vision |= {
            "intermediate_size": inputs if self._swapped else outputs,
            "num_hidden_layers": keys.count("block_count"),
            "num_attention_heads": keys.count("attention.head_count"),
        }
        if self._metadata.flag("clip.use_silu", False):
            raise self._metadata.refuse("clip.use_silu", "false")
        return {"qwen3vl_merger": self._qwen, "gemma4v": self._gemma4}.get(self._kind, self._siglip)(vision, processor)

    def _siglip(self, vision: Config, processor: Config) -> Config:
        keys, side = self._keys, self._keys.count("image_size")
        vision |= {"image_size": side, "layer_norm_eps": keys.number("attention.layer_norm_epsilon")}
        processor |= {"model_type": self._kind}
        if self._kind == "gemma3":
            # The converter leaves the image's own token out of the vocabulary. No embedding of it is ever used.
            processor |= {"size": {"height": side, "width": side}, "image_token": "<pad>"}
            tokens = (side // vision["patch_size"] // keys.count("projector.scale_factor", 4)) ** 2
            return {"vision_config": vision, IMAGES: processor, "mm_tokens_per_image": tokens}
        longest = keys.count("preproc_image_size", 4 * side)
        processor |= {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": side}}
        return {"vision_config": vision, IMAGES: processor, "scale_factor": keys.count("projector.scale_factor")}

    def _qwen(self, vision: Config, processor: Config) -> Config:
        keys, layers = self._keys, vision["num_hidden_layers"]
        tapped = [layer for layer in range(min(layers, 1 << 12)) if f"v.deepstack.{layer}.fc1.weight" in self._entries]
        vision |= {
            "depth": layers,
            "num_heads": vision["num_attention_heads"],
            "spatial_merge_size": keys.count("spatial_merge_size", 2),
            "num_position_embeddings": self._entry("v.position_embd.weight").shape[0],
            "deepstack_visual_indexes": tapped,
        }
        if len(tapped) != (wanted := self._text_keys.count("n_deepstack_layers", len(tapped), least=0)):
            self._metadata.refuse_file(f"has {len(tapped)} deepstack layers, and the model {wanted}. {REMEDY}")
        least, most = (
            keys.count(f"image_{end}_pixels", each) for end, each in zip(("min", "max"), _QWEN_PIXELS, strict=True)
        )
        processor |= {"model_type": "qwen3_vl", "min_pixels": least, "max_pixels": most}
        usual = [24, 20, 20] if tapped else [11, 11, 10]
        sections = {"mrope_section": self._text_keys.indices("rope.dimension_sections")[:3] or usual}
        return {"vision_config": vision, IMAGES: processor, "rope_parameters": self._text["rope_parameters"] | sections}

    def _gemma4(self, vision: Config, processor: Config) -> Config:
        size, side = (
            self._entry("v.blk.0.attn_q_norm.weight").shape[-1],
            self._entry("v.position_embd.weight").shape[-2],
        )
        vision |= self._gemma4_norms() | {
            "head_dim": size,
            "num_key_value_heads": self._entry("v.blk.0.attn_k.weight").shape[0] // size,
            "position_embedding_size": side,
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in self._entries,
            "standardize": "v.std_bias" in self._entries,
        }
        # No file says this. It holds for every published model but those with inputs for each layer.
        two_way = None if self._text["hidden_size_per_layer_input"] else "vision"
        processor = self._gemma4_processor("gemma4", side // vision["pooling_kernel_size"])
        return {"vision_config": vision, IMAGES: processor, "use_bidirectional_attention": two_way}

    def _gemma4_norms(self) -> Config:
        merge = self._keys.count("projector.scale_factor", 3)
        return {"rms_norm_eps": self._keys.number("attention.layer_norm_epsilon"), "pooling_kernel_size": merge}

    @staticmethod
    def _gemma4_processor(model_type: str, table_tokens: int) -> Config:
        return {"model_type": model_type, "max_soft_tokens": min(280, table_tokens)}

    def _offer(self, weight: Weight) -> tuple[str, Offer]:
        """Return the tensor of the original checkpoint that holds a weight."""
        name, shape = weight.name, weight.stored_shape or weight.shape
        if weight.part_of:
            name, _, rows = weight.part_of
            shape = (rows, weight.shape[0]) if weight.transposed else (rows, *weight.shape[1:])
        own = self._file_name(name)
        rearrange = self._rearrangement(own, shape)
        entry = self._entry(own)
        frames = 2 if len(shape) == 5 else 1
        if frames * math.prod(entry.shape) != math.prod(shape) or not (rearrange or entry.shape[-1] == shape[-1]):
            self._metadata.refuse_file(
                f"has a {own} of the shape {list(entry.shape)}, but its header calls for {list(shape)}. {REMEDY}"
            )
        self._taken.add(own)
        if rearrange is None and len(shape) < 3:
            # The converter has added the offset already.
            view = View(
                entry, shape, 0, 0, lambda values: values - np.float32(weight.offset) if weight.offset else values
            )
            return name, Offer(view.stored, view.read)
        whole = rearrange or (lambda values: values)
        dtype = _whole(entry, 0).dtype.name
        read = cache(lambda: np.ascontiguousarray(whole(_whole(entry))).reshape(shape))
        return name, Offer(StoredTensor(shape, dtype), lambda rows: read()[rows])

    def _file_name(self, name: str) -> str:
        if found := re.fullmatch(r".*\.deepstack_merger_list\.(\d+)\.(?:linear_)?(.+)", name):
            return f"v.deepstack.{self.config['vision_config']['deepstack_visual_indexes'][int(found[1])]}.{found[2]}"
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)
        if self._swapped:
            name = name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")
        return name

    def _rearrangement(self, own: str, shape: tuple[int, ...]) -> Callable[[NDArray[Any]], NDArray[Any]] | None:
        """Return the way back from the converter's order of a tensor's values, where it has changed that."""
        if len(shape) == 5:
            # Each frame of the convolution is a tensor of its own.
            first, second = self._entry(own), self._entry(f"{own}.1")
            if (second.shape, second.type) != (first.shape, first.type):
                self._metadata.refuse_file(f"has a {own}.1 that does not match its {own}. {REMEDY}")
            self._taken.add(f"{own}.1")
            return lambda values: np.stack([each.reshape(shape[0], 3, -1) for each in (values, _whole(second))], axis=2)
        if self._kind.startswith("gemma4") and re.fullmatch(r"v\.(patch_embd\.weight|patch_norm\.1\..*)", own):
            return lambda values: values.reshape(-1, 3, shape[-1] // 3).transpose(0, 2, 1)
        if self._kind == "gemma4uv" and own == "v.position_embd.weight":
            return lambda values: values.reshape(2, shape[0], -1).transpose(1, 0, 2)
        return None

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            self._metadata.refuse_file(f"has no tensor {name}, which a {self._kind} tower calls for. {REMEDY}")
        return self._entries[name]


def _whole(entry: Entry, rows: int | None = None) -> NDArray[Any]:
    return entry.decode(entry.read(0, math.prod(entry.shape[:-1]) if rows is None else rows))
