"""Finding and loading TVM's runtime library. Importing this module loads neither that nor NumPy."""

import ctypes
import importlib.metadata
import importlib.util
import sys
from functools import cache
from pathlib import Path

from precast.runtime.errors import BundleError

_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
_RUNTIME_NAME = f"libtvm_runtime{_SUFFIX}"
_BUNDLED_RUNTIME = Path(__file__).with_name("lib")
"""In a runtime-only wheel, this holds TVM's runtime and a file named VERSION."""


def _runtime_folder() -> Path:
    if (_BUNDLED_RUNTIME / _RUNTIME_NAME).is_file():
        return _BUNDLED_RUNTIME
    package = importlib.util.find_spec("tvm")
    if package is None or package.origin is None:
        raise BundleError(f"TVM's runtime ({_RUNTIME_NAME}) is missing. Install precast again, with its dependencies.")
    return Path(package.origin).with_name("lib")


@cache
def runtime_version() -> str:
    if _runtime_folder() == _BUNDLED_RUNTIME:
        return (_BUNDLED_RUNTIME / "VERSION").read_text(encoding="utf-8").strip()
    return importlib.metadata.version("apache-tvm")


def runtime_library(part: str = "") -> Path:
    """Return TVM's runtime, or a part of it such as `_cuda`."""
    return _runtime_folder() / f"libtvm_runtime{part}{_SUFFIX}"


@cache
def load_runtime() -> None:
    ctypes.CDLL(str(runtime_library()), ctypes.RTLD_GLOBAL)


def free_activations() -> None:
    """Empty TVM's pools of idle buffers, which outlive the models that asked for them. Those in use are untouched."""
    importlib.import_module("tvm_ffi").get_global_func("vm.builtin.memory_manager.clear")()


def import_lean_runtime() -> None:
    """Import `tvm_ffi` without two optional libraries that it would load. Each takes a second, and we use neither."""
    hidden = [name for name in ("ml_dtypes", "torch") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        importlib.import_module("tvm_ffi")
    finally:
        for name in hidden:
            del sys.modules[name]
