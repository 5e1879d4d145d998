"""From an encoder's graph to the shared library of one variant."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import tvm
from tvm import relax, tirx
from tvm.relax import transform
from tvm.tirx import compilation_pipeline

from precast.compiler.checkpoints.onnx.frontend import import_graph
from precast.compiler.checkpoints.onnx.lower import OUR_KERNEL, lower
from precast.compiler.codegen.link import link
from precast.compiler.targets import TargetSpec, Variant
from precast.runtime.bundle.manifest import Tensor
from precast.runtime.errors import CompileError


def _lower_kernels(module: Any, _context: Any) -> Any:
    """Our kernels go to LLVM as they are written. The others need TVM's whole pipeline."""
    ours, others = (
        tvm.IRModule({name: each for name, each in module.functions_items() if (OUR_KERNEL in each.attrs) == wanted})
        for wanted in (True, False)
    )
    stock, finish_stock, _ = compilation_pipeline.get_tir_pipeline("default")
    result = tirx.transform.LowerTVMBuiltin()(tirx.transform.MakePackedAPI()(ours))
    for name, function in finish_stock()(stock(others)).functions_items():
        # TVM applies one function's promise of no aliasing to its whole module, and every view in our kernels aliases.
        result[name] = function.without_attr("tirx.noalias")
    return result.with_attrs(module.attrs)


def _nothing() -> Any:
    return tvm.transform.Sequential([])


_MIXED = "precast.encoder"
compilation_pipeline.register_tir_pipeline(
    _MIXED, lambda: (tvm.transform.module_pass(_lower_kernels, opt_level=0), _nothing, _nothing)
)


def _passes() -> dict[str, list[Any]]:
    # Nothing is fused, which leaves LLVM no product to contract into a sum on some processors only.
    return {
        "legalize_the_rest": [
            transform.DecomposeOpsForInference(),
            relax.backend.DispatchSortScan(),
            transform.LegalizeOps(skip_ops=["relax.reshape"]),
            transform.DeadCodeElimination(),
        ],
        "plan_memory": [
            transform.RemovePurityChecking(),
            transform.CallTIRRewrite(),
            transform.StaticPlanBlockMemory(),
        ],
        "lower_to_virtual_machine": [
            transform.LowerAllocTensor(),
            transform.LowerRuntimeBuiltin(),
            transform.ComputePrimValue(),
            transform.VMShapeLower(),
            transform.AttachGlobalSymbol(),
        ],
    }


def build_library(
    graph: bytes,
    context: int,
    tensors: Sequence[Tensor],
    target: TargetSpec,
    variant: Variant,
    output: Path,
    dump_ir: Path | None = None,
) -> None:
    def dump(number: int, name: str, module: Any) -> None:
        if dump_ir is not None:
            (dump_ir / f"{number:02}_{name}.py").write_text(module.script(), encoding="utf-8")

    imported = import_graph(onnx.load_model_from_string(graph), context)
    dump(0, "imported", imported.function)
    try:
        module = lower(imported, tensors, variant.instructions)
        dump(1, "lower_to_kernels", module)
        for number, (name, steps) in enumerate(_passes().items(), start=2):
            with target.llvm(variant):
                module = tvm.transform.Sequential(steps)(module)
            dump(number, name, module)
        code = relax.build(module, target.llvm(variant), relax_pipeline=None, tir_pipeline=_MIXED)
    except (RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise CompileError(f"TVM cannot generate code for an operator of this ONNX graph: {reason}") from None
    code.export_library(str(output), fcompile=lambda path, objects: link(target, objects, path))
