"""Turning CUDA source into machine code, with no need for a GPU or a driver."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from precast.runtime.device.gpu.cuda import toolkit_folders
from precast.runtime.errors import CompileError

FATBIN_MAGIC = bytes.fromhex("50ed55ba")

_WITHOUT_GNU = ("-U_GNU_SOURCE", "-D_DEFAULT_SOURCE")
"""With _GNU_SOURCE, which g++ defines, glibc 2.43 declares `rsqrt` otherwise than CUDA 13.0 does."""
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


def require_nvcc(architectures: Sequence[int]) -> None:
    """Refuse, before any long work, an nvcc that cannot compile one line here."""
    _try(find_nvcc(architectures), architectures[0])


@cache
def _try(nvcc: str, architecture: int) -> None:
    _compile(nvcc, "__global__ void nothing() {}", ["--ptx", f"--gpu-architecture=compute_{architecture}"])


def compile_fatbin(source: str, architectures: Sequence[int]) -> bytes:
    codes = [f"--generate-code=arch=compute_{number},code=sm_{number}" for number in architectures]
    # Left to itself, nvcc joins a product and a sum in some block shapes and not in others.
    return _compile(find_nvcc(architectures), source, ["--fatbin", "--fmad=false", *codes])


def _compile(nvcc: str, source: str, flags: list[str]) -> bytes:
    flags = [*flags, "--std=c++17", *_WITHOUT_GNU]
    with tempfile.TemporaryDirectory(prefix="precast-") as folder:
        Path(folder, "kernels.cu").write_text(source, encoding="utf-8")
        result = _run(nvcc, *flags, "--output-file=output", "kernels.cu", folder=folder)
        if result.returncode:
            lines = result.stdout.strip().splitlines()
            errors = [line for line in lines if re.search(r"\b(error|fatal)\b", line)][:3] or lines[-3:]
            detail = " ".join(errors) or f"status {result.returncode}"
            on_the_host = re.search(r"host compiler|GNU version|\b(gcc|g\+\+|cc1plus)(:|')", result.stdout)
            remedy = "\nIt needs g++, of a release that it supports, on the PATH." if on_the_host else ""
            raise CompileError(f"{nvcc} failed: {detail}{remedy}")
        return Path(folder, "output").read_bytes()


def _run(*command: str, folder: str | None = None) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", check=False
    )
