"""Reading and writing the paged cache, whose layout is in `PageLayout`."""

from collections.abc import Sequence
from functools import reduce

from tvm import tirx

from precast.compiler.formats import GROUP
from precast.compiler.kernels.builder import Expr, PrimFunc, quotient, remainder, size
from precast.compiler.kernels.cpu.activations import quantize_group
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index
from precast.compiler.kernels.cpu.primitives import (
    LANES,
    ROUNDER,
    bits_as,
    constant,
    convert,
    divide,
    fma,
    fold,
    like,
    load_floats,
    load_padded,
    maximum,
    multiply,
    narrow,
    select,
    shuffle,
    square_root,
    vector,
)
from precast.compiler.kernels.cpu.rope import rotate_head, write_rotation
from precast.compiler.kernels.layouts import KEYS, PAGE_TOKENS, VALUES, BaseSlab, PageLayout

_LENGTH = 4080.0
"""Of a q12 key, and of a query. Rounding leaves it below 2**12."""
_LARGEST_VALUE = 127.0


def whole_numbers(values: Expr, inverse_scale: Expr) -> Expr:
    return bits_as(fma(values, inverse_scale, ROUNDER), "int32") - bits_as(constant(ROUNDER), "int32")


def _quantize(builder: Builder, parts: Sequence[Expr], measure: Expr, wanted: float) -> tuple[list[Expr], Expr]:
    inverse = builder.let(select(measure > like(1e-15, measure), divide(wanted, measure), 0.0))
    return [builder.let(whole_numbers(part, inverse)) for part in parts], builder.let(divide(measure, wanted))


def quantize_by_length(builder: Builder, parts: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    """Return int32 codes for each vector of a query or a key, and the scale that they share."""
    squares = reduce(lambda total, part: builder.let(fma(part, part, total)), parts, constant(0))
    return _quantize(builder, parts, builder.let(square_root(fold(builder, squares, tirx.Add))), _LENGTH)


def _quantize_by_largest(builder: Builder, parts: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    # Magnitudes are compared as integers, where NaN is the largest, so that it survives in the scale.
    magnitudes = reduce(maximum, [bits_as(part, "int32") & constant(0x7FFFFFFF, f"int32x{LANES}") for part in parts])
    return _quantize(
        builder, parts, builder.let(bits_as(fold(builder, magnitudes, maximum), "float32")), _LARGEST_VALUE
    )


class Slab(BaseSlab[Pointer]):
    def keys(self, dimension: Expr) -> Expr:
        """Read one dimension of the keys of all 16 positions."""
        return self.read(KEYS, 0, dimension, LANES)

    def values(self, slot: Expr, dimension: Expr) -> Expr:
        """Read 16 dimensions of one position's value."""
        return self.read(VALUES, slot, dimension, LANES)

    def stored(self, side: int, slot: Expr, dimension: Expr, lanes: int) -> Expr:
        if not self.layout.paired:
            return load_floats(self.element(side, slot, dimension), self.layout.element(side), lanes)
        half, width = index(dimension if side == KEYS else slot) & 1, self.layout.element_bytes(side)
        stored = (self.element(side, slot, dimension) + -width * half).load(vector(f"int{16 * width}", lanes))
        pairs = self.start.builder.let(convert(stored, "int32"))
        raised = pairs << like((32 - 8 * width * (half + 1)).astype("int32"), pairs)
        return self.start.builder.let(convert(raised >> like(32 - 8 * width, pairs), "float32"))

    def read(self, side: int, slot: Expr, dimension: Expr, lanes: int) -> Expr:
        values = self.stored(side, slot, dimension, lanes)
        if not self.layout.scale_groups:
            return values
        scale = load_floats(self.scale(side, slot, dimension), "float32", lanes if side == KEYS else 1)
        return self.start.builder.let(multiply(values, scale))

    def write(self, side: int, slot: Expr, source: Pointer) -> None:
        """Round a head of float32 to the cache's type and store it."""
        builder, layout = self.start.builder, self.layout
        quantize = (quantize_by_length, _quantize_by_largest)[side] if layout.paired else quantize_group
        for start, count in builder.chunks(layout.head_size, layout.head_size + 1 if layout.paired else GROUP):
            parts = [load_padded(source + 4 * (start + at), min(count - at, LANES)) for at in range(0, count, LANES)]
            if layout.scale_groups:
                codes, scale = quantize(builder, parts)
                self.scale(side, slot, start).store(scale)
                parts = [builder.let(convert(part, layout.element(side))) for part in codes]
            else:
                parts = [builder.let(narrow(part, layout.element(side))) for part in parts]
            for number, part in enumerate(parts):
                if side == VALUES and not layout.paired:
                    self.element(side, slot, start + number * LANES).store(part)
                else:
                    for lane in range(LANES):
                        self.element(side, slot, start + (number * LANES + lane)).store(shuffle([part], [lane]))


class Codes(Slab):
    """Reads what is stored, with no scale."""

    read = Slab.stored


class Pool:
    """The next parameter of a kernel, as a pool of pages."""

    def __init__(self, builder: Builder, layout: PageLayout) -> None:
        self.layout = layout
        self.start = builder.tensor("pool", (size("pages"), layout.page_bytes), "uint8")

    def slab(self, page: Expr, number: Expr) -> Slab:
        """`number` is `layer * heads + head`."""
        start = self.start + page * self.layout.page_bytes + number * self.layout.slab_bytes
        return Slab(self.layout, start.builder.pin(start))

    def locate(self, slot: Expr, number: Expr) -> tuple[Slab, Expr]:
        """Turn a slot of the pool into a slab and a slot within it."""
        return self.slab(quotient(slot, PAGE_TOKENS), number), self.start.builder.let(remainder(slot, PAGE_TOKENS))


def append(layout: PageLayout) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    pool = Pool(builder, layout)
    names = ("keys", "values")[: layout.sides]
    sides = [builder.tensor(name, (tokens, layout.heads * layout.head_size), "float32") for name in names]
    slots = builder.tensor("slots", (tokens,), "int32")
    layer = builder.scalar("layer")
    with builder.parallel_rows(layout.heads * tokens, 8 * PAGE_TOKENS) as row:
        head, token = builder.let(quotient(row, tokens)), builder.let(remainder(row, tokens))
        slab, slot = pool.locate(slots.integer(token), layer * layout.heads + head)
        for side, source in enumerate(sides):
            slab.write(side, slot, source + 4 * layout.head_size * (token * layout.heads + head))
    return builder.finish()


def copy_pages(layout: PageLayout) -> PrimFunc:
    """Copy slot by slot, because a run of tokens may land at another offset within its pages."""
    builder, count = Builder(), size("slots")
    pool = Pool(builder, layout)
    sources, destinations = (builder.tensor(name, (count,), "int32") for name in ("sources", "destinations"))
    with builder.parallel(layout.layers * layout.heads) as number, builder.loop(count) as at:
        source, old = pool.locate(sources.integer(at), number)
        destination, new = pool.locate(destinations.integer(at), number)
        for side in range(layout.sides):
            element = f"uint{8 * layout.element_bytes(side)}"
            with builder.loop(layout.padded_size) as dimension:
                destination.element(side, new, dimension).store(source.element(side, old, dimension).load(element))
            for start in range(0, GROUP * layout.scale_groups, GROUP):
                destination.scale(side, new, start).store(source.scale(side, old, start).load("uint32"))
    return builder.finish()


def rotate_keys(layout: PageLayout, pairs: int | None = None) -> PrimFunc:
    builder, count, half = Builder(), size("slots"), pairs or layout.head_size // 2
    pool = Pool(builder, layout)
    slots = builder.tensor("slots", (count,), "int32")
    distance = builder.tensor("distance", (1,), "int32")
    frequencies = builder.tensor("frequencies", (half,), "float32")
    with builder.parallel(layout.layers * layout.heads) as number:
        rotation, key = builder.stack(4 * layout.head_size), builder.stack(4 * layout.head_size)
        write_rotation(builder, distance.integer(0), frequencies, half, rotation)
        with builder.loop(count) as at:
            slab, slot = pool.locate(slots.integer(at), number)
            with builder.loop(layout.head_size) as dimension:
                (key + 4 * dimension).store(slab.read(KEYS, slot, dimension, 1))
            rotate_head(builder, key, rotation, half, key)
            slab.write(KEYS, slot, key)
    return builder.finish()
