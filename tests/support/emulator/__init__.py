"""Runs the generated CUDA and Metal source on the CPU, thread by thread.

For CUDA, `driver.cpp` and `runtime.cpp` stand in for NVIDIA's two libraries, so that a real bundle runs through TVM's
real CUDA runtime. For Metal, whose runtime exists only on macOS, `metal.cpp` stands in for that, and the loader of
a library's Metal module is replaced. Both devices run their queue only when the host waits, so a missing wait shows.
It shows what the source means, and nothing about a vendor's compiler or speed.
"""

import ctypes
import functools
import hashlib
import io
import os
import platform
import re
import subprocess
import zlib
from pathlib import Path

import tvm_ffi
import tvm_ffi.libinfo

from precast.runtime.host.tvm_runtime import load_runtime, runtime_library

HERE = Path(__file__).parent
SANITIZE = "EMULATED_SANITIZER"
"""Set this variable to build the kernels with AddressSanitizer, whose library must then be preloaded."""
ROUNDS_ONCE = "EMULATED_ROUNDS_ONCE"
"""Set this variable for a matrix unit that rounds a sum once, and not after each product."""
DOES_NOTHING = "EMULATED_DOES_NOTHING"
"""Set this variable to 1 for a CUDA device that loads any machine code, runs none, and holds only zeros."""


class Counts(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("launches", "graph_launches", "graphs", "bytes_to_host", "allocations", "current_device"),
            *("copies_to_device", "waits", "queued", "error"),
        )
    )


@functools.cache
def folder():
    """Where everything is built, and kept until the emulator changes."""
    sources = b"".join(
        path.read_bytes() for path in sorted(HERE.rglob("*")) if path.is_file() and path.suffix != ".pyc"
    )
    version = hashlib.sha256(sources + os.environ.get(SANITIZE, "").encode()).hexdigest()[:12]
    path = HERE.parents[2] / ".pytest_cache" / "emulator" / version
    path.mkdir(parents=True, exist_ok=True)
    return path


def _build(output, *arguments, source=None):
    if not output.exists():
        partial = output.with_name(f"{os.getpid()}-{output.name}")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-o", partial, *arguments]
        result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr[:4000]
        partial.rename(output)
    return output


def _build_kernels(source, output):
    # A GPU faults on a misaligned access, which the CPU would let pass.
    checks = ["-fsanitize=alignment", "-fno-sanitize-recover=all"]
    if os.environ.get(SANITIZE):
        checks += ["-fsanitize=address,bounds,signed-integer-overflow", "-g1"]
    processor = ["-mf16c", "-mfma"] if platform.machine() == "x86_64" else []
    flags = ["-Og", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique", *processor, *checks]
    # A launch may still be queued when its module is dropped.
    flags += ["-Wl,-z,nodelete"]
    return _build(output, *flags, f"-I{HERE / 'include'}", f"-I{HERE}", "-xc++", "-", source=source)


def cuda_environment():
    """Build NVIDIA's stand-ins, and return the variables that give them to another process."""
    driver = _build(folder() / "libcuda.so.1", "-O1", HERE / "driver.cpp", "-Wl,-soname,libcuda.so.1", "-ldl")
    linking = f"-Wl,-soname,libcudart.so.13,--version-script={HERE / 'runtime.map'}"
    _build(folder() / "libcudart.so.13", "-O1", HERE / "runtime.cpp", driver, linking)
    return {"LD_LIBRARY_PATH": str(folder()), "EMULATED_KERNELS": str(folder())}


@functools.cache
def install_cuda():
    """Give the stand-ins to this process, for good, and return their live counts."""
    os.environ["EMULATED_KERNELS"] = cuda_environment()["EMULATED_KERNELS"]
    driver = ctypes.CDLL(str(folder() / "libcuda.so.1"))
    ctypes.CDLL(str(folder() / "libcudart.so.13"))
    return Counts.in_dll(driver, "emulated_counts")


def add_cuda_kernels(source, fatbin):
    """Have the driver run `source` whenever it is asked to load `fatbin`."""
    code = '#include "launch.h"\n' + re.sub(
        r"asm(?: volatile)?\((.*?)\);\n", _call_instruction, source, flags=re.DOTALL
    )
    for name, parameters in re.findall(r'extern "C" __global__ void __launch_bounds__\(.*?\) (\w+)\((.*)\) \{', source):
        count = parameters.count(",") + 1
        assert all("*" in parameter or "int64_t" in parameter for parameter in parameters.split(","))
        call = f"{name}({', '.join(f'emulator::Argument{{a[{at}]}}' for at in range(count))});"
        run = f"[](void** a, const unsigned* e) {{ return emulator::launch([](void** a) {{ {call} }}, a, e); }}"
        code += f'extern "C" const Kernel emulated_{name}{{{count}, {run}}};\n'
    _build_kernels(code, folder() / f"{zlib.crc32(fatbin)}.so")


def _call_instruction(statement):
    """Turn inline PTX into a call to the function of the same name, with each operand where the text puts it."""
    instruction, text, rest = re.fullmatch(r'\s*"([\w.]+) ?(.*?);"(.*)', statement[1], re.DOTALL).groups()
    operands = re.findall(r'"([+=]?)[flnr]"\(([\w\[\]]+)\)', rest)

    def operand(number):
        """Where an output first stands, it is the destination."""
        written, name = operands[int(number[1])]
        return f"&{name}" if written and number.start() == text.index(number[0]) else name

    text = re.sub(r"[][]", "", text)
    return "ptx::{}({});\n".format(instruction.replace(".", "_"), re.sub(r"%(\d+)", operand, text))


def with_static_arrays(source):
    """Make Metal's threadgroup arrays static ones, which a macro could not tell from pointers to them."""
    return re.sub(r"threadgroup (\w+ \w+\[\d+\])", r"static threadgroup \1", source)


@functools.cache
def install_metal():
    """Give the stand-in to this process, for good, and return its live counts."""
    load_runtime()
    ffi = Path(tvm_ffi.libinfo.find_libtvm_ffi())
    headers = [runtime_library().parents[1] / "include", *tvm_ffi.libinfo.include_paths()]
    built = _build(folder() / "libmetal.so", *(f"-I{each}" for each in headers), HERE / "metal.cpp", ffi)
    library = ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL)
    library.emulated_metal_device.restype = ctypes.c_void_p
    device = ctypes.c_void_p(library.emulated_metal_device())
    tvm_ffi.register_global_func("device_api.metal", lambda: device)
    tvm_ffi.register_global_func("ffi.Module.load_from_bytes.metal", _load_metal_module)
    return Counts.in_dll(library, "emulated_metal_counts")


def read_metal_module(data):
    """Return each kernel's source, its counts of buffers and of integers, and the axes of its launch."""
    stream = io.BytesIO(data)

    def count():
        return int.from_bytes(stream.read(8), "little")

    def text():
        return stream.read(count()).decode()

    assert text() == "metal"
    signatures = {}
    for _ in range(count()):
        name, _ = text(), text()
        types = [tuple(stream.read(4)[:2]) for _ in range(count())]
        buffers, integers = types.count((3, 64)), types.count((0, 64))
        assert types == [(3, 64)] * buffers + [(0, 64)] * integers
        signatures[name] = buffers, integers, [text() for _ in range(count())]
        stream.read(4 * count())
    sources = {text(): text() for _ in range(count())}
    return {name: (sources[name], *signature) for name, signature in signatures.items()}


def _load_metal_module(data):
    code = '#include "launch.h"\n#include <metal_stdlib>\nstruct Any { int64_t type; void* bits; };\n'
    code += 'extern "C" void emulated_metal_launch(const Launch&);\n'
    for name, (source, buffers, integers, axes) in sorted(read_metal_module(data).items()):
        total = buffers + integers
        arguments = [f"emulator::Argument{{a[{at}]}}" for at in range(buffers)]
        arguments += [f"*reinterpret_cast<{name}_args_t*>(a + {buffers})"] * bool(integers)
        arguments += ["uint2(emulator::block.x, emulator::block.y)", "uint2(emulator::place.x, 0)"]
        extents = [f"uint(long(a[{total + axes.index(axis)}]))" for axis in ("blockIdx.x", "blockIdx.y", "threadIdx.x")]
        code += f"""namespace {name}_unit {{
            {with_static_arrays(source)}
            extern "C" int __tvm_ffi_{name}(void*, const Any* given, int count, Any*) {{
                static const Kernel emulated{{0, [](void** a, const unsigned* extents) {{
                    return emulator::launch([](void** a) {{ {name}({", ".join(arguments)}); }}, a, extents);
                }}}};
                std::vector<void*> a;
                for (int at = 0; at < count; ++at) a.push_back(given[at].bits);
                return emulated_metal_launch({{&emulated, {{{", ".join(extents)}}}, a}}), 0;
            }}
        }}\n"""
    return tvm_ffi.load_module(_build_kernels(code, folder() / f"{hashlib.sha256(code.encode()).hexdigest()[:16]}.so"))
