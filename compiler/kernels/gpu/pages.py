"""Reading and writing the paged cache, whose layout is in `PageLayout`. A warp writes one head of one position.

Device memory starts with any bits, so nothing may depend on a slab's padding or on a slot that was never written.
"""

import math
from collections.abc import Sequence

from tvm import tirx

from precast.compiler.formats import GROUP
from precast.compiler.kernels.builder import Expr, PrimFunc, quotient, remainder, size, smaller
from precast.compiler.kernels.gpu.activations import Reader
from precast.compiler.kernels.gpu.builder import Array, Builder, Pointer, Thread
from precast.compiler.kernels.gpu.functions import cos_and_sin
from precast.compiler.kernels.gpu.primitives import (
    WARP,
    divide,
    equal,
    floats_of,
    from_bits,
    integer,
    magnitude_bits,
    maximum,
    nearest,
    pair_of,
    real,
    select,
    to_bits,
    wide,
)
from precast.compiler.kernels.gpu.rope import rotated
from precast.compiler.kernels.layouts import KEYS, PAGE_TOKENS, BaseSlab, PageLayout


class Slab(BaseSlab[Pointer]):
    def read(self, side: int, slot: Expr, dimension: Expr) -> Expr:
        value = floats_of(self.element(side, slot, dimension).bits(self.layout.element_bytes()), self.layout.element())[
            0
        ]
        return value * self.scale(side, slot, dimension).real() if self.layout.scale_groups else value

    def read_four(self, side: int, slot: Expr, dimension: Expr) -> list[Expr]:
        """Read one dimension of four keys, or four dimensions of one value, from a multiple of four."""
        words = self.element(side, slot, dimension).words(self.layout.element_bytes())
        values = [value for bits in words for value in floats_of(bits, self.layout.element())]
        if self.layout.scale_groups:
            first = self.scale(side, slot, dimension)
            scales = first.words(4) if side == KEYS else [first.bits()] * 4
            values = [value * from_bits(scale) for value, scale in zip(values, scales, strict=True)]
        return [self.start.builder.let(value) for value in values]

    def write(self, thread: Thread, side: int, slot: Expr, read: Reader) -> None:
        self._store(thread, side, slot, thread.own_warp().hold(self.layout.head_size, read))

    def append(self, warp: Thread, slot: Expr, sides: Sequence[Reader]) -> None:
        """Write a key and any value. A value that attention could not multiply becomes zero, and its key NaN.

        That reaches the tokens that see the position. Left in the value, it would reach those before it too.
        """
        builder, layout = warp.builder, self.layout
        held, failed = [warp.hold(layout.head_size, read) for read in sides], builder.register(integer(0))
        limit = to_bits(real(3e38 if layout.dtype == "bf16" else 65504))
        with builder.unrolled(-(-layout.head_size // WARP)) as group:
            is_value = group * WARP + warp.lane >= layout.head_size - layout.value_size
            with builder.when(tirx.all(is_value, magnitude_bits(held[-1][group]) > limit)):
                held[-1][group], failed.value = real(0), integer(1)
        with builder.when(tirx.all(warp.across_lanes(failed.value, maximum) > 0, equal(warp.lane, 0))):
            held[KEYS][0] = real(math.nan)
        for side, values in enumerate(held):
            self._store(warp, side, slot, values)

    def _store(self, thread: Thread, side: int, slot: Expr, values: Array) -> None:
        """Round a head to the cache's type and store it, a group of 32 dimensions at a time."""
        builder, head_size = thread.builder, self.layout.head_size
        with builder.unrolled(-(-head_size // WARP)) as group:
            dimension, value = builder.let(smaller(group * WARP + thread.lane, head_size - 1)), values[group]
            if self.layout.scale_groups:
                largest = from_bits(thread.across_lanes(magnitude_bits(value), maximum))
                bits = integer(nearest(value * select(largest > real(1e-30), divide(127, largest), real(0))))
                with builder.when(equal(thread.lane, 0)):
                    self.scale(side, slot, dimension).store(divide(largest, 127))
            else:
                bits = _narrow(value, self.layout.element())
            with builder.when(group * WARP + thread.lane < head_size):
                self.element(side, slot, dimension).store(bits, self.layout.element_bytes())


def _narrow(value: Expr, dtype: str) -> Expr:
    return value if dtype == "float32" else pair_of(value, 0, dtype)


class Pool:
    """The next parameter of a kernel, as a pool of pages."""

    def __init__(self, builder: Builder, layout: PageLayout) -> None:
        self.layout = layout
        self.start = builder.tensor("pool", (size("pages"), layout.page_bytes), "uint8")

    def slab(self, page: Expr, number: Expr) -> Slab:
        """`number` is `layer * heads + head`."""
        start = self.start + wide(page) * self.layout.page_bytes + number * self.layout.slab_bytes
        return Slab(self.layout, start.pin())

    def locate(self, slot: Expr, number: Expr) -> tuple[Slab, Expr]:
        """Turn a slot of the pool into a slab and a slot within it."""
        return self.slab(quotient(slot, PAGE_TOKENS), number), self.start.builder.let(remainder(slot, PAGE_TOKENS))


def append(layout: PageLayout) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    pool = Pool(builder, layout)
    shape = tokens, layout.heads * layout.head_size
    sides = [builder.tensor(("keys", "values")[side], shape, "float32") for side in range(layout.sides)]
    slots = builder.tensor("slots", (tokens,), "int32")
    layer = builder.scalar("layer")
    with builder.launch(tokens, layout.heads, warps=1) as thread:
        slab, slot = pool.locate(slots.integer(thread.x), layer * layout.heads + thread.y)
        start = builder.let(4 * layout.head_size * (thread.x * layout.heads + thread.y))
        slab.append(thread, slot, [(source + start).real for source in sides])
    return builder.finish()


def copy_pages(layout: PageLayout) -> PrimFunc:
    """Copy slot by slot, because a run of tokens may land at another offset within its pages."""
    builder, count, element = Builder(), size("count"), layout.element_bytes()
    pool = Pool(builder, layout)
    sources, destinations = (builder.tensor(name, (count,), "int32") for name in ("sources", "destinations"))
    with builder.launch(count, layout.layers * layout.heads, warps=1) as thread:
        source, old = pool.locate(sources.integer(thread.x), thread.y)
        destination, new = pool.locate(destinations.integer(thread.x), thread.y)
        for side in range(layout.sides):
            with thread.share(layout.head_size) as at:
                destination.element(side, new, at).store(source.element(side, old, at).bits(element), element)
            if layout.scale_groups:
                with thread.share(layout.scale_groups) as group:
                    destination.scale(side, new, GROUP * group).store(source.scale(side, old, GROUP * group).bits())
    return builder.finish()


def rotate_keys(layout: PageLayout, pairs: int | None = None) -> PrimFunc:
    builder, count, half = Builder(), size("count"), pairs or layout.head_size // 2
    pool = Pool(builder, layout)
    slots = builder.tensor("slots", (count,), "int32")
    distance = builder.tensor("shift", (1,), "int32")
    frequencies = builder.tensor("frequencies", (half,), "float32")
    with builder.launch(count, layout.layers * layout.heads, warps=1) as thread:
        slab, slot = pool.locate(slots.integer(thread.x), thread.y)
        key = builder.shared(layout.head_size)
        with thread.share(layout.head_size) as dimension:
            key[dimension] = slab.read(KEYS, slot, dimension)
        builder.barrier()

        def read(dimension: Expr) -> Expr:
            angle = builder.let(frequencies.real(remainder(dimension, half)) * real(distance.integer()))
            return rotated(key.__getitem__, dimension, half, *cos_and_sin(builder, angle))

        slab.write(thread, KEYS, slot, read)
    return builder.finish()
