"""GGML's block types: repacking those that a format of ours holds exactly, and choosing one for the rest."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler import formats
from precast.compiler.checkpoints.base import Codes
from precast.runtime.bundle.manifest import TensorFormat

Blocks = NDArray[np.uint8]
"""[row, block, byte]"""

Parts = tuple[NDArray[Any], list[NDArray[Any]], list[NDArray[Any]]]
"""Codes, levels and factors, as `Codes` holds them."""


def _half(blocks: Blocks, start: int) -> NDArray[np.float16]:
    return blocks[..., start : start + 2].view(np.float16)


def _fields(data: Blocks, run: int, width: int) -> Blocks:
    """Spread runs of bytes into their fields of `width` bits: a run's lowest fields first, then the next."""
    runs = data.reshape(*data.shape[:2], -1, 1, run)
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return (runs >> shifts & np.uint8(2**width - 1)).reshape(*data.shape[:2], -1)


def _q8_0(blocks: Blocks) -> Parts:
    return blocks[..., 2:], [_half(blocks, 0)], []


def _small_block(blocks: Blocks, bits: int, minimum: bool) -> Parts:
    codes = _fields(blocks[..., -16:], 16, 4)
    if bits == 5:
        codes |= np.unpackbits(blocks[..., -20:-16], axis=-1, bitorder="little") << 4
    # GGML adds this minimum, where we subtract.
    return codes, [_half(blocks, 0), *([-_half(blocks, 2)] if minimum else [])], []


def _superblock(blocks: Blocks, bits: int) -> Parts:
    codes = _fields(blocks[..., -128:], 32, 4)
    if bits == 5:
        codes |= _fields(blocks[..., 16:48], 32, 1) << 4
    # Of eight 6-bit levels, the last four have their low bits in a shared byte and their high bits atop the first four.
    scales, minimums, shared = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    levels = [
        np.concatenate([first & 63, low | first >> 6 << 4], axis=-1)
        for first, low in ((scales, shared & 15), (minimums, shared >> 4))
    ]
    return codes, levels, [_half(blocks, 0), _half(blocks, 2)]


def _q6_k(blocks: Blocks) -> Parts:
    codes = _fields(blocks[..., :128], 64, 4) | _fields(blocks[..., 128:192], 32, 2) << 4
    return codes, [blocks[..., 192:208]], [_half(blocks, 208)]


_TYPES: dict[str, tuple[TensorFormat, int, Callable[[Blocks], Parts]]] = {
    "Q8_0": (formats.Q8, 34, _q8_0),
    "Q4_0": (formats.Q4_0, 18, lambda blocks: _small_block(blocks, 4, minimum=False)),
    "Q4_1": (formats.Q4_1, 20, lambda blocks: _small_block(blocks, 4, minimum=True)),
    "Q5_0": (formats.Q5_0, 22, lambda blocks: _small_block(blocks, 5, minimum=False)),
    "Q5_1": (formats.Q5_1, 24, lambda blocks: _small_block(blocks, 5, minimum=True)),
    "Q4_K": (formats.Q4_K, 144, lambda blocks: _superblock(blocks, 4)),
    "Q5_K": (formats.Q5_K, 176, lambda blocks: _superblock(blocks, 5)),
    "Q6_K": (formats.Q6_K, 210, _q6_k),
}

EXACT_FORMATS = {name: format for name, (format, _, _) in _TYPES.items()}

_NARROW = ("Q2_K", "Q3_K", "TQ1_0", "TQ2_0", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
_UNEVEN_FOUR_BITS = ("IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4")


def nearest_format(type_name: str, columns: int) -> TensorFormat | None:
    """Return the exact format, or else the smallest one whose own error is small beside the type's."""
    if type_name in _NARROW:
        return formats.Q4
    if type_name in _UNEVEN_FOUR_BITS:
        return formats.Q8 if columns % formats.Q6_K.factor_columns else formats.Q6_K
    return EXACT_FORMATS.get(type_name)


def split_blocks(rows: NDArray[np.uint8], type_name: str) -> Codes:
    """Take raw blocks [rows, bytes of a row] apart."""
    format, block_bytes, split = _TYPES[type_name]
    return Codes(format, *split(rows.reshape(len(rows), -1, block_bytes)))
