"""Building for CUDA and Metal on a machine with no GPU, and what the vendors' formats say of the result."""

import importlib.util
import re
import shutil
import struct
import subprocess
import sys

import pytest
import tvm

from precast.compiler import compile
from precast.compiler.codegen import gpu, nvcc
from precast.compiler.codegen.library import export
from precast.compiler.kernels.gpu import rows
from precast.compiler.targets import resolve_target
from precast.runtime.bundle.files import Contents
from precast.runtime.device.gpu.cuda import toolkit_folders
from precast.runtime.errors import CompileError
from support import emulator
from support.commands import require
from support.gpu import require_nvcc


def library_of(path):
    contents = Contents(path)
    (library,) = contents.manifest.target.libraries
    return bytes(contents.files[library.file])


def cuobjdump(*arguments):
    tools = [shutil.which("cuobjdump", path=folder / "bin") for folder in toolkit_folders()]
    require(any(tools), 'cuobjdump is missing: pip install ".[dev]"')
    return subprocess.run([next(filter(None, tools)), *arguments], capture_output=True, text=True, check=True).stdout


@pytest.mark.real_weights
def test_smollm2_for_cuda_holds_tensor_core_code_that_spills_nothing(smol_bundle, tmp_path):
    require_nvcc()
    source = smol_bundle("q4")
    bundle = compile(source, tmp_path / "cuda", target="cuda:sm_90,sm_80")
    manifest = Contents(bundle).manifest
    assert (manifest.target.name, manifest.target.gpu_architectures) == ("cuda:sm_80,sm_90", (80, 90))
    assert manifest.files["weights.safetensors"] == Contents(source).manifest.files["weights.safetensors"]

    library = library_of(bundle)
    start = library.index(nvcc.FATBIN_MAGIC)
    fatbin = tmp_path / "kernels.fatbin"
    fatbin.write_bytes(library[start : start + sum(struct.unpack_from("<HQ", library, start + 6))])
    report = cuobjdump("--dump-resource-usage", fatbin)
    assert re.findall(r"arch = (\w+)", report) == ["sm_80", "sm_90"]
    usage = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)", report)
    assert len(usage) > 50
    assert [name for name, stack, _, local in usage if int(stack) or int(local)] == []
    assert max(int(shared) for _, _, shared, _ in usage) <= 48 * 1024

    kernels = cuobjdump("--dump-sass", fatbin).split("Function : ")[1:]
    matmuls = [code for code in kernels if code.startswith("linear")]
    assert len(matmuls) == 2 * 5 * 3
    assert all("HMMA.16816.F32" in code for code in matmuls)


@pytest.mark.real_weights
def test_smollm2_for_metal_keeps_its_address_spaces_and_fits_threadgroup_memory(smol_bundle, tmp_path):
    require(importlib.util.find_spec("ziglang"), 'zig is missing: pip install ".[cross]"')
    library = library_of(compile(smol_bundle("q4"), tmp_path / "metal", target="metal"))
    assert struct.unpack_from("<II", library) == (0xFEEDFACF, 0x0100000C), "a Mach-O file for arm64"
    kind = struct.pack("<Q", 5) + b"metal"
    kernels = emulator.read_metal_module(library[library.index(kind) + len(kind) + 8 :])
    assert sum(name.startswith("linear") for name in kernels) == 5 * 3
    for name, (source, buffers, *_) in kernels.items():
        assert buffers < 31
        assert 4 * sum(map(int, re.findall(r"threadgroup \w+ \w+\[(\d+)\]", source))) <= 32 * 1024
        assert ("gpu::multiply_tiles" in source) == name.startswith("linear")
        assert not re.search(r"\bdouble\b", source)

    # Metal's compiler is a clang, in which a pointer cannot lose its address space. g++ knows of no such thing.
    prologue = "#include <metal_stdlib>\n#undef device\n#define device __attribute__((address_space(1)))\n"
    units = [f"namespace {name}_unit {{\n{source}\n}}\n" for name, (source, *_) in kernels.items()]
    strict = re.sub(r"\(\(\w+\s*\*\)", "(a_cast_with_no_address_space", "".join(units))
    (tmp_path / "kernels.cpp").write_text(prologue + strict)
    flags = ["-std=c++17", "-w", "-c", "-o", tmp_path / "kernels.o", f"-I{emulator.HERE / 'include'}"]
    command = [sys.executable, "-m", "ziglang", "c++", *flags, tmp_path / "kernels.cpp"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[:2000]


def test_native_is_the_cpu():
    assert resolve_target("native").device == "cpu"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("cuda:", "must name GPU architectures, as in cuda:sm_90"),
        ("cuda:sm_90,", "must name GPU architectures"),
        ("cuda:sm_75,sm_90", "sm_80 or later, not sm_75"),
        ("cuda:sm_99", "cannot build for sm_99. Choose from sm_80, sm_86"),
    ],
)
def test_a_wrong_architecture_is_refused(tiny_checkpoint, tmp_path, target, message):
    require_nvcc()
    with pytest.raises(CompileError, match=message):
        compile(tiny_checkpoint(), tmp_path / "bundle", target=target)


def test_a_missing_nvcc_says_how_to_get_it(tiny_checkpoint, tmp_path, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name.endswith("nvcc") else which(name))
    with pytest.raises(CompileError, match=r'needs nvcc, which was not found. Install the extra "cuda"'):
        compile(tiny_checkpoint(), tmp_path / "bundle", target="cuda:sm_90")
    assert not (tmp_path / "bundle").exists()


def test_nvcc_compiles_beside_a_glibc_that_declares_rsqrt(tmp_path, monkeypatch):
    """As 2.43 does, for programs that ask for C23's or GNU's functions. It also builds for an RTX 50."""
    require_nvcc()
    declaration = '#ifdef __USE_GNU\nextern "C" double rsqrt(double) noexcept(true);\n#endif\n'
    (tmp_path / "math.h").write_text(f"#include_next <math.h>\n{declaration}")
    (tmp_path / "cmath").write_text(f"#include_next <cmath>\n{declaration}")
    monkeypatch.setenv("CPATH", str(tmp_path))
    source = "#include <cuda_fp16.h>\n__global__ void nothing() {}"
    assert nvcc.compile_fatbin(source, [120]).startswith(nvcc.FATBIN_MAGIC)
    monkeypatch.setattr(nvcc, "_WITHOUT_GNU", ())
    with pytest.raises(CompileError, match=r"exception specification.*rsqrt") as refusal:
        nvcc.compile_fatbin(source, [120])
    assert "g++" not in str(refusal.value)


def test_an_nvcc_that_cannot_compile_is_refused_before_any_weight_is_read(tiny_checkpoint, tmp_path, monkeypatch):
    require_nvcc()
    nvcc._try.cache_clear()
    monkeypatch.setenv("NVCC_CCBIN", str(tmp_path / "g++"))
    monkeypatch.setattr("precast.compiler.sources.CheckpointSource.plan", None)
    with pytest.raises(CompileError, match=r"It needs g\+\+"):
        compile(tiny_checkpoint(), tmp_path / "bundle", target="cuda:sm_90")


def test_a_library_that_holds_only_source_fails_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "_replace_source", lambda packed, _: packed)
    module, target = (
        tvm.IRModule({"take": rows.take_rows(8).with_attr("global_symbol", "take")}),
        resolve_target("cuda:sm_90"),
    )
    with pytest.raises(CompileError, match="holds source in place of machine code"):
        export(module, target, target.variants[0], tmp_path / "library.so")
