"""Measuring how much each column of each matrix matters: its mean squared input over some text.

The text goes through the unquantized model one block at a time, on our own kernels, so little is in memory at
once and any host gets the same figures.
"""

import tempfile
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import Checkpoint
from precast.compiler.checkpoints.repository import read_text
from precast.compiler.codegen.jit import load_traced
from precast.compiler.graph.passes.graph import Graph, graph_pass, graphs
from precast.compiler.graph.tracing import cache_groups, limits, trace_block, trace_embedding
from precast.compiler.weights.quantization.encode import Bytes, Floats
from precast.compiler.weights.tensors import encode_rows, encode_tensor, plan_tensor
from precast.models.layers.caches import Group
from precast.models.layers.decoder import Decoder
from precast.models.ops import Embed, Weight
from precast.models.ops import Tensor as Value
from precast.runtime.bundle.manifest import Tensor
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import CompileError

BUILT_IN_TEXT = Path(__file__).with_name("calibration.txt")
MIN_TOKENS, MAX_TOKENS = 32, 4096
_EXCERPTS, _EXCERPT_CHARACTERS = 8, 8192
_BORROWED_TOKENS = 16
"""An expert counts this many tokens of its layer's average beside its own, which may be few or none."""

_Measured = tuple[str, Floats]


def calibration_tokens(tokenizer_json: str, file: Path | None) -> list[int]:
    """Tokenize the built-in text or a file. Of a long file, take excerpts from all through it."""
    file = file or BUILT_IN_TEXT
    try:
        text = read_text(file)
    except OSError as error:
        raise CompileError(f"Cannot read the calibration text {file}: {error.strerror}.") from None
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


def _looked_up(graph: Graph) -> dict[Weight, Value]:
    """The ids that are looked up in each weight that is a `table`."""
    found = {graph.weight(node.inputs[1]): node.inputs[0] for node in graph.calls(Embed)}
    return {weight: ids for weight, ids in found.items() if weight.role == "table"}


def return_matrix_inputs(graph: Graph) -> None:
    graph.results += [value for values in graph.matrix_readers() for value in values]
    graph.results += _looked_up(graph).values()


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


class _Runner:
    """Runs traced functions on a checkpoint's own weights. Functions of one structure share their code."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def prepare(self, module: Any) -> Callable[..., Any]:
        ((name, graph),) = graphs(module).items()
        tensors = [plan_tensor(weight, self.checkpoint, "none") for weight in graph.weights()]
        structure = graph.structure(), *((tensor.shape, tensor.format) for tensor in tensors)
        if structure not in self._compiled:
            self._compiled[structure] = load_traced(graph_pass(return_matrix_inputs)(module), tensors).function(name)
        weights, tables = list(map(self.pack, graph.weights(), tensors)), list(_looked_up(graph))

        def run(*arguments: Any) -> Any:
            if tables:
                # A first run tells which rows to pack. It leaves nothing behind that the second reads.
                returned = list(self._compiled[structure](*arguments, weights))
                for table, ids in zip(tables, returned[-len(tables) :], strict=True):
                    at = graph.weights().index(table)
                    encode_rows(table, self.checkpoint, tensors[at], np.from_dlpack(ids), weights[at])
            return self._compiled[structure](*arguments, weights)

        return run

    def pack(self, weight: Weight, tensor: Tensor) -> Bytes:
        """Fill one array in place: a layer's experts can be gigabytes. So can a table, of which little is read."""
        if weight.role in ("vocabulary", "table"):
            with tempfile.TemporaryFile() as file:
                packed = np.asarray(np.memmap(file, np.uint8, "w+", shape=tensor.size))
        else:
            packed = np.empty(tensor.size, np.uint8)
        filled = 0
        for piece in () if weight.role == "table" else encode_tensor(weight, self.checkpoint, tensor):
            packed[filled : filled + piece.size] = piece
            filled += piece.size
        return packed

    def measure(self, module: Any, calls: Sequence[Sequence[Any]]) -> Generator[_Measured, None, list[list[Floats]]]:
        """Run a function on each list of arguments. Yield what its matrices read, and return its own results."""
        run, (graph,) = self.prepare(module), graphs(module).values()
        readers, outputs = graph.matrix_readers(), []
        totals = [_Squares(weights[0]) for weights in readers.values()]
        for arguments in calls:
            returned = run(*arguments)
            results: Iterator[Any] = map(np.from_dlpack, returned if readers or graph.results[1:] else [returned])
            outputs.append([next(results).copy() for _ in graph.results])
            for total, values in zip(totals, readers, strict=True):
                total.add(*(next(results) for _ in values))
        del run
        for weights, total in zip(readers.values(), totals, strict=True):
            if not total.finite:
                name = weights[0].name
                raise CompileError(f"The input of {name} is not finite on the calibration text. Check the weights.")
            yield from ((weight.name, total.importance()) for weight in weights)
        return outputs


def _step_inputs(model: Decoder, count: int, pools: dict[Group, Bytes]) -> list[Any]:
    """The arguments of a block for one whole sequence. Pools that it lacks are added to `pools`, empty."""
    positions, starts = np.arange(count, dtype=np.int32), np.array([0, count], np.int32)
    inputs: list[Any] = [positions, starts, starts[1:]]
    for declared, group in zip(model.groups, cache_groups(model, "f32"), strict=True):
        pages = 1 if group.kind == "recurrent" else -(-count // group.page_tokens)
        indices = (starts[:1], starts[:1]) if group.kind == "recurrent" else (positions, positions[None, :pages])
        inputs += [pools.setdefault(declared, np.zeros((pages, group.page_bytes), np.uint8)), *indices]
    return inputs


def measure_importance(model: Decoder, checkpoint: Checkpoint, tokens: Sequence[int]) -> Iterator[_Measured]:
    """Yield the name of each matrix but the head, with the importance of its columns, as the text reaches it."""
    runner, bounds = _Runner(checkpoint), limits(model)
    ids = np.array([token for token in tokens if token < model.config.vocab_size], np.int32)
    sequences = np.array_split(ids, -(-len(ids) // min(bounds.step_tokens, bounds.context)))
    embedded = yield from runner.measure(trace_embedding(model), [[sequence] for sequence in sequences])
    states = [each[:1] for each in embedded]
    # Each block is a model of its own, with pools of only its own caches. One is kept while a later block shares it.
    stages = [replace(model, blocks=[block]) for block in model.blocks]
    pools: list[dict[Group, Bytes]] = [{} for _ in sequences]
    for layer, stage in enumerate(stages):
        for state, (_, *inputs) in zip(states, embedded, strict=True):
            state += [np.split(each, len(stages), axis=1)[layer].copy() for each in inputs]
        calls = [[*state, *_step_inputs(stage, len(state[0]), own)] for state, own in zip(states, pools, strict=True)]
        module = trace_block(stage, [each.shape[1] for each in states[0]], "f32")
        states = yield from runner.measure(module, calls)
        shared = {group for later in stages[layer + 1 :] for group in later.groups}
        pools = [{group: pool for group, pool in own.items() if group in shared} for own in pools]
