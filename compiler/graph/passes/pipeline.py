"""The passes, in order."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.relax import transform

from precast.compiler.formats import order_name
from precast.compiler.graph.passes.adapt import add_adapters, is_adapted
from precast.compiler.graph.passes.attention import fuse_heads, tile_attention
from precast.compiler.graph.passes.fusion import fuse_epilogues, fuse_norm_and_quantize, merge_projections
from precast.compiler.graph.passes.graph import graph_pass
from precast.compiler.graph.passes.lower import Host, lower_to_kernels
from precast.compiler.graph.passes.place import on_one_side, place_on_devices, plan_both_memories
from precast.compiler.graph.passes.quantize import Formats, quantize_activations
from precast.compiler.graph.passes.reorder import reorder_inputs
from precast.compiler.graph.passes.rotate import rotate_inputs
from precast.compiler.graph.passes.select_rows import select_rows_early
from precast.compiler.graph.passes.split import split_summaries
from precast.compiler.graph.passes.views import share_views
from precast.compiler.graph.passes.workspace import pass_in_workspace
from precast.compiler.kernels.backend import Backend
from precast.runtime.bundle.manifest import Tensor


def passes(tensors: Sequence[Tensor], backend: Backend, adapted: bool = False, host: Host | None = None) -> list[Any]:
    """`host` is for a GPU's module of which a part runs on the CPU."""
    formats = {tensor.name: tensor.format for tensor in tensors}
    rotations = {tensor.name: tensor.rotation for tensor in tensors if tensor.rotation}
    sides = [(backend, False), (host.backend, True)] if host else [(backend, False)]
    return [
        graph_pass(select_rows_early),
        *([graph_pass(add_adapters, list(formats))] if adapted else []),
        *([graph_pass(reorder_inputs, formats)] if any(order_name(name) in formats for name in formats) else []),
        *([graph_pass(rotate_inputs, rotations)] if rotations else []),
        *([graph_pass(place_on_devices)] if host else []),
        *(
            graph_pass(on_one_side(rewrite, on_cpu) if host else rewrite, *arguments)
            for side, on_cpu in sides
            for rewrite, *arguments in _rewrites(formats, side)
        ),
        lower_to_kernels(tensors, backend, host),
        # Nothing is fused, which leaves LLVM no product to contract into a sum on some processors only.
        _together(
            "legalize_the_rest",
            transform.DecomposeOpsForInference(),
            relax.backend.DispatchSortScan(),
            transform.LegalizeOps(skip_ops=["relax.reshape"]),
            transform.DeadCodeElimination(),
        ),
        _together(
            "plan_memory",
            transform.RemovePurityChecking(),
            transform.CallTIRRewrite(),
            plan_both_memories() if host else transform.StaticPlanBlockMemory(),
        ),
        *([pass_in_workspace()] if backend.on_gpu else []),
        _together(
            "lower_to_virtual_machine",
            share_views(),
            transform.LowerAllocTensor(),
            transform.LowerRuntimeBuiltin(),
            transform.ComputePrimValue(),
            transform.VMShapeLower(),
            transform.AttachGlobalSymbol(),
        ),
    ]


def _rewrites(formats: Formats, backend: Backend) -> list[tuple[Any, ...]]:
    """Those that fit the ops to a back end, each with its arguments."""
    return [
        (quantize_activations, formats, backend),
        (fuse_norm_and_quantize,),
        (fuse_epilogues, formats),
        (merge_projections, formats),
        *([(fuse_heads,), (tile_attention,), (split_summaries,)] if backend.on_gpu else []),
    ]


def _together(name: str, *steps: Any) -> Any:
    return tvm.transform.Sequential(list(steps), name=name)


def run_passes(
    module: Any,
    tensors: Sequence[Tensor],
    backend: Backend,
    dump: Path | None = None,
    last: str | None = None,
    host: Host | None = None,
) -> Any:
    """Lower a traced module, by all passes or up to `last`. With `dump`, write it there as traced and after each."""

    def write(number: int, name: str) -> None:
        if dump is not None:
            dump.mkdir(parents=True, exist_ok=True)
            (dump / f"{number:02}_{name}.py").write_text(module.script(), encoding="utf-8")

    write(0, "traced")
    for number, step in enumerate(passes(tensors, backend, is_adapted(module), host), start=1):
        module = step(module)
        write(number, step.info.name)
        if step.info.name == last:
            break
    return module
