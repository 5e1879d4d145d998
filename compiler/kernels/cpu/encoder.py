"""Attention with no cache, over sequences that lie end to end.

A task is a run of one sequence's queries, which lie across the lanes. Every sum then runs down a lane, and none is
split. Order of operations, for one query. Keys are taken in blocks of `BLOCK`, counted from the sequence's first:

    score     = fma(query[d], key[d], score) over the dimensions in order, the query scaled beforehand
    score     += each bias
    largest   = the largest score so far; the sum and the outputs are multiplied by exp(old - largest)
    sum       += exp(score - largest) over the keys in order
    output[d] = fma(weight, value[d], output[d]) over the keys in order

At the end, the outputs are divided by the sum. A block in which a query sees nothing changes none of its values.
"""

import math
from collections.abc import Iterator

import numpy as np
from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc, larger, pieces, quotient, remainder, smaller
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index
from precast.compiler.kernels.cpu.functions import exp
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.primitives import (
    FLOATS,
    LANES,
    constant,
    divide,
    first_lanes,
    fma,
    load_padded,
    maximum,
    multiply,
    select,
    splat,
    transpose,
)
from precast.compiler.kernels.cpu.runs import Runs
from precast.compiler.kernels.packed import AttentionTensors
from precast.models.ops import CachelessAttention

RUN = 128
BLOCK = 48
VECTOR_BYTES = 4 * LANES
EIGHT = "float32x8"


def cacheless_attention(instructions: InstructionSet, op: CachelessAttention) -> PrimFunc:
    builder = Builder()
    tensors = AttentionTensors(builder, op)
    runs = Runs(tensors.starts, tensors.sequences, RUN)
    # One head of a short sequence is too little work for a task.
    many_short = tirx.all(tensors.tokens < 32 * runs.count, runs.count >= 4 * builder.threads())
    heads = builder.let(tirx.Select(many_short, index(op.heads), index(1)))
    with builder.parallel(runs.count * quotient(op.heads, heads)) as number:
        task = _Task(instructions, op, tensors, *runs.find(remainder(number, runs.count)))
        with builder.loop(heads) as head:
            task.run(builder.let(quotient(number, runs.count) + head))
    return builder.finish()


class _Task:
    """It keeps queries and outputs as [vector of 16 queries, dimension, lane], and scores as [vector, key, lane]."""

    def __init__(
        self,
        instructions: InstructionSet,
        op: CachelessAttention,
        tensors: AttentionTensors[Pointer],
        sequence: Expr,
        first: Expr,
    ) -> None:
        self.builder = builder = tensors.starts.builder
        self.op, self.tensors, self.first = op, tensors, first
        self.start, self.end = tensors.starts.integer(sequence), tensors.starts.integer(sequence + 1)
        self.count = builder.let(smaller(self.end - first, RUN))
        self.vectors = builder.let(pieces(self.count, LANES))
        self.tile_vectors, self.tile = 1 + (instructions.attention_sums >= 16), min(instructions.attention_sums, 8)
        self.padded_size = -(-op.head_size // 8) * 8
        self.queries, self.outputs = (builder.stack(4 * RUN * self.padded_size) for _ in range(2))
        self.keys, self.values = (builder.stack(4 * BLOCK * op.head_size) for _ in range(2))
        self.largest, self.sums = builder.stack(4 * RUN), builder.stack(4 * RUN)
        self.scores = builder.stack(self.tile_vectors * BLOCK * VECTOR_BYTES)
        self.relative = builder.stack(4 * (RUN + BLOCK))

    def at(self, array: Pointer, vector: Expr, dimension: Expr) -> Pointer:
        return array.at(VECTOR_BYTES * (vector * self.padded_size + dimension))

    def score_at(self, vector: Expr, key: Expr) -> Pointer:
        return self.scores.at(VECTOR_BYTES * (vector * BLOCK + key))

    def run(self, head: Expr) -> None:
        builder, op = self.builder, self.op
        self.head = head
        self.read_queries()
        skipped = 0 if op.before is None else quotient(larger(self.first - op.before - self.start, 0), BLOCK)
        end = self.end if op.after is None else smaller(self.first + self.count + op.after, self.end)
        with builder.loop(pieces(end - self.start, BLOCK) - skipped) as number:
            self.block = builder.let(self.start + (skipped + number) * BLOCK)
            self.length = builder.let(smaller(end - self.block, BLOCK))
            self.read_block()
            with builder.loop(quotient(self.vectors, self.tile_vectors)) as tile:
                self.attend(builder.let(tile * self.tile_vectors), self.tile_vectors)
            if self.tile_vectors > 1:
                with builder.when(remainder(self.vectors, self.tile_vectors) > 0):
                    self.attend(builder.let(self.vectors - 1), 1)
        self.write_outputs()

    def eights(self, tensor: Pointer) -> Iterator[tuple[list[Pointer], Expr, Expr, int]]:
        """Loop over squares of 8 queries by 8 dimensions.

        Yield a square's rows in the tensor, where its queries lie in a run, its first dimension and its dimensions.
        Spare lanes repeat the last query.
        """
        builder, size = self.builder, self.op.head_size
        with builder.loop(2 * self.vectors) as half:
            numbers = [self.first + smaller(8 * half + row, self.count - 1) for row in range(8)]
            rows = [builder.pin(tensor + 4 * (number * self.tensors.width + self.head * size)) for number in numbers]
            for start, count in builder.chunks(size, 8):
                yield [row + 4 * start for row in rows], half, start, count

    def half_at(self, array: Pointer, half: Expr, dimension: Expr) -> Pointer:
        return self.at(array, quotient(half, 2), dimension).at(32 * remainder(half, 2))

    def read_queries(self) -> None:
        builder = self.builder
        for rows, half, start, count in self.eights(self.tensors.queries):
            square = [builder.let(multiply(load_padded(row, count, lanes=8), self.op.scale)) for row in rows]
            for at, lanes in enumerate(transpose(builder, square)):
                self.half_at(self.queries, half, start + at).store(lanes)
        with builder.loop(self.vectors) as vector:
            (self.largest + VECTOR_BYTES * vector).store(constant(float(np.finfo(np.float32).min)))
            (self.sums + VECTOR_BYTES * vector).store(constant(0))
            with builder.loop(self.padded_size) as dimension:
                self.at(self.outputs, vector, dimension).store(constant(0))

    def write_outputs(self) -> None:
        builder = self.builder
        for rows, half, start, count in self.eights(self.tensors.outputs):
            share = builder.let(divide(1.0, (self.sums + 32 * half).load(EIGHT)))
            square = [self.half_at(self.outputs, half, start + at).load(EIGHT) for at in range(8)]
            results = transpose(builder, [builder.let(multiply(lanes, share)) for lanes in square])
            # The last query is written last, because a spare lane has its query but not its position.
            for at in reversed(range(8)):
                with builder.when(8 * half < self.count):
                    rows[at].store(first_lanes(results[at], count))

    def read_block(self) -> None:
        """Copy its keys and values, which lie too far apart to share a cache well. Spare keys repeat the last."""
        builder, op, tensors = self.builder, self.op, self.tensors
        column = builder.let(quotient(self.head, op.heads // op.kv_heads) * op.head_size)
        with builder.loop(pieces(self.length, self.tile) * self.tile) as key:
            offset = builder.let(4 * ((self.block + smaller(key, self.length - 1)) * tensors.kv_width + column))
            for source, copy in ((tensors.keys, self.keys), (tensors.values, self.values)):
                for start, count in builder.chunks(op.head_size, LANES):
                    values = load_padded(source + offset + 4 * start, count)
                    (copy + 4 * (key * op.head_size + start)).store(first_lanes(values, count))
        if op.relative:
            reach = op.relative[1]
            with builder.loop(LANES * self.vectors + BLOCK) as place:
                distance = larger(smaller(self.first + place - BLOCK - self.block, reach), -reach)
                bucket = tensors.buckets.integer(distance + reach)
                (self.relative + 4 * place).store((tensors.table + 4 * (bucket * op.heads + self.head)).load("float32"))

    def attend(self, first: Expr, vectors: int) -> None:
        """Add the block to the outputs of some vectors of queries."""
        builder, op = self.builder, self.op
        query = builder.let(self.first + LANES * first)
        seen = [self.length > 0]
        seen += [] if op.before is None else [query - op.before < self.block + self.length]
        seen += [] if op.after is None else [query + LANES * vectors + op.after > self.block]
        with builder.when(tirx.all(*seen)):
            self.score(first, vectors)
            decays = builder.stack(vectors * VECTOR_BYTES)
            with builder.loop(vectors) as vector:
                self.adjust(builder.pin(self.score_at(vector, 0)), builder.let(LANES * (first + vector)))
                (decays + VECTOR_BYTES * vector).store(self.weigh(self.score_at(vector, 0), first + vector))
            self.blend(first, vectors, decays)

    def score(self, first: Expr, vectors: int) -> None:
        builder, size = self.builder, self.op.head_size
        with builder.loop(pieces(self.length, self.tile)) as tile:
            keys = builder.pin(self.keys + 4 * size * self.tile * tile)
            totals = [[builder.register(constant(0)) for _ in range(vectors)] for _ in range(self.tile)]
            with builder.loop(size, keep=size < 256) as dimension:
                queries = [self.at(self.queries, first + vector, dimension).load(FLOATS) for vector in range(vectors)]
                for number, row in enumerate(totals):
                    key = builder.let(splat((keys + 4 * (number * size + dimension)).load("float32")))
                    for total, query in zip(row, queries, strict=True):
                        total.value = fma(query, key, total.value)
            for number, row in enumerate(totals):
                for vector, total in enumerate(row):
                    self.score_at(vector, self.tile * tile + number).store(total.value)

    def adjust(self, scores: Pointer, first: Expr) -> None:
        """Apply the biases and the window to the scores of 16 queries, from the run's `first` on."""
        builder, op, tokens = self.builder, self.op, self.tensors.tokens
        for bias, (by_head, by_query, by_key) in zip(self.tensors.biases, op.biases, strict=True):
            row_bytes = 4 * tokens if by_key else 4
            rows = bias + (self.head * row_bytes * (tokens if by_query else 1) if by_head else 0)
            with builder.loop(LANES if by_query else 1) as lane, builder.loop(self.length) as key:
                query = smaller(self.first + first + lane, self.end - 1) if by_query else 0
                term = (rows + query * row_bytes + (4 * (self.block + key) if by_key else 0)).load("float32")
                place = scores + VECTOR_BYTES * key + 4 * lane
                place.store(place.load("float32") + term if by_query else place.load(FLOATS) + splat(term))
        if not op.relative and op.before is None and op.after is None:
            return
        with builder.loop(self.length) as key:
            score = (scores + VECTOR_BYTES * key).load(FLOATS)
            if op.relative:
                score += (self.relative + 4 * (first + BLOCK - key)).load(FLOATS)
            distances = builder.let(tirx.Ramp((self.first + first - self.block - key).astype("int32"), 1, LANES))
            if op.before is not None:
                score = select(distances <= constant(op.before, "int32x16"), score, -math.inf)
            if op.after is not None:
                score = select(distances >= constant(-op.after, "int32x16"), score, -math.inf)
            (scores + VECTOR_BYTES * key).store(score)

    def weigh(self, scores: Pointer, vector: Expr) -> Expr:
        """Turn scores into weights, and return the factor that brings the outputs so far to their scale."""
        builder, kept, sums = self.builder, self.largest + VECTOR_BYTES * vector, self.sums + VECTOR_BYTES * vector
        previous = kept.load(FLOATS)
        highest = builder.register(previous)
        with builder.loop(self.length) as key:
            highest.value = maximum((scores + VECTOR_BYTES * key).load(FLOATS), highest.value)
        largest = highest.value
        kept.store(largest)
        decay = exp(builder, previous - largest)
        total = builder.register(multiply(sums.load(FLOATS), decay))
        with builder.loop(self.length) as key:
            weights = exp(builder, (scores + VECTOR_BYTES * key).load(FLOATS) - largest)
            (scores + VECTOR_BYTES * key).store(weights)
            total.value += weights
        sums.store(total.value)
        return decay

    def blend(self, first: Expr, vectors: int, decays: Pointer) -> None:
        builder, size = self.builder, self.op.head_size
        # Tiles are as equal as they can be, since a narrow one would wait on its own sums.
        narrow, wider = divmod(size, -(-size // self.tile))
        for begin, end, width in ((0, wider * (narrow + 1), narrow + 1), (wider * (narrow + 1), size, narrow)):
            for offset, _ in builder.chunks(end - begin, width):
                start = builder.let(begin + offset)
                places = [[self.at(self.outputs, first + n, start + at) for n in range(vectors)] for at in range(width)]
                factors = [(decays + VECTOR_BYTES * vector).load(FLOATS) for vector in range(vectors)]
                totals = [
                    [builder.register(multiply(place.load(FLOATS), by)) for place, by in zip(row, factors, strict=True)]
                    for row in places
                ]
                with builder.loop(self.length) as key:
                    weights = [self.score_at(vector, key).load(FLOATS) for vector in range(vectors)]
                    for at, row in enumerate(totals):
                        value = builder.let(splat((self.values + 4 * (key * size + start + at)).load("float32")))
                        for total, weight in zip(row, weights, strict=True):
                            total.value = fma(weight, value, total.value)
                for row_places, row in zip(places, totals, strict=True):
                    for place, total in zip(row_places, row, strict=True):
                        place.store(total.value)
