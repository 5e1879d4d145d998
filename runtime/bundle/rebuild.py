"""Asking the compiler for new libraries. It runs as a child process, so the runtime never imports it."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from precast.runtime.errors import BundleError


def has_compiler() -> bool:
    return find_spec("precast.compiler") is not None


def rebuild_into_cache(bundle: Path) -> Path:
    """Return a copy of a bundle in the user's cache, with libraries for this release. It is made only once."""
    command = [sys.executable, "-P", "-m", "precast.compiler.rebuild", os.fspath(bundle)]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip() or f"The compiler ended with status {child.returncode}."
        raise BundleError(f"{bundle} needs new libraries for this release, and building them failed. {cause}")
    return Path(os.fsdecode(child.stdout))
