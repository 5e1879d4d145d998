"""One tensor of a checkpoint: choosing its format, and encoding it a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import Codes, Tensors
from precast.compiler.formats import F32, FLOAT_TYPES, Q4, Q8, ROW_MULTIPLE, packed_size, round_up
from precast.compiler.weights.quantization.encode import LARGEST_WEIGHT, Bytes, Floats, encode_matrix, encode_vector
from precast.compiler.weights.quantization.packing import pack
from precast.models.ops import Weight
from precast.runtime.bundle.manifest import Quantization, Tensor
from precast.runtime.errors import CompileError

PIECE_VALUES = 1 << 19
"""Weights encoded at a time: few enough to stay in the processor's cache."""

_STORED_FORMATS = {dtype: format for format, dtype in FLOAT_TYPES.items()}


def plan_tensor(weight: Weight, checkpoint: Tensors, quant: Quantization) -> Tensor:
    stored = checkpoint.tensors.get(weight.name)
    remedy = "Check that config.json belongs to these weights, and that the download is complete."
    if stored is None:
        raise CompileError(f"{checkpoint.name} has no tensor {weight.name}, which its config calls for. {remedy}")
    if tuple(stored.shape) != weight.shape:
        raise CompileError(
            f"In {checkpoint.name}, {weight.name} has the shape {list(stored.shape)}, "
            f"but the config calls for {list(weight.shape)}. {remedy}"
        )
    own = _STORED_FORMATS.get(stored.dtype) or stored.format
    if own is None:
        raise CompileError(
            f"In {checkpoint.name}, {weight.name} is {stored.dtype}. "
            f"Use a checkpoint whose weights are one of {', '.join(_STORED_FORMATS)}."
        )
    if weight.role == "vector":
        format = F32
    elif quant == "none":
        format = own
    else:
        # Four bits in the embedding and the head would double the error, to save a tenth of the size at most.
        format = Q4 if quant == "q4" and weight.role == "matrix" else Q8
    return Tensor(weight.name, weight.shape, format, packed_size(weight.shape[-2:], format))


def encode_tensor(checkpoint: Tensors, tensor: Tensor, importance: Floats | None = None) -> Iterator[Bytes]:
    damaged = CompileError(f"In {checkpoint.name}, {tensor.name} holds NaN or infinity. Get an undamaged copy.")
    stored = checkpoint.tensors[tensor.name]
    read_codes = stored.read_codes if stored.keeps_codes(tensor.format) else None

    def repack(codes: Codes) -> Bytes:
        if not all(np.isfinite(array).all() for array in codes.factors or codes.levels):
            raise damaged
        return pack(codes)

    def read(rows: slice) -> NDArray[Any]:
        values = checkpoint.read(tensor.name, rows).astype(np.float32, copy=False)
        largest = max(values.max(), -values.min())
        if not np.isfinite(largest):
            raise damaged
        if largest > LARGEST_WEIGHT and tensor.format.encoding == "int":
            raise CompileError(f"{tensor.name} holds {largest:g}, which is too large to quantize. Use --quant none.")
        return values

    if len(tensor.shape) == 1:
        yield encode_vector(read(slice(None)))
        return
    rows, columns = tensor.shape
    piece = round_up(max(PIECE_VALUES // columns, 1), ROW_MULTIPLE)
    for first in range(0, rows, piece):
        part = slice(first, min(first + piece, rows))
        yield repack(read_codes(part)) if read_codes else encode_matrix(read(part), tensor.format, importance)
