"""Loading a compiled library, and calling its functions on its own threads."""

import ctypes
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from precast.runtime.device.cores import Share
from precast.runtime.errors import BundleError
from precast.runtime.host.tvm_runtime import load_runtime

_CPU, _POOLED_ALLOCATOR = 1, 2
_LOG_ROOM = 1 << 20


class Call(NamedTuple):
    seconds: float
    launches: tuple[NDArray[np.float64], ...] = ()
    """Where a profile imagines cores, the seconds of each launch's tasks. `seconds` then leaves the launches out."""


def _launches(log: NDArray[np.int64]) -> Iterator[NDArray[np.float64]]:
    while len(log):
        tasks, log = np.split(log[1:], log[:1])
        yield tasks / 1e9


def as_tensor(array: NDArray[Any]) -> Any:
    """Share an array's memory. Only the versioned DLPack protocol exports a read-only one."""
    return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))


def first_result(returned: Any) -> Any:
    """A function returns a pool that it has updated too, or TVM would delete the update."""
    return returned[0] if isinstance(returned, tvm_ffi.Array) else returned


def _argument(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return as_tensor(np.ascontiguousarray(value))
    return [as_tensor(array) for array in value] if isinstance(value, list) else value


@cache
def _load(path: Path) -> tuple[ctypes.PyDLL, Any]:
    """Load a library once for the life of the process, however often its model is loaded."""
    load_runtime()
    symbols = ctypes.PyDLL(str(path))
    # `load_module` goes by a suffix, which a library that is loaded from memory lacks.
    module = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(str(path), "so")
    tvm_ffi.get_global_func("ffi.ModuleGlobalsAdd")(module)
    return symbols, module


class _Pool:
    """Threads for a library's kernels, which end when this is collected."""

    def __init__(self, symbols: ctypes.PyDLL, size: int) -> None:
        self.symbols, self.size = symbols, size
        symbols.precast_open_pool.restype = ctypes.c_void_p
        pointer = ctypes.c_void_p(symbols.precast_open_pool(size))
        self.use = partial(symbols.precast_use_pool, pointer)
        # Not at exit, when a daemon thread may still be inside a kernel.
        weakref.finalize(self, symbols.precast_close_pool, pointer).atexit = False


class NativeLibrary:
    """A loaded library, and the threads that run its kernels."""

    def __init__(self, path: Path, threads: int, gpu: Any = None) -> None:
        self._devices = [(_CPU, 0)] if gpu is None else [(gpu.dlpack_device_type(), gpu.index), (_CPU, 0)]
        try:
            symbols, self._module = _load(path)
        except (OSError, RuntimeError) as error:
            raise BundleError(f"The compiled library cannot be loaded: {error}. Compile the bundle again.") from None
        self._pool, self._share = _Pool(symbols, threads), Share(threads)

    @cached_property
    def machine(self) -> Any:
        """The Relax virtual machine, which runs whole functions."""
        machine = self._module["vm_load_executable"]()
        machine["vm_initialization"](*(part for each in self._devices for part in (*each, _POOLED_ALLOCATOR)))
        return machine

    def function(self, name: str) -> Callable[..., Any]:
        return self._on_own_threads(self.machine[name])

    def kernel(self, name: str) -> Callable[..., Any]:
        return self._on_own_threads(self._module.get_function(name, query_imports=True))

    @contextmanager
    def profile(self, wait: Callable[[], None] = lambda: None, cores: int = 0) -> Iterator[dict[str, list[Call]]]:
        """Time each call of each kernel. With `cores`, work is cut as for so many, and each task is timed too."""
        calls: dict[str, list[Call]] = defaultdict(list)
        started, imagine = 0.0, self._pool.symbols.precast_imagine_threads
        machine = np.zeros(4 + _LOG_ROOM * bool(cores), np.int64)
        machine[:2], address = (cores, _LOG_ROOM), ctypes.c_void_p(machine.ctypes.data)

        def instrument(_function: Any, name: str, before: bool, *_rest: Any) -> int:
            nonlocal started
            if name.startswith("vm.builtin"):
                return 0
            wait()
            if before:
                machine[2:4] = 0
                imagine(address if cores else None)
                started = time.perf_counter()
            else:
                seconds, (used, real) = time.perf_counter() - started, machine[2:4].tolist()
                imagine(None)
                launches = tuple(_launches(machine[4 : 4 + used]))
                calls[name.removesuffix("_kernel")].append(Call(seconds - real / 1e9, launches))
            return 0

        self.machine["set_instrument"](instrument)
        try:
            yield calls
        finally:
            imagine(None)
            self.machine["set_instrument"](None)

    def _on_own_threads(self, function: Any) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with self._share as threads:
                if threads != self._pool.size:
                    self._pool = _Pool(self._pool.symbols, threads)
                self._pool.use()
                return function(*map(_argument, arguments))

        return call
