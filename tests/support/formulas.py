"""Formulas that no kernel knows by name, each beside what NumPy makes of it, for any back end."""

import math

import numpy as np

from precast.compiler.weights.quantization.encode import encode_vector
from precast.models.ops import Elementwise, Operand, formulas
from precast.models.ops.formulas import at_least, at_most, clamp

WIDTH = 111
ROW, BY_HEAD, BY_COLUMN, ONE = Operand(WIDTH), Operand(3), Operand(WIDTH, False), Operand(1, False)


def elementwise(function, *operands):
    return Elementwise(function(*map(formulas.operand, range(len(operands)))), operands)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def gelu_tanh(x):
    return x * sigmoid(2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))


CASES = {
    "add": (elementwise(lambda x, y: x + y, ROW, ROW), np.add),
    "swiglu": (elementwise(lambda x, y: formulas.silu(x) * y, ROW, ROW), lambda x, y: x * sigmoid(x) * y),
    "geglu": (elementwise(lambda x, y: formulas.gelu_tanh(x) * y, ROW, ROW), lambda x, y: gelu_tanh(x) * y),
    "gelu": (elementwise(formulas.gelu, ROW), np.vectorize(lambda x: x * math.erfc(-x / math.sqrt(2)) / 2)),
    "soft_cap": (elementwise(lambda x: 3 * formulas.tanh(x / 3), ROW), lambda x: 3 * np.tanh(x / 3)),
    "squared_relu": (elementwise(lambda x: at_least(x, 0) * at_least(x, 0), ROW), lambda x: np.maximum(x, 0) ** 2),
    "root": (elementwise(lambda x: formulas.sqrt(at_least(x, -x)), ROW), lambda x: np.sqrt(np.abs(x))),
    "gpt_oss_gate": (
        elementwise(lambda x, y: at_most(x, 7) * formulas.sigmoid(1.702 * at_most(x, 7)) * (clamp(y, 7) + 1), ROW, ROW),
        lambda x, y: np.minimum(x, 7) * sigmoid(1.702 * np.minimum(x, 7)) * (y.clip(-7, 7) + 1),
    ),
    "gate_by_head": (elementwise(lambda x, y: y * formulas.sigmoid(x), BY_HEAD, ROW), lambda x, y: y * sigmoid(x)),
    "weights": (
        elementwise(lambda x, column, one: (2 - x) * column * one, ROW, BY_COLUMN, ONE),
        lambda x, column, one: (2 - x) * column * one,
    ),
}


def check(name, run):
    """`run(inputs, shape)` returns the kernel's output. The inputs range over nine decades, and each has a NaN."""
    op, expected = CASES[name]
    generator, scales = np.random.default_rng(0), np.float32([[1e-3], [1], [1], [4], [4], [8], [30], [100], [1e6]])
    inputs, spread = [], []
    for number, operand in enumerate(op.operands):
        values = generator.standard_normal((len(scales), operand.width), np.float32) * scales
        values[2, number % operand.width] = np.nan
        values = values if operand.per_token else values[1]
        inputs.append(values if operand.per_token else encode_vector(values))
        spread.append(values.astype(float).repeat(WIDTH // operand.width, axis=-1))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(run(inputs, (len(scales), WIDTH)), expected(*spread), rtol=2e-6, atol=1e-6)


def epilogue(width):
    """A gate of two products, then a weight for each column, then a residual."""
    rows = Operand(width)
    return elementwise(
        lambda x, y, weight, rest: rest + formulas.silu(x) * y * weight, rows, rows, Operand(width, False), rows
    )


def geglu(width):
    return elementwise(lambda x, y: formulas.gelu_tanh(x) * y, Operand(width), Operand(width))
