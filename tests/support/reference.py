"""Logprobs that transformers gave in float32, as build_scripts/record_reference.py recorded them."""

import json
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parent.parent / "fixtures"
PROSE = FIXTURES / "prose.txt"
RECORDINGS = FIXTURES / "reference"

TINY_CHECKPOINTS = {
    "tiny-tied-bf16": {},
    "tiny-biased-f16": {
        "torch_dtype": "float16",
        "vocab_size": 307,
        "hidden_size": 87,
        "intermediate_size": 131,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 20,
        "tie_word_embeddings": False,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "tiny-llama3-f32": {
        "torch_dtype": "float32",
        "vocab_size": 1001,
        "hidden_size": 50,
        "intermediate_size": 77,
        "num_hidden_layers": 3,
        "num_attention_heads": 5,
        "num_key_value_heads": 5,
        "head_dim": 48,
        "tie_word_embeddings": False,
        # The prompt is longer than the original context, and each of the three bands holds several frequencies.
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
}
"""Overrides for `write_tiny_checkpoint`, by the name of the recording."""


def _longrope(pairs):
    factors = {
        "short_factor": [1 + pair / 50 for pair in range(pairs)],
        "long_factor": [1 + pair for pair in range(pairs)],
    }
    return {"type": "longrope", **factors}


# The prompt has 200 tokens: more than three of any window here, and more than any original context but one.
TINY_FAMILIES = {
    "tiny-mistral": {"model_type": "mistral", "sliding_window": 40, "head_dim": 48, "tie_word_embeddings": False},
    "tiny-mixtral": {
        "model_type": "mixtral",
        "rope_theta": None,
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
    "tiny-qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 65,
        "max_window_layers": 1,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    },
    "tiny-qwen3": {
        "model_type": "qwen3",
        "head_dim": 96,
        "attention_bias": True,
        "sliding_window": 8,
        "torch_dtype": None,
        "dtype": "float16",
        "rope_theta": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 8.0,
            "original_max_position_embeddings": 128,
            "beta_fast": 8,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
            "truncate": False,
        },
    },
    "tiny-qwen3-moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
    },
    # Its MLPs and its residual stream reach millions.
    "tiny-gemma3": {
        "model_type": "gemma3",
        "head_dim": 256,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "test_gains": {
            "up_proj.weight": 1e5,
            "post_attention_layernorm.weight": 1e6,
            "post_feedforward_layernorm.weight": 1e6,
        },
    },
    "tiny-phi3": {
        "model_type": "phi3",
        "hidden_size": 120,
        "sliding_window": 2047,
        "partial_rotary_factor": 0.7,
        "original_max_position_embeddings": 256,
        "rope_scaling": _longrope(7),
    },
    "tiny-phi3-long": {
        "model_type": "phi3",
        "original_max_position_embeddings": 64,
        "rope_scaling": _longrope(6),
    },
    "tiny-smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "rope_theta": None},
    "tiny-deepseek-v3": {
        "model_type": "deepseek_v3",
        "attention_bias": True,
        "rope_scaling": {
            "type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 128,
            "mscale": 1.0,
            "mscale_all_dim": 0.7,
        },
    },
    "tiny-qwen3.5": {"model_type": "qwen3_5_text"},
    "tiny-qwen3.5-moe": {"model_type": "qwen3_5_moe", "tie_word_embeddings": False, "linear_conv_kernel_dim": 3},
    "tiny-ling3": {"model_type": "bailing_hybrid"},
}


def load_reference(name):
    """Return a prompt's token ids, and the logprob of each but the first."""
    recording = json.loads((RECORDINGS / f"{name}.json").read_text())
    return tuple(recording["tokens"]), np.array(recording["logprobs"])
