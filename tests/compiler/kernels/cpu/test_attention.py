"""RoPE, the paged cache and attention, each against NumPy."""

import numpy as np
import pytest

from precast.compiler.kernels.cpu import attention as sharing
from precast.compiler.kernels.cpu import attention_task, pages, rope
from precast.compiler.kernels.cpu.attention import attention
from precast.compiler.kernels.layouts import KEYS, PageLayout
from precast.compiler.weights.quantization.encode import encode_vector
from support.kernels import Kernel, as_stored, floats, rotated

LENGTH, PAGES, LAYER = 275, 40, 1
KV_TYPES = ["f16", "bf16", "f32", "q8", "q12"]


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def causal_attention(queries, keys, values, window=LENGTH, cap=None, sinks=None):
    keys, values = (side.repeat(queries.shape[1] // side.shape[1], axis=1) for side in (keys, values))
    scores = np.einsum("qhd,khd->hqk", queries, keys) * queries.shape[-1] ** -0.5
    scores = cap * np.tanh(scores / cap) if cap else scores
    largest = scores.max(-1, keepdims=True)
    weights = np.triu(np.tril(np.exp(scores - largest)), 1 - window)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None, None] - largest))
    return np.einsum("hqk,khd->qhd", weights / total, values)


def assert_close(found, expected, dtype):
    """For q12, `expected` is from queries and keys that were not rounded. They and a weight's share of fifteen bits
    each err by up to 0.15% of what a row's outputs typically are.
    """
    errors = found - expected.reshape(found.shape)
    if dtype == "q12":
        assert (errors.std(axis=1) < 0.004 * found.std(axis=1)).all()
    else:
        assert np.abs(errors).max() < 2e-5


class Cache:
    """One sequence on scattered pages of a pool whose other bytes are NaN."""

    def __init__(self, dtype, kv_heads, head_size):
        self.layout = PageLayout(dtype, 2, kv_heads, head_size)
        self.table = np.random.default_rng(0).permutation(PAGES)[:18].astype(np.int32)
        self.slots = (self.table[:, None] * 16 + np.arange(16, dtype=np.int32)).ravel()[:LENGTH]
        self.keys, self.values = (random(seed, LENGTH, kv_heads, head_size) for seed in (1, 2))
        self.append = Kernel(lambda _: pages.append(self.layout))
        self.pool = self.filled(self.slots, self.keys)

    def filled(self, slots, keys):
        empty = np.full((PAGES, self.layout.page_bytes), 0xFF, np.uint8)
        return self.append(empty, keys.reshape(LENGTH, -1), self.values.reshape(LENGTH, -1), slots, LAYER)

    def stored_keys(self, pool):
        layout = self.layout
        slabs = pool[:, : 2 * layout.heads * layout.slab_bytes].reshape(PAGES, 2, layout.heads, -1)[self.table, LAYER]
        keys = slabs[..., : layout.side_bytes(KEYS)].view(layout.element(KEYS)).reshape(18, layout.heads, -1, 16)
        if layout.paired:
            keys = keys.reshape(18, layout.heads, -1, 16, 2).swapaxes(3, 4).reshape(keys.shape)
        with np.errstate(invalid="ignore"):
            keys = keys[:, :, : layout.head_size].astype(float)
        if layout.scale_groups:
            scales = slabs[..., layout.start_of(2) :].view(np.float32).reshape(18, layout.heads, -1, 16)
            keys *= scales.repeat(layout.head_size if layout.paired else 32, axis=2)[:, :, : layout.head_size]
        return keys.transpose(0, 3, 1, 2).reshape(-1, layout.heads, layout.head_size)[:LENGTH]


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_size"),
    [("f16", 6, 2, 64), ("bf16", 2, 2, 20), ("f32", 7, 1, 96), ("q8", 4, 1, 48), ("f16", 2, 1, 256), ("q12", 6, 2, 40)],
)
def test_attention_matches_numpy_with_the_same_bits_in_any_chunks(dtype, heads, kv_heads, head_size):
    cache, queries = Cache(dtype, kv_heads, head_size), random(3, LENGTH, heads * head_size) * 2
    kernel = Kernel(lambda isa: attention(isa, cache.layout, heads, head_size**-0.5), tiled=True)

    def attend(edges):
        """Each chunk poses as a sequence of its own, on the same pages."""
        edges = np.int32(edges)
        table, part = np.tile(cache.table, (len(edges) - 1, 1)), queries[edges[0] : edges[-1]]
        return kernel(part, cache.pool, edges - edges[0], edges[1:], table, LAYER, outputs=floats(*part.shape))

    whole = attend([0, LENGTH])
    expected = causal_attention(
        queries.reshape(LENGTH, heads, -1), as_stored(cache.keys, dtype), as_stored(cache.values, dtype, values=True)
    )
    assert_close(whole, expected, dtype)
    chunked = attend([0, 1, 2, 15, 16, 17, 20, 127, 128, 129, 134, 250, 257, 274, LENGTH])
    assert chunked.tobytes() == whole.tobytes()
    assert attend([256, 257]).tobytes() == whole[256].tobytes()


@pytest.mark.parametrize(("dtype", "heads", "window"), [("q8", 1, 3), ("f16", 4, 130), ("q12", 1, 130)])
def test_a_window_reads_no_freed_page_and_has_the_same_bits_in_any_chunks(dtype, heads, window):
    cache, queries = Cache(dtype, 1, 20), random(3, LENGTH, heads * 20) * 2
    kernel = Kernel(lambda isa: attention(isa, cache.layout, heads, 20**-0.5, window), tiled=True)
    unwritten = np.setdiff1d(np.arange(PAGES), cache.table)[0]

    def attend(edges):
        edges = np.int32(edges)
        freed = np.arange(len(cache.table)) < (edges[:-1, None] - window + 1) // 16
        table = np.where(freed, unwritten, cache.table).astype(np.int32)
        return kernel(queries, cache.pool, edges, edges[1:], table, LAYER, outputs=floats(*queries.shape))

    whole = attend([0, LENGTH])
    sides = as_stored(cache.keys, dtype), as_stored(cache.values, dtype, values=True)
    expected = causal_attention(queries.reshape(LENGTH, heads, -1), *sides, window)
    assert_close(whole, expected, dtype)
    for edges in (range(LENGTH + 1), [0, 2, 17, 127, 131, 146, 161, 250, 259, 274, LENGTH]):
        assert attend(edges).tobytes() == whole.tobytes()


@pytest.mark.parametrize("scratch", [1 << 19, 6000], ids=["one wave", "several waves"])
def test_splits_on_threads_of_their_own_merge_to_the_same_bits(monkeypatch, scratch):
    for module in (sharing, attention_task):
        monkeypatch.setattr(module, "SPLIT", 32)
    monkeypatch.setattr(attention_task, "BLOCK", 32)
    monkeypatch.setattr(attention_task, "BLOCK_PAGES", 2)
    monkeypatch.setattr(attention_task.Task, "tile_pages", lambda *_: 1)
    monkeypatch.setattr(sharing, "SCRATCH_BYTES", scratch)
    cache, queries, sinks = Cache("f32", 1, 20), random(3, LENGTH, 2 * 20) * 2, np.float32([-1, 3])
    kernel = Kernel(lambda isa: attention(isa, cache.layout, 2, 20**-0.5, 150, sinks=True))

    def attend(*spans):
        rows, starts = np.concatenate([np.arange(*span) for span in spans]), np.cumsum([0, *np.diff(spans).ravel()])
        sequences = np.int32(starts), np.int32(spans)[:, 1].copy(), np.tile(cache.table, (len(spans), 1))
        return rows, kernel(
            queries[rows], encode_vector(sinks), cache.pool, *sequences, LAYER, outputs=floats(len(rows), 40)
        )

    _, whole = attend((0, LENGTH))
    assert_close(
        whole, causal_attention(queries.reshape(LENGTH, 2, -1), cache.keys, cache.values, 150, None, sinks), "f32"
    )
    for spans in ([(274, 275)], [(180, 182)], [(95, 97), (3, 4)], [(255, 257), (128, 129)]):
        rows, found = attend(*spans)
        assert found.tobytes() == whole[rows].tobytes()


def test_the_largest_sums_of_q12_are_exact_in_floats_and_in_integers():
    cache = Cache("q12", 1, 256)
    cache.values[:] = 1
    pool = cache.filled(cache.slots, np.ones_like(cache.keys))
    kernel = Kernel(lambda isa: attention(isa, cache.layout, 1, 1.0), tiled=True)
    sequence = np.int32([0, 1]), np.int32([LENGTH]), cache.table[None]
    found = kernel(np.ones((1, 256), np.float32), pool, *sequence, LAYER, outputs=floats(1, 256))
    np.testing.assert_allclose(found, 1, rtol=0.002)


def test_capped_scores_beside_sinks_match_numpy_with_the_same_bits_for_selected_tokens():
    cache, queries, sinks = Cache("f32", 1, 20), random(3, LENGTH, 8 * 20) * 2, np.linspace(-30, 6, 8, dtype=np.float32)
    edges, rows = np.int32([0, 5, 140, LENGTH]), np.int32([0, 4, 5, 139, 200, 274])

    def attend(*first):
        kernel = Kernel(lambda isa: attention(isa, cache.layout, 8, 20**-0.5, 130, 2.0, True, len(first) > 1))
        sequences = edges, edges[1:], np.tile(cache.table, (3, 1))
        return kernel(*first, encode_vector(sinks), cache.pool, *sequences, LAYER, outputs=floats(*first[0].shape))

    whole = attend(queries)
    expected = causal_attention(queries.reshape(LENGTH, 8, -1), cache.keys, cache.values, 130, 2.0, sinks)
    np.testing.assert_allclose(whole, expected.reshape(LENGTH, -1), atol=2e-6)
    assert attend(queries[rows], rows).tobytes() == whole[rows].tobytes()


@pytest.mark.parametrize("window", [None, 40])
def test_tokens_of_an_image_see_its_end_with_the_same_bits_wherever_a_chunk_starts(window):
    cache, queries = Cache("f32", 1, 20), random(3, LENGTH, 2 * 20) * 2
    kernel = Kernel(lambda isa: attention(isa, cache.layout, 2, 20**-0.5, window, two_way=True), tiled=True)
    positions = np.arange(LENGTH, dtype=np.int32)
    visible = positions + 1
    visible[5:12], visible[70:260] = 12, 260

    def attend(start, end):
        sequence, part = (np.int32([0, end - start]), np.int32([end]), cache.table[None]), queries[start:end]
        return kernel(part, visible[start:end], cache.pool, *sequence, LAYER, outputs=floats(*part.shape))

    seen = (positions < visible[:, None]) & (positions > positions[:, None] - (window or LENGTH))
    weights = np.exp(queries.reshape(LENGTH, 2, 20) @ cache.keys[:, 0].T.astype(float) * 20**-0.5) * seen[:, None]
    whole, expected = attend(0, LENGTH), weights / weights.sum(-1, keepdims=True) @ cache.values[:, 0]
    np.testing.assert_allclose(whole, expected.reshape(LENGTH, -1), atol=2e-5)
    for start, end in ((9, 12), (112, 261), (259, 260)):
        assert attend(start, end).tobytes() == whole[start:end].tobytes()


def test_rope_matches_numpy_at_any_position():
    positions, frequencies = np.int32([0, 1, 77, 8191, 1_048_575]), np.float32(10000.0 ** -np.linspace(0, 1, 21))
    x, angles = random(0, 5, 3, 42), positions.astype(np.float32)[:, None] * frequencies
    table = Kernel(lambda _: rope.rotations(42))(positions, frequencies, outputs=floats(5, 42))
    result = Kernel(lambda _: rope.apply_rope(3, 42))(x.reshape(5, -1), table, outputs=floats(5, 126))
    np.testing.assert_allclose(result, rotated(x, angles[:, None]).reshape(5, -1), atol=1e-6)


@pytest.mark.parametrize("dtype", KV_TYPES)
def test_copied_slots_hold_what_appending_there_would(dtype):
    cache = Cache(dtype, 2, 40)
    free = np.setdiff1d(np.arange(PAGES * 16, dtype=np.int32), cache.slots)[3 : 3 + LENGTH]
    copied = Kernel(lambda _: pages.copy_pages(cache.layout))(cache.pool, cache.slots, free)
    assert np.array_equal(copied, cache.pool & cache.filled(free, cache.keys))


@pytest.mark.parametrize("dtype", KV_TYPES)
def test_rotating_keys_turns_only_the_chosen_slots(dtype):
    cache, frequencies = Cache(dtype, 2, 40), np.float32(10000.0 ** -np.linspace(0, 1, 20))
    cache.pool[:, : 2 * cache.layout.slab_bytes] = 0
    before = cache.stored_keys(cache.pool)
    np.testing.assert_allclose(before, as_stored(cache.keys, dtype), rtol=3e-7, atol=1.2e-3 * (dtype == "q12"))
    pool = Kernel(lambda _: pages.rotate_keys(cache.layout))(cache.pool, cache.slots[9:], np.int32([-70]), frequencies)
    after = cache.stored_keys(pool)
    assert np.array_equal(after[:9], before[:9])
    tolerance = {"f32": 1e-6, "f16": 2e-3, "bf16": 2e-2, "q8": 2e-2, "q12": 1.2e-3}[dtype]
    np.testing.assert_allclose(after[9:], rotated(before[9:], np.float32(-70) * frequencies), atol=tolerance)


def test_rotating_keys_leaves_the_dimensions_that_do_not_turn():
    cache, frequencies = Cache("f32", 1, 20), np.float32(0.5 ** np.arange(7))
    pool = Kernel(lambda _: pages.rotate_keys(cache.layout, 7))(cache.pool, cache.slots, np.int32([5]), frequencies)
    expected = np.concatenate([rotated(cache.keys[..., :14], 5 * frequencies), cache.keys[..., 14:]], axis=-1)
    np.testing.assert_allclose(cache.stored_keys(pool), expected, atol=1e-6)
