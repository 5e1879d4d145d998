import numpy as np
import pytest

from precast.compiler.formats import BF16, F16, F32, Q4, Q8, Packing
from precast.compiler.kernels.cpu import activations, rows
from precast.compiler.kernels.cpu.instructions import AVX_VNNI
from precast.compiler.kernels.cpu.linear import linear
from precast.compiler.weights.quantization.encode import encode_matrix, encode_vector
from precast.models.ops import Linear
from support.decoding import decode_matrix
from support.formulas import epilogue
from support.kernels import Kernel, decode_activations, floats

COLUMNS = 75
TOKENS = 141
"""More than one block of tokens, and no multiple of a tile."""


@pytest.fixture(scope="module")
def prepare():
    """Return what a kernel takes for some activations, and the values that this stands for."""
    quantize = Kernel(lambda _: rows.quantize(COLUMNS))

    def prepared(x, format):
        if format.encoding != "int":
            return x, x.astype(np.float64)
        quantized = quantize(x, outputs=[((len(x), activations.row_bytes(COLUMNS)), np.uint8)])
        return quantized, decode_activations(quantized, COLUMNS)

    return prepared


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def pack(values, format):
    packed = encode_matrix(values, format)
    return packed, decode_matrix(packed, Packing(format, *values.shape))


@pytest.mark.parametrize("format", [F32, F16, BF16, Q8, Q4], ids=["f32", "f16", "bf16", "q8", "q4"])
def test_matches_numpy_with_the_same_bits_in_any_batch(prepare, format):
    packed, matrix = pack(random(0, 53, COLUMNS), format)
    inputs, x = prepare(random(1, TOKENS, COLUMNS), format)
    kernel = Kernel(lambda isa: linear(isa, [Packing(format, 53, COLUMNS)], Linear()), tiled=True)
    whole = kernel(inputs, packed, outputs=floats(TOKENS, 53))
    np.testing.assert_allclose(whole, x @ matrix.T, atol=3e-5)
    for count in range(1, 15):
        part = kernel(inputs[5 : 5 + count], packed, outputs=floats(count, 53))
        assert part.tobytes() == whole[5 : 5 + count].tobytes()


@pytest.mark.parametrize("format", [Q8, Q4], ids=["q8", "q4"])
def test_the_largest_codes_do_not_saturate(prepare, format):
    values = np.ones((32, COLUMNS), np.float32)
    values[::2], values[:, 0] = -1, 0
    packed, matrix = pack(values, format)
    inputs, x = prepare(np.repeat(np.float32([[1], [-1]] * 9), COLUMNS, axis=1), format)
    kernel = Kernel(lambda isa: linear(isa, [Packing(format, 32, COLUMNS)], Linear()), tiled=True)
    np.testing.assert_allclose(kernel(inputs, packed, outputs=floats(18, 32)), x @ matrix.T, rtol=1e-5)


@pytest.mark.parametrize("format", [Q8, Q4], ids=["q8", "q4"])
def test_panels_that_avx2_reads_by_turns_have_the_bits_of_avx_vnni(prepare, format):
    """With enough panels for several a task, and for some tasks to have one fewer."""
    packed, matrix = pack(random(0, 1100, COLUMNS), format)
    inputs, x = prepare(random(1, 13, COLUMNS), format)
    kernel = Kernel(lambda isa: linear(isa, [Packing(format, 1100, COLUMNS)], Linear()), tiled=True, vnni=AVX_VNNI)
    whole = kernel(inputs, packed, outputs=floats(13, 1100))
    np.testing.assert_allclose(whole, x @ matrix.T, atol=3e-5)
    for count in (1, 2, 4):
        assert kernel(inputs[:count], packed, outputs=floats(count, 1100)).tobytes() == whole[:count].tobytes()


def test_merged_matrices_each_fill_their_own_output(prepare):
    heights = (64, 1, 39)
    inputs, x = prepare(random(1, 9, COLUMNS), Q4)
    matrices = [pack(random(height, height, COLUMNS), Q4) for height in heights]
    biases = [random(height + 1, height) for height in heights]
    packings = [Packing(Q4, height, COLUMNS) for height in heights]
    weights = [
        part for (packed, _), bias in zip(matrices, biases, strict=True) for part in (packed, encode_vector(bias))
    ]
    outputs = [((9, height), np.float32) for height in heights]
    results = Kernel(lambda isa: linear(isa, packings, Linear(bias=True)), tiled=True)(
        inputs, *weights, outputs=outputs
    )
    for result, (_, matrix), bias in zip(results, matrices, biases, strict=True):
        np.testing.assert_allclose(result, x @ matrix.T + bias, atol=3e-5)


def test_an_epilogue_matches_numpy(prepare):
    inputs, x = prepare(random(1, TOKENS, COLUMNS), Q8)
    (gate, gate_matrix), (up, up_matrix) = (pack(random(seed, 45, COLUMNS), Q8) for seed in (2, 3))
    weights, residual = random(5, 45), random(4, TOKENS, 45)
    kernel = Kernel(lambda isa: linear(isa, [Packing(Q8, 45, COLUMNS)] * 2, Linear(epilogue=epilogue(45))), tiled=True)
    result = kernel(inputs, gate, up, encode_vector(weights), residual, outputs=floats(TOKENS, 45))
    gates = x @ gate_matrix.T
    np.testing.assert_allclose(result, gates / (1 + np.exp(-gates)) * (x @ up_matrix.T) * weights + residual, atol=3e-4)
