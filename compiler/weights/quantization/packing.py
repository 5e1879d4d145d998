"""Arranging codes and scales into the integer layouts of `formats.py`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import Codes
from precast.compiler.formats import GROUP, STEPS, TILE_ROWS, Packing


def pack(quantized: Codes) -> NDArray[np.uint8]:
    """The columns must be padded already."""
    rows = len(quantized.codes)
    packing = Packing(quantized.format, rows, quantized.codes.size // rows)
    spans = packing.groups // packing.span

    def across_rows(array: NDArray[Any], units: int) -> NDArray[np.uint8]:
        """Turn [rows, units * n] into the bytes of [tile, unit, n, 16 rows]."""
        padded = np.pad(array.reshape(rows, -1), ((0, packing.tiles * TILE_ROWS - rows), (0, 0)))
        tiles = np.ascontiguousarray(padded.reshape(packing.tiles, TILE_ROWS, -1).swapaxes(1, 2))
        return tiles.view(np.uint8).reshape(packing.tiles, units, -1)

    fields = [*quantized.levels, _words(quantized.codes, quantized.format.bits)]
    blocks = np.concatenate([across_rows(field, packing.groups) for field in fields], axis=2)
    headers = [across_rows(factors, spans) for factors in quantized.factors]
    tiles = np.concatenate([*headers, blocks.reshape(packing.tiles, spans, -1)], axis=2).reshape(packing.tiles, -1)
    return np.pad(tiles, ((0, 0), (0, packing.tile_bytes - tiles.shape[1]))).reshape(-1)


def _words(codes: NDArray[Any], bits: int) -> NDArray[np.uint32]:
    """Return [row, block, line]: the four bytes that a row has in each line of a block."""
    steps = np.ascontiguousarray(codes).reshape(len(codes), -1, GROUP).view(np.uint32)
    if bits == 8:
        return steps
    low = steps & 0x0F0F0F0F
    lines = np.zeros((*steps.shape[:2], bits), np.uint32)
    lines[..., :4] = low[..., 0::2] | low[..., 1::2] << 4
    for step in range(STEPS if bits > 4 else 0):
        line, shift = divmod(step * (bits - 4), 8)
        lines[..., 4 + line] |= (steps[..., step] ^ low[..., step]) >> 4 << shift
    return lines
