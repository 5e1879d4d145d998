"""Tiny random LoRA adapters, as PEFT saves them. Like `checkpoints`, this imports nothing of precast."""

import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from support.checkpoints import random_weights, tiny_config

STACKED = {"model_type": "phi3", "tie_word_embeddings": False}

TINY_ADAPTERS = {
    # Its base ties the head to the embedding, and the adapter changes only the embedding.
    "tiny-lora": (
        {},
        {
            "target_modules": ["q_proj", "v_proj", "down_proj", "embed_tokens"],
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {r"layers\.1\.mlp\.down_proj": 20},
            "modules_to_save": ["post_attention_layernorm"],
        },
    ),
    "tiny-dora": (
        STACKED,
        {"target_modules": ["qkv_proj", "gate_up_proj", "lm_head"], "use_dora": True},
    ),
}
"""Overrides for the base checkpoint and for the adapter's config, by the name of the recording."""

MATRICES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TINY_ADAPTERS |= {
    # These can be chosen by request. The first has ranks of one, two and three blocks.
    "tiny-lora-wide": ({}, {"target_modules": MATRICES, "r": 20, "rank_pattern": {"k_proj": 3, "up_proj": 33}}),
    "tiny-lora-narrow": (
        {},
        {"target_modules": ["q_proj", "down_proj"], "use_rslora": True, "alpha_pattern": {"down_proj": 3}, "seed": 2},
    ),
    "tiny-lora-stacked": (STACKED, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
}


def write_tiny_adapter(folder, base=None, seed=1, **config_overrides):
    """Write an adapter for the tiny checkpoint with the overrides `base`, and return its folder."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": "example/tiny",
        "r": 5,
        "lora_alpha": 7,
        "target_modules": ["q_proj", "v_proj"],
    } | config_overrides
    random, tensors = np.random.RandomState(seed), {}
    for name, values in random_weights(tiny_config(**base or {})).items():
        module = name.removesuffix(".weight")
        kind, prefix = module.rpartition(".")[2], f"base_model.model.{module}"
        if kind in (config.get("modules_to_save") or ()):
            tensors[f"{prefix}.weight"] = random.uniform(0.5, 1.5, values.shape)
        if kind not in config["target_modules"]:
            continue
        ranks = [rank for pattern, rank in config.get("rank_pattern", {}).items() if re.search(f"{pattern}$", module)]
        rank, (rows, columns) = (ranks or [config["r"]])[0], values.shape
        if kind == "embed_tokens":
            shapes = {"lora_embedding_A": (rank, rows), "lora_embedding_B": (columns, rank)}
        else:
            shapes = {"lora_A.weight": (rank, columns), "lora_B.weight": (rows, rank)}
        tensors |= {f"{prefix}.{part}": random.normal(0, 0.1, shape) for part, shape in shapes.items()}
        if config.get("use_dora"):
            tensors[f"{prefix}.lora_magnitude_vector"] = random.uniform(0.5, 2, rows)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file({name: array.astype(np.float32) for name, array in tensors.items()}, folder / "adapter_model.safetensors")
    return folder
