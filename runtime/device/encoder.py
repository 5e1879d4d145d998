"""An encoder's compiled function, on the CPU or a GPU."""

from collections.abc import Mapping

import numpy as np
import tvm_ffi

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import ALIGNMENT
from precast.runtime.device.arrays import Floats, Ints
from precast.runtime.device.gpu.device import Device, DeviceArray
from precast.runtime.device.gpu.transfers import Inputs
from precast.runtime.device.library import NativeLibrary, as_tensor


class CpuEncoder:
    """Runs T tokens of S whole sequences, and returns a new array with a row for each. Nothing here checks an index.

    `inputs` has `token_ids[T]`, `token_types[T]`, `starts[S + 1]` and `pool_starts[S]`, the first row of each that
    is pooled. Calls come from one thread at a time.
    """

    def __init__(self, bundle: Bundle, threads: int) -> None:
        encoder = bundle.manifest.text_encoder
        self.library = NativeLibrary(bundle.library_path(), threads)
        self._encode = self.library.function("encode")
        self._weights = tvm_ffi.convert([as_tensor(weight) for weight in bundle.weights()])
        self._places = {name: _aligned(encoder.limits.step_tokens + 1) for name in encoder.functions["encode"]}

    def __call__(self, inputs: Mapping[str, Ints]) -> Floats:
        arguments = []
        for name, place in self._places.items():
            arguments.append(place[: len(inputs[name])])
            arguments[-1][:] = inputs[name]
        return np.array(np.from_dlpack(self._encode(*arguments, self._weights)))


def _aligned(count: int) -> Ints:
    """The kernels that TVM writes for an ONNX graph assume aligned inputs, which NumPy does not promise."""
    memory = np.empty(count + ALIGNMENT // 4, np.int32)
    return memory[-memory.ctypes.data % ALIGNMENT // 4 :]


class GpuEncoder:
    """Like `CpuEncoder`. It takes all of its memory when it is made."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        encoder, self._device = bundle.manifest.text_encoder, device
        self.library = NativeLibrary(bundle.library_path(), 1, device.handle)
        try:
            self._encode, self._workspace = self.library.function("encode"), self.library.function("encode_workspace")()
        except RuntimeError as error:
            raise device.refuse("has no room to work in", error) from None
        self._weights = tvm_ffi.convert([device.upload(weight).tensor for weight in bundle.weights()])
        self._names = encoder.functions["encode"]
        self._inputs = Inputs(device, dict.fromkeys(self._names, 4 * (encoder.limits.step_tokens + 1)))

    def __call__(self, inputs: Mapping[str, Ints]) -> Floats:
        places = self._inputs.send({name: inputs[name] for name in self._names})
        arguments = (places[name].tensor for name in self._names)
        return DeviceArray(self._device, self._encode(*arguments, self._weights, self._workspace)).read()
