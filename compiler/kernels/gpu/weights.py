"""Decoding the packed weights of `formats.py` to f16, in registers. Nothing else here knows a format.

A thread's share of a block is two neighbouring rows and a run of 8 columns. It comes as [row][4 pairs], with the
columns paired as in `PAIRS`, which is how two codes fall out of a word of bytes with one mask.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from precast.compiler.formats import BITS, CODEBOOKS, FLOAT_TYPES, LINE, SIGN_BITS, TILE_ROWS, Packing
from precast.compiler.kernels.builder import Expr, quotient, remainder
from precast.compiler.kernels.gpu.builder import Pointer
from precast.compiler.kernels.gpu.primitives import (
    call,
    field,
    floats_of,
    from_bits,
    pair_fma,
    pair_from_codes,
    pair_multiply,
    pair_of,
    repeat_halves,
    word,
)

RUN = 8
PAIRS = ((0, 2), (1, 3), (4, 6), (5, 7))

Decode = Callable[[], list[list[Expr]]]
"""Finishes what a load began. The two are apart so that many loads can be in flight before the first is used."""
Load = Callable[[Expr, Pointer], Decode]
"""Takes a group and its block: `Share.block`, or a copy of it."""


@dataclass(frozen=True)
class Share:
    """The rows `2 * row_pair` and `2 * row_pair + 1` of a tile, and run `run` of each group."""

    packing: Packing
    tile: Pointer
    row_pair: Expr
    run: Expr

    def span(self, group: Expr) -> Pointer:
        """Where the factors that cover a group start."""
        if not self.packing.format.factor_columns:
            return self.tile
        return self.tile.at(quotient(group, self.packing.span) * self.packing.span_bytes)

    def block(self, group: Expr) -> Pointer:
        within = remainder(group, self.packing.span) if self.packing.format.factor_columns else group
        return self.span(group).at(within * self.packing.block_bytes).pin().at(self.packing.tile_header)


def open_tile(share: Share) -> Load:
    """Read a tile's header, and return the way to load one of its groups."""
    return _integers(share) if share.packing.quantized else _floats(share)


def _floats(share: Share) -> Load:
    dtype, size = FLOAT_TYPES[share.packing.format], BITS[share.packing.format] // 8

    def load(group: Expr, block: Pointer) -> Decode:
        start = block + size * (RUN * TILE_ROWS * share.run + 2 * share.row_pair)
        loaded = [(start + size * TILE_ROWS * column).words(size // 2) for column in range(RUN)]
        columns = [[value for bits in words for value in floats_of(bits, dtype)] for words in loaded]
        return lambda: [[pair_of(columns[low][row], columns[high][row]) for low, high in PAIRS] for row in range(2)]

    return load


def _integers(share: Share) -> Load:
    packing = share.packing
    row_factors = _load_factors(share, share.tile) if packing.format.row_factors else []

    def load(group: Expr, block: Pointer) -> Decode:
        factors = _load_factors(share, share.span(group)) if packing.format.factor_columns else row_factors
        header, words = _load_header(share, block), None
        if packing.grid:
            header, words = _expand_grid(share, block + packing.block_header, header)
        levels = _load_levels(share, block, header, factors)
        codes = _load_codes(share, block + packing.block_header, words)

        def decode() -> list[list[Expr]]:
            scales, *minimums = levels()
            if minimums:
                return [[pair_fma(pair, scales[row], minimums[0][row]) for pair in codes(row)] for row in range(2)]
            return [[pair_multiply(pair, scales[row]) for pair in codes(row)] for row in range(2)]

        return decode

    return load


def _load_factors(share: Share, span: Pointer) -> list[Expr]:
    """Return the two rows' scale factors as a pair, and then any minimum factors."""
    return [(span + 4 * share.row_pair + at).bits() for at in range(0, share.packing.tile_header, 2 * TILE_ROWS)]


def _load_header(share: Share, block: Pointer) -> list[Expr]:
    """Return each row's header as one integer, where it is made of nibbles."""
    if share.packing.level_type != "nibble":
        return []
    lines = [(block + 2 * share.row_pair + at).bits(2) for at in range(0, share.packing.block_header, TILE_ROWS)]
    return [
        sum((field(line, 8 * row, 255) << word(8 * at) for at, line in enumerate(lines)), word(0)) for row in (0, 1)
    ]


def _expand_grid(share: Share, start: Pointer, stored: list[Expr]) -> tuple[list[Expr], list[Expr]]:
    """Return each row's whole header, and its run as a word of 4-bit codes."""
    packing, grid, builder = share.packing, share.packing.grid, start.builder
    assert grid is not None
    start, count, width = start + 8 * share.row_pair, grid.runs // 4, grid.index_bits - 8
    first = count * share.run
    indices, all_signs = (start + LINE * (first >> 2)).words(2), (start + LINE * count).words(2)
    headers, words = [], []
    for header, low, signs in zip(stored, indices, all_signs, strict=True):
        if grid.even_signs:
            parity = signs
            for distance in (16, 8, 4):
                parity = builder.let(parity ^ parity >> word(distance))
            signs, header = signs ^ parity & word(15), header << word(4) | parity & word(15)
        headers.append(builder.let(header))
        codes = signs << word(share.run) & word(SIGN_BITS)
        for half in range(count):
            high = headers[-1] >> word(4 * packing.levels + width * (first + half)) & word(2**width - 1)
            entry = low >> word(8 * (first + half & 3)) & word(255) | high << word(8)
            codes |= call("uint32", f"grid_{packing.format.codebook}", entry) << word(4 * half)
        words.append(builder.let(codes))
    return headers, words


def _load_levels(share: Share, block: Pointer, header: list[Expr], factors: list[Expr]) -> Decode:
    """The result holds the scale of each row, repeated in a pair, and then any minimum, negated."""
    packing, builder, size = share.packing, block.builder, share.packing.level_bits // 8
    part = quotient(RUN * share.run, packing.format.group_size) if packing.parts > 1 else 0
    lines = [part + first for first in range(0, packing.levels, packing.parts)]
    if header:
        first, second = header
        loaded = [first >> word(4 * at) & word(15) | (second >> word(4 * at) & word(15)) << word(8) for at in lines]
    else:
        loaded = [(block + size * (2 * share.row_pair + TILE_ROWS * line)).bits(2 * size) for line in lines]

    def level(number: int) -> Expr:
        values, sign = _level_pair(packing, loaded[number]), word(0x80008000 if number else 0)
        return pair_multiply(values, factors[number] ^ sign) if factors else values ^ sign

    return lambda: [repeat_halves(builder.let(level(number))) for number in range(len(loaded))]


def _level_pair(packing: Packing, bits: Expr) -> Expr:
    """Convert two rows' levels, which are a byte each unless they are f16 already."""
    spread = bits | (bits << word(8))
    match packing.level_type:
        case "float16":
            return bits
        case "int8":
            return _from_int8(spread)
        case "e4m3":
            return (spread & word(0x00FF00FF)) << word(7)
        case "e8m0":
            return pair_of(*(from_bits(field(bits, shift, 255) << word(23)) for shift in (0, 8)))
    return pair_from_codes(spread << word(1) | word(0x10001), 5) if packing.grid else pair_from_codes(spread, 8)


def _load_codes(share: Share, start: Pointer, expanded: list[Expr] | None) -> Callable[[int], list[Expr]]:
    """The result gives the pairs of a row, before their scale."""
    format, start = share.packing.format, start + 8 * share.row_pair
    places = [(step, shift) for step in range(2) for shift in (0, 8)]
    if format.bits == 8:
        steps = [(start + 2 * LINE * share.run + LINE * step).words(2) for step in range(2)]
        return lambda row: [_from_int8(steps[step][row] >> word(shift)) for step, shift in places]

    def load(first_line: int, width: int) -> list[Expr]:
        first_bit = 2 * width * share.run
        words = (start + LINE * (first_line + (first_bit >> 3))).words(2)
        return words if width == 4 else [each >> word(first_bit & 7) for each in words]

    width = share.packing.low_bits
    low, extra = expanded or load(0, width), share.packing.code_bits - width
    high = load(width, extra) if extra else []

    def pair(row: int, step: int, shift: int) -> Expr:
        codes = low[row] >> word(width * step + shift)
        if extra:
            top = field(high[row], extra * step + shift, 0x00030003)
            codes = (codes & word(0x10001 * (2**width - 1))) | (top << word(width))
        if format.codebook:
            mask = 2**share.packing.code_bits - 1
            return call("uint32", f"pairs_{format.codebook}", codes & word(mask) | field(codes, 12, mask << 4))
        return pair_from_codes(codes, format.bits, zero=0 if format.minimum else 2 ** (format.bits - 1))

    return lambda row: [pair(row, step, shift) for step, shift in places]


def tables(source: str) -> str:
    """Return the definitions of the look-up tables that some generated source calls."""
    text = ""
    for kind, name in sorted(set(re.findall(r"gpu::(pairs|grid)_(\w+)\(", source))):
        book = CODEBOOKS[name]
        halves = (np.resize(book.values, 16) * book.unit).astype(np.float16).view(np.uint16).astype(np.uint32)
        entries = book.grid.words if kind == "grid" and book.grid else (halves | halves[:, None] << 16).ravel()
        text += f"TABLE({kind}_{name}, {', '.join(f'{entry}u' for entry in entries)})\n"
    return text


def _from_int8(two_bytes: Expr) -> Expr:
    return pair_from_codes(two_bytes ^ word(0x00800080), 8, zero=128)
