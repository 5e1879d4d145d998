import numpy as np
import pytest

from precast.compiler.kernels.cpu import logits
from support.kernels import Kernel, floats


@pytest.mark.parametrize("width", [3, 260_003])
def test_log_softmax_matches_numpy(width):
    values = np.random.default_rng(0).standard_normal((3, width), np.float32) * np.float32([[0], [3], [100]])
    shifted = values.astype(np.float64) - values.max(1, keepdims=True)
    expected = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    result = Kernel(lambda _: logits.log_softmax(width))(values, outputs=floats(3, width))
    np.testing.assert_allclose(result, expected, rtol=3e-7, atol=2e-6)


def test_top_k_sorts_like_numpy_and_breaks_ties_by_id():
    values = np.random.default_rng(0).integers(-300, 300, (3, 1001)).astype(np.float32)
    values[1] = np.arange(1001)
    result = Kernel(lambda _: logits.top_k(1001, 20))(values, outputs=[((3, 20), np.int32)])
    assert np.array_equal(result, np.argsort(-values, kind="stable")[:, :20])
