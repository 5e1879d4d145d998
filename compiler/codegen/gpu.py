"""Building a library whose kernels run on a GPU.

Where there is no driver, TVM embeds CUDA source in place of machine code and says nothing. So it is always asked
for source, which is then compiled here and swapped into the modules that it packs into the library. Its hook for
this, `tvm_callback_cuda_compile`, is called only by `libtvm_runtime_cuda`, which cannot load without `libcuda.so.1`,
and `tvm_callback_cuda_postproc` can only turn source into other source.
"""

import io
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx import compilation_pipeline

from precast.compiler.codegen import nvcc
from precast.compiler.codegen.link import link
from precast.compiler.kernels.gpu.builder import with_attributes
from precast.compiler.kernels.gpu.weights import tables
from precast.compiler.targets import TargetSpec
from precast.runtime.errors import CompileError

_PRIMITIVES = Path(__file__).parents[1] / "kernels" / "gpu"

_PIPELINE = "precast.gpu"
compilation_pipeline.register_tir_pipeline(
    _PIPELINE,
    lambda: (
        tvm.transform.Sequential([tirx.transform.SplitHostDevice(), tirx.transform.MakePackedAPI()]),
        tirx.transform.LowerTVMBuiltin,
        lambda: tvm.transform.Sequential([]),
    ),
)

_KEEP_SOURCE = "TVM_COMPILE_FORCE_FALLBACK"


def export(generate: Callable[[str], Any], target: TargetSpec, output: Path, dump: Path | None = None) -> None:
    """Link the module that `generate` makes with a named pipeline. With `dump`, write the device's code there too."""
    primitives = (_PRIMITIVES / f"{target.device}.h").read_text(encoding="utf-8")
    metal_sources: list[str] = []

    def keep(name: str, data: bytes) -> None:
        if dump is not None:
            dump.mkdir(parents=True, exist_ok=True)
            (dump / name).write_bytes(data)

    def complete(source: str) -> str:
        return primitives + tables(source) + with_attributes(source)

    def complete_metal(source: str, *_target: Any) -> tuple[str, str]:
        metal_sources.append(source)
        return complete(source), "metal"

    def machine_code(source: bytes) -> bytes:
        keep("kernels.cu", complete(source.decode()).encode())
        fatbin = nvcc.compile_fatbin(complete(source.decode()), target.gpu_architectures)
        keep("kernels.fatbin", fatbin)
        return fatbin

    def pack_modules(module: Any, _system_library: bool, _prefix: str, folder: str) -> str:
        packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
        return _write_as_c(_replace_source(packed, machine_code), Path(folder, "modules.c"))

    with _generating_source(complete_metal):
        module = generate(_PIPELINE)
    options = {"fpack_imports": pack_modules} if target.device == "cuda" else {}
    module.export_library(str(output), fcompile=lambda path, objects: link(target, objects, path), **options)
    if target.device == "cuda":
        require_machine_code(output.read_bytes())
    else:
        keep("kernels.metal", complete("".join(metal_sources)).encode())


def require_machine_code(library: bytes) -> None:
    if nvcc.FATBIN_MAGIC not in library or b"__global__" in library:
        raise CompileError(
            "The CUDA library holds source in place of machine code, and would not load. "
            "Install precast again, with the release of apache-tvm that it pins."
        )


@contextmanager
def _generating_source(complete_metal: Callable[..., tuple[str, str]]) -> Iterator[None]:
    before = os.environ.get(_KEEP_SOURCE)
    os.environ[_KEEP_SOURCE] = "1"
    tvm_ffi.register_global_func("tvm_callback_metal_compile", complete_metal, override=True)
    try:
        yield
    finally:
        tvm_ffi.remove_global_func("tvm_callback_metal_compile")
        if before is None:
            del os.environ[_KEEP_SOURCE]
        else:
            os.environ[_KEEP_SOURCE] = before


class _Reader(io.BytesIO):
    """TVM's serialization, in which a string or an array follows its length."""

    def count(self) -> int:
        return int.from_bytes(self.read(8), "little")

    def sized(self, element_bytes: int = 1) -> bytes:
        return self.read(self.count() * element_bytes)


def _sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def _replace_source(packed: bytes, machine_code: Callable[[bytes], bytes]) -> bytes:
    """Packed modules are two arrays that give their tree, and then each one's kind and, but for the host's, bytes."""
    reader = _Reader(_Reader(packed).sized())
    modules = len(reader.sized(8)) // 8 - 1
    reader.sized(8)
    pieces = [reader.getvalue()[: reader.tell()]]
    for _ in range(modules):
        kind = reader.sized()
        pieces.append(_sized(kind))
        if kind != b"_lib":
            data = reader.sized()
            pieces.append(_sized(_with_machine_code(data, machine_code) if kind == b"cuda" else data))
    return _sized(b"".join(pieces))


def _with_machine_code(module: bytes, machine_code: Callable[[bytes], bytes]) -> bytes:
    """A CUDA module is its format, the signatures of its kernels, and its code."""
    reader = _Reader(module)
    reader.sized()
    start = reader.tell()
    for _ in range(reader.count()):
        _key, _name, _argument_types = reader.sized(), reader.sized(), reader.sized(4)
        _launch_axes, _argument_tags = [reader.sized() for _ in range(reader.count())], reader.sized(4)
    signatures = module[start : reader.tell()]
    return _sized(b"fatbin") + signatures + _sized(machine_code(reader.sized()))


def _write_as_c(packed: bytes, path: Path) -> str:
    escaped = "".join([f"\\{byte:o}" for byte in packed])
    path.write_text(f'__attribute__((visibility("default"))) const char __tvm_ffi__library_bin[] = "{escaped}";\n')
    return str(path)
