"""Tiny random checkpoints. This module imports nothing of precast, so the reference recorder can use it."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from support.hybrid_weights import HYBRIDS, hybrid_weights, qwen_beside_vision_tower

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


_GEMMA = {
    "hidden_act": None,
    "hidden_activation": "gelu_pytorch_tanh",
    "head_dim": 20,
    "query_pre_attn_scalar": 28,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window": 24,
    "sliding_window_pattern": 2,
    "num_hidden_layers": 3,
}
FAMILIES = {
    "llama": {},
    "mistral": {"architectures": ["MistralForCausalLM"], "sliding_window": None},
    "mixtral": {"architectures": ["MixtralForCausalLM"], "num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], "attention_bias": None},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "head_dim": 20},
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "head_dim": 20,
        "num_experts": 19,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 43,
        "norm_topk_prob": True,
    },
    "gemma3_text": {"architectures": ["Gemma3ForCausalLM"], **_GEMMA},
    "gemma3": {"architectures": ["Gemma3ForConditionalGeneration"], **_GEMMA},
    "phi3": {"architectures": ["Phi3ForCausalLM"], "pad_token_id": 0, "original_max_position_embeddings": 1024},
    "smollm3": {"architectures": ["SmolLM3ForCausalLM"], "pad_token_id": 0},
    **HYBRIDS,
}
"""How each family's config differs from `CONFIG`."""


def tiny_config(**overrides):
    config = CONFIG | FAMILIES.get(overrides.get("model_type"), {}) | overrides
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
    weights, saved = random_weights(config, seed), config
    if config["model_type"] == "gemma3":
        weights, saved = beside_vision_tower(weights, config)
    if config["model_type"] in ("qwen3_5", "qwen3_5_moe"):
        weights, saved = qwen_beside_vision_tower(weights, config)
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
    return {name: values.astype(np.float32).astype(dtype) for name, values in weights.items()}


def draw_weights(config, random):
    """Map each tensor's name to what `random.normal` or `random.uniform` gives for it."""
    return (hybrid_weights if config["model_type"] in HYBRIDS else _attention_weights)(config, random)


def _attention_weights(config, random):
    width, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head_size = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * head_size, config["num_key_value_heads"] * head_size
    family, bias = config["model_type"], config.get("attention_bias")
    gemma, weights = family in ("gemma3", "gemma3_text"), {}

    def linear(name, rows, columns, bias=False, gain=1.0):
        weights[f"{name}.weight"] = random.normal(0, gain / columns**0.5, (rows, columns))
        if bias:
            weights[f"{name}.bias"] = random.normal(0, 0.3, rows)

    def norm(name, size=width):
        weights[f"{name}.weight"] = random.uniform(0.5, 1.5, size) - gemma

    def mlp(name, size, matrices=("gate_proj", "up_proj", "down_proj")):
        for matrix, shape in zip(matrices, [(size, width), (size, width), (width, size)], strict=True):
            linear(f"{name}.{matrix}", *shape, config["mlp_bias"])

    def mixture(name, count, *expert):
        linear(f"{name}.gate", count, width, gain=2.0)
        for number in range(count):
            mlp(f"{name}.experts.{number}", *expert)

    def stack(name, whole, parts):
        weights[f"{name}.{whole}.weight"] = np.concatenate([weights.pop(f"{name}.{part}.weight") for part in parts])

    linear("model.embed_tokens", vocabulary, width, gain=2.0)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        # Sharp attention makes a wrong position or a wrong page show in the logprobs.
        linear(f"{layer}.self_attn.q_proj", queries, width, bias or family == "qwen2", gain=2.0)
        linear(f"{layer}.self_attn.k_proj", keys, width, bias or family == "qwen2")
        linear(f"{layer}.self_attn.v_proj", keys, width, bias or family == "qwen2")
        linear(f"{layer}.self_attn.o_proj", width, queries, bias)
        norm(f"{layer}.post_attention_layernorm")
        if family == "mixtral":
            mixture(f"{layer}.block_sparse_moe", config["num_local_experts"], inner, ("w1", "w3", "w2"))
        elif family == "qwen3_moe" and index not in config.get("mlp_only_layers", ()):
            mixture(f"{layer}.mlp", config["num_experts"], config["moe_intermediate_size"])
        else:
            mlp(f"{layer}.mlp", inner)
        if gemma or family.startswith("qwen3"):
            norm(f"{layer}.self_attn.q_norm", head_size)
            norm(f"{layer}.self_attn.k_norm", head_size)
        if gemma:
            norm(f"{layer}.pre_feedforward_layernorm")
            norm(f"{layer}.post_feedforward_layernorm")
        if family == "phi3":
            stack(f"{layer}.self_attn", "qkv_proj", ("q_proj", "k_proj", "v_proj"))
            stack(f"{layer}.mlp", "gate_up_proj", ("gate_proj", "up_proj"))
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", vocabulary, width, gain=2.0)
    return weights


def beside_vision_tower(weights, config):
    """Lay out Gemma 3 as the hub has the sizes that see. One tensor stands for the tower."""
    outer = {name: config[name] for name in ("architectures", "model_type", "eos_token_id", "torch_dtype")}
    text = {name: value for name, value in config.items() if name not in outer} | {"model_type": "gemma3_text"}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    moved = {f"language_model.{name}": values for name, values in weights.items()}
    tower = {"vision_tower.vision_model.post_layernorm.weight": np.ones(8, np.float32)}
    return moved | tower, outer | {"text_config": text, "vision_config": vision | {"model_type": "siglip_vision_model"}}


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
