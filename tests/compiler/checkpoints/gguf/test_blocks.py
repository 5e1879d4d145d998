"""GGML's block types, with the `gguf` package's decoder as the reference."""

import numpy as np
import pytest

from precast.compiler.checkpoints.gguf import blocks as ggml
from precast.compiler.formats import Packing
from precast.compiler.kernels.cpu import activations, embedding, rows
from precast.compiler.kernels.cpu.linear import linear
from precast.compiler.weights.quantization.encode import encode_matrix
from precast.compiler.weights.quantization.packing import pack
from precast.models.ops import Linear
from support.decoding import decode_matrix
from support.ggml import random_blocks
from support.kernels import Kernel, decode_activations, floats
from support.matrix import sparing

ROWS, COLUMNS = 37, 512


@pytest.fixture(scope="module")
def inputs():
    x = np.random.default_rng(1).standard_normal((11, COLUMNS), np.float32)
    x[0] = 1
    return Kernel(lambda _: rows.quantize(COLUMNS))(x, outputs=[((11, activations.row_bytes(COLUMNS)), np.uint8)])


@pytest.mark.parametrize("name", ggml.EXACT_FORMATS)
def test_repacking_keeps_every_value_in_little_more_room(name):
    blocks, values = random_blocks(name, ROWS, COLUMNS)
    packed = pack(ggml.split_blocks(blocks, name))
    assert np.array_equal(decode_matrix(packed, Packing(ggml.EXACT_FORMATS[name], ROWS, COLUMNS)), values)
    assert (
        Packing(ggml.EXACT_FORMATS[name], 64, COLUMNS).size
        <= (1.04 if name in ("Q3_K", "IQ3_S") else 1.03) * 64 * blocks.shape[1]
    )


@pytest.mark.parametrize(
    "name", sparing(ggml.EXACT_FORMATS, "Q8_0", "Q4_1", "Q5_0", "Q4_K", "IQ2_S", "IQ3_XXS", "IQ4_NL")
)
def test_kernels_compute_with_the_exact_values_in_any_batch(name, inputs):
    (blocks, values), packing = random_blocks(name, ROWS, COLUMNS), Packing(ggml.EXACT_FORMATS[name], ROWS, COLUMNS)
    packed, tolerance = pack(ggml.split_blocks(blocks, name)), np.abs(values).max()
    gathered = Kernel(lambda _: embedding.embed([packing]))(np.int32([36, 0]), packed, outputs=floats(2, COLUMNS))
    np.testing.assert_allclose(gathered, values[[36, 0]], atol=1e-7 * tolerance)

    kernel = Kernel(lambda isa: linear(isa, [packing], Linear()), tiled=True)
    whole = kernel(inputs, packed, outputs=floats(11, ROWS))
    np.testing.assert_allclose(whole, decode_activations(inputs, COLUMNS) @ values.T, atol=5e-5 * tolerance)
    for count in (1, 2, 4):
        assert kernel(inputs[:count], packed, outputs=floats(count, ROWS)).tobytes() == whole[:count].tobytes()


@pytest.mark.parametrize(("name", "limit"), [("IQ1_S", 0.08), ("TQ2_0", 0.08)])
def test_a_converted_type_loses_little(name, limit):
    _, values = random_blocks(name, ROWS, COLUMNS)
    format = ggml.nearest_format(name)
    converted = decode_matrix(encode_matrix(values, format), Packing(format, ROWS, COLUMNS))
    assert np.linalg.norm(converted - values) < limit * np.linalg.norm(values)
