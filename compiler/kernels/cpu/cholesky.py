"""The Cholesky factor of a matrix, row by row. Each sum runs over the earlier rows in order."""

from precast.compiler.formats import GROUP
from precast.compiler.kernels.builder import PrimFunc, quotient, size
from precast.compiler.kernels.cpu.builder import Builder
from precast.compiler.kernels.cpu.primitives import divide, fma, maximum, multiply, negate, splat, square_root, vector

LEAST_PIVOT = 1e-5
"""As a share of its entry of the matrix. Rounding could otherwise take it below zero."""


def cholesky() -> PrimFunc:
    """Replace the upper triangle of H by R, where H = R'R. Its order is a multiple of 32, and rows may be padded."""
    builder, order, pitch = Builder(), size("order"), size("pitch")
    matrix, floats = builder.tensor("matrix", (order, pitch), "float32"), vector("float32", GROUP)
    with builder.loop(order) as row:
        own, first = builder.pin(matrix + 4 * pitch * row), builder.let(quotient(row, GROUP))
        groups, entry = builder.let(quotient(order, GROUP) - first), (own + 4 * row).load("float32")
        with builder.loop(groups) as group:
            at = builder.let(4 * GROUP * (first + group))
            total = builder.register((own + at).load(floats))
            with builder.loop(row) as earlier:
                above = builder.pin(matrix + 4 * pitch * earlier)
                total.value = fma((above + at).load(floats), negate((above + 4 * row).load("float32")), total.value)
            (own + at).store(total.value)
        root = builder.let(square_root(maximum((own + 4 * row).load("float32"), multiply(entry, LEAST_PIVOT))))
        with builder.loop(groups) as group:
            place = own + 4 * GROUP * (first + group)
            place.store(divide(place.load(floats), splat(root, GROUP)))
        (own + 4 * row).store(root)
    return builder.finish()
