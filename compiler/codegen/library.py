"""From a model to the shared library of one variant."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.tirx import compilation_pipeline

from precast.compiler.codegen import gpu
from precast.compiler.codegen.link import link
from precast.compiler.graph.passes.pipeline import run_passes
from precast.compiler.graph.tracing import cache_groups, limits, trace
from precast.compiler.kernels.cpu import bandwidth, logits
from precast.compiler.kernels.cpu.backend import CpuBackend
from precast.compiler.kernels.gpu import bandwidth as gpu_bandwidth
from precast.compiler.kernels.gpu.backend import GpuBackend
from precast.compiler.targets import TargetSpec, Variant
from precast.models.layers import Decoder
from precast.runtime.bundle.manifest import KVType, Tensor

__all__ = ["build_library", "cache_groups", "export", "limits", "lower"]

# Kernels arrive fully scheduled. TVM's other passes are free to reorder or fuse float arithmetic, so they do not run.
_AS_WRITTEN = "precast"
compilation_pipeline.register_tir_pipeline(
    _AS_WRITTEN,
    lambda: (tirx.transform.MakePackedAPI(), tirx.transform.LowerTVMBuiltin, lambda: tvm.transform.Sequential([])),
)


def export(module: Any, target: TargetSpec, variant: Variant, output: Path, dump_ir: Path | None = None) -> None:
    """Generate machine code for lowered Relax functions and their kernels, or for kernels alone, and link it."""

    def generate(pipeline: str) -> Any:
        if any(isinstance(function, relax.Function) for function in module.functions.values()):
            return relax.build(module, target.for_tvm(variant), relax_pipeline=None, tir_pipeline=pipeline).mod
        return tirx.build(module, target.for_tvm(variant), pipeline)

    if target.device == "cpu":
        generate(_AS_WRITTEN).export_library(str(output), fcompile=lambda path, objects: link(target, objects, path))
    else:
        gpu.export(generate, target, output, dump_ir)


def lower(
    module: Any, tensors: Sequence[Tensor], target: TargetSpec, variant: Variant, dump_ir: Path | None = None
) -> Any:
    backend = CpuBackend(tensors, (), variant.instructions) if target.device == "cpu" else GpuBackend(tensors, ())
    return run_passes(module, backend, dump_ir)


def build_library(
    model: Decoder,
    tensors: Sequence[Tensor],
    kv_dtype: KVType,
    target: TargetSpec,
    variant: Variant,
    output: Path,
    dump_ir: Path | None = None,
) -> None:
    module = lower(trace(model, kv_dtype, on_gpu=target.device != "cpu"), tensors, target, variant, dump_ir)
    if target.device == "cpu":
        kernels = {"read_memory": bandwidth.read_memory()}
    else:
        host = target.llvm(variant)
        kernels = {
            "read_memory": gpu_bandwidth.read_memory(),
            "exp": logits.exp().with_attr("target", host.with_host(host)),
        }
    for name, kernel in kernels.items():
        module[name] = kernel.with_attr("global_symbol", name)
    export(module, target, variant, output, dump_ir)
