"""Rounding with rotations and error feedback, against NumPy and the known errors of scalar quantizers."""

import numpy as np
import pytest

from precast.compiler.formats import FITTED, Packing
from precast.compiler.kernels.cpu import activations, rows
from precast.compiler.kernels.cpu.cholesky import cholesky
from precast.compiler.kernels.cpu.feedback_search import PITCH, feedback_search
from precast.compiler.kernels.cpu.linear import linear
from precast.compiler.weights.allocation import DISTORTION, LADDER
from precast.compiler.weights.quantization.fitted import Rounding, _gram, choose_rotation
from precast.models.ops import Linear
from support.decoding import decode_matrix, rotate
from support.kernels import Kernel, decode_activations, floats

COLUMNS = 1100
"""More than a span, and no whole number of groups."""
LLOYD_MAX = {2: 0.1175, 3: 0.03454, 4: 0.009497, 5: 0.002499, 6: 0.000644, 8: 0.000042}


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def blind(columns):
    return Rounding(np.zeros((0, columns), np.float32), np.ones(columns), None)


def decoded(rounding, weights, format):
    return decode_matrix(rounding.encode(weights, format), Packing(format, *weights.shape))


@pytest.mark.parametrize("format", LADDER, ids=lambda format: str(format.bits))
def test_normal_weights_have_the_error_that_allocation_expects_and_less_than_one_scale_would_give(format):
    weights = random(0, 53, COLUMNS) * 0.02
    error = np.mean((decoded(blind(COLUMNS), weights, format) - weights) ** 2) / 0.02**2
    assert error == pytest.approx(DISTORTION[format], rel=0.06)
    assert error < 0.9 * LLOYD_MAX[format.bits]


def test_products_with_unseen_inputs_gain_from_their_sizes_and_their_correlations():
    sizes = np.exp(random(1, COLUMNS))
    inputs = (random(2, 3000, 40) @ random(3, 40, COLUMNS) / 3 + random(4, 3000, COLUMNS)) * sizes
    seen, unseen, weights, format = inputs[:2500], inputs[2500:], random(0, 53, COLUMNS), FITTED[1]
    squares = np.mean(np.square(seen, dtype=float), axis=0)
    rotation = choose_rotation(squares)

    def error(rounding, x):
        return np.mean((x @ decoded(rounding, weights, format).T - unseen @ weights.T) ** 2)

    fitted, rotated = Rounding(seen, squares, rotation), rotate(unseen * rotation)
    by_sizes = error(Rounding(seen[:0], squares, rotation), rotated)
    assert by_sizes < 0.5 * error(blind(COLUMNS), unseen)
    assert error(fitted, rotated) < 0.5 * by_sizes
    restored = rotate(decoded(fitted, weights, format)) * rotation
    np.testing.assert_allclose(fitted.errors(weights, format), weights - restored, atol=1e-4)


def test_zeros_and_inputs_that_never_vary_give_finite_weights():
    weights, inputs = random(0, 32, 64), np.ones((4000, 64), np.float32) * np.float32([1e15, 0] * 32)
    weights[:5], weights[5:9] = 0, 1e-30
    squares = np.square(inputs[0], dtype=float)
    rotation = choose_rotation(squares)
    found = decoded(Rounding(inputs, squares, rotation), weights, FITTED[1])
    assert np.isfinite(found).all() and not found[:9].any()
    np.testing.assert_allclose(found[9:] @ rotate(inputs[0] * rotation), weights[9:] @ inputs[0], atol=1e15)


def test_gram_matrix_is_the_same_in_any_order_of_its_sums():
    inputs = random(0, 5000, 40) * np.exp(5 * random(1, 40))
    assert _gram(inputs).tobytes() == _gram(inputs[::-1]).tobytes()
    scales = np.linalg.norm(inputs, axis=0)
    exact = inputs.T.astype(float) @ inputs
    np.testing.assert_allclose(_gram(inputs) / scales / scales[:, None], exact / scales / scales[:, None], atol=1e-6)


def test_every_instruction_set_writes_the_same_factor_and_the_same_codes():
    inputs = random(0, 200, 96)
    factor = np.triu(Kernel(lambda _: cholesky())(inputs.T @ inputs))
    np.testing.assert_allclose(factor, np.linalg.cholesky(inputs.T.astype(float) @ inputs).T, atol=1e-4)
    weights, search = random(1, 3, 3, 32, 16), Kernel(lambda isa: feedback_search(isa, FITTED[2]))
    outputs = [(weights.shape, np.uint8), ((3, 3, 16), np.int8), ((3, 16), np.uint16)]
    search(weights, random(2, 96, PITCH) / 20, np.ones(96, np.float32), outputs=outputs, updated=weights)
    assert 0 < weights.std() < 0.2


@pytest.mark.parametrize(
    "format",
    [pytest.param(each, id=str(each.bits), marks=[pytest.mark.matrix] * (each.bits in (2, 5, 6))) for each in FITTED],
)
def test_matmul_matches_numpy_with_the_same_bits_in_any_batch(format):
    weights = np.vstack([random(0, 51, 75), np.float32([[1], [-1]]).repeat(75, axis=1)])
    packed, packing = blind(75).encode(weights, format), Packing(format, 53, 75)
    x = np.vstack([random(1, 19, 75), np.ones((1, 75), np.float32)])
    inputs = Kernel(lambda _: rows.quantize(75))(x, outputs=[((20, activations.row_bytes(75)), np.uint8)])
    kernel = Kernel(lambda isa: linear(isa, [packing], Linear()), tiled=True)
    whole = kernel(inputs, packed, outputs=floats(20, 53))
    np.testing.assert_allclose(whole, decode_activations(inputs, 75) @ decode_matrix(packed, packing).T, atol=1e-4)
    assert kernel(inputs[19:], packed, outputs=floats(1, 53)).tobytes() == whole[19:].tobytes()
