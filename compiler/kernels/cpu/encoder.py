"""Attention with no cache, as an encoder has it."""

import math
from collections.abc import Sequence

from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.cpu.builder import Builder, Pointer
from precast.compiler.kernels.cpu.functions import exp
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.primitives import FLOATS, LANES, constant, divide, fma, maximum, multiply, splat

VECTOR_BYTES = 4 * LANES

BiasShape = tuple[bool, bool, bool]
"""Whether a term of the scores differs between heads, between queries and between keys."""


def cacheless_attention(
    instructions: InstructionSet, heads: int, head_size: int, context: int, scale: float, biases: Sequence[BiasShape]
) -> PrimFunc:
    return _Attention(instructions, heads, head_size, biases).generate(context, scale)


class _Attention:
    """Queries, keys, values and outputs are [tokens, heads * head size].

    A task is one head and 16 queries, which lie across the lanes. Every sum then runs down a lane, dimension by
    dimension or key by key, so none is split and no key needs a mask.
    """

    def __init__(self, instructions: InstructionSet, heads: int, head_size: int, biases: Sequence[BiasShape]) -> None:
        self.builder = builder = Builder()
        self.heads, self.head_size, self.row_bytes = heads, head_size, 4 * heads * head_size
        # Each key of a tile takes an address register, of which x86 has few.
        self.tile = min(instructions.attention_sums, 8)
        self.tokens = tokens = size("tokens")
        self.queries, self.keys, self.values = (
            builder.tensor(name, (tokens, heads * head_size), "float32") for name in ("queries", "keys", "values")
        )
        self.biases = []
        for varies in biases:
            shape = [extent if differs else 1 for extent, differs in zip((heads, tokens, tokens), varies, strict=True)]
            self.biases.append((builder.tensor("bias", shape, "float32"), varies))
        self.outputs = builder.tensor("outputs", (tokens, heads * head_size), "float32")

    def generate(self, context: int, scale: float) -> PrimFunc:
        builder, blocks = self.builder, self.builder.let(pieces(self.tokens, LANES))
        with builder.parallel(blocks * self.heads) as task:
            head, first = builder.let(quotient(task, blocks)), builder.let(remainder(task, blocks) * LANES)
            column = builder.let(4 * self.head_size * head)
            across = builder.stack(VECTOR_BYTES * self.head_size)
            scores = builder.stack(VECTOR_BYTES * (context + self.tile))
            with builder.loop(LANES) as lane:
                query = builder.pin(self.queries + self.query(first, lane) * self.row_bytes + column)
                with builder.loop(self.head_size) as at:
                    (across + VECTOR_BYTES * at + 4 * lane).store(multiply((query + 4 * at).load("float32"), scale))
            self.score(across, self.keys + column, scores)
            for bias, varies in self.biases:
                self.add_bias(bias, varies, head, first, scores)
            self.mix(scores, self.exponentiate(scores), self.values + column, across)
            with builder.loop(smaller(self.tokens - first, LANES)) as lane:
                output = builder.pin(self.outputs + (first + lane) * self.row_bytes + column)
                with builder.loop(self.head_size) as at:
                    (output + 4 * at).store((across + VECTOR_BYTES * at + 4 * lane).load("float32"))
        return builder.finish()

    def query(self, first: Expr, lane: Expr) -> Expr:
        """Spare lanes repeat the last query."""
        return smaller(first + lane, self.tokens - 1)

    def score(self, queries: Pointer, keys: Pointer, scores: Pointer) -> None:
        """Fill `scores` [key, query] from `queries` [dimension, query]."""
        builder = self.builder
        with builder.loop(pieces(self.tokens, self.tile)) as number:
            first = builder.let(number * self.tile)
            rows = [builder.pin(keys + smaller(first + n, self.tokens - 1) * self.row_bytes) for n in range(self.tile)]
            totals = [builder.register(constant(0)) for _ in rows]
            for start, count in builder.chunks(self.head_size, 4):
                for at in range(count):
                    lanes = (queries + VECTOR_BYTES * (start + at)).load(FLOATS)
                    for row, total in zip(rows, totals, strict=True):
                        total.value = fma(lanes, (row + 4 * (start + at)).load("float32"), total.value)
            for n, total in enumerate(totals):
                (scores + VECTOR_BYTES * (first + n)).store(total.value)

    def add_bias(self, bias: Pointer, varies: BiasShape, head: Expr, first: Expr, scores: Pointer) -> None:
        builder, (by_head, by_query, by_key) = self.builder, varies
        row_bytes = 4 * self.tokens if by_key else 4
        bias = builder.pin(bias + (head * row_bytes * (self.tokens if by_query else 1) if by_head else 0))
        if by_query:
            with builder.loop(LANES) as lane:
                row = builder.pin(bias + self.query(first, lane) * row_bytes)
                with builder.loop(self.tokens) as key:
                    score = scores + VECTOR_BYTES * key + 4 * lane
                    score.store(score.load("float32") + (row + (4 * key if by_key else 0)).load("float32"))
            return
        with builder.loop(self.tokens) as key:
            score = scores + VECTOR_BYTES * key
            score.store(score.load(FLOATS) + splat((bias + (4 * key if by_key else 0)).load("float32")))

    def exponentiate(self, scores: Pointer) -> Expr:
        """Turn scores into weights, and return the sum of each query's."""
        builder = self.builder
        highest, total = builder.register(constant(-math.inf)), builder.register(constant(0))
        with builder.loop(self.tokens) as key:
            highest.value = maximum((scores + VECTOR_BYTES * key).load(FLOATS), highest.value)
        largest = highest.value
        with builder.loop(self.tokens) as key:
            weights = exp(builder, (scores + VECTOR_BYTES * key).load(FLOATS) - largest)
            (scores + VECTOR_BYTES * key).store(weights)
            total.value += weights
        return total.value

    def mix(self, weights: Pointer, weight_sums: Expr, values: Pointer, results: Pointer) -> None:
        """Fill `results` [dimension, query]."""
        builder = self.builder
        # A narrow last tile would wait on its own sums, so a size that divides the head is worth a few registers.
        sizes = range(self.tile, self.tile // 2, -1)
        tile = next((count for count in sizes if self.head_size % count == 0), self.tile)
        for start, count in builder.chunks(self.head_size, tile):
            totals = [builder.register(constant(0)) for _ in range(count)]
            with builder.loop(self.tokens) as key:
                lanes = (weights + VECTOR_BYTES * key).load(FLOATS)
                row = builder.pin(values + key * self.row_bytes + 4 * start)
                for at, total in enumerate(totals):
                    total.value = fma(lanes, (row + 4 * at).load("float32"), total.value)
            for at, total in enumerate(totals):
                (results + VECTOR_BYTES * (start + at)).store(divide(total.value, weight_sums))
