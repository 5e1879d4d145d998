"""Attention with no cache, over sequences that lie end to end."""

from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc, larger, pieces, quotient, remainder, smaller
from precast.compiler.kernels.gpu.builder import Builder, Pointer, Thread
from precast.compiler.kernels.gpu.primitives import WARP, divide, exp, fma, integer, maximum, real, select
from precast.compiler.kernels.packed import AttentionTensors
from precast.models.ops import CachelessAttention

LOWEST = -1e30
WARPS = 4
STRIDE = WARP + 1
"""Of a tile's rows in shared memory, so that a column lies in 32 banks."""


def cacheless_attention(op: CachelessAttention) -> PrimFunc:
    """A block has one head of a run of one sequence's queries, and each warp a few of them, in float32.

    It walks the keys 32 at a time from the sequence's first, with an online softmax. A lane scores one key, dimension
    by dimension, and then blends one dimension in every 32, key by key. No sum depends on another sequence.
    """
    builder = Builder()
    tensors = AttentionTensors(builder, op)
    rows = 8 if op.head_size <= 128 else 4 if op.head_size <= 256 else 2
    run, sequences = WARPS * rows, integer(tensors.sequences)
    with builder.launch(quotient(integer(tensors.tokens), run) + sequences, op.heads, warps=WARPS) as thread:
        # A sequence's blocks begin at start // run + its number, which leaves room for all of them.
        found = builder.register(integer(0))
        with builder.loop(24) as bit:
            further = builder.let(found.value + (integer(1 << 23) >> bit))
            with builder.when(further < sequences):
                is_reached = quotient(tensors.starts.integer(further), run) + further <= thread.x
                found.value = select(is_reached, further, found.value)
        sequence = found.value
        start, end = tensors.starts.integer(sequence), tensors.starts.integer(sequence + 1)
        first = builder.let(start + run * (thread.x - quotient(start, run) - sequence))
        with builder.when(first < end):
            _Block(thread, op, tensors, rows, first, end).run(start)
    return builder.finish()


class _Block:
    def __init__(
        self,
        thread: Thread,
        op: CachelessAttention,
        tensors: AttentionTensors[Pointer],
        rows: int,
        first: Expr,
        end: Expr,
    ) -> None:
        self.builder = builder = thread.builder
        self.thread, self.op, self.tensors, self.first, self.end = thread, op, tensors, first, end
        self.rows, self.spans = range(rows), range(0, op.head_size, WARP)
        self.own = [builder.let(thread.warp * rows + row) for row in self.rows]
        self.queries = builder.shared(WARPS * rows * op.head_size)
        self.tile, self.weights = builder.shared(WARP * STRIDE), builder.shared(WARPS * rows * WARP)
        self.largest = [builder.register(real(LOWEST)) for _ in self.rows]
        self.sums = [builder.register(real(0)) for _ in self.rows]
        self.outputs = [[builder.register(real(0)) for _ in self.spans] for _ in self.rows]

    def row(self, tensor: Pointer, token: Expr, width: int, head: Expr) -> Pointer:
        """Past the end of the sequence, return its last."""
        return tensor.at(4 * width * smaller(token, self.end - 1).astype("int64") + 4 * self.op.head_size * head)

    def run(self, start: Expr) -> None:
        builder, thread, op, tensors = self.builder, self.thread, self.op, self.tensors
        with thread.share(WARPS * len(self.rows) * op.head_size) as at:
            query = self.row(tensors.queries, self.first + quotient(at, op.head_size), tensors.width, thread.y)
            self.queries[at] = query.real(remainder(at, op.head_size)) * real(op.scale)
        skipped = 0 if op.before is None else quotient(larger(self.first - op.before - start, 0), WARP)
        end = self.end if op.after is None else smaller(self.first + WARPS * len(self.rows) + op.after, self.end)
        with builder.loop(pieces(end - start, WARP) - skipped) as number:
            block = builder.let(start + WARP * (skipped + number))
            self.weigh(self.score(block), builder.let(block + thread.lane))
            self.blend(block)
        for own, sums, outputs in zip(self.own, self.sums, self.outputs, strict=True):
            total = thread.across_lanes(sums.value, tirx.Add)
            output = self.row(tensors.outputs, self.first + own, tensors.width, thread.y)
            for span, value in zip(self.spans, outputs, strict=True):
                with builder.when(tirx.all(self.first + own < self.end, span + thread.lane < op.head_size)):
                    (output + 4 * (span + thread.lane)).store(divide(value.value, total))

    def stage(self, tensor: Pointer, block: Expr, span: int) -> None:
        """Fill the tile with 32 dimensions of 32 keys or values."""
        builder, thread, op = self.builder, self.thread, self.op
        head, dimension = quotient(thread.y, op.heads // op.kv_heads), smaller(span + thread.lane, op.head_size - 1)
        builder.barrier()
        with builder.loop(WARP // WARPS) as turn:
            key = builder.let(turn * WARPS + thread.warp)
            self.tile[key * STRIDE + thread.lane] = self.row(tensor, block + key, self.tensors.kv_width, head).real(
                dimension
            )
        builder.barrier()

    def score(self, block: Expr) -> list[Expr]:
        builder, head_size = self.builder, self.op.head_size
        scores = [builder.register(real(0)) for _ in self.rows]
        for span in self.spans:
            self.stage(self.tensors.keys, block, span)
            with builder.loop(min(WARP, head_size - span)) as at:
                key = self.tile[self.thread.lane * STRIDE + at]
                for own, score in zip(self.own, scores, strict=True):
                    score.value = fma(self.queries[own * head_size + span + at], key, score.value)
        return [score.value for score in scores]

    def biased(self, score: Expr, query: Expr, key: Expr) -> Expr:
        op, tensors, head = self.op, self.tensors, self.thread.y
        for bias, varies in zip(tensors.biases, op.biases, strict=True):
            place = tirx.const(0, "int64")
            for at, differs in zip(
                (head, smaller(query, self.end - 1), smaller(key, self.end - 1)), varies, strict=True
            ):
                place = place * tensors.tokens + at if differs else place
            score += bias.real(place)
        if op.relative:
            reach = op.relative[1]
            bucket = tensors.buckets.integer(larger(smaller(query - key, reach), -reach) + reach)
            score += tensors.table.real(bucket * op.heads + head)
        return self.builder.let(score)

    def weigh(self, scores: list[Expr], key: Expr) -> None:
        builder, thread, op = self.builder, self.thread, self.op
        for row, own in enumerate(self.own):
            query = builder.let(self.first + own)
            seen = [key < self.end]
            seen += [] if op.before is None else [query - key <= op.before]
            seen += [] if op.after is None else [key - query <= op.after]
            score = builder.let(select(tirx.all(*seen), self.biased(scores[row], query, key), real(LOWEST)))
            previous = self.largest[row].value
            largest = builder.let(maximum(thread.across_lanes(score, maximum), previous))
            decay = builder.let(exp(previous - largest))
            weight = builder.let(select(tirx.all(*seen), exp(score - largest), real(0)))
            self.largest[row].value, self.sums[row].value = largest, fma(self.sums[row].value, decay, weight)
            self.weights[own * WARP + thread.lane] = weight
            for output in self.outputs[row]:
                output.value *= decay

    def blend(self, block: Expr) -> None:
        for number, span in enumerate(self.spans):
            self.stage(self.tensors.values, block, span)
            with self.builder.loop(WARP) as key:
                value = self.tile[key * STRIDE + self.thread.lane]
                for own, outputs in zip(self.own, self.outputs, strict=True):
                    outputs[number].value = fma(self.weights[own * WARP + key], value, outputs[number].value)
