"""Packing the adapters that requests choose among, beside weights that they leave as they are."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import HEAD
from precast.compiler.checkpoints.lora import EMBEDDING, Adapter
from precast.compiler.formats import round_up
from precast.compiler.graph.passes.graph import graphs
from precast.compiler.graph.tracing import trace_step
from precast.compiler.kernels.factors import BLOCK, ENTRY
from precast.models.layers.decoder import Decoder
from precast.models.ops import Linear, Weight
from precast.runtime.bundle import manifest
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import ADAPTER_UNIT, ADAPTERS, Tensor, Text
from precast.runtime.chat.tokenizer import Tokenizer

MERGE = "Merge it into the weights with --lora."


class Packed(NamedTuple):
    description: manifest.Adapter
    data: bytes | memoryview


class Base(NamedTuple):
    """The model that adapters are for."""

    name: str
    model: Decoder
    tensors: Sequence[Tensor]
    tokenizer_json: str
    chat_template: str | None
    text: Text


class Pool:
    """The adapters' file, which `kernels/factors.py` describes."""

    def __init__(self, adapters: Sequence[Packed], tensors: Sequence[Tensor]) -> None:
        self.pieces = [bytes(_table_bytes(tensors)), *(each.data for each in adapters)]
        starts = np.cumsum([len(piece) for piece in self.pieces]) // ADAPTER_UNIT
        self.adapters = tuple(
            replace(each.description, start=int(start)) for each, start in zip(adapters, starts, strict=False)
        )
        changed = np.any([np.frombuffer(each.data, ENTRY, len(tensors))["blocks"] for each in adapters], axis=0)
        self.matrices = tuple(tensors[place].name for place in np.flatnonzero(changed).tolist())
        """Those that some adapter changes."""


def held_adapters(contents: Contents) -> Iterator[Packed]:
    for each in contents.manifest.adapters:
        yield Packed(each, contents.files[ADAPTERS][ADAPTER_UNIT * each.start :][: ADAPTER_UNIT * each.size])


def pack_adapters(adapters: Mapping[str, Adapter], base: Base) -> Iterator[tuple[Packed, list[str]]]:
    """Yield each adapter, with notes of what in its files is not followed."""
    step = graphs(trace_step(base.model, "f16"))["step"]
    matrices = list(dict.fromkeys(step.weight(node.matrix) for node in step.calls(Linear)))
    for name, adapter in adapters.items():
        if name == base.name:
            adapter.refuse(f"has the name of its model, {name}. Give it another.")
        data, rank = _pack(adapter, matrices, base)
        template, notes = _read_text(adapter, base)
        description = manifest.Adapter(name, rank, 0, len(data) // ADAPTER_UNIT, template)
        yield Packed(description, data), [f"The adapter {name}: {note}" for note in notes]


def _table_bytes(tensors: Sequence[Tensor]) -> int:
    return round_up(ENTRY.itemsize * len(tensors), ADAPTER_UNIT)


def _pack(adapter: Adapter, matrices: Sequence[Weight], base: Base) -> tuple[bytes, int]:
    """Return an adapter's table and factors, and its largest rank."""
    for name, parts in adapter.parts.items():
        if "magnitude" in parts:
            adapter.refuse(f"uses DoRA, which --adapter cannot apply. {MERGE}")
        if name in (EMBEDDING, HEAD) or "embedding_down" in parts:
            adapter.refuse(f"changes {name}, and --adapter applies only to the layers' matrices. {MERGE}")
        if "whole" in parts or "base" in parts:
            adapter.refuse(f"replaces {name} whole, which --adapter cannot do. {MERGE}")
    places = {tensor.name: place for place, tensor in enumerate(base.tensors)}
    table, data = np.zeros(len(places), ENTRY), bytearray(_table_bytes(base.tensors))
    rows_left: dict[str, int] = {}
    for weight in matrices:
        rows, columns = weight.shape
        # A checkpoint may store several of our matrices as one.
        name, first, total = (weight.name, 0, rows) if weight.name in adapter.parts else weight.part_of or ("", 0, 0)
        if name not in adapter.parts or weight.transposed:
            continue
        adapter.check_factors(name, (total, columns), base.name)
        left, right = adapter.factors(name)
        stride = 1 if name == weight.name else weight.stride
        (down, down_scale), (up, up_scale) = _to_halves(right), _to_halves(left[first::stride][:rows])
        scale = adapter.scales[name] * down_scale * up_scale
        if not (np.isfinite(down).all() and np.isfinite(up).all() and abs(scale) < 1e30):
            adapter.refuse(f"has factors for {name} that are not finite. Its training may have diverged.")
        table[places[weight.name]] = len(data) // ADAPTER_UNIT, -(-len(down) // BLOCK), scale
        data += lay_out(down, up)
        rows_left[name] = rows_left.get(name, total) - rows
    for name in adapter.parts:
        if rows_left.get(name, 1) > 0:
            adapter.refuse(
                f"changes {name}, which {base.name} lacks or does not multiply as one plain matrix, as with experts. "
                f"Use it with {adapter.base_name}, and if this is that model, merge it with --lora."
            )
    data[: table.nbytes] = table.tobytes()
    return bytes(data), max(adapter.file.tensors[parts["down"]].shape[0] for parts in adapter.parts.values())


def _to_halves(values: NDArray[np.float64]) -> tuple[NDArray[np.float16], float]:
    """Return float16 values and their factor: a power of two that keeps small ones clear of the subnormal range."""
    factor = 2.0 ** (math.frexp(np.abs(values).max())[1] - 10)
    with np.errstate(over="ignore"):
        return (values / factor).astype("<f2"), factor


def lay_out(down: NDArray[np.float16], up: NDArray[np.float16]) -> bytes:
    """Return the blocks of one matrix's factors, padded to a whole unit."""
    spare = -len(down) % BLOCK
    down, up = np.pad(down, ((0, spare), (0, 0))), np.pad(up, ((0, -len(up) % BLOCK), (0, spare)))
    ranks = (slice(first, first + BLOCK) for first in range(0, len(down), BLOCK))
    blocks = b"".join(
        down[each].T.tobytes() + up[:, each].reshape(-1, BLOCK, BLOCK).transpose(0, 2, 1).tobytes() for each in ranks
    )
    return blocks + bytes(-len(blocks) % ADAPTER_UNIT)


def _read_text(adapter: Adapter, base: Base) -> tuple[str | None, list[str]]:
    """Return the adapter's chat template if it is not the model's, and notes. All adapters share one tokenizer."""
    saved, text, notes = adapter.read_text(base.tokenizer_json)
    if (
        saved.json != base.tokenizer_json
        and Tokenizer(saved.json).vocabulary() != Tokenizer(base.tokenizer_json).vocabulary()
    ):
        adapter.refuse(f"has other tokens than {base.name}, whose tokenizer all its adapters share. {MERGE}")
    if stops := set(text.stop_tokens) - set(base.text.stop_tokens):
        adapter.refuse(f"ends an answer at token {min(stops)}, and {base.name} does not. {MERGE}")
    if text.sampling_defaults.items() - base.text.sampling_defaults.items() or set(text.suppress_tokens) - set(
        base.text.suppress_tokens
    ):
        notes.append("Its generation_config.json is not followed. Requests have the model's defaults.")
    if adapter.skipped:
        notes.append(f"Its tensors for images are left out, such as {adapter.skipped[0]}.")
    return (None if saved.chat_template == base.chat_template else saved.chat_template), notes
