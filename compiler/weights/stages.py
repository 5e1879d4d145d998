"""Running text through an unquantized model a stage at a time: its embedding, each block, and its head.

Little is in memory at once, and the kernels are our own, so any host gets the same figures.
"""

import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import Checkpoint
from precast.compiler.codegen.jit import load_traced
from precast.compiler.disk import require_temporary_room
from precast.compiler.formats import ROW_MULTIPLE
from precast.compiler.graph.passes.graph import Graph, graph_pass, graphs
from precast.compiler.graph.tracing import cache_groups, limits, trace_block, trace_embedding, trace_prediction
from precast.compiler.weights.quantization.encode import Bytes, Floats
from precast.compiler.weights.tensors import Encoder, encode_rows, encode_tensor
from precast.models.layers.caches import Group
from precast.models.layers.decoder import Decoder
from precast.models.ops import Embed, Weight, width_of
from precast.models.ops import Tensor as Value
from precast.runtime.bundle.manifest import Tensor
from precast.runtime.errors import CompileError

_BORROWED_TOKENS = 16
"""An expert counts this many tokens of its layer's average beside its own, which may be few or none."""


@dataclass(frozen=True)
class State:
    """One sequence, between two stages."""

    values: list[NDArray[Any]]
    """Its ids at first. Then its hidden states and any inputs of the layers, and at last its logprobs and their exp."""
    pools: dict[Group, Bytes] = field(default_factory=dict)
    """The caches that later blocks share."""


def first_states(model: Decoder, tokens: Sequence[int], opening: int = 0) -> list[State]:
    """Cut a text into sequences that each fit one step, and begin with the text's first `opening` tokens."""
    ids, bounds = np.array([token for token in tokens if token < model.config.vocab_size], np.int32), limits(model)
    count = -(-(len(ids) - opening) // (min(bounds.step_tokens, bounds.context) - opening))
    return [State([np.concatenate([ids[:opening], each])]) for each in np.array_split(ids[opening:], count)]


class Inputs:
    """What the matrices that share an input have read. A plain matrix counts as one expert that every token chose."""

    def __init__(self, matrix: Weight, rows: Floats, choices: NDArray[np.int32] | None = None) -> None:
        self._choices = np.zeros((len(rows), 1), np.int32) if choices is None else choices
        self._shape, self._columns = matrix.shape[:-2], matrix.shape[-1]
        self._slots = rows.reshape(len(rows), 1 if rows.shape[1] == self._columns else self._choices.shape[1], -1)
        if not np.isfinite(rows).all():
            raise CompileError(f"The input of {matrix.name} is not finite on the calibration text. Check the weights.")

    def rows(self, expert: int) -> Floats:
        if not self._shape:
            return self._slots[:, 0]
        tokens, slots = np.nonzero(self._choices == expert)
        return self._slots[tokens, slots % self._slots.shape[1], : self._columns]

    @cached_property
    def squares(self) -> tuple[NDArray[np.float64], NDArray[Any]]:
        """For each expert, the sum of each column's squares and the count of its rows. They are added one at a time."""
        sums, counts = np.zeros((*(self._shape or (1,)), self._columns)), np.zeros(self._shape or 1)
        for expert, total in enumerate(sums):
            for row in self.rows(expert):
                total += np.square(row, dtype=np.float64)
                counts[expert] += 1
        if not self._shape:
            return sums, counts
        return sums + sum(sums) * (_BORROWED_TOKENS / self._choices.size), counts + _BORROWED_TOKENS


class Packed(NamedTuple):
    """A weight as a stage reads it. Of a table, rows are only filled in as they are looked up."""

    data: Bytes
    encoder: Encoder | None


def _looked_up(graph: Graph) -> dict[Weight, Value]:
    """The ids that are looked up in each weight that is a `table`."""
    found = {graph.weight(node.inputs[1]): node.inputs[0] for node in graph.calls(Embed)}
    return {weight: ids for weight, ids in found.items() if weight.role == "table"}


def return_matrix_inputs(graph: Graph) -> None:
    graph.results += [value for values in graph.matrix_readers() for value in values]
    graph.results += _looked_up(graph).values()


class Stage:
    """One traced function, on a checkpoint's own weights."""

    def __init__(self, walk: "Walk", module: Any) -> None:
        self._walk, self._module = walk, module
        ((self._name, self.graph),) = graphs(module).items()
        self.tensors = {weight: walk.plan(weight) for weight in self.graph.weights()}
        self._readers, self._tables = self.graph.matrix_readers(), list(_looked_up(self.graph))

    def pack(self, weight: Weight, encoder: Encoder | None = None) -> Packed:
        """Fill one array in place: a layer's experts can be gigabytes. So can a table, of which little is read."""
        tensor = self.tensors[weight]
        if weight.role in ("vocabulary", "table"):
            # A write to a mapped file that finds the disk full is a signal, not an error.
            require_temporary_room(tensor.size if weight.role == "vocabulary" else 0)
            with tempfile.TemporaryFile() as file:
                packed = np.asarray(np.memmap(file, np.uint8, "w+", shape=tensor.size))
        else:
            packed = np.empty(tensor.size, np.uint8)
        filled = 0
        for piece in () if weight.role == "table" else encode_tensor(weight, self._walk.checkpoint, tensor, encoder):
            packed[filled : filled + piece.size] = piece
            filled += piece.size
        return Packed(packed, encoder)

    def run(self, state: State, replaced: Mapping[Weight, Packed] | None = None) -> State:
        return self._call(state, self._weights | dict(replaced or {}))[0]

    def measure(self, states: Sequence[State]) -> tuple[list[State], dict[tuple[Weight, ...], Inputs]]:
        """Run some sequences, and return what each set of matrices read too."""
        after, seen = [], []
        for state in states:
            result, values = self._call(state, self._weights)
            after.append(self._keep(result))
            seen.append([each.copy() for each in values])
        joined = map(np.concatenate, zip(*seen, strict=True))
        return after, {
            tuple(weights): Inputs(weights[0], *(next(joined) for _ in values))
            for values, weights in self._readers.items()
        }

    @cached_property
    def _weights(self) -> dict[Weight, Packed]:
        return {weight: self.pack(weight) for weight in self.tensors}

    @cached_property
    def _function(self) -> Callable[..., Any]:
        """Stages of one structure share their code."""
        tensors, compiled = list(self.tensors.values()), self._walk.compiled
        structure = self.graph.structure(), *((tensor.shape, tensor.format) for tensor in tensors)
        if structure not in compiled:
            module = graph_pass(return_matrix_inputs)(self._module)
            compiled[structure] = load_traced(module, tensors).function(self._name)
        return compiled[structure]

    def _call(self, state: State, weights: Mapping[Weight, Packed]) -> tuple[State, list[NDArray[Any]]]:
        """Return the next state, and the inputs of the matrices, which the next call overwrites."""
        arguments, pools = self._arguments(state)
        arguments.append([each.data for each in weights.values()])
        if self._tables:
            # A first run tells which rows to pack. It leaves nothing behind that the second reads.
            for table, ids in zip(self._tables, list(self._function(*arguments))[-len(self._tables) :], strict=True):
                (data, encoder), tensor, rows = weights[table], self.tensors[table], np.from_dlpack(ids)
                require_temporary_room(min(rows.size * ROW_MULTIPLE * tensor.size // tensor.shape[0], tensor.size))
                encode_rows(table, self._walk.checkpoint, tensor, encoder, rows, data)
        returned, own = self._function(*arguments), len(self.graph.results)
        values = [np.from_dlpack(each) for each in (returned if self._readers or own > 1 else [returned])]
        return self._next(state, [each.copy() for each in values[:own]], pools), values[own:]

    def _arguments(self, state: State) -> tuple[list[Any], dict[Group, Bytes]]:
        return state.values[:1], {}

    def _next(self, state: State, results: list[NDArray[Any]], pools: dict[Group, Bytes]) -> State:
        return State(results)

    def _keep(self, state: State) -> State:
        return state


class Head(Stage):
    def _keep(self, state: State) -> State:
        """A text's logprobs are too large to hold for nothing."""
        return State([])


class Block(Stage):
    """Each is a model of its own, with pools of only its own caches."""

    def __init__(self, walk: "Walk", layer: int, widths: Sequence[int]) -> None:
        model = walk.model
        self._layer, self._alone = layer, replace(model, blocks=[model.blocks[layer]])
        later = (replace(model, blocks=[block]) for block in model.blocks[layer + 1 :])
        self._shared = {group for each in later for group in each.groups}
        super().__init__(walk, trace_block(self._alone, widths, "f32"))

    def _arguments(self, state: State) -> tuple[list[Any], dict[Group, Bytes]]:
        (hidden, *inputs), layers = state.values, len(self._walk.model.blocks)
        positions, starts = np.arange(len(hidden), dtype=np.int32), np.array([0, len(hidden)], np.int32)
        arguments = [hidden, *(np.split(each, layers, axis=1)[self._layer].copy() for each in inputs)]
        arguments += [positions, starts, starts[1:]]
        pools = dict(state.pools)
        for declared, group in zip(self._alone.groups, cache_groups(self._alone, "f32"), strict=True):
            pages = 1 if group.kind == "recurrent" else -(-len(hidden) // group.page_tokens)
            indices = (starts[:1], starts[:1]) if group.kind == "recurrent" else (positions, positions[None, :pages])
            arguments += [pools.setdefault(declared, np.zeros((pages, group.page_bytes), np.uint8)), *indices]
        return arguments, pools

    def _next(self, state: State, results: list[NDArray[Any]], pools: dict[Group, Bytes]) -> State:
        return State(results + state.values[1:], {each: pool for each, pool in pools.items() if each in self._shared})


@dataclass(frozen=True)
class Walk:
    """A model's stages, with each weight in the format that `plan` gives it. A stage packs them when it first runs."""

    model: Decoder
    checkpoint: Checkpoint
    plan: Callable[[Weight], Tensor]
    compiled: dict[Hashable, Callable[..., Any]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Stage]:
        yield (stage := Stage(self, trace_embedding(self.model)))
        inputs = [width_of(each) // len(self.model.blocks) for each in stage.graph.results[1:]]
        for layer in range(len(self.model.blocks)):
            yield (stage := Block(self, layer, [width_of(stage.graph.results[0]), *inputs]))
        yield Head(self, trace_prediction(self.model, width_of(stage.graph.results[0])))
