"""Kernels that treat each token's row alone: norms, elementwise formulas, quantization and selection.

A row's sum of squares is taken in 16 lanes, 16 columns at a time, and the lanes are then folded.
"""

import math
from collections.abc import Callable

from tvm import tirx

from precast.compiler.formats import GROUP
from precast.compiler.kernels.builder import Expr, PrimFunc, quotient, size
from precast.compiler.kernels.cpu import activations, functions
from precast.compiler.kernels.cpu.activations import Reader
from precast.compiler.kernels.cpu.builder import Builder, Pointer
from precast.compiler.kernels.cpu.primitives import (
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
    select,
    shuffle,
    splat,
    square_root,
    vector,
)
from precast.models.ops import Elementwise

LEAST_PART = 1024


def _reader(row: Pointer) -> Reader:
    return lambda start, count: load_padded(row + 4 * start, count)


def _write_floats(row: Pointer, width: int, read: Reader) -> None:
    for start, count in row.builder.chunks(width, LANES):
        (row + 4 * start).store(first_lanes(row.builder.let(read(start, count)), count))


def _write_rows(builder: Builder, tokens: Expr, width: int, quantized: bool, row: Callable[[Expr], Reader]) -> PrimFunc:
    """Declare the output and fill it. `row` prepares a token, and returns the way to read its values."""
    stride = activations.row_bytes(width) if quantized else 4 * width
    outputs = builder.tensor("outputs", (tokens, stride if quantized else width), "uint8" if quantized else "float32")
    with builder.parallel_rows(tokens) as token:
        read, destination = row(token), outputs + token * stride
        if quantized:
            activations.write_quantized(builder, read, width, destination)
        else:
            _write_floats(destination, width, read)
    return builder.finish()


def quantize(width: int) -> PrimFunc:
    """A wide row is cut into equal parts, so that threads share even a single token."""
    builder, tokens, stride = Builder(), size("tokens"), activations.row_bytes(width)
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    outputs = builder.tensor("outputs", (tokens, stride), "uint8")
    parts = max((count for count in range(1, width // LEAST_PART + 1) if width % (count * GROUP) == 0), default=1)
    with builder.parallel_rows(tokens * parts, 8 * parts) as part:
        read = _reader(inputs + 4 * (width // parts) * part)
        activations.write_quantized(builder, read, width // parts, outputs + stride // parts * part)
    return builder.finish()


def rms_norm(width: int, epsilon: float, quantized: bool) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    weights = builder.vector("weights", width)
    return _write_rows(
        builder, tokens, width, quantized, lambda token: _normed(inputs + 4 * width * token, weights, width, epsilon)
    )


def head_norm(width: int, head_size: int, epsilon: float, weighted: bool = True) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    weights = builder.vector("weights", head_size) if weighted else None
    outputs = builder.tensor("outputs", (tokens, width), "float32")
    with builder.parallel_rows(tokens) as token, builder.loop(width // head_size) as head:
        offset = builder.let(4 * (token * width + head * head_size))
        _write_floats(outputs + offset, head_size, _normed(inputs + offset, weights, head_size, epsilon))
    return builder.finish()


def layer_norm(width: int, epsilon: float, quantized: bool) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    weights, biases = builder.vector("weights", width), builder.vector("biases", width)

    def row(token: Expr) -> Reader:
        read, total = _reader(inputs + 4 * width * token), builder.register(constant(0))
        for start, count in builder.chunks(width, LANES):
            total.value += read(start, count)
        mean = builder.let(splat(divide(fold(builder, total.value, tirx.Add), width)))

        def centred(start: Expr, count: int) -> Expr:
            values = builder.let(read(start, count) - mean)
            return builder.let(shuffle([values, constant(0)], [*range(count), *range(LANES + count, 2 * LANES)]))

        unit = _over_root_mean_square(builder, centred, width, epsilon)
        return lambda start, count: builder.let(
            fma(unit(start, count), *((each + 4 * start).load(FLOATS) for each in (weights, biases)))
        )

    return _write_rows(builder, tokens, width, quantized, row)


def _normed(source: Pointer, weights: Pointer | None, width: int, epsilon: float) -> Reader:
    unit = _over_root_mean_square(source.builder, _reader(source), width, epsilon)
    if weights is None:
        return unit
    return lambda start, count: source.builder.let(multiply(unit(start, count), (weights + 4 * start).load(FLOATS)))


def _over_root_mean_square(builder: Builder, read: Reader, width: int, epsilon: float) -> Reader:
    squares = builder.register(constant(0))
    for start, count in builder.chunks(width, LANES):
        values = read(start, count)
        squares.value = fma(values, values, squares.value)
    mean = builder.let(divide(fold(builder, squares.value, tirx.Add), width))
    # Zero times the mean turns an overflow into NaN, where dividing by it would give silent zeros.
    scale = builder.let(fma(mean, 0.0, divide(1.0, square_root(mean + like(epsilon, mean)))))
    return lambda start, count: multiply(read(start, count), scale)


def elementwise(op: Elementwise) -> PrimFunc:
    """A row is cut into runs, within which each narrow operand has one value."""
    builder, tokens, width = Builder(), size("tokens"), op.width
    inputs = [builder.operand(tokens, operand) for operand in op.operands]
    outputs = builder.tensor("outputs", (tokens, width), "float32")
    spans = [width // operand.width for operand in op.operands]
    run = math.gcd(width, *(span for span in spans if span > 1))
    with builder.parallel_rows(tokens) as token, builder.loop(width // run) as number:
        first = builder.let(number * run)
        rows = [builder.pin(row(token) + 4 * quotient(first, span)) for row, span in zip(inputs, spans, strict=True)]
        shared = {at: builder.let(splat(rows[at].load("float32"))) for at, span in enumerate(spans) if span > 1}

        def read(start: Expr, count: int) -> Expr:
            values = [shared[at] if at in shared else _reader(row)(start, count) for at, row in enumerate(rows)]
            return functions.evaluate(builder, op.formula, values)

        _write_floats(outputs + 4 * (token * width + first), run, read)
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


def take_columns(width: int, count: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs, layer = builder.tensor("inputs", (tokens, width), "float32"), builder.scalar("layer")
    return _write_rows(builder, tokens, count, False, lambda row: _reader(inputs + 4 * (width * row + count * layer)))


def take_rows(width: int) -> PrimFunc:
    builder, count = Builder(), size("rows")
    inputs = builder.tensor("inputs", (size("tokens"), width), "float32")
    rows = builder.tensor("rows", (count,), "int32")
    return _write_rows(builder, count, width, False, lambda row: _reader(inputs + 4 * width * rows.integer(row)))


def place_rows(width: int, source_width: int, add: bool) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    source = builder.tensor("source", (size("count"), source_width), "float32")
    rows, part = builder.tensor("rows", (tokens,), "int32"), builder.scalar("layer")

    def row(token: Expr) -> Reader:
        number = rows.integer(token)
        own, other = _reader(inputs + 4 * width * token), _reader(source + 4 * (source_width * number + width * part))

        def read(start: Expr, count: int) -> Expr:
            kept, placed = own(start, count), other(start, count)
            return select(number > 0, kept + placed if add else placed, kept)

        return read

    return _write_rows(builder, tokens, width, False, row)
