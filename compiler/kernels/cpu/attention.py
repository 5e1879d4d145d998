"""Causal attention over the paged cache: how it is shared among threads. `attention_task.py` has the arithmetic.

A job is one KV head and a run of one sequence's tokens. As a rule it is one task, which takes its splits in turn. Where
that would leave threads idle, as in decoding, each split is a task, and a second launch merges them in the same order.
"""

from dataclasses import dataclass
from functools import partial

from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc, larger, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.cpu.attention_q12 import task_type
from precast.compiler.kernels.cpu.attention_task import SPLIT, Task
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index
from precast.compiler.kernels.cpu.indexer import Picked
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.pages import Pool, Slab
from precast.compiler.kernels.cpu.runs import Runs
from precast.compiler.kernels.cpu.softmax import Running
from precast.compiler.kernels.layouts import PageLayout, SequenceTensors, place_among_picks
from precast.models.ops import Budget

TASK_ROWS = 96
ENOUGH_JOBS = 4
"""For each thread."""
SCRATCH_BYTES = 1 << 20
"""On the stack, for splits that wait to be merged. Any more run in a later wave."""


@dataclass(frozen=True)
class _Job:
    head: Expr
    sequence: Expr
    token: Expr
    """Its first, among the step's."""
    row: Expr
    """The same among the queries."""
    length: Expr
    position: Expr


def attention(
    instructions: InstructionSet,
    layout: PageLayout,
    heads: int,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    sinks: bool = False,
    selected: bool = False,
    budget: Budget | None = None,
    two_way: bool = False,
) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    head_size, group = layout.head_size, heads // layout.heads
    queries = builder.tensor("queries", (tokens, heads * head_size), "float32")
    numbers = builder.tensor("rows", (tokens,), "int32") if selected else None
    sink_scores = builder.vector("sinks", heads) if sinks else None
    picks = builder.tensor("picks", (size("picked"), budget.blocks + 1), "int32") if budget else None
    ends = builder.tensor("visible", (size("seeing"),), "int32") if two_way else None
    pool = Pool(builder, layout)
    sequences = SequenceTensors(builder)
    outputs = builder.tensor("outputs", (tokens, heads * head_size), "float32")

    most_tokens = 1 if selected else max(TASK_ROWS // group, 1)
    # Under a budget, each token of a split job must be alone in it, since each has positions of its own.
    alone = selected or budget is not None
    few_rows = builder.let(index(group) if alone else group * larger(tokens - sequences.count + 1, 1))
    few_jobs = builder.let(layout.heads * (tokens if alone else sequences.count))
    room = builder.let(quotient(index(SCRATCH_BYTES), few_jobs * few_rows * Running.size(head_size)) - 1)
    splits = _most_splits(builder, sequences, window and window + most_tokens + tokens * two_way, budget)
    idle = few_jobs < ENOUGH_JOBS * builder.threads()
    apart = builder.let(tirx.all(idle, splits > 1, room > 1, few_rows <= most_tokens * group))
    run_tokens = builder.let(tirx.Select(apart, index(1), index(most_tokens))) if budget else most_tokens
    runs = Runs(sequences.starts, sequences.count, run_tokens)
    count = tokens if selected else runs.count
    waves = builder.let(tirx.Select(apart, pieces(splits, larger(room, 1)), index(1)))
    wave_splits = builder.let(tirx.Select(apart, pieces(splits, waves), index(1)))
    scratch = builder.stack(SCRATCH_BYTES)

    def find(number: Expr) -> _Job:
        run = builder.let(remainder(number, count))
        sequence, token = runs.find(numbers.integer(run) if numbers else run)
        remaining = builder.let(sequences.starts.integer(sequence + 1) - token)
        length = builder.let(smaller(remaining, run_tokens))
        position = builder.let(sequences.lengths.integer(sequence) - remaining)
        return _Job(builder.let(quotient(number, count)), sequence, token, run if selected else token, length, position)

    def waiting(job: Expr, slot: Expr, row: Expr) -> Running:
        """The slot after those of a wave's splits holds what has been merged."""
        return Running.at(scratch, (job * (wave_splits + 1) + slot) * few_rows + row, head_size)

    def offset(job: _Job, row: Expr) -> Expr:
        return builder.let(4 * head_size * (row * heads + job.head * group))

    def sinks_of(job: _Job) -> Pointer | None:
        return sink_scores and sink_scores + 4 * job.head * group

    def attend(number: Expr, slot: Expr, wave: Expr) -> None:
        job = find(number)
        slab, last = builder.let(sequences.layer * layout.heads + job.head), job.sequence + 1 >= sequences.count

        def following(page: Expr) -> Slab:
            """In decoding, the next job is the next sequence, or else the first one's next head."""
            table = sequences.table + 4 * tirx.Select(last, index(0), job.sequence + 1) * sequences.table_width
            return pool.slab(table.integer(smaller(page, sequences.table_width - 1)), slab + index(last))

        settings = {
            "slab": slab,
            "following": following,
            "pages": builder.pin(sequences.table + 4 * job.sequence * sequences.table_width),
            "ends": ends and builder.pin(ends + 4 * job.token),
        }

        def run(kind: type[Task], row: Expr, **own: Expr) -> None:
            task = kind(instructions, pool, group=group, window=window, cap=cap, **settings, **own)
            share = apart, wave * wave_splits + slot, partial(waiting, number, slot)
            task.run(queries + offset(job, row), outputs + offset(job, row), heads, scale, sinks_of(job), share)

        length = job.length
        if budget and picks is not None:
            # The tokens whose blocks all fit the budget share a task. Each later one has blocks of its own.
            length = builder.let(larger(smaller((budget.blocks + 1) * budget.block_size - 1 - job.position, length), 0))
            with builder.loop(job.length - length) as later:
                at = builder.let(length + later)
                own = Picked(builder.pin(picks + 4 * (budget.blocks + 1) * (job.token + at)), budget.block_size)
                place = builder.let(place_among_picks(job.position + at, budget))
                run(Task, job.row + at, first_position=place, rows=index(group), max_rows=group, picked=own)
        with builder.when(length > 0):
            kind, rows = task_type(instructions, layout), builder.let(length * group)
            run(kind, job.row, first_position=job.position, rows=rows, max_rows=most_tokens * group)

    def merge(number: Expr, row: Expr, wave: Expr) -> None:
        job, head = find(number), remainder(row, group)
        with builder.when(row < job.length * group):
            whole, sink = waiting(number, wave_splits, row), sinks_of(job)
            with builder.when(wave < 1):
                whole.clear(sink and sink + 4 * head)
            with builder.loop(wave_splits) as slot:
                whole.merge(waiting(number, slot, row))
            with builder.when(wave + 1 >= waves):
                whole.finish(outputs + (offset(job, job.row + quotient(row, group)) + 4 * head_size * head))

    with builder.loop(waves) as wave:
        with builder.parallel(count * layout.heads * wave_splits) as task:
            attend(builder.let(quotient(task, wave_splits)), builder.let(remainder(task, wave_splits)), wave)
        with builder.when(apart), builder.parallel(count * layout.heads * few_rows) as task:
            merge(builder.let(quotient(task, few_rows)), builder.let(remainder(task, few_rows)), wave)
    return builder.finish()


def _most_splits(
    builder: Builder, sequences: SequenceTensors[Pointer], span: Expr | None, budget: Budget | None
) -> Expr:
    """Bound the splits that a job reaches into. With a window, its rows see a `span` of positions between them."""
    longest = builder.register(index(0))
    with builder.loop(sequences.count) as sequence:
        longest.value = larger(longest.value, sequences.lengths.integer(sequence))
    seen = smaller(longest.value, (budget.blocks + 1) * budget.block_size) if budget else longest.value
    return builder.let(pieces(seen if span is None else smaller(seen, span + SPLIT), SPLIT))
