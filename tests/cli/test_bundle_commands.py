import json
import os
import re
import shutil
import subprocess

import pytest
from click.testing import CliRunner

from precast.cli.main import main
from precast.cli.options import resolve_model
from precast.runtime.errors import PrecastError
from support.bundles import edit_manifest, flip_byte
from support.commands import PRECAST, refusal, run
from support.hub import MODEL, serve_hub


@pytest.fixture
def bundle(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle(), tmp_path / "mon modèle")


def precast(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_every_command_has_help():
    names = re.findall(r"^  (\w+)  ", precast("--help").stdout, re.MULTILINE)
    assert " ".join(names) == "run serve batch pull list rm compile export pack check inspect bench compare cache"
    assert all(precast(name, "--help").exit_code == 0 for name in names)


def test_first_run_compiles_and_the_second_needs_no_hub_and_no_compiler(tiny_checkpoint, tmp_path):
    command = *PRECAST, "run", MODEL, "Hello", "--temperature=0", "--max-tokens=8"
    with serve_hub(tiny_checkpoint(), tmp_path / "downloads") as hub:
        environment = hub.env | {"PRECAST_CACHE": tmp_path / "cache"}
        first = run(*command, env=environment)
        hub.requests.clear()
        second = run(*command, env=environment | {"PYTHONPROFILEIMPORTTIME": 1})
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    assert "Downloading model.safetensors" in first.stderr
    assert f"Compiling {MODEL}" in first.stderr
    assert second.stdout == first.stdout
    assert hub.requests == []
    imported = set(re.findall(r"\| +(\S+)$", second.stderr, re.MULTILINE))
    assert "numpy" in imported
    assert not imported & {"huggingface_hub.hf_api", "huggingface_hub.file_download", "huggingface_hub.utils"}
    assert not imported & {"tvm", "ml_dtypes._finfo", "precast.compiler.build", "starlette"}


def test_failed_compile_on_demand_is_reported_once(tmp_path):
    result = run(*PRECAST, "run", tmp_path / "nowhere", "Hello")
    assert result.returncode == 1
    assert re.fullmatch(r"Error: There is no file or folder named .*\n", result.stderr)


def test_cache_type_that_a_gpu_lacks_is_refused_before_anything_is_compiled(tiny_checkpoint, tmp_path):
    flags = "--kv-dtype=q12", "--target=cuda:sm_90"
    assert "q12 cache" in refusal(*PRECAST, "pull", tiny_checkpoint(), *flags, env={"PRECAST_CACHE": tmp_path})
    assert list(tmp_path.iterdir()) == []


def test_a_second_adapter_is_refused_rather_than_dropped():
    result = precast("run", "nowhere", "--lora", "a", "--lora", "b")
    assert result.exit_code == 2 and "more than once" in result.stderr


HOLD_AT_THE_WEIGHTS = """
import sys, time
def hold(event, given):
    if event == "open" and str(given[0]).endswith("weights.safetensors"):
        print("Held", file=sys.stderr, flush=True)
        time.sleep(600)
sys.addaudithook(hold)
"""


def test_terminating_a_compile_on_demand_leaves_the_cache_empty(tiny_checkpoint, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HOLD_AT_THE_WEIGHTS)
    environment = os.environ | {"PRECAST_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}
    command = [*PRECAST, "run", tiny_checkpoint(), "Hello"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith("Compiling")
        assert "Held\n" in process.stderr
        process.terminate()
        # The pipe closes only once the child has ended too.
        assert process.stderr.read().strip() == ""
    assert process.returncode == 130
    assert list((tmp_path / "cache").iterdir()) == []


def test_flags_that_a_bundle_cannot_honour_are_refused(bundle):
    assert resolve_model(str(bundle), quant="q8", kv_dtype="f16") == bundle
    for flag, value in {"quant": "q4", "kv_dtype": "q8", "revision": "main", "calibration": "none"}.items():
        with pytest.raises(PrecastError, match=f"Leave out --{flag.replace('_', '-')}"):
            resolve_model(str(bundle), **{flag: value})


def test_compiling_a_checkpoint_needs_an_output(tiny_checkpoint):
    result = precast("compile", tiny_checkpoint())
    assert result.exit_code == 2
    assert "--output" in result.stderr


def test_inspect_describes_a_bundle_whether_or_not_it_runs_here(bundle):
    assert json.loads(precast("inspect", bundle, "--json").stdout)["vocab_size"] == 331
    assert re.search(r"Vocabulary +331 tokens.*Weights +q8.*Runs here +yes", precast("inspect", bundle).stdout, re.S)
    edit_manifest(bundle, lambda manifest: manifest.update(abi_version=77, name="\x1b[2Jtiny"))
    result = precast("inspect", bundle)
    assert result.exit_code == 0
    assert re.search(r"Model +\\x1b\[2Jtiny.*step ABI 77.*Runs here +yes, with new libraries", result.stdout, re.S)
    edit_manifest(bundle, lambda manifest: manifest["target"].update(system="freebsd"), reseal=True)
    assert re.search(r"Runs here +no.*compiled for freebsd", precast("inspect", bundle).stdout)


def test_check_passes_a_packed_bundle_and_finds_one_flipped_weight(bundle, tmp_path):
    packed = tmp_path / "tiny.precast"
    assert precast("pack", bundle, "-o", packed).exit_code == 0
    result = precast("check", packed)
    assert result.exit_code == 0
    assert "all 31 logprobs match" in result.stdout
    flip_byte(packed, -5000)
    assert "SHA-256 of weights.safetensors" in refusal(*PRECAST, "check", packed)


def test_check_finds_a_logprob_that_differs_in_its_last_bit(bundle):
    def nudge(manifest):
        manifest["probe"]["logprobs"][-1] *= 1 + 2**-23

    edit_manifest(bundle, nudge)
    result = precast("check", bundle)
    assert result.exit_code == 1
    assert "for token 31 of the recorded prompt" in result.stderr
