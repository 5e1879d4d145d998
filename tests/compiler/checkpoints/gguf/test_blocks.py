"""GGML's block types, with the `gguf` package's decoder as the reference."""

import gguf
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
from support.kernels import Kernel, decode_activations, floats

ROWS, COLUMNS = 37, 512
HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
"""Where a block has its f16 values, if not only at its start."""


def random_blocks(name):
    """Return rows of random blocks, and their values. The first row's codes and levels are all ones."""
    kind, generator = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (ROWS, COLUMNS // columns, size), np.uint8)
    blocks[0] = 0xFF
    for start in HALVES.get(name, (0,)):
        blocks[..., start : start + 2] = generator.normal(0, 0.01, (*blocks.shape[:2], 1)).astype("f2").view(np.uint8)
    return blocks.reshape(ROWS, -1), gguf.dequantize(blocks.reshape(ROWS, -1), kind)


@pytest.fixture(scope="module")
def inputs():
    x = np.random.default_rng(1).standard_normal((11, COLUMNS), np.float32)
    x[0] = 1
    return Kernel(lambda _: rows.quantize(COLUMNS))(x, outputs=[((11, activations.row_bytes(COLUMNS)), np.uint8)])


@pytest.mark.parametrize("name", ggml.EXACT_FORMATS)
def test_repacking_keeps_every_value_in_little_more_room(name):
    blocks, values = random_blocks(name)
    packed = pack(ggml.split_blocks(blocks, name))
    assert np.array_equal(decode_matrix(packed, Packing(ggml.EXACT_FORMATS[name], ROWS, COLUMNS)), values)
    assert Packing(ggml.EXACT_FORMATS[name], 64, COLUMNS).size <= 1.03 * 64 * blocks.shape[1]


@pytest.mark.parametrize("name", ggml.EXACT_FORMATS)
def test_kernels_compute_with_the_exact_values_in_any_batch(name, inputs):
    (blocks, values), packing = random_blocks(name), Packing(ggml.EXACT_FORMATS[name], ROWS, COLUMNS)
    packed, tolerance = pack(ggml.split_blocks(blocks, name)), np.abs(values).max()
    gathered = Kernel(lambda _: embedding.embed([packing]))(np.int32([36, 0]), packed, outputs=floats(2, COLUMNS))
    np.testing.assert_allclose(gathered, values[[36, 0]], atol=1e-7 * tolerance)

    kernel = Kernel(lambda isa: linear(isa, [packing], Linear()), tiled=True)
    whole = kernel(inputs, packed, outputs=floats(11, ROWS))
    np.testing.assert_allclose(whole, decode_activations(inputs, COLUMNS) @ values.T, atol=5e-5 * tolerance)
    for count in (1, 2, 4):
        assert kernel(inputs[:count], packed, outputs=floats(count, ROWS)).tobytes() == whole[:count].tobytes()


@pytest.mark.parametrize(("name", "limit"), [("IQ4_XS", 0.03), ("IQ4_NL", 0.03), ("IQ2_XS", 0.08), ("IQ3_S", 0.08)])
def test_a_converted_type_loses_little(name, limit):
    _, values = random_blocks(name)
    format = ggml.nearest_format(name, COLUMNS)
    converted = decode_matrix(encode_matrix(values, format), Packing(format, ROWS, COLUMNS))
    assert np.linalg.norm(converted - values) < limit * np.linalg.norm(values)
