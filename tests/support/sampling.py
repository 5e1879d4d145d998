"""The compiled sampler, by itself."""

import functools

import numpy as np

from precast.compiler.codegen.jit import load_kernels
from precast.compiler.kernels.cpu import logits as kernels
from precast.compiler.kernels.sampling import scratch_words

TEAMS = 3


@functools.cache
def _kernel(width):
    return load_kernels({"main": kernels.sample(width, TEAMS)}, threads=1).kernel("main")


def sample_on_cpu(logits, orders):
    rows, width = logits.shape
    picks, scratch = np.full((rows, 2), -7, np.int32), np.empty((TEAMS, scratch_words(width)), np.int32)
    _kernel(width)(logits, orders, picks, scratch)
    return picks
