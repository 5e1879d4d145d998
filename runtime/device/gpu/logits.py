"""Logits that stay on the device. `compiler/kernels/gpu/logits.py` gives the layout of the summaries that leave it."""

from collections.abc import Callable

import numpy as np

from precast.runtime.device.arrays import Floats, Ints
from precast.runtime.device.gpu.device import DeviceArray
from precast.runtime.request import Logprob

_LARGEST, _LOGARITHM, _HEADER = 0, 2, 3


class DeviceLogits:
    def __init__(self, array: DeviceArray, summarize: Callable[[int, int], Ints]) -> None:
        self.array, self._summarize = array, summarize
        self._ranks, self._summaries = -1, np.empty(0, np.int32)

    def __len__(self) -> int:
        return len(self.array)

    def read(self) -> Floats:
        return self.array.read()

    def logprob(self, row: int, pick: Ints, alternatives: int, vocabulary: int) -> Logprob:
        """All rows are summarized at once, and again only if one needs more ranks than those before it."""
        if alternatives > self._ranks:
            self._ranks, self._summaries = alternatives, self._summarize(alternatives, vocabulary)
        summary = self._summaries[row]
        header, (ids, top) = summary[:_HEADER].view(np.float32), summary[_HEADER:].reshape(2, -1)[:, :alternatives]
        logits = np.append(pick[1], top).view(np.float32)
        value, *others = (logits - header[_LARGEST] - header[_LOGARITHM]).tolist()
        return Logprob(value, tuple(zip(ids.tolist(), others, strict=True)))
