"""Ops that turn a token and those before it into rows of a table.

They work on marks. A mark is an id plus 1 as a float32, so that a state can hold it, and a fresh state has no token.
"""

from precast.models.ops.declaration import Op, Tensor, rows_of


class MarkTokens(Op, frozen=True):
    width: int


def mark_tokens(tokens: Tensor, width: int) -> Tensor:
    """Fill each token's row with its mark."""
    return MarkTokens(width)([tokens], rows_of(tokens, width))


class HashNgrams(Op, frozen=True):
    """From the marks of a token and of those before it, latest first, to a row of the table for each head.

    An n-gram's hash is the exclusive or of its ids, each times its multiplier. The 2-grams have the first heads, and
    each longer kind as many. A head takes the hash modulo its size, and its rows follow those of the head before.
    """

    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    boundary: int
    """The id that stands for every token before the text, and before an earlier one of itself."""


def hash_ngrams(marks: Tensor, multipliers: tuple[int, ...], sizes: tuple[int, ...], boundary: int) -> Tensor:
    return HashNgrams(multipliers, sizes, boundary)([marks], rows_of(marks, len(sizes), "int32"))
