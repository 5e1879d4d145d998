"""The ops of an indexer, which picks the blocks of positions that a token attends to.

Its cache has one key for each block, cut into equal pieces that lie in the slots of the block's positions.
"""

from precast.models.ops.caches import Budget, PageShape, Picks
from precast.models.ops.declaration import Op, Tensor, rows_of, width_of

BLOCK_SIZES = (4, 8, 16)
"""A block lies within a page, and a GPU reads four positions at a time."""
MAX_BLOCKS = 1536
"""Of a budget. A GPU ranks them in its shared memory."""


class AppendBlocks(Op, frozen=True):
    in_place = True
    layout: PageShape
    layer: int
    block_size: int


def append_blocks(
    pool: Tensor, keys: Tensor, positions: Tensor, slots: Tensor, *, pages: PageShape, layer: int
) -> Tensor:
    """Store the key of each token that completes a block."""
    op = AppendBlocks(pages, layer, width_of(keys) // pages.head_size)
    return op([pool, keys, positions, slots], pool.ty)


class PickBlocks(Op, frozen=True):
    layout: PageShape
    layer: int
    heads: int
    budget: Budget


def pick_blocks(
    queries: Tensor, pool: Tensor, *sequences: Tensor, budget: Budget, pages: PageShape, layer: int
) -> Picks:
    """Pick the best of each token's whole blocks. `sequences` are as `attention` takes them.

    A block's score is the sum over heads of max(query @ key, 0). Ties go to the earlier block, and NaN ranks first.
    """
    op = PickBlocks(pages, layer, width_of(queries) // (pages.head_size * budget.block_size), budget)
    return Picks(budget, op([queries, pool, *sequences], rows_of(queries, budget.blocks + 1, "int32")))
