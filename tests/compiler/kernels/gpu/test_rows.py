"""Norms, the other row kernels, and summaries of logits, against NumPy."""

import numpy as np
import pytest

from precast.compiler.kernels.gpu import logits, rows
from precast.compiler.weights.quantization.encode import encode_vector
from support import formulas
from support.gpu import unset

WIDTH, VOCABULARY, TOP_K = 301, 2 * logits.STRETCH + 5, 64
SUMMARY = logits.summary_size(TOP_K)


@pytest.fixture(scope="module")
def run(gpu):
    kernels = {f"formula_{name}": rows.elementwise(op) for name, (op, _) in formulas.CASES.items()}
    kernels["take_rows"] = rows.take_rows(WIDTH)
    kernels["norm"] = rows.rms_norm(WIDTH, 1e-5, False)
    kernels["layer_norm"] = rows.layer_norm(WIDTH, 1e-5, False)
    kernels["stretches"] = logits.summarize_stretches(VOCABULARY, TOP_K)
    return gpu.load(kernels | {"merge": logits.merge_summaries(3, TOP_K)})


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_norm_matches_numpy_and_turns_an_overflow_into_nan(run):
    x, weights = random(0, 4, WIDTH) * np.float32([[1], [1e-3], [1e9], [1e30]]), random(1, WIDTH)
    found = run("norm", x, encode_vector(weights), unset(4, WIDTH))[-1]
    expected = x / np.sqrt(np.mean(np.square(x, dtype=float), axis=1, keepdims=True) + 1e-5) * weights
    np.testing.assert_allclose(found[:3], expected[:3], rtol=1e-5)
    assert np.isnan(found[3]).all()


def test_layer_norm_matches_numpy(run):
    x, weights, biases = random(0, 3, WIDTH) + 5, random(1, WIDTH), random(2, WIDTH)
    found = run("layer_norm", x, encode_vector(weights), encode_vector(biases), unset(3, WIDTH))[-1]
    centred = x - x.mean(axis=1, keepdims=True, dtype=float)
    np.testing.assert_allclose(found, centred / centred.std(axis=1, keepdims=True) * weights + biases, atol=1e-4)


@pytest.mark.parametrize("name", formulas.CASES)
def test_a_formula_matches_numpy_and_keeps_nan(run, name):
    formulas.check(name, lambda inputs, shape: run(f"formula_{name}", *inputs, unset(*shape))[-1])


def test_rows_are_selected(run):
    x = random(0, 3, WIDTH)
    np.testing.assert_array_equal(run("take_rows", x, np.int32([2, 0]), unset(2, WIDTH))[-1], x[[2, 0]])


def summarize(run, values, ranks, vocabulary):
    wanted = np.int32([ranks, vocabulary])
    parts = run("stretches", values, wanted, unset(len(values), 3 * SUMMARY, dtype=np.int32))[-1]
    return run("merge", parts, wanted, unset(len(values), SUMMARY, dtype=np.int32))[-1]


@pytest.mark.parametrize(("ranks", "vocabulary"), [(1, VOCABULARY), (TOP_K, VOCABULARY), (9, logits.STRETCH + 2)])
def test_a_summary_ranks_the_vocabulary_with_ties_by_id_and_sums_the_whole_row(run, ranks, vocabulary):
    values = np.stack([4 * random(0, VOCABULARY), np.rint(random(1, VOCABULARY))])
    values[0, -1] = 30
    summary = summarize(run, values, ranks, vocabulary)
    ids, floats = np.argsort(-values[:, :vocabulary], axis=1, kind="stable")[:, :ranks], summary.view(np.float32)
    np.testing.assert_array_equal(summary[:, logits.HEADER :][:, :ranks], ids)
    np.testing.assert_array_equal(floats[:, logits.HEADER + TOP_K :][:, :ranks], np.take_along_axis(values, ids, 1))
    np.testing.assert_allclose(floats[:, 0] + floats[:, 2], np.log(np.exp(values.astype(float)).sum(axis=1)), rtol=1e-6)
