from collections import Counter

import numpy as np
import pytest
from tvm import relax, tirx

from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.codegen.jit import host_variant, load_module, load_traced
from precast.compiler.formats import F32
from precast.compiler.graph.passes.fusion import fuse_epilogues
from precast.compiler.graph.passes.graph import graph_pass, graphs
from precast.compiler.graph.passes.pipeline import passes
from precast.compiler.graph.tracing import cache_groups, trace_step
from precast.compiler.kernels.cpu.backend import cpu_backend
from precast.compiler.weights.planning import model_weights, plan_tensors
from precast.compiler.weights.quantization.encode import encode_matrix, encode_vector
from precast.compiler.weights.tensors import encode_tensor
from precast.models import ops
from precast.models.families import define
from precast.models.ops import formulas
from precast.runtime.bundle.manifest import Tensor

BACKEND = cpu_backend(host_variant().instructions)
OPTIONAL = {"select_rows_early", "fuse_norm_and_quantize", "fuse_epilogues", "merge_projections"}


@pytest.fixture(scope="module")
def traced(tiny_checkpoint):
    checkpoint = open_checkpoint(tiny_checkpoint(attention_bias=True, mlp_bias=True))
    model = define(checkpoint.config)
    return checkpoint, trace_step(model, "f16"), plan_tensors(model, checkpoint, "q8")


def test_a_layer_is_left_with_four_matmuls_and_the_last_with_only_the_output_rows(traced):
    _, module, tensors = traced
    for step in passes(tensors, BACKEND):
        if step.info.name == "lower_to_kernels":
            break
        module = step(module)
    nodes = graphs(module)["step"].nodes
    counts = Counter(node.op.name for node in nodes)
    assert (counts["linear"], counts["quantize"], counts["elementwise"]) == (8, 4, 0)
    rows = [node.outputs[0].ty.shape[0].name for node in nodes if node.op.name == "linear"]
    assert rows == ["tokens"] * 5 + ["rows"] * 3


def test_fusing_changes_no_bit(traced):
    checkpoint, module, tensors = traced
    page_bytes = cache_groups(define(checkpoint.config), "f16")[0].page_bytes
    planned = zip(model_weights(define(checkpoint.config)), tensors, strict=True)
    weights = [np.concatenate(list(encode_tensor(weight, checkpoint, tensor))) for weight, tensor in planned]

    def run(skipped):
        lowered = module
        for step in passes(tensors, BACKEND):
            lowered = lowered if step.info.name in skipped else step(lowered)
        positions, pool = np.arange(21, dtype=np.int32), np.zeros((2, page_bytes), np.uint8)
        sequence = [np.int32([0, 21]), np.int32([21]), np.int32([3, 20]), pool, positions, np.int32([[0, 1]])]
        return np.from_dlpack(load_module(lowered).function("step")(positions * 7, positions, *sequence, weights))

    fused, plain = run(()), run(OPTIONAL)
    assert fused.shape == (2, 72)
    assert fused.std() > 0.1
    assert fused.tobytes() == plain.tobytes()


def test_a_new_formula_becomes_the_epilogue_of_its_matmul():
    generator = np.random.default_rng(0)
    x, rest, matrix, scales = (
        generator.standard_normal(shape, np.float32) for shape in [(5, 40), (5, 37), (37, 40), 37]
    )
    weights = [encode_matrix(matrix, F32), encode_vector(scales)]
    tensors = [
        Tensor(name="matrix", shape=(37, 40), format=F32, size=weights[0].size),
        Tensor(name="scales", shape=(37,), format=F32, size=weights[1].size),
    ]
    builder, tokens = relax.BlockBuilder(), tirx.Var("tokens", "int64")
    inputs = [relax.Var("rows", ops.tensor_type((tokens, width))) for width in (40, 37)]
    with builder.function("capped", inputs):
        product = ops.linear(inputs[0], ops.Weight("matrix", (37, 40), "matrix"))
        operands = ops.Weight("scales", (37,), "vector"), product, inputs[1]
        builder.emit_func_output(ops.elementwise(lambda w, y, z: w * formulas.tanh(y / 9) - z, *operands))

    fused = graph_pass(fuse_epilogues, {"matrix": F32})(builder.get())
    assert [node.op.name for node in graphs(fused)["capped"].nodes] == ["load", "load", "linear"]
    found = np.from_dlpack(load_traced(builder.get(), tensors).function("capped")(x, rest, weights))
    np.testing.assert_allclose(found, scales * np.tanh(x.astype(float) @ matrix.T / 9) - rest, atol=3e-6)
