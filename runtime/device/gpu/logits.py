"""Logits that stay on the device. `compiler/kernels/gpu/logits.py` gives the layout of the summaries that leave it."""

from collections.abc import Callable

import numpy as np

from precast.runtime.device.arrays import Floats, Ints
from precast.runtime.device.gpu.device import DeviceArray
from precast.runtime.device.logits import Reporter
from precast.runtime.request import Logprob

_LARGEST, _LOGARITHM, _BROKEN, _HEADER = 0, 2, 3, 4


class DeviceLogits:
    def __init__(self, logits: DeviceArray, summarize: Callable[[int, int], Ints], top_k: int) -> None:
        self._logits, self._summarize, self._top_k = logits, summarize, top_k
        self._ranks, self._vocabulary, self._summaries = 0, 0, np.empty(0, np.int32)

    def __len__(self) -> int:
        return len(self._logits)

    def read(self) -> Floats:
        return self._logits.read()

    def row(self, index: int, vocabulary: int, ranks: int) -> "DeviceRow":
        """All rows are summarized at once, and again only if one needs more ranks than those before it."""
        ranks = max(min(ranks, self._top_k, vocabulary), 1)
        if ranks > self._ranks or vocabulary != self._vocabulary:
            self._ranks, self._vocabulary, self._summaries = ranks, vocabulary, self._summarize(ranks, vocabulary)
        return DeviceRow(self._logits, index, vocabulary, self._summaries[index], ranks)


class DeviceRow:
    def __init__(self, logits: DeviceArray, index: int, vocabulary: int, summary: Ints, ranks: int) -> None:
        self._logits, self._start, self._vocabulary = logits, index * logits.shape[1], vocabulary
        self._header = summary[:_HEADER].view(np.float32)
        ids, top_logits = summary[_HEADER:].reshape(2, -1)[:, :ranks]
        self._ids, self._top_logits = ids, top_logits.view(np.float32)
        self.finite, self.best = not summary[_BROKEN], int(ids[0])

    def reporter(self) -> Reporter:
        return self._report

    def shortlist(self, top_k: int) -> tuple[Ints | None, Floats, int]:
        if not 0 < top_k <= len(self._ids):
            return None, self._read(0, self._vocabulary), self.best
        order = np.argsort(self._ids[:top_k])
        return self._ids[order], self._top_logits[order], int(order.argmin())

    def _report(self, token: int, alternatives: int | None) -> Logprob:
        def normalized(logits: Floats) -> list[float]:
            return list((logits - self._header[_LARGEST] - self._header[_LOGARITHM]).tolist())

        known = self._top_logits[self._ids == token]
        (value,) = normalized(known if len(known) else self._read(token, 1))
        top = slice(alternatives or 0)
        return Logprob(value, tuple(zip(self._ids[top].tolist(), normalized(self._top_logits[top]), strict=True)))

    def _read(self, first: int, count: int) -> Floats:
        return self._logits.view((count,), self._start + first).read()
