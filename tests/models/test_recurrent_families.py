"""How LFM, Nemotron-H and Granite read their configs."""

import math
import re

import pytest

from precast.models.config import ConfigError
from precast.models.families import define
from precast.models.layers.caches import Pages
from support.checkpoints import tiny_config
from support.conversions import settings


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("lfm2", "conv_bias", True),
        ("lfm2", "conv_L_cache", 1),
        ("lfm2", "layer_types", ["conv", "conv"]),
        ("lfm2", "layer_types", ["conv", "sliding_attention"]),
        ("lfm2", "intermediate_size", 1),
        ("lfm2_moe", "use_expert_bias", False),
        ("lfm3", "rope_scaling", {"rope_type": "linear", "factor": 2}),
        ("nemotron_h", "hybrid_override_pattern", "M-M"),
        ("nemotron_h", "hybrid_override_pattern", "M*x"),
        ("nemotron_h", "layers_block_type", ["attention", "conv"]),
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "use_bias", True),
        ("nemotron_h", "sliding_window", 8),
        ("nemotron_h", "n_groups", 4),
        ("nemotron_h", "time_step_limit", [0.2, 0.1]),
        ("nemotron_h", "time_step_limit", 0.1),
        ("granite", "logits_scaling", 0),
        ("granitemoehybrid", "layer_types", ["mamba", "mamba"]),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("granitemoehybrid", "mamba_proj_bias", True),
        ("granitemoehybrid", "mamba_d_head", 64),
        ("granitemoehybrid", "mamba_n_heads", 7),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(family, field, value):
    with pytest.raises(ConfigError, match=re.escape(f"{field} is {value!r}")):
        define(tiny_config(model_type=family, **{field: value}))


@pytest.mark.parametrize(
    ("family", "other"),
    [
        ("lfm2", {"block_ff_dim": 100, "intermediate_size": 7, "tie_embedding": True, "tie_word_embeddings": False}),
        ("nemotron_h", {"hybrid_override_pattern": None, "layers_block_type": ["mamba", "full_attention", "mlp"]}),
        ("nemotron_h", {"head_dim": None, "attention_head_dim": 20, "mamba_n_groups": 2, "n_groups": None}),
        *(("nemotron_h", {"time_step_limit": [0.0, most]}) for most in (math.inf, None, {"__float__": "Infinity"})),
        ("granitemoehybrid", {"layer_types": ["linear_attention", "full_attention"], "mamba_d_head": "auto"}),
        ("granitemoehybrid", {"position_embedding_type": None}),
    ],
)
def test_other_spellings_give_the_same_model(family, other):
    assert settings(define(tiny_config(model_type=family, **other))) == settings(define(tiny_config(model_type=family)))


def test_granite_4_with_no_mamba_layer_caches_what_granite_3_does():
    dense = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
    (group,) = define(tiny_config(model_type="granitemoehybrid", num_experts_per_tok=0, **dense)).groups
    assert isinstance(group.contents, Pages)
    assert [group] == define(tiny_config(model_type="granite")).groups
