"""Compiling the library's C, and linking it into a shared library, a static one and `run`."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import Template

from precast.compiler.codegen.link import THREAD_POOL, find_linker
from precast.compiler.targets import TargetSpec
from precast.runtime.errors import CompileError
from precast.runtime.host.resources import usable_cores

_HERE = Path(__file__).parent
_LIBRARY = (_HERE / "c", _HERE / "text" / "c", Path(THREAD_POOL).parent)
"""The folders whose C files make the library."""
_HEADER, _STATIC, _IMPORTS = "precast.h", "libprecast.a", "precast.lib"
_PACKAGING = ("precast-config.cmake", "precast.pc")
_SHARED = {"linux": "libprecast.so", "darwin": "libprecast.dylib", "windows": "precast.dll"}

FILES = {_HEADER, _STATIC, _IMPORTS, *_PACKAGING, *_SHARED.values(), "run", "run.exe"}
"""All that it may write, on any system."""


class Toolchain:
    def __init__(self, target: TargetSpec) -> None:
        self._system, self._compiler = target.system, find_linker(target)
        is_zig = self._compiler[0] == sys.executable
        self._archiver = [*self._compiler[:3], "ar"] if is_zig else shlex.split(os.environ.get("AR") or "ar")
        if not shutil.which(self._archiver[0]):
            raise CompileError(
                f"There is no {self._archiver[0]} to make a static library. Install binutils, or set AR."
            )
        self._system_libraries = [] if self._system == "windows" else ["-pthread", "-lm"]

    def build(self, sources: Sequence[Path], objects: Sequence[Path], scratch: Path, folder: Path) -> None:
        """Fill a folder, from the generated sources and objects and the C that is written by hand."""
        written = [file for part in _LIBRARY for file in sorted(part.glob("*.c"))]
        library = [*self._compile([*written, *sources], scratch / "library"), *objects]
        program = self._compile(sorted((_HERE / "c" / "run").glob("*.c")), scratch / "program")
        shared = folder / _SHARED[self._system]
        self._link(["-shared", *self._naming(shared, scratch), *library], shared)
        _run([*self._archiver, "rcs", folder / _STATIC, *library])
        self._link([*program, folder / _STATIC], folder / ("run.exe" if self._system == "windows" else "run"))
        shutil.copyfile(_HERE / "c" / _HEADER, folder / _HEADER)
        values = {"SHARED": shared.name, "SYSTEM_LIBRARIES": " ".join(self._system_libraries)}
        for name in _PACKAGING:
            template = Template((_HERE / "packaging" / name).read_text(encoding="utf-8"))
            (folder / name).write_text(template.safe_substitute(values), encoding="utf-8")

    def _naming(self, shared: Path, scratch: Path) -> list[str | Path]:
        """Return the arguments by which other programs will find a shared library and its functions."""
        if self._system == "linux":
            return [f"-Wl,-soname,{shared.name}"]
        if self._system == "darwin":
            return ["-install_name", f"@rpath/{shared.name}"]
        # A list, since functions marked dllexport would be exported by any program that links the static library too.
        names = re.findall(r"^PRECAST_API \w+ (\w+)", (_HERE / "c" / _HEADER).read_text(encoding="utf-8"), re.MULTILINE)
        (scratch / "precast.def").write_text("\n".join(["EXPORTS", *names, ""]), encoding="utf-8")
        return [scratch / "precast.def", "-Xlinker", "--out-implib", "-Xlinker", shared.with_name(_IMPORTS)]

    def _compile(self, sources: Sequence[Path], folder: Path) -> list[Path]:
        folder.mkdir()
        # Contracting a product into a sum would change a penalty's last bit, on some processors only.
        flags = ["-std=gnu11", "-O2", "-g0", "-fPIC", "-ffp-contract=off", "-fvisibility=hidden"]
        flags += [
            '-DPRECAST_API=__attribute__((visibility("default")))',
            "-DPOOL_API=",
            *(f"-I{part}" for part in _LIBRARY),
        ]
        objects = [folder / f"{number}-{source.stem}.o" for number, source in enumerate(sources)]
        commands = (
            [*self._compiler, *flags, "-c", one, "-o", other] for one, other in zip(sources, objects, strict=True)
        )
        with ThreadPoolExecutor(usable_cores()) as executor:
            list(executor.map(_run, commands))
        return objects

    def _link(self, inputs: Sequence[str | Path], output: Path) -> None:
        strip = [] if self._system == "darwin" else ["-s"]
        _run([*self._compiler, "-O2", *strip, "-o", output, *inputs, *self._system_libraries])


def _run(command: Sequence[str | Path]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        detail = "\n".join(result.stderr.strip().splitlines()[-6:]) or f"status {result.returncode}"
        tool = "zig" if command[0] == sys.executable else command[0]
        raise CompileError(f"{tool} failed: {detail}\nCheck that it can build a C library, and that the disk has room.")
