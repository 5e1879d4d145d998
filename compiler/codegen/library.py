"""From a traced module to the shared library of one variant."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.tirx import compilation_pipeline

from precast.compiler.codegen import gpu
from precast.compiler.codegen.link import link
from precast.compiler.graph.passes.lower import Host
from precast.compiler.graph.passes.pipeline import run_passes
from precast.compiler.graph.passes.place import has_cpu_part
from precast.compiler.graph.passes.workspace import WORKSPACE_BYTES
from precast.compiler.kernels.cpu.backend import cpu_backend
from precast.compiler.kernels.cpu.bandwidth import multiply_integers
from precast.compiler.targets import TargetSpec, Variant
from precast.runtime.bundle.manifest import Tensor
from precast.runtime.errors import CompileError


def _lower_kernels(module: Any, _context: Any) -> Any:
    """Our kernels go to LLVM as they are written, since TVM's passes may reorder or fuse float arithmetic.

    The functions that TVM wrote itself need its whole pipeline.
    """
    functions = dict(module.functions_items())
    ours = {name: each for name, each in functions.items() if "tirx.is_scheduled" in each.attrs}
    others = {name: each for name, each in functions.items() if name not in ours}
    stock, finish_stock, _ = compilation_pipeline.get_tir_pipeline("default")
    result = tirx.transform.LowerTVMBuiltin()(tirx.transform.MakePackedAPI()(tvm.IRModule(ours)))
    for name, function in finish_stock()(stock(tvm.IRModule(others))).functions_items():
        # TVM applies one function's promise of no aliasing to its whole module, and every view in our kernels aliases.
        result[name] = function.without_attr("tirx.noalias")
    return result.with_attrs(module.attrs)


def _nothing() -> Any:
    return tvm.transform.Sequential([])


_PIPELINE = "precast.cpu"
compilation_pipeline.register_tir_pipeline(
    _PIPELINE, lambda: (tvm.transform.module_pass(_lower_kernels, opt_level=0), _nothing, _nothing)
)


def lower(
    module: Any, tensors: Sequence[Tensor], target: TargetSpec, variant: Variant, dump_ir: Path | None = None
) -> Any:
    with target.llvm(variant) as llvm:
        host = Host(cpu_backend(variant.instructions), llvm) if has_cpu_part(module) else None
        return run_passes(module, tensors, target.backend(variant), dump_ir, host=host)


def export(module: Any, target: TargetSpec, variant: Variant, output: Path, dump_ir: Path | None = None) -> None:
    """Generate machine code for lowered Relax functions and their kernels, or for kernels alone, and link it."""

    def generate(pipeline: str) -> Any:
        if any(isinstance(function, relax.Function) for function in module.functions.values()):
            return relax.build(module, target.for_tvm(variant), relax_pipeline=None, tir_pipeline=pipeline).mod
        return tirx.build(module, target.for_tvm(variant), pipeline)

    if target.device == "cpu":
        generate(_PIPELINE).export_library(str(output), fcompile=lambda path, objects: link(target, objects, path))
    else:
        gpu.export(generate, target, output, dump_ir)


def build_library(
    module: Any,
    tensors: Sequence[Tensor],
    target: TargetSpec,
    variant: Variant,
    output: Path,
    dump_ir: Path | None = None,
) -> int:
    """Build any traced module, and return the bytes that its functions work in on a GPU.

    A function that reads weights takes all of `tensors`, in order, as its last argument.
    """
    kernels = {"read_memory": target.backend(variant).generator("read_memory")()}
    if target.device == "cpu":
        kernels["multiply_integers"] = multiply_integers(variant.instructions)
    try:
        module = lower(module, tensors, target, variant, dump_ir)
        for name, kernel in kernels.items():
            module[name] = kernel.with_attr("global_symbol", name)
        export(module, target, variant, output, dump_ir)
    except (RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise CompileError(f"TVM cannot generate code for an operator of this model: {reason}") from error
    return int(module.attrs.get(WORKSPACE_BYTES, 0))
