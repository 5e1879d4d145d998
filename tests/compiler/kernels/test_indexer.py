"""Sparse attention against NumPy, from storing the keys of blocks to attending, on every CPU variant and on GPUs."""

import numpy as np
import pytest

from precast.compiler.kernels.cpu import attention as cpu_attention
from precast.compiler.kernels.cpu import indexer as cpu_indexer
from precast.compiler.kernels.gpu import attention as gpu_attention
from precast.compiler.kernels.gpu import indexer as gpu_indexer
from precast.compiler.kernels.layouts import PageLayout
from precast.models.ops import Budget
from support.gpu import PLACES, Gpu, attention_parts, unset
from support.kernels import Kernel

LAYER, PAGES, INDEX_HEADS, PIECE = 1, 100, 5, 3
HEAD_SIZE, KV_HEADS = 20, 2
SEQUENCES = [(1100, 2), (170, 30), (3, 3)]
"""Each one's length, and how many of its last tokens are in the step. The second passes the budgets within it."""
SHAPES = {"4": (Budget(4, 37), 3), "16": (Budget(16, 9), 13)}
"""With the query heads of each KV head."""


INDEX, LAYOUT = PageLayout("f32", 2, 1, PIECE, PIECE), PageLayout("f16", 2, KV_HEADS, HEAD_SIZE)


def on_cpu(shape):
    budget, group = SHAPES[shape]
    append = Kernel(lambda _: cpu_indexer.append_blocks(INDEX, budget.block_size))
    pick = Kernel(lambda _: cpu_indexer.pick_blocks(INDEX, INDEX_HEADS, budget))
    attend = Kernel(
        lambda each: cpu_attention.attention(each, LAYOUT, KV_HEADS * group, 0.3, budget=budget), tiled=True
    )
    return (
        append,
        lambda *inputs: pick(*inputs, outputs=[((len(inputs[0]), budget.blocks + 1), np.int32)]),
        lambda *inputs: attend(*inputs, outputs=[(inputs[0].shape, np.float32)]),
    )


def on_gpu(gpu, shape):
    budget, group = SHAPES[shape]
    op = gpu_attention.Attend(LAYOUT, LAYER, KV_HEADS * group, 0.3, None, budget=budget)
    run = gpu.load(
        {
            "append": gpu_indexer.append_blocks(INDEX, budget.block_size),
            "pick": gpu_indexer.pick_blocks(INDEX, INDEX_HEADS, budget),
            "attend": gpu_attention.attend(gpu.instructions, op),
        }
    )

    def attend(queries, *inputs):
        return run("attend", queries, *inputs, attention_parts(op), unset(*queries.shape))[-1]

    return (
        lambda *inputs: run("append", *inputs)[0],
        lambda *inputs: run("pick", *inputs, unset(len(inputs[0]), budget.blocks + 1, dtype=np.int32))[-1],
        attend,
    )


@pytest.fixture(scope="module", params=["cpu", *PLACES])
def place(request):
    return None if request.param == "cpu" else Gpu.at(request)


@pytest.fixture(scope="module", params=SHAPES)
def kernels(request, place):
    return request.param, *(on_gpu(place, request.param) if place else on_cpu(request.param))


def step(random):
    """Return the tensors of the sequences, and each token's sequence and position."""
    lengths, counts = np.array(SEQUENCES, np.int32).T.copy()
    table, free = np.zeros((len(lengths), 70), np.int32), iter(random.permutation(PAGES - 1) + 1)
    for row, length in zip(table, lengths, strict=True):
        row[: -(-length // 16)] = [next(free) for _ in range(0, length, 16)]
    tokens = [(n, at) for n, (length, count) in enumerate(SEQUENCES) for at in range(length - count, length)]
    return (np.cumsum([0, *counts], dtype=np.int32), lengths, table), tokens


@pytest.mark.parametrize("ties", [False, True])
def test_picks_are_the_best_blocks_and_the_earliest_of_equals(kernels, ties):
    (shape, append, pick, _), random = kernels, np.random.default_rng(0)
    budget, (sequences, tokens) = SHAPES[shape][0], step(random)
    size = budget.block_size

    def draw(*extents):
        return (random.integers(-1, 2, extents) if ties else random.normal(size=extents)).astype(np.float32)

    pool, blocks = unset(PAGES, INDEX.page_bytes, dtype=np.uint8), []
    for pages, (length, _) in zip(sequences[2], SEQUENCES, strict=True):
        keys, positions = draw(length, size * PIECE), np.arange(length, dtype=np.int32)
        # The emulator is slow, so most tokens that complete no block are left out.
        at = positions[(positions % size == size - 1) | (positions < 20)]
        pool = append(pool, keys[at], at, pages[at // 16] * 16 + at % 16, LAYER)
        blocks.append(keys[size - 1 :: size].astype(float))

    queries = draw(len(tokens), INDEX_HEADS * size * PIECE)
    for (sequence, position), query, picks in zip(tokens, queries, pick(queries, pool, *sequences, LAYER), strict=True):
        whole = (position + 1) // size
        scores = np.maximum(blocks[sequence][:whole] @ query.reshape(INDEX_HEADS, -1).T, 0).sum(axis=1)
        best = sorted(np.argsort(-scores, kind="stable")[: budget.blocks])
        assert picks[: len(best) + 1].tolist() == [*best, whole]

    picks = pick(np.full_like(queries, np.nan), pool, *sequences, LAYER)
    assert picks[0, :-1].tolist() == list(range(budget.blocks))


def test_attention_reads_the_picked_blocks_and_no_others(kernels, place):
    (shape, _, _, attend), random = kernels, np.random.default_rng(1)
    (budget, group), (sequences, tokens) = SHAPES[shape], step(random)
    size, queries = budget.block_size, random.normal(size=(len(tokens), KV_HEADS, group, HEAD_SIZE))
    cached = random.normal(size=(2, len(SEQUENCES), 1100, KV_HEADS, HEAD_SIZE)).astype(np.float16)
    pool = unset(PAGES, LAYOUT.page_bytes, dtype=np.uint8)
    picks, expected = np.zeros((len(tokens), budget.blocks + 1), np.int32), []
    for (sequence, position), query, row in zip(tokens, queries, picks, strict=True):
        whole = (position + 1) // size
        own = [*sorted(random.permutation(whole)[: budget.blocks]), whole]
        row[: len(own)] = own
        seen = [at for block in own for at in range(block * size, (block + 1) * size) if at <= position]
        for at in seen:
            slabs = pool[sequences[2][sequence, at // 16], : 2 * KV_HEADS * LAYOUT.slab_bytes].view(np.float16)
            slabs = slabs.reshape(2, KV_HEADS, 2, -1)[LAYER]
            slabs[:, 0].reshape(KV_HEADS, -1, 16)[:, :HEAD_SIZE, at % 16] = cached[0, sequence, at]
            slabs[:, 1].reshape(KV_HEADS, 16, -1)[:, at % 16, :HEAD_SIZE] = cached[1, sequence, at]
        keys, values = cached[:, sequence, seen].astype(float)
        weights = np.exp(0.3 * np.einsum("hgd,phd->hgp", query, keys))
        expected.append(np.einsum("hgp,phd->hgd", weights / weights.sum(-1, keepdims=True), values).ravel())
    found = attend(queries.reshape(len(tokens), -1).astype(np.float32), picks, pool, *sequences, LAYER)
    # A GPU multiplies queries and weights in f16.
    np.testing.assert_allclose(found, expected, atol=1e-3 if place else 5e-6)
