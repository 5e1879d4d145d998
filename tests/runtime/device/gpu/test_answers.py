"""A whole tiny model on a GPU, through the engine's core."""

import numpy as np
import pytest

from precast.cli.benchmark.rounds import read_bandwidth
from precast.compiler.formats import Packing
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.library import NativeLibrary
from precast.runtime.engine import self_test
from precast.runtime.engine.loading import load
from precast.runtime.request import Sampling
from precast.runtime.settings import EngineSettings
from support import emulator
from support.decoding import decode_matrix
from support.fake_model import bits, request_for, run_together, tokens_from

VOCABULARY = 301
SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(temperature=1.5, top_k=7, top_p=0.9),
    Sampling(temperature=2, top_k=64, min_p=0.02),
    Sampling(temperature=1, top_k=65),
    Sampling(temperature=1, top_p=0.8),
    Sampling(temperature=0, repetition_penalty=1.8),
]


def core_for(path, **settings):
    bundle = Bundle.open(path)
    settings = EngineSettings(**{"kv_cache_tokens": 512, "speculation": False} | settings)
    return load(bundle, settings, Tokenizer(bundle.tokenizer_json)).core


def numpy_logprobs(bundle, tokens):
    """Llama in float64, on the values that the packed weights stand for."""
    config, weights = bundle.manifest.config, {}
    for tensor, packed in zip(bundle.manifest.tensors, bundle.weights(), strict=True):
        matrix = len(tensor.shape) == 2
        values = decode_matrix(packed, Packing(tensor.format, *tensor.shape)) if matrix else packed.view(np.float32)
        weights[tensor.name.removeprefix("model.").removesuffix(".weight")] = values[: tensor.shape[0]].astype(float)
    count, heads = len(tokens), config["num_attention_heads"]
    size = config["hidden_size"] // heads
    turns = np.exp(1j * np.arange(count)[:, None, None] * config["rope_theta"] ** (-np.arange(0, size, 2) / size))

    def norm(x, name):
        return x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + config["rms_norm_eps"]) * weights[name]

    def rotate(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = weights["embed_tokens"][list(tokens)]
    for layer in (f"layers.{number}" for number in range(config["num_hidden_layers"])):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((normed @ weights[f"{layer}.self_attn.{name}_proj"].T).reshape(count, -1, size) for name in "qkv")
        k, v = (side.repeat(heads // side.shape[1], axis=1) for side in (rotate(k), v))
        odds = np.tril(np.exp(np.einsum("qhd,khd->hqk", rotate(q), k) / size**0.5))
        attended = np.einsum("hqk,khd->qhd", odds / odds.sum(-1, keepdims=True), v).reshape(count, -1)
        x = x + attended @ weights[f"{layer}.self_attn.o_proj"].T
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (normed @ weights[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{layer}.mlp.down_proj"].T
    logits = norm(x, "norm") @ weights["embed_tokens"].T
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def test_logprobs_match_numpy(gpu, rebuilt):
    prompt = tokens_from(0, 140, VOCABULARY)
    request = request_for(prompt, max_tokens=3, score_prompt=True, logprobs=3)
    (events,) = run_together(core_for(rebuilt(gpu)), [request])
    tokens = [*prompt, *(event.token for event in events)]
    reported = [*events[0].prompt_logprobs, *(event.logprob for event in events)]
    expected = numpy_logprobs(Bundle.open(rebuilt(gpu)), tokens[:-1])
    found = [logprob.value for logprob in reported]
    errors = np.abs(found - expected[np.arange(len(found)), tokens[1:]])
    # Rounding the NumPy model's own weights, activations and cache to f16 moves its logprobs by up to 0.03.
    assert errors.mean() < 0.01
    assert errors.max() < 0.05
    for logprob, row in zip(reported, expected, strict=True):
        ids, values = map(list, zip(*logprob.top, strict=True))
        np.testing.assert_allclose(values, row[ids], atol=0.05)
        np.testing.assert_allclose(values, np.sort(row[:VOCABULARY])[:-4:-1], atol=0.05)


def test_the_same_bits_alone_batched_chunked_cached_and_drafted(gpu, rebuilt):
    prompts = [tokens_from(1, 4, VOCABULARY) * 5, tokens_from(2, 1), tokens_from(3, 42), tokens_from(4, 37)]
    requests = [
        request_for(prompt, sampling=sampling, max_tokens=4)
        for prompt, sampling in zip(prompts, SAMPLINGS, strict=False)
    ]
    core = core_for(rebuilt(gpu))
    alone = [bits(run_together(core, [request])[0]) for request in requests]
    cached = run_together(core, requests)
    assert cached[2][0].cached_tokens == 32
    assert list(map(bits, cached)) == alone
    for settings in ({}, {"max_batch_tokens": 13}, {"draft": rebuilt(gpu), "speculation": True}):
        assert list(map(bits, run_together(core_for(rebuilt(gpu), **settings), requests))) == alone, settings


def test_a_prompt_for_the_pipelined_matmul_and_two_segments_has_the_same_bits_in_small_steps(gpu, rebuilt):
    request = request_for(tokens_from(5, 262, VOCABULARY), max_tokens=2)
    whole, chunked = (run_together(core_for(rebuilt(gpu), max_batch_tokens=size), [request]) for size in (512, 128))
    assert bits(whole[0]) == bits(chunked[0])


def test_moved_text_is_reused_from_the_cache(gpu, rebuilt):
    core, moved = core_for(rebuilt(gpu), cache_reuse=16), tokens_from(1, 48)
    run_together(core, [request_for(tokens_from(2, 16) + moved, max_tokens=1)])
    (events,) = run_together(core, [request_for((*moved, 7), max_tokens=1)])
    assert events[0].cached_tokens >= 32
    assert np.isfinite(events[0].logprob.value)


@pytest.mark.parametrize("sampling", [Sampling(), SAMPLINGS[-1]])
def test_a_decode_step_is_one_graph_that_allocates_nothing_and_returns_only_tokens(emulated_cuda, rebuilt, sampling):
    core, counts = core_for(rebuilt(emulated_cuda)), emulator.install_cuda()

    def cost(requests, max_tokens):
        before = type(counts).from_buffer_copy(counts)
        fields = {"sampling": sampling, "max_tokens": max_tokens, "logprobs": None}
        run_together(core, [request_for((seed,), **fields) for seed in range(requests)])
        return {name: getattr(counts, name) - getattr(before, name) for name, _ in counts._fields_}

    assert cost(4, 1)["graphs"] == 1
    spent = cost(3, 5)
    assert (spent["graphs"], spent["graph_launches"], spent["allocations"]) == (0, 5, 0)
    # Two launches for the head, and one to sample.
    assert (spent["launches"], spent["copies_to_device"]) == (5 * 3, 5)
    assert spent["bytes_to_host"] == 5 * 3 * 8


@pytest.mark.parametrize("requests", [1, 17])
def test_a_layer_takes_eight_launches(emulated_cuda, rebuilt, requests):
    core, counts = core_for(rebuilt(emulated_cuda), kv_cache_tokens=1024), emulator.install_cuda()
    layers, before = Bundle.open(rebuilt(emulated_cuda)).manifest.config["num_hidden_layers"], counts.launches
    with core.executor.program.profile():
        run_together(core, [request_for((seed,), max_tokens=1, logprobs=None) for seed in range(requests)])
    # Once a step: the embedding, RoPE's table, three to select the output rows, the last norm, and three for the token.
    assert counts.launches - before == 8 * layers + 9


def test_kernels_can_be_timed_and_bandwidth_measured(gpu, rebuilt):
    core = core_for(rebuilt(gpu))
    program = core.executor.program
    with program.profile() as calls:
        run_together(core, [request_for((5,), max_tokens=2)])
    assert calls["attend"][0].seconds > 0
    library = NativeLibrary(Bundle.open(rebuilt(gpu)).library_path(), 1, program.device.handle)
    assert read_bandwidth(library, program.device, lines=1) > 0


@pytest.mark.gpu
@pytest.mark.real_weights
@pytest.mark.parametrize("gpu", ["hardware"], indirect=True)
@pytest.mark.parametrize("quant", ["none", "q8", "q4"])
def test_smollm2_follows_the_cpu_and_keeps_its_bits(gpu, smol_bundle, tmp_path, quant):
    path = gpu.rebuild(smol_bundle(quant), tmp_path / "smol")
    assert self_test.replay_on_gpu(Bundle.open(path), None) < 0.15
    requests = [request_for(tokens_from(seed, 1 + 97 * seed, 49_000), max_tokens=40) for seed in range(20)]
    settings = {"kv_cache_tokens": 32_768}
    together = run_together(core_for(path, **settings), requests, context=4096)
    core = core_for(path, max_batch_tokens=61, **settings)
    assert [bits(run_together(core, [each], context=4096)[0]) for each in requests] == list(map(bits, together))
