"""RoPE, the paged cache, and plain and latent attention, for every type of cache, against NumPy."""

import functools

import ml_dtypes
import numpy as np
import pytest

from precast.compiler.kernels.gpu import attention, latent, pages, rope
from precast.compiler.kernels.layouts import PageLayout
from support.gpu import unset

LAYER, LATENT_PAIRS = 1, 5
CACHES = {
    "f16": (4, PageLayout("f16", 2, 1, 128)),
    "bf16": (3, PageLayout("bf16", 2, 1, 20)),
    "f32": (2, PageLayout("f32", 2, 2, 48)),
    "q8": (4, PageLayout("q8", 2, 2, 72)),
    # Two blocks of heads with one to spare, two stages of a query, and a second dimension for some threads.
    "latent_q8": (19, PageLayout("q8", 2, 1, 271, latent=261)),
    "latent_bf16": (2, PageLayout("bf16", 2, 1, 31, latent=21)),
}
"""Query heads, and what they read."""


@pytest.fixture(scope="module")
def run(gpu):
    kernels = {"rotations": rope.rotations(20), "rope": rope.apply_rope(3, 20)}
    for name, (heads, layout) in CACHES.items():
        attend = latent.latent_attention if layout.latent else attention.attend_splits
        kernels |= {
            f"append_{name}": pages.append(layout),
            f"copy_pages_{name}": pages.copy_pages(layout),
            f"rotate_keys_{name}": pages.rotate_keys(layout, LATENT_PAIRS if layout.latent else None),
            f"attend_{name}": attend(layout, heads, layout.head_size**-0.5),
        }
        if not layout.latent:
            kernels[f"merge_{name}"] = attention.merge_splits(heads, layout.head_size)
    return gpu.load(kernels)


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rotated(heads, angles):
    first, second, rest = np.split(heads.astype(float), [angles.shape[-1], 2 * angles.shape[-1]], axis=-1)
    turned = (first + 1j * second) * np.exp(1j * angles.astype(float))
    return np.concatenate([turned.real, turned.imag, rest], axis=-1)


def as_stored(heads, dtype):
    if dtype != "q8":
        return heads.astype({"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}[dtype]).astype(float)
    groups = np.split(heads, range(32, heads.shape[-1], 32), axis=-1)
    tops = [np.abs(group).max(-1, keepdims=True) for group in groups]
    stored = [np.rint(group * (np.float32(127) / top)) * (top / 127) for group, top in zip(groups, tops, strict=True)]
    return np.concatenate(stored, axis=-1).astype(float)


class Cache:
    """One sequence on scattered pages of a pool whose other bytes are NaN."""

    def __init__(self, run, name):
        self.run, self.name, (self.heads, self.layout) = run, name, CACHES[name]
        self.head_size, splits = self.layout.head_size, latent.split_count(self.heads)
        # Long enough to use every split, and for the first to take a second turn.
        self.length = latent.STRETCH * (splits if self.layout.latent else attention.SPLITS) + 51
        count = 2 * (self.length // 16 + 3)
        self.table, self.spare = np.random.default_rng(0).permutation(count).astype(np.int32).reshape(2, -1)
        self.keys, self.values = (random(seed, self.length, self.layout.heads, self.head_size) for seed in (1, 2))
        self.pool = self.append(unset(count, self.layout.page_bytes, dtype=np.uint8), slice(None))

    def append(self, pool, part, keys=None):
        sides = [self.keys[part] if keys is None else keys, self.values[part]][: 1 if self.layout.latent else 2]
        rows = (side.reshape(len(side), -1) for side in sides)
        return self.run(f"append_{self.name}", pool, *rows, self.slots(self.table)[part], LAYER)[0]

    def slots(self, table):
        return (table[:, None] * 16 + np.arange(16, dtype=np.int32)).ravel()[: self.length]

    def queries(self, positions):
        return np.stack([2 * random(3 + position, self.heads, self.head_size) for position in positions])

    def attend(self, chunks, pool=None, table=None):
        """Each chunk, a range of positions, is a sequence of the step."""
        queries = np.concatenate([self.queries(chunk) for chunk in chunks]).reshape(-1, self.heads * self.head_size)
        starts, lengths = np.cumsum([0, *map(len, chunks)], dtype=np.int32), np.int32([chunk.stop for chunk in chunks])
        tables = np.tile((self.table if table is None else table)[: -(-lengths.max() // 16)], (len(chunks), 1))
        inputs = f"attend_{self.name}", queries, self.pool if pool is None else pool, starts, lengths, tables, LAYER
        if self.layout.latent:
            parts = unset(*latent.parts_shape(self.layout, self.heads))
            return self.run(*inputs, parts, unset(len(queries), self.heads * self.layout.latent))[-1]
        parts = unset(len(queries), self.heads * attention.SPLITS * attention.part_size(self.head_size))
        return self.run(f"merge_{self.name}", self.run(*inputs, parts)[-1], unset(*queries.shape))[-1]

    def expected(self, positions, keys=None):
        keys = as_stored(self.keys, self.layout.dtype) if keys is None else keys
        values = keys[..., -self.layout.latent :] if self.layout.latent else as_stored(self.values, self.layout.dtype)
        queries = self.queries(positions).reshape(len(positions), self.layout.heads, -1, self.head_size)
        scores = queries @ keys.transpose(1, 2, 0) * self.head_size**-0.5
        weights = np.exp(scores) * (np.arange(self.length) <= np.reshape(positions, (-1, 1, 1, 1)))
        return (weights / weights.sum(-1, keepdims=True) @ values.transpose(1, 0, 2)).reshape(len(positions), -1)


@pytest.fixture(scope="module")
def caches(run):
    return functools.cache(lambda name: Cache(run, name))


@pytest.fixture(params=CACHES)
def cache(request, caches):
    return caches(request.param)


def test_attention_matches_numpy_with_the_same_bits_alone_and_among_others(cache):
    chunks = [range(3), range(15, 18), range(126, 130), range(cache.length - 2, cache.length)]
    positions = [position for chunk in chunks for position in chunk]
    together = cache.attend(chunks)
    np.testing.assert_allclose(together, cache.expected(positions), atol=2e-5, equal_nan=False)
    for row in (0, 4, 7, 8, 11):
        assert cache.attend([range(positions[row], positions[row] + 1)]).tobytes() == together[row].tobytes()


@pytest.mark.parametrize("name", ["bf16", "latent_bf16"])
def test_each_of_more_sequences_than_a_warp_has_lanes_or_a_wave_tokens_finds_its_own_length(caches, name):
    cache, positions = caches(name), list(range(latent.WAVE + 3))
    found = cache.attend([range(position, position + 1) for position in positions])
    np.testing.assert_allclose(found, cache.expected(positions), atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("name", ["latent_q8", "latent_bf16"])
def test_nan_in_a_latent_key_reaches_every_output_that_sees_it_and_no_other(caches, name):
    cache = caches(name)
    key = cache.keys[130:131].copy()
    key[..., 0] = np.nan
    found = cache.attend([range(129, 132)], cache.append(cache.pool, slice(130, 131), key))
    assert found[0].tobytes() == cache.attend([range(129, 130)]).tobytes()
    assert np.isnan(found[1:]).all()


def test_copied_positions_give_the_same_bits_and_rotated_keys_are_as_if_moved(cache):
    sources, destinations, chunk = cache.slots(cache.table)[:40], cache.slots(cache.spare)[:40], range(38, 40)
    pool = cache.run(f"copy_pages_{cache.name}", cache.pool, sources, destinations)[0]
    assert cache.attend([chunk], pool, cache.spare).tobytes() == cache.attend([chunk]).tobytes()

    dtype, pairs = cache.layout.dtype, LATENT_PAIRS if cache.layout.latent else cache.head_size // 2
    frequencies = np.geomspace(1, 1e-3, pairs, dtype=np.float32)
    pool = cache.run(f"rotate_keys_{cache.name}", pool, destinations, np.int32([-7]), frequencies)[0]
    keys = as_stored(rotated(as_stored(cache.keys, dtype), -7 * frequencies).astype(np.float32), dtype)
    # A value near a tie may round the other way.
    np.testing.assert_allclose(cache.attend([chunk], pool, cache.spare), cache.expected(chunk, keys), atol=5e-3)


def test_rope_matches_numpy_at_far_positions(run):
    positions, frequencies = np.int32([0, 1, 77, 131_071]), np.geomspace(1, 1e-5, 10, dtype=np.float32)
    table, x = run("rotations", positions, frequencies, unset(4, 20))[-1], random(0, 4, 3, 20)
    expected = rotated(x, (positions.astype(np.float32)[:, None] * frequencies)[:, None])
    np.testing.assert_allclose(
        run("rope", x.reshape(4, -1), table, unset(4, 60))[-1], expected.reshape(4, -1), atol=2e-6
    )
