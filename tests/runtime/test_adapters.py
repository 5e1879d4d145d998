"""Adapters that requests choose, over one copy of the weights."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from precast.compiler import compile
from precast.compiler.cache import Recipe
from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.checkpoints.lora import WEIGHTS
from precast.runtime import Model
from precast.runtime.errors import CompileError, RequestError
from support.adapters import write_tiny_adapter
from support.bundles import run_requests, score
from support.fake_model import bits, request_for, tokens_from
from support.families import CASES
from support.reference import load_reference

FAMILIES = "phi3 gemma4-moe deepseek-v3 qwen3.5-moe granite-hybrid qwen4 ling3 nemotron-h lfm3 gpt-oss gemma4 olmo2"
"""One for each way of storing or using a matrix."""


@pytest.mark.parametrize("names", [("wide", "narrow"), pytest.param(("stacked",), marks=pytest.mark.matrix)])
def test_adapters_in_one_batch_give_the_logprobs_of_peft(adapted_bundle, names):
    recordings = [load_reference(f"tiny-lora-{name}") for name in names]
    requests = [
        request_for(tokens, adapter=name, max_tokens=0, score_prompt=True)
        for name, (tokens, _) in zip(names, recordings, strict=True)
    ]
    for (event,), (_, expected) in zip(run_requests(adapted_bundle("none", names), requests), recordings, strict=True):
        error = np.abs([each.value for each in event.prompt_logprobs] - expected).mean()
        assert error < 0.0018


def test_a_mixed_batch_has_the_bits_of_each_alone_and_of_the_plain_bundle(adapted_bundle, tiny_bundle):
    names = ["wide", "", "narrow", "wide", "wide", "narrow", "", "wide", "wide", "wide"]
    requests = [request_for(tokens_from(at % 2, 17 + at), adapter=name) for at, name in enumerate(names)]
    together = list(map(bits, run_requests(adapted_bundle(), requests, threads=2)))
    for request, found in zip(requests, together, strict=True):
        (alone,) = run_requests(adapted_bundle() if request.adapter else tiny_bundle(), [request], max_batch_tokens=1)
        assert found == bits(alone)


def test_pages_on_disk_belong_to_one_adapter_and_not_to_its_name(adapted_bundle, tmp_path):
    def cached(path, name):
        request = request_for(tokens_from(0, 34), adapter=name, max_tokens=1)
        return run_requests(path, [request], prompt_cache=tmp_path / "pages")[0][0].cached_tokens

    assert [cached(adapted_bundle(), name) for name in ("wide", "narrow", "", "wide", "")] == [0, 0, 0, 32, 32]
    retrained = compile(adapted_bundle(), tmp_path / "out", adapters={"wide": write_tiny_adapter(tmp_path / "new")})
    assert cached(retrained, "wide") == 0
    # The other adapter came along, though it now lies elsewhere in the file.
    request = request_for(tokens_from(0, 9), adapter="narrow")
    assert bits(run_requests(retrained, [request])[0]) == bits(run_requests(adapted_bundle(), [request])[0])


def test_python_compiles_adapters_around_the_cached_weights(tiny_bundle, tmp_path):
    folder = write_tiny_adapter(tmp_path / "mon adaptateur")
    (folder / "chat_template.jinja").write_text("{% for each in messages %}Q: {{ each.content }}\nA:{% endfor %}")
    base, hello = shutil.copytree(tiny_bundle(), tmp_path / "base"), [{"role": "user", "content": "Hi"}]
    with Model(base, adapters={"café": folder}, threads=1) as model:
        assert model.adapters == ["café"]
        assert model.decode(model.encode(hello, adapter="café")) == "Q: Hi\nA:" != model.decode(model.encode(hello))
        plain, adapted = model.generate(["Hi", "Hi"], [{}, {"adapter": "café"}], max_tokens=2, seed=0, logprobs=0)
        assert plain.logprobs != adapted.logprobs
        with pytest.raises(RequestError, match=r"no adapter named 'cafe'\. Choose one of café"):
            model.generate("Hi", adapter="cafe")
    recipe = Recipe(base, adapters={"café": str(folder)})
    assert (recipe.find() / "weights.safetensors").samefile(base / "weights.safetensors")
    write_tiny_adapter(folder, seed=9)
    assert recipe.find() is None


def edit_tensors(change):
    return lambda folder: save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


@pytest.mark.parametrize(
    ("settings", "edit", "named"),
    [
        ({"use_dora": True}, None, "uses DoRA"),
        ({"target_modules": ["embed_tokens"]}, None, "changes model.embed_tokens.weight"),
        ({"modules_to_save": ["norm"]}, None, "replaces model.norm.weight whole"),
        ({"base": {"hidden_size": 48}}, None, "in tiny. Use it with example/tiny"),
        ({"base": {"num_hidden_layers": 3}}, None, "changes model.layers.2.self_attn.q_proj.weight, which tiny lacks"),
        ({}, edit_tensors(lambda old: {key: old[key] * np.inf for key in old}), "not finite"),
        ({}, lambda folder: (folder / "generation_config.json").write_text('{"eos_token_id": 7}'), "at token 7"),
    ],
)
def test_what_cannot_be_applied_by_request_is_refused(tiny_bundle, tmp_path, settings, edit, named):
    folder = write_tiny_adapter(tmp_path / "adapter", **settings)
    if edit:
        edit(folder)
    with pytest.raises(CompileError, match=re.escape(named)):
        compile(tiny_bundle(), tmp_path / "out", adapters={"one": folder})


@pytest.mark.matrix
@pytest.mark.parametrize("name", [f"tiny-{name}" for name in FAMILIES.split()])
def test_an_adapter_of_every_plain_matrix_of_a_family_agrees_with_its_merge(
    tiny_checkpoint, family_bundle, tmp_path, name
):
    source, folder = tiny_checkpoint(**CASES[name].config), write_tiny_adapter(tmp_path / "adapter", r=2, lora_alpha=2)
    random, factors = np.random.default_rng(0), {}
    for stored, tensor in open_checkpoint(source).tensors.items():
        module = f"base_model.model.{stored.removesuffix('.weight')}"
        if (
            len(tensor.shape) == 2
            and re.search(r"layers\.\d.*proj.*weight", stored)
            and not re.search(r"experts\.\d|kv_b|mtp", stored)
        ):
            factors[f"{module}.lora_A.weight"] = random.normal(0, 0.1, (2, tensor.shape[1]))
            factors[f"{module}.lora_B.weight"] = random.normal(0, 0.1, (tensor.shape[0], 2))
    save_file(factors, folder / WEIGHTS)
    tokens = load_reference(name)[0]
    chosen = compile(family_bundle(name), tmp_path / "chosen", adapters={"one": folder})
    merged = score(
        compile(source, tmp_path / "merged", quant="none", kv_dtype=CASES[name].kv_dtype, lora=folder), tokens
    )
    requests = [request_for(tokens, adapter=each, max_tokens=0, score_prompt=True) for each in ("one", "")]
    adapted, plain = ([each.value for each in event.prompt_logprobs] for (event,) in run_requests(chosen, requests))
    assert plain == score(family_bundle(name), tokens)
    assert np.median(np.abs(np.subtract(adapted, merged))) < np.median(np.abs(np.subtract(plain, merged))) / 20
