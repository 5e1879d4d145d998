"""Bringing blocks of cached keys and values into shared memory, as operands of the matrix unit.

A stage holds one side of a block, in 16 bits. Lines are spaced so that eight of them lie in different banks:

    keys[run of 8 positions][dimension][8 positions]
    values[position][dimension]

A weight of zero must leave a sum as it is, so whatever lies past the last position or dimension arrives as zeros.
"""

from dataclasses import dataclass

from precast.compiler.formats import round_up
from precast.compiler.kernels.builder import Expr, larger, quotient, remainder, smaller
from precast.compiler.kernels.gpu.builder import Pointer, SharedPointer, Thread
from precast.compiler.kernels.gpu.pages import Pool, Slab
from precast.compiler.kernels.gpu.primitives import integer, is_nan, pair_of, real, select
from precast.compiler.kernels.layouts import KEYS, PAGE_TOKENS, VALUES, PageLayout
from precast.models.ops import Budget


@dataclass(frozen=True)
class KeyBlock:
    """The shape of a stage. Several warps may each take a slice of its dimensions."""

    layout: PageLayout
    pages: int
    slices: int

    @property
    def positions(self) -> int:
        return self.pages * PAGE_TOKENS

    @property
    def key_slice(self) -> int:
        return round_up(-(-self.layout.head_size // self.slices), 16)

    @property
    def value_slice(self) -> int:
        return round_up(-(-self.layout.value_size // self.slices), 16)

    @property
    def first_value(self) -> int:
        """The dimension of a latent key at which its value starts."""
        return self.layout.head_size - self.layout.value_size

    @property
    def key_dimensions(self) -> int:
        return max(self.slices * self.key_slice, round_up(self.first_value + self.slices * self.value_slice, 16))

    @property
    def run_bytes(self) -> int:
        return 16 * self.key_dimensions + 64

    @property
    def value_bytes(self) -> int:
        return 2 * self.slices * self.value_slice + 16

    @property
    def stage_bytes(self) -> int:
        return max(2 * self.pages * self.run_bytes, 0 if self.layout.latent else self.positions * self.value_bytes)

    def place(self, stage: SharedPointer, side: int, position: Expr, dimension: Expr) -> SharedPointer:
        if side == KEYS:
            return stage.at((position >> 3) * self.run_bytes + 16 * dimension + 2 * (position & 7))
        return stage.at(position * self.value_bytes + 2 * dimension)

    def keys(self, stage: SharedPointer, lane: Expr, page: Expr, dimension: Expr) -> list[list[Expr]]:
        """Return 16 dimensions by the two halves of a page."""
        return self.place(stage, KEYS, PAGE_TOKENS * page, dimension).operands(lane, 16, 128, self.run_bytes)

    def values(self, stage: SharedPointer, lane: Expr, page: Expr, dimension: Expr) -> list[list[Expr]]:
        """Return a page by twice 8 dimensions."""
        if self.layout.latent:
            start = self.place(stage, KEYS, PAGE_TOKENS * page, self.first_value + dimension)
            return start.operands(lane, 16, self.run_bytes, 128, by_column=True)
        start = self.place(stage, VALUES, PAGE_TOKENS * page, dimension)
        return start.operands(lane, self.value_bytes, 8 * self.value_bytes, 16)


def operand_type(layout: PageLayout) -> str:
    return "bfloat16" if layout.dtype == "bf16" else "float16"


@dataclass(frozen=True)
class CacheReader:
    """One KV head of one sequence, of which only the pages from position `first` to `last` may be read."""

    thread: Thread
    block: KeyBlock
    pool: Pool
    table: Pointer
    slab: Expr
    first: Expr
    last: Expr
    picks: tuple[Pointer, Budget] | None
    """With these, positions are numbered among the picked ones."""

    def fill(self, stage: SharedPointer, side: int, number: Expr) -> None:
        """Start to bring one side of a block."""
        as_it_lies = self.block.layout.element_bytes() == 2 and self.picks is None
        with self.thread.builder.loop(self.block.pages, unrolled=as_it_lies) as page:
            start = self.thread.builder.let(PAGE_TOKENS * (number * self.block.pages + page))
            (self._copy if as_it_lies else self._convert)(stage, side, PAGE_TOKENS * page, start)

    def _locate(self, position: Expr) -> tuple[Slab, Expr]:
        builder = self.thread.builder
        if self.picks:
            numbers, budget = self.picks
            first = numbers.integer(quotient(position, budget.block_size)) * budget.block_size
            position = builder.let(first + remainder(position, budget.block_size))
        return self.pool.slab(self.table.integer(position >> 4), self.slab), builder.let(position & 15)

    def _readable(self, position: Expr) -> Expr:
        """A position that no row sees reads the nearest that one does."""
        return smaller(larger(position, self.first & -PAGE_TOKENS), self.last)

    def _copy(self, stage: SharedPointer, side: int, offset: Expr, start: Expr) -> None:
        thread, layout, builder = self.thread, self.block.layout, self.thread.builder
        start = builder.let(self._readable(start) & -PAGE_TOKENS)
        (slab, _), written = self._locate(start), builder.let(self.last + 1 - start)
        if side == KEYS:
            with thread.share(2 * self.block.key_dimensions, unrolled=True) as number:
                slot, dimension = 8 * (number & 1), number >> 1
                size = select(dimension < layout.head_size, 2 * smaller(larger(written - slot, 0), 8), integer(0))
                source = slab.element(KEYS, slot, smaller(dimension, layout.head_size - 1))
                self.block.place(stage, KEYS, offset + slot, dimension).copy_from(source, size)
        else:
            with thread.share(2 * layout.padded_size, unrolled=True) as number:
                slot, dimension = quotient(8 * number, layout.padded_size), remainder(8 * number, layout.padded_size)
                size = select(slot < written, integer(16), integer(0))
                source = slab.element(VALUES, 0, 8 * number)
                self.block.place(stage, VALUES, offset + slot, dimension).copy_from(source, size)

    def _convert(self, stage: SharedPointer, side: int, offset: Expr, start: Expr) -> None:
        """Through registers, four values at a time."""
        thread, block, layout, builder = self.thread, self.block, self.block.layout, self.thread.builder
        with thread.share(4 * (block.key_dimensions if side == KEYS else layout.padded_size), unrolled=True) as number:
            if side == KEYS:
                slot, dimension = 4 * (number & 3), number >> 2
                slab, source = self._locate(builder.let(self._readable(start + slot) & -4))
                values = slab.read_four(KEYS, source, smaller(dimension, layout.head_size - 1))
                wanted = [(start + slot + at <= self.last) & (dimension < layout.head_size) for at in range(4)]
                if layout.latent and layout.scale_groups:
                    # A key that is marked with NaN has that for the scale of its first group.
                    wanted = [each & ~(is_nan(x) & (dimension > 0)) for each, x in zip(wanted, values, strict=True)]
            else:
                slot, dimension = quotient(4 * number, layout.padded_size), remainder(4 * number, layout.padded_size)
                slab, source = self._locate(builder.let(self._readable(start + slot)))
                values, wanted = slab.read_four(VALUES, source, dimension), [start + slot <= self.last] * 4
            values = [select(each, value, real(0)) for each, value in zip(wanted, values, strict=True)]
            destination = block.place(stage, side, offset + slot, dimension).pin()
            for at in (0, 2):
                (destination + 2 * at).store(pair_of(values[at], values[at + 1], operand_type(layout)))
