"""Kernels for a residual of several streams. A mean adds them in order, and a dot product is taken across a block."""

from functools import reduce

from tvm import tirx

from precast.compiler.kernels.builder import PrimFunc, size
from precast.compiler.kernels.gpu.builder import Builder
from precast.compiler.kernels.gpu.primitives import equal, fma, real
from precast.compiler.kernels.gpu.rows import WARPS


def mean_of_streams(streams: int, width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, streams * width), "float32")
    outputs = builder.tensor("outputs", (tokens, width), "float32")
    with builder.launch(tokens, warps=WARPS) as thread, thread.share(width) as column:
        values = [inputs.real((thread.x * streams + stream) * width + column) for stream in range(streams)]
        (outputs + 4 * (thread.x * width + column)).store(reduce(tirx.Add, values) * real(1 / streams))
    return builder.finish()


def add_to_streams(streams: int, width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, streams * width), "float32")
    values = builder.tensor("values", (tokens, width), "float32")
    shares = builder.tensor("shares", (tokens, streams), "float32")
    outputs = builder.tensor("outputs", (tokens, streams * width), "float32")
    with builder.launch(tokens, warps=WARPS) as thread, thread.share(width) as column:
        added = builder.let(values.real(thread.x * width + column))
        for stream in (thread.x * streams + number for number in range(streams)):
            place = builder.let(stream * width + column)
            (outputs + 4 * place).store(fma(added, shares.real(stream), inputs.real(place)))
    return builder.finish()


def dot_streams(streams: int, width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    first, second = (builder.tensor(name, (tokens, streams * width), "float32") for name in ("first", "second"))
    outputs = builder.tensor("outputs", (tokens, streams), "float32")
    with builder.launch(tokens, streams, warps=2) as thread:
        stream, part = builder.let(thread.x * streams + thread.y), builder.register(real(0))
        with thread.share(width) as column:
            part.value = fma(first.real(stream * width + column), second.real(stream * width + column), part.value)
        total = thread.across_block(part.value, tirx.Add)
        with builder.when(equal(thread.index, 0)):
            (outputs + 4 * stream).store(total)
    return builder.finish()
