"""Building for CUDA and Metal on a machine with no GPU, and what the vendors' formats say of the result."""

import importlib.util
import re
import shutil
import struct
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import tvm

from precast.compiler import compile
from precast.compiler.codegen import gpu, nvcc
from precast.compiler.codegen.library import export, lower
from precast.compiler.formats import F32, Q4, Q8, packed_size
from precast.compiler.graph.passes.graph import graphs
from precast.compiler.graph.tracing import trace_step
from precast.compiler.kernels.gpu import rows, sampling
from precast.compiler.kernels.gpu.instructions import CUDA
from precast.compiler.targets import resolve_target
from precast.models.families import define
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import Tensor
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


ARCHITECTURES = "cuda:sm_80,sm_90"
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
}


def lowered_step(target, layers):
    module = trace_step(define(LLAMA_8B | {"num_hidden_layers": layers}), "f16")
    formats = {each: {"vector": F32, "vocabulary": Q8}.get(each.role, Q4) for each in graphs(module)["step"].weights()}
    tensors = [Tensor(each.name, each.shape, kind, packed_size(each.shape, kind)) for each, kind in formats.items()]
    return lower(module, tensors, target, target.variants[0])


def disassembled(module, folder):
    """Return each kernel's name, resources and instructions, for two architectures."""
    require_nvcc()
    target = resolve_target(ARCHITECTURES)
    export(module, target, target.variants[0], folder / "library.so", folder)
    report = cuobjdump("--dump-resource-usage", folder / "kernels.fatbin")
    assert re.findall(r"arch = (\w+)", report) == ["sm_80", "sm_90"]
    usage = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)", report)
    listings = cuobjdump("--dump-sass", folder / "kernels.fatbin").split("Function : ")[1:]
    assert [name for name, *_ in usage] == [listing.split()[0] for listing in listings]
    return [
        SimpleNamespace(name=name, spilled=int(stack) + int(local), shared=int(shared), code=code)
        for (name, stack, shared, local), code in zip(usage, listings, strict=True)
    ]


@pytest.fixture(scope="module")
def machine_code(tmp_path_factory):
    """Of an 8B model's step at `q4`. All layers share their kernels, so two have the code of 32."""
    return disassembled(lowered_step(resolve_target(ARCHITECTURES), 2), tmp_path_factory.mktemp("8b"))


def innermost_loop(code):
    """Count the instructions of the shortest loop that uses the tensor cores."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\w+)([^;]*);", code)
    jumps = [(int(rest.split()[-1], 16), int(at, 16)) for at, name, rest in lines if name == "BRA"]
    loops = [Counter(name for at, name, _ in lines if start <= int(at, 16) <= end) for start, end in jumps]
    return min((loop for loop in loops if loop["HMMA"]), key=Counter.total)


def test_an_8b_model_spills_nothing(machine_code):
    assert len(machine_code) > 2 * 20
    assert [each.name for each in machine_code if each.spilled] == []
    assert max(each.shared for each in machine_code) <= 48 * 1024


def test_its_sampler_spills_nothing(tmp_path):
    kernel = sampling.sample(LLAMA_8B["vocab_size"], 128).with_attr("global_symbol", "sample")
    assert [each.spilled for each in disassembled(tvm.IRModule({"sample": kernel}), tmp_path)] == [0, 0]


def test_each_of_its_layers_calls_eight_kernels():
    """That each is one launch in a decode step is counted on a tiny model."""

    def calls(layers):
        blocks = lowered_step(resolve_target("cuda:sm_90"), layers)["step"].body.blocks
        values = [binding.value for block in blocks for binding in block.bindings]
        return sum(isinstance(getattr(each, "op", None), tvm.ir.GlobalVar) for each in values)

    assert calls(3) - calls(2) == 8


def test_its_attention_copies_asynchronously_and_multiplies_on_tensor_cores(machine_code):
    loops = [innermost_loop(each.code) for each in machine_code if each.name.startswith("attend")]
    assert len(loops) == 2 * 2
    # A warp's 16 rows meet 32 keys and values of 128 dimensions, and nothing is left for plain multiply-adds.
    assert all(loop["HMMA"] * 16 * 8 * 16 == 2 * 16 * 32 * 128 for loop in loops)
    assert all(loop["LDGSTS"] and loop["LDSM"] and not loop["FFMA"] for loop in loops)


def test_its_prefill_matmuls_load_only_asynchronously_and_do_100_flops_a_byte(machine_code):
    matmuls = [each for each in machine_code if re.match("linear|project_heads", each.name) and "HMMA" in each.code]
    pipelined = [each for each in matmuls if "LDGSTS" in each.code]
    assert (len(matmuls), len(pipelined)) == (2 * 4 * 3, 2 * 4)
    for kernel in pipelined:
        # In a turn of the loop, eight warps refill one stage. Shared memory holds nothing but the stages.
        loop, stage_bytes = innermost_loop(kernel.code), kernel.shared / CUDA.stages
        assert loop["LDGSTS"] > 0
        assert loop["LDG"] == 0
        assert 8 * loop["HMMA"] * 2 * 16 * 8 * 16 / stage_bytes >= 100


def test_the_last_block_to_arrive_reads_what_others_wrote_after_a_fence(machine_code):
    """The emulator has no caches, so only the machine code can show this. CONSTANT loads may be stale."""
    tails = [each.code.partition("ATOMG.E.INC") for each in machine_code if "ATOMG.E.INC" in each.code]
    assert len(tails) == 2 * (2 + 2)
    for before, _, after in tails:
        assert "MEMBAR.SC.GPU" in before
        assert re.search(r"MEMBAR\.SC\.GPU.*CCTL\.IVALL.*LDG\.E(\.\d+)? ", after, re.DOTALL)


@pytest.mark.real_weights
def test_smollm2_for_metal_keeps_its_address_spaces_and_fits_threadgroup_memory(smol_bundle, tmp_path):
    require(importlib.util.find_spec("ziglang"), 'zig is missing: pip install ".[cross]"')
    library = library_of(compile(smol_bundle("q4"), tmp_path / "metal", target="metal"))
    assert struct.unpack_from("<II", library) == (0xFEEDFACF, 0x0100000C), "a Mach-O file for arm64"
    kind = struct.pack("<Q", 5) + b"metal"
    kernels = emulator.read_metal_module(library[library.index(kind) + len(kind) + 8 :])
    assert sum("gpu::multiply_tiles" in source for source, *_ in kernels.values()) == 5 * 4 + 2
    for source, buffers, *_ in kernels.values():
        assert buffers < 31
        assert 4 * sum(map(int, re.findall(r"threadgroup \w+ \w+\[(\d+)\]", source))) <= 32 * 1024
        assert source.index("#pragma METAL fp math_mode(safe)") < source.index("#include")
        assert not re.search(r"\bdouble\b", source)

    # Metal's compiler is a clang, in which a pointer cannot lose its address space. g++ knows of no such thing.
    prologue = "#include <metal_stdlib>\n"
    for number, space in enumerate(("device", "threadgroup"), start=1):
        prologue += f"#undef {space}\n#define {space} __attribute__((address_space({number})))\n"
    sources = {name: emulator.with_static_arrays(source) for name, (source, *_) in kernels.items()}
    units = [f"namespace {name}_unit {{\n{source}\n}}\n" for name, source in sources.items()]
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
