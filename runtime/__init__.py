"""Bundle in, tokens out. Nothing here imports the compiler or `tvm`.

The names in `__all__` are the public interface. Every module below this one is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from precast.runtime.errors import (
    BundleError,
    CompileError,
    ContextLengthError,
    GenerationError,
    PrecastError,
    RequestError,
    SettingsError,
)

if TYPE_CHECKING:
    from precast.runtime.model import Model
    from precast.runtime.options import Options
    from precast.runtime.request import Logprob
    from precast.runtime.results import Completion, Ranked, Stream, ToolCall

__all__ = [
    "BundleError",
    "CompileError",
    "Completion",
    "ContextLengthError",
    "GenerationError",
    "Logprob",
    "Model",
    "Options",
    "PrecastError",
    "Ranked",
    "RequestError",
    "SettingsError",
    "Stream",
    "ToolCall",
]


def __getattr__(name: str) -> Any:
    # Every command imports this package, and most of them need neither NumPy nor a tokenizer.
    if name in __all__:
        module = {"Model": "model", "Options": "options", "Logprob": "request"}.get(name, "results")
        return getattr(importlib.import_module(f"precast.runtime.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
