"""What only quantized safetensors need of the kernels: act-order's gather, and 6 and 8 bits with a minimum."""

import numpy as np
import pytest

from precast.compiler.checkpoints.base import Codes
from precast.compiler.formats import Q6_1, Q8_1, Packing
from precast.compiler.kernels.cpu import activations, reorder, rows
from precast.compiler.kernels.cpu.linear import linear
from precast.compiler.kernels.gpu import reorder as gpu_reorder
from precast.compiler.weights.quantization.encode import encode_vector
from precast.compiler.weights.quantization.packing import pack
from precast.models.ops import Linear
from support.gpu import PLACES, Gpu, unset
from support.kernels import Kernel, decode_activations, floats

WIDTH = 320
RANDOM = np.random.default_rng(0)
INPUTS = RANDOM.standard_normal((9, WIDTH), np.float32)
ORDER = np.concatenate([[-5, 10**6], RANDOM.permutation(WIDTH)[2:]])
"""The first two are damage, which must not read outside the row."""


def test_cpu_gathers_columns():
    found = Kernel(lambda _: reorder.reorder_columns(WIDTH))(INPUTS, encode_vector(ORDER), outputs=floats(9, WIDTH))
    np.testing.assert_array_equal(found, INPUTS.take(ORDER, axis=1, mode="clip"))


@pytest.fixture(params=PLACES)
def gpu(request):
    return Gpu.at(request)


def test_gpu_gathers_columns(gpu):
    run = gpu.load({"reorder": gpu_reorder.reorder_columns(WIDTH)})
    found = run("reorder", INPUTS, encode_vector(ORDER), unset(9, WIDTH))[-1]
    np.testing.assert_array_equal(found, INPUTS.take(ORDER, axis=1, mode="clip"))


@pytest.mark.parametrize(("format", "low", "dtype"), [(Q6_1, 0, np.uint8), (Q8_1, -128, np.int8)], ids=["6", "8"])
def test_matmul_with_a_minimum_matches_numpy(format, low, dtype):
    random = np.random.default_rng(1)
    codes = random.integers(low, low + 2**format.bits, (32, WIDTH), dtype)
    codes[0], codes[1] = low, low + 2**format.bits - 1
    scales, minimums = (random.uniform(-1, 1, (32, WIDTH // 32)).astype(np.float16) / each for each in (256, 4))
    matrix = scales.astype(float).repeat(32, axis=1) * codes - minimums.repeat(32, axis=1)
    record = [((9, activations.row_bytes(WIDTH)), np.uint8)]
    inputs = Kernel(lambda _: rows.quantize(WIDTH))(np.vstack([INPUTS[1:], np.ones((1, WIDTH), "f4")]), outputs=record)
    kernel = Kernel(lambda isa: linear(isa, [Packing(format, 32, WIDTH)], Linear()), tiled=True)
    found = kernel(inputs, pack(Codes(format, codes, [scales, minimums], [])), outputs=floats(9, 32))
    np.testing.assert_allclose(found, decode_activations(inputs, WIDTH) @ matrix.T, atol=1e-4)
