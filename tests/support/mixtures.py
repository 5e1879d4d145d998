"""What the tests of expert kernels share, on any device."""

import numpy as np

from precast.compiler.weights.quantization.encode import encode_matrix
from support.decoding import decode_matrix

COUNT, CHOSEN, WIDTH, INNER = 19, 3, 75, 43
SLOT = {WIDTH: 96, INNER: 64}


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def input_rows(tokens, shape):
    """Slots are padded with zeros, as the experts before them leave them."""
    slots = random(1, tokens, shape.input_width // shape.input_slot, shape.input_slot)
    slots[..., shape.columns :] = 0
    return slots.reshape(tokens, -1)


def expected_routes(logits, renormalize):
    choices = np.argsort(-logits, axis=1, kind="stable")[:, :CHOSEN].astype(np.int32)
    weights = np.exp(logits.astype(float))
    chosen = np.take_along_axis(weights, choices, axis=1)
    return choices, chosen / (chosen if renormalize else weights).sum(axis=1, keepdims=True)


def stacked(seed, packing, unreadable):
    """Return every expert's matrix, packed and as values. The bytes of one are NaN."""
    packed = [encode_matrix(values, packing.format) for values in random(seed, COUNT, packing.rows, packing.columns)]
    values = np.stack([decode_matrix(matrix, packing) for matrix in packed]).astype(float)
    packed[unreadable][:] = 0xFF
    return np.concatenate(packed), values
