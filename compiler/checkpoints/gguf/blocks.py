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


def _q2_k(blocks: Blocks) -> Parts:
    levels = blocks[..., :16]
    return _fields(blocks[..., 16:80], 32, 2), [levels & 15, levels >> 4], [_half(blocks, 80), _half(blocks, 82)]


def _six_bit_scales(low: Blocks, high: Blocks) -> NDArray[np.int8]:
    return np.asarray((low | high << 4).view(np.int8) - 32)


def _q3_k(blocks: Blocks) -> Parts:
    codes = _fields(blocks[..., 32:96], 32, 2) | _fields(blocks[..., :32], 32, 1) << 2
    scales = _six_bit_scales(_fields(blocks[..., 96:104], 8, 4), _fields(blocks[..., 104:108], 4, 2))
    return codes, [scales], [_half(blocks, 108)]


def _iq4_xs(blocks: Blocks) -> Parts:
    scales = _six_bit_scales(_fields(blocks[..., 4:8], 1, 4), _fields(blocks[..., 2:4], 1, 2))
    return _fields(blocks[..., 8:], 16, 4), [scales], [_half(blocks, 0)]


def _mxfp4(blocks: Blocks) -> Parts:
    return _fields(blocks[..., 1:], 16, 4), [blocks[..., :1]], []


def _nvfp4(blocks: Blocks) -> Parts:
    # GGML reads E4M3's NaN as zero. A factor of 256 leaves the scales as they are.
    scales = np.where(blocks[..., :4] == 0x7F, 0, blocks[..., :4] & 0x7F)
    return _fields(blocks[..., 4:], 8, 4), [scales], [np.full((len(blocks), 1), 256, np.float16)]


def _on_grid(blocks: Blocks, indices: NDArray[Any], signs: Blocks, scales: NDArray[Any]) -> Parts:
    """`signs` has a bit for each column."""
    bits = np.unpackbits(signs.reshape(*blocks.shape[:2], -1), axis=-1, bitorder="little")
    indices = indices.reshape(*blocks.shape[:2], -1).astype(np.uint16)
    return 2 * indices.repeat(bits.shape[-1] // indices.shape[-1], axis=-1) + bits, [scales], [_half(blocks, 0)]


def _even(seven_signs: NDArray[Any]) -> Blocks:
    """Add the eighth sign, which makes the number of minus signs even."""
    signs = (seven_signs & 127).astype(np.uint8)
    return np.asarray(signs | (np.bitwise_count(signs) & 1) << 7)


def _xxs(blocks: Blocks, indices: Blocks, tails: Blocks) -> Parts:
    """Each 32 columns have a word of four times seven signs, and a scale."""
    words = np.ascontiguousarray(tails).view(np.uint32)
    return _on_grid(blocks, indices, _even(words[..., None] >> np.arange(0, 28, 7, dtype=np.uint32)), words >> 28)


def _iq2_xxs(blocks: Blocks) -> Parts:
    groups = blocks[..., 2:].reshape(*blocks.shape[:2], 8, 8)
    return _xxs(blocks, groups[..., :4], groups[..., 4:])


def _iq2_xs(blocks: Blocks) -> Parts:
    words = blocks[..., 2:66].view(np.uint16)
    return _on_grid(blocks, words & 511, _even(words >> 9), _fields(blocks[..., 66:], 1, 4))


def _wide_indices(blocks: Blocks, low: Blocks, width: int) -> NDArray[np.uint16]:
    return np.asarray(low | _fields(blocks[..., 66:74], 1, width).astype(np.uint16) << 8)


def _iq2_s(blocks: Blocks) -> Parts:
    indices = _wide_indices(blocks, blocks[..., 2:34], 2)
    return _on_grid(blocks, indices, blocks[..., 34:66], _fields(blocks[..., 74:], 1, 4))


def _iq3_s(blocks: Blocks) -> Parts:
    indices = _wide_indices(blocks, blocks[..., 2:66], 1)
    return _on_grid(blocks, indices, blocks[..., 74:106], _fields(blocks[..., 106:], 1, 4))


_TYPES: dict[str, tuple[TensorFormat, int, Callable[[Blocks], Parts]]] = {
    "Q8_0": (formats.Q8, 34, _q8_0),
    "Q4_0": (formats.Q4_0, 18, lambda blocks: _small_block(blocks, 4, minimum=False)),
    "Q4_1": (formats.Q4_1, 20, lambda blocks: _small_block(blocks, 4, minimum=True)),
    "Q5_0": (formats.Q5_0, 22, lambda blocks: _small_block(blocks, 5, minimum=False)),
    "Q5_1": (formats.Q5_1, 24, lambda blocks: _small_block(blocks, 5, minimum=True)),
    "Q2_K": (formats.Q2_K, 84, _q2_k),
    "Q3_K": (formats.Q3_K, 110, _q3_k),
    "Q4_K": (formats.Q4_K, 144, lambda blocks: _superblock(blocks, 4)),
    "Q5_K": (formats.Q5_K, 176, lambda blocks: _superblock(blocks, 5)),
    "Q6_K": (formats.Q6_K, 210, _q6_k),
    "IQ2_XXS": (formats.IQ2_XXS, 66, _iq2_xxs),
    "IQ2_XS": (formats.IQ2_XS, 74, _iq2_xs),
    "IQ2_S": (formats.IQ2_S, 82, _iq2_s),
    "IQ3_XXS": (formats.IQ3_XXS, 98, lambda blocks: _xxs(blocks, blocks[..., 2:66], blocks[..., 66:])),
    "IQ3_S": (formats.IQ3_S, 110, _iq3_s),
    "IQ4_NL": (formats.IQ4_NL, 18, lambda blocks: _small_block(blocks, 4, minimum=False)),
    "IQ4_XS": (formats.IQ4_XS, 136, _iq4_xs),
    "MXFP4": (formats.MXFP4, 17, _mxfp4),
    "NVFP4": (formats.NVFP4, 36, _nvfp4),
}

EXACT_FORMATS = {name: format for name, (format, _, _) in _TYPES.items()}

_NARROW = ("TQ1_0", "TQ2_0", "IQ1_S", "IQ1_M")


def nearest_format(type_name: str) -> TensorFormat | None:
    """Return the exact format, or else the smallest one whose own error is small beside the type's."""
    return formats.Q4 if type_name in _NARROW else EXACT_FORMATS.get(type_name)


def split_blocks(rows: NDArray[np.uint8], type_name: str) -> Codes:
    """Take raw blocks [rows, bytes of a row] apart."""
    format, block_bytes, split = _TYPES[type_name]
    return Codes(format, *split(rows.reshape(len(rows), -1, block_bytes)))
