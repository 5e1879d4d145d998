"""An image encoder on a GPU. Its weights go to the device with the first image, and its memory is taken as needed."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import tvm_ffi

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.device.arrays import Floats
from precast.runtime.device.gpu.device import Device, DeviceArray
from precast.runtime.device.library import NativeLibrary, first_result


class GpuTower:
    def __init__(self, bundle: Bundle, library: NativeLibrary, device: Device, weights: list[Any]) -> None:
        """`weights` has every tensor of the bundle, with anything in place of the tower's."""
        self._encoder, self._text_weights = bundle.manifest.components.image_encoder, weights
        self._bundle, self._library, self._device = bundle, library, device
        self._places: dict[str, DeviceArray] = {}

    @cached_property
    def _weights(self) -> Any:
        held = zip(self._bundle.manifest.tensors, self._bundle.weights(), self._text_weights, strict=True)
        return tvm_ffi.convert(
            [self._device.upload(own).tensor if each.for_images else text for each, own, text in held]
        )

    def pool(self, pages: int) -> DeviceArray:
        assert self._encoder
        return self._room("pool", (pages, self._encoder.page_bytes), "uint8")

    def encode(self, function: str, inputs: Mapping[str, Any]) -> Floats:
        assert self._encoder
        arguments = [self.place(name, inputs[name]).tensor for name in self._encoder.functions[function]]
        # Stages of one shape get the same workspace back from TVM's pool.
        workspace = self._library.function(f"{function}_workspace")()
        result = self._library.function(function)(*arguments, self._weights, workspace)
        return DeviceArray(self._device, first_result(result)).read()

    def place(self, name: str, values: Any) -> DeviceArray:
        """Copy an input to memory of its own."""
        if not isinstance(values, np.ndarray):
            assert isinstance(values, DeviceArray)
            return values
        place = self._room(name, values.shape, values.dtype.name)
        place.write(values)
        return place

    def _room(self, name: str, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        """A device frees nothing while it is open, so each name reuses its memory, which at least doubles to grow."""
        size, held = math.prod(shape), len(self._places.get(name, ()))
        if held < size:
            self._places[name] = self._device.allocate((max(size, 2 * held),), dtype)
        return self._places[name].view(shape)
