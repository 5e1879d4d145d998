"""The layouts of `formats.py` read back in plain NumPy: the oracle for encoders and kernels."""

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

from precast.compiler.formats import FLOAT_TYPES, GROUP, STEPS, TILE_ROWS, Packing


def decode_matrix(packed: NDArray[np.uint8], packing: Packing) -> NDArray[np.float32]:
    tiles = packed.reshape(packing.tiles, packing.tile_bytes)
    spans = tiles[:, : packing.groups // packing.span * packing.span_bytes].reshape(-1, packing.span_bytes)
    blocks = spans[:, packing.tile_header :].reshape(-1, packing.block_bytes)
    if packing.quantized:
        values = _decode_integers(spans[:, : packing.tile_header].repeat(packing.span, axis=0), blocks, packing)
    else:
        values = blocks.view(FLOAT_TYPES[packing.format]).astype(np.float32)
    rows = values.reshape(packing.tiles, -1, TILE_ROWS).swapaxes(1, 2).reshape(packing.tiles * TILE_ROWS, -1)
    return np.array(rows[: packing.rows, : packing.columns], np.float32)


def _decode_integers(headers: NDArray[np.uint8], blocks: NDArray[np.uint8], packing: Packing) -> NDArray[np.float32]:
    """Return [block, column, row]."""
    format, count = packing.format, len(blocks)
    lines = blocks[:, packing.block_header :].reshape(count, -1, TILE_ROWS, 4).swapaxes(2, 3)
    steps = []
    for step in range(STEPS):
        if format.bits == 8:
            steps.append(lines[:, step].view(np.int8))
            continue
        line, shift = divmod(step * (format.bits - 4), 8)
        high = lines[:, 4 + line] >> shift & 2 ** (format.bits - 4) - 1 if format.bits > 4 else 0
        steps.append(lines[:, step // 2] >> 4 * (step % 2) & 15 | high << 4)
    codes = np.stack(steps, axis=1).reshape(count, GROUP, TILE_ROWS).astype(np.float32)

    levels = blocks[:, : packing.block_header].view(packing.scale_type).reshape(count, -1, TILE_ROWS).astype(np.float32)
    if packing.tile_header:
        levels *= headers.view(np.float16).reshape(count, -1, TILE_ROWS)
    scales = levels[:, : packing.parts].repeat(format.group_size, axis=1)
    if format.minimum:
        return scales * codes - levels[:, packing.parts :]
    return scales * (codes - np.float32(0 if format.bits == 8 else 2 ** (format.bits - 1)))
