"""Arranging codes and scales into the integer layouts of `formats.py`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import Codes
from precast.compiler.formats import STEPS, TILE_ROWS, Grid, Packing

Words = NDArray[np.uint32]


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

    fields = _fields(quantized, packing)
    blocks = np.concatenate([across_rows(field, packing.groups) for field in fields if field.size], axis=2)
    headers = [across_rows(factors, spans) for factors in quantized.factors]
    tiles = np.concatenate([*headers, blocks.reshape(packing.tiles, spans, -1)], axis=2).reshape(packing.tiles, -1)
    return np.pad(tiles, ((0, 0), (0, packing.tile_bytes - tiles.shape[1]))).reshape(-1)


def _fields(quantized: Codes, packing: Packing) -> list[NDArray[Any]]:
    """Return the arrays that a block is made of, each [row, block, ...]."""
    blocks = (packing.rows, packing.groups, -1)
    codes, levels = np.ascontiguousarray(quantized.codes).reshape(blocks), quantized.levels
    if packing.level_type != "nibble":
        return [*levels, _lines(codes, packing)]
    header = _joined(np.concatenate([each.reshape(blocks) for each in levels], axis=2), 4)
    if grid := packing.grid:
        header, lines = _grid_lines(codes, grid, header, 4 * packing.levels)
    else:
        lines = _lines(codes, packing)
    return [header[..., None].view(np.uint8)[..., : packing.block_header // TILE_ROWS], lines]


def _joined(fields: NDArray[Any], width: int) -> Words:
    """Join the last axis into one word, from its lowest bits up."""
    shifts = np.arange(fields.shape[-1], dtype=np.uint32) * width
    return np.asarray((fields.astype(np.uint32) << shifts).sum(axis=-1, dtype=np.uint32))


def _lines(codes: NDArray[Any], packing: Packing) -> Words:
    """Return [row, block, line]: the four bytes that a row has in each line of a block."""
    steps, bits, low = codes.view(np.uint32), packing.format.bits, packing.low_bits
    if bits == 8:
        return steps
    lines = np.zeros((*steps.shape[:2], bits), np.uint32)
    for first, width in ((0, low), (low, bits - low)):
        for step in range(STEPS if width else 0):
            line, shift = divmod(step * width, 8)
            lines[..., first + line] |= (steps[..., step] >> first & 0x01010101 * (2**width - 1)) << shift
    return lines


def _grid_lines(codes: NDArray[Any], grid: Grid, header: NDArray[Any], header_bits: int) -> tuple[Words, Words]:
    """Return the whole header and the lines. A column's code is twice the index of its run, plus 1 for a minus sign."""
    indices = codes[..., :: grid.columns] >> 1
    header = header | _joined(indices >> 8, grid.index_bits - 8) << header_bits
    # From [pair of steps, step, column] to [column, step, pair from the last].
    signs = (codes & 1).astype(np.uint8).reshape(*codes.shape[:2], 4, 2, 4)[:, :, ::-1].transpose(0, 1, 4, 3, 2)
    words = np.packbits(signs.reshape(codes.shape), axis=-1, bitorder="little").view(np.uint32)
    if grid.even_signs:
        words, header = words ^ (header & 15)[..., None], header >> 4
    return header, np.concatenate([indices.astype(np.uint8).view(np.uint32), words], axis=2)
