"""gpt-oss, unquantized."""

from support.tiny import Case, Conversion, ModelType, Weights


def _draw(config, random):
    weights, count = Weights(config, random), config["num_local_experts"]
    width, inner = config["hidden_size"], config["intermediate_size"]

    def layer(name, index):
        weights.attention(f"{name}.self_attn", bias=True, output_bias=True)
        weights.normal(f"{name}.self_attn.sinks", config["num_attention_heads"], 4.0)
        weights.linear(f"{name}.mlp.router", count, gain=2.0, bias=True)
        for matrix, inputs, outputs in (("gate_up_proj", width, 2 * inner), ("down_proj", inner, width)):
            weights.normal(f"{name}.mlp.experts.{matrix}", (count, inputs, outputs), inputs**-0.5)
            weights.normal(f"{name}.mlp.experts.{matrix}_bias", (count, outputs), 0.3)
        for place in ("input", "post_attention"):
            weights.norm(f"{name}.{place}_layernorm")

    return weights.decoder(layer)


_CONFIG = {
    "architectures": ["GptOssForCausalLM"],
    "head_dim": 20,
    "attention_bias": True,
    "mlp_bias": None,
    "tie_word_embeddings": False,
    "sliding_window": 24,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128, "truncate": False},
}
MODEL_TYPES = {"gpt_oss": ModelType(_CONFIG, _draw)}

# One of its matrices has rows that fill a slot, and one has not.
_CLAMPED = {"model_type": "gpt_oss", "intermediate_size": 64, "swiglu_limit": 1.2}
CASES = {"tiny-gpt-oss": Case(_CLAMPED, in_ci=("aarch64", "determinism"))}

_SMALL = {"vocab_size": 303, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "head_dim": 4}
CONVERSIONS = {"gpt_oss": Conversion(_SMALL | {"model_type": "gpt_oss", "num_local_experts": 3})}
