"""The layout of the adapters' file, which kernels read as one pool.

An adapter is a table with an `ENTRY` for each tensor of the bundle, followed by factors. The file begins with a table
of zeros, which is the adapter of a row that has none.

A rank is padded with zeros to whole blocks of 16, which lie one after another. A block is float16: its rows of A as
[column, rank], then its columns of B as [tile of 16 rows, rank, row].
"""

import numpy as np

from precast.compiler.formats import round_up

BLOCK = 16

ENTRY = np.dtype([("start", "<i4"), ("blocks", "<i4"), ("scale", "<f4")])
"""`start` counts `ADAPTER_UNIT` from the table. A matrix that the adapter does not change has no blocks."""

LINE_BYTES = 2 * BLOCK
"""One column of A, or one rank of a tile of B."""


def block_bytes(rows: int, columns: int) -> int:
    return LINE_BYTES * (columns + round_up(rows, BLOCK))
