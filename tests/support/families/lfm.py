"""LFM2, LFM2-MoE and LFM3."""

from support.tiny import Case, Conversion, ModelType, Weights

_SHARED = {
    "layer_types": ["conv", "full_attention"],
    "conv_L_cache": 3,
    "norm_eps": 1e-4,
    "pad_token_id": 0,
    **dict.fromkeys(["rms_norm_eps", "hidden_act", "attention_bias", "mlp_bias"]),
}
_CONFIGS = {
    "lfm2": {
        "architectures": ["Lfm2ForCausalLM"],
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.25,
        "block_multiple_of": 7,
    },
    "lfm2_moe": {
        "architectures": ["Lfm2MoeForCausalLM"],
        "num_dense_layers": 1,
        "num_experts": 7,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 43,
    },
    "lfm3": {
        "architectures": ["Lfm3ForCausalLM"],
        "num_hidden_layers": 3,
        "layer_types": ["conv", "sliding_attention", "full_attention"],
        "conv_L_cache": 7,
        "head_dim": 20,
        "sliding_window": 24,
        "rope_theta": None,
    },
}
_MATRICES = ("w1", "w3", "w2")


def _draw(config, random):
    weights, third, inner = Weights(config, random), config["model_type"] == "lfm3", config["intermediate_size"]
    width, tensors = weights.width, weights.tensors
    if config.get("block_auto_adjust_ff_dim"):
        inner = int(config["block_ffn_dim_multiplier"] * (2 * inner // 3))
        inner += -inner % config["block_multiple_of"]

    def attention(name):
        weights.attention(name)
        for side in "qk":
            norm = f"{name}.{side}_{'norm' if third else 'layernorm'}"
            weights.norm(norm, config.get("head_dim") or width // weights.heads)
        if third:
            weights.linear(f"{name}.gate_proj", weights.heads)
        else:
            tensors[f"{name}.out_proj.weight"] = tensors.pop(f"{name}.o_proj.weight")

    def layer(name, index):
        for role in ("operator", "ffn", *["post_operator", "post_ffn"] * third):
            weights.norm(f"{name}.{role}_norm")
        kinds = config.get("layer_types")
        if kinds[index] != "conv" if kinds else index in config["full_attn_idxs"]:
            attention(f"{name}.self_attn")
        else:
            weights.linear(f"{name}.conv.in_proj", 3 * width)
            weights.normal(f"{name}.conv.conv.weight", (width, 1, config["conv_L_cache"]), 0.6)
            weights.linear(f"{name}.conv.out_proj", width)
        if index < config.get("num_dense_layers", config["num_hidden_layers"]):
            weights.mlp(f"{name}.feed_forward", inner, _MATRICES)
            return
        weights.linear(f"{name}.feed_forward.gate", config["num_experts"], gain=2.0)
        weights.normal(f"{name}.feed_forward.expert_bias", config["num_experts"], 0.2)
        for number in range(config["num_experts"]):
            weights.mlp(f"{name}.feed_forward.experts.{number}", config["moe_intermediate_size"], _MATRICES)

    return weights.decoder(layer, norm="model.embedding_norm")


MODEL_TYPES = {name: ModelType(_SHARED | config, _draw) for name, config in _CONFIGS.items()}

CASES = {
    # The first LFM2 configs list the layers that attend, and state no base for RoPE under this name.
    "tiny-lfm2": Case({"model_type": "lfm2", "layer_types": None, "full_attn_idxs": [1], "rope_theta": None}),
    "tiny-lfm2-moe": Case({"model_type": "lfm2_moe", "routed_scaling_factor": 1.5, "tie_word_embeddings": False}),
    "tiny-lfm3": Case({"model_type": "lfm3"}, in_ci=("determinism",)),
}

_SMALL = {"vocab_size": 303, "hidden_size": 16, "intermediate_size": 10, "num_attention_heads": 4}
CONVERSIONS = {
    "lfm2": Conversion({"model_type": "lfm2", **_SMALL}),
    "lfm2_moe": Conversion({"model_type": "lfm2_moe", **_SMALL, "num_experts": 3, "moe_intermediate_size": 5}),
    "lfm3": Conversion({"model_type": "lfm3", **_SMALL, "head_dim": 8}),
}
