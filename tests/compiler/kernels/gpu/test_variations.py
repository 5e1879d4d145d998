"""The kernels for what other families add to Llama, against NumPy."""

import numpy as np
import pytest

from precast.compiler.kernels.gpu import attention, pages, rope, rows
from precast.compiler.kernels.layouts import PageLayout
from precast.compiler.weights.quantization.encode import encode_vector
from support.gpu import unset
from support.mixtures import random

HEAD, TURNING, WINDOW, LENGTH = 20, 14, 37, 1100
LAYOUT = PageLayout("f32", 1, 1, HEAD)


@pytest.fixture(scope="module")
def run(gpu):
    return gpu.load(
        {
            "head_norm": rows.head_norm(3 * HEAD, HEAD, 1e-3),
            "arrange": rows.arrange(
                (3 * 300, 3 * 2), 3, ((0, 140, 19, 2), (None, 5, 0, 1), (1, 2, 0, 1), (0, 3, 0, 1))
            ),
            "rotations": rope.rotations(TURNING, 1.25),
            "rope": rope.apply_rope(3, HEAD, TURNING),
            "append": pages.append(LAYOUT),
            "attend": attention.attend_splits(LAYOUT, 1, HEAD**-0.5, WINDOW),
            "merge": attention.merge_splits(1, HEAD),
        }
    )


def test_a_norm_of_each_head_matches_numpy(run):
    x, weights = random(0, 4, 3, HEAD), random(1, HEAD)
    found = run("head_norm", x.reshape(4, -1), encode_vector(weights), unset(4, 3 * HEAD))[-1]
    expected = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-3) * weights
    np.testing.assert_allclose(found, expected.reshape(4, -1), atol=1e-5)


def test_heads_are_arranged_from_runs_of_columns(run):
    wide, narrow = random(0, 2, 3, 300), random(1, 2, 3, 2)
    expected = np.concatenate([wide[..., 19:299:2], np.zeros((2, 3, 5)), narrow, wide[..., :3]], axis=-1).reshape(2, -1)
    found = run("arrange", wide.reshape(2, -1), narrow.reshape(2, -1), unset(*expected.shape))[-1]
    assert np.array_equal(found, expected)


def test_partial_rope_turns_and_scales_only_the_start_of_a_head(run):
    x, positions, frequencies = random(0, 3, 3, HEAD), np.int32([0, 5, 900]), np.float32(0.5 ** np.arange(7))
    table = run("rotations", positions, frequencies, unset(3, TURNING))[-1]
    turned = (x[..., :7] + 1j * x[..., 7:14]) * 1.25 * np.exp(1j * (positions[:, None, None] * frequencies))
    expected = np.concatenate([turned.real, turned.imag, x[..., 14:]], axis=-1).reshape(3, -1)
    np.testing.assert_allclose(run("rope", x.reshape(3, -1), table, unset(3, 3 * HEAD))[-1], expected, atol=1e-5)


def test_a_window_reads_no_freed_page(run):
    positions, count = np.int32([0, 36, 37, 51, 52, 130, 1030, 1061, LENGTH - 1]), -(-LENGTH // 16)
    queries, keys, values = (random(seed, LENGTH, HEAD) for seed in range(3))
    slots = np.arange(16, 16 + LENGTH, dtype=np.int32)
    pool = run("append", unset(count + 1, LAYOUT.page_bytes, dtype=np.uint8), keys, values, slots, 0)[0]
    freed = np.arange(count) < (positions[:, None] - WINDOW + 1) // 16
    table, starts = np.where(freed, 0, np.arange(1, count + 1)).astype(np.int32), np.arange(10, dtype=np.int32)
    parts = unset(9, attention.SPLITS * attention.part_size(HEAD))
    parts = run("attend", queries[positions], pool, starts, positions + 1, table, 0, parts)[-1]
    for position, found in zip(positions, run("merge", parts, unset(9, HEAD))[-1], strict=True):
        seen = slice(max(position + 1 - WINDOW, 0), position + 1)
        odds = np.exp(keys[seen] @ queries[position].astype(float) * HEAD**-0.5)
        np.testing.assert_allclose(found, odds @ values[seen] / odds.sum(), atol=1e-5)
