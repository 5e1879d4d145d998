"""Refusing work that a disk has no room for, before it starts."""

import shutil
import tempfile
from pathlib import Path

from precast.runtime.errors import CompileError
from precast.runtime.host.resources import format_bytes

CODE_BYTES = 20_000_000
"""Room for libraries and their object files. LLVM ends the process if it cannot write one."""


def require_room(output: Path, folder: Path, needed: int) -> None:
    """`folder` is where the output is staged."""
    _require(str(output), folder, needed, "choose another place")


def require_temporary_room(needed: int) -> None:
    folder = Path(tempfile.gettempdir())
    _require(f"temporary files in {folder}", folder, needed, "set TMPDIR to another folder")


def _require(place: str, folder: Path, needed: int, remedy: str) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise CompileError(
            f"Cannot write {place}: the compile needs {format_bytes(needed)}, and the disk has "
            f"{format_bytes(free)} left. Free some space there, or {remedy}."
        )
