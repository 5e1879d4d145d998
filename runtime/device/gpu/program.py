"""A bundle's library on a GPU. Weights, pools, hidden states and logits stay there, but for what a split leaves."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm_ffi

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.manifest import ON_CPU
from precast.runtime.device.arrays import Bytes, Ints
from precast.runtime.device.cpu import reserve
from precast.runtime.device.gpu.cuda import Graph
from precast.runtime.device.gpu.device import Device, DeviceArray
from precast.runtime.device.gpu.logits import DeviceLogits
from precast.runtime.device.gpu.tower import GpuTower
from precast.runtime.device.gpu.transfers import Inputs, fetch
from precast.runtime.device.library import Call, NativeLibrary, as_tensor
from precast.runtime.device.orders import most_words

GRAPH_TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
"""A step of up to this many tokens is padded to the next of these sizes, and replayed from a CUDA graph."""
NARROWEST_TABLE = 64


class GpuProgram:
    """A `Program` that takes all of its memory when it is made, but for what images need."""

    def __init__(self, bundle: Bundle, pages: Sequence[int], threads: int, device: Device) -> None:
        decoder, self.device = bundle.manifest.decoder, device
        self._limits = limits = decoder.limits
        self._parameters = decoder.functions["step"]
        groups = decoder.cache_groups
        shifting = [index for index, group in enumerate(groups) if group.can_shift]
        self._library = NativeLibrary(bundle.library_path(), threads, device.handle)
        try:
            self._step, self._head, self._sample, self._summarize = map(
                self._function, ("step", "head", "sample", "summarize")
            )
            names = [f"{name}{group}" for name in ("copy_pages", "rotate_keys") for group in shifting]
            self._edits = {name: self._function(name) for name in names}
        except RuntimeError as error:
            raise device.refuse("has no room to work in", error) from None
        weights = [
            as_tensor(weight)
            if bundle.manifest.left_on_cpu(tensor)
            else device.upload(weight[:1] if tensor.for_images else weight).tensor
            for tensor, weight in zip(bundle.manifest.tensors, bundle.weights(), strict=True)
        ]
        self._weights, self._tower = tvm_ffi.convert(weights), GpuTower(bundle, self._library, device, weights)
        self.image_pool, self.encode = self._tower.pool, self._tower.encode
        self.pools: list[Bytes | DeviceArray] = [
            reserve(count, group.page_bytes)
            if decoder.split.layers_left(group)
            else device.allocate((count, group.page_bytes), "uint8")
            for count, group in zip(pages, groups, strict=True)
        ]
        self._pools = {
            f"pool{group}": pool.tensor if isinstance(pool, DeviceArray) else as_tensor(pool)
            for group, pool in enumerate(self.pools)
        }
        self._uses_cpu = any(name.startswith(ON_CPU) for name in self._parameters)
        self._pools |= {ON_CPU + name: as_tensor(values) for name, values in bundle.constants().items()}
        self._pools |= {name: device.upload(values).tensor for name, values in bundle.constants().items()}
        if encoder := bundle.manifest.components.image_encoder:
            self._pools["media"] = device.upload(np.zeros((1, len(encoder.outputs) * decoder.hidden_size), "f4")).tensor
        table_size = limits.step_sequences * _padded_width(math.ceil(limits.context / groups[0].page_tokens))
        row_bytes = 4 * (3 if "coordinates" in self._parameters else 1) * (limits.step_tokens + 1)
        names = [name for name in self._parameters if name not in self._pools and not name.startswith(ON_CPU)]
        orders = {"orders": 4 * most_words(limits.head_rows, decoder.vocab_size)}
        self._inputs = Inputs(
            device, {name: 4 * table_size if _is_table(name) else row_bytes for name in names} | orders
        )
        self._operands = Inputs(device, {"first": row_bytes, "second": row_bytes} | orders)
        """For the functions other than `step`."""
        self._orders: tuple[Ints | None, DeviceArray | None] = None, None
        """Those that came with the last step, and their place."""
        self._head_input = device.allocate((limits.head_rows, decoder.hidden_size), "float32")
        self._graphs: dict[Hashable, tuple[Graph, DeviceArray]] = {}
        sizes = [size for size in GRAPH_TOKENS if size <= min(limits.step_sequences, limits.step_tokens)]
        # A graph holds none of the CPU's work.
        self._graph_tokens = sizes if device.kind == "cuda" and not self._uses_cpu else []

    def step(self, inputs: Mapping[str, Ints]) -> DeviceArray:
        """Queue one copy and the launches, and return without waiting for them, unless the CPU has a part."""
        if self._uses_cpu:
            return self._step_on_both(inputs)
        size = next((size for size in self._graph_tokens if size >= len(inputs["token_ids"])), None)
        if size is None or len(inputs.get("media", ())) > 1:
            return DeviceArray(self.device, self._step(*self._upload(inputs)))

        padded = _pad_step(inputs, size)
        arguments, key = (
            self._upload(padded),
            tuple(values.shape for name, values in padded.items() if name != "orders"),
        )
        if key in self._graphs:
            graph, hidden = self._graphs[key]
            graph.launch()
        else:
            # Running comes first, because it loads the kernels, which a recording may not do.
            hidden = DeviceArray(self.device, self._step(*arguments))
            self._graphs[key] = self.device.record(lambda: self._step(*arguments)), hidden
        return hidden[: len(inputs["output_rows"])]

    def head(self, hidden: DeviceArray) -> DeviceLogits:
        if hidden.start:
            rows, hidden = hidden, self._head_input[: len(hidden)]
            hidden.write(rows)
        logits = DeviceArray(self.device, self._head(hidden.tensor, self._weights))

        def summarize(ranks: int, vocabulary: int) -> Ints:
            wanted = self._operands.send({"first": np.array([ranks, vocabulary], np.int32)})["first"].tensor
            return DeviceArray(self.device, self._summarize(logits.tensor, wanted)).read()

        return DeviceLogits(logits, summarize)

    def sample(self, logits: DeviceLogits, orders: Ints) -> Callable[[], Ints]:
        sent, place = self._orders
        if place is None or orders is not sent:
            place = self._operands.send({"orders": orders})["orders"]
        return fetch(DeviceArray(self.device, self._sample(logits.array.tensor, place.tensor)))

    def edit_pool(self, function: str, group: int, first: Ints, second: Ints) -> None:
        operands = [first, second]
        if isinstance(self.pools[group], DeviceArray):
            operands = [each.tensor for each in self._operands.send({"first": first, "second": second}).values()]
        self._edits[f"{function}{group}"](self._pools[f"pool{group}"], *operands)

    def read_page(self, group: int, page: int) -> Bytes:
        place = self.pools[group][page : page + 1]
        return (place.read() if isinstance(place, DeviceArray) else place.copy()).ravel()

    def write_page(self, group: int, page: int, data: Bytes) -> None:
        place = self.pools[group][page : page + 1]
        if isinstance(place, DeviceArray):
            place.write(data[None])
            # For the reason that `Device.upload` does.
            self.device.wait()
        else:
            place[0] = data

    @contextmanager
    def profile(self) -> Iterator[dict[str, list[Call]]]:
        """Time each call of each kernel, launched alone and waited for."""
        sizes, self._graph_tokens = self._graph_tokens, []
        try:
            with self._library.profile(self.device.wait) as calls:
                yield calls
        finally:
            self._graph_tokens = sizes

    def _function(self, name: str) -> Callable[..., Any]:
        function, workspace = self._library.function(name), self._library.function(f"{name}_workspace")()
        return lambda *arguments: function(*arguments, workspace)

    def _step_on_both(self, inputs: Mapping[str, Ints]) -> DeviceArray:
        if self.device.kind == "cuda":
            return DeviceArray(self.device, self._step(*self._upload(inputs)))
        # The step's own copies take staging buffers that `Device` cannot count.
        self.device.wait()
        hidden = self._step(*self._upload(inputs))
        self.device.wait()
        return DeviceArray(self.device, hidden)

    def _upload(self, inputs: Mapping[str, Ints]) -> list[Any]:
        """Return the arguments of a step. Any orders come last, so their size moves no other input."""
        places = self._inputs.send({name: values for name, values in inputs.items() if name != "media"})
        if len(inputs.get("media", ())) > 1:
            places["media"] = self._tower.place("media", inputs["media"])
        self._orders = inputs.get("orders"), places.get("orders")
        arguments = self._pools | {name: place.tensor for name, place in places.items()}
        if self._uses_cpu:
            arguments |= {ON_CPU + name: values for name, values in inputs.items()}
        return [*(arguments[name] for name in self._parameters), self._weights]


def _is_table(name: str) -> bool:
    return name.startswith("page_table")


def _pad_step(inputs: Mapping[str, Ints], size: int) -> dict[str, Ints]:
    """Fill a step up to `size` tokens and sequences, with zeros but for the bounds of the sequences.

    Each spare token is a sequence of its own on the scratch page and state, and any further sequences are empty.
    """
    bounds, lengths = inputs["query_starts"], inputs["kv_lengths"]
    starts = np.minimum(np.arange(size + 1, dtype=np.int32) + (len(inputs["token_ids"]) - len(lengths)), size)
    starts[: len(bounds)] = bounds
    padded = {"query_starts": starts, "kv_lengths": _pad(lengths, size, 1)}
    for name, values in inputs.items():
        if name in ("orders", "media"):
            padded[name] = values
        elif name == "visible":
            padded[name] = _pad(values, size, 1)
        elif name not in padded:
            padded[name] = _pad_table(values, size) if _is_table(name) else _pad(values, size)
    return padded


def _pad(values: Ints, size: int, fill: int = 0) -> Ints:
    if len(values) == size:
        return values
    return np.concatenate([values, np.full((size - len(values), *values.shape[1:]), fill, np.int32)])


def _padded_width(pages: int) -> int:
    return max(1 << (pages - 1).bit_length(), NARROWEST_TABLE)


def _pad_table(table: Ints, size: int) -> Ints:
    """A graph fixes the width too, so it grows by doubling."""
    padded = np.zeros((size, _padded_width(table.shape[1])), np.int32)
    padded[: len(table), : table.shape[1]] = table
    return padded
