"""The arrays that programs take and return."""

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

INT32 = np.dtype(np.int32)
"""Quicker to pass to NumPy than the scalar type."""
