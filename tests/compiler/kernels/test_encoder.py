"""The kernels over packed sequences, on CPUs and GPUs, against NumPy."""

from itertools import pairwise

import numpy as np
import pytest

from precast.compiler.kernels.cpu import encoder as cpu
from precast.compiler.kernels.gpu import encoder as gpu
from precast.compiler.weights.quantization.encode import encode_vector
from precast.models.ops import CachelessAttention
from support.gpu import PLACES, Gpu, unset
from support.kernels import Kernel, floats

RANDOM = np.random.default_rng(0)
TERMS = ((False, False, True), (True, True, True), (True, True, False))
BUCKETS = np.int32([2, 0, 1, 3, 4])
CASES = {
    "everything": (CachelessAttention(4, 2, 35, 0.2, 50, 3, (20, 2), TERMS), [1, 150, 5, 40]),
    "plain": (CachelessAttention(2, 2, 72, 0.1), [200, 17]),
    "short": (CachelessAttention(3, 3, 7, 0.4), [3, 16, 1] * 8),
    "causal": (CachelessAttention(3, 1, 256, 0.06, after=0), [2, 130]),
}


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


@pytest.fixture(params=["cpu", *PLACES])
def build(request):
    """Returns a function that builds a kernel by its name, for a caller who gives inputs and the output's shape."""

    def on_cpu(name, op):
        generate = getattr(cpu, name)
        kernel = Kernel(lambda instructions: generate(instructions, op), tiled=True)
        return lambda inputs, shape: kernel(*inputs, outputs=floats(*shape))

    def on_gpu(name, op):
        run = Gpu.at(request).load({"kernel": getattr(gpu, name)(op)})
        return lambda inputs, shape: run("kernel", *inputs, unset(*shape))[-1]

    return on_cpu if request.param == "cpu" else on_gpu


def attended(op, queries, keys, values, table, terms):
    queries, keys, values = (
        each.astype(float).reshape(len(each), -1, op.head_size) for each in (queries, keys, values)
    )
    keys, values = (each.repeat(op.heads // op.kv_heads, axis=1) for each in (keys, values))
    scores = op.scale * np.einsum("qhd,khd->hqk", queries, keys) + terms
    distances = np.subtract.outer(*[np.arange(len(keys))] * 2)
    if op.relative:
        scores += table[BUCKETS[distances.clip(-2, 2) + 2]].transpose(2, 0, 1)
    before, after = (len(keys) if reach is None else reach for reach in (op.before, op.after))
    weights = np.exp(scores) * ((distances <= before) & (distances >= -after))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values).reshape(len(keys), -1)


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.matrix] * (name != "everything")) for name in CASES]
)
def test_attention_matches_numpy_and_stays_within_each_sequence(build, case):
    op, lengths = CASES[case]
    kernel, starts, tokens = build("cacheless_attention", op), np.int32(np.cumsum([0, *lengths])), sum(lengths)
    operands = [normal(tokens, heads * op.head_size) for heads in (op.heads, op.kv_heads, op.kv_heads)]
    operands[2][0] = np.nan
    table, terms = (
        normal(5, op.heads),
        [normal(*np.where(varies, (op.heads, tokens, tokens), 1)) for varies in op.biases],
    )
    for term in terms[:1]:
        term[..., 3:4] = -np.inf
    tables = [encode_vector(table.ravel()), BUCKETS] if op.relative else []
    found = kernel([*operands, starts, *tables, *terms], operands[0].shape)
    total = np.zeros((op.heads, tokens, tokens)) + sum(terms)
    for start, end in pairwise(starts[1:]):
        expected = attended(op, *(each[start:end] for each in operands), table, total[:, start:end, start:end])
        np.testing.assert_allclose(found[start:end], expected, atol=1e-5)
