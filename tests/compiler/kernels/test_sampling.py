"""Every back end picks the same token. `tests/runtime/sampling` holds the CPU's to the samplers' definitions."""

from array import array
from types import SimpleNamespace

import numpy as np
import pytest

from precast.compiler.kernels.cpu import logits as on_cpu
from precast.compiler.kernels.gpu import sampling as on_gpu
from precast.compiler.kernels.sampling import scratch_words
from precast.runtime.device.orders import NOT_FINITE, Order, pack
from precast.runtime.request import Sampling
from precast.runtime.sampling.sampler import Sampler
from support.fake_model import request_for, tokens_from
from support.gpu import PLACES, Gpu, unset
from support.kernels import Kernel
from support.sampling import sample_on_cpu

WIDTH, VOCABULARY = 4203, 4190
SETTINGS = [
    {"temperature": 0},
    {},
    {"top_k": 50, "temperature": 4},
    {"top_p": 0.9, "temperature": 2},
    {"min_p": 0.02},
    {"typical_p": 0.5, "temperature": 1.5},
    {"xtc_probability": 1, "xtc_threshold": 0.01},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "logit_bias": {4189: 9}, "dry_multiplier": 1},
    {"top_k": 900, "top_p": 0.95, "min_p": 0.001, "typical_p": 0.9, "temperature": 1.7},
]


def cases():
    """Each setting plain, and then with a mask on logits that tie. Then a named token, and a broken row."""
    random, orders = np.random.default_rng(0), []
    mask = random.random(VOCABULARY) < 0.3
    for guide in (None, SimpleNamespace(allowed=lambda: mask)):
        for fields in SETTINGS:
            request = request_for((1,), sampling=Sampling(**fields), seed=len(orders))
            sampler = Sampler(request, guide, VOCABULARY, lambda _: b"x", suppress_tokens=(3, 4000))
            orders.append(sampler.order(array("i", tokens_from(0, 60, VOCABULARY) * 2)))
    orders += [Order(task=77), Order()]
    logits = random.normal(0, 3, (len(orders), WIDTH)).astype(np.float32)
    logits[len(SETTINGS) :] = logits[len(SETTINGS) :].round()
    logits[-1, -1] = np.inf
    packed, covered = pack(dict(enumerate(orders)), len(orders), VOCABULARY)
    assert len(covered) == len(orders)
    return logits, packed


def test_instruction_sets_agree():
    logits, orders = cases()
    outputs = [((len(logits), 2), np.int32), ((1, scratch_words(WIDTH)), np.int32)]
    picks, _ = Kernel(lambda _: on_cpu.sample(WIDTH, 1))(logits, orders, outputs=outputs)
    assert picks[-2:, 0].tolist() == [77, NOT_FINITE]
    assert np.array_equal(picks[:-1, 1].view(np.float32), logits[np.arange(len(logits) - 1), picks[:-1, 0]])


@pytest.fixture(params=PLACES)
def gpu(request):
    return Gpu.at(request)


def test_a_gpu_picks_what_the_cpu_picks(gpu):
    logits, orders = cases()
    outputs = unset(len(logits), 2, dtype=np.int32), unset(3, scratch_words(WIDTH), dtype=np.int32)
    _, _, picks, _ = gpu.load({"sample": on_gpu.sample(WIDTH, 3)})("sample", logits, orders, *outputs)
    assert np.array_equal(picks, sample_on_cpu(logits, orders))
