"""What differs between instruction sets: the size of a register tile, the integer dot product, and a table look-up.

Integer sums are exact, so each set may take them in any order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from precast.compiler.kernels.builder import Expr
from precast.compiler.kernels.cpu import activations
from precast.compiler.kernels.cpu.builder import Builder, Pointer, Register, intrinsic
from precast.compiler.kernels.cpu.primitives import (
    bits_as,
    constant,
    convert,
    like,
    minimum,
    select,
    shuffle,
    splat,
    vector,
)

Codes = Callable[[Expr, int, int], Expr]
"""Given a pair of steps, one of the two, and a vector of the tile, return int32 lanes of 4 codes of a row each."""

Dots = list[list[Expr]]
"""int32 sums [token][vector]"""

Levels = Sequence[Sequence[Expr]]
"""Small positive int32 [half of a block][vector]"""

_HALVES = (range(2), range(2, 4))


@dataclass(frozen=True)
class InstructionSet:
    """Plain vector code, which any processor runs."""

    lanes: int = 4
    """Floats in a register."""
    tile_tokens: int = 2
    tile_vectors: int = 4
    """A matmul keeps `tile_tokens` by `tile_vectors` registers of sums."""
    float_tokens: int | None = None
    """Float weights need fewer other registers, and may leave room for more tokens."""
    attention_sums: int = 4
    """How many vectors of 16 floats attention can keep in registers."""
    multiplies_pairs: ClassVar[bool] = False
    """Whether `pair_products` is one instruction, and so faster than floats."""

    def pair_products(self, first: Expr, second: Expr) -> Expr:
        """Multiply lanes of int16, and add each two neighbours."""
        return self._add_neighbours(convert(first, "int32") * convert(second, "int32"), "int32", self.lanes)

    def dots(self, builder: Builder, codes: Codes, records: Sequence[Pointer], bits: int, pairs: range) -> Dots:
        """Multiply some pairs of steps of a block of weights by those of each token.

        `bits` is 8 for signed weights, 4 for unsigned ones so small that every second product adds up within 16 bits,
        and otherwise 7. Activations are within 127.
        """
        sums = [[builder.register(self.start(record, bits)) for _ in range(self.tile_vectors)] for record in records]
        for total, weights, inputs, _ in self._steps(builder, codes, records, pairs, sums):
            total.value = self.add(total.value, weights, inputs, bits)
        return [[self.finish(total.value, bits) for total in row] for row in sums]

    def weighted_dots(self, builder: Builder, codes: Codes, records: Sequence[Pointer], levels: Levels) -> Dots:
        """Add up the `dots` of a block's two halves, each times its level. The weights are unsigned."""
        first, second = (self.dots(builder, codes, records, 7, pairs) for pairs in _HALVES)
        return [
            [low * of_low + high * of_high for low, high, of_low, of_high in zip(*halves, *levels, strict=True)]
            for halves in zip(first, second, strict=True)
        ]

    def _steps(
        self, builder: Builder, codes: Codes, records: Sequence[Pointer], pairs: range, sums: list[list[Register]]
    ) -> Iterator[tuple[Register, Expr, Expr, int]]:
        """Yield each sum with a step's weights and inputs, and its vector's number, inside a loop over the pairs."""
        # Unrolled, LLVM finishes one sum before it starts the next, and spills the operands that they share.
        with builder.loop(len(pairs), keep=len(records) > 1) as turn:
            pair = turn + pairs.start
            for half in range(2):
                weights = [codes(pair, half, column) for column in range(self.tile_vectors)]
                for record, row in zip(records, sums, strict=True):
                    inputs = bits_as(self.spread(record + 8 * pair, half), "int8")
                    for column, total in enumerate(row):
                        yield total, weights[column], inputs, column

    def spread(self, pair: Pointer, half: int) -> Expr:
        """Give every lane a token's four inputs for one of a pair of steps."""
        return splat((pair + 4 * half).load("int32"), self.lanes)

    def start(self, record: Pointer, bits: int) -> Expr:
        return constant(0, vector("int32", self.lanes))

    def add(self, total: Expr, weights: Expr, inputs: Expr, bits: int) -> Expr:
        products = convert(bits_as(weights, "int8"), "int16") * convert(inputs, "int16")
        pairs = bits_as(self._add_neighbours(products, "int16", 2 * self.lanes), "int32")
        return total + (pairs >> like(16, pairs)) + ((pairs << like(16, pairs)) >> like(16, pairs))

    def finish(self, total: Expr, bits: int) -> Expr:
        return total

    def look_up(self, table: Sequence[int], codes: Expr) -> Expr:
        """Replace each byte, from 0 to 15, by that entry of a table."""
        options = [like(entry, codes) for entry in table]
        for bit in (1, 2, 4, 8):
            is_set = (codes & like(bit, codes)) > like(0, codes)
            options = [select(is_set, odd, even) for even, odd in zip(options[::2], options[1::2], strict=True)]
        return options[0]

    def _table(self, table: Sequence[int]) -> Expr:
        """Fill a register with copies of a table, one for each 16 bytes."""
        return shuffle([constant(entry, "int8") for entry in table] * (self.lanes // 4), range(4 * self.lanes))

    @staticmethod
    def _add_neighbours(values: Expr, element: str, count: int) -> Expr:
        even, odd = (convert(shuffle([values], range(first, 2 * count, 2)), element) for first in (0, 1))
        return even + odd


class X86(InstructionSet):
    multiplies_pairs = True

    def pair_products(self, first: Expr, second: Expr) -> Expr:
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[self.lanes]
        return intrinsic(vector("int32", self.lanes), f"llvm.x86.{name}", first, second)

    def look_up(self, table: Sequence[int], codes: Expr) -> Expr:
        name = {4: "ssse3.pshuf.b.128", 8: "avx2.pshuf.b", 16: "avx512.pshuf.b.512"}[self.lanes]
        return intrinsic(vector("int8", 4 * self.lanes), f"llvm.x86.{name}", self._table(table), codes)


class Avx2(X86):
    """`pmaddubsw` multiplies unsigned bytes by signed ones, and saturates when a pair passes 16 bits."""

    def start(self, record: Pointer, bits: int) -> Expr:
        return constant(0, "int16x16" if bits == 4 else "int32x8")

    def add(self, total: Expr, weights: Expr, inputs: Expr, bits: int) -> Expr:
        weights = bits_as(weights, "int8")
        if bits == 4:
            # 16 products of 15 and 127 fit 16 bits, so a group is widened only once.
            return total + intrinsic("int16x16", "llvm.x86.avx2.pmadd.ub.sw", weights, inputs)
        if bits == 8:
            # Moving the sign across keeps a pair within 2 * 128 * 127.
            weights, inputs = (
                intrinsic("int8x32", "llvm.x86.avx2.psign.b", side, weights) for side in (weights, inputs)
            )
        return total + self._widen(intrinsic("int16x16", "llvm.x86.avx2.pmadd.ub.sw", weights, inputs))

    def finish(self, total: Expr, bits: int) -> Expr:
        return self._widen(total) if bits == 4 else total

    def complemented_dots(
        self, builder: Builder, codes: Codes, records: Sequence[Pointer], starts: Sequence[Expr], pairs: range
    ) -> Dots:
        """The `dots` of signed weights, with an exclusive or for `psign`, which competes with the products for ports.

        A complement is one less than a negation, which `starts` make up for.
        """
        sums = [[builder.register(start) for start in starts] for _ in records]
        for total, words, inputs, _ in self._steps(builder, codes, records, pairs, sums):
            weights = builder.let(bits_as(words, "int8"))
            signs = builder.let(weights >> like(7, weights))
            total.value = self.add(total.value, (weights ^ signs) - signs, inputs ^ signs, 7)
        return [[total.value for total in row] for row in sums]

    def complement_start(self, builder: Builder, steps: Sequence[Expr]) -> Expr:
        """Given a vector's weights at each step, return the sum of the magnitudes of the negative ones."""
        total = constant(0, "int16x16")
        for words in steps:
            negatives = minimum(0, bits_as(words, "int8"))
            total = builder.let(
                total - intrinsic("int16x16", "llvm.x86.avx2.pmadd.ub.sw", like(1, negatives), negatives)
            )
        return self._widen(total)

    def weighted_dots(self, builder: Builder, codes: Codes, records: Sequence[Pointer], levels: Levels) -> Dots:
        """The instruction that widens the products multiplies them too, so the levels cost nothing."""
        sums = [[builder.register(constant(0, "int32x8")) for _ in range(self.tile_vectors)] for _ in records]
        for pairs, half in zip(_HALVES, levels, strict=True):
            twice = [builder.let(bits_as(level | level << like(16, level), "int16")) for level in half]
            for total, weights, inputs, column in self._steps(builder, codes, records, pairs, sums):
                products = intrinsic("int16x16", "llvm.x86.avx2.pmadd.ub.sw", bits_as(weights, "int8"), inputs)
                total.value += intrinsic("int32x8", "llvm.x86.avx2.pmadd.wd", products, twice[column])
        return [[total.value for total in row] for row in sums]

    @staticmethod
    def _widen(pairs: Expr) -> Expr:
        return intrinsic("int32x8", "llvm.x86.avx2.pmadd.wd", pairs, constant(1, "int16x16"))


class Vnni(X86):
    """`vpdpbusd` wants one side unsigned, so signed weights get 128 added, and the sum starts below zero."""

    def start(self, record: Pointer, bits: int) -> Expr:
        return (
            splat((record + activations.OFFSET).load("int32"), self.lanes) if bits == 8 else super().start(record, bits)
        )

    def add(self, total: Expr, weights: Expr, inputs: Expr, bits: int) -> Expr:
        weights = bits_as(weights, "int8")
        return self.vpdpbusd(total, weights ^ like(-128, weights) if bits == 8 else weights, inputs)

    def vpdpbusd(self, total: Expr, unsigned: Expr, signed: Expr) -> Expr:
        """LLVM has the one name for it in AVX-512 and in AVX-VNNI."""
        return intrinsic(
            vector("int32", self.lanes), f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", total, unsigned, signed
        )


class Neon(InstructionSet):
    def look_up(self, table: Sequence[int], codes: Expr) -> Expr:
        return intrinsic("int8x16", "llvm.aarch64.neon.tbl1", self._table(table), codes)


class NeonDot(Neon):
    def spread(self, pair: Pointer, half: int) -> Expr:
        """`sdot` can take one lane of a register, so a load serves both steps."""
        words = pair.load("int32x2")
        return shuffle([words, words], [half] * 4)

    def add(self, total: Expr, weights: Expr, inputs: Expr, bits: int) -> Expr:
        return intrinsic("int32x4", "llvm.aarch64.neon.sdot", total, bits_as(weights, "int8"), inputs)


class NeonMatrix(NeonDot):
    """`smmla` multiplies 8 inputs of two tokens by 8 inputs of two weight rows."""

    def dots(self, builder: Builder, codes: Codes, records: Sequence[Pointer], bits: int, pairs: range) -> Dots:
        if len(records) % 2:
            return super().dots(builder, codes, records, bits, pairs)
        twos = list(zip(records[::2], records[1::2], strict=True))
        sums = [[builder.register(constant(0, "int32x4")) for _ in range(2 * self.tile_vectors)] for _ in twos]
        with builder.loop(len(pairs), keep=True) as turn:
            pair = turn + pairs.start
            inputs = [shuffle([(record + 8 * pair).load("int8x8") for record in two], range(16)) for two in twos]
            for column in range(self.tile_vectors):
                steps = [codes(pair, half, column) for half in range(2)]
                for rows, lanes in enumerate([(0, 4, 1, 5), (2, 6, 3, 7)]):
                    weights = bits_as(shuffle(steps, lanes), "int8")
                    for row, tokens in zip(sums, inputs, strict=True):
                        total = row[2 * column + rows]
                        total.value = intrinsic("int32x4", "llvm.aarch64.neon.smmla", total.value, tokens, weights)
        return [
            [shuffle([low.value, high.value], lanes) for low, high in zip(row[::2], row[1::2], strict=True)]
            for row in sums
            for lanes in [(0, 1, 4, 5), (2, 3, 6, 7)]
        ]


PORTABLE = InstructionSet()
SSE = X86(tile_tokens=1, attention_sums=1)
"""Without FMA each multiply-add is a call into the C library, so larger tiles would add only code."""
AVX2 = Avx2(lanes=8, tile_tokens=4, tile_vectors=2, float_tokens=6, attention_sums=6)
AVX_VNNI = Vnni(lanes=8, tile_tokens=6, tile_vectors=2, attention_sums=6)
AVX512_VNNI = Vnni(lanes=16, tile_tokens=6, tile_vectors=2, attention_sums=24)
NEON = Neon()
NEON_DOT = NeonDot(tile_tokens=3, float_tokens=4)
"""With a fourth token, integer and float sums would take all 32 registers, and some would be spilled."""
NEON_MATRIX = NeonMatrix(tile_tokens=4)
