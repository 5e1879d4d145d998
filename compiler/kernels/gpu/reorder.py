"""Gathering each row's columns in the order that a vector of the weights gives."""

from tvm import tirx

from precast.compiler.kernels.builder import PrimFunc, size
from precast.compiler.kernels.gpu.builder import Builder
from precast.compiler.kernels.gpu.rows import WARPS


def reorder_columns(width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, width), "float32")
    order = builder.vector("order", width)
    outputs = builder.tensor("outputs", (tokens, width), "float32")
    with builder.launch(tokens, warps=WARPS) as thread, thread.share(width) as column:
        # Clamped, since nothing checks the weights before they run.
        source = tirx.min(tirx.max(order.real(column).astype("int32"), 0), width - 1)
        (outputs + 4 * (width * thread.x + column)).store(inputs.real(width * thread.x + source))
    return builder.finish()
