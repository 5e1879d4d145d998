"""Rotary position embedding. Dimension i of a head turns with dimension i + half, as in transformers."""

from precast.compiler.kernels.builder import Expr, PrimFunc, quotient, size, smaller
from precast.compiler.kernels.cpu.builder import Builder, Pointer
from precast.compiler.kernels.cpu.functions import cos_and_sin
from precast.compiler.kernels.cpu.primitives import (
    LANES,
    convert,
    first_lanes,
    fma,
    load_padded,
    multiply,
    negate,
    vector,
)


def write_rotation(
    builder: Builder, position: Expr, frequencies: Pointer, half: int, rotation: Pointer, magnitude: Expr = 1.0
) -> None:
    """Write `half` cosines, then `half` sines. A position may be a list of coordinates, with frequencies for each."""
    first, *others = position if isinstance(position, list) else [position]
    for start, count in builder.chunks(half, LANES):
        angles = multiply(load_padded(frequencies + 4 * start, count), convert(first, "float32"))
        for axis, other in enumerate(others, 1):
            angles = fma(load_padded(frequencies + 4 * (axis * half + start), count), convert(other, "float32"), angles)
        for offset, values in zip((0, half), cos_and_sin(builder, angles), strict=True):
            (rotation + 4 * (offset + start)).store(first_lanes(builder.let(multiply(values, magnitude)), count))


def rotate_head(builder: Builder, source: Pointer, rotation: Pointer, half: int, destination: Pointer) -> None:
    for start, count in builder.chunks(half, LANES):
        first, second, cosine, sine = (
            (base + 4 * (offset + start)).load(vector("float32", count))
            for base in (source, rotation)
            for offset in (0, half)
        )
        (destination + 4 * start).store(fma(first, cosine, negate(multiply(second, sine))))
        (destination + 4 * (half + start)).store(fma(second, cosine, multiply(first, sine)))


def rotations(
    head_size: int, magnitude: float = 1.0, periods: tuple[int, int] | None = None, axes: int = 0
) -> PrimFunc:
    builder, tokens, half = Builder(), size("tokens"), head_size // 2
    positions = builder.tensor("positions", (tokens, axes) if axes else (tokens,), "int32")
    frequencies = builder.tensor("frequencies", (axes, half) if axes else (half,), "float32")
    gains = builder.tensor("gains", (periods[1],), "float32") if periods else None
    outputs = builder.tensor("outputs", (tokens, head_size), "float32")
    with builder.parallel_rows(tokens, 64) as token:
        position, gain = [positions.integer(token * (axes or 1) + axis) for axis in range(axes or 1)], magnitude
        if periods and gains is not None:
            period = smaller(quotient(position[0], periods[0]), periods[1] - 1)
            gain = builder.let(multiply((gains + 4 * period).load("float32"), magnitude))
        write_rotation(builder, position, frequencies, half, outputs + 4 * head_size * token, gain)
    return builder.finish()


def apply_rope(heads: int, head_size: int, turning: int | None = None) -> PrimFunc:
    """Rotate the first `turning` dimensions of each head, and copy any others."""
    builder, tokens, turning = Builder(), size("tokens"), turning or head_size
    inputs = builder.tensor("inputs", (tokens, heads * head_size), "float32")
    table = builder.tensor("rotations", (tokens, turning), "float32")
    outputs = builder.tensor("outputs", (tokens, heads * head_size), "float32")
    with builder.parallel_rows(tokens, 16) as token, builder.loop(heads) as head:
        offset = builder.let(4 * head_size * (token * heads + head))
        rotate_head(builder, inputs + offset, table + 4 * turning * token, turning // 2, outputs + offset)
        for start, count in builder.chunks(head_size - turning, LANES):
            rest = offset + 4 * (turning + start)
            (outputs + rest).store((inputs + rest).load(vector("float32", count)))
    return builder.finish()
