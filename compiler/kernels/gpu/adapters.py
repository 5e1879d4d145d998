"""Adding scale * B @ (A @ x) to a matrix's products, with a block for each token. `factors.py` has the layout.

For each block of 16 ranks in turn, 16 threads for each rank sum every 16th column of A @ x. Those parts are added in
order and scaled, and B's products are then added to the output rank by rank.
"""

from functools import reduce

from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, quotient, remainder, size
from precast.compiler.kernels.factors import BLOCK, ENTRY, LINE_BYTES, block_bytes
from precast.compiler.kernels.gpu.builder import Builder, Pointer
from precast.compiler.kernels.gpu.primitives import WARP, floats_of, fma, real, wide
from precast.runtime.bundle.manifest import ADAPTER_UNIT

WARPS = 8
PARTS = WARP * WARPS // BLOCK


def _half(line: Pointer, position: Expr) -> Expr:
    return floats_of((line + 2 * position).bits(2), "float16")[0]


def adapt(rows: int, columns: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    outputs = builder.tensor("outputs", (tokens, rows), "float32")
    inputs = builder.tensor("inputs", (tokens, columns), "float32")
    adapters = builder.tensor("adapters", (tokens,), "int32")
    pool, matrix = builder.tensor("pool", (size("bytes"),), "uint8"), builder.scalar("layer")
    with builder.launch(tokens, warps=WARPS) as thread:
        parts, ranks = builder.shared(PARTS * BLOCK), builder.shared(BLOCK)
        table = (pool + wide(adapters.integer(thread.x)) * ADAPTER_UNIT).pin()
        entry, part = table + ENTRY.itemsize * matrix, builder.let(quotient(thread.index, BLOCK))
        with builder.loop(entry.integer(1)) as block:
            down = (table + wide(entry.integer(0)) * ADAPTER_UNIT + wide(block) * block_bytes(rows, columns)).pin()
            total = builder.register(real(0))
            with builder.loop(pieces(columns - part, PARTS)) as turn:
                column = builder.let(turn * PARTS + part)
                factor = _half(down + LINE_BYTES * column, remainder(thread.index, BLOCK))
                total.value = fma(factor, inputs.real(thread.x * columns + column), total.value)
            parts[thread.index] = total.value
            builder.barrier()
            with builder.when(thread.index < BLOCK):
                whole = reduce(tirx.Add, [parts[at * BLOCK + thread.index] for at in range(PARTS)])
                ranks[thread.index] = whole * entry.real(2)
            builder.barrier()
            with thread.share(rows) as row:
                tile = (down + LINE_BYTES * (columns + row - remainder(row, BLOCK))).pin()
                value = outputs.real(thread.x * rows + row)
                for rank in range(BLOCK):
                    value = builder.let(fma(_half(tile + LINE_BYTES * rank, remainder(row, BLOCK)), ranks[rank], value))
                (outputs + 4 * (thread.x * rows + row)).store(value)
    return builder.finish()
