"""The short convolution and the delta rule, on a pool of slots, against NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest

from precast.compiler.kernels.gpu import delta, states
from precast.compiler.kernels.layouts import StateLayout
from precast.compiler.weights.quantization.encode import encode_vector
from support.gpu import unset
from support.mixtures import random

TOKENS, SLOTS, LAYER = 37, 5, 1


@dataclass(frozen=True)
class Rule:
    layout: StateLayout
    parts: tuple[int, ...]
    decays: int
    floor: float | None = None
    tiled: bool = False


RULES = {
    "by_head": Rule(StateLayout(3, 2, 4, 9, 6, taps=3), (60,), 4),
    # A second block of columns with idle warps, and a second turn over the rows.
    "by_row": Rule(StateLayout(3, 2, 4, 35, 37, taps=4), (70, 70, 148), 4 * 35, floor=-5.0, tiled=True),
}


@pytest.fixture(scope="module")
def run(gpu):
    kernels = {}
    for name, rule in RULES.items():
        kernels[f"convolve_{name}"] = states.convolve(rule.layout, rule.parts)
        kernels[f"delta_{name}"] = delta.delta_rule(rule.layout, rule.decays, rule.floor, rule.tiled)
    return gpu.load(kernels)


class Layer:
    """The inputs of one text, and a pool that starts as NaN."""

    def __init__(self, run, name):
        self.run, self.name, self.rule = run, name, RULES[name]
        layout, decays = self.rule.layout, self.rule.decays
        self.x, self.taps = random(0, TOKENS, layout.channels), random(1, layout.taps, layout.channels)
        self.strengths, self.decays = 2 * random(2, TOKENS, layout.value_heads), 2 * random(3, TOKENS, decays)
        self.decays[5], self.decays[6] = 200, -200
        self.log_rates, self.bias = random(4, layout.value_heads) / 2, random(5, decays) - 4
        self.pool = unset(SLOTS, layout.slot_bytes, dtype=np.uint8)

    def step(self, *sequences):
        """Each sequence is a range of the text, the slot that it reads and the one that it writes."""
        chunks, reads, writes = zip(*sequences, strict=True)
        rows, starts = [row for chunk in chunks for row in chunk], np.cumsum([0, *map(len, chunks)], dtype=np.int32)
        layout, slots = self.rule.layout, (starts, np.int32(reads), np.int32(writes), LAYER)
        xs, taps = (np.split(each, np.cumsum(self.rule.parts)[:-1], axis=1) for each in (self.x[rows], self.taps))
        parts = [value for x, own in zip(xs, taps, strict=True) for value in (x, encode_vector(own.ravel()))]
        results = self.run(f"convolve_{self.name}", *parts, self.pool, *slots, unset(len(rows), layout.channels))
        pool, mixed = results[len(parts)], results[-1]
        inputs = mixed, self.strengths[rows], self.decays[rows], encode_vector(self.log_rates), encode_vector(self.bias)
        outputs = unset(len(rows), layout.value_heads * layout.value_size)
        results = self.run(f"delta_{self.name}", *inputs, pool, *slots, outputs)
        self.pool = results[len(inputs)]
        return np.split(results[-1], starts[1:-1])

    def expected(self):
        rule, layout = self.rule, self.rule.layout
        padded = np.pad(self.x.astype(float), ((layout.taps - 1, 0), (0, 0)))
        mixed = sum(padded[tap : tap + TOKENS] * self.taps[tap] for tap in range(layout.taps))
        mixed /= 1 + np.exp(-mixed)
        side = layout.key_heads * layout.key_size
        q, k = (each.reshape(TOKENS, -1, layout.key_size) for each in (mixed[:, :side], mixed[:, side : 2 * side]))
        heads = np.arange(layout.value_heads)
        own = heads % layout.key_heads if rule.tiled else heads // (layout.value_heads // layout.key_heads)
        q, k = ((each / np.sqrt((each**2).sum(-1, keepdims=True) + 1e-6))[:, own] for each in (q, k))
        v = mixed[:, 2 * side :].reshape(TOKENS, len(heads), -1)
        x, rate = (
            (self.decays + self.bias.astype(float)).reshape(TOKENS, len(heads), -1),
            np.exp(self.log_rates)[:, None],
        )
        g = rule.floor / (1 + np.exp(-rate * x)) if rule.floor else -rate * np.logaddexp(0, x)
        state, outputs = np.zeros((len(heads), layout.key_size, layout.value_size)), []
        for t in range(TOKENS):
            state *= np.exp(g[t])[..., None]
            change = (v[t] - np.einsum("hk,hkv->hv", k[t], state)) / (1 + np.exp(-self.strengths[t]))[:, None]
            state += k[t][..., None] * change[:, None]
            outputs.append(np.einsum("hk,hkv->hv", q[t], state).ravel() / layout.key_size**0.5)
        return np.stack(outputs)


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
    changed = (layer.pool != before).reshape(SLOTS, layer.rule.layout.layers, -1).any(axis=-1)
    assert np.argwhere(changed).tolist() == [[2, LAYER], [3, LAYER], [4, LAYER]]


@pytest.mark.parametrize(("name", "value"), [("x", np.nan), ("x", 1e30), ("strengths", np.nan), ("decays", np.nan)])
def test_nan_or_an_overflow_stays_in_its_sequence_for_good(layer, name, value):
    (clean,) = layer.step((range(3), 0, 1))
    getattr(layer, name)[3] = value
    spoiled, beside = layer.step((range(4), 0, 2), (range(3), 0, 3))
    assert spoiled[:3].tobytes() == beside.tobytes() == clean.tobytes()
    assert np.isnan(spoiled[3]).all()
    assert np.isnan(layer.step((range(4, 12), 2, 2))).all()
