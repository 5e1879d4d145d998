"""What an encoder's bundle says about the step from its graph's rows to one vector, and that step."""

import math
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

GRAPH = "graph.onnx"
ENCODER = "encoder.json"
"""A bundle that has this file is an encoder."""

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""By the names of sentence-transformers."""

Vector = NDArray[np.float32]


class Encoder(Struct, frozen=True):
    pooling: tuple[Pooling, ...]
    """The parts of a vector, in order. There are none where the graph pools by itself."""
    normalize: bool
    lowercase: bool

    def dimensions(self, width: int) -> int:
        return width * max(len(self.pooling), 1)

    def describe(self, width: int) -> str:
        pooling = f"{' and '.join(self.pooling)} pooling" if self.pooling else "pooled by the graph"
        return (
            f"{self.dimensions(width)} dimensions, {pooling}, {'unit length' if self.normalize else 'not normalized'}"
        )

    def vector(self, rows: NDArray[np.float64]) -> Vector:
        vector = np.concatenate([_pool(rows, mode) for mode in self.pooling] or [rows[0]])
        if self.normalize:
            # An exact sum, where the order of NumPy's may depend on the processor.
            vector /= max(math.sqrt(math.fsum((vector * vector).tolist())), 1e-12)
        return np.asarray(vector, np.float32)


def _pool(rows: NDArray[np.float64], mode: Pooling) -> NDArray[np.float64]:
    """NumPy adds whole rows one after another, so the order of these sums is fixed."""
    count = len(rows)
    match mode:
        case "cls":
            pooled = rows[0]
        case "lasttoken":
            pooled = rows[-1]
        case "max":
            pooled = rows.max(axis=0)
        case "mean":
            pooled = rows.sum(axis=0) / count
        case "mean_sqrt_len_tokens":
            pooled = rows.sum(axis=0) / math.sqrt(count)
        case "weightedmean":
            pooled = (rows * np.arange(1, count + 1)[:, None]).sum(axis=0) / (count * (count + 1) / 2)
    return np.asarray(pooled)
