"""Loading and calling a compiled library. Only this module and `gpu/` import `tvm_ffi`."""

import ctypes
import importlib.metadata
import importlib.util
import mmap
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from precast.runtime.device.program import Floats, Ints
from precast.runtime.errors import BundleError
from precast.runtime.host.resources import on_huge_pages

if TYPE_CHECKING:
    from precast.runtime.bundle.bundle import Bundle

_CPU, _POOLED_ALLOCATOR = 1, 2
_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
_RUNTIME_NAME = f"libtvm_runtime{_SUFFIX}"
_BUNDLED_RUNTIME = Path(__file__).with_name("lib")
"""In a runtime-only wheel, this holds TVM's runtime and a file named VERSION."""


def _runtime_folder() -> Path:
    if (_BUNDLED_RUNTIME / _RUNTIME_NAME).is_file():
        return _BUNDLED_RUNTIME
    package = importlib.util.find_spec("tvm")
    if package is None or package.origin is None:
        raise BundleError(f"TVM's runtime ({_RUNTIME_NAME}) is missing. Install precast again, with its dependencies.")
    return Path(package.origin).with_name("lib")


@cache
def runtime_version() -> str:
    if _runtime_folder() == _BUNDLED_RUNTIME:
        return (_BUNDLED_RUNTIME / "VERSION").read_text(encoding="utf-8").strip()
    return importlib.metadata.version("apache-tvm")


def runtime_library(part: str = "") -> Path:
    """Return TVM's runtime, or a part of it such as `_cuda`."""
    return _runtime_folder() / f"libtvm_runtime{part}{_SUFFIX}"


@cache
def load_runtime() -> None:
    ctypes.CDLL(str(runtime_library()), ctypes.RTLD_GLOBAL)


def as_tensor(array: NDArray[Any]) -> Any:
    """Share an array's memory. Only the versioned DLPack protocol exports a read-only one."""
    return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))


def _as_array(tensor: Any) -> NDArray[Any]:
    return np.from_dlpack(tensor)


def _argument(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return as_tensor(np.ascontiguousarray(value))
    return [as_tensor(array) for array in value] if isinstance(value, list) else value


class NativeLibrary:
    """A loaded library, and the threads that run its kernels."""

    def __init__(self, path: Path, threads: int, gpu: Any = None) -> None:
        self._devices = [(_CPU, 0)] if gpu is None else [(gpu.dlpack_device_type(), gpu.index), (_CPU, 0)]
        try:
            load_runtime()
            self._symbols = symbols = ctypes.PyDLL(str(path))
            # `load_module` goes by a suffix, which a library that is loaded from memory lacks.
            self._module = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(str(path), "so")
            tvm_ffi.get_global_func("ffi.ModuleGlobalsAdd")(self._module)
        except (OSError, RuntimeError) as error:
            raise BundleError(f"The compiled library cannot be loaded: {error}. Compile the bundle again.") from None
        symbols.precast_open_pool.restype = ctypes.c_void_p
        self._pool = ctypes.c_void_p(symbols.precast_open_pool(threads))
        self._use_pool = symbols.precast_use_pool
        self._machine: Any = None
        # Not at exit, when a daemon thread may still be inside a kernel.
        weakref.finalize(self, symbols.precast_close_pool, self._pool).atexit = False

    @property
    def machine(self) -> Any:
        """The Relax virtual machine, which runs whole functions."""
        if self._machine is None:
            self._machine = self._module["vm_load_executable"]()
            self._machine["vm_initialization"](*(part for each in self._devices for part in (*each, _POOLED_ALLOCATOR)))
        return self._machine

    def function(self, name: str) -> Callable[..., Any]:
        return self._on_own_threads(self.machine[name])

    def kernel(self, name: str) -> Callable[..., Any]:
        return self._on_own_threads(self._module.get_function(name, query_imports=True))

    def read_bandwidth(self, data: NDArray[np.uint8]) -> float:
        """Return the most bytes a second at which the threads read `data`, in a few tries."""
        scan = self.kernel("read_memory")
        lines = data.reshape(-1, 1 << 16)
        sums, seconds = np.empty((len(lines), 16), np.int32), []
        for _ in range(8):
            start = time.perf_counter()
            scan(lines, sums)
            seconds.append(time.perf_counter() - start)
        return data.nbytes / min(seconds)

    @contextmanager
    def profile(self, wait: Callable[[], None] = lambda: None) -> Iterator[dict[str, float]]:
        """Add up the seconds that each kernel takes. Measuring adds a few microseconds to every call."""
        seconds: dict[str, float] = defaultdict(float)
        started = 0.0

        def instrument(_function: Any, name: str, before: bool, *_rest: Any) -> int:
            nonlocal started
            if name.startswith("vm.builtin"):
                return 0
            wait()
            if before:
                started = time.perf_counter()
            else:
                seconds[name.removesuffix("_kernel")] += time.perf_counter() - started
            return 0

        self.machine["set_instrument"](instrument)
        try:
            yield seconds
        finally:
            self.machine["set_instrument"](None)

    def _on_own_threads(self, function: Any) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._use_pool(self._pool)
            return function(*map(_argument, arguments))

        return call


def _reserve(size: int) -> mmap.mmap:
    """Map zeroed memory that costs nothing until it is written."""
    try:
        return on_huge_pages(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    except OSError as error:
        raise BundleError(f"Cannot reserve {size:,} bytes: {error.strerror}. Lower --kv-cache-tokens.") from None


class CompiledProgram:
    """A `Program` on a bundle's library."""

    def __init__(self, bundle: "Bundle", pages: Sequence[int], threads: int) -> None:
        groups = bundle.manifest.cache_groups
        self._library = library = NativeLibrary(bundle.library_path(), threads)
        self._weights = tvm_ffi.convert([as_tensor(weight) for weight in bundle.weights()])
        self.pools: Sequence[NDArray[np.uint8]] = [
            np.frombuffer(_reserve(count * group.page_bytes), np.uint8).reshape(count, -1)
            for count, group in zip(pages, groups, strict=True)
        ]
        self._pools = [as_tensor(pool) for pool in self.pools]
        self._step, self._head, self._log_softmax, self._top_k, self._exp = map(
            library.function, ("step", "head", "log_softmax", "top_k", "exp")
        )
        shifting = [index for index, group in enumerate(groups) if group.can_shift]
        self._copy_pages = {group: library.function(f"copy_pages{group}") for group in shifting}
        self._rotate_keys = {group: library.function(f"rotate_keys{group}") for group in shifting}

    def step(
        self,
        tokens: Ints,
        positions: Ints,
        query_starts: Ints,
        kv_lengths: Ints,
        output_rows: Ints,
        indices: Sequence[tuple[Ints, Ints]],
    ) -> Floats:
        caches = [part for pool, pair in zip(self._pools, indices, strict=True) for part in (pool, *pair)]
        return _as_array(self._step(tokens, positions, query_starts, kv_lengths, output_rows, *caches, self._weights))

    def head(self, hidden: Floats) -> Floats:
        return _as_array(self._head(hidden, self._weights))

    def log_softmax(self, logits: Floats) -> Floats:
        return _as_array(self._log_softmax(logits))

    def top_k(self, values: Floats, k: int) -> Ints:
        return _as_array(self._top_k(values))[:, :k]

    def exp(self, values: Floats) -> Floats:
        return _as_array(self._exp(values)) if len(values) else values

    def copy_pages(self, group: int, sources: Ints, destinations: Ints) -> None:
        self._copy_pages[group](self._pools[group], sources, destinations)

    def rotate_keys(self, group: int, slots: Ints, distance: int) -> None:
        self._rotate_keys[group](self._pools[group], slots, np.array([distance], np.int32))

    def profile(self) -> AbstractContextManager[dict[str, float]]:
        return self._library.profile()

    def read_bandwidth(self) -> float:
        """Measure on a gigabyte, which is more than any processor caches."""
        data = np.frombuffer(_reserve(1 << 30), np.uint8)
        data[:: mmap.PAGESIZE] = 1
        return self._library.read_bandwidth(data)
