"""A whole mixture of experts, kernel by kernel, against NumPy."""

import numpy as np
import pytest

from precast.compiler.formats import Q4, Q8, Packing
from precast.compiler.kernels.gpu import activations, experts, rows
from precast.compiler.kernels.gpu.products import PIPELINED_TOKENS
from precast.compiler.kernels.gpu.routers import choose_all, route, route_in_groups
from precast.compiler.weights.quantization.encode import encode_vector
from precast.models.ops import Experts, plan_width
from support.formulas import geglu, gelu_tanh
from support.gpu import unset
from support.mixtures import CHOSEN, COUNT, INNER, SLOT, WIDTH, expected_routes, input_rows, random, stacked

TOKENS = experts.RUN_CHOICES + 5
SHAPES = {
    "gated": ([Packing(Q8, INNER, WIDTH)] * 2, Experts(COUNT, WIDTH, CHOSEN, True, geglu(CHOSEN * SLOT[INNER]))),
    "slots": ([Packing(Q4, WIDTH, INNER)], Experts(COUNT, INNER, CHOSEN, shared_input=False)),
}
GROUPINGS = {"large": (512, 8, True, 8, 4, 2.5), "small": (15, 4, False, 5, 2, 1.5), "whole": (7, 2, True, 7, 7, 1.0)}
"""The arguments of `route_in_groups`."""
HEADS = 128


@pytest.fixture(scope="module")
def run(gpu):
    return gpu.load(
        {
            **{f"route{flag}": route(COUNT, CHOSEN, flag) for flag in (True, False)},
            **{f"quantize_{name}": rows.quantize(shape.input_width) for name, (_, shape) in SHAPES.items()},
            **{name: experts.experts(gpu.instructions, *shape) for name, shape in SHAPES.items()},
            "plan_experts": experts.plan_experts(COUNT, CHOSEN),
            **{f"groups_{name}": route_in_groups(*grouping) for name, grouping in GROUPINGS.items()},
            "choose_all": choose_all(HEADS),
            "plan_heads": experts.plan_experts(HEADS, HEADS),
            "mix_slots": experts.mix(WIDTH, CHOSEN),
        }
    )


@pytest.mark.parametrize("renormalize", [True, False])
def test_routing_takes_the_likeliest_experts_and_stays_in_range_on_nan(run, renormalize):
    logits = 3 * random(0, 9, COUNT)
    logits[1], logits[2, 3:], logits[7, 5], logits[8] = 0.5, logits[2].max(), -np.nan, -np.inf
    _, choices, shares = run(f"route{renormalize}", logits, unset(9, CHOSEN, dtype=np.int32), unset(9, CHOSEN))
    expected_choices, expected_shares = expected_routes(logits[:7], renormalize)
    assert np.array_equal(choices[:7], expected_choices)
    np.testing.assert_allclose(shares[:7], expected_shares, rtol=1e-5)
    assert np.isnan(shares[7:]).all()
    assert all(len(set(row) & set(range(COUNT))) == CHOSEN for row in choices.tolist())


@pytest.mark.parametrize("name", GROUPINGS)
def test_grouped_routing_matches_numpy_and_shows_a_nan_in_any_group(run, name):
    count, chosen, renormalize, groups, kept, scale = GROUPINGS[name]
    logits, bias = random(0, 9, count), np.rint(random(1, count)) / 4 - 1
    logits[1], logits[2], logits[6, 3], logits[7, -1], logits[8] = 0, -200, np.nan, -np.nan, np.nan
    outputs = unset(9, chosen, dtype=np.int32), unset(9, chosen)
    *_, choices, shares = run(f"groups_{name}", logits, encode_vector(bias), *outputs)
    sigmoids = 1 / (1 + np.exp(-logits[:6].astype(float)))
    scores = (sigmoids + bias).reshape(6, groups, -1)
    ranks = np.argsort(np.argsort(-np.sort(scores)[..., -2:].sum(-1), kind="stable"))
    expected_choices = np.argsort(-np.where(ranks[..., None] < kept, scores, -9).reshape(6, -1), kind="stable")[
        :, :chosen
    ]
    expected_shares = np.take_along_axis(sigmoids, expected_choices, 1)
    expected_shares *= scale / (expected_shares.sum(1, keepdims=True) + 1e-20 if renormalize else 1)
    assert np.array_equal(choices[:6], expected_choices)
    np.testing.assert_allclose(shares[:6], expected_shares, atol=1e-6, equal_nan=False)
    assert np.isnan(shares[6:]).any(axis=1).all()
    assert all(len(set(row) & set(range(count))) == chosen for row in choices.tolist())


def planned_runs(run, name, choices, count):
    """Return the expert and the choices of each run that a matmul launches a block for, but for the empty ones."""
    plan = run(name, choices, unset(len(choices), plan_width(choices.shape[1]), dtype=np.int32))[-1].ravel()
    order, *runs = plan[1 : 1 + 4 * choices.size].reshape(4, -1)
    launched = np.transpose(runs)[: choices.size // experts.RUN_CHOICES + count]
    return [(expert, order[start : start + length].tolist()) for expert, start, length in launched if length]


def test_a_plan_of_heads_gives_each_head_every_token_in_runs(run):
    choices = run("choose_all", np.zeros(TOKENS, np.int32), unset(TOKENS, HEADS, dtype=np.int32))[-1]
    pieces = range(experts.RUN_CHOICES), range(experts.RUN_CHOICES, TOKENS)
    expected = [(head, [token * HEADS + head for token in piece]) for head in range(HEADS) for piece in pieces]
    assert planned_runs(run, "plan_heads", choices, HEADS) == expected


@pytest.mark.parametrize("tokens", [1, 2, 32, 33, 2048])
@pytest.mark.parametrize("skew", [-9, 0, 0.5, 9])
def test_a_plan_lists_every_choice_once_however_unevenly_experts_are_chosen(run, tokens, skew):
    choices = np.argsort(random(0, tokens, COUNT) + skew * np.arange(COUNT))[:, :CHOSEN].astype(np.int32)
    places, length = [np.flatnonzero(choices == expert).tolist() for expert in range(COUNT)], experts.RUN_CHOICES
    expected = [
        (expert, own[at : at + length]) for expert, own in enumerate(places) for at in range(0, len(own), length)
    ]
    assert planned_runs(run, "plan_experts", choices, COUNT) == expected


@pytest.mark.parametrize("name", SHAPES)
def test_only_chosen_experts_are_read_and_a_token_has_the_same_bits_in_any_batch(run, name):
    (packings, shape), tokens = SHAPES[name], PIPELINED_TOKENS
    logits = random(0, tokens, COUNT)
    logits[:, 0], logits[:, 4] = 9, -9
    choices, _ = expected_routes(logits, True)
    height, x = packings[0].rows, input_rows(tokens, shape) / 4
    matrices = [stacked(seed, packing, unreadable=4) for seed, packing in enumerate(packings)]
    inputs = run(f"quantize_{name}", x, unset(tokens, activations.row_bytes(shape.input_width), dtype=np.uint8))[-1]

    def multiply(part):
        count = len(inputs[part])
        plan = run("plan_experts", choices[part], unset(count, plan_width(CHOSEN), dtype=np.int32))[-1]
        return run(name, inputs[part], plan, *(packed for packed, _ in matrices), unset(count, CHOSEN * SLOT[height]))[
            -1
        ]

    whole = multiply(slice(None))
    slots = x.reshape(tokens, -1, shape.input_slot)[..., : shape.columns, None]
    products = [(values[choices] @ slots)[..., 0] for _, values in matrices]
    expected = gelu_tanh(products[0]) * products[1] if shape.epilogue else products[0]
    padded = np.pad(expected, ((0, 0), (0, 0), (0, SLOT[height] - height)))
    np.testing.assert_allclose(whole, padded.reshape(tokens, -1), atol=0.015, rtol=2e-3)
    for count in (1, 2, 8, 9, TOKENS):
        assert multiply(slice(5, 5 + count)).tobytes() == whole[5 : 5 + count].tobytes()


def test_slots_are_mixed_by_their_shares(run):
    slots, shares = random(0, 9, CHOSEN, SLOT[WIDTH]), random(1, 9, CHOSEN)
    found = run("mix_slots", slots.reshape(9, -1), shares, unset(9, WIDTH))[-1]
    np.testing.assert_allclose(found, np.einsum("tsw,ts->tw", slots, shares)[:, :WIDTH], atol=2e-6)
