"""A bundle's library on a GPU. Weights, pools, hidden states and logits all stay on the device."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm_ffi

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.device.gpu.cuda import Graph
from precast.runtime.device.gpu.device import Device, DeviceArray
from precast.runtime.device.gpu.logits import DeviceLogits
from precast.runtime.device.library import NativeLibrary
from precast.runtime.device.program import Floats, Ints

GRAPH_TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
"""A step of up to this many tokens is padded to the next of these sizes, and replayed from a CUDA graph."""
NARROWEST_TABLE = 64


class _Input:
    """A fixed place on the device for one argument."""

    def __init__(self, device: Device, capacity: int) -> None:
        self._memory = device.allocate((capacity,), "int32")
        self._view = self._memory

    def __call__(self, values: Ints) -> Any:
        if self._view.shape != values.shape:
            self._view = self._memory.view(values.shape)
        self._view.write(values)
        return self._view.tensor


@dataclass(frozen=True, slots=True)
class _Recorded:
    graph: Graph
    hidden: DeviceArray


class GpuProgram:
    """A `Program` that takes all of its memory when it is made."""

    def __init__(self, bundle: Bundle, pages: Sequence[int], threads: int, device: Device) -> None:
        manifest, self.device = bundle.manifest, device
        self._limits = limits = manifest.limits
        groups = manifest.cache_groups
        shifting = [index for index, group in enumerate(groups) if group.can_shift]
        self._library = NativeLibrary(bundle.library_path(), threads, device.handle)
        try:
            self._step, self._head, self._summarize = map(self._function, ("step", "head", "summarize"))
            self._copy_pages = {group: self._function(f"copy_pages{group}") for group in shifting}
            self._rotate_keys = {group: self._function(f"rotate_keys{group}") for group in shifting}
        except RuntimeError as error:
            raise device.refuse("has no room to work in", error) from None
        self._exp = self._library.kernel("exp")
        self._weights = tvm_ffi.convert([device.upload(weight).tensor for weight in bundle.weights()])
        self.pools = [
            device.allocate((count, group.page_bytes), "uint8") for count, group in zip(pages, groups, strict=True)
        ]
        self._inputs = [_Input(device, limits.step_tokens + 1) for _ in range(5)]
        self._indices = [
            (_Input(device, limits.step_tokens), _Input(device, limits.step_sequences * _padded_width(width)))
            for width in (math.ceil(limits.context / group.page_tokens) for group in manifest.paged_groups)
        ]
        self._paged_groups = len(self._indices)
        if manifest.state_bytes:
            self._indices.append((_Input(device, limits.step_sequences), _Input(device, limits.step_sequences)))
        self._head_input = device.allocate((limits.head_rows, manifest.hidden_size), "float32")
        self._graphs: dict[tuple[int, ...], _Recorded] = {}
        sizes = [size for size in GRAPH_TOKENS if size <= min(limits.step_sequences, limits.step_tokens)]
        self._graph_tokens = sizes if device.kind == "cuda" else []

    def step(
        self,
        tokens: Ints,
        positions: Ints,
        query_starts: Ints,
        kv_lengths: Ints,
        output_rows: Ints,
        indices: Sequence[tuple[Ints, Ints]],
    ) -> DeviceArray:
        size = next((size for size in self._graph_tokens if size >= len(tokens)), None)
        if size is None:
            arguments = self._upload([tokens, positions, query_starts, kv_lengths, output_rows], indices)
            return DeviceArray(self.device, self._step(*arguments))

        # Each spare token is a sequence of its own on the scratch page and state, and any further sequences are empty.
        starts = np.minimum(np.arange(size + 1, dtype=np.int32) + (len(tokens) - len(kv_lengths)), size)
        starts[: len(query_starts)] = query_starts
        arrays = [_pad(tokens, size), _pad(positions, size), starts, _pad(kv_lengths, size, 1), _pad(output_rows, size)]
        padded = [(_pad(slots, size), _pad_table(table, size)) for slots, table in indices[: self._paged_groups]]
        states = [(_pad(reads, size), _pad(writes, size)) for reads, writes in indices[self._paged_groups :]]
        arguments, key = self._upload(arrays, padded + states), (size, *(table.shape[1] for _, table in padded))
        if recorded := self._graphs.get(key):
            recorded.graph.launch()
        else:
            # Running comes first, because it loads the kernels, which a recording may not do.
            hidden = DeviceArray(self.device, self._step(*arguments))
            recorded = self._graphs[key] = _Recorded(self.device.record(lambda: self._step(*arguments)), hidden)
        return recorded.hidden[: len(output_rows)]

    def head(self, hidden: DeviceArray) -> DeviceLogits:
        if hidden.start:
            rows, hidden = hidden, self._head_input[: len(hidden)]
            hidden.write(rows)
        logits = DeviceArray(self.device, self._head(hidden.tensor, self._weights))

        def summarize(ranks: int, vocabulary: int) -> Ints:
            wanted = self._inputs[0](np.array([ranks, vocabulary], np.int32))
            return DeviceArray(self.device, self._summarize(logits.tensor, wanted)).read()

        return DeviceLogits(logits, summarize, self._limits.top_k)

    def exp(self, values: Floats) -> Floats:
        """On the CPU, where the sampler is."""
        result = np.empty_like(values)
        if len(values):
            self._exp(values, result)
        return result

    def copy_pages(self, group: int, sources: Ints, destinations: Ints) -> None:
        self._copy_pages[group](self.pools[group].tensor, self._inputs[0](sources), self._inputs[1](destinations))

    def rotate_keys(self, group: int, slots: Ints, distance: int) -> None:
        shift = np.array([distance], np.int32)
        self._rotate_keys[group](self.pools[group].tensor, self._inputs[0](slots), self._inputs[1](shift))

    @contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        """Add up the seconds that each kernel takes, launched alone and waited for."""
        sizes, self._graph_tokens = self._graph_tokens, []
        try:
            with self._library.profile(self.device.wait) as seconds:
                yield seconds
        finally:
            self._graph_tokens = sizes

    def _function(self, name: str) -> Callable[..., Any]:
        function, workspace = self._library.function(name), self._library.function(f"{name}_workspace")()
        return lambda *arguments: function(*arguments, workspace)

    def _upload(self, arrays: Sequence[Ints], indices: Sequence[tuple[Ints, Ints]]) -> list[Any]:
        """Return the arguments of a step."""
        arguments = [place(values) for place, values in zip(self._inputs, arrays, strict=True)]
        for pool, (slot_place, table_place), (slots, table) in zip(self.pools, self._indices, indices, strict=True):
            arguments += [pool.tensor, slot_place(slots), table_place(table)]
        return [*arguments, self._weights]


def read_bandwidth(library: NativeLibrary, device: Device, size: int = 1 << 30, repeats: int = 8) -> float:
    """Return the most bytes a second that the device reads, by default from more memory than any GPU caches."""
    scan, data = library.kernel("read_memory"), device.allocate((size >> 16, 1 << 16), "uint8")
    sums, seconds = device.allocate((len(data), 16), "int32"), []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(repeats):
            scan(data.tensor, sums.tensor)
        device.wait()
        seconds.append(time.perf_counter() - start)
    return repeats * size / min(seconds)


def _pad(values: Ints, size: int, fill: int = 0) -> Ints:
    return values if len(values) == size else np.concatenate([values, np.full(size - len(values), fill, np.int32)])


def _padded_width(pages: int) -> int:
    return max(1 << (pages - 1).bit_length(), NARROWEST_TABLE)


def _pad_table(table: Ints, size: int) -> Ints:
    """A graph fixes the width too, so it grows by doubling."""
    padded = np.zeros((size, _padded_width(table.shape[1])), np.int32)
    padded[: len(table), : table.shape[1]] = table
    return padded
