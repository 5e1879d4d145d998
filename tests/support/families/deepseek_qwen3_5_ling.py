"""Random weights for the families with latent attention or a delta rule, under their published names."""

import numpy as np

from support.tiny import Case, Conversion, ModelType, Weights

_LATENT = {"kv_lora_rank": 44, "qk_nope_head_dim": 18, "qk_rope_head_dim": 10, "v_head_dim": 21}
_GROUPED = {
    "moe_intermediate_size": 43,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 6,
    "tie_word_embeddings": False,
    "mlp_bias": None,
}
QWEN = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 24,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 18,
    "rope_theta": None,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 2, 2],
        "mrope_interleaved": True,
    },
    "mlp_bias": None,
}
QWEN_EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 43,
    "shared_expert_intermediate_size": 50,
}
_CONFIGS = {
    "deepseek_v3": {
        "architectures": ["DeepseekV3ForCausalLM"],
        **_LATENT,
        **_GROUPED,
        "q_lora_rank": 40,
        "n_routed_experts": 12,
        "n_shared_experts": 2,
        "scoring_func": "sigmoid",
    },
    "qwen3_5": {"architectures": ["Qwen3_5ForConditionalGeneration"], **QWEN},
    "qwen3_5_text": {"architectures": ["Qwen3_5ForCausalLM"], **QWEN},
    "qwen3_5_moe": {"architectures": ["Qwen3_5MoeForConditionalGeneration"], **QWEN, **QWEN_EXPERTS},
    "qwen3_5_moe_text": {"architectures": ["Qwen3_5MoeForCausalLM"], **QWEN, **QWEN_EXPERTS},
    "bailing_hybrid": {
        "architectures": ["BailingMoeV3ForCausalLM"],
        **_LATENT,
        **_GROUPED,
        "num_hidden_layers": 4,
        "layer_group_size": 2,
        "head_dim": 20,
        "short_conv_kernel_size": 4,
        "num_experts": 12,
        "num_shared_experts": 1,
        "pad_token_id": 0,
        "kda_safe_gate": True,
        "kda_lower_bound": -5.0,
        "expert_swiglu_limit_list": [0, 0.7, 0, 0.7],
        "share_expert_swiglu_limit_list": [0, 0, 0.5, 0.5],
    },
}


_ONE_GROUP = _CONFIGS["deepseek_v3"] | {"n_group": 1, "topk_group": 1, "n_routed_experts": 5, "n_shared_experts": 1}
_CONFIGS["glm4_moe_lite"] = _ONE_GROUP | {"architectures": ["Glm4MoeLiteForCausalLM"]}
_CONFIGS["kimi_k2"] = _ONE_GROUP | {
    "moe_layer_freq": 1,
    "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
    | dict.fromkeys(("beta_fast", "beta_slow", "mscale", "mscale_all_dim"), 1.0),
}


class HybridWeights(Weights):
    def __init__(self, config, random):
        super().__init__(config, random)
        self.family, self.bias = config["model_type"], config["attention_bias"]
        self.qwen, self.ling = self.family.startswith("qwen"), self.family == "bailing_hybrid"

    def norm(self, name, size=None, offset=None):
        super().norm(name, size, self.qwen if offset is None else offset)

    def mixture(self, name):
        config = self.config
        count, size = config.get("n_routed_experts") or config["num_experts"], config["moe_intermediate_size"]
        self.linear(f"{name}.gate", count, gain=2.0)
        for number in range(count):
            self.mlp(f"{name}.experts.{number}", size)
        if self.qwen:
            self.mlp(f"{name}.shared_expert", config["shared_expert_intermediate_size"])
            self.linear(f"{name}.shared_expert_gate", 1)
        else:
            bias = "expert_bias" if self.ling else "e_score_correction_bias"
            self.tensors[f"{name}.gate.{bias}"] = self.random.normal(0, 0.2, count)
            self.mlp(f"{name}.shared_experts", size * (config.get("n_shared_experts") or config["num_shared_experts"]))
        if self.family == "qwen3_5_moe":
            gate, up, down = (
                np.stack([self.tensors.pop(f"{name}.experts.{number}.{part}_proj.weight") for number in range(count)])
                for part in ("gate", "up", "down")
            )
            self.tensors[f"{name}.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
            self.tensors[f"{name}.experts.down_proj"] = down

    def latent_attention(self, name):
        rank, plain, turning, values = (self.config[field] for field in _LATENT)
        if query_rank := self.config.get("q_lora_rank"):
            self.linear(f"{name}.q_a_proj", query_rank, bias=self.bias)
            self.norm(f"{name}.q_a_layernorm", query_rank)
        self.linear(f"{name}.{'q_b_proj' if query_rank else 'q_proj'}", self.heads * (plain + turning), query_rank, 2.0)
        self.linear(f"{name}.kv_a_proj_with_mqa", rank + turning, bias=self.bias)
        self.norm(f"{name}.kv_a_layernorm", rank)
        self.linear(f"{name}.kv_b_proj", self.heads * (plain + values), rank)
        self.linear(f"{name}.{'dense' if self.ling else 'o_proj'}", self.width, self.heads * values, bias=self.bias)
        if self.ling:
            self.linear(f"{name}.g_proj", self.heads)

    def gated_attention(self, name):
        size = self.config["head_dim"]
        self.linear(f"{name}.q_proj", 2 * self.heads * size, bias=self.bias)
        for side in "kv":
            self.linear(f"{name}.{side}_proj", self.config["num_key_value_heads"] * size, bias=self.bias)
        self.linear(f"{name}.o_proj", self.width, self.heads * size, bias=self.bias)
        for side in "qk":
            self.norm(f"{name}.{side}_norm", size)

    def decays(self, name, heads, channels):
        # Slow decays, so that a state which is lost or stale shows in the logprobs long after.
        self.tensors[f"{name}.A_log"] = self.random.uniform(-0.5, 0.5, heads)
        self.tensors[f"{name}.dt_bias"] = self.random.uniform(-6, -2, channels)

    def convolution(self, name, channels, taps):
        self.tensors[f"{name}.weight"] = self.random.normal(0, 0.6, (channels, 1, taps))

    def gated_delta_net(self, name):
        config = self.config
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
        for part, rows in {"qkv": channels, "z": heads * size, "b": heads, "a": heads}.items():
            self.linear(f"{name}.in_proj_{part}", rows)
        self.convolution(f"{name}.conv1d", channels, config["linear_conv_kernel_dim"])
        self.decays(name, heads, heads)
        self.norm(f"{name}.norm", size, offset=0)
        self.linear(f"{name}.out_proj", self.width, heads * size)

    def kimi_delta_attention(self, name):
        inner = self.heads * self.config["head_dim"]
        for part in "qkvfg":
            self.linear(f"{name}.{part}_proj", inner)
        for part in "qkv":
            self.convolution(f"{name}.{part}_conv1d", inner, self.config["short_conv_kernel_size"])
        self.linear(f"{name}.b_proj", self.heads)
        self.decays(name, self.heads, inner)
        self.norm(f"{name}.o_norm", self.config["head_dim"])
        self.linear(f"{name}.o_proj", self.width, inner)

    def layer(self, name, index):
        config = self.config
        attends = (index + 1) % (config.get("full_attention_interval") or config.get("layer_group_size") or 1) == 0
        self.norm(f"{name}.input_layernorm")
        if self.qwen:
            self.gated_attention(f"{name}.self_attn") if attends else self.gated_delta_net(f"{name}.linear_attn")
        else:
            mixer = self.latent_attention if attends else self.kimi_delta_attention
            mixer(f"{name}.{'attention' if self.ling else 'self_attn'}")
        self.norm(f"{name}.post_attention_layernorm")
        if "moe_intermediate_size" in config and index >= config.get("first_k_dense_replace", 0):
            self.mixture(f"{name}.mlp")
        else:
            self.mlp(f"{name}.mlp", config["intermediate_size"])


def _draw(config, random):
    weights = HybridWeights(config, random)
    embedding = "model.word_embeddings" if weights.ling else "model.embed_tokens"
    return weights.decoder(weights.layer, embedding, offset=weights.qwen)


def qwen_beside_vision_tower(weights, config):
    """Lay out Qwen3.5 as the hub has it. One tensor stands for the tower, and one for multi-token prediction."""
    outer = {name: config[name] for name in ("architectures", "model_type", "tie_word_embeddings")}
    text = {name: value for name, value in config.items() if name != "architectures"}
    text |= {"model_type": f"{config['model_type']}_text", "mtp_num_hidden_layers": 1}
    moved = {name.replace("model.", "model.language_model.", 1): values for name, values in weights.items()}
    others = {name: np.ones(8, np.float32) for name in ("model.visual.merger.norm.weight", "mtp.norm.weight")}
    return moved | others, outer | {"text_config": text}


MODEL_TYPES = {name: ModelType(config, _draw) for name, config in _CONFIGS.items()}
MODEL_TYPES |= {name: ModelType(_CONFIGS[name], _draw, qwen_beside_vision_tower) for name in ("qwen3_5", "qwen3_5_moe")}

CASES = {
    "tiny-glm4.7-flash": Case({"model_type": "glm4_moe_lite"}),
    "tiny-kimi-k2": Case({"model_type": "kimi_k2"}),
    "tiny-deepseek-v3": Case(
        {
            "model_type": "deepseek_v3",
            "attention_bias": True,
            "rope_scaling": {
                "type": "yarn",
                "factor": 8.0,
                "original_max_position_embeddings": 128,
                "mscale": 1.0,
                "mscale_all_dim": 0.7,
            },
        }
    ),
    "tiny-qwen3.5": Case({"model_type": "qwen3_5_text"}, limit=0.00022, kv_dtype="f16"),
    "tiny-qwen3.5-moe": Case(
        {"model_type": "qwen3_5_moe", "tie_word_embeddings": False, "linear_conv_kernel_dim": 3}, in_ci=("determinism",)
    ),
    "tiny-ling3": Case({"model_type": "bailing_hybrid"}, in_ci=("cuda", "metal", "determinism")),
}

_SMALL = {"vocab_size": 303, "hidden_size": 16, "intermediate_size": 10, "moe_intermediate_size": 5, "q_lora_rank": 9}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 12, "norm_topk_prob": True}
CONVERSIONS = {name: Conversion(_SMALL | {"model_type": name}) for name in ("glm4_moe_lite", "kimi_k2")}
