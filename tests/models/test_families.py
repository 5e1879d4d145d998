import math
import re

import numpy as np
import pytest

from precast.models.config import ConfigError
from precast.models.families import define
from support.checkpoints import CONFIG, tiny_config
from support.conversions import settings

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}


def test_older_and_newer_spellings_of_rope_give_the_same_model():
    older = CONFIG | {"rope_theta": 5e5, "rope_scaling": {"type": "llama3", **LLAMA3}}
    newer = CONFIG | {"rope_theta": None, "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}
    assert define(older).groups == define(newer).groups != define(CONFIG).groups


def test_linear_scaling_slows_every_frequency():
    rope = define(CONFIG | {"rope_scaling": {"rope_type": "linear", "factor": 4}}).config.rope
    np.testing.assert_allclose(rope.frequencies, 10000.0 ** (-np.arange(6) / 6) / 4)


def test_a_divisor_for_each_pair_can_spell_llama3_scaling():
    plain, scaled = (define(CONFIG | {"rope_scaling": way}).config.rope for way in (None, {"type": "llama3", **LLAMA3}))
    factors = np.divide(plain.frequencies, scaled.frequencies).tolist()
    rope = define(CONFIG | {"rope_parameters": {"rope_type": "factors", "factors": factors}}).config.rope
    np.testing.assert_allclose(rope.frequencies, scaled.frequencies)


def test_yarn_added_to_a_config_lengthens_its_context():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    assert define(tiny_config(model_type="qwen2", rope_scaling=scaling)).config.context == 4096


def test_gemma_reads_the_same_from_a_config_of_defaults_and_from_a_full_one():
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    scaling = {"factor": 8.0, "rope_type": "linear"}
    older = define({"model_type": "gemma3", "text_config": sizes | {"rope_scaling": scaling}})
    newer = sizes | {
        "model_type": "gemma3_text",
        "head_dim": 256,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5 + ["sliding_attention"] * 4,
        "rope_parameters": {
            "full_attention": scaling | {"rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    }
    assert settings(older) == settings(define(newer))
    assert [(len(group.caches), group.contents.window) for group in older.groups] == [(5, None), (29, 1024)]


@pytest.mark.parametrize(
    ("change", "windows"),
    [
        ({"model_type": "mistral"}, [4096]),
        ({"model_type": "mistral", "sliding_window": None}, [None]),
        ({"model_type": "mistral", "layer_types": ["sliding_attention", "full_attention"]}, [None, 4096]),
        ({"model_type": "mixtral"}, [None]),
        ({"model_type": "phi3", "sliding_window": 2047}, [2047]),
        ({"model_type": "phi3", "sliding_window": 262144}, [None]),
        ({"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 0}, [None]),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 0}, [4096]),
        ({"model_type": "smollm3", "no_rope_layers": [0, 1], "sliding_window": 8}, [None, None]),
        (
            {"model_type": "smollm3", "no_rope_layers": [0, 1], "sliding_window": 8, "use_sliding_window": True},
            [None, 8],
        ),
        ({"model_type": "qwen3_moe", "use_sliding_window": True, "sliding_window": 8}, [8]),
    ],
)
def test_windows_follow_the_rules_and_defaults_of_transformers(change, windows):
    groups = define(CONFIG | {"max_position_embeddings": 8192} | change).groups
    assert [group.contents.window for group in groups] == windows


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "'mamba'"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"hidden_size": "72"}, "hidden_size is '72'"),
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_key_value_heads": 4}, "num_key_value_heads is 4"),
        ({"head_dim": 7}, "head_dim is 7"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps is nan"),
        ({"tie_word_embeddings": "yes"}, "tie_word_embeddings is 'yes'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_scaling.rope_type is 'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"precast_long_context": True}, "--long-context is for a model with LongRoPE"),
        ({"model_type": "phi3", "rope_scaling": {"type": "su", "short_factor": [1]}}, "short_factor is [1]"),
        ({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 3}, "num_experts_per_tok is 3"),
        ({"model_type": "mistral", "sliding_window": -1}, "sliding_window is -1"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"]}, "layer_types is"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3", "text_config": {"head_dim": 0}}, "text_config.head_dim is 0"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5e5}}}, "rope_parameters.full_attention is"),
        ({"rope_parameters": [1]}, "rope_parameters is [1]"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(change, named):
    with pytest.raises(ConfigError, match=re.escape(named)):
        define(CONFIG | change)


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "n_group", 12),
        ("deepseek_v3", "topk_group", 5),
        ("deepseek_v3", "qk_rope_head_dim", 9),
        ("qwen3_5_text", "layer_types", ["linear_attention"] * 3),
        ("qwen3_5_text", "layer_types", ["sliding_attention"] * 3),
        ("qwen3_5_text", "full_attention_interval", 4),
        ("qwen3_5_text", "linear_num_key_heads", 4),
        ("qwen3_5_text", "hidden_act", "gelu_new"),
        ("bailing_hybrid", "no_kda_lora", False),
        ("bailing_hybrid", "kda_lower_bound", 5),
        ("bailing_hybrid", "gated_attention_proj_granularity_type", "element_wise"),
        ("bailing_hybrid", "expert_swiglu_limit_list", [7, 7]),
    ],
)
def test_a_latent_or_recurrent_config_that_cannot_be_honoured_is_refused_by_name(family, field, value):
    with pytest.raises(ConfigError, match=re.escape(f"{field} is {value!r}")):
        define(tiny_config(model_type=family, **{field: value}))


def test_ling_reads_the_same_as_published_and_as_transformers_saves_it():
    published = tiny_config(model_type="bailing_hybrid", partial_rotary_factor=0.5, norm_topk_prob=False)
    renamed = {
        "max_position_embeddings": "model_max_length",
        "norm_topk_prob": "moe_renormalize",
        "n_group": "num_expert_group",
        "num_experts_per_tok": "num_experts_per_token",
        "head_dim": "linear_head_dim",
    }
    saved = {renamed.get(name, name): value for name, value in published.items()} | {
        "head_dim": published["qk_rope_head_dim"],
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    }
    assert settings(define(published)) == settings(define(saved))


def test_deepseek_caches_only_the_latent_and_the_rope_dimensions():
    sizes = {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128}
    (group,) = define({"model_type": "deepseek_v3", "num_hidden_layers": 61, **sizes}).groups
    assert (len(group.caches), group.contents.heads, group.contents.head_size, group.contents.latent) == (
        61,
        1,
        576,
        512,
    )
