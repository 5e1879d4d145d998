"""The input of a program's `sample`: one array of 32-bit words that says what to do with each row of logits.

It holds a header for each row, and then the edits and masks that those point to. An edit is a token, a penalty and an
addend: its logit is divided by the penalty, or multiplied if negative, and then gains the addend. Edits apply in order,
and a penalty of 0 bans the token. In a mask, bit `token % 32` of word `token // 32` is set if the token is allowed.

`sample` returns two words for each row: the token, or `NOT_FINITE`, and the bits of its logit before any edit.
"""

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from precast.runtime.device.arrays import INT32, Ints


class Field(IntEnum):
    """Places in a header. A share is a fraction of 2**64 in two words, the low one first, and `WHOLE` turns it off."""

    TASK = 0
    """`SKIP`, `PICK`, or a token whose logit is wanted."""
    VOCABULARY = 1
    """Only ids below this are picked."""
    INVERSE_TEMPERATURE = 2
    """A float, which is 0 for the first largest logit."""
    TOP_K = 3
    MIN_P = 4
    EDITS = 5
    """The word at which they start."""
    EDIT_COUNT = 6
    MASK = 7
    """The word at which it starts, or 0 for none."""
    TOP_P = 8
    TYPICAL_P = 10
    XTC_THRESHOLD = 12
    RANDOM = 14


_HEADER = struct.Struct("<iififiii4Q")
HEADER_WORDS = _HEADER.size // 4
SKIP, PICK = -2, -1
NOT_FINITE = -1
WHOLE = 2**64 - 1
EDIT = np.dtype([("token", "<i4"), ("penalty", "<f4"), ("addend", "<f4")])


class Order(NamedTuple):
    """For one row. The defaults pick its first largest logit."""

    task: int = PICK
    inverse_temperature: float = 0.0
    top_k: int = 0
    min_p: float = 0.0
    top_p: int = WHOLE
    typical_p: int = WHOLE
    xtc_threshold: int = WHOLE
    random: int = 0
    edits: bytes = b""
    mask: bytes = b""


def share(fraction: float) -> int:
    return min(int(fraction * 2**64), WHOLE)


def edits(tokens: ArrayLike, *, penalty: float = 1, addends: ArrayLike = 0) -> bytes:
    records = np.empty(np.shape(tokens), EDIT)
    records["token"], records["penalty"], records["addend"] = tokens, penalty, addends
    return records.tobytes()


def most_words(rows: int, vocabulary: int) -> int:
    """Leave room for one row that has a mask, and five edits of every token."""
    return rows * HEADER_WORDS + 16 * vocabulary


def pack(orders: dict[int, Order], rows: int, vocabulary: int) -> tuple[Ints, list[int]]:
    """Lay out as many orders, by row, as `most_words` holds. Return the array, and the rows that it covers."""
    headers = [_HEADER.pack(SKIP, *[0] * 11)] * rows
    extras: list[bytes] = []
    covered: list[int] = []
    end, room = rows * HEADER_WORDS, most_words(rows, vocabulary)
    for row, (task, inverse, top_k, min_p, top_p, typical_p, xtc, random, edits, mask) in orders.items():
        start = mask_start = count = 0
        if edits or mask:
            if end + (len(edits) + len(mask)) // 4 > room and extras:
                continue
            start, count, end = end, len(edits) // EDIT.itemsize, end + len(edits) // 4
            mask_start, end = end if mask else 0, end + len(mask) // 4
            extras += edits, mask
        headers[row] = _HEADER.pack(
            task, vocabulary, inverse, top_k, min_p, start, count, mask_start, top_p, typical_p, xtc, random
        )
        covered.append(row)
    return np.frombuffer(bytearray().join(headers + extras), INT32), covered
