"""What stops a GPU bundle from loading, each with its remedy."""

import ctypes
import gc
import os
import shutil
import subprocess
import sys

import pytest

from precast.compiler.targets import resolve_target
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.device.gpu import cuda
from precast.runtime.device.gpu.device import Device
from precast.runtime.engine import self_test
from precast.runtime.engine.engine import Engine, EngineSettings
from precast.runtime.errors import BundleError, GenerationError, SettingsError
from support import emulator
from support.bundles import edit_manifest
from support.commands import ROOT, output_of
from support.fake_model import request_for


@pytest.fixture
def bundle(emulated_cuda, rebuilt):
    cuda._driver.cache_clear()
    return rebuilt(emulated_cuda)


def describe(path, **settings):
    engine = Engine(Bundle.open(path), EngineSettings(**settings))
    engine.close()
    return "\n".join(engine.describe())


def precast(*arguments, **environment):
    command = [sys.executable, "-m", "precast.cli", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


@pytest.mark.matrix
def test_the_command_line_checks_and_runs_on_the_chosen_gpu(bundle):
    checked = precast("check", bundle, "--device=1", **emulator.cuda_environment())
    assert "on Emulated GPU" in checked.stdout, checked.stderr
    ran = precast("run", bundle, "Hi", "--max-tokens=3", "--device=1", **emulator.cuda_environment())
    assert ran.returncode == 0, ran.stderr


def test_the_device_is_chosen_and_the_cache_sized_from_its_free_memory(bundle, monkeypatch):
    gc.collect()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    cuda.load_runtime().cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
    manifest = Bundle.open(bundle).manifest
    taken = total.value - free.value + sum(tensor.size for tensor in manifest.tensors) + 250_000_000
    taken += manifest.decoder.workspace_bytes
    monkeypatch.setenv("EMULATED_MEMORY", str(taken + 100 * manifest.decoder.cache_groups[0].page_bytes))
    described = describe(bundle, device=1)
    assert "cuda on GPU 1 (Emulated GPU)" in described
    assert "1,440 cached tokens" in described
    assert emulator.install_cuda().current_device == 1


def test_a_gpu_on_the_machines_own_memory_leaves_it_as_much_as_a_cpu_would(bundle, monkeypatch):
    manifest = Bundle.open(bundle).manifest
    free = manifest.resident_bytes + 250_000_000 + manifest.decoder.workspace_bytes
    free += 100 * manifest.decoder.cache_groups[0].page_bytes
    monkeypatch.setenv("EMULATED_INTEGRATED", "1")
    monkeypatch.setattr("precast.runtime.device.gpu.device.available_memory", lambda: free)
    assert "1,200 cached tokens" in describe(bundle)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("EMULATED_DRIVER", 12040, "runs only CUDA 12.4. Install NVIDIA's driver 580"),
        ("EMULATED_GPUS", 0, "sees no GPU. Check nvidia-smi"),
        ("EMULATED_ARCHITECTURE", 75, "is sm_75, and precast needs sm_80 or later"),
        ("EMULATED_ARCHITECTURE", 89, "is sm_89, and this bundle holds code for sm_90.* --target cuda:sm_89"),
        ("EMULATED_ARCHITECTURE", 120, "--target cuda:sm_120"),
        ("EMULATED_MEMORY", 200_000_000, "of GPU memory is available. Free some memory"),
    ],
)
def test_a_gpu_that_cannot_run_the_bundle_is_refused(bundle, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, str(value))
    with pytest.raises((BundleError, SettingsError), match=message):
        describe(bundle)


def test_machine_code_serves_later_minor_versions(bundle, monkeypatch):
    monkeypatch.setenv("EMULATED_ARCHITECTURE", "86")
    assert cuda.check_device(0, [80, 90]) == "Emulated GPU"
    with pytest.raises(BundleError, match="holds code for sm_89"):
        cuda.check_device(0, [89])


@pytest.mark.parametrize(
    ("name", "loader", "message"),
    [
        ("DRIVER", cuda._driver, r"driver \(absent.so\) is missing. Install NVIDIA's driver"),
        ("RUNTIME", cuda.load_runtime, r"library \(absent.so\) is missing. Get it with pip install"),
    ],
)
def test_a_missing_library_is_named(bundle, monkeypatch, name, loader, message):
    monkeypatch.setattr(cuda, name, "absent.so")
    loader.cache_clear()
    with pytest.raises(BundleError, match=message):
        describe(bundle)


def test_an_old_macos_is_refused_for_metal(monkeypatch):
    monkeypatch.setattr("platform.mac_ver", lambda: ("14.6.1", (), "arm64"))
    with pytest.raises(BundleError, match=r"needs macOS 15 or later, and this is macOS 14\.6\.1"):
        Device(resolve_target("metal"), 0)


def test_memory_that_is_taken_during_the_load_is_refused(bundle, monkeypatch):
    monkeypatch.setattr("precast.runtime.device.gpu.device.Device.free_memory", lambda _: 10**12)
    with pytest.raises(BundleError, match=r"has no room for another .*out of memory.*lower --kv-cache-tokens"):
        describe(bundle, kv_cache_tokens=10**8)


def test_settings_that_do_not_fit_the_device_are_refused(bundle, tiny_bundle):
    for path, settings, message in [
        (bundle, {"device": 2}, "--device is 2, but this machine shows 2 GPUs"),
        (bundle, {"device": -1}, "--device must be a whole number of at least 0"),
        (bundle, {"mlock": True}, "--mlock has no use with a GPU bundle"),
        (bundle, {"draft": tiny_bundle("q4")}, "different devices. Compile it with --target cuda:sm_90"),
        (tiny_bundle("q4"), {"device": 0}, "was compiled for the CPU"),
    ]:
        with pytest.raises(SettingsError, match=message):
            describe(path, **settings)


def test_a_gpu_whose_answer_is_far_from_the_compiling_machines_is_refused(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    edit_manifest(copy, lambda manifest: manifest["probe"]["logprobs"].reverse())
    with pytest.raises(BundleError, match="on average from those of the CPU that compiled it"):
        describe(copy)


def test_a_gpu_that_replays_graphs_wrongly_is_refused(bundle, monkeypatch):
    monkeypatch.setattr(self_test, "LONG_TOKENS", 30)
    describe(bundle, kv_cache_tokens=64)
    monkeypatch.setattr(cuda.Graph, "launch", lambda _: None)
    with pytest.raises(BundleError, match=r"gives token \d+ of a text the logprob .* when it is read in chunks"):
        describe(bundle, kv_cache_tokens=64)


FATAL_ERROR = """
import gc, sys
from precast.runtime import Model, PrecastError
from support import emulator

counts = emulator.install_cuda()
with Model(sys.argv[1], kv_cache_tokens=64) as model:
    model.generate("Hi", max_tokens=2)
    counts.error = 700
    for _ in range(2):
        try:
            model.generate("Hi", max_tokens=2)
        except PrecastError as error:
            print(error)
del model
gc.collect()
"""


def test_a_fatal_error_stops_the_engine_and_does_not_end_the_process(bundle):
    printed = output_of(sys.executable, "-c", FATAL_ERROR, bundle, env={"PYTHONPATH": ROOT / "tests"})
    assert printed.count("The engine has stopped after an internal error, and must be restarted") == 2


def test_a_failure_that_the_device_outlives_stops_only_its_request(bundle, monkeypatch):
    engine = Engine(Bundle.open(bundle), EngineSettings(kv_cache_tokens=64))
    with monkeypatch.context() as patch, pytest.raises(GenerationError, match="The request failed"):
        patch.setattr(engine.core.executor.program, "head", None)
        list(engine.generate_blocking(request_for((5, 6))))
    assert len(list(engine.generate_blocking(request_for((5, 6), max_tokens=2)))) == 2
    engine.close()
