"""Gathering rows from a packed matrix, so that a tied output head needs no second copy."""

from precast.compiler.formats import GROUP, STEPS, TILE_ROWS, Packing
from precast.compiler.kernels.builder import PrimFunc, quotient, remainder, size
from precast.compiler.kernels.cpu.builder import Builder, Pointer
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.primitives import LANES, bits_as, convert, fma, multiply, vector
from precast.compiler.kernels.cpu.weights import FloatPanel, IntegerPanel

_ONE_ROW = InstructionSet(lanes=1, tile_vectors=1)


def embed(packings: tuple[Packing], count: int | None = None) -> PrimFunc:
    (packing,) = packings
    builder, tokens = Builder(), size("tokens")
    ids = builder.tensor("ids", (tokens, count) if count else (tokens,), "int32")
    table = builder.tensor("table", (packing.size,), "uint8")
    outputs = builder.tensor("outputs", (tokens, (count or 1) * packing.columns), "float32")
    with builder.parallel_rows(tokens * (count or 1)) as token:
        number, destination = ids.integer(token), outputs + 4 * packing.columns * token
        tile = builder.pin(table + quotient(number, TILE_ROWS) * packing.tile_bytes)
        place = (builder, _ONE_ROW, packing, tile, builder.let(remainder(number, TILE_ROWS)))
        if packing.quantized:
            padded = _decode_row(IntegerPanel(*place))
            for start, lanes in builder.chunks(packing.columns, LANES):
                (destination + 4 * start).store((padded + 4 * start).load(vector("float32", lanes)))
        else:
            with builder.loop(packing.columns) as column:
                (destination + 4 * column).store(FloatPanel(*place).weights(column, 0))
    return builder.finish()


def _decode_row(panel: IntegerPanel) -> Pointer:
    builder, packing = panel.builder, panel.packing
    values = builder.stack(4 * GROUP * packing.groups)
    with builder.loop(packing.groups) as number:
        group = panel.group(number)
        for step in range(STEPS):
            codes, part = (
                convert(bits_as(group.codes(*divmod(step, 2), 0), "int8"), "float32"),
                step * packing.parts // STEPS,
            )
            scale = group.scale(part, 0)
            weights = fma(codes, scale, group.offsets[part][0]) if group.offsets else multiply(codes, scale)
            (values + 4 * (GROUP * number + 4 * step)).store(weights)
    return values
