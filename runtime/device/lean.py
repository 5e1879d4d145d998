"""Loads the native runtime without the libraries that it imports only because they are installed."""

import importlib
import sys


def import_lean_runtime() -> None:
    """`tvm_ffi` imports these two wherever they are installed. Each takes a second or more, and we pass it neither."""
    hidden = [name for name in ("ml_dtypes", "torch") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        importlib.import_module("precast.runtime.device.cpu")
    finally:
        for name in hidden:
            del sys.modules[name]
