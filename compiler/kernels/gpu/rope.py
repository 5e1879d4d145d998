"""Rotary position embedding. Dimension i of a head turns with dimension i + half, as in transformers."""

from precast.compiler.kernels.builder import Expr, PrimFunc, quotient, remainder, size, smaller
from precast.compiler.kernels.gpu.activations import Reader
from precast.compiler.kernels.gpu.builder import Builder
from precast.compiler.kernels.gpu.functions import cos_and_sin
from precast.compiler.kernels.gpu.primitives import fma, real, select


def rotated(read: Reader, dimension: Expr, half: int, cosine: Expr, sine: Expr) -> Expr:
    """Return one dimension of a head after its turn. Those past `2 * half` do not turn."""
    across = read(remainder(dimension + half, 2 * half)) * sine
    own = read(dimension)
    return select(dimension < 2 * half, fma(own, cosine, select(dimension < half, real(0) - across, across)), own)


def rotations(
    head_size: int, magnitude: float = 1.0, periods: tuple[int, int] | None = None, axes: int = 0
) -> PrimFunc:
    builder, tokens, half = Builder(), size("tokens"), head_size // 2
    positions = builder.tensor("positions", (tokens, axes) if axes else (tokens,), "int32")
    frequencies = builder.tensor("frequencies", (axes, half) if axes else (half,), "float32")
    gains = builder.tensor("gains", (periods[1],), "float32") if periods else None
    outputs = builder.tensor("outputs", (tokens, head_size), "float32")
    with builder.launch(tokens, warps=2) as thread, thread.share(half) as pair:
        position, gain = positions.integer(thread.x * (axes or 1)), real(magnitude)
        if periods and gains is not None:
            gain *= gains.real(smaller(quotient(position, periods[0]), periods[1] - 1))
        angle = builder.let(frequencies.real(pair) * real(position))
        for axis in range(1, axes):
            coordinate = real(positions.integer(thread.x * axes + axis))
            angle = builder.let(fma(frequencies.real(axis * half + pair), coordinate, angle))
        for offset, value in zip((0, half), cos_and_sin(builder, angle), strict=True):
            (outputs + 4 * (head_size * thread.x + offset + pair)).store(value * gain)
    return builder.finish()


def apply_rope(heads: int, head_size: int, turning: int | None = None) -> PrimFunc:
    builder, tokens, half = Builder(), size("tokens"), (turning or head_size) // 2
    inputs = builder.tensor("inputs", (tokens, heads * head_size), "float32")
    table = builder.tensor("rotations", (tokens, 2 * half), "float32")
    outputs = builder.tensor("outputs", (tokens, heads * head_size), "float32")
    with builder.launch(tokens, heads, warps=4) as thread, thread.share(head_size) as dimension:
        start = builder.let(4 * head_size * (thread.x * heads + thread.y))
        cosine, sine = (table.real(2 * half * thread.x + offset + remainder(dimension, half)) for offset in (0, half))
        (outputs + start + 4 * dimension).store(rotated((inputs + start).real, dimension, half, cosine, sine))
    return builder.finish()
