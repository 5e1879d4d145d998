"""Packing weights into the layouts of `formats.py`. Any host writes the same bytes."""

from functools import cache
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import Codes
from precast.compiler.codegen.jit import load_kernels
from precast.compiler.formats import FLOAT_TYPES, GROUP, Q4, Q8, ROW_MULTIPLE, TILE_ROWS, Packing, round_up
from precast.compiler.kernels.cpu.q4_search import q4_search
from precast.compiler.weights.quantization.packing import pack
from precast.runtime.bundle.manifest import TensorFormat
from precast.runtime.device.library import NativeLibrary

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

LARGEST_WEIGHT = float(np.finfo(np.float16).max) * 127
"""What a quantized weight can reach, with scales in f16."""


def encode_vector(values: NDArray[Any]) -> Bytes:
    return np.pad(values.astype(np.float32), (0, -len(values) % GROUP)).view(np.uint8)


def encode_matrix(values: NDArray[Any], format: TensorFormat, importance: Floats | None = None) -> Bytes:
    """Pack rows of a matrix. Pieces of a multiple of 32 rows can be packed apart and joined.

    `importance` weighs the error of each column, in the formats that search.
    """
    packing = Packing(format, *values.shape)
    if format == Q8:
        return pack(_round_to_8_bits(_padded(values, "float32")))
    tiles = as_tiles(values, FLOAT_TYPES.get(format, "float32"))
    if format != Q4:
        assert not packing.quantized, "the other integer formats are repacked, or fitted"
        return tiles.reshape(-1).view(np.uint8)
    packed = np.zeros((packing.tiles, packing.tile_bytes), np.uint8)
    _searcher(round_up(packing.groups, 1024)).kernel("search")(tiles, _column_weights(packing, importance), packed)
    return packed.reshape(-1)


def _padded(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    rows, columns = values.shape
    padded = np.zeros((round_up(rows, ROW_MULTIPLE), round_up(columns, GROUP)), dtype)
    padded[:rows, :columns] = values
    return padded


def as_tiles(values: NDArray[Any], dtype: str = "float32") -> NDArray[Any]:
    """Return [tile, group, 32 columns, 16 rows]."""
    padded = _padded(values, dtype)
    return np.ascontiguousarray(padded.reshape(len(padded) // TILE_ROWS, TILE_ROWS, -1, GROUP).transpose(0, 2, 3, 1))


def _largest(rows: Floats, group: int) -> Floats:
    """Return the largest magnitude in each group. Halving is several times faster than NumPy's own reduction."""
    largest = np.abs(rows).reshape(-1)
    while largest.size > rows.size // group:
        largest = np.maximum(largest[0::2], largest[1::2])
    return largest.reshape(len(rows), -1)


def _round(rows: Floats, scales: NDArray[Any], limit: int) -> NDArray[np.int8]:
    """Divide equal groups of each row by their scales, and round them to within `limit`."""
    codes = rows.reshape(*scales.shape, -1) / np.where(scales > 0, scales, np.inf).astype(np.float32)[..., None]
    return np.clip(np.rint(codes, out=codes), -limit, limit, out=codes).astype(np.int8).reshape(rows.shape)


def _round_to_8_bits(rows: Floats) -> Codes:
    scales = (_largest(rows, GROUP) / np.float32(127)).astype(np.float16)
    return Codes(Q8, _round(rows, scales, 127), [scales], [])


def _column_weights(packing: Packing, importance: Floats | None) -> Floats:
    """Scale each group's importance to at most 1, and keep a floor, since a column unused so far may matter later."""
    weights = np.zeros((packing.groups, GROUP), np.float32)
    real = weights.reshape(-1)[: packing.columns]
    real[:] = 1 if importance is None else importance
    weights /= np.maximum(weights.max(axis=1, keepdims=True), np.float32(1e-30))
    np.maximum(real, np.float32(1e-4), out=real)
    return weights


@cache
def _searcher(max_groups: int) -> NativeLibrary:
    return load_kernels({"search": q4_search(max_groups)})
