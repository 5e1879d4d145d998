"""Fused norms, RoPE and appends, against the separate kernels, which the other tests hold to NumPy."""

import numpy as np
import pytest

from precast.compiler.formats import Q8, Packing
from precast.compiler.kernels.gpu import activations, heads, pages, rope, rows
from precast.compiler.kernels.gpu.products import PIPELINED_TOKENS
from precast.compiler.kernels.layouts import PageLayout
from precast.compiler.weights.quantization.encode import encode_matrix, encode_vector
from support.gpu import unset
from support.mixtures import random

HEAD, TURNING, COLUMNS, LAYER = 40, 28, 64, 1
"""Blocks of 16 or 32 rows straddle such heads."""
LAYOUT = PageLayout("q8", 2, 2, HEAD)
SIDES = (heads.Steps(4, 1e-3, True, TURNING), heads.Steps(2, 1e-3, True, TURNING), heads.Steps(2, 1e-3))


@pytest.fixture(scope="module")
def run(gpu):
    packings = [Packing(Q8, side.heads * HEAD, COLUMNS) for side in SIDES]
    return gpu.load(
        {
            "quantize": rows.quantize(COLUMNS),
            "project": heads.project_heads(gpu.instructions, packings, heads.ProjectHeads(LAYOUT, LAYER, SIDES, False)),
            "prepare": heads.prepare_heads(heads.PrepareHeads(LAYOUT, LAYER, SIDES)),
            "append": pages.append(LAYOUT),
            **{
                f"norm{at}": rows.head_norm(side.heads * HEAD, HEAD, 1e-3, side.weighted)
                for at, side in enumerate(SIDES)
            },
            **{f"rope{at}": rope.apply_rope(side.heads, HEAD, TURNING) for at, side in enumerate(SIDES[:2])},
        }
    )


@pytest.mark.parametrize("tokens", [1, 11, 35, PIPELINED_TOKENS])
def test_fusing_changes_no_bit(run, tokens):
    x, matrices = random(0, tokens, COLUMNS), [random(at, side.heads * HEAD, COLUMNS) for at, side in enumerate(SIDES)]
    inputs = run("quantize", x, unset(tokens, activations.row_bytes(COLUMNS), dtype=np.uint8))[-1]
    operands = [(encode_vector(random(3 + at, HEAD)), random(5 + at, tokens, TURNING)) for at in range(2)]
    empty, slots = unset(9, LAYOUT.page_bytes, dtype=np.uint8), np.random.default_rng(0).permutation(144)[:tokens]
    common, queries = (empty, slots.astype(np.int32), *operands[0], *operands[1]), unset(tokens, 4 * HEAD)
    weights, outputs = [encode_matrix(each, Q8) for each in matrices], [unset(tokens, len(each)) for each in matrices]
    pool, *_, q, k, v, fused = run("project", *common, inputs, *weights, LAYER, *outputs, queries)
    np.testing.assert_allclose(np.hstack([q, k, v]), x @ np.vstack(matrices).T, atol=0.25)

    turned = [
        run(f"rope{at}", run(f"norm{at}", side, norm, unset(*side.shape))[-1], table, unset(*side.shape))[-1]
        for at, (side, (norm, table)) in enumerate(zip((q, k), operands, strict=True))
    ]
    expected = run("append", empty, turned[1], run("norm2", v, unset(*v.shape))[-1], common[1], LAYER)[0]
    assert (pool.tobytes(), fused.tobytes()) == (expected.tobytes(), turned[0].tobytes())
    pool, *_, fused = run("prepare", *common, q, k, v, LAYER, queries)
    assert (pool.tobytes(), fused.tobytes()) == (expected.tobytes(), turned[0].tobytes())
