"""A file's tensors under the names that transformers gives them, with the converter's rearrangements undone.

The model says which weights there are and their shapes, and its family's GGUF form says what the file calls each.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import StoredTensor
from precast.compiler.checkpoints.gguf import blocks
from precast.compiler.checkpoints.gguf.file import FLOAT_TYPES, Entry
from precast.compiler.checkpoints.gguf.metadata import REMEDY, Metadata
from precast.models.gguf import GGUFForm, Vector
from precast.models.ops import Weight

_BLOCK = re.compile(r"blk\.(\d+)\.", re.ASCII)


@dataclass(frozen=True)
class View:
    """One tensor of the original checkpoint: a run of an entry's rows, or of its values if it is a vector."""

    entry: Entry
    shape: tuple[int, ...]
    first: int
    permuted_head: int
    """The size of the heads whose two halves the converter has interleaved, or 0."""
    restore: Callable[[NDArray[Any]], NDArray[Any]]
    """Gives the original values from the decoded ones."""

    @property
    def stored(self) -> StoredTensor:
        kind = "F32" if len(self.shape) == 1 else self.entry.type.name
        if kind in FLOAT_TYPES:
            return StoredTensor(self.shape, FLOAT_TYPES[kind].name)
        codes = (lambda rows: blocks.split_blocks(self._blocks(rows), kind)) if kind in blocks.EXACT_FORMATS else None
        return StoredTensor(self.shape, kind, blocks.nearest_format(kind), codes)

    @property
    def size(self) -> int:
        return self.shape[0] * (4 if len(self.shape) == 1 else self.entry.row_bytes)

    def read(self, rows: slice) -> NDArray[Any]:
        if len(self.shape) == 1:
            return self.restore(self.entry.vector()[self._places(rows)])
        return self.restore(self.entry.decode(self._blocks(rows)))

    def _blocks(self, rows: slice) -> NDArray[np.uint8]:
        places = self._places(rows)
        first, last = (int(places.min()), int(places.max())) if len(places) else (0, -1)
        return self.entry.read(first, last + 1 - first)[places - first]

    def _places(self, rows: slice) -> NDArray[np.intp]:
        places = np.arange(*rows.indices(self.shape[0]))
        if size := self.permuted_head:
            half, pair = np.divmod(places % size, size // 2)
            places = places // size * size + 2 * pair + half
        return self.first + places


class Entries:
    """A file's tensors by their own names. One that is missing, misshapen or left over is refused."""

    def __init__(self, entries: Mapping[str, Entry], metadata: Metadata) -> None:
        self._entries, self._metadata = entries, metadata
        self._blocks = {name: int(found[1]) for name in entries if (found := _BLOCK.match(name))}
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def take(self, name: str, *shape: int) -> Entry:
        """Dimensions of 1 do not count: the converter writes them, and llama-quantize does not."""
        entry = self._entry(name)
        found, wanted = ([extent for extent in each if extent > 1] for each in (entry.shape, shape))
        # The converter gives a norm of groups a row for each.
        if len(shape) == 1 and math.prod(found) == shape[0]:
            found = wanted
        if found != wanted or (len(shape) > 1 and entry.shape[-1] != shape[-1]):
            self._metadata.refuse_file(
                f"has a {name} of the shape {list(entry.shape)}, but its header calls for {list(shape)}. {REMEDY}"
            )
        self._taken.add(name)
        return entry

    def pass_over(self, name: str) -> None:
        self._taken.add(name)

    def rows(self, name: str) -> int:
        return self._entry(name).shape[0]

    def vector(self, name: str, size: int) -> Vector:
        return self.take(name, size).vector()

    def scales(self, name: str, count: int) -> list[float]:
        """NVFP4 has a factor for each whole matrix, beside one for its inputs that only 4-bit arithmetic needs."""
        stem = name.removesuffix(".weight")
        if self._entries[name].type.name != "NVFP4" or f"{stem}.scale" not in self:
            return [1.0] * count
        self._taken.add(f"{stem}.input_scale")
        return list(self.vector(f"{stem}.scale", count).tolist())

    def require_layers(self, form: GGUFForm) -> None:
        """This comes before the model is built, and keeps a header from claiming any number of layers."""
        held = set(self._blocks.values())
        if form.layers < form.blocks and (form.layers < 1 or 0 not in held):
            self._metadata.refuse_file(
                "holds only layers for multi-token prediction. Give the other GGUF file that came with it."
            )
        if (missing := next((layer for layer in range(form.layers) if layer not in held), None)) is not None:
            self._metadata.refuse_file(f"has no tensors for blk.{missing}, which its header calls for. {REMEDY}")

    def require_all_taken(self, form: GGUFForm) -> None:
        # Leaving one out would give a model that runs, and answers differently.
        for name in self._entries:
            if (
                name not in self._taken
                and not form.is_spare(name)
                and not form.layers <= self._blocks.get(name, 0) < form.blocks
            ):
                self._metadata.refuse_file(
                    f"has the tensor {name!r}, which is no part of the {form.architecture} architecture "
                    "as precast knows it. Choose another model."
                )

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            self._metadata.refuse_file(f"has no tensor {name}, which its architecture calls for. {REMEDY}")
        return self._entries[name]


def find_views(weights: Sequence[Weight], form: GGUFForm, entries: Entries) -> dict[str, View]:
    """Return a view of each tensor that a checkpoint of these weights has."""
    weights = [_as_stored(weight, form, entries) for weight in weights]
    wanted = {_file_name(weight.name, form) or weight.name: weight for weight in weights}
    views = {name: view for own in wanted for name, view in _views(own, wanted, form, entries)}
    entries.require_all_taken(form)
    return views


def _file_name(name: str, form: GGUFForm) -> str | None:
    """A file stacks the matrices of all experts, or of all heads, in one tensor."""
    return form.tensor_name(name.replace(".*", ""))


def _as_stored(weight: Weight, form: GGUFForm, entries: Entries) -> Weight:
    """Return the weight, or the matrix that it is part of where the file has that in its place."""
    own = _file_name(weight.name, form)
    if weight.part_of and not (own and own in entries):
        whole, _, rows = weight.part_of
        if own is None or (_file_name(whole, form) or own) in entries:
            columns = weight.shape[-2 if weight.transposed else -1]
            return Weight(whole, (math.prod(weight.shape[:-2]) * rows, columns), weight.role)
    return weight


def _views(own: str, wanted: Mapping[str, Weight], form: GGUFForm, entries: Entries) -> Iterator[tuple[str, View]]:
    weight = wanted[own]
    shape = (weight.shape[0] // weight.taps, weight.taps) if weight.taps else weight.shape
    if weight.runs:
        shape = weight.runs, weight.shape[0] // weight.runs
    stack, shape = shape[:-2], shape[-2:]
    # The first files of Mixtral had a tensor for each expert.
    if stack and own not in entries and own.replace("_exps.", ".0.") in entries:
        for number in range(stack[0]):
            entry = entries.take(own.replace("_exps.", f".{number}."), *shape)
            yield weight.name.replace("*", str(number)), View(entry, shape, 0, 0, partial(_scaled, 1.0))
        return
    name, parts = _fused(own, wanted, form, entries)
    heights = [shape[0] if part == own else wanted[part].shape[len(stack)] for part in parts]
    entry, first = entries.take(name, *stack, sum(heights), *shape[1:]), sum(heights[: parts.index(own)])
    permuted = form.head_size if form.permutes_heads and re.search(r"\.attn_[qk]\.", own) else 0
    if len(shape) == 1:
        yield weight.name, View(entry, shape, first, permuted, partial(_restored, form, weight))
        return
    for number, scale in enumerate(entries.scales(name, math.prod(stack))):
        view = View(entry, shape, number * sum(heights) + first, permuted, partial(_scaled, scale))
        yield weight.name.replace("*", str(number)), view


def _fused(own: str, wanted: Mapping[str, Weight], form: GGUFForm, entries: Entries) -> tuple[str, list[str]]:
    """Return the file's tensor that holds one, and all those that it holds."""
    for whole, stems in form.fused.items():
        for stem in (stem for stem in stems if f".{stem}." in own):
            name, *parts = (own.replace(stem, other) for other in (whole, *stems))
            if name in entries and all(part in wanted for part in parts):
                return name, parts
    return own, [own]


def _scaled(scale: float, values: NDArray[Any]) -> NDArray[Any]:
    return values if scale == 1 else values * np.float32(scale)


def _restored(form: GGUFForm, weight: Weight, values: Vector) -> Vector:
    # The converter has added the offset already.
    return form.restore(weight.name, values) + np.float32(0 - weight.offset)
