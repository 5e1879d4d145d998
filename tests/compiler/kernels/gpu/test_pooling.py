"""An encoder's positions and pooling, against NumPy."""

from itertools import pairwise

import numpy as np
import pytest

from precast.compiler.kernels.gpu import pooling
from precast.models.ops import Pool
from support.gpu import unset
from support.mixtures import random

WIDTH, PADDING, STARTS = 70, 1, np.int32([0, 1, 76, 80])
MODES = ("cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")


@pytest.fixture(scope="module")
def run(gpu):
    numbering = {"plain": pooling.number_tokens(None), "padded": pooling.number_tokens(PADDING)}
    return gpu.load(numbering | {"pool": pooling.pool(Pool(WIDTH, MODES))})


def test_positions_start_over_in_each_sequence_and_pass_over_padding(run):
    ids = np.random.default_rng(0).integers(0, 5, 80, np.int32)
    plain, padded = (run(name, ids, STARTS, unset(80, dtype=np.int32))[-1] for name in ("plain", "padded"))
    for start, end in pairwise(STARTS):
        real = ids[start:end] != PADDING
        np.testing.assert_array_equal(plain[start:end], np.arange(end - start))
        np.testing.assert_array_equal(padded[start:end], np.cumsum(real) * real + PADDING)


def test_each_mode_pools_a_sequence_from_its_first_row_on(run):
    x, firsts = random(0, 80, WIDTH), np.int32([0, 4, 76])
    found = run("pool", x, STARTS, firsts, unset(3, WIDTH * len(MODES)))[-1]
    for pooled, first, (start, end) in zip(found, firsts, pairwise(STARTS), strict=True):
        rows, places = x[first:end].astype(float), np.arange(first, end) - start + 1
        means = rows.mean(0), rows.sum(0) / len(rows) ** 0.5, np.average(rows, 0, places)
        np.testing.assert_allclose(pooled, np.concatenate([rows[0], rows[-1], rows.max(0), *means]), atol=1e-5)
