"""Quantized matrices, whichever tool laid them out. Each gives its rows as floats, or as codes for the packer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from precast.compiler import formats
from precast.compiler.checkpoints.base import Codes, Offer, StoredTensor
from precast.compiler.formats import GROUP, round_up
from precast.runtime.bundle.manifest import TensorFormat

Rows = Callable[[range], NDArray[Any]]
"""Gives an array [rows, ...]. The rows of a stack are numbered through all its matrices."""

FP8_AS = "float16"
"""The type that FP8 counts as. It has three more bits than bfloat16 for the product of a value and its scale."""

_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def unpack(packed: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Cut each row into codes, from the lowest bit of its first byte on."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    if 8 % bits == 0:
        fields = [data >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(len(data), -1)
    starts = np.arange(8 * data.shape[1] // bits) * bits
    wide = np.pad(data, ((0, 0), (0, 1))).astype(np.uint16)
    pairs = wide[:, starts // 8] | wide[:, starts // 8 + 1] << 8
    return np.asarray(pairs >> (starts % 8).astype(np.uint16) & (2**bits - 1), np.uint8)


def integer_format(bits: int, symmetric: bool) -> TensorFormat:
    """Return the smallest format that holds such codes."""
    if symmetric:
        return formats.Q4_0 if bits <= 4 else formats.Q5_0 if bits == 5 else formats.Q8
    return formats.Q4_1 if bits <= 4 else {5: formats.Q5_1, 6: formats.Q6_1}.get(bits, formats.Q8_1)


@dataclass(frozen=True, kw_only=True)
class Matrix(ABC):
    shape: tuple[int, ...]
    codes: Rows
    scales: Rows
    group: int
    """The columns that share a scale."""

    @abstractmethod
    def values(self, rows: range) -> NDArray[np.float32]: ...

    @abstractmethod
    def stored(self) -> StoredTensor: ...

    def offer(self) -> Offer:
        return Offer(self.stored(), self._read)

    def _read(self, part: slice) -> NDArray[np.float32]:
        start, stop, _ = part.indices(self.shape[0])
        if stop <= start:
            return np.empty((0, *self.shape[1:]), np.float32)
        each = math.prod(self.shape[1:-1])
        return self.values(range(start * each, stop * each)).reshape(-1, *self.shape[1:])

    def _rows(self, part: slice) -> range:
        return range(math.prod(self.shape[:-1]))[part]

    def _by_column(self, levels: NDArray[Any]) -> NDArray[np.float32]:
        return levels.astype(np.float32).repeat(self.group, axis=1)[:, : self.shape[-1]]

    def _padded(self, array: NDArray[Any], columns_each: int = 1) -> NDArray[Any]:
        width = round_up(self.shape[-1], GROUP) // columns_each
        return np.pad(array[:, :width], ((0, 0), (0, max(width - array.shape[1], 0))))


@dataclass(frozen=True, kw_only=True)
class Fp8Matrix(Matrix):
    def values(self, rows: range) -> NDArray[np.float32]:
        codes = self.codes(rows)
        # Looking the bytes up is several times faster than ml_dtypes' conversion.
        table = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)
        return np.asarray(table[codes.view(np.uint8)] * self._by_column(self.scales(rows)))

    def stored(self) -> StoredTensor:
        return StoredTensor(self.shape, FP8_AS)


@dataclass(frozen=True, kw_only=True)
class Fp4Matrix(Matrix):
    """E2M1 codes. MXFP4 has an E8M0 scale for each 32, and NVFP4 an E4M3 one for each 16 and a factor above those."""

    factors: Rows | None = None

    def values(self, rows: range) -> NDArray[np.float32]:
        scales = self.scales(rows).astype(np.float32) * (self.factors(rows) if self.factors else 1)
        return np.asarray(_E2M1[self.codes(rows)] * self._by_column(scales))

    def stored(self) -> StoredTensor:
        name, format = ("NVFP4", formats.NVFP4) if self.factors else ("MXFP4", formats.MXFP4)

        def read_codes(part: slice) -> Codes:
            rows = self._rows(part)
            scales, codes = self.scales(rows), self.codes(rows)
            if self.factors is None:
                return Codes(format, codes, [scales], [])
            # The format's scales have no sign, so the codes take it.
            scales, signs = scales.view(np.uint8) & 0x7F, scales.view(np.uint8) >> 4 & 8
            codes = self._padded(codes ^ signs.repeat(self.group, axis=1))
            levels = self._padded(scales, self.group).view(ml_dtypes.float8_e4m3fn)
            return Codes(format, codes, [levels], [(256 * self.factors(rows)).astype(np.float16)])

        return StoredTensor(self.shape, name, format, read_codes, stays=True)


@dataclass(frozen=True, kw_only=True)
class IntegerMatrix(Matrix):
    """weight = scale * code - minimum, with unsigned codes."""

    bits: int
    minimums: Rows | None
    """None where the middle code stands for zero."""
    order: Callable[[], NDArray[np.intp]] | None = None
    """With act-order, gives the columns group by group."""

    def values(self, rows: range) -> NDArray[np.float32]:
        scales, codes = self._by_column(self.scales(rows)), self._sorted_codes(rows).astype(np.float32)
        if self.minimums:
            values = scales * codes - self._by_column(self.minimums(rows))
        else:
            values = scales * (codes - 2 ** (self.bits - 1))
        return np.asarray(values[:, np.argsort(self.order())] if self.order else values)

    def stored(self) -> StoredTensor:
        format = integer_format(self.bits, self.minimums is None)

        def by_block(levels: NDArray[Any]) -> NDArray[np.float16]:
            with np.errstate(over="ignore"):
                return levels[:, np.arange(0, self.shape[-1], GROUP) // self.group].astype(np.float16)

        def read_codes(part: slice) -> Codes:
            rows, middle, signed = self._rows(part), 2 ** (self.bits - 1), format.bits == 8
            codes, scales = self._sorted_codes(rows), self.scales(rows)
            if self.minimums is None:
                shift, levels = (0 if signed else 2 ** (format.bits - 1)) - middle, [scales]
            else:
                shift = -middle if signed else 0
                levels = [scales, self.minimums(rows) + shift * scales]
            return Codes(format, self._padded(codes + np.uint8(shift % 256)), list(map(by_block, levels)), [])

        return StoredTensor(self.shape, f"int{self.bits} codes", format, read_codes, self.order, stays=True)

    def _sorted_codes(self, rows: range) -> NDArray[np.uint8]:
        return self.codes(rows)[:, self.order() if self.order else slice(self.shape[-1])]
