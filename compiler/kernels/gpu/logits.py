"""Reducing a row of logits to what its logprobs need, so that the row itself need not leave the device.

A summary is int32[2 * top_k + 3]. Floats are stored by their bits:

    the largest logit, the sum of exp(logit - largest), and its logarithm
    the ids of the best logits, best first and ties by id, and then those logits

Each stretch of the row is summarized by a block, and the stretches are then merged. `wanted` holds how many ids to
rank, and the size of the vocabulary, past which ids count towards the sum but are never ranked.
"""

from collections.abc import Callable

from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, size, smaller
from precast.compiler.kernels.gpu.builder import Builder, Pointer, Thread
from precast.compiler.kernels.gpu.primitives import (
    WARP,
    equal,
    exp,
    fma,
    integer,
    log,
    maximum,
    real,
    select,
)

STRETCH = 4096
WARPS = 8
HEADER = 3
_LARGEST, _TOTAL, _LOGARITHM = range(HEADER)
_NO_ID = 0x7FFFFFFF
_LARGEST_FLOAT = 3.4028234663852886e38

Candidate = Callable[[Expr], tuple[Expr, Expr]]
"""Returns the id and the logit of a numbered candidate. The id `_NO_ID` is never ranked."""


def summary_size(top_k: int) -> int:
    return HEADER + 2 * top_k


def stretches(width: int) -> int:
    return -(-width // STRETCH)


def summarize_stretches(width: int, top_k: int) -> PrimFunc:
    builder, rows = Builder(), size("rows")
    inputs = builder.tensor("logits", (rows, width), "float32")
    wanted = builder.tensor("wanted", (2,), "int32")
    outputs = builder.tensor("summaries", (rows, stretches(width) * summary_size(top_k)), "int32")
    with builder.launch(rows, stretches(width), warps=WARPS) as thread:
        first = builder.let(thread.y * STRETCH)
        count, logits = builder.let(smaller(width - first, STRETCH)), (inputs + 4 * (thread.x * width + first)).pin()
        summary = (outputs + 4 * summary_size(top_k) * (thread.x * stretches(width) + thread.y)).pin()
        vocabulary = wanted.integer(1)

        def term(number: Expr) -> tuple[Expr, Expr]:
            return logits.real(number), real(1)

        def candidate(number: Expr) -> tuple[Expr, Expr]:
            return select(first + number < vocabulary, first + number, integer(_NO_ID)), logits.real(number)

        _write_header(thread, count, term, summary)
        _write_ranking(thread, count, candidate, wanted.integer(0), top_k, summary)
    return builder.finish()


def merge_summaries(count: int, top_k: int) -> PrimFunc:
    builder, rows, summary_bytes = Builder(), size("rows"), 4 * summary_size(top_k)
    inputs = builder.tensor("summaries", (rows, count * summary_size(top_k)), "int32")
    wanted = builder.tensor("wanted", (2,), "int32")
    outputs = builder.tensor("outputs", (rows, summary_size(top_k)), "int32")
    with builder.launch(rows, warps=WARPS) as thread:
        parts, summary = inputs + count * summary_bytes * thread.x, outputs + summary_bytes * thread.x
        ranks = builder.let(wanted.integer(0))

        def term(number: Expr) -> tuple[Expr, Expr]:
            part = parts + summary_bytes * number
            return part.real(_LARGEST), part.real(_TOTAL)

        def candidate(number: Expr) -> tuple[Expr, Expr]:
            part = parts + summary_bytes * tirx.truncmod(number, count) + 4 * tirx.truncdiv(number, count)
            return part.integer(HEADER), part.real(HEADER + top_k)

        _write_header(thread, integer(count), term, summary)
        _write_ranking(thread, count * ranks, candidate, ranks, top_k, summary)
    return builder.finish()


def _each(thread: Thread, count: Expr, body: Callable[[Expr], None]) -> None:
    builder = thread.builder
    with builder.loop(pieces(count - thread.index, WARP * WARPS)) as turn:
        body(builder.let(turn * (WARP * WARPS) + thread.index))


def _write_header(thread: Thread, count: Expr, term: Callable[[Expr], tuple[Expr, Expr]], out: Pointer) -> None:
    """A term is a logit, and how many times it counts."""
    builder = thread.builder
    highest, total = map(builder.register, (real(-_LARGEST_FLOAT), real(0)))

    def survey(number: Expr) -> None:
        highest.value = maximum(highest.value, term(number)[0])

    def add(number: Expr) -> None:
        logit, times = term(number)
        total.value = fma(exp(logit - largest), times, total.value)

    _each(thread, count, survey)
    largest = thread.across_block(highest.value, maximum)
    _each(thread, count, add)
    whole = thread.across_block(total.value, tirx.Add)
    with builder.when(equal(thread.index, 0)):
        for place, value in ((_LARGEST, largest), (_TOTAL, whole), (_LOGARITHM, log(whole))):
            (out + 4 * place).store(value)


def _write_ranking(thread: Thread, count: Expr, candidate: Candidate, ranks: Expr, top_k: int, out: Pointer) -> None:
    """Each round finds the best candidate that comes after the last one found."""
    builder = thread.builder
    last_id, last_logit = builder.register(integer(-1)), builder.register(real(_LARGEST_FLOAT))
    with builder.loop(ranks) as rank:
        best_id, best_logit = builder.register(integer(_NO_ID)), builder.register(real(-_LARGEST_FLOAT))

        def consider(number: Expr) -> None:
            id, logit = map(builder.let, candidate(number))
            after = _ahead(last_id.value, last_logit.value, id, logit)
            with builder.when(tirx.all(id < _NO_ID, after, _ahead(id, logit, best_id.value, best_logit.value))):
                best_id.value, best_logit.value = id, logit

        _each(thread, count, consider)
        last_logit.value = logit = thread.across_block(best_logit.value, maximum)
        tied = select(best_logit.value >= logit, best_id.value, integer(_NO_ID))
        last_id.value = thread.across_block(tied, smaller)
        with builder.when(equal(thread.index, 0)):
            (out + 4 * (HEADER + rank)).store(last_id.value)
            (out + 4 * (HEADER + top_k + rank)).store(logit)


def _ahead(id: Expr, logit: Expr, other_id: Expr, other_logit: Expr) -> Expr:
    return tirx.any(logit > other_logit, tirx.all(logit >= other_logit, id < other_id))
