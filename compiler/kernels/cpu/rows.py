"""Kernels that treat each token's row alone: norms, gates, quantization and selection.

A row's sum of squares is taken in 16 lanes, 16 columns at a time, and the lanes are then folded.
"""

from collections.abc import Callable
from functools import partial

from tvm import tirx

from precast.compiler.formats import (
    F32,
    packed_size,
)
from precast.compiler.kernels.builder import Builder, Expr, Pointer, PrimFunc, size
from precast.compiler.kernels.cpu import activations, functions
from precast.compiler.kernels.cpu.activations import Reader
from precast.compiler.kernels.cpu.vectors import (
    FLOATS,
    LANES,
    constant,
    divide,
    first_lanes,
    fma,
    fold,
    like,
    load_padded,
    multiply,
    square_root,
    vector,
)


def _reader(row: Pointer) -> Reader:
    return lambda start, count: load_padded(row + 4 * start, count)


def _write_rows(builder: Builder, tokens: Expr, width: int, quantized: bool, row: Callable[[Expr], Reader]) -> PrimFunc:
    """Declare the output and fill it. `row` prepares a token, and returns the way to read its values."""
    stride = activations.row_bytes(width) if quantized else 4 * width
    outputs = builder.tensor("outputs", (tokens, stride if quantized else width), "uint8" if quantized else "float32")
    with builder.parallel_rows(tokens) as token:
        read, destination = row(token), outputs + token * stride
        if quantized:
            activations.write_quantized(builder, read, width, destination)
        else:
            for start, count in builder.chunks(width, LANES):
                (destination + 4 * start).store(first_lanes(builder.let(read(start, count)), count))
    return builder.finish()


def quantize(width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    return _write_rows(builder, tokens, width, True, lambda token: _reader(inputs + 4 * width * token))


def rms_norm(width: int, epsilon: float, quantized: bool) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    weights = builder.tensor("weights", (packed_size((width,), F32),), "uint8")
    return _write_rows(
        builder, tokens, width, quantized, lambda token: _normed(inputs + 4 * width * token, weights, width, epsilon)
    )


def head_norm(width: int, head_size: int, epsilon: float) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    weights = builder.tensor("weights", (packed_size((head_size,), F32),), "uint8")
    outputs = builder.tensor("outputs", (tokens, width), "float32")
    with builder.parallel_rows(tokens) as token, builder.loop(width // head_size) as head:
        offset = builder.let(4 * (token * width + head * head_size))
        read = _normed(inputs + offset, weights, head_size, epsilon)
        for start, count in builder.chunks(head_size, LANES):
            (outputs + offset + 4 * start).store(first_lanes(read(start, count), count))
    return builder.finish()


def _normed(source: Pointer, weights: Pointer, width: int, epsilon: float) -> Reader:
    builder = source.builder
    read, squares = _reader(source), builder.register(constant(0))
    for start, count in builder.chunks(width, LANES):
        values = read(start, count)
        squares.value = fma(values, values, squares.value)
    mean = builder.let(divide(fold(builder, squares.value, tirx.Add), width))
    # Zero times the mean turns an overflow into NaN, where dividing by it would give silent zeros.
    scale = builder.let(fma(mean, 0.0, divide(1.0, square_root(mean + like(epsilon, mean)))))
    return lambda start, count: builder.let(
        multiply(multiply(read(start, count), scale), (weights + 4 * start).load(FLOATS))
    )


def scale(width: int, factor: float) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")

    def row(token: Expr) -> Reader:
        return lambda *where: multiply(_reader(inputs + 4 * width * token)(*where), factor)

    return _write_rows(builder, tokens, width, False, row)


def _pairwise(width: int, combine: Callable[[Builder, Expr, Expr], Expr]) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = [builder.tensor(name, (tokens, width), "float32") for name in ("first", "second")]

    def row(token: Expr) -> Reader:
        first, second = (_reader(tensor + 4 * width * token) for tensor in inputs)
        return lambda *where: combine(builder, first(*where), second(*where))

    return _write_rows(builder, tokens, width, False, row)


def add(width: int) -> PrimFunc:
    return _pairwise(width, lambda _, first, second: first + second)


def swiglu(width: int) -> PrimFunc:
    return _pairwise(width, functions.swiglu)


def geglu(width: int) -> PrimFunc:
    return _pairwise(width, functions.geglu)


def clamped_swiglu(width: int, limit: float) -> PrimFunc:
    return _pairwise(width, partial(functions.clamped_swiglu, limit=limit))


def sigmoid_gate(gate_count: int, width: int) -> PrimFunc:
    if gate_count == width:
        return _pairwise(width, lambda builder, gates, values: multiply(values, functions.sigmoid(builder, gates)))
    builder, tokens, run = Builder(), size("tokens"), width // gate_count
    gates = builder.tensor("gates", (tokens, gate_count), "float32")
    values, outputs = (builder.tensor(name, (tokens, width), "float32") for name in ("values", "outputs"))
    with builder.parallel_rows(tokens) as token, builder.loop(gate_count) as number:
        at = builder.let(token * gate_count + number)
        gate = functions.sigmoid(builder, (gates + 4 * at).load("float32"))
        for start, count in builder.chunks(run, LANES):
            offset = builder.let(4 * (at * run + start))
            (outputs + offset).store(multiply((values + offset).load(vector("float32", count)), gate))
    return builder.finish()


def arrange(heads: int, widths: tuple[int, ...], runs: tuple[tuple[int | None, int, int, int], ...]) -> PrimFunc:
    builder, tokens, head_size = Builder(), size("tokens"), sum(count for _, count, _, _ in runs)
    inputs = [builder.tensor("inputs", (tokens, width), "float32") for width in widths]
    outputs = builder.tensor("outputs", (tokens, heads * head_size), "float32")
    with builder.parallel_rows(tokens) as token, builder.loop(heads) as number:
        head = builder.let(token * heads + number)
        destination = outputs + 4 * head_size * head
        for source, length, first, stride in runs:
            for start, count in builder.chunks(length, LANES if stride == 1 else 1):
                values = constant(0, vector("float32", count))
                if source is not None:
                    column = head * (widths[source] // heads) + first + start * stride
                    values = (inputs[source] + 4 * column).load(vector("float32", count))
                (destination + 4 * start).store(values)
            destination += 4 * length
    return builder.finish()


def take_rows(width: int) -> PrimFunc:
    builder, count = Builder(), size("rows")
    inputs = builder.tensor("inputs", (size("tokens"), width), "float32")
    rows = builder.tensor("rows", (count,), "int32")
    return _write_rows(builder, count, width, False, lambda row: _reader(inputs + 4 * width * rows.integer(row)))
