"""Kernels that treat each token's row alone, with a block for each row.

A row's sum of squares is taken by 256 threads, each over every 256th column, and then across the block.
"""

from collections.abc import Callable, Sequence

from tvm import tirx

from precast.compiler.formats import F32, GROUP, TILE_ROWS, Packing, packed_size
from precast.compiler.kernels.builder import Expr, PrimFunc, size
from precast.compiler.kernels.gpu import activations, primitives
from precast.compiler.kernels.gpu.activations import Reader
from precast.compiler.kernels.gpu.builder import Builder, Combine, Thread
from precast.compiler.kernels.gpu.primitives import (
    WARP,
    at_least,
    at_most,
    divide,
    equal,
    floats_of,
    fma,
    quotient,
    real,
    remainder,
    select,
    sigmoid,
    square_root,
    wide,
)
from precast.compiler.kernels.gpu.weights import PAIRS, RUN, Share, open_tile

WARPS = 8


def _write_rows(builder: Builder, tokens: Expr, width: int, halves: bool, row: Callable[[Thread], Reader]) -> PrimFunc:
    """Declare the output and fill it. `row` prepares the token `thread.x`, and returns the way to read its values."""
    stride = activations.row_bytes(width) if halves else 4 * width
    outputs = builder.tensor("outputs", (tokens, stride if halves else width), "uint8" if halves else "float32")
    with builder.launch(tokens, warps=WARPS) as thread:
        read, destination = row(thread), outputs + thread.x * stride
        if halves:
            activations.write_halves(thread, read, width, destination)
        else:
            with thread.share(width) as column:
                (destination + 4 * column).store(read(column))
    return builder.finish()


def quantize(width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    return _write_rows(builder, tokens, width, True, lambda thread: (inputs + 4 * width * thread.x).real)


def rms_norm(width: int, epsilon: float, halves: bool) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    weights = builder.tensor("weights", (packed_size((width,), F32),), "uint8")

    def row(thread: Thread) -> Reader:
        return _normed(thread, (inputs + 4 * width * thread.x).real, weights.real, width, epsilon)

    return _write_rows(builder, tokens, width, halves, row)


def head_norm(width: int, head_size: int, epsilon: float) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    weights = builder.tensor("weights", (packed_size((head_size,), F32),), "uint8")
    outputs = builder.tensor("outputs", (tokens, width), "float32")
    with builder.launch(tokens, width // head_size, warps=2) as thread:
        start = builder.let(4 * (thread.x * width + thread.y * head_size))
        read = _normed(thread, (inputs + start).real, weights.real, head_size, epsilon)
        with thread.share(head_size) as dimension:
            (outputs + start + 4 * dimension).store(read(dimension))
    return builder.finish()


def _normed(thread: Thread, read: Reader, weight: Reader, width: int, epsilon: float) -> Reader:
    builder = thread.builder
    squares = builder.register(real(0))
    with thread.share(width) as column:
        value = read(column)
        squares.value = fma(value, value, squares.value)
    mean = builder.let(divide(thread.across_block(squares.value, tirx.Add), width))
    # Zero times the mean turns an overflow into NaN, where dividing by it would give silent zeros.
    scale = builder.let(fma(mean, 0, divide(1, square_root(mean + real(epsilon)))))
    return lambda column: read(column) * scale * weight(column)


def scale(width: int, factor: float) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")

    def row(thread: Thread) -> Reader:
        return lambda column: inputs.real(width * thread.x + column) * real(factor)

    return _write_rows(builder, tokens, width, False, row)


def _pairwise(width: int, combine: Combine) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = [builder.tensor(name, (tokens, width), "float32") for name in ("first", "second")]

    def row(thread: Thread) -> Reader:
        return lambda column: combine(*(tensor.real(width * thread.x + column) for tensor in inputs))

    return _write_rows(builder, tokens, width, False, row)


def add(width: int) -> PrimFunc:
    return _pairwise(width, tirx.Add)


def swiglu(width: int) -> PrimFunc:
    return _pairwise(width, primitives.swiglu)


def geglu(width: int) -> PrimFunc:
    return _pairwise(width, primitives.geglu)


def clamped_swiglu(width: int, limit: float) -> PrimFunc:
    def combine(gate: Expr, up: Expr) -> Expr:
        return at_most(primitives.swiglu(gate, real(1)), limit) * at_least(at_most(up, limit), -limit)

    return _pairwise(width, combine)


def sigmoid_gate(gate_width: int, width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    gates = builder.tensor("gates", (tokens, gate_width), "float32")
    values = builder.tensor("values", (tokens, width), "float32")

    def row(thread: Thread) -> Reader:
        def read(column: Expr) -> Expr:
            gate = gates.real(gate_width * thread.x + quotient(column, width // gate_width))
            return sigmoid(gate) * values.real(width * thread.x + column)

        return read

    return _write_rows(builder, tokens, width, False, row)


def arrange(widths: Sequence[int], heads: int, runs: Sequence[tuple[int | None, int, int, int]]) -> PrimFunc:
    """`widths` are those of the inputs, and `runs` are as `ops.arrange` lists them."""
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


def take_rows(width: int) -> PrimFunc:
    builder, count = Builder(), size("rows")
    inputs = builder.tensor("inputs", (size("tokens"), width), "float32")
    rows = builder.tensor("chosen", (count,), "int32")
    return _write_rows(builder, count, width, False, lambda thread: (inputs + 4 * width * rows.integer(thread.x)).real)


def embed(packing: Packing) -> PrimFunc:
    """Gather rows from a packed matrix, so that a tied output head needs no second copy."""
    builder, tokens, width = Builder(), size("tokens"), packing.columns
    ids = builder.tensor("ids", (tokens,), "int32")
    table = builder.tensor("table", (packing.size,), "uint8")
    outputs = builder.tensor("outputs", (tokens, width), "float32")
    with builder.launch(tokens, warps=WARPS) as thread, thread.share(-(-width // RUN)) as run:
        number = ids.integer(thread.x)
        tile = (table + wide(quotient(number, TILE_ROWS)) * packing.tile_bytes).pin()
        share = Share(packing, tile, remainder(number, TILE_ROWS) >> 1, remainder(run, GROUP // RUN))
        even, odd = open_tile(share)(quotient(run, GROUP // RUN))()
        for columns, first, second in zip(PAIRS, even, odd, strict=True):
            pair = builder.let(select(equal(number & 1, 0), first, second))
            for column, value in zip(columns, floats_of(pair, "float16"), strict=True):
                with builder.when(RUN * run + column < width):
                    (outputs + 4 * (width * thread.x + RUN * run + column)).store(value)
    return builder.finish()
