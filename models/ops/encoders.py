"""Ops over whole sequences that lie end to end with no padding, as an encoder's do.

`starts` is int32 [sequences + 1]: the first row of each sequence, and then the number of rows.
"""

from dataclasses import dataclass

import numpy as np
from tvm import relax

from precast.models.ops.declaration import Op, Tensor, Weight, rows_of, width_of
from precast.models.ops.rows import scale, take_rows, unit_norm


@dataclass(frozen=True)
class RelativeBias:
    """A term of the scores that depends on how far a query lies after its key."""

    table: Weight
    """A vector of [buckets, heads]."""
    buckets: tuple[int, ...]
    """The bucket of each distance from -n to n. A greater distance has that of the nearer end."""


class CachelessAttention(Op, frozen=True):
    """softmax(scale * queries @ keys.T + biases) @ values, within each sequence.

    It reads queries, keys, values and starts, then any relative bias's table and buckets, then each of `biases`.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    before: int | None = None
    after: int | None = None
    """How many tokens a token sees on each side of itself, if not all."""
    relative: tuple[int, int] | None = None
    """The size of a relative bias's table, and the greatest distance that it tells apart."""
    biases: tuple[tuple[bool, ...], ...] = ()
    """For each term [heads, queries, keys], which axes it varies along. The others have an extent of 1."""


def cacheless_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    *,
    head_size: int,
    scale: float | None = None,
    before: int | None = None,
    after: int | None = None,
    relative: RelativeBias | None = None,
) -> Tensor:
    """Attention both ways, or causal with `after=0`. The default scale is that of the paper."""
    heads, kv_heads = width_of(queries) // head_size, width_of(keys) // head_size
    sizes = (relative.table.shape[0], len(relative.buckets) // 2) if relative else None
    tables = [relative.table, relax.const(np.array(relative.buckets, np.int32))] if relative else []
    op = CachelessAttention(heads, kv_heads, head_size, scale or head_size**-0.5, before, after, sizes)
    return op([queries, keys, values, starts, *tables], queries.ty)


class NumberTokens(Op, frozen=True):
    padding: int | None


def number_tokens(tokens: Tensor, starts: Tensor, padding: int | None = None) -> Tensor:
    """Return each token's position. RoBERTa's count from one past a `padding` token, which takes its own id."""
    return NumberTokens(padding)([tokens, starts], tokens.ty)


class Pool(Op, frozen=True):
    width: int
    modes: tuple[str, ...]


def pool(x: Tensor, starts: Tensor, firsts: Tensor, modes: tuple[str, ...]) -> Tensor:
    """Make one row of each sequence's rows from its `firsts` on, in each of sentence-transformers' modes."""
    if modes == ("cls",):
        # A pass then spares the other rows most of the last layer.
        return take_rows(x, firsts)
    return Pool(width_of(x), modes)([x, starts, firsts], rows_of(firsts, width_of(x) * len(modes)))


def normalize(x: Tensor) -> Tensor:
    """Scale each row to unit length. One of zeros stays so."""
    width = width_of(x)
    return scale(unit_norm(x, width, 1e-24 / width), width**-0.5)
