"""The kernels of hyper-connections and of n-grams against NumPy, on every CPU variant and on GPUs."""

from functools import reduce
from operator import xor

import numpy as np
import pytest

from precast.compiler.formats import F32, Packing
from precast.compiler.kernels.cpu import embedding as cpu_embedding
from precast.compiler.kernels.cpu import ngrams as cpu_ngrams
from precast.compiler.kernels.cpu import streams as cpu_streams
from precast.compiler.kernels.gpu import embedding as gpu_embedding
from precast.compiler.kernels.gpu import ngrams as gpu_ngrams
from precast.compiler.kernels.gpu import streams as gpu_streams
from precast.compiler.weights.quantization.encode import encode_matrix
from precast.models.ops import HashNgrams
from support.gpu import PLACES, Gpu, unset
from support.kernels import Kernel

TOKENS, STREAMS, WIDTH = 9, 3, 301
LAST_ID, END = 2**24 - 2, 7
HASH = HashNgrams(
    (2**39 - 7, 301_234_567_891, 99_999_999_977, 5), (20_000_003, 11, 20_000_023, 13, 20_000_033, 17), END
)


TABLE = Packing(F32, 70, 10)


def generate(streams, ngrams, embedding):
    on_streams = (streams.mean_of_streams, streams.add_to_streams, streams.dot_streams)
    kernels = {each.__name__: each(STREAMS, WIDTH) for each in on_streams}
    kernels["embed"] = embedding.embed((TABLE,), 3)
    return kernels | {"mark_tokens": ngrams.mark_tokens(40), "hash_ngrams": ngrams.hash_ngrams(HASH)}


@pytest.fixture(scope="module", params=["cpu", *PLACES])
def run(request):
    """A function of a kernel's name, its inputs, and the width and type of its output."""
    if request.param == "cpu":
        made = {
            name: Kernel(lambda _, each=each: each)
            for name, each in generate(cpu_streams, cpu_ngrams, cpu_embedding).items()
        }
        return lambda name, inputs, width, dtype: made[name](*inputs, outputs=[((len(inputs[0]), width), dtype)])
    loaded = Gpu.at(request).load(generate(gpu_streams, gpu_ngrams, gpu_embedding))
    return lambda name, inputs, width, dtype: loaded(name, *inputs, unset(len(inputs[0]), width, dtype=dtype))[-1]


def test_streams_match_numpy(run):
    random = np.random.default_rng(0)
    x, y = random.standard_normal((2, TOKENS, STREAMS, WIDTH), np.float32)
    values, shares = y[:, 0].copy(), y[:, :, 0].copy()
    rows = x.reshape(TOKENS, -1)
    for name, inputs, expected in (
        ("mean_of_streams", [rows], x.mean(axis=1, dtype=float)),
        ("add_to_streams", [rows, values, shares], x + shares[..., None].astype(float) * values[:, None]),
        ("dot_streams", [rows, y.reshape(TOKENS, -1)], (x.astype(float) * y).sum(axis=2)),
    ):
        found = run(name, inputs, expected[0].size, np.float32)
        np.testing.assert_allclose(found, expected.reshape(TOKENS, -1), atol=2e-5, err_msg=name)


def test_rows_of_several_ids_lie_side_by_side(run):
    random = np.random.default_rng(0)
    table, ids = (
        random.standard_normal((70, 10)).astype(np.float16),
        random.integers(70, size=(TOKENS, 3), dtype=np.int32),
    )
    found = run("embed", [ids, encode_matrix(table, F32)], 30, np.float32)
    np.testing.assert_array_equal(found, table[ids].reshape(TOKENS, 30))


def test_hashes_use_all_63_bits_and_start_anew_after_the_end_token(run):
    text = [LAST_ID, 0, 123_456, LAST_ID, 5, END, 9, END, END, 1, 2, 3, 4]
    marks = run("mark_tokens", [np.int32(text)], 40, np.float32)
    assert marks.tolist() == [[token + 1] * 40 for token in text]
    history = np.lib.stride_tricks.sliding_window_view(np.pad(marks[:, 0], (3, 0)), 4)[:, ::-1].copy()
    recent = [END] * 3
    for token, rows in zip(text, run("hash_ngrams", [history], 6, np.int32), strict=True):
        products = [each * multiplier for each, multiplier in zip([token, *recent], HASH.multipliers, strict=True)]
        hashes = [reduce(xor, products[:length]) for length in (2, 2, 3, 3, 4, 4)]
        assert rows.tolist() == [hashes[n] % size + sum(HASH.sizes[:n]) for n, size in enumerate(HASH.sizes)]
        recent = [END] * 3 if token == END else [token, *recent[:2]]
