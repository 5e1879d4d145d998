"""The layouts of `formats.py` read back in plain NumPy: the oracle for encoders and kernels."""

import gguf
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from precast.compiler.formats import FLOAT_TYPES, GROUP, STEPS, TILE_ROWS, Packing

TABLES = {
    "iq4": np.float32(gguf.quants.IQ4_NL.kvalues),
    "e2m1": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    "n2": np.float32([-9, -3, 1, 6]) / 8,
    "n3": np.float32([-44, -29, -19, -9, 1, 11, 21, 36]) / 32,
    "n4": np.float32([-64, -50, -38, -30, -23, -17, -11, -5, 1, 7, 13, 19, 26, 33, 41, 52]) / 64,
}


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


def _decode_integers(headers, blocks, packing):
    """Return [block, column, row]."""
    format, count = packing.format, len(blocks)
    lines = blocks[:, packing.block_header :].reshape(count, -1, TILE_ROWS, 4).swapaxes(2, 3)
    header = np.ascontiguousarray(blocks[:, : packing.block_header])
    header_bits = np.unpackbits(header.reshape(count, header.shape[1] // TILE_ROWS, TILE_ROWS), 1, bitorder="little")
    if packing.grid:
        values, header_bits = _grid_values(lines, header_bits, packing)
    else:
        codes = _codes(lines, format.bits).reshape(count, GROUP, TILE_ROWS)
        zero = 0 if format.minimum or format.bits == 8 else 2 ** (format.bits - 1)
        values = TABLES[format.codebook][codes] if format.codebook else codes.astype(np.float32) - zero

    if format.levels == "nibble":
        levels = _numbers(header_bits[:, : 4 * packing.levels], 4).astype(np.float32)
        levels = 2 * levels + 1 if packing.grid else levels
    else:
        stored = {"e8m0": "float8_e8m0fnu", "e4m3": "float8_e4m3fn"}.get(format.levels, packing.level_type)
        levels = header.view(stored).reshape(count, -1, TILE_ROWS).astype(np.float32)
        levels /= 256 if format.levels == "e4m3" else 1
    if packing.tile_header:
        levels *= headers.view(np.float16).reshape(count, -1, TILE_ROWS).repeat(packing.parts, axis=1)
    levels = levels.repeat(format.group_size, axis=1)
    return levels[:, :GROUP] * values - (levels[:, GROUP:] if format.minimum else 0)


def _codes(lines, bits):
    if bits == 8:
        return lines.view(np.int8)
    low = 4 if bits >= 4 else 2

    def fields(first, width):
        places = (divmod(step * width, 8) for step in range(STEPS))
        return np.stack([lines[:, first + line] >> shift & 2**width - 1 for line, shift in places], axis=1)

    return fields(0, low) | (fields(low, bits - low) << low if bits > low else 0)


def _numbers(bits, width):
    """Read [block, bit, row] as numbers of `width` bits."""
    return (bits.reshape(len(bits), -1, width, TILE_ROWS) << np.arange(width)[:, None]).sum(axis=2)


def _grid_values(lines, header_bits, packing):
    grid, count = packing.grid, len(lines)
    # [block, column of a step, step of a pair, pair from the last, row]
    signs = np.unpackbits(lines[:, -1], axis=1, bitorder="little").reshape(count, 4, 2, 4, TILE_ROWS)
    if grid.even_signs:
        parity = signs.sum(axis=(1, 2), dtype=np.uint8) & 1
        signs[:, 0, 0] ^= parity
        header_bits = np.concatenate([parity, header_bits], axis=1)
    signs = signs[:, :, :, ::-1].transpose(0, 3, 2, 1, 4).reshape(count, GROUP, TILE_ROWS)
    indices = lines[:, :-1].reshape(count, grid.runs, TILE_ROWS).astype(int)
    if width := grid.index_bits - 8:
        indices |= _numbers(header_bits[:, 4 * packing.levels :][:, : width * grid.runs], width) << 8
    source = getattr(gguf.quants, grid.name)
    source.init_grid()
    magnitudes = source.grid[0, 0][indices].swapaxes(2, 3).reshape(count, GROUP, TILE_ROWS)
    return np.where(signs, -magnitudes, magnitudes) * np.float32(packing.codebook.unit), header_bits


def rotate(rows):
    """Multiply each whole 32 columns by Sylvester's Hadamard matrix, which is its own inverse when so scaled."""
    hadamard, whole = np.ones((1, 1)), rows.shape[-1] // 32 * 32
    for _ in range(5):
        hadamard = np.kron([[1, 1], [1, -1]], hadamard) / 2**0.5
    return np.concatenate([rows[..., :whole] @ np.kron(np.eye(whole // 32), hadamard), rows[..., whole:]], axis=-1)
