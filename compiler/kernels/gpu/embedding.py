"""Gathering rows from a packed matrix, so that a tied output head needs no second copy."""

from precast.compiler.formats import GROUP, TILE_ROWS, Packing
from precast.compiler.kernels.builder import PrimFunc, quotient, remainder, size
from precast.compiler.kernels.gpu.builder import Builder
from precast.compiler.kernels.gpu.primitives import equal, floats_of, select, wide
from precast.compiler.kernels.gpu.rows import WARPS
from precast.compiler.kernels.gpu.weights import PAIRS, RUN, Share, open_tile


def embed(packings: tuple[Packing], count: int | None = None) -> PrimFunc:
    (packing,) = packings
    builder, tokens, width = Builder(), size("tokens"), packing.columns
    ids = builder.tensor("ids", (tokens, count) if count else (tokens,), "int32")
    table = builder.tensor("table", (packing.size,), "uint8")
    outputs = builder.tensor("outputs", (tokens, (count or 1) * width), "float32")
    with builder.launch(tokens * (count or 1), warps=WARPS) as thread, thread.share(-(-width // RUN)) as run:
        number = ids.integer(thread.x)
        tile = (table + wide(quotient(number, TILE_ROWS)) * packing.tile_bytes).pin()
        share = Share(packing, tile, remainder(number, TILE_ROWS) >> 1, remainder(run, GROUP // RUN))
        group = builder.let(quotient(run, GROUP // RUN))
        even, odd = open_tile(share)(group, share.block(group))()
        for columns, first, second in zip(PAIRS, even, odd, strict=True):
            pair = builder.let(select(equal(number & 1, 0), first, second))
            for column, value in zip(columns, floats_of(pair, "float16"), strict=True):
                with builder.when(RUN * run + column < width):
                    (outputs + 4 * (width * thread.x + RUN * run + column)).store(value)
    return builder.finish()
