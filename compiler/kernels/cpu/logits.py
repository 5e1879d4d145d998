"""Kernels over rows of logits."""

import math

from tvm import tirx

from precast.compiler.kernels import sampling
from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, size, smaller
from precast.compiler.kernels.cpu import functions
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index
from precast.compiler.kernels.cpu.primitives import (
    LANES,
    bits_as,
    constant,
    divide,
    first_lanes,
    fma,
    fold,
    load_padded,
    maximum,
    splat,
)


def log_softmax(width: int) -> PrimFunc:
    """Sum 16 lanes over stretches of 1,024 logits, then the stretches, so that small terms are not lost."""
    builder, rows = Builder(), size("rows")
    inputs = builder.tensor("logits", (rows, width), "float32")
    outputs = builder.tensor("outputs", (rows, width), "float32")
    with builder.parallel(rows) as row:

        def read(start: Expr, count: int) -> Expr:
            return load_padded(inputs + 4 * (row * width + start), count, -math.inf)

        highest = builder.register(constant(-math.inf))
        for start, count in builder.chunks(width, LANES):
            highest.value = maximum(read(start, count), highest.value)
        largest = splat(fold(builder, highest.value, maximum))
        total = builder.register(constant(0))
        for first, length in builder.chunks(width, 1024):
            part = builder.register(constant(0))
            for start, count in builder.chunks(length, LANES):
                part.value += functions.exp(builder, read(first + start, count) - largest)
            total.value += part.value
        logarithm = splat(functions.log(builder, fold(builder, total.value, tirx.Add)))
        for start, count in builder.chunks(width, LANES):
            values = builder.let(read(start, count) - largest - logarithm)
            (outputs + 4 * (row * width + start)).store(first_lanes(values, count))
    return builder.finish()


def top_k(width: int, count: int) -> PrimFunc:
    """Find the ids of each row's `count` largest values above -inf, best first, ties by id. The rest are 0."""
    builder, rows = Builder(), size("rows")
    inputs = builder.tensor("values", (rows, width), "float32")
    outputs = builder.tensor("ids", (rows, count), "int32")
    with builder.parallel(rows) as row:
        values, ids, best = builder.pin(inputs + 4 * width * row), outputs + 4 * count * row, builder.stack(4 * count)
        with builder.loop(count) as rank:
            (best + 4 * rank).store(constant(-math.inf, "float32"))
            (ids + 4 * rank).store(constant(0, "int32"))
        with builder.loop(width) as token:
            value = (values + 4 * token).load("float32")
            with builder.when(value > (best + 4 * (count - 1)).load("float32")):
                place = builder.register(index(count - 1))
                with builder.loop(count - 1) as step:
                    above = builder.let(count - 2 - step)
                    with builder.when(value > (best + 4 * above).load("float32")):
                        for array in (best, ids):
                            (array + 4 * (above + 1)).store((array + 4 * above).load("int32"))
                        place.value = above
                (best + 4 * place.value).store(value)
                (ids + 4 * place.value).store(token.astype("int32"))
    return builder.finish()


class _Alone(sampling.Team):
    size, member = 1, index(0)

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def load(self, pointer: Pointer) -> Expr:
        return pointer.load("int32")

    def as_float(self, bits: Expr) -> Expr:
        return bits_as(bits, "float32")

    def as_bits(self, value: Expr) -> Expr:
        return bits_as(value, "int32")

    def largest(self, word: Expr) -> Expr:
        return word

    def scan(self, value: Expr) -> tuple[Expr, Expr]:
        return index(0), value

    fma, divide = staticmethod(fma), staticmethod(divide)


def sample(width: int, teams: int) -> PrimFunc:
    builder, rows, words = Builder(), size("rows"), sampling.scratch_words(width)
    logits = builder.tensor("logits", (rows, width), "float32")
    orders = builder.tensor("orders", (size("words"),), "int32")
    picks, scratch = builder.tensor("picks", (rows, 2), "int32"), builder.tensor("scratch", (teams, words), "int32")
    with builder.parallel(smaller(rows, teams)) as team, builder.loop(pieces(rows - team, teams)) as turn:
        row, own = builder.let(turn * teams + team), builder.pin(scratch + 4 * words * team)
        sampling.sample_row(_Alone(builder), row, width, logits, orders, own, picks)
    return builder.finish()
