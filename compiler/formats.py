"""The layout of a packed tensor, which every instruction set shares. docs/bundle-format.md specifies it.

A matrix is tiles of 16 rows. A tile is a run of blocks, one for each 32 columns, with any factors ahead of the blocks
that they cover. A block of integers is a header of levels (scales, then any minimums) and lines of codes. A line is
bytes[16 rows][4 columns], and step s of a block is its columns 4s to 4s + 3.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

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
Q6_1 = TensorFormat("int", bits=6, group_size=GROUP, minimum=True)
Q8_1 = TensorFormat("int", bits=8, group_size=GROUP, minimum=True)
Q4_K = TensorFormat("int", bits=4, group_size=GROUP, minimum=True, factor_columns=256)
Q5_K = TensorFormat("int", bits=5, group_size=GROUP, minimum=True, factor_columns=256)
Q6_K = TensorFormat("int", bits=6, group_size=GROUP // 2, factor_columns=256)
Q2_K = TensorFormat("int", bits=2, group_size=GROUP // 2, minimum=True, factor_columns=256, levels="nibble")
Q3_K = TensorFormat("int", bits=3, group_size=GROUP // 2, factor_columns=256)

IQ4_NL = TensorFormat("int", bits=4, group_size=GROUP, codebook="iq4")
IQ4_XS = TensorFormat("int", bits=4, group_size=GROUP, factor_columns=256, codebook="iq4")
MXFP4 = TensorFormat("int", bits=4, group_size=GROUP, levels="e8m0", codebook="e2m1")
NVFP4 = TensorFormat("int", bits=4, group_size=GROUP // 2, row_factors=True, levels="e4m3", codebook="e2m1")

IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S = (
    TensorFormat("int", bits=int(name[2]), group_size=size, factor_columns=256, levels="nibble", codebook=name)
    for name, size in (("iq2_xxs", 32), ("iq2_xs", 16), ("iq2_s", 16), ("iq3_xxs", 32), ("iq3_s", 32))
)

FITTED = (
    *(TensorFormat("int", bits=bits, group_size=GROUP, row_factors=True, codebook=f"n{bits}") for bits in (2, 3, 4)),
    *(TensorFormat("int", bits=bits, group_size=GROUP, row_factors=True) for bits in (5, 6)),
)
"""For rotated weights, which are nearly normal. A scale's sign turns the longer side of the codes to the largest."""

FLOAT_TYPES = {F32: "float32", F16: "float16", BF16: "bfloat16"}
_LINEAR = (Q8, Q4, Q4_0, Q4_1, Q5_0, Q5_1, Q6_1, Q8_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K)
_INDEXED = (IQ4_NL, IQ4_XS, MXFP4, NVFP4, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S)
BITS = {F32: 32, F16: 16, BF16: 16} | {each: each.bits for each in (*_LINEAR, *_INDEXED, *FITTED)}
"""Has every format that there are kernels for."""

SIGN_BITS = 0x88888888
"""Of the 4-bit codes in a word that a grid gives."""


@dataclass(frozen=True)
class Grid:
    """One of GGML's lists of magnitudes for a run of columns. A block holds an index for each run, and signs."""

    name: str
    index_bits: int
    columns: int
    even_signs: bool
    """Whether each 8 columns have an even number of minus signs, so that their parity can carry a bit of the header."""

    @property
    def runs(self) -> int:
        return GROUP // self.columns

    @cached_property
    def words(self) -> NDArray[np.uint32]:
        """Each entry as 4-bit codes, placed as a line has those of two steps."""
        import gguf

        source = getattr(gguf.quants, self.name)
        source.init_grid()
        steps = np.searchsorted(source.grid_map, source.grid).astype(np.uint8).view(np.uint32)
        steps = steps.reshape(2**self.index_bits, -1)
        return np.asarray(steps[:, 0] | steps[:, 1] << 4 if self.columns == 8 else steps[:, 0])


@dataclass(frozen=True)
class Codebook:
    """What codes of up to 4 bits stand for: weight = scale * unit * values[code]."""

    values: tuple[int, ...]
    unit: float = 1.0
    grid: Grid | None = None


def _signed(*magnitudes: int) -> tuple[int, ...]:
    padded = magnitudes + magnitudes[-1:] * (8 - len(magnitudes))
    return (*padded, *(-magnitude for magnitude in padded))


CODEBOOKS = {
    "iq4": Codebook((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)),
    "e2m1": Codebook(_signed(0, 1, 2, 3, 4, 6, 8, 12), 1 / 2),
    # Fitted to a normal distribution. The first two span at most 16 equal steps, which AVX2 multiplies faster.
    "n2": Codebook((-9, -3, 1, 6), 1 / 8),
    "n3": Codebook((-44, -29, -19, -9, 1, 11, 21, 36), 1 / 32),
    "n4": Codebook((-64, -50, -38, -30, -23, -17, -11, -5, 1, 7, 13, 19, 26, 33, 41, 52), 1 / 64),
    "iq2_xxs": Codebook(_signed(8, 25, 43), 1 / 8, Grid("IQ2_XXS", 8, 8, even_signs=True)),
    "iq2_xs": Codebook(_signed(8, 25, 43), 1 / 8, Grid("IQ2_XS", 9, 8, even_signs=True)),
    "iq2_s": Codebook(_signed(8, 25, 43), 1 / 8, Grid("IQ2_S", 10, 8, even_signs=False)),
    "iq3_xxs": Codebook(_signed(4, 12, 20, 28, 36, 44, 52, 62), 1 / 4, Grid("IQ3_XXS", 8, 4, even_signs=True)),
    "iq3_s": Codebook(_signed(1, 3, 5, 7, 9, 11, 13, 15), 1, Grid("IQ3_S", 9, 4, even_signs=False)),
}


def order_name(matrix: str) -> str:
    """The vector that says which input each column of a matrix multiplies, where they are not in plain order."""
    return f"{matrix}.order"


def rotation_name(matrix: str) -> str:
    """The vector of the rotation that a matrix shares with any later ones that read the same input."""
    return f"{matrix}.rotation"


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
    def codebook(self) -> Codebook | None:
        return CODEBOOKS[self.format.codebook] if self.format.codebook else None

    @property
    def grid(self) -> Grid | None:
        return self.codebook.grid if self.codebook else None

    @property
    def levels(self) -> int:
        """How many scales and minimums a row has in a block."""
        return self.parts * (1 + self.format.minimum)

    @property
    def level_type(self) -> str:
        whole = "uint8" if self.format.minimum else "int8"
        return self.format.levels or (whole if self.tile_header else "float16")

    @property
    def level_bits(self) -> int:
        return {"float16": 16, "nibble": 4}.get(self.level_type, 8)

    @property
    def code_bits(self) -> int:
        """A grid's runs are expanded to codes of 4 bits before they are used."""
        return 4 if self.grid else self.format.bits

    @property
    def low_bits(self) -> int:
        """How many of a code's bits lie together. Lines of the rest follow."""
        return 1 << self.code_bits.bit_length() - 1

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
        bits = self.levels * self.level_bits if self.quantized else 0
        if grid := self.grid:
            bits += grid.runs * (grid.index_bits - 8) - 4 * grid.even_signs
        return TILE_ROWS * -(-bits // 8)

    @property
    def block_bytes(self) -> int:
        lines = self.grid.runs // 4 + 1 if self.grid else BITS[self.format]
        return self.block_header + LINE * lines

    @property
    def tile_bytes(self) -> int:
        return round_up(self.groups // self.span * self.span_bytes, LINE)

    @property
    def size(self) -> int:
        return self.tiles * self.tile_bytes


def packed_size(shape: tuple[int, ...], format: TensorFormat) -> int:
    return 4 * round_up(shape[0], GROUP) if len(shape) == 1 else Packing(format, *shape).size
