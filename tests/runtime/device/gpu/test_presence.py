"""A bare `cuda`, `--target` on the commands that run a model, and the hint for a GPU that sits idle."""

import pytest

from precast.cli.options import resolve_model
from precast.compiler.targets import resolve_target
from precast.runtime.device.gpu import cuda
from precast.runtime.device.gpu.presence import idle_gpu_hint
from precast.runtime.errors import CompileError
from support import emulator
from support.commands import PRECAST, run


@pytest.fixture(autouse=True)
def _fresh_driver(emulated_cuda):
    cuda._driver.cache_clear()


@pytest.mark.parametrize("architecture", [86, 120])
def test_a_bare_cuda_is_the_gpu_that_is_present(monkeypatch, architecture):
    monkeypatch.setenv("EMULATED_ARCHITECTURE", str(architecture))
    assert resolve_target("cuda").name == f"cuda:sm_{architecture}"
    assert "Emulated GPU is not in use" in idle_gpu_hint()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("EMULATED_GPUS", 0, "but NVIDIA's driver sees no GPU. To compile for another machine's.*cuda:sm_90"),
        ("EMULATED_DRIVER", 12040, "runs only CUDA 12.4"),
        ("EMULATED_ARCHITECTURE", 75, "needs sm_80 or later, and Emulated GPU is sm_75"),
    ],
)
def test_with_no_usable_gpu_a_bare_cuda_is_refused_and_nothing_is_hinted(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, str(value))
    with pytest.raises(CompileError, match=message):
        resolve_target("cuda")
    assert idle_gpu_hint() is None


def test_a_bundle_that_suits_the_target_is_used_as_it_is(emulated_cuda, rebuilt, tiny_bundle):
    assert resolve_model(str(rebuilt(emulated_cuda)), target="cuda") == rebuilt(emulated_cuda)
    assert resolve_model(str(tiny_bundle("q4")), target="native") == tiny_bundle("q4")


def test_run_says_how_to_use_an_idle_gpu_and_then_does(emulated_cuda, rebuilt, tiny_bundle, tmp_path):
    # The stand-in knows the machine code of this rebuild, and nvcc writes the same again.
    rebuilt(emulated_cuda)
    command = *PRECAST, "run", tiny_bundle("q4"), "Hi", "--max-tokens=2", "-v"
    environment = emulator.cuda_environment() | {"PRECAST_CACHE": tmp_path}
    assert "add --target cuda." in run(*command, env=environment).stderr
    ran = run(*command, "--target=cuda", env=environment)
    assert ran.returncode == 0, ran.stderr
    assert "cuda on GPU 0 (Emulated GPU)" in ran.stderr
    assert "not in use" not in ran.stderr
    (weights,) = tmp_path.glob("*/weights.safetensors")
    original = tiny_bundle("q4") / weights.name
    assert weights.samefile(original) or weights.stat().st_dev != original.stat().st_dev
