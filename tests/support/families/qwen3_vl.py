"""Qwen3-VL, as the hub has it: beside a vision tower, with each layer's experts in two tensors, stored by column."""

import numpy as np

from support.families import llama
from support.tiny import Case, ModelType

_ROPE = {"rope_type": "default", "mrope_section": [4, 3, 3], "mrope_interleaved": True}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "deepstack_visual_indexes": []}


def _publish(weights, config):
    for layer in range(config["num_hidden_layers"] if "num_experts" in config else 0):
        name, experts = f"model.layers.{layer}.mlp.experts", range(config["num_experts"])
        for whole, parts in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
            each = [np.concatenate([weights.pop(f"{name}.{at}.{part}.weight") for part in parts]).T for at in experts]
            weights[f"{name}.{whole}"] = np.ascontiguousarray(each)
    outer = {name: config[name] for name in ("architectures", "model_type", "tie_word_embeddings")}
    text = {name: value for name, value in config.items() if name not in outer}
    moved = {name.replace("model.", "model.language_model.", 1): values for name, values in weights.items()}
    return moved, outer | {"text_config": text, "vision_config": _VISION}


def _beside_tower(text_type, architecture):
    text = llama.MODEL_TYPES[text_type]
    config = text.config | {"architectures": [architecture], "rope_scaling": _ROPE}
    return ModelType(config, lambda config, random: text.draw(config | {"model_type": text_type}, random), _publish)


MODEL_TYPES = {
    "qwen3_vl": _beside_tower("qwen3", "Qwen3VLForConditionalGeneration"),
    "qwen3_vl_moe": _beside_tower("qwen3_moe", "Qwen3VLMoeForConditionalGeneration"),
}
CASES = {
    "tiny-qwen3-vl": Case({"model_type": "qwen3_vl"}),
    "tiny-qwen3-vl-moe": Case({"model_type": "qwen3_vl_moe", "norm_topk_prob": False}),
}
