"""Kernels for a residual of several streams. A mean adds them in order, and a dot product is folded from 16 lanes."""

from functools import reduce

from tvm import tirx

from precast.compiler.kernels.builder import PrimFunc, size
from precast.compiler.kernels.cpu.builder import Builder
from precast.compiler.kernels.cpu.primitives import LANES, constant, fma, fold, load_padded, multiply, vector


def mean_of_streams(streams: int, width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, streams * width), "float32")
    outputs = builder.tensor("outputs", (tokens, width), "float32")
    with builder.parallel_rows(tokens) as token:
        for start, count in builder.chunks(width, LANES):
            first = inputs + 4 * (token * streams * width + start)
            values = [(first + 4 * width * stream).load(vector("float32", count)) for stream in range(streams)]
            (outputs + 4 * (token * width + start)).store(multiply(reduce(tirx.Add, values), 1 / streams))
    return builder.finish()


def add_to_streams(streams: int, width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, streams * width), "float32")
    values = builder.tensor("values", (tokens, width), "float32")
    shares = builder.tensor("shares", (tokens, streams), "float32")
    outputs = builder.tensor("outputs", (tokens, streams * width), "float32")
    with builder.parallel_rows(tokens) as token, builder.loop(streams) as stream:
        number = builder.let(token * streams + stream)
        share = (shares + 4 * number).load("float32")
        for start, count in builder.chunks(width, LANES):
            floats, offset = vector("float32", count), 4 * (number * width + start)
            added = (values + 4 * (token * width + start)).load(floats)
            (outputs + offset).store(fma(added, share, (inputs + offset).load(floats)))
    return builder.finish()


def dot_streams(streams: int, width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    sides = [builder.tensor("inputs", (tokens, streams * width), "float32") for _ in range(2)]
    outputs = builder.tensor("outputs", (tokens, streams), "float32")
    with builder.parallel_rows(tokens * streams, 8 * streams) as stream:
        total = builder.register(constant(0))
        for start, count in builder.chunks(width, LANES):
            first, second = (load_padded(side + 4 * (stream * width + start), count) for side in sides)
            total.value = fma(first, second, total.value)
        (outputs + 4 * stream).store(fold(builder, total.value, tirx.Add))
    return builder.finish()
