"""Attention of heads that all share one key a token, whose last dimensions are also its value.

The order of operations is that of `attention_task.py`. A task is a run of a sequence's rows, which are its tokens times
the heads. A run may be part of one token, so that decoding a single sequence keeps every thread busy.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from precast.compiler.formats import round_up
from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.cpu.attention_task import BLOCK, BLOCK_PAGES, Source, Task
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.pages import Pool
from precast.compiler.kernels.cpu.primitives import FLOATS, LANES, transpose
from precast.compiler.kernels.cpu.runs import Runs
from precast.compiler.kernels.layouts import KEYS, PAGE_TOKENS, PageLayout, SequenceTensors

TASK_ROWS = 48
"""With keys of 576 dimensions, these rows and a block of the cache fill most of an L2 cache of 512 KiB."""

NARROW_TILE = 4
SQUARE = 8
"""The side of what `transpose` takes."""


def latent_attention(instructions: InstructionSet, layout: PageLayout, heads: int, scale: float) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    queries = builder.tensor("queries", (tokens, heads * layout.head_size), "float32")
    pool = Pool(builder, layout)
    sequences = SequenceTensors(builder)
    outputs = builder.tensor("outputs", (tokens, heads * layout.latent), "float32")

    run_rows = _share_rows(builder, tokens * heads)
    runs = Runs(sequences.starts, sequences.count, run_rows, heads)
    with builder.parallel(runs.count) as number:
        sequence, first = runs.find(number)
        token, end = builder.let(quotient(first, heads)), sequences.starts.integer(sequence + 1)
        task = _LatentTask(
            instructions,
            pool,
            slab=sequences.layer,
            pages=builder.pin(sequences.table + 4 * sequence * sequences.table_width),
            first_position=builder.let(sequences.lengths.integer(sequence) - (end - token)),
            first_row=builder.let(remainder(first, heads)),
            rows=builder.let(smaller(end * heads - first, run_rows)),
            max_rows=TASK_ROWS,
            group=heads,
        )
        offset = builder.let(4 * token * heads)
        task.run(queries + offset * layout.head_size, outputs + offset * layout.latent, heads, scale)
    return builder.finish()


def _share_rows(builder: Builder, rows: Expr) -> Expr:
    """Return the length of the longest runs that give each thread as many."""
    threads = builder.threads()
    tasks = pieces(rows, threads * TASK_ROWS) * threads
    return builder.let(pieces(rows, tirx.Max(tasks, index(1)) * NARROW_TILE) * NARROW_TILE)


class _LatentTask(Task):
    def is_wide(self) -> Expr:
        """Whether wide tiles cover the rows with no more padding than narrow ones."""
        return self.cover(self.wide_tile) <= self.cover(NARROW_TILE)

    def cover(self, tile_rows: int) -> Expr:
        return pieces(self.rows, tile_rows) * tile_rows

    def pad_rows(self) -> Expr:
        if self.wide_tile <= NARROW_TILE:
            return self.cover(self.wide_tile)
        return smaller(self.cover(self.wide_tile), self.cover(NARROW_TILE))

    def in_phases(self, phase: Callable[[Source], None]) -> None:
        if self.wide_tile <= NARROW_TILE:
            phase(self.transposed(self.wide_tile))
            return
        with self.builder.when(self.is_wide()):
            phase(self.transposed(self.wide_tile))
        with self.builder.when(tirx.Not(self.is_wide())):
            phase(self.transposed(NARROW_TILE))

    def transposed(self, tile_rows: int) -> Source:
        """Keys are read where they lie. Values are turned round onto the stack, one tile's dimensions at a time."""
        builder, layout = self.builder, self.layout
        scratch = builder.stack(4 * BLOCK * LANES * (self.budget // tile_rows))
        first = layout.head_size - layout.latent
        overruns = first + round_up(layout.latent, LANES) > layout.head_size

        def value(position: Expr, vector: Expr) -> Pointer:
            return scratch.at(4 * LANES * (vector * BLOCK + position))

        def prepare(dimensions: Sequence[Expr]) -> None:
            with builder.loop(pieces(self.visible(self.rows - 1), PAGE_TOKENS)) as page:
                slab = self.page(page)
                with builder.loop(len(dimensions) * LANES // SQUARE) as square:
                    start = builder.let(square * SQUARE)
                    wanted = [first + dimensions[0] + start + offset for offset in range(SQUARE)]
                    wanted = [smaller(at, layout.head_size - 1) for at in wanted] if overruns else wanted
                    corner = value(page * PAGE_TOKENS, quotient(start, LANES)) + 4 * remainder(start, LANES)
                    for slot in range(0, PAGE_TOKENS, SQUARE):
                        columns = [slab.read(KEYS, slot, dimension, SQUARE) for dimension in wanted]
                        for offset, row in enumerate(transpose(builder, columns)):
                            (corner + 4 * LANES * (slot + offset)).store(row)

        @contextmanager
        def positions(start: Expr, end: Expr, dimensions: Sequence[Expr]) -> Iterator[tuple[Expr, list[Expr]]]:
            with builder.loop(end - start) as step:
                yield start + step, [value(start + step, vector).load(FLOATS) for vector in range(len(dimensions))]

        return Source(self.page, positions, tile_rows, fetch=self.fetcher(KEYS, BLOCK_PAGES), prepare=prepare)
