"""The Hadamard transform of each 32 columns, by butterflies from the nearest pairs to the farthest."""

from precast.compiler.formats import GROUP
from precast.compiler.kernels.builder import PrimFunc, size
from precast.compiler.kernels.cpu.builder import Builder
from precast.compiler.kernels.cpu.primitives import FLOATS, LANES, constant, fma, multiply, shuffle


def rotate_columns(slots: int, stride: int, columns: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    inputs = builder.tensor("inputs", (tokens, slots * stride), "float32")
    factors = builder.vector("factors", columns)
    outputs = builder.tensor("outputs", (tokens, slots * stride), "float32")
    groups, rest = divmod(columns, GROUP)
    with builder.parallel_rows(tokens * slots) as row:
        source, destination = (builder.pin(each + 4 * stride * row) for each in (inputs, outputs))
        with builder.loop(groups) as group:
            places = [4 * (GROUP * group + lane) for lane in (0, LANES)]
            halves = [builder.let(multiply((source + at).load(FLOATS), (factors + at).load(FLOATS))) for at in places]
            for distance in (1, 2, 4, 8):
                signs = shuffle([constant(1), constant(-1)], [LANES * bool(lane & distance) for lane in range(LANES)])
                partners = [lane ^ distance for lane in range(LANES)]
                halves = [builder.let(fma(half, signs, shuffle([half], partners))) for half in halves]
            for at, values in zip(places, (halves[0] + halves[1], halves[0] - halves[1]), strict=True):
                (destination + at).store(multiply(values, GROUP**-0.5))
        with builder.loop(rest) as column:
            at = builder.let(4 * (GROUP * groups + column))
            (destination + at).store(multiply((source + at).load("float32"), (factors + at).load("float32")))
        with builder.loop(stride - columns) as column:
            (destination + 4 * (columns + column)).store(constant(0, "float32"))
    return builder.finish()
