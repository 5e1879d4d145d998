"""The models behind tests/fixtures/gguf, which llama.cpp's own converter wrote. This imports nothing of precast."""

import zlib
from pathlib import Path

import ml_dtypes
import numpy as np

CONVERTED = Path(__file__).parent.parent / "fixtures" / "gguf"

_SHARED = {
    "vocab_size": 303,
    "hidden_size": 16,
    "intermediate_size": 10,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_ORIGINAL = {"original_max_position_embeddings": 64}
_DIFFERENCES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": False,
        "head_dim": 12,
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | _ORIGINAL,
    },
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": None},
    "qwen2": {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "beta_fast": 4.0} | _ORIGINAL},
    "qwen3": {"head_dim": 12},
    "qwen3_moe": {
        "head_dim": 6,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7,
        "norm_topk_prob": True,
    },
    "gemma3_text": {
        "num_hidden_layers": 6,
        "head_dim": 6,
        "query_pre_attn_scalar": 6,
        "sliding_window": 24,
        "rope_local_base_freq": 700.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {
        "sliding_window": 40,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.25, 1.5], "long_factor": [2.0, 4.0, 8.0]},
        **_ORIGINAL,
    },
    "smollm3": {"num_hidden_layers": 3, "no_rope_layers": [0, 1, 1]},
}
CONFIGS = {family: _SHARED | {"model_type": family} | fields for family, fields in _DIFFERENCES.items()}

_SMALL = {"vocab_size": 303, "hidden_size": 16, "intermediate_size": 10, "num_attention_heads": 2}
_LATENT = {
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 5,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 5,
    "norm_topk_prob": True,
}
# llama.cpp runs only keys and values of one size.
_DELTA = {"num_key_value_heads": 1, "head_dim": 16, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
_HYBRID_DIFFERENCES = {
    "deepseek_v3": _LATENT
    | {
        "q_lora_rank": 9,
        "n_routed_experts": 8,
        "rope_scaling": {"type": "yarn", "factor": 16.0, "mscale": 0.7, "mscale_all_dim": 0.7} | _ORIGINAL,
    },
    "qwen3_5_text": _DELTA | {"mtp_num_hidden_layers": 1},
    "qwen3_5_moe_text": _DELTA
    | {
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "full_attention_interval": 3,
        "num_experts": 3,
        "moe_intermediate_size": 5,
        "shared_expert_intermediate_size": 7,
    },
    "bailing_hybrid": _LATENT
    | {
        "head_dim": 4,
        "num_experts": 8,
        "num_nextn_predict_layers": 1,
        "moe_shared_expert_intermediate_size": 5,
        "kda_lower_bound": -4.0,
        "no_kda_lora": True,
        "score_function": "sigmoid",
        "gated_attention_proj_granularity_type": "head_wise",
    },
}
HYBRIDS = {family: _SMALL | {"model_type": family} | fields for family, fields in _HYBRID_DIFFERENCES.items()}
"""Overrides for `write_tiny_checkpoint`."""


def settings(model):
    """All that a model and its layers hold, to five digits, since a GGUF file has its numbers as float32."""
    if isinstance(model, float):
        return float(f"{model:.5g}")
    if isinstance(model, list | tuple):
        return [settings(part) for part in model]
    if hasattr(model, "__dict__"):
        return type(model), {name: settings(part) for name, part in vars(model).items()}
    return model


def original_values(name, shape):
    """Random values that follow from a tensor's name, so that no copy of the originals need be kept."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    values = random.uniform(0.5, 1.5, shape) if len(shape) == 1 else random.normal(0, 1.5 / shape[-1] ** 0.5, shape)
    return values.astype(np.float32).astype(ml_dtypes.bfloat16)
