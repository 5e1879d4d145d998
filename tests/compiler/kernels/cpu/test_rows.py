import numpy as np
import pytest

from precast.compiler.codegen.jit import load_kernels
from precast.compiler.formats import BF16, F16, F32, Q4, Q8, Packing
from precast.compiler.kernels.cpu import activations, embedding, rows
from precast.compiler.weights.quantization.encode import encode_matrix, encode_vector
from support import formulas, recurrence
from support.decoding import decode_matrix
from support.kernels import Kernel, decode_activations, floats

RANDOM = np.random.default_rng(0).standard_normal((2, 37, 113), np.float32)


def quantized(count, width):
    return [((count, activations.row_bytes(width)), np.uint8)]


@pytest.mark.parametrize("width", [1, 49, 113])
def test_rms_norm_matches_numpy(width):
    x, weights = RANDOM[0, :, :width] * 1e5, RANDOM[1, 0, :width]
    result = Kernel(lambda _: rows.rms_norm(width, 1e-5, False))(x, encode_vector(weights), outputs=floats(37, width))
    wide = x.astype(np.float64)
    np.testing.assert_allclose(result, wide / np.sqrt((wide**2).mean(1, keepdims=True) + 1e-5) * weights, rtol=1e-6)


def test_rms_norm_reports_an_overflow_as_nan():
    result = np.zeros((1, 4), np.float32)
    norm = load_kernels({"norm": rows.rms_norm(4, 1e-5, False)}).kernel("norm")
    norm(np.float32([[1e30, 1, 2, 3]]), encode_vector(np.ones(4)), result)
    assert np.isnan(result).all()


def test_quantizing_rounds_each_group_to_half_a_step():
    x = RANDOM[0].copy()
    x[0], x[1, :32], x[2, 40] = 0, 1e-38, 1e6
    result = decode_activations(Kernel(lambda _: rows.quantize(113))(x, outputs=quantized(37, 113)), 113)
    steps = np.abs(np.pad(x, ((0, 0), (0, 15)))).reshape(37, 4, 32).max(2).repeat(32, axis=1)[:, :113] / 127
    assert (np.abs(result - x) <= steps * 0.5001 + 1e-37).all()


def test_a_wide_row_quantizes_in_parts_as_its_groups_do_alone():
    x = np.random.default_rng(0).standard_normal((3, 5 * 1056), np.float32)
    wide = Kernel(lambda _: rows.quantize(x.shape[1]))(x, outputs=quantized(*x.shape))
    groups = Kernel(lambda _: rows.quantize(32))(x.reshape(-1, 32), outputs=quantized(x.size // 32, 32))
    assert wide.tobytes() == groups.tobytes()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_that_is_not_finite_survives_quantizing(poison):
    x, result = RANDOM[0, :1, :40].copy(), np.zeros((1, activations.row_bytes(40)), np.uint8)
    x[0, 37] = poison
    load_kernels({"quantize": rows.quantize(40)}).kernel("quantize")(x, result)
    scales = result.reshape(2, -1)[:, 32:36].view(np.float32)
    assert np.isfinite(scales).ravel().tolist() == [True, False]


def test_a_fused_norm_quantizes_the_same_bits():
    x, weights = RANDOM[0], encode_vector(RANDOM[1, 0])
    normed = Kernel(lambda _: rows.rms_norm(113, 1e-5, False))(x, weights, outputs=floats(37, 113))
    apart = Kernel(lambda _: rows.quantize(113))(normed, outputs=quantized(37, 113))
    fused = Kernel(lambda _: rows.rms_norm(113, 1e-5, True))(x, weights, outputs=quantized(37, 113))
    assert np.array_equal(fused, apart)


@pytest.mark.parametrize("name", formulas.CASES)
def test_a_formula_matches_numpy_and_keeps_nan(name):
    kernel = Kernel(lambda _: rows.elementwise(formulas.CASES[name][0]))
    formulas.check(name, lambda inputs, shape: kernel(*inputs, outputs=floats(*shape)))


def test_rows_are_selected():
    x, chosen = RANDOM[0], np.int32([36, 0, 0, 5])
    assert np.array_equal(Kernel(lambda _: rows.take_rows(113))(x, chosen, outputs=floats(4, 113)), x[chosen])


def test_layer_norm_of_rows_far_from_zero():
    inputs, (weights, biases) = RANDOM[0] + 50, RANDOM[1, :2]
    exact = inputs.astype(np.float64)
    expected = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 0.01) * weights + biases
    kernel = Kernel(lambda _: rows.layer_norm(113, 0.01, False))
    found = kernel(inputs, encode_vector(weights), encode_vector(biases), outputs=floats(37, 113))
    np.testing.assert_allclose(found, expected, atol=3e-5)


def test_heads_are_arranged_from_runs_of_columns():
    inputs = [RANDOM[0, :, :111].copy(), RANDOM[1, :, :30].copy()]
    runs = ((1, 5, 1, 2), (None, 17, 0, 1), (0, 35, 2, 1), (1, 1, 0, 1))
    found = Kernel(lambda _: rows.arrange(3, (111, 30), runs))(*inputs, outputs=floats(37, 174))
    assert np.array_equal(found, recurrence.arrange(inputs, 3, runs))


@pytest.mark.parametrize("format", [F32, F16, BF16, Q8, Q4], ids=["f32", "f16", "bf16", "q8", "q4"])
def test_embedding_gathers_rows_of_a_packed_matrix(format):
    packing, packed, ids = Packing(format, 37, 113), encode_matrix(RANDOM[0], format), np.int32([36, 0, 17, 17, 15])
    result = Kernel(lambda _: embedding.embed([packing]))(ids, packed, outputs=floats(5, 113))
    np.testing.assert_allclose(result, decode_matrix(packed, packing)[ids], rtol=0, atol=3e-7)
