"""`precast export`."""

import json
import shutil

import pytest
from click.testing import CliRunner
from safetensors import safe_open

from precast.cli.main import main
from precast.cli.options import resolve_model
from precast.compiler.export.build import Export
from precast.runtime import Model
from precast.runtime.bundle.files import Contents
from precast.runtime.errors import CompileError
from support import exports, seeing
from support.checkpoints import write_tiny_checkpoint
from support.commands import output_of, refusal
from support.encoders import export_bundle, saved_bundle
from support.exports import SAMPLED, exported, printed, printed_by_python

SMALLEST = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


def export(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)])


def test_a_tokenizer_that_cannot_be_reproduced_is_named_and_tokens_only_leaves_it_out(folder, tmp_path):
    source = write_tiny_checkpoint(tmp_path / "tiny", **SMALLEST)
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    tokenizer["pre_tokenizer"] = {
        "type": "Sequence",
        "pretokenizers": [{"type": "UnicodeScripts"}, tokenizer["decoder"]],
    }
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "suppress_tokens": [*range(3, 200)]}))
    output = shutil.copytree(folder, tmp_path / "an, export")

    refused = export(source, "--quant=none", "-o", output)
    assert refused.exit_code == 1 and "UnicodeScripts" in refused.stderr and "--tokens-only" in refused.stderr
    assert printed(output / "run", "Hello", *SAMPLED) == printed(folder / "run", "Hello", *SAMPLED)

    assert export(source, "--quant=none", "-o", output, "--tokens-only").stdout == f"{output}\n"
    assert {file.name for file in tmp_path.iterdir()} == {"tiny", "an, export"}
    with Model(resolve_model(str(source), "none", text_only=True), threads=1) as model:
        expected = model.generate([5, 6, 7], seed=2, temperature=2, max_tokens=300)
    found = output_of(output / "run", "[5, 6 7]", "--seed=2", "--temperature=2", "--max-tokens=300")
    assert (tuple(map(int, found.split())), "stop") == (expected.tokens, expected.finish_reason)
    assert "a list of token ids" in refusal(output / "run", "Hello")
    with exports.Context(output) as context, pytest.raises(exports.Refused, match="exported with --tokens-only"):
        context.feed("Hello")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--target=cuda:sm_90", "Choose one of native, x86-64, aarch64, macos-arm64, windows-x86-64"),
        ("--adapter=sql=./sql", "Merge one with --lora"),
        ("--mmproj=tower.gguf", "reads no images"),
        ("--gpu-layers=0", "runs on a CPU alone"),
        ("--cpu-experts", "runs on a CPU alone"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused_before_the_model_is_looked_for(tmp_path, flag, message):
    result = export(tmp_path / "missing", flag, "-o", tmp_path / "out")
    assert result.exit_code and message in result.stderr
    assert not any(tmp_path.iterdir())


def test_a_folder_with_anything_else_in_it_is_left_alone(bundle, folder, tmp_path):
    output = shutil.copytree(folder, tmp_path / "out")
    (output / "notes.txt").touch()
    assert "holds notes.txt, which is not part of an export" in export(bundle, "-o", output).stderr
    assert "which is not part of an export" in export(bundle, "-o", bundle).stderr


def test_bundles_that_cannot_be_exported_are_refused_by_name(adapted_bundle, tmp_path):
    for bundle, message in (
        (export_bundle("xlm-roberta"), "ONNX graph"),
        (adapted_bundle(), "has adapters"),
        (saved_bundle("bert-reranker"), "is a reranker"),
    ):
        with pytest.raises(CompileError, match=f"Cannot export .*{message}"):
            Export(tmp_path / "out", "native").write(bundle)
    assert not any(tmp_path.iterdir())


@pytest.mark.matrix
@pytest.mark.parametrize("name", seeing.MODELS)
def test_a_model_that_sees_is_exported_without_its_tower(seeing_bundle, name):
    bundle = seeing_bundle(name)
    folder = exported(bundle)
    assert printed(folder / "run", "Hello", *SAMPLED) == printed_by_python(bundle, "Hello", *SAMPLED)
    with safe_open(folder / "weights.safetensors", "numpy") as weights:
        tower = {tensor.name for tensor in Contents(bundle).manifest.tensors if tensor.for_images}
        assert tower and tower.isdisjoint(weights.keys())
