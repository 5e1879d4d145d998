"""OLMo 2 and OLMo 3."""

from support.tiny import Case, Conversion, ModelType, Weights


def _draw(config, random):
    weights, size = Weights(config, random), config["hidden_size"] // config["num_attention_heads"]

    def layer(name, index):
        weights.attention(f"{name}.self_attn")
        weights.norm(f"{name}.self_attn.q_norm", offset=-1)
        weights.norm(f"{name}.self_attn.k_norm", config["num_key_value_heads"] * size)
        weights.mlp(f"{name}.mlp", config["intermediate_size"])
        for place in ("post_attention", "post_feedforward"):
            weights.norm(f"{name}.{place}_layernorm")

    return weights.decoder(layer)


_OLMO3 = {
    "architectures": ["Olmo3ForCausalLM"],
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_theta": 5e5,
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128},
}
MODEL_TYPES = {"olmo2": ModelType({"architectures": ["Olmo2ForCausalLM"]}, _draw), "olmo3": ModelType(_OLMO3, _draw)}
CASES = {f"tiny-{name}": Case({"model_type": name}) for name in MODEL_TYPES}

_SMALL = {"vocab_size": 303, "hidden_size": 16, "intermediate_size": 10, "num_attention_heads": 4}
CONVERSIONS = {name: Conversion(_SMALL | {"model_type": name}) for name in MODEL_TYPES}
