"""Measuring how much each column of each matrix matters: its mean squared input over some text.

The text goes through the unquantized model one block at a time, on our own kernels, so little is in memory at
once and any host gets the same figures.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import Checkpoint
from precast.compiler.codegen.jit import host_variant, load_module
from precast.compiler.graph.passes.graph import Graph, graph_pass, graphs, matrix_of
from precast.compiler.graph.passes.pipeline import run_passes
from precast.compiler.graph.tracing import limits, page_layouts, state_layout, trace_block, trace_embedding
from precast.compiler.kernels.cpu.backend import CpuBackend
from precast.compiler.kernels.page_layout import PAGE_TOKENS
from precast.compiler.weights.quantization.encode import Bytes, Floats
from precast.compiler.weights.views import encode_weight, plan_weight
from precast.models.layers import Decoder
from precast.models.ops import Weight
from precast.runtime.bundle.manifest import Tensor
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import CompileError

BUILT_IN_TEXT = Path(__file__).with_name("calibration.txt")
MIN_TOKENS, MAX_TOKENS = 32, 4096
_EXCERPTS, _EXCERPT_CHARACTERS = 8, 8192
_BORROWED_TOKENS = 16
"""An expert counts this many tokens of its layer's average beside its own, which may be few or none."""


def calibration_tokens(tokenizer_json: str, file: Path | None) -> list[int]:
    """Tokenize the built-in text or a file. Of a long file, take excerpts from all through it."""
    file = file or BUILT_IN_TEXT
    try:
        data = file.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise CompileError(f"Cannot read the calibration text {file}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise CompileError(
            f"The calibration text {file} is not UTF-8 at byte {error.start}. Save it as UTF-8."
        ) from None
    tokenizer = Tokenizer(tokenizer_json)
    tokens = tokenizer.encode(text[: _EXCERPTS * _EXCERPT_CHARACTERS])
    if len(tokens) > MAX_TOKENS:
        starts = [number * len(text) // _EXCERPTS for number in range(_EXCERPTS)]
        excerpts = [tokenizer.encode(text[start : start + _EXCERPT_CHARACTERS]) for start in starts]
        tokens = [token for excerpt in excerpts for token in excerpt[: MAX_TOKENS // _EXCERPTS]]
    if len(tokens) < MIN_TOKENS:
        raise CompileError(
            f"The calibration text {file} has {len(tokens)} tokens, and needs at least {MIN_TOKENS}. "
            "A page or two of text like your prompts works well."
        )
    return tokens


def _matrix_inputs(graph: Graph) -> dict[tuple[Any, ...], list[Weight]]:
    """The matrices that read each value. For experts, the value comes with the tokens' choices."""
    readers: dict[tuple[Any, ...], list[Weight]] = {}
    for op in graph.named("linear", "experts"):
        plan = graph.producer(op.inputs[1]) if op.name == "experts" else None
        readers.setdefault((op.inputs[0], *(plan.inputs if plan else ())), []).append(graph.weight(matrix_of(op)))
    return readers


def return_matrix_inputs(graph: Graph) -> None:
    graph.results += [value for values in _matrix_inputs(graph) for value in values]


class _Squares:
    """The squared inputs of one matrix, or of each expert's. Rows are added one at a time, in an order of our own."""

    def __init__(self, weight: Weight) -> None:
        self._sums, self._choices = np.zeros((*weight.shape[:-2], weight.shape[-1])), 0

    def add(self, rows: Floats, choices: NDArray[np.int32] | None = None) -> None:
        columns = self._sums.shape[-1]
        for token, row in enumerate(rows):
            squares = np.square(row, dtype=np.float64)
            if choices is None:
                self._sums += squares
            else:
                slots = squares.reshape(1 if len(row) == columns else choices.shape[1], -1)
                self._sums[choices[token]] += slots[:, :columns]
                self._choices += choices.shape[1]

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self._sums).all())

    def importance(self) -> Floats:
        sums = self._sums + sum(self._sums) * (_BORROWED_TOKENS / self._choices) if self._choices else self._sums
        return np.asarray(sums / np.maximum(sums.max(axis=-1, keepdims=True), 1e-300), np.float32)


def _structure(graph: Graph, tensors: Sequence[Tensor]) -> str:
    """Describe a function without the names of its weights or its place in the cache."""
    ops = [(op.name, op.attributes | {"name": None, "part_of": None, "layer": None}) for op in graph.ops]
    constants = [value.value.numpy().tolist() for op in graph.named("rotations") for value in op.inputs[1:]]
    return json.dumps([ops, constants, [(tensor.shape, repr(tensor.format)) for tensor in tensors]])


@dataclass
class _Runner:
    """Runs traced functions on a checkpoint's own weights. Functions of one structure share their code."""

    model: Decoder
    checkpoint: Checkpoint

    def __post_init__(self) -> None:
        self.layouts = page_layouts(self.model, "f32")
        self._compiled: dict[str, Callable[..., Any]] = {}

    def prepare(self, module: Any) -> Callable[..., Any]:
        ((name, graph),) = graphs(module).items()
        tensors = [plan_weight(weight, self.checkpoint, "none") for weight in graph.weights()]
        structure = _structure(graph, tensors)
        if structure not in self._compiled:
            backend = CpuBackend(tensors, self.layouts, host_variant().instructions)
            lowered = run_passes(graph_pass(return_matrix_inputs)(module), backend)
            self._compiled[structure] = load_module(lowered).function(name)
        weights = list(map(self.pack, graph.weights(), tensors))
        return lambda *arguments: self._compiled[structure](*arguments, weights)

    def pack(self, weight: Weight, tensor: Tensor) -> Bytes:
        """Fill one array in place: a layer's experts can be gigabytes."""
        packed, filled = np.empty(tensor.size, np.uint8), 0
        for piece in encode_weight(weight, self.checkpoint, tensor):
            packed[filled : filled + piece.size] = piece
            filled += piece.size
        return packed

    def step_inputs(self, count: int) -> list[Any]:
        """The arguments of a block for one whole sequence."""
        positions, pages = np.arange(count, dtype=np.int32), -(-count // PAGE_TOKENS)
        table = np.arange(pages, dtype=np.int32)[None]
        caches = [(np.zeros((pages, layout.page_bytes), np.uint8), positions, table) for layout in self.layouts]
        if state := state_layout(self.model):
            caches.append((np.zeros((1, state.slot_bytes), np.uint8), positions[:1], positions[:1]))
        starts = np.array([0, count], np.int32)
        return [positions, starts, starts[1:], *(part for cache in caches for part in cache)]


def measure_importance(model: Decoder, checkpoint: Checkpoint, tokens: Sequence[int]) -> Iterator[tuple[str, Floats]]:
    """Yield the name of each matrix of the blocks, with the importance of its columns, as the text reaches it."""
    runner, bounds = _Runner(model, checkpoint), limits(model)
    ids = np.array([token for token in tokens if token < model.config.vocab_size], np.int32)
    sequences = np.array_split(ids, -(-len(ids) // min(bounds.step_tokens, bounds.context)))
    embed = runner.prepare(trace_embedding(model))
    states = [np.from_dlpack(embed(sequence)).copy() for sequence in sequences]
    del embed
    for block in model.blocks:
        module = trace_block(model, block, runner.layouts)
        run, readers = runner.prepare(module), _matrix_inputs(graphs(module)["block"])
        totals = [_Squares(weights[0]) for weights in readers.values()]
        for state in states:
            results: Iterator[Any] = map(np.from_dlpack, run(state, *runner.step_inputs(len(state))))
            state[...] = next(results)
            for total, values in zip(totals, readers, strict=True):
                total.add(*(next(results) for _ in values))
        del run
        for weights, total in zip(readers.values(), totals, strict=True):
            if not total.finite:
                name = weights[0].name
                raise CompileError(f"The input of {name} is not finite on the calibration text. Check the weights.")
            yield from ((weight.name, total.importance()) for weight in weights)
