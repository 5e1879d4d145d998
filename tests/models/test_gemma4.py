import json
import re
from collections import Counter

import pytest

from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.codegen.jit import host_variant
from precast.compiler.graph.passes.graph import graphs
from precast.compiler.graph.passes.pipeline import passes
from precast.compiler.graph.tracing import trace_step
from precast.compiler.kernels.cpu.backend import cpu_backend
from precast.compiler.weights.planning import plan_tensors
from precast.models.config import ConfigError
from precast.models.families import define
from support.checkpoints import tiny_config
from support.conversions import CONVERTED, settings
from support.families.gemma import SHARING
from support.gguf_files import Type, read_gguf, refusal, write_gguf

CONFIG = tiny_config(**SHARING | {"model_type": "gemma4_text"})


def test_heads_read_the_same_as_published_and_as_transformers_saves_them():
    published = CONFIG | {"num_key_value_heads": 4, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
    full = {"head_dim": 40, "num_key_value_heads": 2}
    saved = published | {"global_head_dim": None, "num_global_key_value_heads": None}
    model = define(saved | {"per_layer_config": {"1": full, "03": full}})
    assert settings(model) == settings(define(published))
    assert [(each.contents.heads, each.contents.head_size, len(each.caches)) for each in model.groups] == [
        (2, 40, 1),
        (4, 20, 1),
    ]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers is 3"),
        ({"num_kv_shared_layers": 9}, "num_kv_shared_layers is 9"),
        ({"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input is 300"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config.1.intermediate_size is 8"),
        ({"per_layer_config": {"1": {"head_dim": 8}}}, "the same heads in layers that share a cache"),
        ({"enable_moe_block": True, "num_experts": 2, "top_k_experts": 3}, "top_k_experts is 3"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "an entry for full_attention"),
    ],
    ids=lambda value: "" if isinstance(value, str) else json.dumps(value),
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(change, named):
    with pytest.raises(ConfigError, match=re.escape(named)):
        define(CONFIG | change)


def test_layers_that_share_a_cache_run_only_for_the_output_rows_and_every_gate_is_fused(tiny_checkpoint):
    checkpoint = open_checkpoint(tiny_checkpoint(**SHARING))
    model = define(checkpoint.config)
    module = trace_step(model, "f16")
    for step in passes(plan_tensors(model, checkpoint, "q8"), cpu_backend(host_variant().instructions)):
        if step.info.name == "lower_to_kernels":
            break
        module = step(module)
    nodes = graphs(module)["step"].nodes
    assert [node.op.selected for node in nodes if node.op.name == "attention"] == [False, False, True, True]
    # A layer has six launches of matrices, and the one before those that share needs only its first for all tokens.
    rows = Counter(node.outputs[0].ty.shape[0].name for node in nodes if node.op.name == "linear")
    assert rows == {"tokens": 1 + 6 + 1, "rows": 5 + 6 + 6}
    assert not any("exp" in repr(node.op.formula) for node in nodes if node.op.name == "elementwise")


def test_file_may_have_keys_and_values_only_where_they_are_used_or_shared(tmp_path):
    keys, tensors = read_gguf(CONVERTED / "gemma4.gguf")
    spare = {
        name.replace("blk.0", "blk.2"): each for name, each in tensors.items() if re.match(r"blk.0.attn_[kv]", name)
    }
    assert len(spare) == 3
    checkpoint = open_checkpoint(write_gguf(tmp_path / "spare.gguf", keys, tensors | spare))
    assert checkpoint.tensors.keys() == open_checkpoint(CONVERTED / "gemma4.gguf").tensors.keys()
    stray = {"blk.1.attn_k.bias": (checkpoint.read("model.norm.weight"), Type.F32)}
    assert "has the tensor 'blk.1.attn_k.bias'" in refusal(write_gguf(tmp_path / "stray.gguf", keys, tensors | stray))
