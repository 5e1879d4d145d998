"""Kernels that only read or only multiply, to measure the limits of decoding and of prefill."""

import operator
from functools import reduce

from precast.compiler.formats import LINE
from precast.compiler.kernels.builder import PrimFunc, quotient, size
from precast.compiler.kernels.cpu.builder import Builder, index
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.linear import PREFETCH_BYTES
from precast.compiler.kernels.cpu.primitives import bits_as, constant, vector

STRETCH = 1 << 16
TURN = 256


def read_memory() -> PrimFunc:
    builder, stretches = Builder(), size("stretches")
    data = builder.tensor("data", (stretches, STRETCH), "uint8")
    sums = builder.tensor("sums", (stretches, 16), "int32")
    streams = builder.streams(stretches * STRETCH)
    length, distance = (builder.let(quotient(index(each), streams)) for each in (STRETCH, 2 * PREFETCH_BYTES))
    with builder.parallel(stretches) as stretch:
        total = builder.register(constant(0, "int32x16"))
        # As a matmul does, it may read several places by turns, and the next task goes on from each.
        with builder.loop(quotient(length, TURN)) as turn, builder.loop(streams) as stream:
            start = builder.pin(data + ((stream * stretches + stretch) * length + turn * TURN))
            for line in range(0, TURN, LINE):
                (start + (line + distance)).prefetch()
                total.value ^= (start + line).load("int32x16")
        (sums + LINE * stretch).store(total.value)
    return builder.finish()


def multiply_integers(instructions: InstructionSet) -> PrimFunc:
    """Run the dot product of 4-bit weights on a tile of registers. Each row's first word gets the count of products."""
    builder, tasks, turns, words = Builder(), size("tasks"), 1 << 16, vector("int32", instructions.lanes)
    rows = builder.tensor("rows", (tasks, 32), "int32")
    with builder.parallel(tasks) as task:
        row = builder.pin(rows + 128 * task)
        inputs = bits_as(row.load(words), "int8")
        element = str(instructions.start(row, 4).ty.dtype).partition("x")[0]
        sums = [builder.register(bits_as((row + 4 * at).load(words), element)) for at in range(14)]
        # Sums stand in for weights, so that no product can be taken out of the loop.
        with builder.loop(turns):
            for at, total in enumerate(sums):
                total.value = instructions.add(total.value, bits_as(sums[at - 13].value, "int32"), inputs, 4)
        (row + 4).store(reduce(operator.xor, [bits_as(total.value, "int32") for total in sums]))
        row.store(constant(turns * len(sums) * 4 * instructions.lanes, "int32"))
    return builder.finish()
