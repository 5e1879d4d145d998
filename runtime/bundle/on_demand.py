"""Asking the compiler for a bundle.

It runs as a child process, so the runtime never imports it, and LLVM's memory is returned when it ends.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from precast.runtime.errors import CompileError


def has_compiler() -> bool:
    return find_spec("precast.compiler") is not None


def require_compiler(subject: str = "This") -> None:
    if not has_compiler():
        raise CompileError(
            f"{subject} installation of precast has no compiler. Compile on another machine and copy the bundle here, "
            "or install the whole of precast with `pip install .` in a clone of its repository."
        )


def compile_into_cache(source: str | os.PathLike[str], *, progress: bool = True, **options: object) -> Path:
    """Return a source's bundle in the user's cache, which is compiled only if it is missing or stale.

    `options` are those of `answer` in `compiler/on_demand.py`. For a source that is a bundle, this is a copy with
    libraries for this release.
    """
    needs = "Adapters are compiled into a bundle" if options.get("adapters") else f"'{source}' is not a bundle"
    if options.get("target") or "gpu_layers" in options:
        needs = "Another target or split needs the compiler"
    require_compiler(f"{needs}, and this")
    arguments = json.dumps({"source": os.fspath(source), "progress": progress, **options})
    command = [sys.executable, "-P", "-m", "precast.compiler.on_demand", arguments]
    # Standard input may hold a prompt.
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as child:
        try:
            output = child.communicate()[0]
        except BaseException:
            child.terminate()
            child.wait()
            raise
    if (status := child.returncode) < 0:
        raise CompileError(f"The compiler was ended by signal {-status}. If memory ran out, free some and try again.")
    if status:
        raise CompileError(f"The compiler ended with status {status}. It has written any cause to standard error.")
    answer = json.loads(output)
    if "refusal" in answer:
        raise CompileError(answer["refusal"])
    return Path(answer["bundle"])
