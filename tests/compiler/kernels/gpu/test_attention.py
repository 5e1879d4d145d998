"""RoPE, the paged cache, and plain and latent attention, for every type of cache, against NumPy."""

import functools

import ml_dtypes
import numpy as np
import pytest

from precast.compiler.kernels.gpu import attention, pages, rope
from precast.compiler.kernels.layouts import PageLayout
from support.gpu import attention_parts, unset

LAYER, LATENT_PAIRS = 1, 5
CACHES = {
    "f16": (4, PageLayout("f16", 2, 1, 128)),
    "bf16": (3, PageLayout("bf16", 2, 1, 20)),
    "f32": (2, PageLayout("f32", 2, 2, 48)),
    # Warps take slices of the dimensions of these.
    "q8": (14, PageLayout("q8", 2, 2, 136)),
    "latent_q8": (35, PageLayout("q8", 2, 1, 271, latent=261)),
    "latent_f16": (2, PageLayout("f16", 2, 1, 31, latent=21)),
}
"""Query heads, and what they read."""
OPS = {
    name: attention.Attend(layout, LAYER, heads, layout.head_size**-0.5, None)
    for name, (heads, layout) in CACHES.items()
}


@pytest.fixture(scope="module")
def run(gpu):
    kernels = {"rotations": rope.rotations(20), "rope": rope.apply_rope(3, 20)}
    for name, (_, layout) in CACHES.items():
        kernels |= {
            f"append_{name}": pages.append(layout),
            f"copy_pages_{name}": pages.copy_pages(layout),
            f"rotate_keys_{name}": pages.rotate_keys(layout, LATENT_PAIRS if layout.latent else None),
            f"attend_{name}": attention.attend(gpu.instructions, OPS[name]),
        }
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
        self.head_size, self.operand = self.layout.head_size, "bf16" if self.layout.dtype == "bf16" else "f16"
        # Where it costs little, more segments than are folded at once, or than a tile of a full step has blocks.
        self.length = attention.SEGMENT * (9 if self.head_size < 32 else 1) + 51
        # Each weight is rounded by up to half a unit in its last place, and values reach about 4.
        self.tolerance = 4 * {"f16": 2**-12, "bf16": 2**-9}[self.operand]
        count = 2 * (self.length // 16 + 3)
        self.table, self.spare = np.random.default_rng(0).permutation(count).astype(np.int32).reshape(2, -1)
        self.keys, self.values = (random(seed, self.length, self.layout.heads, self.head_size) for seed in (1, 2))
        self.pool = self.append(unset(count, self.layout.page_bytes, dtype=np.uint8), slice(None))

    def append(self, pool, part, sides=None):
        sides = sides or [self.keys[part], self.values[part]][: self.layout.sides]
        rows = (side.reshape(len(side), -1) for side in sides)
        return self.run(f"append_{self.name}", pool, *rows, self.slots(self.table)[part], LAYER)[0]

    def slots(self, table):
        return (table[:, None] * 16 + np.arange(16, dtype=np.int32)).ravel()[: self.length]

    def queries(self, positions):
        return np.stack([2 * random(3 + position, self.heads, self.head_size) for position in positions])

    def attend(self, chunks, pool=None, table=None, room=None, gain=1):
        """Each chunk, a range of positions, is a sequence of the step."""
        queries = np.concatenate([self.queries(chunk) for chunk in chunks]).reshape(-1, self.heads * self.head_size)
        starts, lengths = np.cumsum([0, *map(len, chunks)], dtype=np.int32), np.int32([chunk.stop for chunk in chunks])
        tables = np.tile((self.table if table is None else table)[: -(-lengths.max() // 16)], (len(chunks), 1))
        inputs = gain * queries, self.pool if pool is None else pool, starts, lengths, tables, LAYER
        outputs = attention_parts(OPS[self.name], room), unset(len(queries), self.heads * self.layout.value_size)
        return self.run(f"attend_{self.name}", *inputs, *outputs)[-1]

    def as_multiplied(self, heads):
        return as_stored(as_stored(heads, self.layout.dtype), self.operand)

    def expected(self, positions, keys=None, gain=1):
        keys = self.as_multiplied(self.keys if keys is None else keys)
        values = keys[..., -self.layout.latent :] if self.layout.latent else self.as_multiplied(self.values)
        queries = self.queries(positions).reshape(len(positions), self.layout.heads, -1, self.head_size)
        queries = as_stored(gain * queries * np.float32(self.head_size**-0.5 / np.log(2)), self.operand)
        weights = np.exp2(queries @ keys.transpose(1, 2, 0))
        weights *= np.arange(self.length) <= np.reshape(positions, (-1, 1, 1, 1))
        return (weights / weights.sum(-1, keepdims=True) @ values.transpose(1, 0, 2)).reshape(len(positions), -1)


@pytest.fixture(scope="module")
def caches(run):
    return functools.cache(lambda name: Cache(run, name))


@pytest.fixture(params=CACHES)
def cache(request, caches):
    return caches(request.param)


def test_attention_matches_numpy_with_the_same_bits_alone_batched_and_chunked(cache):
    chunks = [range(19), range(63, 66), range(254, 258), range(cache.length - 2, cache.length)]
    positions = [position for chunk in chunks for position in chunk]
    together = cache.attend(chunks)
    np.testing.assert_allclose(together, cache.expected(positions), atol=cache.tolerance, equal_nan=False)
    assert cache.attend(chunks[2:], room=1).tobytes() == together[22:].tobytes(), "with a block for each tile"
    for row in (0, 17, 19, 23, 24, 27):
        assert cache.attend([range(positions[row], positions[row] + 1)]).tobytes() == together[row].tobytes()


def test_equal_scores_give_the_mean_of_just_the_visible_values(cache):
    """These weights are exact, so that one position too many or too few shows."""
    chunks = [range(15, 18), range(cache.length - 1, cache.length)]
    expected = cache.expected([position for chunk in chunks for position in chunk], gain=0)
    np.testing.assert_allclose(cache.attend(chunks, gain=0), expected, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("name", ["bf16", "latent_f16"])
def test_each_sequence_of_a_full_step_finds_its_own_length(caches, name):
    cache = caches(name)
    positions = [*(number % 23 for number in range(attention.SHARING_TOKENS - 1)), cache.length - 1]
    found = cache.attend([range(position, position + 1) for position in positions])
    np.testing.assert_allclose(found, cache.expected(positions), atol=cache.tolerance, equal_nan=False)
    assert found[-1].tobytes() == cache.attend([range(cache.length - 1, cache.length)]).tobytes()


@pytest.mark.parametrize("name", ["f16", "f32", "latent_q8", "latent_f16"])
@pytest.mark.parametrize(("side", "dimension", "bad"), [(0, 0, np.nan), (-1, -1, np.nan), (-1, -1, 1e5)])
def test_a_bad_key_or_value_reaches_every_output_that_sees_it_and_no_other(caches, name, side, dimension, bad):
    cache = caches(name)
    sides = [each[10:11].copy() for each in (cache.keys, cache.values)[: cache.layout.sides]]
    sides[side][..., dimension] = bad
    found = cache.attend([range(9, 12)], cache.append(cache.pool, slice(10, 11), sides))
    assert found[0].tobytes() == cache.attend([range(9, 10)]).tobytes()
    assert np.isnan(found[1:]).all()


def test_a_bf16_cache_keeps_its_range(caches):
    cache, part = caches("bf16"), slice(0, 5)
    pool = cache.append(cache.pool, part, [cache.keys[part] * 2**40, cache.values[part] * 2**40])
    assert np.array_equal(cache.attend([range(5)], pool, gain=2**-40), cache.attend([range(5)]) * 2**40)


def test_copied_positions_give_the_same_bits_and_rotated_keys_are_as_if_moved(cache):
    sources, destinations, chunk = cache.slots(cache.table)[:40], cache.slots(cache.spare)[:40], range(38, 40)
    pool = cache.run(f"copy_pages_{cache.name}", cache.pool, sources, destinations)[0]
    assert cache.attend([chunk], pool, cache.spare).tobytes() == cache.attend([chunk]).tobytes()

    dtype, pairs = cache.layout.dtype, LATENT_PAIRS if cache.layout.latent else cache.head_size // 2
    frequencies = np.geomspace(1, 1e-3, pairs, dtype=np.float32)
    pool = cache.run(f"rotate_keys_{cache.name}", pool, destinations, np.int32([-7]), frequencies)[0]
    keys = rotated(as_stored(cache.keys, dtype), -7 * frequencies).astype(np.float32)
    # A value near a tie may round the other way.
    found = cache.attend([chunk], pool, cache.spare)
    np.testing.assert_allclose(found, cache.expected(chunk, keys), atol=max(5e-3, cache.tolerance))


def test_rope_matches_numpy_at_far_positions(run):
    positions, frequencies = np.int32([0, 1, 77, 131_071]), np.geomspace(1, 1e-5, 10, dtype=np.float32)
    table, x = run("rotations", positions, frequencies, unset(4, 20))[-1], random(0, 4, 3, 20)
    expected = rotated(x, (positions.astype(np.float32)[:, None] * frequencies)[:, None])
    np.testing.assert_allclose(
        run("rope", x.reshape(4, -1), table, unset(4, 60))[-1], expected.reshape(4, -1), atol=2e-6
    )
