"""Tiny random checkpoints. This module imports nothing of precast, so the reference recorder can use it."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from support.families import MODEL_TYPES

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = (  # noqa: SIM905
    "Ġ t, Ġ a, i n, h e, r e, o n, e r, Ġt he, Ġ s, a t, Ġ o, e n, Ġ c, e s, Ġ w, i s, n d, i t, o r, Ġ p, a n, e d, "
    "Ġ f, a l, Ġ b, a r, in g, o u, Ġ in, Ġa nd, Ġo f, Ġ m, l e, Ġt o, i c, Ġ d, a s, u s, l l, Ġ is, Ċ Ċ, Ã ©"
).split(", ")

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

# No size divides by 16 or 32, and the head has 30 more rows than the tokenizer has tokens.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 331,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "mlp_bias": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "bfloat16",
}


def model_type_of(config):
    """One that has no entry is written as a Llama."""
    return MODEL_TYPES.get(config.get("model_type"), MODEL_TYPES["llama"])


def tiny_config(**overrides):
    config = CONFIG | model_type_of(overrides).config | overrides
    return {
        name: value for name, value in config.items() if value is not None or name in ("sliding_window", "q_lora_rank")
    }


def write_tiny_checkpoint(folder, seed=0, **config_overrides):
    """Write a checkpoint as transformers would save it, and return its folder.

    `model_type` chooses the family. A field given as None is left out, unless its default is not None.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = tiny_config(**config_overrides)
    weights, saved = model_type_of(config).publish(random_weights(config, seed), config)
    documents = {
        "config.json": saved,
        "generation_config.json": {"eos_token_id": config["eos_token_id"]},
        "tokenizer.json": tiny_tokenizer(config["vocab_size"]),
        "tokenizer_config.json": {
            "bos_token": "<|im_start|>",
            "eos_token": "<|im_end|>",
            "chat_template": CHAT_TEMPLATE,
        },
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, ensure_ascii=False), encoding="utf-8")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def random_weights(config, seed=0):
    # NumPy has frozen this generator's stream, which the recorded logprobs rest on.
    random = np.random.RandomState(seed)
    name = config.get("dtype") or config["torch_dtype"]
    dtype = ml_dtypes.bfloat16 if name == "bfloat16" else np.dtype(name)
    weights = draw_weights(config, random)
    # A field of the tests' own, which multiplies the tensors whose names end in some way.
    for ending, gain in config.get("test_gains", {}).items():
        weights |= {name: values * gain for name, values in weights.items() if name.endswith(ending)}
    return {
        name: values if values.dtype.kind == "i" else values.astype(np.float32).astype(dtype)
        for name, values in weights.items()
    }


def draw_weights(config, random):
    """Map each tensor's name to what `random.normal` or `random.uniform` gives for it."""
    return model_type_of(config).draw(config, random)


def tiny_tokenizer(vocab_size=CONFIG["vocab_size"]):
    """A byte-level BPE of 301 tokens: the special tokens, byte b as token 3 + b, and the merges that fit."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in printable]
    alphabet = [chr(byte if byte in printable else 256 + hidden.index(byte)) for byte in range(256)]
    merges = MERGES[: max(vocab_size - len(SPECIAL_TOKENS) - len(alphabet), 0)]
    tokens = SPECIAL_TOKENS + alphabet + [merge.replace(" ", "") for merge in merges]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": index, "content": token, **flags} for index, token in enumerate(SPECIAL_TOKENS)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": None,
            "continuing_subword_prefix": None,
            "end_of_word_suffix": None,
            "fuse_unk": False,
            "byte_fallback": False,
            "ignore_merges": False,
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": merges,
        },
    }
