"""Logprobs that transformers gave in float32, as build_scripts/record_reference.py recorded them."""

import json
from pathlib import Path

import numpy as np

from support.families import CASES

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

TINY_FAMILIES = {name: case.config for name, case in CASES.items()}
"""The same for each family. The prompt has 200 tokens, which should be several of any window."""


def load_reference(name):
    """Return a prompt's token ids, and the logprob of each but the first."""
    recording = json.loads((RECORDINGS / f"{name}.json").read_text())
    return tuple(recording["tokens"]), np.array(recording["logprobs"])
