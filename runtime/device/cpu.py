"""A bundle's library on the CPU."""

import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.device.arrays import Floats, Ints
from precast.runtime.device.library import NativeLibrary, as_tensor
from precast.runtime.errors import BundleError
from precast.runtime.host.resources import on_huge_pages

_as_array: Callable[[Any], NDArray[Any]] = np.from_dlpack


def _reserve(size: int) -> mmap.mmap:
    """Map zeroed memory that costs nothing until it is written."""
    try:
        return on_huge_pages(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    except OSError as error:
        raise BundleError(f"Cannot reserve {size:,} bytes: {error.strerror}. Lower --kv-cache-tokens.") from None


class CpuProgram:
    """A `Program` and a `HostProgram`."""

    def __init__(self, bundle: Bundle, pages: Sequence[int], threads: int) -> None:
        groups = bundle.manifest.decoder.cache_groups
        self._parameters = bundle.manifest.decoder.functions["step"]
        self._library = library = NativeLibrary(bundle.library_path(), threads)
        self._weights = tvm_ffi.convert([as_tensor(weight) for weight in bundle.weights()])
        self.pools: Sequence[NDArray[np.uint8]] = [
            np.frombuffer(_reserve(count * group.page_bytes), np.uint8).reshape(count, -1)
            for count, group in zip(pages, groups, strict=True)
        ]
        self._pools = {f"pool{group}": as_tensor(pool) for group, pool in enumerate(self.pools)}
        self._step, self._head, self._log_softmax, self._top_k, self._exp = map(
            library.function, ("step", "head", "log_softmax", "top_k", "exp")
        )
        shifting = [index for index, group in enumerate(groups) if group.can_shift]
        self._copy_pages = {group: library.function(f"copy_pages{group}") for group in shifting}
        self._rotate_keys = {group: library.function(f"rotate_keys{group}") for group in shifting}

    def step(self, inputs: Mapping[str, Ints]) -> Floats:
        arguments = {**inputs, **self._pools}
        return _as_array(self._step(*[arguments[name] for name in self._parameters], self._weights))

    def head(self, hidden: Floats) -> Floats:
        return _as_array(self._head(hidden, self._weights))

    def log_softmax(self, logits: Floats) -> Floats:
        return _as_array(self._log_softmax(logits))

    def top_k(self, values: Floats, k: int) -> Ints:
        return _as_array(self._top_k(values))[:, :k]

    def exp(self, values: Floats) -> Floats:
        return _as_array(self._exp(values)) if len(values) else values

    def copy_pages(self, group: int, sources: Ints, destinations: Ints) -> None:
        self._copy_pages[group](self._pools[f"pool{group}"], sources, destinations)

    def rotate_keys(self, group: int, slots: Ints, distance: int) -> None:
        self._rotate_keys[group](self._pools[f"pool{group}"], slots, np.array([distance], np.int32))

    def profile(self) -> AbstractContextManager[dict[str, float]]:
        return self._library.profile()


def read_bandwidth(library: NativeLibrary) -> float:
    """Measure on a gigabyte, which is more than any processor caches."""
    data = np.frombuffer(_reserve(1 << 30), np.uint8)
    data[:: mmap.PAGESIZE] = 1
    return library.read_bandwidth(data)
