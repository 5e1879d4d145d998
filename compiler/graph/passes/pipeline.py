"""The passes, in order."""

from pathlib import Path
from typing import Any

import tvm
from tvm.relax import transform

from precast.compiler.graph.passes.fusion import fuse_gates, fuse_norm_and_quantize, fuse_residuals, merge_projections
from precast.compiler.graph.passes.graph import graph_pass
from precast.compiler.graph.passes.lower import lower_to_kernels
from precast.compiler.graph.passes.quantize import quantize_activations
from precast.compiler.graph.passes.select_rows import select_rows_early
from precast.compiler.kernels.backend import Backend


def passes(backend: Backend) -> list[Any]:
    return [
        graph_pass(select_rows_early),
        graph_pass(quantize_activations, backend),
        graph_pass(fuse_norm_and_quantize),
        graph_pass(fuse_gates, backend.formats),
        graph_pass(fuse_residuals),
        graph_pass(merge_projections, backend.formats),
        *backend.graph_passes(),
        lower_to_kernels(backend),
        _together(
            "plan_memory",
            transform.RemovePurityChecking(),
            transform.CallTIRRewrite(),
            transform.StaticPlanBlockMemory(),
        ),
        *backend.memory_passes(),
        _together(
            "lower_to_virtual_machine",
            transform.LowerAllocTensor(),
            transform.LowerRuntimeBuiltin(),
            transform.ComputePrimValue(),
            transform.VMShapeLower(),
            transform.AttachGlobalSymbol(),
        ),
    ]


def _together(name: str, *steps: Any) -> Any:
    return tvm.transform.Sequential(list(steps), name=name)


def run_passes(module: Any, backend: Backend, dump: Path | None = None) -> Any:
    """Lower a traced module. With `dump`, write it to that folder as traced and after each pass."""

    def write(number: int, name: str) -> None:
        if dump is not None:
            dump.mkdir(parents=True, exist_ok=True)
            (dump / f"{number:02}_{name}.py").write_text(module.script(), encoding="utf-8")

    write(0, "traced")
    for number, step in enumerate(passes(backend), start=1):
        module = step(module)
        write(number, step.info.name)
    return module
