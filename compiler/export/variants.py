"""The code of one variant: an object file with its kernels, and beside it the C that calls them."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from precast.compiler.processes import Job, run_assigned
from precast.runtime.errors import CompileError

if TYPE_CHECKING:
    from precast.compiler.targets import TargetSpec

_PRIVATE = (
    (r"^define dllexport ", "define hidden "),
    # Conversions of f16, which TVM adds for the variant's processor. No other variant may be linked to them.
    (r"^define weak dso_local ", "define internal "),
    (r"^(@__TVMBackendParallelLaunch = ).*", r"\1external hidden global ptr"),
    (r",? !dbg !\d+|^ *#dbg_.*|^!llvm\.dbg\.cu .*", ""),
)
"""Edits to LLVM's text, which TVM writes as a whole library with debug information, to make it a part of one."""


def export_target(name: str) -> "TargetSpec":
    from precast.compiler.targets import TARGETS, WINDOWS, resolve_target

    if name == WINDOWS.name:
        return WINDOWS
    if name not in ("native", *TARGETS):
        choices = ", ".join(["native", *TARGETS, WINDOWS.name])
        raise CompileError(f"An export runs on a CPU, and has no target named {name!r}. Choose one of {choices}.")
    return resolve_target(name)


def program_symbol(variant: str) -> str:
    return f"pc_{variant.replace('-', '_')}"


class VariantJob(Job, frozen=True, kw_only=True):
    functions: dict[str, tuple[str, ...]]
    """The inputs that the library gives each function, in its own order."""

    def run(self) -> None:
        from precast.compiler.export.plain import PlainProgram
        from precast.compiler.graph.passes.pipeline import run_passes

        target = export_target(self.target)
        variant = next(variant for variant in target.variants if variant.name == self.variant)
        module = self.network.trace("cpu")
        for name in [each.name_hint for each in module.get_global_vars() if each.name_hint not in self.functions]:
            del module[name]
        with target.llvm(variant) as llvm:
            module = run_passes(module, self.tensors, target.backend(variant), last="plan_memory")
        program = PlainProgram(module, self.tensors, program_symbol(self.variant))
        for name, inputs in self.functions.items():
            program.add(name, inputs)
        Path(self.output).with_suffix(".c").write_text(program.source(), encoding="utf-8")
        _write_object(program.kernels, llvm, Path(self.output))


def _write_object(kernels: dict[str, Any], llvm: Any, output: Path) -> None:
    import tvm
    from tvm.tirx import transform

    module = transform.LowerTVMBuiltin()(transform.BindTarget(llvm.with_host(llvm))(tvm.IRModule(kernels)))
    text = tvm.target.codegen.build_module(module, llvm).inspect_source("ll")
    for pattern, replacement in _PRIVATE:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    output.with_suffix(".ll").write_text(text, encoding="utf-8")
    tvm.runtime.load_module(str(output.with_suffix(".ll"))).write_to_file(str(output))


if __name__ == "__main__":
    run_assigned(VariantJob)
