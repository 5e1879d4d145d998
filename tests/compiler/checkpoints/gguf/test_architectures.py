"""Files from llama.cpp's converter against the checkpoints that went in, and files that contradict themselves."""

import json

import gguf
import jinja2
import numpy as np
import pytest

from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.weights.planning import plan_tensors
from precast.models.families import define
from support.checkpoints import CHAT_TEMPLATE
from support.conversions import CONFIGS, CONVERTED, original_values, settings
from support.gguf_files import Type, decoded_weights, llama, refusal, write_gguf


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiny.gguf"


@pytest.mark.parametrize("family", CONFIGS)
def test_converted_file_gives_back_the_original_tensors(family):
    checkpoint = open_checkpoint(CONVERTED / f"{family}.gguf")
    for name, stored in checkpoint.tensors.items():
        original = original_values(name, stored.shape).astype(np.float32)
        np.testing.assert_array_equal(checkpoint.read(name).astype(np.float32), original, name)
    assert checkpoint.chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize("family", CONFIGS)
def test_converted_file_defines_the_original_model(family):
    checkpoint = open_checkpoint(CONVERTED / f"{family}.gguf")
    converted, original = define(checkpoint.config), define(CONFIGS[family])
    assert settings(converted) == settings(original)
    assert plan_tensors(converted, checkpoint, "none") == plan_tensors(original, checkpoint, "none")


def test_fused_and_separate_projections_are_the_same_weights(path):
    keys, tensors = llama(["Q8_0"])
    expected = decoded_weights(tensors)
    fused = np.concatenate([tensors.pop(f"blk.0.attn_{part}.weight")[0] for part in "qkv"])
    checkpoint = open_checkpoint(write_gguf(path, keys, tensors | {"blk.0.attn_qkv.weight": (fused, Type.Q8_0)}))
    for name, values in expected.items():
        np.testing.assert_array_equal(checkpoint.read(name), values, name)


@pytest.mark.parametrize("layout", ["stacked", "fused", "apart"])
def test_experts_are_found_in_each_layout_that_converters_have_written(path, layout):
    keys, tensors = llama()
    gate, up, down = experts = np.random.default_rng(0).normal(size=(3, 5, 32, 32)).astype(np.float32)
    stacks = {"gate": gate, "up": up, "down": down}
    added = {
        "stacked": {f"ffn_{part}_exps": stack for part, stack in stacks.items()},
        "fused": {"ffn_gate_up_exps": np.concatenate([gate, up], axis=1), "ffn_down_exps": down},
        "apart": {f"ffn_{part}.{expert}": stack[expert] for part, stack in stacks.items() for expert in range(5)},
    }[layout] | {"ffn_gate_inp": gate[0, :5]}
    for part in stacks:
        del tensors[f"blk.0.ffn_{part}.weight"]
    tensors |= {f"blk.0.{name}.weight": (values, Type.F32) for name, values in added.items()}
    keys |= {"llama.expert_count": 5, "llama.expert_used_count": 2}
    checkpoint = open_checkpoint(write_gguf(path, keys, tensors))
    for matrix, stack in zip(("w1", "w3", "w2"), experts, strict=True):
        name = f"model.layers.0.block_sparse_moe.experts.3.{matrix}.weight"
        np.testing.assert_array_equal(checkpoint.read(name, slice(9, 20)), stack[3, 9:20])


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        ({"scale_linear": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"scaling.type": "none", "scaling.factor": 4.0}, {"rope_type": "default"}),
        ({"scaling.type": "linear", "scaling.factor": 0.0}, {"rope_type": "default"}),
    ],
)
def test_older_spellings_of_rope_scaling_mean_what_they_do_to_llama_cpp(path, scaling, expected):
    keys, tensors = llama()
    checkpoint = open_checkpoint(write_gguf(path, keys | {f"llama.rope.{k}": v for k, v in scaling.items()}, tensors))
    assert checkpoint.config["rope_parameters"] == {"rope_theta": 10000.0} | expected


def test_template_for_tools_is_used_and_any_other_is_named(path):
    keys, tensors = llama()
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_chat_template([{"name": name, "template": name} for name in ("default", "tool_use", "rag")])
    written = {key: each.value for key, each in writer.kv_data[0].items() if "template" in key}
    checkpoint = open_checkpoint(write_gguf(path, keys | written, tensors))
    render = jinja2.Environment(trim_blocks=True).from_string(checkpoint.chat_template).render
    assert (render(), render(tools=[1])) == ("default", "tool_use")
    assert any("left out: rag" in note for note in checkpoint.notes)


def test_sampling_defaults_are_kept_and_a_base_model_needs_no_template(path):
    keys, tensors = llama()
    saved = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.1}
    keys |= {f"general.sampling.{name}": value for name, value in saved.items()} | {"tokenizer.chat_template": None}
    checkpoint = open_checkpoint(write_gguf(path, keys, tensors))
    expected = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1}
    assert checkpoint.text.sampling_defaults == expected
    assert checkpoint.chat_template is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "mamba"}, "has the architecture 'mamba', which is not supported"),
        ({"general.architecture": "clip"}, "is a vision projector"),
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"prism.hadamard.version": 1}, "has weights under a Hadamard rotation"),
        ({"llama.attention.causal": False}, "is an encoder"),
        ({"llama.block_count": 2**31 - 1}, "has no tensors for blk.1"),
        ({"llama.block_count": "one"}, "has 'one' as its llama.block_count"),
        ({"llama.context_length": None}, "has no llama.context_length"),
        ({"llama.attention.key_length": 2**30}, "head_dim is 1073741824, and precast needs at most 4,096"),
        ({"llama.attention.key_length": 16}, "has a blk.0.attn_q.weight of the shape [32, 32], but"),
        ({"llama.attention.head_count_kv": [2, 1]}, "has a list of 2 as its llama.attention.head_count_kv"),
        ({"llama.expert_count": 10**9}, "has 1000000000 as its llama.expert_count"),
        ({"llama.rope.scaling.type": "spiral"}, "has 'spiral' as its llama.rope.scaling.type"),
        ({"llama.rope.dimension_count": 4}, "has 4 as its llama.rope.dimension_count"),
        ({"general.sampling.top_p": 7.0}, "out of range under general.sampling"),
    ],
    ids=lambda value: "" if isinstance(value, str) else json.dumps(value),
)
def test_header_that_cannot_be_honoured_is_refused_by_name(path, changes, cause):
    keys, tensors = llama()
    assert cause in refusal(write_gguf(path, keys | changes, tensors))


def test_tensors_that_do_not_fit_the_architecture_are_named(path):
    keys, tensors = llama()
    extra = {"blk.0.attn_q_norm.weight": (np.ones(8, np.float32), Type.F32)}
    assert "has the tensor 'blk.0.attn_q_norm.weight'" in refusal(write_gguf(path, keys, tensors | extra))
    assert "holds no weights" in refusal(write_gguf(path, keys))
    assert "has 301 tokens, and embeddings for only 300" in refusal(write_gguf(path, *llama(rows=300)))
