import ml_dtypes
import numpy as np
import pytest

from precast.compiler.formats import BF16, F16, F32, Q4, Q8, Packing
from precast.compiler.kernels.cpu.q4_search import q4_search
from precast.compiler.weights.quantization.encode import encode_matrix
from support.decoding import decode_matrix
from support.kernels import Kernel

VALUES = np.random.default_rng(0).standard_normal((77, 205), np.float32)


def round_trip(values, format, importance=None):
    return decode_matrix(encode_matrix(values, format, importance), Packing(format, *values.shape))


@pytest.mark.parametrize(("format", "dtype"), [(F32, np.float32), (F16, np.float16), (BF16, ml_dtypes.bfloat16)])
def test_floats_keep_their_values(format, dtype):
    values = VALUES.astype(dtype).astype(np.float32)
    assert np.array_equal(round_trip(values, format), values)


def test_q8_is_within_half_a_step():
    values = VALUES[:, :192]
    steps = np.abs(values).reshape(77, 6, 32).max(2).repeat(32, axis=1) / 127
    assert (np.abs(round_trip(values, Q8) - values) <= steps * 0.501).all()


@pytest.mark.parametrize("magnitude", [1e-3, 1.0, 1e5])
def test_q4_beats_rounding_between_minimum_and_maximum(magnitude):
    groups = (VALUES[:, :192] * np.float32(magnitude)).reshape(77, 6, 32)
    low, step = groups.min(2, keepdims=True), np.ptp(groups, axis=2, keepdims=True) / 15
    plain = np.mean((np.rint((groups - low) / step) * step + low - groups) ** 2)
    values = groups.reshape(77, -1)
    assert np.mean((round_trip(values, Q4) - values) ** 2) < 0.9 * plain


def test_q4_spends_its_precision_on_important_columns():
    importance = np.where(np.arange(205) % 8 == 0, 1, 0.01).astype(np.float32)
    even, weighted = (np.mean((round_trip(VALUES, Q4, given) - VALUES)[:, ::8] ** 2) for given in (None, importance))
    assert weighted < 0.5 * even


@pytest.mark.parametrize("format", [Q8, Q4], ids=["q8", "q4"])
def test_degenerate_groups_are_kept(format):
    values = np.repeat(np.float32([[0], [1], [-1], [1e-20], [0]]), 64, axis=1)
    values[4, 3] = 2
    np.testing.assert_allclose(round_trip(values, format, np.zeros(64, np.float32)), values, atol=0.01)


@pytest.mark.parametrize(("format", "bits"), [(Q8, 8.5), (Q4, 4.5)], ids=["q8", "q4"])
def test_size_in_bits_a_weight(format, bits):
    assert Packing(format, 2048, 4096).size * 8 / (2048 * 4096) == pytest.approx(bits, abs=0.01)


def test_pieces_packed_apart_join_to_the_whole():
    pieces = [encode_matrix(VALUES[:64], Q4), encode_matrix(VALUES[64:], Q4)]
    assert np.array_equal(np.concatenate(pieces), encode_matrix(VALUES, Q4))


def test_every_instruction_set_finds_the_same_q4_bytes():
    weights, importance = VALUES[:64, :192].reshape(4, 6, 32, 16), VALUES[64, :192].reshape(6, 32) ** 2
    packing = Packing(Q4, 64, 192)
    packed = Kernel(lambda _: q4_search(6))(weights, importance, outputs=[((4, packing.tile_bytes), np.uint8)])
    assert np.abs(decode_matrix(packed, packing) - weights.transpose(0, 3, 1, 2).reshape(64, 192)).mean() < 0.1
