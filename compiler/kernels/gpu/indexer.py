"""Storing the keys of blocks, and picking each token's blocks, with a block of threads for each token.

One thread takes a whole score: a head's product by `fma`, dimension by dimension across the pieces, and then the heads
in order. Scores are ranked as integers, so any of them give distinct blocks that exist.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.gpu.attention import locate_token
from precast.compiler.kernels.gpu.builder import Builder, Pointer, Thread
from precast.compiler.kernels.gpu.pages import Pool, Slab
from precast.compiler.kernels.gpu.primitives import WARP, at_least, equal, fma, integer, magnitude_bits, real, select
from precast.compiler.kernels.gpu.routers import rank_of
from precast.compiler.kernels.layouts import KEYS, PAGE_TOKENS, PageLayout, SequenceTensors
from precast.models.ops import Budget

WARPS = 8
THREADS = WARP * WARPS
TILE_HEADS = 8


def append_blocks(layout: PageLayout, block_size: int) -> PrimFunc:
    """A warp writes a piece."""
    builder, tokens, width = Builder(), size("tokens"), block_size * layout.head_size
    pool = Pool(builder, layout)
    keys = builder.tensor("keys", (tokens, width), "float32")
    positions, slots = (builder.tensor(name, (tokens,), "int32") for name in ("positions", "slots"))
    layer = builder.scalar("layer")
    with builder.launch(tokens, block_size, warps=1) as thread:
        position, piece = positions.integer(thread.x), keys + 4 * (width * thread.x + layout.head_size * thread.y)
        with builder.when(equal(remainder(position + 1, block_size), 0)):
            slab, first = pool.locate(slots.integer(thread.x) + 1 - block_size, layer)
            slab.write(thread, KEYS, first + thread.y, piece.real)
    return builder.finish()


def pick_blocks(layout: PageLayout, heads: int, budget: Budget) -> PrimFunc:
    """In each round, a block for each thread joins the best so far, which are kept best first."""
    builder, tokens, block_size, wanted = Builder(), size("tokens"), budget.block_size, budget.blocks
    width = heads * block_size * layout.head_size
    queries = builder.tensor("queries", (tokens, width), "float32")
    pool, sequences = Pool(builder, layout), SequenceTensors(builder)
    outputs = builder.tensor("picks", (tokens, wanted + 1), "int32")
    with builder.launch(tokens, warps=WARPS) as thread:
        sequence, position = locate_token(thread, sequences, thread.x)
        whole, picks = builder.let(quotient(position + 1, block_size)), (outputs + 4 * (wanted + 1) * thread.x).pin()
        with thread.share(wanted + 1) as at, builder.when(select(at < wanted, whole, integer(0)) <= wanted):
            (picks + 4 * at).store(select(at < wanted, smaller(at, whole), whole))
        with builder.when(whole > wanted):
            pages = (sequences.table + 4 * sequence * integer(sequences.table_width)).pin()
            keys, numbers = (builder.shared(wanted + THREADS, "int32") for _ in range(2))
            best_keys, best_numbers = (builder.shared(wanted, "int32") for _ in range(2))
            with builder.loop(pieces(whole, THREADS)) as turn:
                block, kept = builder.let(turn * THREADS + thread.index), builder.let(smaller(turn * THREADS, wanted))
                with builder.when(block < whole):
                    slab = pool.slab(pages.integer(quotient(block * block_size, PAGE_TOKENS)), sequences.layer)
                    slot = builder.let(remainder(block * block_size, PAGE_TOKENS))
                    score = _score(slab, slot, queries + 4 * width * thread.x, heads, block_size)
                    keys[kept + thread.index], numbers[kept + thread.index] = integer(magnitude_bits(score)), block
                builder.barrier()
                count = builder.let(kept + smaller(whole - turn * THREADS, THREADS))
                with _deal(thread, count) as at:
                    rank = rank_of(builder, keys.__getitem__, count, at)
                    with builder.when(rank < wanted):
                        best_keys[rank], best_numbers[rank] = keys[at], numbers[at]
                builder.barrier()
                with _deal(thread, smaller(count, wanted)) as at:
                    keys[at], numbers[at] = best_keys[at], best_numbers[at]
                builder.barrier()
            with thread.share(wanted) as at:
                (picks + 4 * rank_of(builder, lambda other: 0 - numbers[other], wanted, at)).store(numbers[at])
    return builder.finish()


@contextmanager
def _deal(thread: Thread, count: Expr) -> Iterator[Expr]:
    with thread.builder.loop(pieces(count - thread.index, THREADS)) as turn:
        yield thread.builder.let(turn * THREADS + thread.index)


def _score(slab: Slab, first_slot: Expr, query: Pointer, heads: int, block_size: int) -> Expr:
    builder, piece_size = query.builder, slab.layout.head_size
    score, tile = builder.register(real(0)), max(count for count in range(1, TILE_HEADS + 1) if heads % count == 0)
    with builder.loop(heads // tile) as turn:
        totals = [builder.register(real(0)) for _ in range(tile)]
        with builder.loop(piece_size) as dimension, builder.loop(block_size // 4) as four:
            keys = slab.read_four(KEYS, first_slot + 4 * four, dimension)
            for head, total in enumerate(totals):
                first = builder.let(((turn * tile + head) * block_size + 4 * four) * piece_size + dimension)
                for piece, key in enumerate(keys):
                    total.value = fma(key, query.real(first + piece * piece_size), total.value)
        for total in totals:
            score.value += at_least(total.value, 0)
    return score.value
