"""Nemotron-H and Granite, which have Mamba-2 layers."""

from support.tiny import Case, Conversion, ModelType, Weights


def _mamba(weights, name, heads, head_size, groups, state_size, taps):
    inner, uniform = heads * head_size, weights.random.uniform
    channels = inner + 2 * groups * state_size
    weights.linear(f"{name}.in_proj", inner + channels + heads)
    weights.normal(f"{name}.conv1d.weight", (channels, 1, taps), 0.6)
    weights.normal(f"{name}.conv1d.bias", channels, 0.3)
    # Slow decays, so that a state which is lost or stale shows in the logprobs long after.
    weights.tensors |= {f"{name}.A_log": uniform(-1.5, 0, heads), f"{name}.dt_bias": uniform(-4, -1, heads)}
    weights.normal(f"{name}.D", heads, 0.5)
    weights.norm(f"{name}.norm", inner)
    weights.linear(f"{name}.out_proj", weights.width, inner)


def _draw_nemotron(config, random):
    weights, matrices, bias = Weights(config, random), ("up_proj", "down_proj"), config["mlp_bias"]

    def experts(name):
        count, latent = config["n_routed_experts"], config.get("moe_latent_size")
        weights.linear(f"{name}.gate", count, gain=2.0)
        weights.normal(f"{name}.gate.e_score_correction_bias", count, 0.2)
        weights.mlp(f"{name}.shared_experts", config["moe_shared_expert_intermediate_size"], matrices, bias)
        if latent:
            weights.mlp(name, latent, ("fc1_latent_proj", "fc2_latent_proj"), bias)
        width, inner = latent or weights.width, config["moe_intermediate_size"]
        for number in range(count):
            weights.linear(f"{name}.experts.{number}.up_proj", inner, width)
            weights.linear(f"{name}.experts.{number}.down_proj", width, inner)

    def layer(_, index):
        name = f"backbone.layers.{index}"
        weights.norm(f"{name}.norm")
        match config["hybrid_override_pattern"][index]:
            case "M":
                fields = "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
                _mamba(weights, f"{name}.mixer", *map(config.get, fields))
            case "*":
                weights.attention(f"{name}.mixer")
            case "-":
                weights.mlp(f"{name}.mixer", config["intermediate_size"], matrices, bias)
            case "E":
                experts(f"{name}.mixer")

    return weights.decoder(layer, "backbone.embeddings", "backbone.norm_f")


def _draw_granite(config, random):
    weights, width, inner = Weights(config, random), config["hidden_size"], config["intermediate_size"]

    def layer(name, index):
        for norm in ("input", "post_attention"):
            weights.norm(f"{name}.{norm}_layernorm")
        if "layer_types" in config and config["layer_types"][index] == "mamba":
            fields = "n_heads", "d_head", "n_groups", "d_state", "d_conv"
            _mamba(weights, f"{name}.mamba", *(config[f"mamba_{field}"] for field in fields))
        else:
            weights.attention(f"{name}.self_attn", config["attention_bias"], config["attention_bias"])
        if config["model_type"] == "granite":
            weights.mlp(f"{name}.mlp", inner, bias=config["mlp_bias"])
        if count := config.get("num_local_experts"):
            weights.linear(f"{name}.block_sparse_moe.router.layer", count, gain=2.0)
            weights.normal(f"{name}.block_sparse_moe.input_linear.weight", (count, 2 * inner, width), width**-0.5)
            weights.normal(f"{name}.block_sparse_moe.output_linear.weight", (count, width, inner), inner**-0.5)
        if size := config.get("shared_intermediate_size"):
            weights.linear(f"{name}.shared_mlp.input_linear", 2 * size)
            weights.linear(f"{name}.shared_mlp.output_linear", width, size)

    return weights.decoder(layer)


_NEMOTRON = {
    "architectures": ["NemotronHForCausalLM"],
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "M*-",
    "head_dim": 20,
    "mamba_num_heads": 6,
    "mamba_head_dim": 18,
    "n_groups": 2,
    "ssm_state_size": 20,
    "conv_kernel": 4,
    "layer_norm_epsilon": 1e-4,
    "rms_norm_eps": 1e-4,
    "tie_word_embeddings": False,
    "hidden_act": None,
}
_NEMOTRON_EXPERTS = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 43,
    "moe_shared_expert_intermediate_size": 50,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.7, "logits_scaling": 1.5}
_GRANITE_EXPERTS = _GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 2, "mlp_bias": None}
_GRANITE_HYBRID = _GRANITE_EXPERTS | {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "shared_intermediate_size": 50,
    "layer_types": ["mamba", "attention"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 8,
    "mamba_d_head": 18,
    "mamba_n_groups": 1,
    "mamba_d_state": 20,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}
MODEL_TYPES = {
    "nemotron_h": ModelType(_NEMOTRON, _draw_nemotron),
    "granite": ModelType(_GRANITE | {"architectures": ["GraniteForCausalLM"]}, _draw_granite),
    "granitemoe": ModelType(_GRANITE_EXPERTS | {"architectures": ["GraniteMoeForCausalLM"]}, _draw_granite),
    "granitemoehybrid": ModelType(_GRANITE_HYBRID, _draw_granite),
}

CASES = {
    "tiny-nemotron-h": Case(
        {
            "model_type": "nemotron_h",
            "num_hidden_layers": 5,
            "hybrid_override_pattern": "M-*ME",
            **_NEMOTRON_EXPERTS,
            "moe_latent_size": 40,
            "mlp_bias": True,
            "time_step_limit": [0.02, 0.3],
        },
        in_ci=("determinism",),
    ),
    "tiny-granite": Case({"model_type": "granite", "num_hidden_layers": 1}),
    "tiny-granite-hybrid": Case({"model_type": "granitemoehybrid"}),
}

# With Mamba-2, the converter needs a vocabulary that divides by 8, and for Nemotron-H an inner size that does by 64.
_SMALL = {"vocab_size": 304, "hidden_size": 16, "intermediate_size": 10, "num_attention_heads": 4}
_SMALL_NEMOTRON = _SMALL | {"model_type": "nemotron_h", "head_dim": 6, "mamba_num_heads": 4, "mamba_head_dim": 16}
_SMALL_HYBRID = _SMALL | {"model_type": "granitemoehybrid", "mamba_d_head": 4, "shared_intermediate_size": 7}
_FEW_EXPERTS = _NEMOTRON_EXPERTS | {"moe_intermediate_size": 10, "moe_shared_expert_intermediate_size": 7}
CONVERSIONS = {
    "nemotron_h": Conversion(_SMALL_NEMOTRON),
    "nemotron_h_moe": Conversion(
        _SMALL_NEMOTRON | _FEW_EXPERTS | {"hybrid_override_pattern": "M*E", "moe_latent_size": 6}
    ),
    "granite": Conversion(_SMALL | {"model_type": "granite", "attention_bias": True, "mlp_bias": True}),
    "granitemoe": Conversion(_SMALL | {"model_type": "granitemoe"}),
    "granitemoehybrid": Conversion(_SMALL_HYBRID),
    "granitemoehybrid_dense": Conversion(_SMALL_HYBRID | {"num_local_experts": 0, "num_experts_per_tok": 0}),
}
