"""Storing the keys of blocks, picking each token's blocks, and gathering them for attention.

A head's product with a key is taken piece by piece, each by `fma` over its dimensions in order, and the pieces are
added in pairs. The heads are then added in order. A task takes one token, so its picks depend on no other.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index
from precast.compiler.kernels.cpu.pages import Pool, Slab
from precast.compiler.kernels.cpu.primitives import (
    LANES,
    bits_as,
    constant,
    fma,
    fold,
    maximum,
    select,
    shuffle,
    splat,
    vector,
)
from precast.compiler.kernels.cpu.runs import Runs
from precast.compiler.kernels.layouts import KEYS, PAGE_TOKENS, PageLayout, SequenceTensors
from precast.models.ops import Budget

TILE_HEADS = 4
_INTEGERS = vector("int32", LANES)


def append_blocks(layout: PageLayout, block_size: int) -> PrimFunc:
    builder, tokens, width = Builder(), size("tokens"), block_size * layout.head_size
    pool = Pool(builder, layout)
    keys = builder.tensor("keys", (tokens, width), "float32")
    positions, slots = (builder.tensor(name, (tokens,), "int32") for name in ("positions", "slots"))
    layer = builder.scalar("layer")
    with builder.parallel_rows(tokens, 4 * PAGE_TOKENS) as token:
        position = positions.integer(token)
        with builder.when(remainder(position + 1, block_size) < 1):
            key = builder.pin(keys + 4 * token * width)
            slab, first = pool.locate(slots.integer(token) + 1 - block_size, layer)
            with builder.loop(block_size) as piece:
                slab.write(KEYS, first + piece, key + 4 * layout.head_size * piece)
    return builder.finish()


class _Shortlist:
    """The best of the blocks that were offered, in the order of their offers. Ranks are not negative."""

    def __init__(self, builder: Builder, wanted: int) -> None:
        self.builder, self.wanted = builder, wanted
        self.ranks, self.numbers = (builder.stack(4 * (2 * wanted + 2 * LANES)) for _ in range(2))
        self.count, self.floor = builder.register(index(0)), builder.register(constant(-1, "int32"))

    def offer(self, number: Expr, rank: Expr) -> None:
        with self.builder.when(rank > self.floor.value):
            self._keep(number.astype("int32"), rank)

    def prune(self, beyond: int) -> None:
        """If there are more than so many, keep those that are wanted. The lowest rank is found bit by bit."""
        builder = self.builder
        with builder.when(self.count.value > beyond):
            total, floor = self.count.value, builder.register(constant(0, "int32"))
            (self.ranks + 4 * total).store(constant(-1, _INTEGERS))
            with builder.loop(31) as bit:
                trial = builder.let(floor.value | (constant(1 << 30, "int32") >> bit.astype("int32")))
                floor.value = select(self._above(trial - 1, total) >= self.wanted, trial, floor.value)
            lowest = floor.value
            ties = builder.register(self.wanted - self._above(lowest, total))
            self.floor.value, self.count.value = lowest, index(0)
            with builder.loop(total) as at:
                number, rank = ((each + 4 * at).load("int32") for each in (self.numbers, self.ranks))
                with builder.when(tirx.any(rank > lowest, tirx.all(tirx.EQ(rank, lowest), ties.value > 0))):
                    ties.value -= tirx.EQ(rank, lowest).astype("int32")
                    self._keep(number, rank)

    def _keep(self, number: Expr, rank: Expr) -> None:
        place = self.count.value
        (self.numbers + 4 * place).store(number)
        (self.ranks + 4 * place).store(rank)
        self.count.value = place + 1

    def _above(self, limit: Expr, total: Expr) -> Expr:
        counts = self.builder.register(constant(0, _INTEGERS))
        with self.builder.loop(pieces(total, LANES)) as at:
            above = (self.ranks + 4 * LANES * at).load(_INTEGERS) > splat(limit)
            counts.value += select(above, constant(1, _INTEGERS), 0)
        return fold(self.builder, counts.value, tirx.Add)


def pick_blocks(layout: PageLayout, heads: int, budget: Budget) -> PrimFunc:
    builder, tokens, block_size = Builder(), size("tokens"), budget.block_size
    width, page_blocks = heads * block_size * layout.head_size, PAGE_TOKENS // block_size
    queries = builder.tensor("queries", (tokens, width), "float32")
    pool, sequences = Pool(builder, layout), SequenceTensors(builder)
    outputs = builder.tensor("picks", (tokens, budget.blocks + 1), "int32")
    runs = Runs(sequences.starts, sequences.count, 1)
    with builder.parallel(tokens) as token:
        sequence, _ = runs.find(token)
        seen = sequences.lengths.integer(sequence) - sequences.starts.integer(sequence + 1) + token + 1
        whole, picks = builder.let(quotient(seen, block_size)), builder.pin(outputs + 4 * (budget.blocks + 1) * token)
        with builder.loop(budget.blocks + 1) as at:
            (picks + 4 * at).store(select(at < budget.blocks, smaller(at, whole), whole).astype("int32"))
        with builder.when(whole > budget.blocks):
            turned = _interleave_pieces(queries + 4 * width * token, heads, block_size, layout.head_size)
            shortlist, table = (
                _Shortlist(builder, budget.blocks),
                sequences.table + 4 * sequence * sequences.table_width,
            )
            with builder.loop(pieces(whole, page_blocks)) as page:
                scores = _score(pool.slab(table.integer(page), sequences.layer), turned, heads, block_size)
                ranks = builder.let(bits_as(scores, "int32") & constant(2**31 - 1, _INTEGERS))
                for block in range(page_blocks):
                    with builder.when(page * page_blocks + block < whole):
                        shortlist.offer(page * page_blocks + block, builder.let(shuffle([ranks], [block * block_size])))
                shortlist.prune(2 * budget.blocks)
            shortlist.prune(budget.blocks)
            with builder.loop(budget.blocks) as at:
                (picks + 4 * at).store((shortlist.numbers + 4 * at).load("int32"))
    return builder.finish()


def _interleave_pieces(query: Pointer, heads: int, block_size: int, piece_size: int) -> Pointer:
    """Turn [head][piece][dimension] into [head][dimension][piece], which is how a page has its keys."""
    builder = query.builder
    turned = builder.stack(4 * heads * block_size * piece_size)
    with builder.loop(heads) as head, builder.loop(piece_size) as dimension:
        for piece in range(block_size):
            value = (query + 4 * ((head * block_size + piece) * piece_size + dimension)).load("float32")
            (turned + 4 * ((head * piece_size + dimension) * block_size + piece)).store(value)
    return turned


def _score(slab: Slab, query: Pointer, heads: int, block_size: int) -> Expr:
    """Return the scores of a page's blocks, each in the lanes of its positions."""
    builder, piece_size = query.builder, slab.layout.head_size
    scores = builder.register(constant(0))
    for first, count in builder.chunks(heads, TILE_HEADS):
        totals = [builder.register(constant(0)) for _ in range(count)]
        with builder.loop(piece_size) as dimension:
            keys = slab.keys(dimension)
            for head, total in enumerate(totals):
                place = query + 4 * block_size * ((first + head) * piece_size + dimension)
                repeated = [place.load(vector("float32", block_size))] * (LANES // block_size)
                total.value = fma(keys, builder.let(shuffle(repeated, range(LANES))), total.value)
        for total in totals:
            product = total.value
            for bit in range(block_size.bit_length() - 1):
                product = builder.let(product + shuffle([product], (lane ^ 1 << bit for lane in range(LANES))))
            scores.value += maximum(0.0, product)
    return scores.value


@dataclass(frozen=True)
class PickedBlock:
    """A block in the cache, from the slot `first` on, and its `place` among those that are being gathered."""

    slab: Slab
    first: Expr
    size: int
    place: Expr

    def copy_keys(self, page: Callable[[Expr], Slab]) -> None:
        destination, slot = page(quotient(self.place, PAGE_TOKENS)), remainder(self.place, PAGE_TOKENS)
        with self.slab.start.builder.loop(self.slab.layout.head_size) as dimension:
            destination.element(KEYS, slot, dimension).store(self.slab.read(KEYS, self.first, dimension, self.size))

    def copy_values(self, value: Callable[[Expr, Expr], Pointer]) -> None:
        with self.slab.start.builder.loop(self.size) as slot:
            for dimension in range(0, self.slab.layout.padded_size, LANES):
                value(self.place + slot, dimension).store(self.slab.values(self.first + slot, dimension))


@dataclass(frozen=True)
class Picked:
    """The numbers of one token's blocks."""

    numbers: Pointer
    block_size: int

    @contextmanager
    def walk(self, pool: Pool, pages: Pointer, slab: Expr, start: Expr, count: Expr) -> Iterator[PickedBlock]:
        """Loop over the blocks that hold `count` of the picked positions, from `start` on."""
        builder = pages.builder
        with builder.loop(pieces(count, self.block_size)) as block:
            position = builder.let(self.numbers.integer(quotient(start, self.block_size) + block) * self.block_size)
            page, slot = pages.integer(quotient(position, PAGE_TOKENS)), builder.let(remainder(position, PAGE_TOKENS))
            yield PickedBlock(pool.slab(page, slab), slot, self.block_size, builder.let(block * self.block_size))
