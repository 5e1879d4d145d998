"""Running freshly generated code in the compiler's own process."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm

from precast.compiler.codegen.library import export, lower
from precast.compiler.kernels.builder import PrimFunc
from precast.compiler.targets import Variant, resolve_target
from precast.runtime.bundle.manifest import Tensor
from precast.runtime.device.library import NativeLibrary
from precast.runtime.host.resources import usable_cores


def host_variant() -> Variant:
    return resolve_target("native").variants[0]


def load_module(module: Any, variant: Variant | None = None, threads: int | None = None) -> NativeLibrary:
    target = resolve_target("native")
    with tempfile.TemporaryDirectory(prefix="precast-") as folder:
        path = Path(folder, f"host{target.library_suffix}")
        export(module, target, variant or host_variant(), path)
        return NativeLibrary(path, threads or usable_cores())


def load_traced(module: Any, tensors: Sequence[Tensor]) -> NativeLibrary:
    return load_module(lower(module, tensors, resolve_target("native"), host_variant()))


def load_kernels(
    kernels: dict[str, PrimFunc], variant: Variant | None = None, threads: int | None = None
) -> NativeLibrary:
    module = tvm.IRModule({name: kernel.with_attr("global_symbol", name) for name, kernel in kernels.items()})
    return load_module(module, variant, threads)
