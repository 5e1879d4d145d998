"""The machines that a bundle can be compiled for, and the instruction-set variants of each."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import tvm

from precast.compiler.kernels.backend import Backend
from precast.compiler.kernels.cpu import instructions
from precast.compiler.kernels.cpu.backend import cpu_backend
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.gpu.backend import gpu_backend
from precast.runtime.bundle.bundle import chosen_variant
from precast.runtime.device.gpu.presence import spell_out
from precast.runtime.errors import CompileError
from precast.runtime.host import processor


@dataclass(frozen=True)
class Variant:
    name: str
    instructions: InstructionSet
    features: tuple[str, ...]
    """All that `cpu` and `attributes` let LLVM use, by the names that the runtime detects."""
    cpu: str
    attributes: tuple[str, ...] = ()


@dataclass(frozen=True)
class TargetSpec:
    name: str
    system: str
    architecture: str
    llvm_triple: str
    zig_triple: str
    variants: tuple[Variant, ...]
    """Fastest first. A GPU's library has one, for the little that it runs on the CPU."""
    device: Literal["cpu", "cuda", "metal"] = "cpu"
    gpu_architectures: tuple[int, ...] = ()
    """For CUDA, such as 90 for sm_90."""

    @property
    def library_suffix(self) -> str:
        return {"darwin": ".dylib", "windows": ".dll"}.get(self.system, ".so")

    @property
    def is_host(self) -> bool:
        return (self.system, self.architecture) == (processor.system(), processor.architecture())

    def backend(self, variant: Variant) -> Backend:
        return cpu_backend(variant.instructions) if self.device == "cpu" else gpu_backend(self.device)

    def for_cpu_part(self) -> "TargetSpec":
        """Give a GPU's target this processor's best kernels, since a split is chosen for the machine at hand."""
        best = resolve_target("native").variants[0] if self.is_host else self.variants[0]
        return replace(self, variants=(replace(best, name=self.device),))

    def llvm(self, variant: Variant) -> Any:
        options = {"kind": "llvm", "mtriple": self.llvm_triple, "mcpu": variant.cpu, "mattr": list(variant.attributes)}
        return tvm.target.Target(options)

    def for_tvm(self, variant: Variant) -> Any:
        if self.device == "cpu":
            return self.llvm(variant)
        options = {"arch": f"sm_{self.gpu_architectures[0]}"} if self.device == "cuda" else {}
        return tvm.target.Target({"kind": self.device, **options}, host=self.llvm(variant))


_V2 = ("SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT")
_V3 = (*_V2, "AVX", "AVX2", "FMA3", "F16C", "BMI", "BMI2", "LZCNT", "MOVBE")
_V4 = (*_V3, "AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL")

_X86 = (
    Variant("avx512vnni", instructions.AVX512_VNNI, (*_V4, "AVX512VNNI"), "x86-64-v4", ("+avx512vnni",)),
    Variant("avxvnni", instructions.AVX_VNNI, (*_V3, "AVXVNNI"), "x86-64-v3", ("+avxvnni",)),
    Variant("avx2", instructions.AVX2, _V3, "x86-64-v3"),
    Variant("x86-64-v2", instructions.SSE, _V2, "x86-64-v2"),
)
_ARM = (
    Variant("i8mm", instructions.NEON_MATRIX, ("ASIMD", "ASIMDDP", "I8MM"), "generic", ("+neon", "+dotprod", "+i8mm")),
    Variant("dotprod", instructions.NEON_DOT, ("ASIMD", "ASIMDDP"), "generic", ("+neon", "+dotprod")),
    Variant("neon", instructions.NEON, ("ASIMD",), "generic", ("+neon",)),
)

TARGETS = {
    target.name: target
    for target in (
        TargetSpec("x86-64", "linux", "x86_64", "x86_64-linux-gnu", "x86_64-linux-gnu.2.28", _X86),
        TargetSpec("aarch64", "linux", "aarch64", "aarch64-linux-gnu", "aarch64-linux-gnu.2.28", _ARM),
        TargetSpec("macos-arm64", "darwin", "aarch64", "arm64-apple-macos11", "aarch64-macos.11.0", _ARM),
    )
}

WINDOWS = TargetSpec("windows-x86-64", "windows", "x86_64", "x86_64-w64-windows-gnu", "x86_64-windows-gnu", _X86)
"""For exports alone: the Python runtime does not run there."""


def _on_gpu(host: TargetSpec, name: str, device: Literal["cuda", "metal"], numbers: tuple[int, ...] = ()) -> TargetSpec:
    variant = next(variant for variant in host.variants if variant.name in ("avx2", "neon"))
    return replace(host, name=name, variants=(replace(variant, name=device),), device=device, gpu_architectures=numbers)


def _cuda(name: str) -> TargetSpec:
    """The host is Linux, on this machine's processor if that runs Linux, and otherwise on x86-64."""
    if not re.fullmatch(r"cuda:sm_[0-9]{2,3}(,sm_[0-9]{2,3})*", name):
        raise CompileError(
            f"The target {name!r} must name GPU architectures, as in cuda:sm_90 or cuda:sm_80,sm_90. "
            "`nvidia-smi --query-gpu=compute_cap --format=csv` prints 9.0 for sm_90."
        )
    numbers = tuple(sorted({int(number) for number in re.findall(r"\d+", name)}))
    if numbers[0] < 80:
        raise CompileError(f"The CUDA kernels need the tensor cores of sm_80 or later, not sm_{numbers[0]}.")
    host = TARGETS["aarch64" if TARGETS["aarch64"].is_host else "x86-64"]
    return _on_gpu(host, f"cuda:{','.join(f'sm_{number}' for number in numbers)}", "cuda", numbers)


def resolve_target(name: str) -> TargetSpec:
    """`native` is one variant, the best for this processor unless `PRECAST_VARIANT` names another, and never a GPU."""
    if name in TARGETS:
        return TARGETS[name]
    if name == "metal":
        return _on_gpu(TARGETS["macos-arm64"], name, "metal")
    if name.startswith("cuda"):
        return _cuda(spell_out(name))
    if name == WINDOWS.name:
        raise CompileError("A bundle needs WSL on Windows, and the target x86-64. `precast export` builds for Windows.")
    if name != "native":
        choices = ", ".join(["native", *TARGETS, "cuda", "cuda:sm_90", "metal"])
        raise CompileError(f"There is no target named {name!r}. Choose one of {choices}.")
    for target in TARGETS.values():
        for variant in sorted(target.variants, key=lambda each: each.name != chosen_variant()):
            if target.is_host and processor.features().issuperset(variant.features):
                return replace(target, name="native", variants=(variant,))
    raise CompileError(
        f"precast has no kernels for this machine ({processor.system()} on {processor.architecture()}). "
        "It needs Linux on x86-64-v2 or aarch64, or macOS on Apple silicon."
    )
