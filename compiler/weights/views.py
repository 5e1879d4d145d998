"""A checkpoint's tensors as a model's weights: stacked matrices cut apart, experts gathered, offsets added."""

import bisect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import StoredTensor, Tensors
from precast.models.ops import Weight
from precast.runtime.errors import CompileError

_LARGEST = np.finfo(np.float32).max
_REMEDY = "Check that config.json belongs to these weights, and that the download is complete."
_TOWER = re.compile(r"model\.(visual|vision_tower|multi_modal_projector)\.")


@dataclass(frozen=True)
class View:
    """One vector or matrix of a weight, in the checkpoint's tensor `source`."""

    source: str
    stored: StoredTensor
    read: Callable[[slice], NDArray[Any]]
    later_shards: tuple[str, ...] = ()
    """The tensors that hold its other rows."""


def find_views(weight: Weight, checkpoint: Tensors) -> list[View]:
    """Return a view for each expert or head, or else the only one."""
    return [_view(weight, checkpoint, number) for number in range(weight.shape[0] if len(weight.shape) == 3 else 1)]


def stored_name(name: str, tensors: Mapping[str, object]) -> str:
    """Find a tensor of a text model or a vision tower. Where the two stand together, transformers has moved both."""
    if name in tensors:
        return name
    text = (
        f"language_model.{name}",
        *(name.replace("model.", f"model.{each}_model.", 1) for each in ("language", "text")),
    )
    towers = (name, name.replace("vision_tower.vision_model.", "vision_tower."))
    places = (*text, *towers, *(each.removeprefix("model.") for each in towers if _TOWER.match(each)))
    return next((place for place in places if place in tensors), name)


def _view(weight: Weight, checkpoint: Tensors, number: int) -> View:
    name = weight.name.replace("*", str(number)) if len(weight.shape) == 3 else weight.name
    source = stored_name(name, checkpoint.tensors)
    if source not in checkpoint.tensors and weight.part_of:
        whole = stored_name(weight.part_of[0], checkpoint.tensors)
        if len(weight.shape) == 1 and whole in checkpoint.tensors:
            return _vector(weight, checkpoint, whole, *weight.part_of[1:])
        # Where both are missing, an error names the one that checkpoints of this family usually have.
        if whole in checkpoint.tensors or ".experts." not in whole:
            return _cut(weight, checkpoint, number, whole, *weight.part_of[1:])
    if source not in checkpoint.tensors and weight.role == "table":
        return _shards(weight, checkpoint)
    if len(weight.shape) == 1:
        return _vector(weight, checkpoint, source)
    if weight.stored_shape:
        whole_tensor = cache(lambda: checkpoint.read(source).reshape(weight.shape))
        stored = _require(checkpoint, source, weight.stored_shape)
        return View(source, replace(stored, shape=weight.shape, read_codes=None), lambda rows: whole_tensor()[rows])
    return View(source, _require(checkpoint, source, weight.shape[-2:]), partial(checkpoint.read, source))


def _shards(weight: Weight, checkpoint: Tensors) -> View:
    """View the tensors shard_0, shard_1 and so on, each below the last."""
    stem, (height, columns) = weight.name.removesuffix(".weight"), weight.shape
    names: list[str] = []
    starts = [0]
    while starts[-1] < height:
        names.append(name := stored_name(f"{stem}.shard_{len(names)}.weight", checkpoint.tensors))
        shape = checkpoint.tensors[name].shape if name in checkpoint.tensors else ()
        rows = min(shape[0], height - starts[-1]) if shape else 0
        if _require(checkpoint, name, (rows, columns)).dtype != checkpoint.tensors[names[0]].dtype:
            raise CompileError(f"In {checkpoint.name}, {names[0]} and {name} are stored in different types. {_REMEDY}")
        starts.append(starts[-1] + rows)

    def read(rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(height)
        held = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
        parts = (checkpoint.read(names[at], slice(max(start - starts[at], 0), stop - starts[at])) for at in held)
        return np.concatenate(list(parts))

    stored = replace(checkpoint.tensors[names[0]], shape=weight.shape, read_codes=None)
    return View(names[0], stored, read, tuple(names[1:]))


def _vector(weight: Weight, checkpoint: Tensors, source: str, first: int = 0, total: int = 0) -> View:
    """View a whole tensor, or some values from `first` on, of the `total` that it holds for each run."""
    runs = weight.runs or 1
    size = weight.shape[0] // runs

    def read(rows: slice) -> NDArray[Any]:
        values = checkpoint.read(source).reshape(-1, weight.taps or 1).T.reshape(runs, -1)
        values = values[:, first :: weight.stride if total else 1][:, :size].ravel()[rows]
        if weight.bound:
            return np.clip(values.astype(np.float32), -_LARGEST, _LARGEST)
        return values.astype(np.float32) + np.float32(weight.offset) if weight.offset else values

    stored = total or size
    shape = (size // weight.taps, weight.taps) if weight.taps else (runs, stored) if weight.runs else (stored,)
    return View(source, _require(checkpoint, source, shape, any_ones=True), read)


def _cut(weight: Weight, checkpoint: Tensors, number: int, source: str, first: int, total: int) -> View:
    """View the rows from `first` on, of the `total` that one tensor holds for each expert or head."""
    count, shape = weight.shape[0] if len(weight.shape) == 3 else 1, weight.shape[-2:]
    height, columns = shape[::-1] if weight.transposed else shape
    stacked = source in checkpoint.tensors and len(checkpoint.tensors[source].shape) == 3
    # Qwen3-VL's stacks are saved either way, and transformers too tells them apart by their shape.
    only_fits_turned = stacked and columns != total and checkpoint.tensors[source].shape == (count, columns, total)
    by_column = stacked and (weight.stored_by_column or only_fits_turned) and checkpoint.tensors[source].format is None
    whole = (count, columns, total) if by_column else (count, total, columns) if stacked else (count * total, columns)
    stored = _require(checkpoint, source, whole)

    def within(rows: slice, matrix: int = number) -> slice:
        start, stop, _ = rows.indices(height)
        base, stride = matrix * total + first, weight.stride
        return slice(base + stride * start, base + stride * (stop - 1) + 1, stride)

    @cache
    def turned() -> NDArray[Any]:
        """Any of its rows takes a read of the whole matrix, so that is kept until the last."""
        return checkpoint.read(source, slice(number, number + 1)).T[..., 0]

    def read(rows: slice) -> NDArray[Any]:
        if by_column:
            values = np.ascontiguousarray(turned()[within(rows, 0)])
            if rows.indices(height)[1] == height:
                turned.cache_clear()
            return values
        if stacked:
            return checkpoint.read(source, slice(number, number + 1))[0, within(rows, 0)]
        return checkpoint.read(source, within(rows))

    if weight.transposed:
        # Groups of codes run along rows, and do not survive a transposition. Only float32 holds their values.
        decoded = StoredTensor(shape, "float32" if stored.format else stored.dtype)
        return View(source, decoded, lambda rows: np.ascontiguousarray(read(slice(None)).T[rows]))
    codes = stored.read_codes
    return View(source, replace(stored, read_codes=codes and (lambda rows: codes(within(rows)))), read)


def _require(checkpoint: Tensors, name: str, shape: tuple[int, ...], any_ones: bool = False) -> StoredTensor:
    """With `any_ones`, dimensions of 1 do not count."""
    if (stored := checkpoint.tensors.get(name)) is None:
        raise CompileError(f"{checkpoint.name} has no tensor {name}, which its config calls for. {_REMEDY}")
    found, wanted = ([extent for extent in each if extent != 1 or not any_ones] for each in (stored.shape, shape))
    if found != wanted:
        raise CompileError(
            f"In {checkpoint.name}, {name} has the shape {list(stored.shape)}, "
            f"but the config calls for {list(shape)}. {_REMEDY}"
        )
    return stored
