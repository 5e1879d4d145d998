import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from precast.compiler import compile
from precast.compiler.codegen.link import find_linker
from precast.compiler.targets import resolve_target
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.errors import BundleError, CompileError, PrecastError
from support.bundles import edit_manifest, flip_byte, score
from support.checkpoints import write_tiny_checkpoint
from support.commands import PRECAST, output_of, refusal

PROMPT = range(3, 43)


@pytest.fixture
def source(tmp_path):
    return write_tiny_checkpoint(tmp_path / "tiny")


@pytest.fixture
def output(tmp_path):
    (tmp_path / "mes modèles").mkdir()
    return tmp_path / "mes modèles" / "bundle"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def edit_weights(source, change):
    weights = load_file(source / "model.safetensors")
    change(weights)
    save_file(weights, source / "model.safetensors")


def test_two_compiles_to_one_place_both_succeed(source, output, tiny_bundle, tmp_path):
    command = [*PRECAST, "compile", source, "-o", output]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, **pipes) as first,
        subprocess.Popen([*command, "--dump-ir", tmp_path / "ir"], **pipes) as second,
    ):
        for process in (first, second):
            result, progress = process.communicate()
            assert (process.returncode, result) == (0, f"{output}\n"), progress
            assert progress.startswith("Compiling tiny: q8 weights")
    assert list(output.parent.iterdir()) == [output]
    assert score(output, PROMPT) == score(tiny_bundle("q8", "q12"), PROMPT)
    *_, planned, lowered = (file.read_text().count(".alloc_tensor(") for file in sorted((tmp_path / "ir").iterdir()))
    assert 0 < lowered < planned, "layers share their views of the planned memory"


def test_rebuild_in_place_migrates_an_old_bundle_and_keeps_its_weights(tiny_bundle, output):
    shutil.copytree(tiny_bundle(), output)
    (output / Bundle.open(output).library.file).write_bytes(b"\0" * Bundle.open(output).library_path().stat().st_size)
    edit_manifest(output, lambda manifest: manifest.update(abi_version=0, tvm_version="0.19.0"))
    compile(output, output)
    assert Bundle.open(output).path == output
    assert contents(output)["weights.safetensors"] == contents(tiny_bundle())["weights.safetensors"]
    assert score(output, PROMPT) == score(tiny_bundle(), PROMPT)


def test_rebuild_refuses_other_weights_and_damaged_ones(tiny_bundle, output):
    shutil.copytree(tiny_bundle(), output)
    with pytest.raises(BundleError, match="q8 weights are fixed. Leave out --quant"):  # noqa: RUF043
        compile(output, output, quant="q4")
    flip_byte(output / "weights.safetensors", -100)
    with pytest.raises(BundleError, match=r"SHA-256 of weights\.safetensors"):
        compile(output, output)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quant": "q5"}, "none, q8, q4"),
        ({"kv_dtype": "int4"}, "f16, bf16, f32, q8"),
        ({"target": "sparc"}, "sparc"),
        ({"revision": "main"}, "--revision applies to a Hugging Face id"),
        ({"calibration": __file__}, "Only q4"),
        ({"quant": "q4", "calibration": "nowhere.txt"}, "no file named 'nowhere.txt'"),
    ],
)
def test_bad_option_is_named(source, output, options, cause):
    with pytest.raises(CompileError, match=cause):
        compile(source, output, **options)
    assert list(output.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "mamba"),
        ({"hidden_act": "tanh"}, "tanh"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"intermediate_size": 101}, "mlp"),
        ({"num_hidden_layers": 3}, r"model\.layers\.2"),
    ],
)
def test_config_that_cannot_work_is_named(source, output, change, cause):
    config = source / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(CompileError, match=cause):
        compile(source, output)
    assert list(output.parent.iterdir()) == []


def test_weights_that_give_no_finite_answer_leave_the_old_bundle(source, output, tiny_bundle):
    shutil.copytree(tiny_bundle(), output)
    edit_weights(source, lambda weights: weights["model.norm.weight"].fill(np.nan))
    with pytest.raises(CompileError, match="finite|NaN"):  # noqa: RUF043
        compile(source, output)
    assert list(output.parent.iterdir()) == [output]
    assert contents(output) == contents(tiny_bundle())


def test_what_is_not_a_bundle_is_never_overwritten(source, output):
    before = contents(source)
    for taken in (source, source / "config.json", source.parent):
        with pytest.raises(PrecastError, match="left as it is"):
            compile(source, taken)
    with pytest.raises(CompileError, match="--dump-ir is inside"):
        compile(source, output, dump_ir=output / "ir")
    assert contents(source) == before


@pytest.mark.parametrize(("output_is_full", "remedy"), [(True, "another place"), (False, "TMPDIR")])
def test_disk_without_room_is_refused_before_the_work(source, output, monkeypatch, output_is_full, remedy):
    def disk_usage(path):
        return SimpleNamespace(free=100_000 if Path(path).is_relative_to(output.parent) == output_is_full else 10**12)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    with pytest.raises(CompileError, match=rf"needs .* and the disk has 0\.1 MB left.*{remedy}"):
        compile(source, output)
    assert list(output.parent.iterdir()) == []


def test_calibration_maps_no_file_that_the_disk_has_no_room_for(source, output, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(CompileError, match=r"temporary files.*needs 0\.\d MB.*TMPDIR"):
        compile(source, output, max_size="1MB")
    assert list(output.parent.iterdir()) == []


def test_disk_that_fills_meanwhile_is_one_message_and_no_bundle(source, output):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    message = refusal(*PRECAST, "compile", source, "-o", output, preexec_fn=limit_files)
    assert f"Cannot write {output}: File too large. Free some space" in message
    assert list(output.parent.iterdir()) == []


def test_no_linker_says_what_to_install(source, output):
    script = "import sys; sys.modules['ziglang'] = None; from precast.cli.main import main; main()"
    message = refusal(sys.executable, "-c", script, "compile", source, "-o", output, env={"PATH": "", "CC": ""})
    assert "cross" in message
    assert list(output.parent.iterdir()) == []


def test_a_cc_that_only_offers_to_install_itself_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "cc").write_text("#!/bin/sh\necho 'xcode-select: note: No developer tools were found' >&2; exit 1\n")
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert "ziglang" in find_linker(resolve_target("native"))


def test_importing_the_compiler_leaves_tvm_for_later():
    script = "import sys; from precast.compiler import compile, cache; print('tvm' in sys.modules)"
    assert output_of(sys.executable, "-c", script) == "False\n"


def test_a_layer_for_multi_token_prediction_is_skipped_and_the_compile_says_so(tmp_path, capsys):
    # DeepSeek numbers it as one more layer, which `num_hidden_layers` does not count.
    source = write_tiny_checkpoint(tmp_path / "tiny", model_type="deepseek_v3", num_hidden_layers=2)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}))
    bundle = Bundle.open(compile(source, tmp_path / "bundle", quant="none", progress=True))
    assert "Skipping the layers for multi-token prediction (1)" in capsys.readouterr().err
    assert {tensor.name.split(".")[2] for tensor in bundle.manifest.tensors if ".layers." in tensor.name} == {"0"}
