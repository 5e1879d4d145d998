import numpy as np

from precast.compiler.kernels.cpu import encoder
from support.kernels import Kernel, floats

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def test_attention_at_lengths_that_divide_badly():
    heads, size, biases = 3, 7, ((False, False, True), (True, True, True), (True, True, False))
    kernel = Kernel(
        lambda instructions: encoder.cacheless_attention(instructions, heads, size, 37, 0.4, biases), tiled=True
    )
    for tokens in (1, 5, 16, 37):
        operands = [normal(tokens, heads * size) for _ in range(3)]
        terms = [normal(*np.where(varies, (heads, tokens, tokens), 1)) for varies in biases]
        terms[0][..., 3:4] = -np.inf
        queries, keys, values = (each.astype(np.float64).reshape(tokens, heads, size) for each in operands)
        weights = np.exp(0.4 * np.einsum("qhd,khd->hqk", queries, keys) + sum(terms))
        expected = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)
        found = kernel(*operands, *terms, outputs=floats(tokens, heads * size))
        np.testing.assert_allclose(found, expected.reshape(tokens, -1), atol=1e-5)
