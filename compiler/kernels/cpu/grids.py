"""Turning a block of indices into a grid, and their signs, into lines of plain 4-bit codes on the stack."""

from collections.abc import Callable, Sequence
from itertools import product

from tvm import ir

from precast.compiler.formats import SIGN_BITS, STEPS, Grid, Packing
from precast.compiler.kernels.builder import Expr
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index, intrinsic
from precast.compiler.kernels.cpu.primitives import bits_as, convert, like, shuffle, splat, vector

Lines = Callable[[Expr, int], Pointer]
"""Finds a line of a block's codes, for one vector of a panel."""


def expand(
    builder: Builder, packing: Packing, lanes: int, stored: Sequence[Expr], line: Lines
) -> tuple[list[Expr], Lines]:
    """Take the stored header of each vector, and return the whole ones and where the codes are."""
    grid, headers, signs = packing.grid, list(stored), []
    assert grid is not None
    count, scratch = grid.runs // 4, builder.stack(4 * lanes * len(stored) * STEPS // 2)
    for column, header in enumerate(stored):
        signs.append(line(count, column).load(vector("int32", lanes)))
        if grid.even_signs:
            parity = signs[column]
            for distance in (16, 8, 4):
                parity = builder.let(parity ^ parity >> like(distance, parity))
            parity = builder.let(parity & like(15, parity))
            signs[column] = builder.let(signs[column] ^ parity)
            headers[column] = builder.let(header << like(4, header) | parity)

    def codes(pair: Expr, column: int) -> Pointer:
        return scratch.at(4 * lanes * (pair * len(stored) + column))

    size = 1
    if grid.index_bits > 8:
        high = [header >> like(4 * packing.levels, header) for header in headers]
        size, line = 2, _widen_indices(builder, grid, lanes, high, line)
    # Every byte of an entry is below 128, so the grid can be a string, which is TIR's one constant array.
    entries = Pointer(builder, ir.StringImm(grid.words.tobytes().decode("ascii")))
    for column, pair in product(range(len(stored)), range(STEPS // 2)):
        word = signs[column] << like(pair, signs[column]) & like(SIGN_BITS - 2**32, signs[column])
        for half in range(count):
            number, place = divmod(pair * count + half, 4)
            indices = [
                (line(number, column) + size * (4 * row + place)).load(f"uint{8 * size}") for row in range(lanes)
            ]
            word |= _gather([entries + 4 * index(each) for each in indices]) << like(4 * half, word)
        codes(pair, column).store(word)
    return headers, codes


def _widen_indices(builder: Builder, grid: Grid, lanes: int, high_bits: Sequence[Expr], line: Lines) -> Lines:
    """Join each index's low byte with its bits in the header, and return where those lines of uint16 are."""
    count, width = grid.runs // 4, grid.index_bits - 8
    scratch = builder.stack(8 * lanes * len(high_bits) * count)

    def place(number: Expr, column: int) -> Pointer:
        return scratch.at(8 * lanes * (number * len(high_bits) + column))

    # Were the loop unrolled, LLVM would take each index out of its vector register, which is slower than a load.
    with builder.loop(count, keep=True) as number:
        for column, bits in enumerate(high_bits):
            high = bits >> like(convert(4 * width * number, "int32"), bits) & like(16**width - 1, bits)
            for distance in (16 - 2 * width, 8 - width):
                high = builder.let(high | high << like(distance, high))
            low = line(number, column).load(vector("uint8", 4 * lanes))
            sides = [low, bits_as(high & like(0x01010101 * (2**width - 1), high), "uint8")]
            place(number, column).store(shuffle(sides, [at // 2 + at % 2 * 4 * lanes for at in range(8 * lanes)]))
    return place


def _gather(sources: Sequence[Pointer]) -> Expr:
    """Load a word into each lane, by broadcasts and blends. The fence keeps LLVM from making them slower inserts.

    A gather instruction is no faster on AMD's processors, and far slower on Intel's that guard against Downfall.
    """
    lanes, floats = len(sources), vector("float32", len(sources))
    parts = [intrinsic(floats, "llvm.arithmetic.fence", splat(source.load("float32"), lanes)) for source in sources]
    while (bit := lanes // len(parts)) < lanes:
        order = [lane + lanes * bool(lane & bit) for lane in range(lanes)]
        parts = [shuffle(parts[at : at + 2], order) for at in range(0, len(parts), 2)]
    return bits_as(parts[0], "int32")
