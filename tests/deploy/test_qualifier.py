"""The archive that qualifies a GPU, run on the stand-in device by a Python that has only NumPy."""

import sys
import venv
from pathlib import Path

import numpy as np
import pytest

from support import emulator
from support.commands import ROOT, run
from support.gpu import Gpu

pytestmark = pytest.mark.matrix

TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 512,
    "max_position_embeddings": 256,
}


@pytest.fixture(scope="module")
def qualify(tmp_path_factory):
    """A function from the stand-in's settings to the archive's status and report."""
    folder = tmp_path_factory.mktemp("une machine")
    with pytest.MonkeyPatch.context() as patch, Gpu.emulating("cuda").compiling(with_nvcc=False):
        patch.syspath_prepend(ROOT / "build_scripts")
        from build_qualifier import LLAMA_8B, build

        python = "{}.{}".format(*sys.version_info)
        build(folder / "qualify.pyz", "cuda:sm_90", [python], LLAMA_8B | TINY)
    venv.create(folder / "bare", symlinks=True)
    (packages,) = folder.glob("bare/lib/*/site-packages")
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)

    def qualify(**settings):
        environment = emulator.cuda_environment() | {"PATH": "", "PYTHONPATH": ""} | settings
        ran = run(folder / "bare" / "bin" / "python", "qualify.pyz", "--seconds=3000", env=environment, cwd=folder)
        return ran.returncode, (folder / "precast-report.txt").read_text()

    return qualify


def test_a_sound_device_passes_every_section(qualify):
    status, report = qualify()
    print(report)
    assert status == 0, report
    assert report.count("the same bits as alone") == 3
    assert all(words in report for words in ("tests passed", "128 requests", "linear_", "PyTorch is not installed"))


def test_a_device_that_computes_nothing_fails_its_kernels_and_the_other_sections_still_run(qualify):
    status, report = qualify(**{emulator.DOES_NOTHING: 1})
    assert status == 1
    assert "FAILED (status 1): Kernels against NumPy" in report
    assert "failed: test_reorder.py" in report
    assert "ok: Speed," in report


def test_a_machine_with_no_gpu_is_told_so(qualify):
    status, report = qualify(EMULATED_GPUS=0)
    assert status == 1
    assert "NVIDIA's driver sees no GPU" in report
