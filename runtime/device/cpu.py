"""A bundle's library on the CPU."""

import mmap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.device.arrays import Bytes, Floats, Ints
from precast.runtime.device.library import NativeLibrary, as_tensor, first_result
from precast.runtime.errors import BundleError
from precast.runtime.host.resources import on_huge_pages

_as_array: Callable[[Any], NDArray[Any]] = np.from_dlpack


def reserve(rows: int, row_bytes: int) -> NDArray[np.uint8]:
    """Map zeroed memory that costs nothing until it is written."""
    size = rows * row_bytes
    try:
        memory = on_huge_pages(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    except OSError as error:
        raise BundleError(f"Cannot reserve {size:,} bytes: {error.strerror}. Lower --kv-cache-tokens.") from None
    return np.frombuffer(memory, np.uint8).reshape(rows, row_bytes)


class CpuProgram:
    """A `Program`, whose hidden states and logits are writable arrays."""

    def __init__(self, bundle: Bundle, pages: Sequence[int], threads: int) -> None:
        groups = bundle.manifest.decoder.cache_groups
        self._parameters = bundle.manifest.decoder.functions["step"]
        self._encoder = bundle.manifest.components.image_encoder
        self._library = library = NativeLibrary(bundle.library_path(), threads)
        self.profile = library.profile
        self._weights = tvm_ffi.convert([as_tensor(weight) for weight in bundle.weights()])
        self.pools = [reserve(count, group.page_bytes) for count, group in zip(pages, groups, strict=True)]
        self._pools = {f"pool{group}": as_tensor(pool) for group, pool in enumerate(self.pools)}
        self._constants = {name: as_tensor(values) for name, values in bundle.constants().items()}
        self._step, self._head, self._log_softmax, self._top_k, self._sample = map(
            library.function, ("step", "head", "log_softmax", "top_k", "sample")
        )

    def step(self, inputs: Mapping[str, Ints]) -> Floats:
        arguments = {**inputs, **self._pools, **self._constants}
        return _as_array(self._step(*[arguments[name] for name in self._parameters], self._weights))

    def head(self, hidden: Floats) -> Floats:
        return _as_array(self._head(hidden, self._weights))

    def log_softmax(self, logits: Floats) -> Floats:
        """Normalize at most `Limits.head_rows` rows, which is the limit of `top_k` too."""
        return _as_array(self._log_softmax(logits))

    def top_k(self, values: Floats, k: int) -> Ints:
        """Return the ids [R, k] of the largest finite values of each row, best first, ties by id."""
        return _as_array(self._top_k(values))[:, :k]

    def sample(self, logits: Floats, orders: Ints) -> Callable[[], Ints]:
        picks = _as_array(self._sample(logits, orders))
        return lambda: picks

    def image_pool(self, pages: int) -> Any:
        assert self._encoder
        return as_tensor(reserve(pages, self._encoder.page_bytes))

    def encode(self, function: str, inputs: Mapping[str, Any]) -> Floats:
        assert self._encoder
        arguments = [inputs[name] for name in self._encoder.functions[function]]
        return _as_array(first_result(self._library.function(function)(*arguments, self._weights)))

    def edit_pool(self, function: str, group: int, first: Ints, second: Ints) -> None:
        self._library.function(f"{function}{group}")(self._pools[f"pool{group}"], first, second)

    def read_page(self, group: int, page: int) -> Bytes:
        return np.array(self.pools[group][page])

    def write_page(self, group: int, page: int, data: Bytes) -> None:
        self.pools[group][page] = data
