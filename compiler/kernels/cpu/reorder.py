"""Gathering each row's columns in the order that a vector of the weights gives."""

from tvm import tirx

from precast.compiler.kernels.builder import PrimFunc, size
from precast.compiler.kernels.cpu.builder import Builder, index


def reorder_columns(width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    order = builder.vector("order", width)
    outputs = builder.tensor("outputs", (tokens, width), "float32")
    with builder.parallel_rows(tokens) as token, builder.loop(width) as column:
        # Clamped, since nothing checks the weights before they run.
        source = tirx.min(tirx.max((order + 4 * column).load("float32").astype("int32"), 0), width - 1)
        (outputs + 4 * (width * token + column)).store((inputs + 4 * (width * token + index(source))).load("float32"))
    return builder.finish()
