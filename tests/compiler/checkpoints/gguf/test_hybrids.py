"""Files with latent attention or a delta rule, against the checkpoints that they were made from."""

import json
import re

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.checkpoints.gguf.blocks import EXACT_FORMATS
from precast.compiler.formats import F32
from precast.compiler.weights.planning import model_weights, plan_tensors
from precast.compiler.weights.tensors import encode_tensor, plan_tensor
from precast.models.families import define
from precast.models.families.qwen3_5 import TILED_HEADS
from precast.runtime.errors import CompileError
from support.checkpoints import random_weights, tiny_config
from support.conversions import CONVERTED, HYBRIDS, settings
from support.gguf_files import Type, random_tensor, read_gguf, refusal, write_gguf
from support.split_ling import write_decoded_ling, write_split_ling


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiny.gguf"


def by_head(weights, config):
    """Cut each kv_b_proj into a matrix for each head's keys, turned, and one for its values."""
    weights = dict(weights)
    for name in [name for name in weights if "kv_b_proj" in name]:
        for head, rows in enumerate(np.split(weights.pop(name), config["num_attention_heads"])):
            keys, values = np.split(rows, [config["qk_nope_head_dim"]])
            weights[name.replace("kv_b_proj", f"k_b_proj.{head}")] = keys.T
            weights[name.replace("kv_b_proj", f"v_b_proj.{head}")] = values
    return weights


def tiled(name, values, config):
    """Reorder value heads so that head h goes with key head h % key heads."""
    if ".linear_attn." not in name or name.endswith(".norm.weight"):
        return values
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    order = [head % keys * (heads // keys) + head // keys for head in range(heads)]
    rows = values.T if "out_proj" in name else values
    fixed = 2 * keys * config["linear_key_head_dim"] if "qkv" in name or "conv1d" in name else 0
    parts = np.split(rows[fixed:], heads)
    rows = np.concatenate([rows[:fixed], *(parts[head] for head in order)])
    return rows.T if "out_proj" in name else rows


def assert_holds(checkpoint, weights):
    assert checkpoint.tensors.keys() == weights.keys()
    for name, values in weights.items():
        expected = (values[:, 0] if values.ndim == 3 else values).astype(np.float32)
        # These have been through an exponential, or had 1 added, in float32.
        rounding = 2e-7 if name.endswith(("A_log", "norm.weight")) else 0
        np.testing.assert_allclose(checkpoint.read(name).astype(np.float32), expected, 0, rounding, err_msg=name)


@pytest.mark.parametrize("family", HYBRIDS)
def test_converted_file_gives_back_the_original_tensors_and_model(family):
    checkpoint, config = open_checkpoint(CONVERTED / f"{family}.gguf"), tiny_config(**HYBRIDS[family])
    weights = by_head(random_weights(config), config)
    assert_holds(checkpoint, {name: tiled(name, values, config) for name, values in weights.items()})
    converted, original = define(checkpoint.config), define(config | {TILED_HEADS: True})
    assert settings(converted) == settings(original)
    assert plan_tensors(converted, checkpoint, "none") == plan_tensors(original, checkpoint, "none")


def test_split_ling_holds_what_the_gguf_package_decodes(tmp_path):
    checkpoint, folder = open_checkpoint(write_split_ling(tmp_path)), write_decoded_ling(tmp_path / "decoded")
    config = json.loads((folder / "config.json").read_text())
    assert_holds(checkpoint, by_head(load_file(folder / "model.safetensors"), config))
    assert settings(define(checkpoint.config)) == settings(define(config))


@pytest.mark.parametrize("family", HYBRIDS)
def test_dimensions_that_llama_quantize_drops_are_not_missed(path, family):
    keys, tensors = read_gguf(CONVERTED / f"{family}.gguf")
    dropped = {name: (data[0] if len(data) == 1 else data, kind) for name, (data, kind) in tensors.items()}
    before, after = open_checkpoint(CONVERTED / f"{family}.gguf"), open_checkpoint(write_gguf(path, keys, dropped))
    assert_holds(after, {name: before.read(name) for name in before.tensors})


def exact_ling(folder):
    """Return the keys and tensors of a Ling in Q4_K, and in Q5_0 where its rows are too short for that."""
    parts = [read_gguf(part) for part in sorted(write_split_ling(folder).parent.glob("*.gguf"))]
    keys = {key: value for key, value in parts[0][0].items() if not key.startswith("split.")}
    tensors = {name: tensor for _, held in parts for name, tensor in held.items()}
    for name, (data, kind) in tensors.items():
        if kind != Type.F32:
            shape = gguf.quant_shape_from_byte_shape(data.shape, kind)
            tensors[name] = random_tensor(np.random.default_rng(0), shape, "Q5_0" if shape[-1] % 256 else "Q4_K")
    return keys, tensors


def test_exact_types_stay_exact_head_by_head(path):
    checkpoint = open_checkpoint(write_gguf(path, *exact_ling(path.parent)))
    planned = plan_tensors(define(checkpoint.config), checkpoint, "none")
    matrices = [tensor for tensor in planned if len(tensor.shape) > 1 and not tensor.name.endswith(".gate.weight")]
    assert any("k_b_proj" in tensor.name for tensor in matrices)
    for tensor in matrices:
        assert tensor.format == EXACT_FORMATS["Q5_0" if tensor.shape[-1] % 256 else "Q4_K"], tensor.name


def test_keys_cut_from_one_quantized_matrix_are_not_rounded(path):
    keys, tensors = exact_ling(path.parent)
    whole = random_tensor(np.random.default_rng(0), (128, 32), "Q8_0")
    for layer in (1, 3):
        del tensors[f"blk.{layer}.attn_k_b.weight"], tensors[f"blk.{layer}.attn_v_b.weight"]
        tensors[f"blk.{layer}.attn_kv_b.weight"] = whole
    del keys["bailingmoe3.attention.key_length_mla"]
    checkpoint = open_checkpoint(write_gguf(path, keys, tensors))
    formats = {tensor.name: tensor.format for tensor in plan_tensors(define(checkpoint.config), checkpoint, "none")}
    assert formats["model.layers.1.attention.k_b_proj.*.weight"] == F32
    assert formats["model.layers.1.attention.v_b_proj.*.weight"] == EXACT_FORMATS["Q8_0"]


def test_older_deepseek_file_has_one_matrix_for_keys_and_values(path):
    keys, tensors = read_gguf(CONVERTED / "deepseek_v3.gguf")
    config = tiny_config(**HYBRIDS["deepseek_v3"])
    for side in ("key", "value"):
        keys[f"deepseek2.attention.{side}_length"] = keys.pop(f"deepseek2.attention.{side}_length_mla")
    keys["deepseek2.attention.head_count_kv"] = config["num_attention_heads"]
    weights = random_weights(config)
    for layer in range(config["num_hidden_layers"]):
        del tensors[f"blk.{layer}.attn_k_b.weight"], tensors[f"blk.{layer}.attn_v_b.weight"]
        whole = weights[f"model.layers.{layer}.self_attn.kv_b_proj.weight"].astype(np.float32)
        tensors[f"blk.{layer}.attn_kv_b.weight"] = whole, Type.F32
    checkpoint = open_checkpoint(write_gguf(path, keys, tensors))
    assert_holds(checkpoint, weights)
    assert settings(define(checkpoint.config)) == settings(define(config))


def test_keys_that_a_file_leaves_out_mean_what_they_do_to_llama_cpp(path):
    keys, tensors = read_gguf(CONVERTED / "deepseek_v3.gguf")
    left_out = ("group_count", "group_used_count", "weights_scale", "weights_norm")
    keys |= {f"deepseek2.expert_{key}": None for key in left_out}
    config = open_checkpoint(write_gguf(path, keys, tensors)).config
    assert [config[name] for name in ("n_group", "topk_group", "routed_scaling_factor")] == [1, 1, 1]
    assert config["norm_topk_prob"] is False


@pytest.mark.parametrize("changes", [{"full_attention_interval": 4}, {"attention.recurrent_layers": None}])
def test_qwen_layers_follow_their_list_or_else_their_interval(path, changes):
    keys, tensors = read_gguf(CONVERTED / "qwen3_5_moe_text.gguf")
    keys |= {f"qwen35moe.{key}": value for key, value in changes.items()}
    *_, states = define(open_checkpoint(write_gguf(path, keys, tensors)).config).groups
    assert [cache.layer for cache in states.caches] == [0, 1]


def test_qwen_rope_may_cover_a_whole_head(path):
    keys, tensors = read_gguf(CONVERTED / "qwen3_5_text.gguf")
    checkpoint = open_checkpoint(write_gguf(path, keys | {"qwen35.rope.dimension_count": 16}, tensors))
    assert len(define(checkpoint.config).config.rope.frequencies) == 8


def test_decay_that_underflowed_is_kept_and_one_of_the_wrong_sign_is_refused(path):
    keys, tensors = read_gguf(CONVERTED / "qwen3_5_text.gguf")

    def encoded(rate):
        rates = {"blk.0.ssm_a": (np.full(6, rate, np.float32), Type.F32)}
        checkpoint = open_checkpoint(write_gguf(path, keys, tensors | rates))
        weight = next(weight for weight in model_weights(define(checkpoint.config)) if "A_log" in weight.name)
        (data,) = encode_tensor(weight, checkpoint, plan_tensor(weight, checkpoint, "none"))
        return data.view(np.float32)[:6]

    assert (np.exp(encoded(-0.0)) < 1e-37).all()
    with pytest.raises(CompileError, match="A_log holds NaN"):
        encoded(1.0)


def test_only_the_declared_prediction_layers_are_skipped(path):
    keys, tensors = read_gguf(CONVERTED / "bailing_hybrid.gguf")
    prediction = {name: tensor for name, tensor in tensors.items() if name.startswith("blk.4.")}
    assert "blk.4.nextn.eh_proj.weight" in prediction
    trunk = {name: tensor for name, tensor in tensors.items() if name not in prediction}
    assert open_checkpoint(write_gguf(path, keys, trunk)).config["num_hidden_layers"] == 4
    beyond = {"blk.5.nextn.enorm.weight": tensors["blk.4.nextn.enorm.weight"]}
    assert "has the tensor 'blk.5.nextn.enorm.weight'" in refusal(write_gguf(path, keys, tensors | beyond))
    alone = {name: tensor for name, tensor in tensors.items() if not re.match(r"blk\.[0-3]\.", name)}
    assert "holds only layers for multi-token prediction" in refusal(write_gguf(path, keys, alone))


@pytest.mark.parametrize(
    ("family", "key", "value", "cause"),
    [
        ("deepseek_v3", "expert_gating_func", 1, "routes to its experts by softmax"),
        ("deepseek_v3", "expert_gating_func", None, 'convert it again with "scoring_func": "sigmoid"'),
        ("deepseek_v3", "expert_gating_func", 4, "has 4 as its deepseek2.expert_gating_func"),
        ("deepseek_v3", "attention.temperature_scale", 0.1, "scales its queries by their position"),
        ("deepseek_v3", "attention.key_length_mla", 8, "has 8 as its deepseek2.attention.key_length_mla"),
        ("deepseek_v3", "attention.q_lora_rank", None, "has no tensor blk.0.attn_q.weight"),
        ("deepseek_v3", "nextn_predict_layers", 2, "holds only layers for multi-token prediction"),
        ("qwen3_5_text", "ssm.inner_size", 25, "has 25 as its qwen35.ssm.inner_size"),
        ("qwen3_5_text", "ssm.conv_kernel", 3, "has a blk.0.ssm_conv1d.weight of the shape"),
        ("qwen3_5_text", "attention.recurrent_layers", [True], "has a list of 1 as its qwen35.attention.recurrent"),
        ("bailing_hybrid", "block_count", 2**31 - 1, "has no tensors for blk.5"),
        ("bailing_hybrid", "kda.safe_gate", False, "has False as its bailingmoe3.kda.safe_gate"),
        ("bailing_hybrid", "kda.gate_lower_bound", 5.0, "has 5.0 as its bailingmoe3.kda.gate_lower_bound"),
        ("bailing_hybrid", "rope.dimension_sections", [2, 1, 1, 0], "is Ling 3.0 VL"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(path, family, key, value, cause):
    keys, tensors = read_gguf(CONVERTED / f"{family}.gguf")
    assert cause in refusal(write_gguf(path, keys | {f"{keys['general.architecture']}.{key}": value}, tensors))
