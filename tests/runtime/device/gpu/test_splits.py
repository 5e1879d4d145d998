"""A model that is larger than the GPU, and so runs partly on the CPU."""

import functools
import re

import numpy as np
import pytest
from msgspec.structs import replace

from precast.cli.options import resolve_model
from precast.compiler import compile
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.cache.sizing import fit
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.gpu.device import Device
from precast.runtime.engine.loading import load
from precast.runtime.errors import CompileError, SettingsError
from precast.runtime.settings import EngineSettings
from support.fake_model import bits, request_for, run_together, tokens_from
from support.gpu import Gpu
from support.reference import load_reference

MIXTURE, TOKENS = "tiny-qwen3-moe", 40
"""It has three layers."""


@pytest.fixture(scope="module")
def split(family_bundle, tmp_path_factory):
    @functools.cache
    def build(gpu, name=MIXTURE, gpu_layers=2, cpu_experts=True):
        folder = tmp_path_factory.mktemp("split") / name
        return gpu.rebuild(family_bundle(name), folder, False, gpu_layers=gpu_layers, cpu_experts=cpu_experts)

    return build


def loaded(path, **settings):
    bundle = Bundle.open(path)
    settings = EngineSettings(**{"kv_cache_tokens": 256, "speculation": False} | settings)
    return load(bundle, settings, Tokenizer(bundle.tokenizer_json))


def assert_right_and_the_same_in_any_company(path, name):
    tokens, expected = load_reference(name)
    requests = [request_for(tokens[:TOKENS], max_tokens=2, score_prompt=True), request_for(tokens[3:8], max_tokens=3)]
    alone = [run_together(loaded(path, threads=1).core, [request])[0] for request in requests]
    found = [logprob.value for logprob in alone[0][0].prompt_logprobs]
    assert np.abs(found - expected[: TOKENS - 1]).mean() < 0.01
    for settings in ({}, {"max_batch_tokens": 13}):
        assert list(map(bits, run_together(loaded(path, threads=2, **settings).core, requests))) == list(
            map(bits, alone)
        )


def test_a_split_matches_transformers_with_the_same_bits_alone_batched_and_chunked(emulated_cuda, split):
    assert_right_and_the_same_in_any_company(split(emulated_cuda), MIXTURE)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("kind", "name", "gpu_layers", "cpu_experts"),
    [
        ("metal", MIXTURE, 2, True),
        ("cuda", "tiny-gemma4", 1, False),
        ("cuda", "tiny-qwen4-moe", 1, True),
        ("cuda", "tiny-deepseek-v3", 1, False),
        ("cuda", "tiny-gpt-oss", None, True),
        ("cuda", "tiny-granite-hybrid", 0, False),
    ],
)
def test_other_families_split_too(split, kind, name, gpu_layers, cpu_experts):
    assert_right_and_the_same_in_any_company(split(Gpu.emulating(kind), name, gpu_layers, cpu_experts), name)


@pytest.fixture
def uploaded(monkeypatch):
    """The bytes of each array that goes to the GPU."""
    arrays, upload = set(), Device.upload
    monkeypatch.setattr(Device, "upload", lambda device, values: arrays.add(values.tobytes()) or upload(device, values))
    return arrays


def test_the_gpu_gets_only_its_layers_and_no_expert(emulated_cuda, split, uploaded):
    bundle = Bundle.open(split(emulated_cuda))
    assert "Split    --gpu-layers 2 --cpu-experts" in "\n".join(loaded(bundle.path).description)
    for tensor, weight in zip(bundle.manifest.tensors, bundle.weights(), strict=True):
        if re.search(r"layers\.\d", tensor.name):
            assert (weight.tobytes() in uploaded) != bool(re.search(r"layers\.0\.|\.experts\.", tensor.name)), (
                tensor.name
            )


@pytest.mark.matrix
def test_a_table_of_ngrams_stays_on_disk_with_no_flag(emulated_cuda, split, uploaded):
    name = "tiny-qwen4-moe"
    bundle = Bundle.open(split(emulated_cuda, name, None, False))
    assert_right_and_the_same_in_any_company(bundle.path, name)
    tensors = zip(bundle.manifest.tensors, bundle.weights(), strict=True)
    left = [tensor.name for tensor, weight in tensors if weight.tobytes() not in uploaded]
    assert [each.split(".")[-2] for each in left] == ["ngram_embedding"] * 2
    large = tuple(replace(each, size=38 << 30) if each.name in left else each for each in bundle.manifest.tensors)
    assert fit([replace(bundle.manifest, tensors=large)], EngineSettings(), 4 << 30).weight_bytes < 2 << 20


def test_both_sides_of_the_cache_move_and_go_to_disk(emulated_cuda, split, tmp_path):
    core, moved = loaded(split(emulated_cuda), cache_reuse=16).core, tokens_from(1, 32)
    run_together(core, [request_for(tokens_from(2, 16) + moved, max_tokens=1)])
    assert run_together(core, [request_for((*moved, 7), max_tokens=1)])[0][0].cached_tokens >= 16
    answers = []
    for _ in range(2):
        core = loaded(split(emulated_cuda), prompt_cache=tmp_path).core
        answers += run_together(core, [request_for((*moved, 7), max_tokens=2)])
        core.scheduler.cache.close()
    assert [events[0].cached_tokens for events in answers] == [0, 32]
    assert bits(answers[0]) == bits(answers[1])


def test_a_refusal_names_the_largest_split_that_would_fit(emulated_cuda, split, monkeypatch):
    manifest, settings = Bundle.open(split(emulated_cuda)).manifest, EngineSettings(max_context=64)
    least = fit([manifest], settings, 10**10).least_bytes
    with pytest.raises(
        SettingsError, match=r"GPU memory is available.* It would fit with --gpu-layers 1 --cpu-experts"
    ):
        fit([manifest], settings, least - 1)
    monkeypatch.setattr("precast.runtime.cache.sizing.available_memory", lambda: 1000)
    with pytest.raises(SettingsError, match="of the CPU's memory is available") as refusal:
        fit([manifest], settings, least)
    assert "would fit" not in str(refusal.value)


@pytest.mark.matrix
def test_the_split_that_a_refusal_names_does_fit(emulated_cuda, split):
    whole, settings = Bundle.open(split(emulated_cuda, MIXTURE, None, False)).manifest, EngineSettings(max_context=64)
    memory = fit([whole], settings, 10**10).least_bytes - 1
    with pytest.raises(SettingsError, match="It would fit with --cpu-experts,"):
        fit([whole], settings, memory)
    assert fit([Bundle.open(split(emulated_cuda, MIXTURE, None, True)).manifest], settings, memory).context == 64


def test_a_bundle_that_has_the_split_is_used_as_it_is(emulated_cuda, split):
    path = split(emulated_cuda)
    assert resolve_model(str(path), target="cuda", gpu_layers=2, cpu_experts=True) == path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_layers": 1}, "Add --target cuda"),
        ({"target": "metal", "gpu_layers": -1}, "a whole number of at least 0, not -1"),
        ({"target": "metal", "cpu_experts": True}, "It has no experts"),
    ],
)
def test_a_split_that_makes_no_sense_is_refused(tiny_checkpoint, tmp_path, options, message):
    with pytest.raises(CompileError, match=message):
        compile(tiny_checkpoint(), tmp_path / "bundle", **options)
