"""The sampler of `kernels/sampling.py`, with a block for each row."""

from tvm import tirx

from precast.compiler.kernels import sampling
from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, size, smaller
from precast.compiler.kernels.gpu.builder import Builder, Pointer, Thread
from precast.compiler.kernels.gpu.primitives import (
    WARP,
    divide,
    equal,
    exchange,
    fma,
    from_bits,
    integer,
    maximum,
    select,
    to_bits,
    wide,
    word,
)

_LEAST_SHARE = 32
"""A block doubles while each thread would still have this many logits."""


def _halves(value: Expr) -> list[Expr]:
    return [word(value), word(value >> wide(32))]


def _joined(low: Expr, high: Expr) -> Expr:
    return wide(low) | (wide(high) << wide(32))


class _Block(sampling.Team):
    def __init__(self, thread: Thread) -> None:
        self._thread, self.builder, self.size, self.member = thread, thread.builder, WARP * thread.warps, thread.index

    def load(self, pointer: Pointer) -> Expr:
        return pointer.integer()

    def as_float(self, bits: Expr) -> Expr:
        return from_bits(word(bits.value % 2**32 if isinstance(bits, tirx.IntImm) else bits))

    def as_bits(self, value: Expr) -> Expr:
        return integer(to_bits(value))

    def largest(self, word: Expr) -> Expr:
        return self._thread.across_block(word, maximum)

    def scan(self, value: Expr) -> tuple[Expr, Expr]:
        builder, thread = self.builder, self._thread
        earlier, total = wide(0), builder.let(value)
        for mask in (1, 2, 4, 8, 16):
            other = builder.let(_joined(*(builder.let(exchange(half, mask)) for half in _halves(total))))
            earlier = builder.let(earlier + select(equal(thread.lane & mask, 0), wide(0), other))
            total = builder.let(total + other)
        parts = builder.shared(2 * thread.warps, "uint32")
        with builder.when(equal(thread.lane, 0)):
            parts[2 * thread.warp], parts[2 * thread.warp + 1] = _halves(total)
        builder.barrier()
        before, whole = builder.register(earlier), builder.register(wide(0))
        with builder.loop(thread.warps) as warp:
            part = builder.let(_joined(parts[2 * warp], parts[2 * warp + 1]))
            before.value, whole.value = (
                before.value + tirx.Select(warp < thread.warp, part, wide(0)),
                whole.value + part,
            )
        builder.barrier()
        return before.value, whole.value

    fma, divide = staticmethod(fma), staticmethod(divide)


def sample(width: int, teams: int) -> PrimFunc:
    builder, rows, words = Builder(), size("rows"), sampling.scratch_words(width)
    logits = builder.tensor("logits", (rows, width), "float32")
    orders = builder.tensor("orders", (size("words"),), "int32")
    picks, scratch = builder.tensor("picks", (rows, 2), "int32"), builder.tensor("scratch", (teams, words), "int32")
    threads = WARP
    while threads < sampling.LARGEST_TEAM and width >= 2 * threads * _LEAST_SHARE:
        threads *= 2
    # Left to itself, nvcc spills to make room for three blocks on a multiprocessor. No step has that many rows.
    with builder.launch(smaller(rows, teams), warps=threads // WARP, resident_blocks=1) as thread:
        own = (scratch + 4 * words * thread.x).pin()
        with builder.loop(pieces(rows - thread.x, teams)) as turn:
            sampling.sample_row(_Block(thread), builder.let(turn * teams + thread.x), width, logits, orders, own, picks)
    return builder.finish()
