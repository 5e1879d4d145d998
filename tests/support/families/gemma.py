"""Gemma 2 and Gemma 4."""

from support.tiny import Case, Conversion, ModelType, Weights

_GEMMA = {"hidden_act": None, "hidden_activation": "gelu_pytorch_tanh", "head_dim": 20, "sliding_window": 24}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA4 = _GEMMA | {
    "architectures": ["Gemma4ForCausalLM"],
    "global_head_dim": 40,
    "layer_types": [_SLIDING, _FULL],
    "final_logit_softcapping": 6.0,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "rope_theta": None,
    "rope_parameters": {
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5e4},
        _SLIDING: {"rope_type": "default", "rope_theta": 700.0},
    },
}
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


def _draw_gemma2(config, random):
    weights = Weights(config, random)

    def layer(name, index):
        weights.attention(f"{name}.self_attn")
        weights.mlp(f"{name}.mlp", config["intermediate_size"])
        for place in _NORMS:
            weights.norm(f"{name}.{place}_layernorm", offset=1)

    return weights.decoder(layer, offset=1)


class _Gemma4(Weights):
    def heads_of(self, name, full, shared):
        config = self.config
        size, one_matrix = config["global_head_dim" if full else "head_dim"], full and config.get("attention_k_eq_v")
        kv_heads = config["num_global_key_value_heads" if one_matrix else "num_key_value_heads"]
        self.linear(f"{name}.q_proj", self.heads * size)
        # Scores have no scale but that of these norms.
        self.tensors[f"{name}.q_norm.weight"] = self.random.uniform(1 / size**0.5, 3 / size**0.5, size)
        if not shared:
            for side in "k" if one_matrix else "kv":
                self.linear(f"{name}.{side}_proj", kv_heads * size)
            self.norm(f"{name}.k_norm", size)
        self.linear(f"{name}.o_proj", self.width, self.heads * size)

    def experts(self, name):
        count, inner = self.config["num_experts"], self.config["moe_intermediate_size"]
        self.linear(f"{name}.router.proj", count, gain=2 * self.width**0.5)
        for part, size in (("scale", self.width), ("per_expert_scale", count)):
            self.tensors[f"{name}.router.{part}"] = self.random.uniform(0.5, 1.5, size)
        self.normal(f"{name}.experts.gate_up_proj", (count, 2 * inner, self.width), self.width**-0.5)
        self.normal(f"{name}.experts.down_proj", (count, self.width, inner), inner**-0.5)
        for place, number in (("post", 1), ("pre", 2), ("post", 2)):
            self.norm(f"{name}.{place}_feedforward_layernorm_{number}")

    def layer(self, name, index):
        config = self.config
        shared = index >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
        self.heads_of(f"{name}.self_attn", config["layer_types"][index] == _FULL, shared)
        self.mlp(f"{name}.mlp", config["intermediate_size"] << (shared and config.get("use_double_wide_mlp", False)))
        for place in _NORMS:
            self.norm(f"{name}.{place}_layernorm")
        self.tensors[f"{name}.layer_scalar"] = self.random.uniform(0.5, 0.9, 1)
        if config.get("enable_moe_block"):
            self.experts(name)
        if size := config["hidden_size_per_layer_input"]:
            self.linear(f"{name}.per_layer_input_gate", size)
            self.linear(f"{name}.per_layer_projection", self.width, size)
            self.norm(f"{name}.post_per_layer_input_norm")


def _draw_gemma4(config, random):
    weights = _Gemma4(config, random)
    if size := config["hidden_size_per_layer_input"]:
        columns = config["num_hidden_layers"] * size
        weights.linear("model.embed_tokens_per_layer", config["vocab_size_per_layer_input"], columns, gain=2.0)
        weights.linear("model.per_layer_model_projection", columns)
        weights.norm("model.per_layer_projection_norm", size)
    return weights.decoder(weights.layer)


def _beside_towers(weights, config):
    """Lay out Gemma 4 as the hub has it, with no tensor of a tower."""
    outer = {name: config[name] for name in ("architectures", "model_type", "tie_word_embeddings")}
    text = {name: value for name, value in config.items() if name != "architectures"}
    text |= {"model_type": f"{config['model_type']}_text", "use_bidirectional_attention": "vision"}
    moved = {name.replace("model.", "model.language_model.", 1): each for name, each in weights.items()}
    return moved, outer | {"text_config": text, "vision_config": None, "audio_config": None}


MODEL_TYPES = {
    "gemma2": ModelType(
        _GEMMA
        | {
            "architectures": ["Gemma2ForCausalLM"],
            "query_pre_attn_scalar": 28,
            "attn_logit_softcapping": 3.0,
            "final_logit_softcapping": 6.0,
        },
        _draw_gemma2,
    ),
    "gemma4_text": ModelType(_GEMMA4, _draw_gemma4),
    "gemma4": ModelType(_GEMMA4 | {"architectures": ["Gemma4ForConditionalGeneration"]}, _draw_gemma4, _beside_towers),
    "gemma4_unified": ModelType(
        _GEMMA4 | {"architectures": ["Gemma4UnifiedForConditionalGeneration"]}, _draw_gemma4, _beside_towers
    ),
}

SHARING = {
    "model_type": "gemma4",
    "num_hidden_layers": 4,
    "layer_types": [_SLIDING, _FULL] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": 331,
}
_ONE_MATRIX = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_EXPERTS = _ONE_MATRIX | {
    "model_type": "gemma4_text",
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 43,
}
CASES = {
    "tiny-gemma2": Case({"model_type": "gemma2"}),
    "tiny-gemma4": Case(SHARING, in_ci=("cuda", "determinism")),
    "tiny-gemma4-moe": Case(_EXPERTS | {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2}),
    "tiny-gemma4-unified": Case(_ONE_MATRIX | {"model_type": "gemma4_unified"}),
}

_SMALL = {"vocab_size": 303, "hidden_size": 16, "intermediate_size": 10, "num_attention_heads": 2, "head_dim": 4}
_SMALL_GEMMA4 = _SMALL | {"global_head_dim": 16}
CONVERSIONS = {
    # The converter writes no RoPE base, and no scale of queries.
    "gemma2": Conversion(_SMALL | {"model_type": "gemma2", "query_pre_attn_scalar": 4}),
    "gemma4": Conversion(SHARING | _SMALL_GEMMA4 | {"hidden_size_per_layer_input": 2}),
    "gemma4_moe": Conversion(_EXPERTS | _SMALL_GEMMA4 | {"num_experts": 3, "moe_intermediate_size": 5}),
}
