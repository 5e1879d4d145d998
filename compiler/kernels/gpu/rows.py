"""Kernels that treat each token's row alone, with a block for each row.

A row's sum of squares is taken by 256 threads, each over every 256th column, and then across the block.
"""

from collections.abc import Callable, Sequence

from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc, quotient, size
from precast.compiler.kernels.gpu import activations
from precast.compiler.kernels.gpu.activations import Reader
from precast.compiler.kernels.gpu.builder import Builder, Thread
from precast.compiler.kernels.gpu.functions import evaluate
from precast.compiler.kernels.gpu.primitives import WARP, divide, fma, real, select, square_root
from precast.models.ops import Elementwise

WARPS = 8


def _write_rows(
    builder: Builder, tokens: Expr, width: int, quantized: bool, row: Callable[[Thread], Reader]
) -> PrimFunc:
    """Declare the output and fill it. `row` prepares the token `thread.x`, and returns the way to read its values."""
    stride = activations.row_bytes(width) if quantized else 4 * width
    outputs = builder.tensor("outputs", (tokens, stride if quantized else width), "uint8" if quantized else "float32")
    with builder.launch(tokens, warps=WARPS) as thread:
        read, destination = row(thread), outputs + thread.x * stride
        if quantized:
            activations.write_halves(thread, read, width, destination)
        else:
            with thread.share(width) as column:
                (destination + 4 * column).store(read(column))
    return builder.finish()


def quantize(width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    return _write_rows(builder, tokens, width, True, lambda thread: (inputs + 4 * width * thread.x).real)


def rms_norm(width: int, epsilon: float, quantized: bool) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    weights = builder.vector("weights", width)

    def row(thread: Thread) -> Reader:
        return normed(thread, (inputs + 4 * width * thread.x).real, weights.real, width, epsilon)

    return _write_rows(builder, tokens, width, quantized, row)


def head_norm(width: int, head_size: int, epsilon: float, weighted: bool = True) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    weight = builder.vector("weights", head_size).real if weighted else lambda _: real(1)
    outputs = builder.tensor("outputs", (tokens, width), "float32")
    with builder.launch(tokens, width // head_size, warps=1) as thread:
        start = builder.let(4 * (thread.x * width + thread.y * head_size))
        read = normed(thread, (inputs + start).real, weight, head_size, epsilon)
        with thread.share(head_size) as dimension:
            (outputs + start + 4 * dimension).store(read(dimension))
    return builder.finish()


def layer_norm(width: int, epsilon: float, quantized: bool) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    weights, biases = builder.vector("weights", width), builder.vector("biases", width)

    def row(thread: Thread) -> Reader:
        read, total = (inputs + 4 * width * thread.x).real, builder.register(real(0))
        with thread.share(width) as column:
            total.value += read(column)
        mean = builder.let(divide(thread.across_block(total.value, tirx.Add), width))
        scaled = normed(thread, lambda column: builder.let(read(column) - mean), weights.real, width, epsilon)
        return lambda column: scaled(column) + biases.real(column)

    return _write_rows(builder, tokens, width, quantized, row)


def normed(thread: Thread, read: Reader, weight: Reader, width: int, epsilon: float) -> Reader:
    builder = thread.builder
    squares = builder.register(real(0))
    with thread.share(width) as column:
        value = read(column)
        squares.value = fma(value, value, squares.value)
    mean = builder.let(divide(thread.across_block(squares.value, tirx.Add), width))
    # Zero times the mean turns an overflow into NaN, where dividing by it would give silent zeros.
    scale = builder.let(fma(mean, 0, divide(1, square_root(mean + real(epsilon)))))
    return lambda column: read(column) * scale * weight(column)


def elementwise(op: Elementwise) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = [(builder.operand(tokens, operand), op.width // operand.width) for operand in op.operands]

    def row(thread: Thread) -> Reader:
        return lambda column: evaluate(
            builder, op.formula, [each(thread.x).real(quotient(column, span)) for each, span in inputs]
        )

    return _write_rows(builder, tokens, op.width, False, row)


def arrange(widths: Sequence[int], heads: int, runs: Sequence[tuple[int | None, int, int, int]]) -> PrimFunc:
    builder, tokens, counts = Builder(), size("tokens"), [count for _, count, _, _ in runs]
    inputs = [builder.tensor("inputs", (tokens, width), "float32") for width in widths]
    outputs = builder.tensor("outputs", (tokens, heads * sum(counts)), "float32")
    with builder.launch(tokens, heads, warps=min(-(-max(counts) // WARP), 4)) as thread:
        head = builder.let(thread.x * heads + thread.y)
        destination = outputs + 4 * sum(counts) * head
        for source, count, first, stride in runs:
            with thread.share(count) as column:
                value = real(0)
                if source is not None:
                    value = inputs[source].real(head * (widths[source] // heads) + first + stride * column)
                (destination + 4 * column).store(value)
            destination += 4 * count
    return builder.finish()


def take_columns(width: int, count: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs, first = builder.tensor("inputs", (tokens, width), "float32"), count * builder.scalar("layer")
    return _write_rows(builder, tokens, count, False, lambda thread: (inputs + 4 * (width * thread.x + first)).real)


def take_rows(width: int) -> PrimFunc:
    builder, count = Builder(), size("rows")
    inputs = builder.tensor("inputs", (size("tokens"), width), "float32")
    rows = builder.tensor("chosen", (count,), "int32")
    return _write_rows(builder, count, width, False, lambda thread: (inputs + 4 * width * rows.integer(thread.x)).real)


def place_rows(width: int, source_width: int, add: bool) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    source = builder.tensor("source", (size("count"), source_width), "float32")
    rows, first = builder.tensor("chosen", (tokens,), "int32"), width * builder.scalar("layer")

    def row(thread: Thread) -> Reader:
        number = rows.integer(thread.x)
        own, other = (inputs + 4 * width * thread.x).real, (source + 4 * (source_width * number + first)).real
        return lambda column: select(number > 0, own(column) + other(column) if add else other(column), own(column))

    return _write_rows(builder, tokens, width, False, row)
