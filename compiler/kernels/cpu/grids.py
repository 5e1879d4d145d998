"""Turning a block of indices into a grid, and their signs, into lines of plain 4-bit codes on the stack."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from tvm import ir, tirx

from precast.compiler.formats import SIGN_BITS, STEPS, Packing
from precast.compiler.kernels.builder import Expr, remainder
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index, intrinsic
from precast.compiler.kernels.cpu.primitives import bits_as, like, shuffle, splat, vector

Lines = Callable[[Expr, int], Pointer]
"""Finds a line of a block's codes, for one vector of a panel."""


Stored = Callable[[Expr], tuple[list[Expr], Lines]]
"""Given a block's number, return the header of each vector and where its lines are."""


class GridExpander:
    """Expands the blocks of one panel, which must be asked for in order."""

    def __init__(self, builder: Builder, packing: Packing, lanes: int, vectors: int, stored: Stored) -> None:
        assert packing.grid is not None
        self.builder, self.packing, self.grid, self.stored = builder, packing, packing.grid, stored
        self.lanes, self.vectors, self.index_lines = lanes, vectors, packing.grid.runs // 4
        self._codes = builder.stack(4 * lanes * vectors * STEPS // 2)
        self._indices = builder.stack(8 * lanes * vectors * self.index_lines * packing.span)

    def __call__(self, number: Expr) -> tuple[list[Expr], Lines]:
        """Return a block's whole headers, and where its codes are."""
        builder, lanes, size = self.builder, self.lanes, 1
        headers, signs, line = self._read(number)
        if self.grid.index_bits > 8:
            within = builder.let(remainder(number, self.packing.span))
            # A span at a time, since loads that follow their store closely have to wait for it.
            with builder.when(tirx.EQ(within, index(0))), builder.loop(self.packing.span, keep=True) as ahead:
                self._widen_indices(number + ahead, ahead)
            size, line = 2, partial(self._wide_line, within)
        # Every byte of an entry is below 128, so the grid can be a string, which is TIR's one constant array.
        entries = Pointer(builder, ir.StringImm(self.grid.words.tobytes().decode("ascii")))
        for (column, bits), pair in product(enumerate(signs), range(STEPS // 2)):
            word = bits << like(pair, bits) & like(SIGN_BITS - 2**32, bits)
            for half in range(self.index_lines):
                at, place = divmod(pair * self.index_lines + half, 4)
                first = line(at, column) + size * place
                indices = [(first + size * 4 * row).load(f"uint{8 * size}") for row in range(lanes)]
                word |= _gather([entries + 4 * index(each) for each in indices]) << like(4 * half, word)
            self._code_line(pair, column).store(word)
        return headers, self._code_line

    def _read(self, number: Expr) -> tuple[list[Expr], list[Expr], Lines]:
        """Return a block's whole headers, its words of signs, and its lines."""
        (headers, line), let = self.stored(number), self.builder.let
        signs = [line(self.index_lines, column).load(vector("int32", self.lanes)) for column in range(self.vectors)]
        for column, parity in enumerate(signs if self.grid.even_signs else ()):
            for distance in (16, 8, 4):
                parity = let(parity ^ parity >> like(distance, parity))
            parity = let(parity & like(15, parity))
            signs[column], headers[column] = (
                let(signs[column] ^ parity),
                let(headers[column] << like(4, parity) | parity),
            )
        return headers, signs, line

    def _widen_indices(self, number: Expr, within: Expr) -> None:
        """Join each index's low byte with its bits in the header, into lines of uint16."""
        (headers, _, line), width, count = self._read(number), self.grid.index_bits - 8, 4 * self.lanes
        for at, (column, header) in product(range(self.index_lines), enumerate(headers)):
            high = header >> like(4 * (self.packing.levels + width * at), header) & like(16**width - 1, header)
            for distance in (16 - 2 * width, 8 - width):
                high = self.builder.let(high | high << like(distance, high))
            high = bits_as(high & like(0x01010101 * (2**width - 1), high), "uint8")
            low = line(at, column).load(vector("uint8", count))
            order = [byte // 2 + byte % 2 * count for byte in range(2 * count)]
            self._wide_line(within, at, column).store(shuffle([low, high], order))

    def _wide_line(self, within: Expr, at: Expr, column: int) -> Pointer:
        return self._indices.at(8 * self.lanes * ((within * self.index_lines + at) * self.vectors + column))

    def _code_line(self, pair: Expr, column: int) -> Pointer:
        return self._codes.at(4 * self.lanes * (pair * self.vectors + column))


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
