"""Write a Hugging Face folder of random bfloat16 weights, to measure speed on a shape without its real weights.

    python build_scripts/make_random_model.py SHAPE FOLDER

Both precast and llama.cpp's convert_hf_to_gguf.py read the folder. The converter needs --no-mtp for Qwen3.5 and Qwen4.
"""

import argparse
import itertools
import json
import math
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download

from support.checkpoints import SMOL, draw_weights, tiny_config

PIECE_VALUES = 1 << 22

_SHARED = {"vocab_size": 49152, "max_position_embeddings": 8192, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
# Heads and latents have their published sizes. Only widths and counts are cut down.
_LATENT = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 512,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_QWEN = {
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
_QWEN4_LAYERS = (["linear_attention"] * 3 + ["full_attention"]) * 3
_GEMMA4 = {
    "model_type": "gemma4_text",
    "hidden_size": 1536,
    "num_attention_heads": 8,
    "head_dim": 256,
    "global_head_dim": 512,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, dict[str, Any]] = {
    "deepseek-v3-1b": _LATENT
    | {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 11,
        "hidden_size": 1536,
        "intermediate_size": 4096,
        "q_lora_rank": 768,
        "n_routed_experts": 32,
        "n_shared_experts": 1,
        "num_nextn_predict_layers": 0,
    },
    "qwen3.5-1b": _QWEN
    | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 1536,
        "intermediate_size": 5120,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "qwen3.5-moe-1b": _QWEN
    | {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 12,
        "hidden_size": 1024,
        "intermediate_size": None,
        "linear_num_value_heads": 32,
        "num_experts": 40,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "qwen4-1b": _QWEN
    | {
        "model_type": "qwen4_exp_text",
        "num_hidden_layers": 12,
        "layer_types": _QWEN4_LAYERS,
        "hidden_size": 1024,
        "intermediate_size": None,
        "linear_num_value_heads": 32,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "hc_lowrank": 320,
        "indexer_n_heads": 4,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "ple_layer_ids": [2],
        "ple_embed_dim": 1024,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 100_000,
        "make_ngram_vocab_size_divisible_by": 128,
        # transformers renames the layers that attend, and the converter then misses them. It prefers what is here.
        "llm_config": {"layer_types": _QWEN4_LAYERS},
    },
    "ling3-1b": _LATENT
    | {
        "model_type": "bailing_hybrid",
        "num_hidden_layers": 12,
        "layer_group_size": 6,
        "hidden_size": 1024,
        "intermediate_size": 2560,
        "head_dim": 128,
        "num_experts": 48,
        "moe_shared_expert_intermediate_size": 512,
        "no_kda_lora": True,
        "score_function": "sigmoid",
        "gated_attention_proj_granularity_type": "head_wise",
        # One limit too many makes transformers reject the config, so the converter reads its fields as they are.
        "expert_swiglu_limit_list": [0] * 10 + [4] * 3,
        "share_expert_swiglu_limit_list": [0] * 10 + [4] * 3,
    },
    "gemma4-1b": _GEMMA4
    | {
        "num_hidden_layers": 20,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 4,
        "sliding_window": 512,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 10,
        "intermediate_size": 5120,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 49152,
    },
    "gemma4-moe-1b": _GEMMA4
    | {
        "num_hidden_layers": 12,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 2,
        "sliding_window": 1024,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "intermediate_size": 1280,
        "enable_moe_block": True,
        "num_experts": 28,
        "top_k_experts": 8,
        "moe_intermediate_size": 512,
    },
    "gpt-oss-1b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 10,
        "hidden_size": 1280,
        "intermediate_size": 1280,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "sliding_window": 128,
        "num_local_experts": 16,
        "num_experts_per_tok": 4,
        "rope_theta": 1.5e5,
        "rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096, "truncate": False},
    },
    "lfm2-1b": {
        "model_type": "lfm2",
        "num_hidden_layers": 16,
        "layer_types": ["full_attention" if layer in (2, 5, 8, 10, 12, 14) else "conv" for layer in range(16)],
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "block_auto_adjust_ff_dim": False,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
    "nemotron-h-1b": {
        "model_type": "nemotron_h",
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "layer_norm_epsilon": 1e-6,
        "num_hidden_layers": 20,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEME",
        "hidden_size": 1536,
        "intermediate_size": 1024,
        "mamba_num_heads": 48,
        "n_routed_experts": 24,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1024,
        "moe_shared_expert_intermediate_size": 2048,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
    "llama3-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "rope_theta": 5e5,
        "rms_norm_eps": 1e-5,
    },
}
"""How each config differs from that of its family's tiny checkpoint."""


@dataclass(frozen=True)
class Draw:
    """A tensor whose values are drawn only as they are written."""

    shape: tuple[int, ...]
    centre: float
    spread: float
    bell: bool

    def __sub__(self, offset: float) -> "Draw":
        return replace(self, centre=self.centre - offset)

    def pieces(self, random: np.random.Generator) -> Iterator[bytes]:
        for left in range(math.prod(self.shape), 0, -PIECE_VALUES):
            count = min(left, PIECE_VALUES)
            values = random.standard_normal(count, np.float32) if self.bell else random.random(count, np.float32) - 0.5
            yield (self.centre + self.spread * values).astype(ml_dtypes.bfloat16).tobytes()


class Deferred:
    """Stands in for NumPy's generator."""

    def normal(self, mean: float, deviation: float, shape: int | tuple[int, ...]) -> Draw:
        return Draw(np.broadcast_shapes(shape), mean, deviation, bell=True)

    def uniform(self, low: float, high: float, shape: int | tuple[int, ...]) -> Draw:
        return Draw(np.broadcast_shapes(shape), (low + high) / 2, high - low, bell=False)


def write_weights(path: Path, tensors: dict[str, Any]) -> None:
    """A tensor is a `Draw`, or an array of int64."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        dtype, size = ("BF16", 2) if isinstance(tensor, Draw) else ("I64", 8)
        start, end = end, end + size * math.prod(tensor.shape)
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    header, random = json.dumps(entries).encode(), np.random.default_rng(0)
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            file.writelines(tensor.pieces(random) if isinstance(tensor, Draw) else [tensor.tobytes()])


def write_tokenizer(folder: Path, family: str) -> None:
    shutil.copyfile(hf_hub_download(SMOL, "tokenizer.json"), folder / "tokenizer.json")
    settings = json.loads(Path(hf_hub_download(SMOL, "tokenizer_config.json")).read_text())
    if family.startswith("gemma4"):
        respell_as_sentencepiece(folder / "tokenizer.json")
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    # Without this, transformers swaps in Qwen's rule for cutting words, and the converter does not know the result.
    # Nemotron-H's converter would look for the code that it names.
    if family != "nemotron_h":
        settings["auto_map"] = {"AutoTokenizer": [settings["tokenizer_class"], None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))


def respell_as_sentencepiece(path: Path) -> None:
    """Make a byte-level BPE into the only kind that Gemma 4's converter takes. Its ASCII tokens keep their ids."""
    document, spaces = json.loads(path.read_bytes()), str.maketrans("ĠĊ", "▁\n")
    model, spare = document["model"], (f"<0x{n:02X}>" if n < 256 else f"<unused{n}>" for n in itertools.count())

    def respelled(token: str) -> str | None:
        return token.translate(spaces) if token.strip("ĠĊ").isascii() else None

    model["vocab"] = {respelled(token) or next(spare): id for token, id in model["vocab"].items()}
    pairs = (
        [respelled(side) for side in (each.split() if isinstance(each, str) else each)] for each in model["merges"]
    )
    model["merges"] = [pair for pair in pairs if all(pair) and "".join(map(str, pair)) in model["vocab"]]
    model["byte_fallback"] = True
    restore = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    document |= {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": [restore, {"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    path.write_text(json.dumps(document))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    folder, config = arguments.folder, tiny_config(**_SHARED | SHAPES[arguments.shape])
    tensors = draw_weights(config, Deferred())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    write_tokenizer(folder, config["model_type"])
    write_weights(folder / "model.safetensors", tensors)
    print(f"{folder}: {sum(math.prod(tensor.shape) for tensor in tensors.values()):,} parameters")


if __name__ == "__main__":
    main()
