"""A checkpoint's tensors as a model's weights: stacked matrices cut apart, experts gathered, offsets added."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import StoredTensor, Tensors
from precast.compiler.weights.quantization.encode import Bytes, Floats
from precast.compiler.weights.tensors import encode_tensor, plan_tensor
from precast.models.ops import Weight
from precast.runtime.bundle.manifest import Quantization, Tensor
from precast.runtime.errors import CompileError


def stored_name(name: str, tensors: Mapping[str, object]) -> str:
    """Find a text model's tensor, which transformers moves to one of two places beside a vision tower."""
    places = (name, f"language_model.{name}", name.replace("model.", "model.language_model.", 1))
    return next((place for place in places if place in tensors), name)


def plan_weight(weight: Weight, checkpoint: Tensors, quant: Quantization) -> Tensor:
    # A router is small, and a rounding error in it would change which experts run.
    quant = "none" if weight.role == "router" else quant
    first, *others = (plan_tensor(view.weight, view, quant) for view in _views(weight, checkpoint))
    for other in others:
        if other.format != first.format:
            raise CompileError(
                f"In {checkpoint.name}, {first.name} and {other.name} are stored in different types, "
                "and a layer's experts must share one. Use --quant q8."
            )
    return Tensor(weight.name, weight.shape, first.format, first.size * (1 + len(others)))


def encode_weight(
    weight: Weight, checkpoint: Tensors, tensor: Tensor, importance: Floats | None = None
) -> Iterator[Bytes]:
    """For experts, `importance` has a row for each."""
    views = _views(weight, checkpoint)
    for number, view in enumerate(views):
        planned = Tensor(view.weight.name, view.weight.shape, tensor.format, tensor.size // len(views))
        columns = None if importance is None else np.atleast_2d(importance)[number]
        yield from encode_tensor(view, planned, columns)


def as_stored(weights: Sequence[Weight], tensors: Sequence[Tensor], checkpoint: Tensors) -> list[Tensor]:
    """Return the format of each of a checkpoint's own tensors, and the bytes that it takes in a bundle."""
    stored: dict[str, Tensor] = {}
    for weight, tensor in zip(weights, tensors, strict=True):
        for view in (views := _views(weight, checkpoint)):
            size = tensor.size // len(views) + (stored[view.source].size if view.source in stored else 0)
            stored[view.source] = Tensor(view.source, checkpoint.tensors[view.source].shape, tensor.format, size)
    return list(stored.values())


def _views(weight: Weight, checkpoint: Tensors) -> list["_View"]:
    """Return a view of each matrix of a weight."""
    if len(weight.shape) < 3:
        return [_view(checkpoint, weight, 0, 1)]
    count = weight.shape[0]
    parts = (replace(weight, name=weight.name.replace("*", str(at)), shape=weight.shape[1:]) for at in range(count))
    return [_view(checkpoint, part, at, count) for at, part in enumerate(parts)]


def _view(checkpoint: Tensors, weight: Weight, number: int, count: int) -> "_View":
    own = stored_name(weight.name, checkpoint.tensors)
    if own not in checkpoint.tensors and weight.part_of:
        whole = stored_name(weight.part_of[0], checkpoint.tensors)
        # Where both are missing, an error names the one that checkpoints of this family usually have.
        if whole in checkpoint.tensors or ".experts." not in whole:
            return _Cut(checkpoint, weight, whole, weight.part_of[1:], number, count)
    return (_Vector if len(weight.shape) == 1 else _View)(checkpoint, weight, own)


class _View:
    """Tensors that hold one weight, under the model's name for it."""

    def __init__(self, checkpoint: Tensors, weight: Weight, source: str) -> None:
        self.name, self._checkpoint, self.weight, self.source = checkpoint.name, checkpoint, weight, source
        self.tensors = {weight.name: self._describe(checkpoint.tensors[source])} if source in checkpoint.tensors else {}

    def _describe(self, stored: StoredTensor) -> StoredTensor:
        return stored

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        return self._checkpoint.read(self.source, rows)


class _Vector(_View):
    def _describe(self, stored: StoredTensor) -> StoredTensor:
        taps, (length,) = self.weight.taps, self.weight.shape
        extents = [extent for extent in stored.shape if extent > 1]
        wanted = [extent for extent in ((length // taps, taps) if taps else (length,)) if extent > 1]
        return replace(stored, shape=self.weight.shape) if extents == wanted else stored

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        values = self._checkpoint.read(self.source).reshape(-1, self.weight.taps or 1).T.ravel()[rows]
        return values.astype(np.float32) + np.float32(self.weight.offset) if self.weight.offset else values


class _Cut(_View):
    """Some rows of matrix `number` of the `count` that one tensor holds."""

    def __init__(
        self, checkpoint: Tensors, weight: Weight, source: str, place: tuple[int, ...], number: int, count: int
    ) -> None:
        self._rows, columns = weight.shape[::-1] if weight.transposed else weight.shape
        (first, total), stored = place, checkpoint.tensors.get(source)
        stacked = stored is not None and len(stored.shape) == 3
        shape = (count, total, columns) if stacked else (count * total, columns)
        plan_tensor(Weight(source, shape, weight.role), checkpoint, "none")
        self._layer = slice(number, number + 1) if stacked else None
        self._first, self._first_in_stack = first if stacked else number * total + first, number * total + first
        super().__init__(checkpoint, weight, source)

    def _describe(self, stored: StoredTensor) -> StoredTensor:
        if self.weight.transposed and stored.format:
            # Groups of codes run along rows, and do not survive a transposition. Only float32 holds their values.
            return StoredTensor(self.weight.shape, "float32")
        codes = stored.read_codes
        cut = codes and (lambda rows: codes(self._within(rows, self._first_in_stack)))
        return replace(stored, shape=self.weight.shape, read_codes=cut)

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        wanted = self._within(slice(None) if self.weight.transposed else rows, self._first)
        read = self._checkpoint.read
        values: NDArray[Any] = read(self.source, self._layer)[0, wanted] if self._layer else read(self.source, wanted)
        return np.ascontiguousarray(values.T[rows]) if self.weight.transposed else values

    def _within(self, rows: slice, first: int) -> slice:
        start, stop, _ = rows.indices(self._rows)
        return slice(first + start, first + stop)
