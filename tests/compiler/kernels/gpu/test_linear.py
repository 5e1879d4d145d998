"""Matmuls and the decoding of every weight format, against NumPy."""

import functools

import numpy as np
import pytest

from precast.compiler.checkpoints.gguf.blocks import EXACT_FORMATS, split_blocks
from precast.compiler.formats import BITS, FLOAT_TYPES, Q4, Q8, Packing
from precast.compiler.kernels.gpu import activations, embedding, rows
from precast.compiler.kernels.gpu.builder import Builder
from precast.compiler.kernels.gpu.linear import TALL, linear
from precast.compiler.kernels.gpu.products import PIPELINED_TOKENS, adds_in_order
from precast.compiler.weights.quantization.encode import encode_matrix, encode_vector
from precast.compiler.weights.quantization.packing import Codes, pack
from precast.models.ops import Linear
from support import emulator
from support.decoding import decode_matrix
from support.formulas import epilogue
from support.ggml import random_blocks
from support.gpu import unset

ROWS, COLUMNS, TOKENS = 37, 299, PIPELINED_TOKENS + 2
LONG, SHORT = 32 * (8 * 9 + 3), 40
"""Columns for a warp's loop of loads ahead, for the turns that are left, and for a last turn of only some warps."""
HEIGHTS = (288, 1, 39)
FORMATS = dict(enumerate(BITS))


def asking_the_matrix_unit():
    builder = Builder()
    answer = builder.tensor("answer", (1,), "int32")
    with builder.launch(1, warps=1) as thread:
        answer.store(adds_in_order(thread))
    return builder.finish()


@pytest.fixture(scope="module")
def run(gpu):
    matmul = functools.partial(linear, gpu.instructions)
    return gpu.load(
        {
            **{
                f"embed{number}": embedding.embed([Packing(format, ROWS, COLUMNS)])
                for number, format in FORMATS.items()
            },
            **{f"quantize{width}": rows.quantize(width) for width in (COLUMNS, LONG, SHORT)},
            "tall": matmul([Packing(Q4, TALL, SHORT)], Linear()),
            "long": matmul([Packing(Q4, ROWS, LONG)], Linear()),
            "merged": matmul([Packing(Q8, height, COLUMNS) for height in HEIGHTS], Linear(bias=True)),
            "gated": matmul([Packing(FORMATS[2], ROWS, COLUMNS)] * 2, Linear(epilogue=epilogue(ROWS))),
        }
    )


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def matrix(seed, format, height, width):
    """Return a packed matrix and its values. Integer formats get every code and scale at random."""
    packing, generator = Packing(format, height, width), np.random.default_rng(seed)
    if format in FLOAT_TYPES:
        packed = encode_matrix(random(seed, height, width), format)
        return packed, decode_matrix(packed, packing)

    if name := next((name for name, exact in EXACT_FORMATS.items() if exact == format != Q8), None):
        blocks, values = random_blocks(name, height, packing.groups * 32)
        return pack(split_blocks(blocks, name)), values[:, :width]

    def halves(count):
        return (generator.uniform(-1, 1, (height, count)) / 2**format.bits).astype(np.float16)

    def small(count):
        return generator.integers(0, 256, (height, count), np.uint8)

    counts = [packing.groups * packing.parts] + [packing.groups] * format.minimum
    levels = [small(count) if packing.tile_header else halves(count) for count in counts]
    factors = [halves(packing.groups // packing.span) / 64 for _ in counts if packing.tile_header]
    packed = pack(Codes(format, small(32 * packing.groups) >> (8 - format.bits), levels, factors))
    return packed, decode_matrix(packed, packing)


def as_halves(run, x):
    return run(f"quantize{x.shape[1]}", x, unset(len(x), activations.row_bytes(x.shape[1]), dtype=np.uint8))[-1]


def assert_close(found, expected):
    """Both sides of each product are rounded to f16, so the error is a small part of a typical output."""
    scale = np.sqrt(np.mean(np.square(expected), axis=1, keepdims=True))
    np.testing.assert_allclose(found / scale, expected / scale, atol=4e-3, rtol=2e-3, equal_nan=False)


@pytest.mark.parametrize("number", FORMATS)
def test_every_weight_format_decodes_to_within_the_rounding_of_f16(run, number):
    packed, values = matrix(number, FORMATS[number], ROWS, COLUMNS)
    ids = np.arange(ROWS, dtype=np.int32)[::-1]
    found = run(f"embed{number}", ids, packed, unset(ROWS, COLUMNS))[-1]
    assert (np.abs(found - values[ids]) <= 2**-9 * np.abs(values[ids]).max(axis=1, keepdims=True)).all()


def check_every_block_shape(run, name, packed, values, x, counts):
    inputs = as_halves(run, x)
    whole = run(name, inputs, packed, unset(len(x), len(values)))[-1]
    assert_close(whole, x.astype(float) @ values.T)
    for count in counts:
        found = run(name, inputs[5 : 5 + count], packed, unset(count, len(values)))[-1]
        assert found.tobytes() == whole[5 : 5 + count].tobytes(), count


def test_a_token_gets_the_same_bits_from_every_block_shape(run):
    check_every_block_shape(run, "long", *matrix(0, Q4, ROWS, LONG), random(1, TOKENS, LONG), (1, 2, 3, 16, 17, 41))
    check_every_block_shape(run, "tall", *matrix(0, Q4, TALL, SHORT), random(1, 17, SHORT), [3])


def test_one_token_leaves_the_matrix_unit_only_if_that_rounds_as_plain_arithmetic_does(gpu, run, monkeypatch):
    if not gpu.emulated:
        pytest.skip("only the emulator's matrix unit can be changed")
    ask = gpu.load({"in_order": asking_the_matrix_unit()})
    assert ask("in_order", unset(1, dtype=np.int32))[0] == 1
    monkeypatch.setenv(emulator.ROUNDS_ONCE, "1")
    assert ask("in_order", unset(1, dtype=np.int32))[0] == 0
    check_every_block_shape(run, "long", *matrix(0, Q4, ROWS, LONG), random(1, 8, LONG), (1, 2))


@pytest.mark.matrix
@pytest.mark.parametrize("number", FORMATS)
def test_every_weight_format_has_the_same_bits_in_every_block_shape(gpu, number):
    """The expected sums are of the weights as they round to f16, which an earlier test compares with NumPy's."""
    packings = [Packing(FORMATS[number], ROWS, COLUMNS)]
    kernels = {"matmul": linear(gpu.instructions, packings, Linear()), "embed": embedding.embed(packings)}
    run = gpu.load(kernels | {f"quantize{COLUMNS}": rows.quantize(COLUMNS)})
    packed, _ = matrix(number, FORMATS[number], ROWS, COLUMNS)
    rounded = run("embed", np.arange(ROWS, dtype=np.int32), packed, unset(ROWS, COLUMNS))[-1]
    check_every_block_shape(run, "matmul", packed, rounded, random(1, TOKENS, COLUMNS), (1, 3, 17))


def test_rows_far_outside_the_range_of_f16_keep_their_precision_and_nan_stays_in_its_row(run):
    packed, values = matrix(0, Q4, ROWS, LONG)
    x = random(1, 6, LONG) * np.float32([[1e6], [1e30], [1e-9], [1e-25], [0], [1]])
    x[5, 100] = np.nan
    found = run("long", as_halves(run, x), packed, unset(6, ROWS))[-1]
    assert_close(found[:4], x[:4].astype(float) @ values.T)
    assert (found[4] == 0).all()
    assert np.isnan(found[5]).all()


@pytest.mark.parametrize("tokens", [2, 3, 20, TOKENS])
def test_merged_matrices_each_fill_their_own_output(run, tokens):
    x, matrices = random(1, tokens, COLUMNS), [matrix(height, Q8, height, COLUMNS) for height in HEIGHTS]
    biases = [random(height, height) for height in HEIGHTS]
    weights = [
        part for (packed, _), bias in zip(matrices, biases, strict=True) for part in (packed, encode_vector(bias))
    ]
    found = run("merged", as_halves(run, x), *weights, *(unset(tokens, height) for height in HEIGHTS))[-3:]
    expected = [x.astype(float) @ values.T + bias for (_, values), bias in zip(matrices, biases, strict=True)]
    assert_close(np.hstack(found), np.hstack(expected))


@pytest.mark.parametrize("tokens", [2, 3, 20, TOKENS])
def test_an_epilogue_matches_numpy(run, tokens):
    x, weights, residual = random(1, tokens, COLUMNS) / 8, np.tanh(random(5, ROWS)), random(4, tokens, ROWS)
    (gate, gate_values), (up, up_values) = (matrix(seed, FORMATS[2], ROWS, COLUMNS) for seed in (2, 3))
    gates = x.astype(float) @ gate_values.T
    found = run("gated", as_halves(run, x), gate, up, encode_vector(weights), residual, unset(tokens, ROWS))[-1]
    assert_close(found, gates / (1 + np.exp(-gates)) * (x @ up_values.T) * weights + residual)
