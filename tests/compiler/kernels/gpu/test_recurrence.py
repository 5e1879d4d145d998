"""The short convolution, followed by the delta rule or Mamba-2's scan, on a pool of slots, against NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest

from precast.compiler.kernels.gpu import delta, mamba, states
from precast.compiler.kernels.layouts import StateLayout
from precast.compiler.weights.quantization.encode import encode_vector
from precast.models.layers.delta import DeltaConfig
from support import recurrence
from support.gpu import unset
from support.mixtures import random

TOKENS, SLOTS, LAYERS, LAYER = 37, 5, 3, 1


@dataclass(frozen=True)
class Rule:
    sizes: DeltaConfig
    parts: tuple[int, ...]
    decays: int
    floor: float | None = None
    tiled: bool = False

    activation, bias, dilation = "silu", False, 1

    def layout(self, place):
        sizes = self.sizes
        history = (sizes.taps - 1) * self.dilation, sizes.channels
        return StateLayout(LAYERS, (history, (sizes.value_heads, sizes.key_size, sizes.value_size)), place)

    def kernel(self):
        return delta.delta_rule(self.layout(1), self.sizes.key_heads, self.decays, self.floor, self.tiled)

    def inputs(self):
        """Those that follow the convolution's result."""
        heads, decays = self.sizes.value_heads, 2 * random(3, TOKENS, self.decays)
        decays[5], decays[6] = 200, -200
        return [2 * random(2, TOKENS, heads), decays, random(4, heads) / 2, random(5, self.decays) - 4]

    def expected(self, *inputs):
        return recurrence.delta_rule(self.sizes, *inputs, self.floor, self.tiled)


class Scan(Rule):
    """Its groups stand where key heads do."""

    activation, bias, dilation = None, True, 3

    def kernel(self):
        return mamba.selective_scan(self.layout(1), self.sizes.key_heads)

    def inputs(self):
        heads = self.sizes.value_heads
        return [np.abs(random(2, TOKENS, heads)) / 256, random(4, heads) + 4, random(5, heads)]

    def expected(self, *inputs):
        return recurrence.selective_scan(self.layout(1).shape, self.sizes.key_heads, *inputs)


RULES = {
    "by_head": Rule(DeltaConfig(2, 4, 9, 6, taps=3), (60,), 4),
    # A second block of columns with idle warps, and a second turn over the rows.
    "by_row": Rule(DeltaConfig(2, 4, 35, 37, taps=4), (70, 70, 148), 4 * 35, floor=-5.0, tiled=True),
    "scan": Scan(DeltaConfig(2, 4, 35, 37, taps=3), (148, 140), 4),
}


@pytest.fixture(scope="module")
def run(gpu):
    kernels = {}
    for name, rule in RULES.items():
        options = rule.activation, rule.bias, rule.dilation
        kernels[f"convolve_{name}"] = states.convolve(rule.layout(0), rule.parts, *options)
        kernels[f"recur_{name}"] = rule.kernel()
    return gpu.load(kernels)


class Layer:
    """The inputs of one text, and a pool that starts as NaN."""

    def __init__(self, run, name):
        self.run, self.name, self.rule = run, name, RULES[name]
        sizes, self.inputs = self.rule.sizes, self.rule.inputs()
        self.x, self.taps = random(0, TOKENS, sizes.channels), random(1, sizes.taps, sizes.channels)
        self.biases = [random(6, sizes.channels)] * self.rule.bias
        self.pool = unset(SLOTS, self.rule.layout(0).slot_bytes, dtype=np.uint8)

    def step(self, *sequences):
        """Each sequence is a range of the text, the slot that it reads and the one that it writes."""
        chunks, reads, writes = zip(*sequences, strict=True)
        rows, starts = [row for chunk in chunks for row in chunk], np.cumsum([0, *map(len, chunks)], dtype=np.int32)
        sizes, slots = self.rule.sizes, (starts, np.int32(reads), np.int32(writes), LAYER)
        xs, taps = (np.split(each, np.cumsum(self.rule.parts)[:-1], axis=1) for each in (self.x[rows], self.taps))
        parts = [value for x, own in zip(xs, taps, strict=True) for value in (x, encode_vector(own.ravel()))]
        parts += map(encode_vector, self.biases)
        results = self.run(f"convolve_{self.name}", *parts, self.pool, *slots, unset(len(rows), sizes.channels))
        pool, mixed = results[len(parts)], results[-1]
        inputs = [mixed, *(each[rows] if each.ndim == 2 else encode_vector(each) for each in self.inputs)]
        outputs = unset(len(rows), sizes.value_heads * sizes.value_size)
        results = self.run(f"recur_{self.name}", *inputs, pool, *slots, outputs)
        self.pool = results[len(inputs)]
        return np.split(results[-1], starts[1:-1])

    def expected(self):
        mixed = recurrence.convolve(self.x, self.taps, self.rule.activation, sum(self.biases), self.rule.dilation)
        return self.rule.expected(mixed, *self.inputs)


@pytest.fixture(params=RULES)
def layer(request, run):
    return Layer(run, request.param)


def test_the_recurrence_matches_numpy_with_the_same_bits_in_any_chunks(layer):
    (whole,) = layer.step((range(TOKENS), 0, 1))
    np.testing.assert_allclose(whole, layer.expected(), atol=2e-6, rtol=1e-5, equal_nan=False)
    # In place and not, and shorter than the convolution's history and not.
    steps = [
        (range(1), 0, 2),
        (range(1, 2), 2, 2),
        (range(2, 4), 2, 3),
        (range(4, 21), 3, 3),
        (range(21, TOKENS), 3, 2),
    ]
    assert np.concatenate([layer.step(each)[0] for each in steps]).tobytes() == whole.tobytes()
    assert layer.pool[2].tobytes() == layer.pool[1].tobytes()


def test_sequences_share_a_checkpoint_among_padding_and_write_only_their_own_layer_of_their_own_slots(layer):
    (whole,) = layer.step((range(20), 0, 1))
    layer.step((range(16), 0, 1))
    before = layer.pool
    found = layer.step(
        (range(16, 20), 1, 2), (range(3), 0, 3), (range(16, 17), 1, 4), (range(1), 0, 0), (range(0), 0, 0)
    )
    for outputs, part in zip(found, (slice(16, 20), slice(3), slice(16, 17), slice(1), slice(0)), strict=True):
        assert outputs.tobytes() == whole[part].tobytes()
    changed = (layer.pool != before).reshape(SLOTS, LAYERS, -1).any(axis=-1)
    assert np.argwhere(changed).tolist() == [[2, LAYER], [3, LAYER], [4, LAYER]]


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [(name, *each) for name in ("by_head", "by_row") for each in [(0, np.nan), (0, 1e30), (1, np.nan), (2, np.nan)]]
    + [("scan", 0, np.nan), ("scan", 1, np.nan)],
)
def test_nan_or_an_overflow_stays_in_its_sequence_for_good(run, name, place, value):
    layer = Layer(run, name)
    (clean,) = layer.step((range(3), 0, 1))
    [layer.x, *layer.inputs][place][3] = value
    spoiled, beside = layer.step((range(4), 0, 2), (range(3), 0, 3))
    assert spoiled[:3].tobytes() == beside.tobytes() == clean.tobytes()
    assert np.isnan(spoiled[3]).all()
    assert np.isnan(layer.step((range(4, 12), 2, 2))).all()
