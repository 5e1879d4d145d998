"""Linking generated code and the thread pool into a shared library."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from precast.compiler.targets import TargetSpec
from precast.runtime.errors import CompileError

THREAD_POOL = str(Path(__file__).parents[1] / "kernels" / "cpu" / "threads.c")

_INSTALL_CROSS = 'install the extra "cross" (pip install ziglang)'


def find_linker(target: TargetSpec) -> list[str]:
    """Return the start of a C compiler's command line.

    A bundle for other machines is linked by zig where it is installed, which binds to old symbols of glibc.
    """
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", target.zig_triple]
    has_zig = importlib.util.find_spec("ziglang") is not None
    if target.name != "native":
        if has_zig:
            return zig
        if target.device == "cpu" or not target.is_host:
            raise CompileError(f"Linking for the target {target.name} needs zig: {_INSTALL_CROSS}.")
    if (chosen := shlex.split(os.environ.get("CC", ""))) and shutil.which(chosen[0]):
        return chosen
    for name in ("cc", "gcc", "clang"):
        if (path := shutil.which(name)) and _compiles(path):
            return [name]
    if has_zig:
        return zig
    raise CompileError(f"There is no C compiler to link with. Install gcc or clang, or {_INSTALL_CROSS}.")


@cache
def _compiles(compiler: str) -> bool:
    """A Mac with no developer tools has a `cc` that only offers to install them, and a gcc may lack libc's headers."""
    command = [compiler, "-fsyntax-only", "-x", "c", "-"]
    return not subprocess.run(command, input=b"#include <pthread.h>\n", capture_output=True, check=False).returncode


def link(target: TargetSpec, objects: Sequence[str], output: str) -> None:
    # TVM's symbols stay undefined: the process that loads the library has them.
    flags = ["-undefined", "dynamic_lookup"] if target.system == "darwin" else ["-pthread", "-lm", "-s"]
    linker = find_linker(target)
    command = [*linker, "-shared", "-fPIC", "-O2", "-fvisibility=hidden", "-o", output, *objects, THREAD_POOL, *flags]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        detail = " ".join(result.stderr.strip().splitlines()[-3:]) or f"status {result.returncode}"
        raise CompileError(
            f"The linker ({shlex.join(linker)}) failed: {detail}\n"
            f"Check that it can build a C library and that the disk has room, or {_INSTALL_CROSS} and unset CC."
        )
