"""Ops that carry information between tokens: RoPE, and attention and its pages."""

from dataclasses import dataclass

import numpy as np
from tvm import relax

from precast.models.ops.declaration import Op, Tensor, Weight, rows_of, width_of
from precast.models.rope import Rope


def _frequencies(rope: Rope) -> Tensor:
    return relax.const(np.array(rope.frequencies, np.float32))


@dataclass(frozen=True)
class Gains:
    """A factor for each `period` of positions."""

    period: int
    factors: tuple[float, ...]


class Rotations(Op, frozen=True):
    head_size: int
    magnitude: float
    periods: tuple[int, int] | None = None
    """The length and the number of those that have a gain each."""
    axes: int = 0
    """Where positions are [tokens, axes]. Frequencies are then [axes, pairs], and zero on all but one axis."""


def rotations(positions: Tensor, rope: Rope, gains: Gains | None = None) -> Tensor:
    """For each position, the cosines and then the sines of its angles, times the rotation's magnitude and any gain."""
    periods, axes = (gains.period, len(gains.factors)) if gains else None, width_of(positions) if rope.axes else 0
    op, frequencies = Rotations(2 * len(rope.frequencies), rope.magnitude, periods, axes), np.array(rope.frequencies)
    if axes:
        frequencies = frequencies * (np.arange(axes)[:, None] == rope.axes)
    constants = [frequencies, *([gains.factors] if gains else [])]
    inputs = [positions, *(relax.const(np.array(each, np.float32)) for each in constants)]
    return op(inputs, rows_of(positions, op.head_size))


class ApplyRope(Op, frozen=True):
    row_wise = True
    heads: int
    head_size: int
    turning: int


def rope(x: Tensor, rotations: Tensor, head_size: int) -> Tensor:
    """Rotate each head of x [tokens, heads * head size]."""
    return ApplyRope(width_of(x) // head_size, head_size, width_of(rotations))([x, rotations], x.ty)


@dataclass(frozen=True)
class PageShape:
    """What a page of one cache group holds: keys and values of one type, for some layers."""

    dtype: str
    layers: int
    heads: int
    head_size: int
    latent: int = 0
    """Where there are no values: how many of a key's last dimensions serve as them."""


class Append(Op, frozen=True):
    in_place = True
    layout: PageShape
    layer: int


def append(pool: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *, pages: PageShape, layer: int) -> Tensor:
    return Append(pages, layer)([pool, keys, values, slots], pool.ty)


def append_latent(pool: Tensor, keys: Tensor, slots: Tensor, *, pages: PageShape, layer: int) -> Tensor:
    """Like `append`, for one key a token whose last dimensions, the latent, are also its value."""
    return Append(pages, layer)([pool, keys, slots], pool.ty)


class CopyPages(Op, frozen=True):
    in_place = True
    layout: PageShape


def copy_pages(pool: Tensor, sources: Tensor, destinations: Tensor, *, pages: PageShape) -> Tensor:
    return CopyPages(pages)([pool, sources, destinations], pool.ty)


class RotateKeys(Op, frozen=True):
    in_place = True
    layout: PageShape
    pairs: int


def rotate_keys(pool: Tensor, slots: Tensor, distance: Tensor, rope: Rope, *, pages: PageShape) -> Tensor:
    return RotateKeys(pages, len(rope.frequencies))([pool, slots, distance, _frequencies(rope)], pool.ty)


@dataclass(frozen=True)
class Budget:
    """Positions form blocks of `block_size`. A token attends to at most `blocks` whole ones, and any begun."""

    block_size: int
    blocks: int


@dataclass(frozen=True)
class Picks:
    budget: Budget
    numbers: Tensor
    """[tokens, blocks + 1]: a token's whole blocks in rising order, then the number after its last whole one."""


class Attention(Op, frozen=True):
    layout: PageShape
    layer: int
    heads: int
    scale: float
    window: int | None
    cap: float | None = None
    sinks: bool = False
    selected: bool = False
    """Whether it has queries for only some of the step's tokens, whose numbers are its second input."""
    budget: Budget | None = None
    two_way: bool = False
    """Whether it reads `visible`, just before the pool."""


def attention(
    queries: Tensor,
    pool: Tensor,
    *sequences: Tensor,
    pages: PageShape,
    layer: int,
    scale: float,
    window: int | None,
    cap: float | None = None,
    sinks: Weight | None = None,
    picks: Picks | None = None,
    visible: Tensor | None = None,
) -> Tensor:
    """Causal attention of each sequence's last tokens over its cached positions, or the last `window` of them.

    `sequences` are the query starts, the KV lengths and the page table. Scores have a soft `cap`. A head's sink is one
    more score in its softmax, with no value. With `picks`, a token sees only those blocks.

    `visible` [tokens] is where the positions end that each token sees: past its own, within its KV length, and never
    before the previous token's. A window still starts by the token's own position.
    """
    heads, budget = width_of(queries) // pages.head_size, picks.budget if picks else None
    op = Attention(
        pages, layer, heads, scale, window, cap, sinks is not None, budget=budget, two_way=visible is not None
    )
    optional = (sinks, picks.numbers if picks else None, visible)
    return op([queries, *(each for each in optional if each is not None), pool, *sequences], queries.ty)


class LatentAttention(Op, frozen=True):
    layout: PageShape
    layer: int
    heads: int
    scale: float


def latent_attention(
    queries: Tensor, pool: Tensor, *sequences: Tensor, width: int, pages: PageShape, layer: int, scale: float
) -> Tensor:
    """Causal attention of heads that all share one key. Each gives a mix of latents, `width` values in all."""
    op = LatentAttention(pages, layer, width_of(queries) // pages.head_size, scale)
    return op([queries, pool, *sequences], rows_of(queries, width))
