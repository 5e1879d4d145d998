"""Decoding the packed weights of `formats.py` to f16, in registers. Nothing else here knows a format.

A thread's share of a block is two neighbouring rows and a run of 8 columns. It comes as [row][4 pairs], with the
columns paired as in `PAIRS`, which is how two codes fall out of a word of bytes with one mask.
"""

from collections.abc import Callable
from dataclasses import dataclass

from precast.compiler.formats import BITS, FLOAT_TYPES, LINE, TILE_ROWS, Packing
from precast.compiler.kernels.builder import Expr, quotient, remainder
from precast.compiler.kernels.gpu.builder import Pointer
from precast.compiler.kernels.gpu.primitives import (
    field,
    floats_of,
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


def open_tile(share: Share) -> Callable[[Expr], Decode]:
    """Read a tile's header, and return the way to load one of its groups."""
    return _integers(share) if share.packing.quantized else _floats(share)


def _floats(share: Share) -> Callable[[Expr], Decode]:
    dtype, size = FLOAT_TYPES[share.packing.format], BITS[share.packing.format] // 8

    def load(group: Expr) -> Decode:
        start = share.block(group) + size * (RUN * TILE_ROWS * share.run + 2 * share.row_pair)
        loaded = [(start + size * TILE_ROWS * column).words(size // 2) for column in range(RUN)]
        columns = [[value for bits in words for value in floats_of(bits, dtype)] for words in loaded]
        return lambda: [[pair_of(columns[low][row], columns[high][row]) for low, high in PAIRS] for row in range(2)]

    return load


def _integers(share: Share) -> Callable[[Expr], Decode]:
    packing = share.packing
    row_factors = _load_factors(share, share.tile) if packing.format.row_factors else []

    def load(group: Expr) -> Decode:
        factors = _load_factors(share, share.span(group)) if packing.format.factor_columns else row_factors
        block = share.block(group)
        levels, codes = _load_levels(share, block, factors), _load_codes(share, block + packing.block_header)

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


def _load_levels(share: Share, block: Pointer, factors: list[Expr]) -> Decode:
    """The result holds the scale of each row, repeated in a pair, and then any minimum, negated."""
    packing, builder = share.packing, block.builder
    lines = [quotient(RUN * share.run, packing.format.group_size) if packing.parts > 1 else 0]
    lines += [packing.parts] * packing.format.minimum
    start = block + 2 * packing.scale_bytes * share.row_pair
    loaded = [(start + packing.scale_bytes * TILE_ROWS * line).bits(2 * packing.scale_bytes) for line in lines]

    def level(number: int) -> Expr:
        bits, sign = loaded[number], word(0x80008000 if number else 0)
        if not factors:
            return bits ^ sign
        spread = bits | (bits << word(8))
        codes = _from_int8(spread) if packing.scale_type == "int8" else pair_from_codes(spread, 8)
        return pair_multiply(codes, factors[number] ^ sign)

    return lambda: [repeat_halves(builder.let(level(number))) for number in range(len(loaded))]


def _load_codes(share: Share, start: Pointer) -> Callable[[int], list[Expr]]:
    """The result gives the pairs of a row, as whole numbers."""
    format, start = share.packing.format, start + 8 * share.row_pair
    places = [(step, shift) for step in range(2) for shift in (0, 8)]
    if format.bits == 8:
        steps = [(start + 2 * LINE * share.run + LINE * step).words(2) for step in range(2)]
        return lambda row: [_from_int8(steps[step][row] >> word(shift)) for step, shift in places]

    low, extra = (start + LINE * share.run).words(2), format.bits - 4
    first_bit = 2 * extra * share.run
    high = (start + LINE * (first_bit >> 3) + 4 * LINE).words(2) if extra else []

    def pair(row: int, step: int, shift: int) -> Expr:
        codes = low[row] >> word(4 * step + shift)
        if extra:
            top = field(high[row] >> word(first_bit & 7), extra * step + shift, 0x00030003)
            codes = (codes & word(0x000F000F)) | (top << word(4))
        return pair_from_codes(codes, format.bits, zero=0 if format.minimum else 2 ** (format.bits - 1))

    return lambda row: [pair(row, step, shift) for step, shift in places]


def _from_int8(two_bytes: Expr) -> Expr:
    return pair_from_codes(two_bytes ^ word(0x00800080), 8, zero=128)
