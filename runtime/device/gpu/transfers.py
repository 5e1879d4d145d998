"""Copies between the host and a GPU that leave the host free meanwhile, where the device allows it.

On CUDA they go through pinned memory, since a copy from or to any other may wait for all queued work. TVM's Metal
runtime submits no work until the host waits for it, so there the two never overlap.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.runtime.device.gpu.cuda import Pinned
from precast.runtime.device.gpu.device import Device, DeviceArray

_ALIGNMENT = 64
"""Of the arguments of a kernel."""
_SENDS_AHEAD = 3
_MOST_PLANS = 256

_Layout = tuple[tuple[str, tuple[int, ...], np.dtype[Any]], ...]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True, slots=True)
class _Plan:
    """Where arrays of some shapes lie in the packed copy, and where a kernel finds them."""

    starts: list[int]
    packed: DeviceArray
    places: dict[str, DeviceArray]
    moves: list[tuple[DeviceArray, DeviceArray]]


class Inputs:
    """A fixed place on the device for the arguments of a function, which arrive in one copy."""

    def __init__(self, device: Device, capacities: Mapping[str, int]) -> None:
        """`capacities` has the most bytes of each argument."""
        self._capacities = capacities
        size = sum(map(_aligned, capacities.values()))
        self._packed = device.allocate((size,), "uint8")
        self._pinned: deque[Pinned] = deque()
        self._own: dict[str, DeviceArray] = {}
        if device.kind == "cuda":
            self._pinned.extend(device.pin(size) for _ in range(_SENDS_AHEAD))
        else:
            # A Metal kernel takes only a whole buffer, so the device moves each argument to one of its own.
            self._own = {name: device.allocate((_aligned(most),), "uint8") for name, most in capacities.items()}
        self._plans: dict[_Layout, _Plan] = {}

    def send(self, arrays: Mapping[str, NDArray[Any]]) -> dict[str, DeviceArray]:
        """Queue the copy. Arrays of the same names, shapes and types arrive at the same addresses."""
        layout = tuple((name, each.shape, each.dtype) for name, each in arrays.items())
        plan = self._plans.get(layout) or self._plan(layout)
        if self._pinned:
            self._pinned.rotate()
            self._pinned[0].wait()
        staged = self._pinned[0].bytes[: len(plan.packed)] if self._pinned else np.empty(len(plan.packed), np.uint8)
        for start, values in zip(plan.starts, arrays.values(), strict=True):
            np.ndarray(values.shape, values.dtype, staged, start)[...] = values
        plan.packed.write(staged)
        if self._pinned:
            self._pinned[0].mark()
        for source, destination in plan.moves:
            destination.write(source)
        return plan.places

    def _plan(self, layout: _Layout) -> _Plan:
        starts, places, moves, end = [], {}, [], 0
        for name, shape, dtype in layout:
            if (size := math.prod(shape) * dtype.itemsize) > self._capacities[name]:
                raise IndexError(f"The input {name} has {size} bytes, and room for {self._capacities[name]}.")
            part = self._packed.view(shape, end, dtype.name)
            places[name] = self._own[name].view(shape, 0, dtype.name) if self._own else part.as_argument()
            if self._own and size:
                moves.append((part, places[name]))
            starts.append(end)
            end += _aligned(size)
        if len(self._plans) == _MOST_PLANS:
            self._plans.clear()
        return self._plans.setdefault(layout, _Plan(starts, self._packed[:end], places, moves))


def fetch(array: DeviceArray) -> Callable[[], NDArray[Any]]:
    """Queue a copy to the host, and return a function that gives it, and waits for no work that was queued later."""
    device = array.device
    if device.kind != "cuda":
        values = array.read()
        return lambda: values
    size = 1 << (array.nbytes - 1).bit_length()
    spare = device.spare_pinned[size]
    pinned = spare.pop() if spare else device.pin(size)
    landing: NDArray[Any] = np.ndarray(array.shape, array.dtype, pinned.bytes)
    array.copy_to(landing)
    pinned.mark()

    @cache
    def result() -> NDArray[Any]:
        pinned.wait()
        values = landing.copy()
        spare.append(pinned)
        return values

    return result
