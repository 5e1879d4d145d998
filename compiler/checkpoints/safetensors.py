"""One safetensors file. It is read rather than mapped, so that its pages never count as resident."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

import ml_dtypes
import msgspec
import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import Offer, StoredTensor
from precast.compiler.checkpoints.repository import LFS_POINTER, refuse_lfs_pointer
from precast.runtime.errors import CompileError

MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}

Count = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
            refuse_lfs_pointer(path, start)
            header_bytes = int.from_bytes(start[:8], "little")
            if header_bytes > MAX_HEADER_BYTES:
                self._refuse("is not a safetensors file")
            self._data_start = 8 + header_bytes
            self._require_size(size, self._data_start)
            file.seek(8)
            self._entries = self._parse(file.read(header_bytes))
        end = max((entry.data_offsets[1] for entry in self._entries.values()), default=0)
        self._require_size(size, self._data_start + end)
        self.tensors = {
            name: StoredTensor(entry.shape, DTYPES[entry.dtype].name) for name, entry in self._entries.items()
        }

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        shape = self._entries[name].shape
        height = shape[0] if shape else 1
        values = self.read_as_rows(name, height, range(height)[rows])
        return values.reshape((len(values), *shape[1:]) if shape else ())

    def offer(self, name: str) -> Offer:
        return Offer(self.tensors[name], partial(self.read, name))

    def read_as_rows(self, name: str, height: int, rows: range) -> NDArray[Any]:
        """Return some rows of a tensor that is taken as a matrix of this height."""
        entry = self._entries[name]
        dtype, width = DTYPES[entry.dtype], math.prod(entry.shape) // max(height, 1)
        count, row_bytes = rows[-1] + 1 - rows.start if rows else 0, width * dtype.itemsize
        offset = self._data_start + entry.data_offsets[0] + rows.start * row_bytes
        data = np.fromfile(self.path, np.uint8, count * row_bytes, offset=offset)
        if data.size != count * row_bytes:
            self._refuse("was cut short while it was being read")
        return data.view(dtype).reshape(count, width)[:: rows.step]

    def _parse(self, header: bytes) -> dict[str, Entry]:
        try:
            fields = msgspec.json.decode(header, type=dict[str, Any])
            fields.pop("__metadata__", None)
            entries = msgspec.convert(fields, dict[str, Entry])
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            self._refuse(f"has a damaged header ({error})")
        for name, entry in entries.items():
            if entry.dtype not in DTYPES:
                raise CompileError(
                    f"{self.path} stores {name} as {entry.dtype}, which cannot be read. "
                    "Use the model's bfloat16, float16 or float32 weights."
                )
            begin, end = entry.data_offsets
            if end - begin != math.prod(entry.shape) * DTYPES[entry.dtype].itemsize:
                self._refuse(f"has a damaged header ({name} has the shape {list(entry.shape)} in {end - begin} bytes)")
        return entries

    def _require_size(self, size: int, needed: int) -> None:
        if size < needed:
            self._refuse(f"is truncated: it has {size:,} bytes and needs {needed:,}")

    def _refuse(self, problem: str) -> NoReturn:
        raise CompileError(f"{self.path} {problem}. Delete it, and download or copy it again.") from None
