"""The rotation of a matrix's inputs, against the Hadamard matrix."""

import numpy as np
import pytest

from precast.compiler.kernels.cpu import rotation
from precast.compiler.kernels.gpu import rotation as gpu_rotation
from precast.compiler.weights.quantization.encode import encode_vector
from support.decoding import rotate
from support.gpu import PLACES, Gpu, unset
from support.kernels import Kernel, floats

SHAPES = {"plain": (1, 299, 299), "slots": (3, 96, 75), "narrow": (2, 32, 20)}


def case(slots, stride, columns):
    """The padding of a slot holds NaN, which must not come through."""
    random = np.random.default_rng(0)
    inputs, factors = random.standard_normal((9, slots, stride), np.float32), random.uniform(-2, 2, columns)
    expected = np.zeros(inputs.shape)
    expected[..., :columns], inputs[..., columns:] = rotate(inputs[..., :columns] * factors), np.nan
    return inputs.reshape(9, -1), encode_vector(factors), expected.reshape(9, -1)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_cpu(shape):
    inputs, factors, expected = case(*shape)
    found = Kernel(lambda _: rotation.rotate_columns(*shape))(inputs, factors, outputs=floats(*inputs.shape))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.fixture(params=PLACES)
def gpu(request):
    return Gpu.at(request)


def test_gpu(gpu):
    run = gpu.load({name: gpu_rotation.rotate_columns(*shape) for name, shape in SHAPES.items()})
    for name, shape in SHAPES.items():
        inputs, factors, expected = case(*shape)
        np.testing.assert_allclose(run(name, inputs, factors, unset(*inputs.shape))[-1], expected, atol=1e-5)
