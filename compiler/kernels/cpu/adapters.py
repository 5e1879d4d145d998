"""Adding scale * B @ (A @ x) to a matrix's products, with each token's own factors. `factors.py` has their layout.

For each block of 16 ranks in turn, A @ x is summed column by column and scaled, and B's products are then added to the
output rank by rank. Tokens with one adapter share the reading of its factors, which changes no sum.
"""

from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc, larger, quotient, remainder, size, smaller
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index
from precast.compiler.kernels.cpu.primitives import constant, first_lanes, fma, load_floats, load_padded, multiply
from precast.compiler.kernels.factors import BLOCK, ENTRY, LINE_BYTES, block_bytes
from precast.runtime.bundle.manifest import ADAPTER_UNIT

HEIGHTS = (1, 2, 4)
"""Tokens of a register tile."""
WINDOW = 32
"""Tokens among which those of one adapter are gathered into tiles."""
PREFETCH_DISTANCE = 2048


def adapt(rows: int, columns: int) -> PrimFunc:
    """Each token is a task. The first token of a tile does the whole tile, and the others nothing."""
    builder, tokens = Builder(), size("tokens")
    outputs = builder.tensor("outputs", (tokens, rows), "float32")
    inputs = builder.tensor("inputs", (tokens, columns), "float32")
    adapters = builder.tensor("adapters", (tokens,), "int32")
    pool, matrix = builder.tensor("pool", (size("bytes"),), "uint8"), builder.scalar("layer")
    tallest = builder.let(smaller(larger(quotient(tokens, builder.threads()), 1), HEIGHTS[-1]))
    with builder.parallel(tokens) as token:
        table = builder.pin(pool + ADAPTER_UNIT * adapters.integer(token))
        entry = table + ENTRY.itemsize * matrix
        with builder.when(entry.integer(1) > 0):
            members, count = _gather(adapters, token, tokens, tallest)
            factors, scale = builder.pin(table + ADAPTER_UNIT * entry.integer(0)), (entry + 8).load("float32")
            for below, height in zip((0, *HEIGHTS), HEIGHTS, strict=False):
                with builder.when(tirx.all(count > below, count <= height)), builder.loop(entry.integer(1)) as block:
                    # Spare places repeat the last token, and write the same values again.
                    tile = [builder.let(members.integer(smaller(at, count - 1))) for at in range(height)]
                    start = builder.pin(factors + block * block_bytes(rows, columns))
                    ranks = _shrink(start, [builder.pin(inputs + 4 * columns * each) for each in tile], columns, scale)
                    products = [builder.pin(outputs + 4 * rows * each) for each in tile]
                    _expand(start + LINE_BYTES * columns, ranks, products, rows)
    return builder.finish()


def _gather(adapters: Pointer, token: Expr, tokens: Expr, tallest: Expr) -> tuple[Pointer, Expr]:
    """List the tokens of the tile that begins at `token`, and count them: 0 if it belongs to an earlier one's."""
    builder, first = adapters.builder, token - remainder(token, WINDOW)
    members, found, place = builder.stack(4 * WINDOW), builder.register(index(0)), builder.register(index(0))
    with builder.loop(smaller(tokens - first, WINDOW)) as at:
        (members + 4 * found.value).store((first + at).astype("int32"))
        same = builder.let(index(tirx.EQ(adapters.integer(first + at), adapters.integer(token))))
        found.value += same
        place.value += same * index(first + at < token)
    leads = index(tirx.EQ(remainder(place.value, tallest), index(0)))
    return builder.pin(members + 4 * place.value), builder.let(leads * smaller(found.value - place.value, tallest))


def _shrink(down: Pointer, inputs: list[Pointer], columns: int, scale: Expr) -> Pointer:
    """Return scale * A @ x as [token, rank]."""
    builder = down.builder
    ranks, totals = builder.stack(4 * BLOCK * len(inputs)), [builder.register(constant(0)) for _ in inputs]
    for start, count in builder.chunks(columns, 2):
        (down + (LINE_BYTES * start + PREFETCH_DISTANCE)).prefetch()
        for column in (start + at for at in range(count)):
            line = load_floats(down + LINE_BYTES * column, "float16", BLOCK)
            for row, total in zip(inputs, totals, strict=True):
                total.value = fma(line, (row + 4 * column).load("float32"), total.value)
    for at, total in enumerate(totals):
        (ranks + 4 * BLOCK * at).store(multiply(total.value, scale))
    return ranks


def _expand(up: Pointer, ranks: Pointer, outputs: list[Pointer], rows: int) -> None:
    builder = up.builder
    for start, count in builder.chunks(rows, BLOCK):
        totals = [builder.register(load_padded(row + 4 * start, count)) for row in outputs]
        with builder.loop(BLOCK // 2, keep=True) as pair:
            (up + (LINE_BYTES * (start + 2 * pair) + PREFETCH_DISTANCE)).prefetch()
            for rank in (2 * pair, 2 * pair + 1):
                line = load_floats(up + LINE_BYTES * (start + rank), "float16", BLOCK)
                for at, total in enumerate(totals):
                    total.value = fma(line, (ranks + 4 * (BLOCK * at + rank)).load("float32"), total.value)
        for row, total in zip(outputs, totals, strict=True):
            (row + 4 * start).store(first_lanes(total.value, count))
