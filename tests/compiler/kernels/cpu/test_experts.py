"""A whole mixture of experts, kernel by kernel, against NumPy."""

import numpy as np
import pytest

from precast.compiler.formats import BF16, Q4, Packing
from precast.compiler.kernels.cpu import activations, experts, routers, rows
from precast.compiler.weights.quantization.encode import encode_vector
from precast.models.ops import Experts, plan_width
from support import recurrence
from support.formulas import geglu, gelu_tanh
from support.kernels import Kernel, decode_activations, floats
from support.mixtures import CHOSEN, COUNT, INNER, SLOT, WIDTH, expected_routes, input_rows, random, stacked

TOKENS = 141
"""All choose expert 0, which is more than one run."""


@pytest.fixture(scope="module")
def plan():
    kernel = Kernel(lambda _: experts.plan_experts(COUNT, CHOSEN))
    return lambda choices: kernel(choices, outputs=[((len(choices), plan_width(CHOSEN)), np.int32)])


@pytest.mark.parametrize("renormalize", [True, False])
def test_routing_takes_the_likeliest_experts_and_stays_in_range_on_nan(renormalize):
    logits = 3 * random(0, 9, COUNT)
    logits[1], logits[2, 3:], logits[7], logits[8] = 0.5, logits[2].max(), np.nan, -np.inf
    logits[7, 0] = 1
    outputs = [((9, CHOSEN), np.int32), *floats(9, CHOSEN)]
    kernel = Kernel(lambda _: routers.route(COUNT, CHOSEN, renormalize))
    choices, shares = kernel(logits, outputs=outputs)
    expected_choices, expected_shares = expected_routes(logits[:7], renormalize)
    assert np.array_equal(choices[:7], expected_choices)
    np.testing.assert_allclose(shares[:7], expected_shares, rtol=2e-6)
    assert np.isnan(shares[7:]).all()
    assert all(len(set(row) & set(range(COUNT))) == CHOSEN for row in choices.tolist())


@pytest.mark.parametrize(("renormalize", "groups", "kept"), [(True, 7, 2), (False, 1, 1)])
def test_routing_in_groups_matches_numpy_and_shows_nan(renormalize, groups, kept):
    logits, bias, choice = 2 * random(0, 40, 35), random(1, 35) - 1, (6, renormalize, groups, kept, 2.5)
    logits[0], logits[1], logits[-2, 33], logits[-1] = -np.inf, np.inf, np.nan, np.nan
    kernel = Kernel(lambda _: routers.route_in_groups(35, *choice))

    def route(bias):
        return kernel(logits, encode_vector(bias), outputs=[((40, 6), np.int32), *floats(40, 6)])

    choices, shares = route(bias)
    expected_choices, expected_shares = recurrence.route_in_groups(logits[1:-2], bias, *choice)
    assert np.array_equal(choices[1:-2], expected_choices)
    np.testing.assert_allclose(shares[1:-2], expected_shares, rtol=2e-6)
    assert np.isnan(shares).any(axis=1).tolist() == [False] * 38 + [True] * 2
    assert all(len(set(row) & set(range(35))) == 6 for row in choices.tolist())
    assert route(np.zeros(35))[0][1].tolist() == list(range(6))
    bias[20] = np.nan
    assert np.isnan(route(bias)[1][:, 0]).all()


@pytest.mark.parametrize(("format", "shared_input"), [(Q4, False), (BF16, True)], ids=["q4-slots", "bf16-gated"])
def test_only_chosen_experts_are_read_and_a_token_has_the_same_bits_in_any_batch(plan, format, shared_input):
    logits = random(0, TOKENS, COUNT)
    logits[:, 0], logits[:, 4] = 9, -9
    choices, _ = expected_routes(logits, True)
    height, width = (INNER, WIDTH) if shared_input else (WIDTH, INNER)
    shape = Experts(COUNT, width, CHOSEN, shared_input, geglu(CHOSEN * SLOT[height]) if shared_input else None)
    packings = [Packing(format, height, width)] * (1 + shared_input)
    matrices = [stacked(seed, packing, unreadable=4) for seed, packing in enumerate(packings)]
    inputs = x = input_rows(TOKENS, shape)
    if packings[0].quantized:
        outputs = [((TOKENS, activations.row_bytes(shape.input_width)), np.uint8)]
        inputs = Kernel(lambda _: rows.quantize(shape.input_width))(x, outputs=outputs)
        x = decode_activations(inputs, shape.input_width)
    kernel = Kernel(lambda isa: experts.experts(isa, packings, shape), tiled=True)

    def run(part):
        outputs = floats(len(inputs[part]), CHOSEN * SLOT[height])
        return kernel(inputs[part], plan(choices[part]), *(packed for packed, _ in matrices), outputs=outputs)

    whole = run(slice(None))
    slots = x.reshape(TOKENS, -1, shape.input_slot)[..., :width, None]
    products = [(values[choices] @ slots)[..., 0] for _, values in matrices]
    expected = gelu_tanh(products[0]) * products[1] if shape.epilogue else products[0]
    padded = np.pad(expected, ((0, 0), (0, 0), (0, SLOT[height] - height)))
    np.testing.assert_allclose(whole, padded.reshape(TOKENS, -1), atol=3e-4)
    for count in (1, 2, 5, 14):
        assert run(slice(5, 5 + count)).tobytes() == whole[5 : 5 + count].tobytes()


def test_slots_are_mixed_by_their_shares():
    slots, shares = random(0, 9, CHOSEN, SLOT[WIDTH]), random(1, 9, CHOSEN)
    found = Kernel(lambda _: experts.mix(WIDTH, CHOSEN))(slots.reshape(9, -1), shares, outputs=floats(9, WIDTH))
    np.testing.assert_allclose(found, np.einsum("tsw,ts->tw", slots, shares)[:, :WIDTH], atol=2e-6)
