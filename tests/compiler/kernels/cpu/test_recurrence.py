"""The convolution, the delta rule and Mamba-2's scan against NumPy, and what they do with slots."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from precast.compiler.kernels.cpu import delta, mamba, states
from precast.compiler.kernels.layouts import StateLayout
from precast.compiler.weights.quantization.encode import encode_vector
from precast.models.layers.delta import DeltaConfig
from support import recurrence
from support.kernels import Kernel, floats
from support.mixtures import random

TOKENS, SLOTS, LAYER = 70, 6, 1


@dataclass
class Case:
    kernel: Kernel
    layout: StateLayout
    inputs: list
    """Matrices have a row for each token, and vectors are weights."""
    expected: np.ndarray

    def empty_pool(self):
        return np.full((SLOTS, self.layout.slot_bytes), 0xFF, np.uint8)

    def run(self, pool, *sequences):
        """Each sequence is its first token, its end, and the slots that it reads and writes."""
        rows = np.concatenate([np.arange(first, end) for first, end, _, _ in sequences])
        firsts, ends, sources, destinations = np.int32(sequences).T.copy()
        starts = np.cumsum([0, *ends - firsts], dtype=np.int32)
        inputs = [each[rows] if each.ndim == 2 else encode_vector(each) for each in self.inputs]
        outputs = floats(len(rows), self.expected.shape[1])
        return self.kernel(*inputs, pool, starts, sources, destinations, LAYER, outputs=outputs, updated=pool)


def between_others(*shape):
    return StateLayout(2, ((1, 5), shape, (2, 3)), place=1)


def convolution(widths, tap_count, activation="silu", bias=False, dilation=1):
    layout = between_others((tap_count - 1) * dilation, sum(widths))
    x, taps, biases = random(0, TOKENS, sum(widths)), random(1, tap_count, sum(widths)), [random(2, sum(widths))] * bias
    parts = zip(*(np.split(whole, np.cumsum(widths[:-1], dtype=int), axis=1) for whole in (x, taps)), strict=True)
    inputs = [each for part, weights in parts for each in (part.copy(), weights.ravel())]
    kernel = Kernel(lambda _: states.convolve(layout, widths, activation, bias, dilation))
    return Case(kernel, layout, inputs + biases, recurrence.convolve(x, taps, activation, sum(biases), dilation))


def scan(heads, state_size, head_size, groups):
    layout = between_others(heads, state_size, head_size)
    mixed = random(0, TOKENS, heads * head_size + 2 * groups * state_size) / 2
    inputs = [mixed, np.abs(random(1, TOKENS, heads)) / 8, random(2, heads), random(3, heads)]
    # A token that a head ignores, and a head that forgets at once.
    inputs[1][5], inputs[2][1] = 0, 9
    kernel = Kernel(lambda isa: mamba.selective_scan(isa, layout, groups), tiled=True)
    return Case(kernel, layout, inputs, recurrence.selective_scan(layout.shape, groups, *inputs))


def rule(sizes, decays, floor, tiled, tiles=False):
    heads, layout = sizes.value_heads, between_others(sizes.value_heads, sizes.key_size, sizes.value_size)
    inputs = [random(0, TOKENS, sizes.channels), random(1, TOKENS, heads), random(2, TOKENS, decays)]
    inputs += [random(3, heads), random(4, decays) - 3]
    inputs[2][5], inputs[2][6], inputs[2][50:, 0] = 200, -200, 12
    # One head's rate is so high that its decay shows the low digits of a tiny softplus, and the other way round.
    inputs[3][:2], inputs[2][20:, 1] = (-5, 12), inputs[2][20:, 1] - 12
    kernel = Kernel(lambda isa: delta.delta_rule(isa, layout, sizes.key_heads, decays, floor, tiled), tiled=tiles)
    return Case(kernel, layout, inputs, recurrence.delta_rule(sizes, *inputs, floor, tiled))


CASES = {
    "convolution": lambda: convolution((21, 1061, 8), 4),
    "one-tap": lambda: convolution((48,), 1),
    "dilated-with-bias": lambda: convolution((16, 1029), 3, activation=None, bias=True, dilation=3),
    "decay-a-head": lambda: rule(DeltaConfig(2, 6, 21, 83, taps=4), 6, None, tiled=False, tiles=True),
    "decay-a-row": lambda: rule(DeltaConfig(2, 4, 36, 16, taps=2), 4 * 36, -5.0, tiled=True),
    "scan": lambda: scan(6, 21, 83, groups=2),
}


@cache
def case_of(name):
    return CASES[name]()


@pytest.fixture(params=CASES)
def case(request):
    return case_of(request.param)


def test_a_sequence_matches_numpy_with_the_same_bits_in_any_chunks(case):
    at_once, in_chunks = case.empty_pool(), case.empty_pool()
    whole = case.run(at_once, (0, TOKENS, 0, 2))
    np.testing.assert_allclose(whole, case.expected, atol=2e-6, rtol=2e-6)
    edges = [0, 1, 2, 4, 7, 40, 41, TOKENS]
    chunks = [case.run(in_chunks, (first, end, 2 if first else 0, 2)) for first, end in pairwise(edges)]
    assert np.concatenate(chunks).tobytes() == whole.tobytes()
    assert in_chunks.tobytes() == at_once.tobytes()


def test_sequences_share_a_checkpoint_and_write_only_their_own_layer_and_slot(case):
    pool = case.empty_pool()
    whole = case.run(pool, (0, TOKENS, 0, 1), (0, 9, 0, 2), (0, 30, 0, 5))[:TOKENS]
    before = pool.copy()
    batch = case.run(pool, (9, 10, 2, 3), (30, TOKENS, 5, 5), (9, TOKENS, 2, 4))
    assert batch.tobytes() == np.concatenate([whole[9:10], whole[30:], whole[9:]]).tobytes()
    assert case.run(pool, (10, 20, 3, 3)).tobytes() == whole[10:20].tobytes()
    assert np.array_equal(pool[:3], before[:3])
    assert np.array_equal(pool[[4, 5]], pool[[1, 1]])
    layers = pool.reshape(SLOTS, 2, -1)
    others = layers[:, LAYER, :64], layers[:, LAYER, -128:]
    assert all((untouched == 0xFF).all() for untouched in (pool[0], layers[:, 0], *others))


def test_a_decaying_state_never_turns_subnormal():
    case = case_of("decay-a-row")
    mixed, strengths, decays, log_rates, bias = (each.copy() for each in case.inputs)
    mixed[1:], decays[:], log_rates[:] = 0, np.linspace(0, 6, decays.shape[1]), 0
    case, pool = replace(case, inputs=[mixed, strengths, decays, log_rates, bias]), case.empty_pool()
    case.run(pool, (0, TOKENS, 0, 1))
    matrices = pool[1, case.layout.layer_bytes + case.layout.offset : -128].view(np.float32).reshape(4, 48, 16)
    sizes = np.abs(matrices[:, :36])
    assert np.finfo(np.float32).tiny < sizes.min() <= np.median(sizes) < 1e-15


@pytest.mark.parametrize(
    ("name", "poisoned", "column"),
    [
        *(("decay-a-head", *place) for place in [(0, 2 * 21), (1, 0), (2, 0)]),
        *(("decay-a-row", *place) for place in [(0, 2 * 36), (1, 0), (2, 0)]),
        *(("scan", *place) for place in [(0, 6 * 83), (1, 0)]),
    ],
)
def test_nan_in_a_key_or_a_factor_stays_in_its_head_for_good(name, poisoned, column):
    case = case_of(name)
    inputs, size = [each.copy() for each in case.inputs], case.layout.shape[-1]
    inputs[poisoned][3, column] = np.nan
    outputs = replace(case, inputs=inputs).run(case.empty_pool(), (0, TOKENS, 0, 1))
    assert np.isnan(outputs[3:, :size]).all()
    assert np.isfinite(outputs[:3]).all()
    assert np.isfinite(outputs[:, -size:]).all()
