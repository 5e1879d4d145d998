"""The small kernels that pick values out, against NumPy."""

import numpy as np
import pytest

from precast.compiler.kernels.gpu import bandwidth, routers, rows
from precast.compiler.weights.quantization.encode import encode_vector
from support.gpu import unset
from support.mixtures import random

WIDTH = 70


@pytest.fixture(scope="module")
def run(gpu):
    return gpu.load(
        {
            "take_columns": rows.take_columns(3 * WIDTH, WIDTH),
            "replace_rows": rows.place_rows(WIDTH, 2 * WIDTH, False),
            "add_rows": rows.place_rows(WIDTH, 2 * WIDTH, True),
            "scale_shares": routers.scale_shares(5, 2),
            "read_memory": bandwidth.read_memory(),
        }
    )


def test_a_layers_columns_are_taken(run):
    x = random(0, 4, 3 * WIDTH)
    np.testing.assert_array_equal(run("take_columns", x, 2, unset(4, WIDTH))[-1], x[:, 2 * WIDTH :])


def test_chosen_rows_are_replaced_or_added_to(run):
    x, source, chosen = random(0, 4, WIDTH), random(1, 3, 2 * WIDTH), np.int32([0, 2, 0, 1])
    part, placed = source[chosen, WIDTH:], chosen[:, None] > 0
    for name, expected in (("replace_rows", part), ("add_rows", x + part)):
        found = run(name, x, source, chosen, 1, unset(4, WIDTH))[-1]
        np.testing.assert_array_equal(found, np.where(placed, expected, x))


def test_each_share_is_scaled_by_its_experts_factor(run):
    choices, shares, scales = np.int32([[4, 0], [1, 3]]), random(0, 2, 2), random(1, 5)
    found = run("scale_shares", choices, shares, encode_vector(scales), unset(2, 2))[-1]
    np.testing.assert_array_equal(found, shares * scales[choices])


def test_the_measure_of_bandwidth_reads_every_byte(run):
    data = np.random.default_rng(0).integers(0, 256, (2, bandwidth.STRETCH), np.uint8)
    sums = run("read_memory", data, unset(2, bandwidth.WARPS, dtype=np.int32))[-1]
    np.testing.assert_array_equal(np.bitwise_xor.reduce(sums, 1), np.bitwise_xor.reduce(data.view(np.int32), 1))
