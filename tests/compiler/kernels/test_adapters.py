import numpy as np
import pytest

from precast.compiler.kernels.cpu import adapters as cpu
from precast.compiler.kernels.factors import ENTRY
from precast.compiler.kernels.gpu import adapters as gpu
from precast.compiler.weights.adapters import lay_out
from support.gpu import PLACES, Gpu
from support.kernels import Kernel

ROWS, COLUMNS, RANKS = 277, 45, (3, 16, 35)


def check(run, tokens):
    """`run` takes the products, the inputs, each token's adapter, the pool and the matrix's number."""
    random, pool, starts, updates = np.random.default_rng(0), bytes(64), [0], [np.zeros((ROWS, COLUMNS))]
    for rank in RANKS:
        down, up = (random.standard_normal(shape).astype(np.float16) for shape in ((rank, COLUMNS), (ROWS, rank)))
        starts.append(len(pool) // 64)
        updates.append(0.25 * up.astype(float) @ down.astype(float))
        pool += np.array([(0, 0, 0), (1, -(-rank // 16), 0.25)], ENTRY).tobytes().ljust(64, b"\0") + lay_out(down, up)
    chosen = random.integers(0, len(starts), tokens)
    products, inputs = (random.standard_normal((tokens, width), np.float32) for width in (ROWS, COLUMNS))
    # Adding zero would lose the sign of one, and spread the other.
    products[chosen == 0, 0], inputs[chosen == 0, 0] = -0.0, np.nan
    given = products, inputs, np.array(starts, np.int32)[chosen], np.frombuffer(pool, np.uint8).copy()
    found = run(*given, 1)
    expected = products + np.einsum("trc,tc->tr", np.array(updates)[chosen], np.nan_to_num(inputs))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert found[chosen == 0].tobytes() == products[chosen == 0].tobytes()
    assert run(*given, 0).tobytes() == products.tobytes()
    for token in range(min(tokens, 5)):
        assert run(*(each[token : token + 1] for each in given[:3]), given[3], 1).tobytes() == found[token].tobytes()


def test_cpu_adds_each_tokens_own_update():
    kernel = Kernel(lambda _: cpu.adapt(ROWS, COLUMNS))
    for tokens in (3, 7, 75):
        check(kernel, tokens)


@pytest.mark.parametrize("place", PLACES)
def test_gpu_adds_each_tokens_own_update(request, place):
    request.param = place
    run = Gpu.at(request).load({"adapt": gpu.adapt(ROWS, COLUMNS)})
    check(lambda *arguments: run("adapt", *arguments)[0], 9)
