"""Moved to `host/tvm_runtime.py`."""

from precast.runtime.host.tvm_runtime import import_lean_runtime

__all__ = ["import_lean_runtime"]
