"""The layout of a packed tensor, which every instruction set shares. Everything is little-endian.

A vector (a norm's weights, a bias) is float32, padded with zeros to a multiple of 32 values.

A matrix is padded with zeros to multiples of 32 rows and 32 columns, and stored as tiles of 16 rows,
each padded to a multiple of 64 bytes. A tile is a run of blocks, one for each 32 columns. A block of floats
is values[32 columns][16 rows]. A block of integers, where step s is its columns 4s to 4s + 3, is:

    scales      [32 / group_size][16 rows]
    minimums    [16 rows], if the format has them
    codes       8 bits: int8[8 steps][16 rows][4 columns]
                fewer: bytes[4][16 rows][4 columns], in which bytes[i] holds the low 4 bits of step 2i in its
                low half and those of step 2i + 1 in its high half. Then bytes[bits - 4][16 rows][4 columns]
                hold the remaining bits, step after step, filling each byte from its lowest bit.

    weight = scale * code                         with 8 bits
             scale * code - minimum               with a minimum
             scale * (code - 2 ** (bits - 1))     otherwise

Scales and minimums are f16, unless the format has factors. Then they are bytes (unsigned if there is a minimum,
else signed), to be multiplied by scale_factor f16[16 rows] and minimum_factor f16[16 rows]. The factors stand
ahead of the blocks that they cover: all of the tile's with `row_factors`, or else each `factor_columns` columns.
"""

from dataclasses import dataclass

from precast.runtime.bundle.manifest import TensorFormat

TILE_ROWS = 16
GROUP = 32
STEPS = 8
ROW_MULTIPLE = 2 * TILE_ROWS
LINE = 64

F32, F16, BF16 = TensorFormat("f32"), TensorFormat("f16"), TensorFormat("bf16")
Q8 = TensorFormat("int", bits=8, group_size=GROUP)
Q4 = TensorFormat("int", bits=4, group_size=GROUP, minimum=True, row_factors=True)

Q4_0 = TensorFormat("int", bits=4, group_size=GROUP)
Q4_1 = TensorFormat("int", bits=4, group_size=GROUP, minimum=True)
Q5_0 = TensorFormat("int", bits=5, group_size=GROUP)
Q5_1 = TensorFormat("int", bits=5, group_size=GROUP, minimum=True)
Q4_K = TensorFormat("int", bits=4, group_size=GROUP, minimum=True, factor_columns=256)
Q5_K = TensorFormat("int", bits=5, group_size=GROUP, minimum=True, factor_columns=256)
Q6_K = TensorFormat("int", bits=6, group_size=GROUP // 2, factor_columns=256)

FLOAT_TYPES = {F32: "float32", F16: "float16", BF16: "bfloat16"}
BITS = {F32: 32, F16: 16, BF16: 16} | {each: each.bits for each in (Q8, Q4, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K)}
"""Has every format that there are kernels for."""


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Packing:
    """The sizes and offsets of one packed matrix, in bytes."""

    format: TensorFormat
    rows: int
    columns: int

    @property
    def quantized(self) -> bool:
        return self.format.encoding == "int"

    @property
    def groups(self) -> int:
        return round_up(self.columns, self.format.factor_columns or GROUP) // GROUP

    @property
    def tiles(self) -> int:
        return round_up(self.rows, ROW_MULTIPLE) // TILE_ROWS

    @property
    def parts(self) -> int:
        """How many scales a row has in a block."""
        return GROUP // self.format.group_size

    @property
    def scale_type(self) -> str:
        if not self.tile_header:
            return "float16"
        return "uint8" if self.format.minimum else "int8"

    @property
    def scale_bytes(self) -> int:
        return 1 if self.tile_header else 2

    @property
    def tile_header(self) -> int:
        """The size of one set of factors. The first set opens the tile."""
        factored = self.format.row_factors or self.format.factor_columns
        return 2 * TILE_ROWS * (1 + self.format.minimum) if factored else 0

    @property
    def span(self) -> int:
        """How many blocks follow each set of factors."""
        return self.format.factor_columns // GROUP or self.groups

    @property
    def span_bytes(self) -> int:
        return self.tile_header + self.span * self.block_bytes

    @property
    def block_header(self) -> int:
        return TILE_ROWS * self.scale_bytes * (self.parts + self.format.minimum) if self.quantized else 0

    @property
    def block_bytes(self) -> int:
        return self.block_header + TILE_ROWS * GROUP * BITS[self.format] // 8

    @property
    def tile_bytes(self) -> int:
        return round_up(self.groups // self.span * self.span_bytes, LINE)

    @property
    def size(self) -> int:
        return self.tiles * self.tile_bytes


def packed_size(shape: tuple[int, ...], format: TensorFormat) -> int:
    return 4 * round_up(shape[0], GROUP) if len(shape) == 1 else Packing(format, *shape).size
