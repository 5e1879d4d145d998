"""Llama and its near relatives."""

import numpy as np

from support.tiny import Case, Conversion, ModelType, Weights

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
_MINISTRAL = {
    "head_dim": 20,
    "rope_theta": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 32.0,
        "original_max_position_embeddings": 32,
        "mscale": 1.0,
        "mscale_all_dim": 0.8,
        "llama_4_scaling_beta": 0.25,
    },
}
_CONFIGS = {
    "ministral3": {"architectures": ["Ministral3ForCausalLM"], **_MINISTRAL},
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
}


def _draw(config, random):
    weights, family, bias = Weights(config, random), config["model_type"], config.get("attention_bias")
    gemma, inner, tensors = family in ("gemma3", "gemma3_text"), config["intermediate_size"], weights.tensors

    def mixture(name, count, *expert):
        weights.linear(f"{name}.gate", count, gain=2.0)
        for number in range(count):
            weights.mlp(f"{name}.experts.{number}", *expert, bias=config["mlp_bias"])

    def stack(name, whole, parts):
        tensors[f"{name}.{whole}.weight"] = np.concatenate([tensors.pop(f"{name}.{part}.weight") for part in parts])

    def layer(name, index):
        weights.norm(f"{name}.input_layernorm", offset=gemma)
        weights.attention(f"{name}.self_attn", bias or family == "qwen2", bias)
        weights.norm(f"{name}.post_attention_layernorm", offset=gemma)
        if family == "mixtral":
            mixture(f"{name}.block_sparse_moe", config["num_local_experts"], inner, ("w1", "w3", "w2"))
        elif family == "qwen3_moe" and index not in config.get("mlp_only_layers", ()):
            mixture(f"{name}.mlp", config["num_experts"], config["moe_intermediate_size"])
        else:
            weights.mlp(f"{name}.mlp", inner, bias=config["mlp_bias"])
        if gemma or family.startswith("qwen3"):
            for side in "qk":
                weights.norm(f"{name}.self_attn.{side}_norm", config["head_dim"], gemma)
        if gemma:
            for place in ("pre", "post"):
                weights.norm(f"{name}.{place}_feedforward_layernorm", offset=gemma)
        if family == "phi3":
            stack(f"{name}.self_attn", "qkv_proj", ("q_proj", "k_proj", "v_proj"))
            stack(f"{name}.mlp", "gate_up_proj", ("gate_proj", "up_proj"))

    return weights.decoder(layer, offset=gemma)


def _beside_vision_tower(weights, config):
    """Lay out Gemma 3 as the hub has the sizes that see. One tensor stands for the tower."""
    outer = {name: config[name] for name in ("architectures", "model_type", "eos_token_id", "torch_dtype")}
    text = {name: value for name, value in config.items() if name not in outer} | {"model_type": "gemma3_text"}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    moved = {f"language_model.{name}": values for name, values in weights.items()}
    tower = {"vision_tower.vision_model.post_layernorm.weight": np.ones(8, np.float32)}
    return moved | tower, outer | {"text_config": text, "vision_config": vision | {"model_type": "siglip_vision_model"}}


def _longrope(pairs):
    factors = {
        "short_factor": [1 + pair / 50 for pair in range(pairs)],
        "long_factor": [1 + pair for pair in range(pairs)],
    }
    return {"type": "longrope", **factors}


MODEL_TYPES = {name: ModelType(config, _draw) for name, config in _CONFIGS.items()}
MODEL_TYPES["gemma3"] = ModelType(_CONFIGS["gemma3"], _draw, _beside_vision_tower)

CASES = {
    "tiny-ministral3": Case({"model_type": "ministral3"}),
    "tiny-mistral": Case(
        {"model_type": "mistral", "sliding_window": 40, "head_dim": 48, "tie_word_embeddings": False},
        limit=0.0018,
        kv_dtype="f16",
    ),
    "tiny-mixtral": Case(
        {
            "model_type": "mixtral",
            "rope_theta": None,
            "rope_scaling": {"rope_type": "linear", "factor": 3.0},
        }
    ),
    "tiny-qwen2": Case(
        {
            "model_type": "qwen2",
            "use_sliding_window": True,
            "sliding_window": 65,
            "max_window_layers": 1,
            "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
        },
        limit=0.0018,
        kv_dtype="f16",
    ),
    "tiny-qwen3": Case(
        {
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
        limit=0.00075,
        kv_dtype="f16",
    ),
    "tiny-qwen3-moe": Case(
        {
            "model_type": "qwen3_moe",
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "norm_topk_prob": False,
        },
    ),
    # Its MLPs and its residual stream reach millions.
    "tiny-gemma3": Case(
        {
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
        limit=0.003,
        kv_dtype="f16",
    ),
    "tiny-phi3": Case(
        {
            "model_type": "phi3",
            "hidden_size": 120,
            "sliding_window": 2047,
            "partial_rotary_factor": 0.7,
            "original_max_position_embeddings": 256,
            "rope_scaling": _longrope(7),
        },
        limit=0.0018,
        kv_dtype="f16",
    ),
    "tiny-smollm3": Case(
        {"model_type": "smollm3", "num_hidden_layers": 4, "rope_theta": None}, limit=0.0018, kv_dtype="f16"
    ),
}
LONG_PHI3 = {
    "model_type": "phi3",
    "original_max_position_embeddings": 64,
    "rope_scaling": _longrope(6),
}
"""It has a recording too, which only a compile with `--long-context` matches."""

_SMALL = {"vocab_size": 303, "hidden_size": 16, "intermediate_size": 10, "num_attention_heads": 2, "head_dim": 8}
CONVERSIONS = {"ministral3": Conversion(_SMALL | {"model_type": "ministral3"})}
