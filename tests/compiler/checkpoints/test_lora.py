import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from precast.cli.options import resolve_model
from precast.compiler import compile
from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.checkpoints.lora import EMBEDDING, HEAD, WEIGHTS, Adapter, MergedCheckpoint
from precast.runtime.errors import BundleError, CompileError
from support.adapters import TINY_ADAPTERS, write_tiny_adapter
from support.bundles import score
from support.checkpoints import write_tiny_checkpoint
from support.reference import load_reference

QUERY = "model.layers.0.self_attn.q_proj"


def merged(base, adapter):
    return MergedCheckpoint(open_checkpoint(base), Adapter(adapter))


def edit_tensors(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def mean_error(bundle, name):
    tokens, expected = load_reference(name)
    return np.abs(score(bundle, tokens) - expected).mean()


def test_flag_gives_the_logprobs_of_peft(tiny_checkpoint, tmp_path):
    base, settings = TINY_ADAPTERS["tiny-lora"]
    adapter = write_tiny_adapter(tmp_path / "mon adaptateur", base, **settings)
    assert mean_error(resolve_model(str(tiny_checkpoint(**base)), "none", lora=str(adapter)), "tiny-lora") < 0.0036


def test_dora_on_stacked_matrices_gives_the_logprobs_of_peft(tiny_checkpoint, tmp_path):
    base, settings = TINY_ADAPTERS["tiny-dora"]
    adapter = write_tiny_adapter(tmp_path / "adapter", base, **settings)
    assert (
        mean_error(compile(tiny_checkpoint(**base), tmp_path / "out", quant="none", lora=adapter), "tiny-dora") < 0.0018
    )


@pytest.mark.parametrize("module", ["vision_tower", "visual", "vision_model", "connector", "embed_vision"])
def test_adapter_finds_the_text_model_beside_a_vision_tower(tiny_checkpoint, tmp_path, module):
    plain = write_tiny_adapter(tmp_path / "plain", {"model_type": "gemma3"})
    nested = shutil.copytree(plain, tmp_path / "nested")
    tower = {f"base_model.model.model.{module}.q_proj.lora_A.weight": np.ones((5, 8), np.float32)}
    edit_tensors(
        nested, lambda old: tower | {key.replace(".layers", ".language_model.layers"): old[key] for key in old}
    )
    expected = merged(tiny_checkpoint(model_type="gemma3_text"), plain).read(f"{QUERY}.weight")
    checkpoint = merged(tiny_checkpoint(model_type="gemma3"), nested)
    assert checkpoint.tensors[f"{QUERY}.weight"].shape == expected.shape
    assert np.array_equal(checkpoint.read(f"{QUERY}.weight", slice(3, 9)), expected[3:9])
    assert any(module in note and "reads only text" in note for note in checkpoint.notes)


def test_adapter_brings_its_new_tokens_template_and_stop_token(tiny_checkpoint, tmp_path):
    adapter, table = write_tiny_adapter(tmp_path), np.random.default_rng(0).standard_normal((340, 72), np.float32)
    edit_tensors(adapter, lambda old: old | {"base_model.model.model.embed_tokens.base_layer.weight": table})
    shutil.copy(tiny_checkpoint() / "tokenizer.json", adapter)
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    (adapter / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    checkpoint = merged(tiny_checkpoint(), adapter)
    assert (checkpoint.chat_template, checkpoint.text.stop_tokens) == ("{{ messages }}", (2, 0))
    assert checkpoint.config["vocab_size"] == checkpoint.tensors[HEAD].shape[0] == 340
    assert np.array_equal(checkpoint.read(HEAD), table)
    assert np.array_equal(checkpoint.read(EMBEDDING), table)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"lora_alpha": "7"}, "lora_alpha '7'"),
        ({"alpha_pattern": {"(": 3}}, "alpha_pattern"),
        ({"r": 6}, "does not have the rank 6"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused_by_name(tmp_path, change, named):
    config = write_tiny_adapter(tmp_path) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(CompileError, match=re.escape(named)):
        Adapter(tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda old: old | {f"base_model.model.{QUERY}.lora_E": np.ones(5, np.float32)}, "lora_E, which is no part"),
        (lambda old: {key: old[key] for key in old if f"{QUERY}.lora_B" not in key}, "factors of [5, 72] for"),
        (lambda old: {key.replace("layers.1", "layers.7"): old[key] for key in old}, "changes model.layers.7"),
        (lambda old: {}, "changes no tensor"),
    ],
)
def test_no_tensor_of_an_adapter_is_passed_over(tiny_checkpoint, tmp_path, change, named):
    edit_tensors(write_tiny_adapter(tmp_path), change)
    with pytest.raises(CompileError, match=re.escape(named)):
        len(merged(tiny_checkpoint(), tmp_path).tensors)


def test_adapter_for_another_model_names_its_own(tmp_path):
    base = write_tiny_checkpoint(tmp_path / "base", hidden_size=48)
    with pytest.raises(CompileError, match=r"which is \[\d+, 48\] in base. Use it with example/tiny"):
        len(merged(base, write_tiny_adapter(tmp_path / "adapter")).tensors)


def test_what_is_not_an_adapter_or_cannot_take_one_is_refused(tiny_checkpoint, tiny_bundle, tmp_path):
    adapter = write_tiny_adapter(tmp_path / "adapter")
    with pytest.raises(BundleError, match="Leave out --lora"):
        resolve_model(str(tiny_bundle()), lora=str(adapter))
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    for path, named in (
        (adapter, "pickled"),
        (tiny_checkpoint(), "no adapter_config"),
        (tmp_path / "none", "no folder"),
    ):
        with pytest.raises(CompileError, match=named):
            compile(tiny_checkpoint(), tmp_path / "out", lora=path)
