"""A cache of latents and attention over it, against NumPy."""

import numpy as np
import pytest

from precast.compiler.kernels.cpu import pages
from precast.compiler.kernels.cpu.latent import latent_attention
from precast.compiler.kernels.layouts import PageLayout
from support import recurrence
from support.kernels import Kernel, as_stored, floats, rotated
from support.mixtures import random

LENGTH, PAGES, LAYER = 150, 24, 1
TABLE = np.random.default_rng(0).permutation(PAGES)[:10].astype(np.int32)
SLOTS = (TABLE[:, None] * 16 + np.arange(16, dtype=np.int32)).ravel()[:LENGTH]


def appender(layout):
    """Return a way to put keys in a pool whose other bytes are NaN."""
    kernel, empty = Kernel(lambda _: pages.append(layout)), np.full((PAGES, layout.page_bytes), 0xFF, np.uint8)
    return lambda keys, slots: kernel(empty, keys, slots, LAYER)


@pytest.mark.parametrize(
    ("dtype", "heads", "turning", "latent", "tiled"), [("f16", 53, 16, 64, True), ("q8", 5, 10, 35, False)]
)
def test_attention_matches_numpy_with_the_same_bits_in_any_chunks(dtype, heads, turning, latent, tiled):
    layout = PageLayout(dtype, 2, 1, turning + latent, latent)
    keys, queries = random(0, LENGTH, layout.head_size), random(1, LENGTH, heads * layout.head_size)
    pool = appender(layout)(keys, SLOTS)
    kernel = Kernel(lambda isa: latent_attention(isa, layout, heads, 0.2), tiled)

    def attend(edges):
        """Each chunk poses as a sequence of its own, on the same pages."""
        edges = np.int32(edges)
        table, part = np.tile(TABLE, (len(edges) - 1, 1)), queries[edges[0] : edges[-1]]
        return kernel(part, pool, edges - edges[0], edges[1:], table, LAYER, outputs=floats(len(part), heads * latent))

    whole = attend([0, LENGTH])
    expected = recurrence.latent_attention(queries, as_stored(keys, dtype), latent, 0.2)
    np.testing.assert_allclose(whole, expected, atol=2e-5)
    assert attend([0, 1, 2, 15, 16, 17, 20, 127, 128, 129, 134, LENGTH]).tobytes() == whole.tobytes()
    for position in (0, 127, 128):
        assert attend([position, position + 1]).tobytes() == whole[position].tobytes()


def test_copying_and_rotating_latents_gives_what_appending_them_would():
    layout, keys, frequencies = PageLayout("q8", 2, 1, 45, 35), random(0, LENGTH, 45), np.float32(0.5 ** np.arange(5))
    append, free = appender(layout), np.setdiff1d(np.arange(PAGES * 16, dtype=np.int32), SLOTS)[3 : 3 + LENGTH]
    pool = append(keys, SLOTS)
    copied = Kernel(lambda _: pages.copy_pages(layout))(pool, SLOTS, free)
    assert np.array_equal(copied, pool & append(keys, free))

    keys = as_stored(keys, "q8")
    keys[9:, :10] = rotated(keys[9:, :10], -7 * frequencies)
    turned = Kernel(lambda _: pages.rotate_keys(layout, 5))(pool, SLOTS[9:], np.int32([-7]), frequencies)
    slabs = turned[TABLE, layout.slab_bytes : 2 * layout.slab_bytes]
    codes, scales = slabs[:, : layout.start_of(1)].view(np.int8), slabs[:, layout.start_of(1) :].view(np.float32)
    found = codes.reshape(10, 48, 16) * scales.reshape(10, 2, 16).repeat(32, axis=1)[:, :48]
    np.testing.assert_allclose(found.swapaxes(1, 2).reshape(-1, 48)[:LENGTH, :45], keys, atol=2e-2)
