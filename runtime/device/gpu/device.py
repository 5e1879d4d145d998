"""One GPU and its memory, through TVM's runtime for it."""

import ctypes
import math
import platform
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from precast.runtime.bundle.manifest import Target
from precast.runtime.device.gpu import cuda
from precast.runtime.device.gpu.presence import OLDEST_MACOS, macos_release
from precast.runtime.device.library import as_tensor
from precast.runtime.errors import BundleError, SettingsError
from precast.runtime.host.resources import available_memory, format_bytes
from precast.runtime.host.tvm_runtime import load_runtime, runtime_library

_EXISTS, _TOTAL_MEMORY, _FREE_MEMORY = 0, 14, 15
"""Of TVM's `DeviceAttrKind`."""
_STAGING_BUFFERS = 64
"""TVM's Metal runtime gives one to each copy from the host. Past these, with no wait, it overwrites the first."""


class _Staged(threading.local):
    count = 0
    """Of Metal's staging buffers, which each thread has a set of, those in use."""


_staged = _Staged()


@cache
def _runtime(name: str) -> Any:
    return tvm_ffi.get_global_func(f"runtime.{name}")


def _load_support(kind: str) -> None:
    load_runtime()
    if tvm_ffi.get_global_func(f"device_api.{kind}", allow_missing=True) is None:
        try:
            ctypes.CDLL(str(runtime_library(f"_{kind}")))
        except OSError as error:
            raise BundleError(f"TVM's runtime for {kind} cannot be loaded: {error}. Install precast again.") from None


def _check_macos() -> None:
    if (macos_release() or OLDEST_MACOS) < OLDEST_MACOS:
        release = platform.mac_ver()[0]
        raise BundleError(
            f"A Metal bundle needs macOS 15 or later, and this is macOS {release}. Upgrade it, or rebuild the bundle "
            "for the CPU with `precast compile BUNDLE --target macos-arm64`."
        )


def _release(handle: Any, allocations: list[Any]) -> None:
    """After a fatal error CUDA frees nothing, and TVM's attempt to would end the process. So they are kept for good."""
    try:
        if allocations:
            _runtime("Device_StreamSync")(handle, 0)
    except RuntimeError:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(allocations))


class Device:
    """Raises a `PrecastError` that names the remedy, unless the device can run the target's code.

    What it allocates lasts at least as long as it does.
    """

    def __init__(self, target: Target, index: int) -> None:
        self.kind, self.index = target.device, index
        if self.kind == "cuda":
            self.name = cuda.check_device(index, target.gpu_architectures)
            cuda.load_runtime()
        else:
            _check_macos()
            self.name = "Apple silicon"
        _load_support(self.kind)
        self.handle = tvm_ffi.device(self.kind, index)
        if not self._attribute(_EXISTS):
            raise SettingsError(f"There is no {self.kind} device {index}. Leave out --device, or choose another.")
        self.shares_memory = self.kind == "metal" or cuda.is_integrated(index)
        """Whether its memory is the machine's own."""
        self._allocations: list[Any] = []
        weakref.finalize(self, _release, self.handle, self._allocations)
        self.spare_pinned: dict[int, list[cuda.Pinned]] = defaultdict(list)
        """By size."""

    @property
    def identity(self) -> str:
        """What a bundle's bits may depend on. Each Mac compiles Metal source itself, and its GPU has no name here."""
        return self.name if self.kind == "cuda" else f"{platform.node()} {platform.mac_ver()[0]}"

    def free_memory(self) -> int:
        if self.kind == "metal":
            # Up to a limit that macOS recommends.
            return min(self._attribute(_TOTAL_MEMORY), available_memory())
        if self.shares_memory:
            # CUDA's own figure leaves out the page cache, which the system would give up.
            return available_memory()
        try:
            self._select()
            return self._attribute(_FREE_MEMORY)
        except RuntimeError as error:
            raise self.refuse("cannot be opened", error) from None

    def wait(self) -> None:
        """Finish all queued work, and raise if any of it failed."""
        _runtime("Device_StreamSync")(self.handle, 0)
        _staged.count = 0

    def pin(self, size: int) -> cuda.Pinned:
        self._select()
        return cuda.Pinned(size)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> "DeviceArray":
        try:
            tensor = _runtime("TVMTensorAllocWithScope")(tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype), self.handle, None)
        except RuntimeError as error:
            size = format_bytes(math.prod(shape) * np.dtype(dtype).itemsize)
            raise self.refuse(f"has no room for another {size}", error) from None
        self._allocations.append(tensor)
        return DeviceArray(self, tensor)

    def upload(self, values: NDArray[Any]) -> "DeviceArray":
        array = self.allocate(values.shape, values.dtype.name)
        array.write(values)
        # Metal keeps each staging buffer at the size of its largest copy, so large ones must all take the first.
        self.wait()
        return array

    def record(self, launches: Callable[[], object]) -> cuda.Graph:
        _runtime("Device_SetStream")(self.handle, self._recording_stream)
        try:
            return cuda.Graph(self._recording_stream, launches)
        finally:
            _runtime("Device_SetStream")(self.handle, 0)

    def refuse(self, problem: str, error: Exception) -> BundleError:
        detail = str(error).strip().rpartition("\n")[2]
        return BundleError(
            f"GPU {self.index} ({self.name}) {problem} ({detail}). Stop other programs that use it, "
            "lower --kv-cache-tokens, or choose another with --device."
        )

    @cached_property
    def _recording_stream(self) -> int:
        return int(_runtime("Device_StreamCreate")(self.handle))

    def _select(self) -> None:
        """Make this the calling thread's current device."""
        tvm_ffi.get_global_func("__tvm_set_device")(self.handle.dlpack_device_type(), self.index)

    def _attribute(self, kind: int) -> int:
        return int(_runtime("GetDeviceAttr")(self.handle.dlpack_device_type(), self.index, kind))


class DeviceArray:
    """An array on a device. A kernel takes only one that starts where its allocation does."""

    def __init__(self, device: Device, tensor: Any, start: int = 0) -> None:
        self.device, self.tensor, self.start = device, tensor, start
        self.shape: tuple[int, ...] = tuple(tensor.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(str(self.tensor.dtype))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, _ = rows.indices(len(self))
        return self.view((stop - start, *self.shape[1:]), start * math.prod(self.shape[1:]))

    def view(self, shape: tuple[int, ...], start: int = 0, dtype: str | None = None) -> "DeviceArray":
        """Share the elements from the flat index `start` on, perhaps as another type."""
        own = self.tensor.dtype
        viewed = own if dtype is None else tvm_ffi.dtype(dtype)
        tensor = _runtime("TVMTensorCreateView")(self.tensor, tvm_ffi.Shape(shape), viewed, start * own.itemsize)
        return DeviceArray(self.device, tensor, self.start + start)

    def as_argument(self) -> "DeviceArray":
        """Let a CUDA kernel take a view that starts at a multiple of 64 bytes."""
        return DeviceArray(self.device, tvm_ffi.get_global_func("vm.builtin.ensure_zero_offset")(self.tensor))

    def write(self, values: "NDArray[Any] | DeviceArray") -> None:
        """Queue a copy. The driver has taken a host array's bytes by the time this returns, unless they are pinned."""
        if isinstance(values, DeviceArray):
            _runtime("TVMTensorCopyFromTo")(values.tensor, self.tensor)
            return
        if self.device.kind == "metal":
            if _staged.count == _STAGING_BUFFERS:
                self.device.wait()
            _staged.count += 1
        _runtime("TVMTensorCopyFromTo")(as_tensor(np.ascontiguousarray(values)), self.tensor)

    def copy_to(self, values: NDArray[Any]) -> None:
        """Queue a copy into a host array, which holds it after the next wait."""
        _runtime("TVMTensorCopyFromTo")(self.tensor, as_tensor(values))

    def read(self) -> NDArray[Any]:
        values = np.empty(self.shape, self.dtype)
        self.copy_to(values)
        self.device.wait()
        return values
