"""Turning CUDA source into machine code, with no need for a GPU or a driver."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from precast.runtime.device.gpu.cuda import toolkit_folders
from precast.runtime.errors import CompileError

FATBIN_MAGIC = bytes.fromhex("50ed55ba")

_GET_NVCC = (
    'Install the extra "cuda" (pip install "precast[cuda]"), which needs no GPU, or set CUDA_HOME to a CUDA 13 toolkit.'
)


def find_nvcc(architectures: Sequence[int]) -> str:
    """Return an nvcc that can build for all of some architectures."""
    candidates = (*(str(folder / "bin" / "nvcc") for folder in toolkit_folders()), "nvcc")
    problem = "needs nvcc, which was not found"
    for nvcc in filter(None, map(shutil.which, candidates)):
        # A later release may make code that the oldest driver we accept cannot load.
        if "release 13." not in _run(nvcc, "--version").stdout:
            problem = f"needs nvcc 13, and {nvcc} is another release"
            continue
        known = re.findall(r"sm_(\d+)\b", _run(nvcc, "--list-gpu-code").stdout)
        if unknown := [number for number in architectures if str(number) not in known]:
            usable = ", ".join(f"sm_{number}" for number in sorted(map(int, known)) if number >= 80)
            raise CompileError(f"{nvcc} cannot build for sm_{unknown[0]}. Choose from {usable}.")
        return nvcc
    raise CompileError(f"Compiling for CUDA {problem}. {_GET_NVCC}")


def compile_fatbin(source: str, architectures: Sequence[int]) -> bytes:
    nvcc = find_nvcc(architectures)
    codes = [f"--generate-code=arch=compute_{number},code=sm_{number}" for number in architectures]
    with tempfile.TemporaryDirectory(prefix="precast-") as folder:
        Path(folder, "kernels.cu").write_text(source, encoding="utf-8")
        # Left to itself, nvcc joins a product and a sum in some block shapes and not in others.
        flags = ["--fatbin", "--fmad=false", "--std=c++17", "--output-file=kernels.fatbin"]
        result = _run(nvcc, *flags, *codes, "kernels.cu", folder=folder)
        if result.returncode:
            detail = " ".join(result.stdout.strip().splitlines()[-4:]) or f"status {result.returncode}"
            raise CompileError(f"{nvcc} failed: {detail}\nIt needs g++, of a release that it supports, on the PATH.")
        return Path(folder, "kernels.fatbin").read_bytes()


def _run(*command: str, folder: str | None = None) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", check=False
    )
