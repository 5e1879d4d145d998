"""The tensors in which each tool keeps a quantized matrix. Their names and shapes say more than a config does."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import Offer
from precast.compiler.checkpoints.quantized.matrices import Fp4Matrix, Fp8Matrix, IntegerMatrix, Matrix, Rows, unpack
from precast.compiler.checkpoints.quantized.schemes import Scheme
from precast.compiler.checkpoints.safetensors import SafetensorsFile
from precast.compiler.formats import GROUP
from precast.runtime.errors import CompileError

Shape = tuple[int, ...]

_FOR_ACTIVATIONS = re.compile(r"[._](input|output|activation|[qkv]|kv|prob)_(global_scale|scale|scale_ub|zero_point)$")
_SCALES = ("_scale_inv", "_scale", "_weight_scale")
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])
"""Where in a word each of eight neighbouring outputs is."""


class Layouts:
    def __init__(self, homes: Mapping[str, SafetensorsFile], scheme: Scheme, origin: str) -> None:
        self._homes, self._scheme, self._origin = homes, scheme, origin
        self._taken: set[str] = set()
        # A matrix that is stored by column is read whole, and kept while its rows are taken.
        self._whole = lru_cache(maxsize=3)(lambda name: homes[name].read(name))

    def offers(self) -> dict[str, Offer]:
        """Return the tensors of the model as it was before it was quantized."""
        matrices = {name: matrix.offer() for stored in self._homes for name, matrix in self._matrix_at(stored)}
        rest = (name for name in self._homes if name not in self._taken and not _FOR_ACTIVATIONS.search(name))
        return {name: self._homes[name].offer(name) for name in rest} | matrices

    def _matrix_at(self, name: str) -> Iterator[tuple[str, Matrix]]:
        module, _, last = name.rpartition(".")
        dtype, weight = self._dtype(name), f"{module}.weight"
        if last.endswith("pre_quant_scale"):
            raise self._refuse(name, "scales a matrix's inputs, which is not supported")
        if last == "qweight":
            yield weight, self._by_column(module)
        elif last == "weight_packed":
            yield weight, self._fp4(name, f"{weight}_scale") if dtype == "uint8" else self._packed(weight)
        elif last.endswith("_blocks") and dtype == "uint8":
            yield name.removesuffix("_blocks"), self._fp4(name, f"{name.removesuffix('_blocks')}_scales")
        elif last == "weight" and dtype == "uint32":
            yield name, self._mlx(module)
        elif not re.search("scale|zero_point", last) and (scale := self._first(*(name + end for end in _SCALES))):
            if dtype == "uint8":
                yield name, self._fp4(name, scale)
            elif dtype == "int8":
                yield name, self._int8(name, scale)
            elif dtype.startswith("float8"):
                yield name, self._fp8(name, scale, self._shape(name), self._rows(name, self._shape(name)))

    def _fp8(self, name: str, scale: str, shape: Shape, codes: Rows) -> Matrix:
        scales, group = self._levels(scale, shape)
        return Fp8Matrix(shape=shape, codes=codes, scales=scales, group=group)

    def _fp4(self, name: str, scale: str) -> Matrix:
        """Two codes a byte. gpt-oss has an axis for the blocks, and MLX has words where the others have bytes."""
        stored, stem = self._shape(name), scale.removesuffix("_scale")
        stack = stored[:-2] if name.endswith("_blocks") else stored[:-1]
        shape = (*stack, 2 * np.dtype(self._dtype(name)).itemsize * math.prod(stored[len(stack) :]))
        group = 16 if self._shape(scale)[-1:] == (shape[-1] // 16,) else GROUP
        self._require(scale, (*stack, shape[-1] / group), "uint8", "float8_e4m3fn" if group == 16 else "float8_e8m0fnu")
        codes, scales = self._rows(name, shape), self._rows(scale, shape)
        kind = ml_dtypes.float8_e4m3fn if group == 16 else ml_dtypes.float8_e8m0fnu
        return Fp4Matrix(
            shape=shape,
            codes=lambda rows: unpack(codes(rows), 4),
            scales=lambda rows: scales(rows).view(kind),
            group=group,
            factors=self._nvfp4_factors(stem, shape) if group == 16 else None,
        )

    def _nvfp4_factors(self, weight: str, shape: Shape) -> Rows:
        """ModelOpt multiplies by its factor, compressed-tensors divides by its own, and MLX has none."""
        if self._scheme.method == "mlx":
            return lambda rows: np.ones((len(rows), 1), np.float32)
        name = self._first(f"{weight}_global_scale") or f"{weight}_scale_2"
        factors, group = self._levels(name, shape)
        if group < shape[-1]:
            raise self._refuse(name, "has several factors for a row")
        return factors if name.endswith("_2") else lambda rows: 1 / factors(rows)

    def _mlx(self, module: str) -> Matrix:
        name, scale, bias = (f"{module}.{part}" for part in ("weight", "scales", "biases"))
        mode, bits = self._scheme.mlx_mode(module)
        if mode in ("mxfp4", "nvfp4"):
            return self._fp4(name, scale)
        shape = (*self._shape(name)[:-1], self._shape(name)[-1] * 32 // bits)
        words = self._rows(name, shape)
        if mode == "mxfp8":
            return self._fp8(name, scale, shape, lambda rows: words(rows).view(ml_dtypes.float8_e4m3fn))
        self._require(bias, self._shape(scale))
        (scales, group), (biases, _) = self._levels(scale, shape), self._levels(bias, shape)
        return self._integers(
            name, shape, bits, lambda rows: unpack(words(rows), bits), scales, group, lambda rows: -biases(rows)
        )

    def _int8(self, name: str, scale: str) -> Matrix:
        shape = self._shape(name)
        signed, (scales, group) = self._rows(name, shape), self._levels(scale, shape)
        minimums = self._zero_points(name, shape, 8, scales)
        return self._integers(name, shape, 8, lambda rows: signed(rows).view(np.uint8) ^ 128, scales, group, minimums)

    def _packed(self, weight: str) -> Matrix:
        """The `pack-quantized` format of compressed-tensors."""
        name = f"{weight}_packed"
        self._require(f"{weight}_shape", (len(self._shape(name)),), "int64", "int32")
        shape = tuple(max(extent, 1) for extent in self._whole(f"{weight}_shape").tolist())
        bits = min(max(32 * self._shape(name)[-1] // shape[-1], 1), 8)
        self._require(name, (*shape[:-1], -(-shape[-1] * bits // 32)), "int32")
        words, (scales, group) = self._rows(name, shape), self._levels(f"{weight}_scale", shape)
        minimums, order = self._zero_points(weight, shape, bits, scales), self._order(f"{weight}_g_idx", shape, group)
        return self._integers(name, shape, bits, lambda rows: unpack(words(rows), bits), scales, group, minimums, order)

    def _zero_points(self, weight: str, shape: Shape, bits: int, scales: Rows) -> Rows | None:
        """compressed-tensors stores them signed in bytes, or unsigned and packed down each column."""
        name = f"{weight}_zero_point"
        if name not in self._homes:
            return None
        if self._dtype(name) == "int32":
            self._require(name, (-(-shape[0] * bits // 32), *self._shape(f"{weight}_scale")[-1:]))
            return lambda rows: scales(rows) * unpack(self._whole(name).T, bits).T[rows]
        self._require(name, self._shape(f"{weight}_scale"))
        zeros, _ = self._levels(name, shape)
        return (lambda rows: scales(rows) * (zeros(rows) + 2 ** (bits - 1))) if self._whole(name).any() else None

    def _by_column(self, module: str) -> Matrix:
        """GPTQ packs a word with neighbouring inputs, and AWQ with outputs. Both pack zero points by output."""
        name, scale, zero = (f"{module}.{part}" for part in ("qweight", "scales", "qzeros"))
        scheme, is_awq = self._scheme, self._scheme.method == "awq"
        if scheme.method not in ("awq", "gptq") or {len(self._shape(each)) for each in (name, scale, zero)} != {2}:
            raise self._refuse(name, f"is no matrix of {scheme.name}")
        (groups, outputs), words = self._shape(scale), self._shape(name)[0]
        bits = 4 if is_awq else min(max(32 * self._shape(zero)[1] // outputs, 1), 8)
        shape = (outputs, words if is_awq else 32 * words // bits)
        self._require(name, (words, outputs / 8 if is_awq else outputs), "int32")
        self._require(zero, (groups, outputs * bits / 32), "int32")
        group = self._block(scale, shape[1], groups, scheme.block[1])

        def across(tensor: str, rows: range) -> NDArray[np.uint8]:
            if not is_awq:
                return unpack(self._whole(tensor), bits).T[rows]
            numbers = np.asarray(rows)
            shifts = (4 * _AWQ_PLACES[numbers % 8]).astype(np.int32)
            return np.asarray((self._whole(tensor)[:, numbers // 8] >> shifts & 15).T, np.uint8, order="C")

        def codes(rows: range) -> NDArray[np.uint8]:
            if is_awq:
                return across(name, rows)
            if scheme.symmetric and (zeros(rows) != 2 ** (bits - 1)).any():
                raise self._refuse(zero, "has zero points that sym and checkpoint_format in the config rule out")
            return unpack(self._whole(name).T[rows], bits)

        def scales(rows: range) -> NDArray[np.float32]:
            return np.asarray(self._whole(scale).T[rows], np.float32)

        def zeros(rows: range) -> NDArray[np.uint8]:
            return across(zero, rows) + np.uint8(scheme.zero_offset) & np.uint8(2**bits - 1)

        minimums = None if scheme.symmetric else lambda rows: scales(rows) * zeros(rows)
        return self._integers(
            name, shape, bits, codes, scales, group, minimums, self._order(f"{module}.g_idx", shape, group)
        )

    def _integers(
        self,
        name: str,
        shape: Shape,
        bits: int,
        codes: Rows,
        scales: Rows,
        group: int,
        minimums: Rows | None,
        order: Callable[[], NDArray[np.intp]] | None = None,
    ) -> Matrix:
        if group % GROUP and group < shape[-1]:
            raise self._refuse(name, f"has groups of {group} columns, where precast needs a multiple of {GROUP}")
        return IntegerMatrix(
            shape=shape, codes=codes, scales=scales, group=group, bits=bits, minimums=minimums, order=order
        )

    def _order(self, name: str, shape: Shape, group: int) -> Callable[[], NDArray[np.intp]] | None:
        """`name` has the group of each column, or -1 throughout."""
        if name not in self._homes:
            return None
        self._require(name, shape[-1:], "int32", "int64")
        groups, plain = self._homes[name].read(name), np.arange(shape[-1]) // group
        if (groups == plain).all() or (groups == -1).all():
            return None
        if (np.sort(groups) != plain).any():
            raise self._refuse(name, f"does not put {group} columns in each group")
        return lambda: np.argsort(self._homes[name].read(name), kind="stable")

    def _levels(self, name: str, shape: Shape) -> tuple[Rows, int]:
        """Read a number for each tensor, row, group or block, as [rows, groups]. Also return a group's columns."""
        stored, matrices = self._shape(name), math.prod(shape[:-2])
        if len(stored) == 2 * len(shape):
            stored = stored[::2]  # ModelOpt has an axis of 1 after each, for broadcasting.
        count, down, across = (*stored, 1, 1, 1)[:3] if len(shape) == 3 else (1, *stored, 1, 1)[:3]
        if len(shape) not in (2, 3) or count not in (1, matrices) or count * down * across != math.prod(stored):
            raise self._refuse(name, f"has the shape {list(stored)}, which does not fit a matrix of {list(shape)}")
        height = self._block(name, shape[-2], down, self._scheme.block[0])
        stored_rows = self._rows(name, (count * down, across))

        def read(rows: range) -> NDArray[np.float32]:
            matrix, row = np.divmod(np.asarray(rows), shape[-2])
            places = matrix % count * down + row // height
            levels = stored_rows(range(places.min(), places.max() + 1))[places - places.min()]
            return np.asarray(levels.view(ml_dtypes.float8_e8m0fnu) if levels.dtype == np.uint8 else levels, np.float32)

        return read, self._block(name, shape[-1], across, self._scheme.block[1])

    def _block(self, name: str, size: int, count: int, declared: int) -> int:
        """Return how many rows or columns share one of `count` scales. Only a config can declare a short last one."""
        if declared > 0 and -(-size // declared) == count:
            return min(declared, size)
        if size % count:
            raise self._refuse(name, f"has {count} scales for {size} rows or columns")
        return size // count

    def _rows(self, name: str, shape: Shape) -> Rows:
        if len(shape) not in (2, 3):
            raise self._refuse(name, "is quantized, and is no matrix")
        return lambda rows: self._homes[name].read_as_rows(name, math.prod(shape[:-1]), rows)

    def _first(self, *names: str) -> str | None:
        return next((name for name in names if name in self._homes), None)

    def _dtype(self, name: str) -> str:
        return self._homes[name].tensors[name].dtype

    def _shape(self, name: str) -> Shape:
        """Asking for a tensor's shape makes it part of a matrix."""
        if name not in self._homes or 0 in (shape := self._homes[name].tensors[name].shape):
            raise self._refuse(name, f"is missing, and {self._scheme.name} calls for it")
        self._taken.add(name)
        return shape

    def _require(self, name: str, shape: tuple[Any, ...], *dtypes: str) -> None:
        if self._shape(name) != shape or (dtypes and self._dtype(name) not in dtypes):
            found = f"{self._dtype(name)} of the shape {list(self._shape(name))}"
            raise self._refuse(name, f"is {found}, which does not fit the other tensors of its matrix")

    def _refuse(self, name: str, problem: str) -> CompileError:
        return CompileError(f"In {self._origin}, {name} {problem}. Choose another quantization, or the original model.")
