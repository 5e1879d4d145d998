"""The kernels for what other families add to Llama, against NumPy."""

import numpy as np
import pytest

from precast.compiler.kernels.gpu import attention, pages, rope, rows
from precast.compiler.kernels.layouts import PageLayout
from precast.compiler.weights.quantization.encode import encode_vector
from support.gpu import attention_parts, unset
from support.mixtures import random

HEAD, TURNING, WINDOW, LENGTH = 20, 14, 37, 1100
LAYOUT = PageLayout("f32", 1, 1, HEAD)
OPS = {
    "windowed": attention.Attend(LAYOUT, 0, 1, HEAD**-0.5, WINDOW),
    "everything": attention.Attend(LAYOUT, 0, 3, 0.5, WINDOW, cap=3.0, sinks=True, two_way=True),
    "selected": attention.Attend(LAYOUT, 0, 3, 0.5, WINDOW, cap=3.0, sinks=True, selected=True, two_way=True),
}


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
            **{name: attention.attend(gpu.instructions, op) for name, op in OPS.items()},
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


@pytest.fixture(scope="module")
def cached(run):
    """Keys and values that f16 holds exactly, and a pool with them from page 1 on."""
    keys, values = (random(seed, LENGTH, HEAD).astype(np.float16).astype(np.float32) for seed in (1, 2))
    pool, slots = unset(LENGTH // 16 + 2, LAYOUT.page_bytes, dtype=np.uint8), np.arange(16, 16 + LENGTH, dtype=np.int32)
    return keys, values, run("append", pool, keys, values, slots, 0)[0]


def windowed_table(positions):
    """Pages before the window of each sequence's first token are freed."""
    pages = np.arange(-(-LENGTH // 16))
    return np.where(pages < (np.reshape(positions, (-1, 1)) - WINDOW + 1) // 16, 0, pages + 1).astype(np.int32)


def test_a_window_reads_no_freed_page(run, cached):
    (keys, values, pool), positions = cached, np.int32([0, 36, 37, 51, 52, 130, 1030, 1061, LENGTH - 1])
    queries, sequences = random(0, 9, HEAD), (np.arange(10, dtype=np.int32), positions + 1, windowed_table(positions))
    outputs = run("windowed", queries, pool, *sequences, 0, attention_parts(OPS["windowed"]), unset(9, HEAD))[-1]
    for position, query, found in zip(positions, queries, outputs, strict=True):
        seen = slice(max(position + 1 - WINDOW, 0), position + 1)
        odds = np.exp(keys[seen] @ query.astype(float) * HEAD**-0.5)
        np.testing.assert_allclose(found, odds @ values[seen] / odds.sum(), atol=1e-3)


def test_sinks_a_cap_and_two_way_attention_match_numpy_with_the_same_bits_for_selected_rows(run, cached):
    (keys, values, pool), positions, sinks = cached, np.arange(490, 560, dtype=np.int32), np.float32([-1, 2, 5])
    queries, ends = random(0, 70, 3, HEAD), np.where((positions >= 500) & (positions < 530), 530, positions + 1)
    sequences = np.int32([0, 70]), np.int32([560]), windowed_table(490)
    inputs = encode_vector(sinks), ends.astype(np.int32), pool, *sequences, 0, attention_parts(OPS["everything"])
    outputs = run("everything", queries.reshape(70, -1), *inputs, unset(70, 3 * HEAD))[-1]
    for position, end, query, found in zip(positions, ends, queries, outputs, strict=True):
        seen = slice(position + 1 - WINDOW, end)
        odds = np.exp(3 * np.tanh(0.5 * query.astype(float) @ keys[seen].T / 3))
        expected = odds @ values[seen] / (odds.sum(1) + np.exp(sinks))[:, None]
        np.testing.assert_allclose(found, expected.ravel(), atol=1e-3)
    rows = np.int32([69, 0, 12, 21, 58])
    chosen = run("selected", queries[rows].reshape(5, -1), rows, *inputs, unset(5, 3 * HEAD))[-1]
    assert chosen.tobytes() == outputs[rows].tobytes()
