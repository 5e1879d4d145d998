"""Pooling: the step from a text encoder's rows, one a token, to one vector."""

import math

import numpy as np
from numpy.typing import NDArray

from precast.runtime.bundle.manifest import Pooling, TextEncoder

Vector = NDArray[np.float32]


def pool(rows: NDArray[np.float64], encoder: TextEncoder) -> Vector:
    vector = np.concatenate([_pool(rows, mode) for mode in encoder.pooling] or [rows[0]])
    if encoder.normalize:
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
