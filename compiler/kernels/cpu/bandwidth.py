"""A kernel that does nothing but read, to measure the memory bandwidth that bounds decoding."""

from precast.compiler.formats import LINE
from precast.compiler.kernels.builder import PrimFunc, size
from precast.compiler.kernels.cpu.builder import Builder
from precast.compiler.kernels.cpu.linear import PREFETCH_DISTANCE, STREAMS
from precast.compiler.kernels.cpu.primitives import constant

STRETCH = 1 << 16
TURN = 256


def read_memory() -> PrimFunc:
    builder, stretches = Builder(), size("stretches")
    data = builder.tensor("data", (stretches, STRETCH), "uint8")
    sums = builder.tensor("sums", (stretches, 16), "int32")
    with builder.parallel(stretches) as stretch:
        total = builder.register(constant(0, "int32x16"))
        # As a matmul does, it reads several places by turns, and the next task goes on from each.
        with builder.loop(STRETCH // STREAMS // TURN) as turn, builder.loop(STREAMS) as stream:
            start = builder.pin(data + ((stream * stretches + stretch) * (STRETCH // STREAMS) + turn * TURN))
            for line in range(0, TURN, LINE):
                (start + (line + PREFETCH_DISTANCE)).prefetch()
                total.value ^= (start + line).load("int32x16")
        (sums + LINE * stretch).store(total.value)
    return builder.finish()
