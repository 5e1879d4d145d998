"""One weight of a model: choosing its format, and encoding it a few rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import Codes, StoredTensor, Tensors
from precast.compiler.formats import F16, F32, FLOAT_TYPES, Q4, Q8, ROW_MULTIPLE, packed_size, round_up
from precast.compiler.weights.quantization.encode import LARGEST_WEIGHT, Bytes, Floats, encode_matrix, encode_vector
from precast.compiler.weights.quantization.packing import pack
from precast.compiler.weights.views import View, find_views
from precast.models.ops import Weight
from precast.runtime.bundle.manifest import Quantization, Tensor, TensorFormat
from precast.runtime.errors import CompileError

PIECE_VALUES = 1 << 19
"""Weights encoded at a time: few enough to stay in the processor's cache."""

Encoder = Callable[[int, Floats], Bytes]
"""Packs some rows of a weight, given the number of their expert or head. Those come in order."""

_STORED_FORMATS = {dtype: format for format, dtype in FLOAT_TYPES.items()}


def size_in(format: TensorFormat, weight: Weight) -> int:
    return math.prod(weight.shape[:-2]) * packed_size(weight.shape[-2:], format)


def plan_tensor(weight: Weight, checkpoint: Tensors, quant: Quantization, reorders: bool = False) -> Tensor:
    """`reorders` is whether the matrix may be stored with its columns in another order."""
    views = find_views(weight, checkpoint)
    for view in views:
        if view.stored.dtype not in _STORED_FORMATS and view.stored.format is None:
            raise CompileError(
                f"In {checkpoint.name}, {view.source} is {view.stored.dtype}, with no scales that a config declares. "
                f"Use a checkpoint whose weights are one of {', '.join(_STORED_FORMATS)}."
            )
    formats = {choose_format(weight, view.stored, quant, reorders): view.source for view in reversed(views)}
    if len(formats) > 1:
        raise CompileError(
            f"In {checkpoint.name}, {' and '.join(sorted(formats.values()))} are stored in different types, "
            "and a layer's experts must share one. Use --quant q8."
        )
    (format,) = formats
    return Tensor(weight.name, weight.shape, format, size_in(format, weight), on_disk=weight.role == "table")


def choose_format(weight: Weight, stored: StoredTensor, quant: Quantization, reorders: bool = False) -> TensorFormat:
    scattered = stored.read_order is not None and not reorders
    own = F16 if scattered else stored.format or _STORED_FORMATS[stored.dtype]
    if weight.role == "vector":
        return F32
    # A router is small, and a rounding error in it would change which experts run.
    if quant == "none" or weight.role == "router":
        return own
    # Four bits in the embedding and the head would double the error, to save a tenth of the size at most.
    asked = Q4 if quant == "q4" and weight.role == "matrix" else Q8
    return own if stored.stays and not scattered and own.bits <= asked.bits else asked


def encode_tensor(
    weight: Weight, checkpoint: Tensors, tensor: Tensor, encoder: Encoder | None = None, reorders: bool = False
) -> Iterator[Bytes]:
    """With no `encoder`, codes are kept where the format holds them, and floats are rounded with no calibration."""
    for number, view in enumerate(find_views(weight, checkpoint)):
        yield from _encode(view, tensor, encoder and partial(encoder, number), checkpoint.name, reorders)


def encode_rows(
    weight: Weight, checkpoint: Tensors, tensor: Tensor, encoder: Encoder | None, rows: NDArray[Any], packed: Bytes
) -> None:
    """Fill in only the tiles of a packed matrix that hold some rows."""
    (view,), runs = find_views(weight, checkpoint), np.unique(rows // ROW_MULTIPLE).tolist()
    parts = (slice(run * ROW_MULTIPLE, min((run + 1) * ROW_MULTIPLE, tensor.shape[0])) for run in runs)
    pieces = _encode(view, tensor, encoder and partial(encoder, 0), checkpoint.name, False, parts)
    for run, piece in zip(runs, pieces, strict=True):
        packed[run * piece.size : (run + 1) * piece.size] = piece


def _encode(
    view: View,
    tensor: Tensor,
    encode: Callable[[Floats], Bytes] | None,
    origin: str,
    reorders: bool,
    parts: Iterable[slice] = (),
) -> Iterator[Bytes]:
    damaged = CompileError(f"In {origin}, {view.source} holds NaN or infinity. Get an undamaged copy.")
    read_codes = view.stored.read_codes if not encode and view.stored.keeps_codes(tensor.format, reorders) else None
    encode = encode or partial(encode_matrix, format=tensor.format)

    def repack(codes: Codes) -> Bytes:
        if not all(np.isfinite(array).all() for array in codes.factors + codes.levels):
            raise damaged
        # The packer pads with zeros, which E8M0 has no number for.
        levels = [each.view(np.uint8) if each.dtype.name.startswith("float8") else each for each in codes.levels]
        return pack(replace(codes, levels=levels))

    def read(rows: slice) -> NDArray[Any]:
        values = view.read(rows).astype(np.float32, copy=False)
        largest = max(values.max(), -values.min())
        if not np.isfinite(largest):
            raise damaged
        if largest > LARGEST_WEIGHT and tensor.format.encoding == "int":
            raise CompileError(f"{view.source} holds {largest:g}, which is too large to quantize. Use --quant none.")
        return values

    if len(tensor.shape) == 1:
        yield encode_vector(read(slice(None)))
        return
    rows, columns = tensor.shape[-2:]
    piece = round_up(max(PIECE_VALUES // columns, 1), ROW_MULTIPLE)
    for part in parts or (slice(first, min(first + piece, rows)) for first in range(0, rows, piece)):
        yield repack(read_codes(part)) if read_codes else encode(read(part))
