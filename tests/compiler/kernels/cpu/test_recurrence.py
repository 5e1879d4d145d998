"""The convolution and the delta rule against NumPy, and what they do with slots."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from precast.compiler.kernels.cpu import delta, states
from precast.compiler.kernels.layouts import StateLayout
from precast.compiler.weights.quantization.encode import encode_vector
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
    foreign: slice
    """The part of a layer's state that belongs to the other op."""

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


def convolution(layout, widths):
    x, taps = random(0, TOKENS, layout.channels), random(1, layout.taps, layout.channels)
    parts = zip(*(np.split(whole, np.cumsum(widths[:-1], dtype=int), axis=1) for whole in (x, taps)), strict=True)
    inputs = [each for part, weights in parts for each in (part.copy(), weights.ravel())]
    kernel = Kernel(lambda _: states.convolve(layout, widths))
    return Case(kernel, layout, inputs, recurrence.convolve(x, taps), slice(layout.history_bytes, None))


def rule(layout, decays, floor, tiled, tiles=False):
    heads = layout.value_heads
    inputs = [random(0, TOKENS, layout.channels), random(1, TOKENS, heads), random(2, TOKENS, decays)]
    inputs += [random(3, heads), random(4, decays) - 3]
    inputs[2][5], inputs[2][6], inputs[2][50:, 0] = 200, -200, 12
    # One head's rate is so high that its decay shows the low digits of a tiny softplus, and the other way round.
    inputs[3][:2], inputs[2][20:, 1] = (-5, 12), inputs[2][20:, 1] - 12
    kernel = Kernel(lambda isa: delta.delta_rule(isa, layout, decays, floor, tiled), tiled=tiles)
    return Case(
        kernel, layout, inputs, recurrence.delta_rule(layout, *inputs, floor, tiled), slice(layout.history_bytes)
    )


CASES = {
    "convolution": lambda: convolution(StateLayout(2, 1, 8, 21, 131, taps=4), (21, 1061, 8)),
    "one-tap": lambda: convolution(StateLayout(2, 1, 1, 16, 16, taps=1), (48,)),
    "decay-a-head": lambda: rule(StateLayout(2, 2, 6, 21, 83, taps=4), 6, None, tiled=False, tiles=True),
    "decay-a-row": lambda: rule(StateLayout(2, 2, 4, 36, 16, taps=2), 4 * 36, -5.0, tiled=True),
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
    assert all((untouched == 0xFF).all() for untouched in (pool[0], layers[:, 0], layers[:, LAYER, case.foreign]))


def test_a_decaying_state_never_turns_subnormal():
    case = case_of("decay-a-row")
    mixed, strengths, decays, log_rates, bias = (each.copy() for each in case.inputs)
    mixed[1:], decays[:], log_rates[:] = 0, np.linspace(0, 6, decays.shape[1]), 0
    case, pool = replace(case, inputs=[mixed, strengths, decays, log_rates, bias]), case.empty_pool()
    case.run(pool, (0, TOKENS, 0, 1))
    matrices = pool[1, case.layout.layer_bytes + case.layout.history_bytes :].view(np.float32).reshape(4, 48, 16)
    sizes = np.abs(matrices[:, :36])
    assert np.finfo(np.float32).tiny < sizes.min() <= np.median(sizes) < 1e-15


@pytest.mark.parametrize("name", ["decay-a-head", "decay-a-row"])
@pytest.mark.parametrize("poisoned", range(3), ids=["key", "strength", "decay"])
def test_nan_stays_in_its_head_for_good(name, poisoned):
    case = case_of(name)
    inputs, layout = [each.copy() for each in case.inputs], case.layout
    inputs[poisoned][3, 0 if poisoned else layout.key_heads * layout.key_size] = np.nan
    outputs = replace(case, inputs=inputs).run(case.empty_pool(), (0, TOKENS, 0, 1))
    assert np.isnan(outputs[3:, : layout.value_size]).all()
    assert np.isfinite(outputs[:3]).all()
    assert np.isfinite(outputs[:, -layout.value_size :]).all()
