"""Layers declare their caches, and equal declarations share a pool."""

import contextlib
from dataclasses import replace

import numpy as np

from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.codegen.jit import load_traced
from precast.compiler.graph.tracing import cache_groups, trace_step
from precast.compiler.weights.planning import model_weights
from precast.compiler.weights.tensors import encode_tensor, plan_tensor
from precast.models.config import ConfigFields
from precast.models.families.llama import Llama
from precast.models.layers.caches import Cache, State
from precast.models.layers.decoder import Block
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.engine.engine import Engine, EngineSettings
from precast.runtime.request import Request, Sampling
from support.checkpoints import CONFIG


def llama_with(config, changes):
    """Return a Llama whose layers differ in their attention, as `changes` says for each."""

    class Family(Llama):
        def attention_config(self, layer):
            return replace(super().attention_config(layer), **changes[layer])

    return Family(ConfigFields(config | {"num_hidden_layers": len(changes)})).decoder()


def test_layers_of_different_heads_windows_and_states_each_get_a_group():
    sliding, wide = {"window": 64}, {"head_size": 32, "kv_heads": 1, "rope": None}
    model = llama_with(CONFIG, [sliding, wide, sliding, sliding | {"kv_layer": 2}, wide | {"window": 4096}])
    convolution, scan = State((("history", (2, 20)),)), State((("history", (3, 16)), ("scan", (5, 10, 33))))
    states = Block(*(Block(Cache(layer, state)) for layer, state in enumerate([convolution, scan, convolution])))
    groups = cache_groups(replace(model, blocks=[states, *model.blocks]), "f16")
    assert [(group.kind, group.layers) for group in groups] == [
        ("full", 2),
        ("window", 2),
        ("recurrent", 2),
        ("recurrent", 1),
    ]
    assert [group.page_bytes for group in groups[2:]] == [2 * 4 * 2 * 32, 4 * (3 * 16 + 5 * 16 * 48)]


def hidden_states(model, checkpoint, tokens):
    weights = model_weights(model)
    tensors = [plan_tensor(weight, checkpoint, "none") for weight in weights]
    packed = [
        np.concatenate([*encode_tensor(weight, checkpoint, tensor)])
        for weight, tensor in zip(weights, tensors, strict=True)
    ]
    (group,), positions = cache_groups(model, "f32"), np.arange(len(tokens), dtype=np.int32)
    starts, pool = np.int32([0, len(tokens)]), np.zeros((1, group.page_bytes), np.uint8)
    step = load_traced(trace_step(model, "f32"), tensors).function("step")
    inputs = np.int32(tokens), positions, starts, starts[1:], positions, pool, positions, np.int32([[0]])
    return np.from_dlpack(step(*inputs, packed)).copy()


def test_layer_that_shares_a_cache_attends_to_the_keys_and_values_of_the_other(tiny_checkpoint):
    # The first block adds nothing, so the second can make the first one's keys and values from the same weights.
    gains = {"0.self_attn.o_proj.weight": 0, "0.mlp.down_proj.weight": 0}
    checkpoint, tokens = open_checkpoint(tiny_checkpoint(test_gains=gains)), range(5, 300, 23)
    sharing, plain = llama_with(checkpoint.config, [{}, {"kv_layer": 0}]), llama_with(checkpoint.config, [{}, {}])
    assert cache_groups(sharing, "f32")[0].layers == 1
    assert {weight.name for weight in set(model_weights(plain)) - set(model_weights(sharing))} == {
        f"model.layers.1.self_attn.{side}_proj.weight" for side in "kv"
    }

    read = checkpoint.read
    copied = tuple(f"1.{name}.weight" for name in ("input_layernorm", "self_attn.k_proj", "self_attn.v_proj"))
    checkpoint.read = lambda name, *rows: read(name.replace(".1.", ".0.") if name.endswith(copied) else name, *rows)
    expected = hidden_states(plain, checkpoint, tokens)
    assert expected.std() > 0.1
    np.testing.assert_array_equal(hidden_states(sharing, checkpoint, tokens), expected)


def test_keys_with_no_rope_move_unchanged(tiny_bundle):
    # The first layer's attention adds nothing, so the second one's keys depend only on their tokens.
    fields = {"model_type": "smollm3", "no_rope_layers": [1, 0], "test_gains": {"0.self_attn.o_proj.weight": 0}}
    bundle, moved = Bundle.open(tiny_bundle("none", kv_dtype="f32", **fields)), range(100, 170)

    def last_answer(*prompts):
        with contextlib.closing(Engine(bundle, EngineSettings(cache_reuse=32))) as engine:
            requests = [
                Request(prompt=prompt, sampling=Sampling(), seed=0, max_tokens=1, logprobs=5) for prompt in prompts
            ]
            return [next(engine.generate_blocking(request)) for request in requests][-1]

    edited = (7, 8, 9, *moved, 11)
    reused, cold = last_answer((*range(20, 41), *moved, *range(10, 20)), edited), last_answer(edited)
    assert (reused.cached_tokens, cold.cached_tokens) == (70, 0)
    assert reused.logprob.top == cold.logprob.top
