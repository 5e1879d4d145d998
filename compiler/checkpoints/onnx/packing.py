"""Running a graph, which was exported for one sequence, on many that lie end to end.

That is right where all but attention treats each token alone, as in BERT and RoBERTa. What such a graph works out
beside its weights, the masks and the numbers that it looks up, is evaluated on samples to see what it stands for.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx
from tvm import relax

from precast.compiler.checkpoints.onnx import frontend
from precast.compiler.checkpoints.onnx.frontend import Imported, shape_of
from precast.compiler.checkpoints.onnx.lower import row_wise
from precast.compiler.checkpoints.onnx.patterns import Attention, Lookup, Match, Patterns
from precast.compiler.checkpoints.onnx.sizes import Known, run_node
from precast.models import ops
from precast.models.ops import Tensor, Weight
from precast.runtime.bundle.manifest import TextEncoder

_LONGEST_SAMPLE = 2048
_PADDING_IDS = range(4)

Inputs = tuple[Tensor, Tensor, Tensor]
"""The tokens, their types and the starts."""
Emit = Callable[..., Tensor]
"""Takes the `Inputs`, and then the rows of the values that a step reads."""


class _UnpackableError(Exception):
    pass


def packed_forward(model: onnx.ModelProto, imported: Imported, encoder: TextEncoder) -> Callable[..., Tensor] | None:
    """Return what `trace_encoder` takes, or None for a graph that must run one sequence at a time."""
    patterns = Patterns(imported)
    planner, needed = _Planner(model, imported, encoder), {patterns.result}
    steps: list[tuple[Tensor, Emit, list[Tensor]]] = []
    try:
        for variable, match in reversed(patterns.cover()[0].items()):
            if variable in needed:
                emit, reads = planner.plan(variable, match, patterns.values[variable])
                steps.insert(0, (variable, emit, reads))
                needed = needed - {variable} | set(reads)
    except _UnpackableError:
        return None

    def forward(tokens: Tensor, types: Tensor, starts: Tensor, firsts: Tensor) -> Tensor:
        rows: dict[Tensor, Tensor] = {}
        for variable, emit, reads in steps:
            rows[variable] = emit((tokens, types, starts), *(rows[each] for each in reads))
        pooled = ops.pool(rows[patterns.result], starts, firsts, encoder.pooling)
        return ops.normalize(pooled) if encoder.normalize else pooled

    # What is still needed is a constant or a weight, where a step wanted rows.
    return None if needed else forward


class _Planner:
    def __init__(self, model: onnx.ModelProto, imported: Imported, encoder: TextEncoder) -> None:
        self.imported, self.sizes, self.encoder = imported, imported.sizes, encoder
        self.shapes = {name: tuple(shape_of(parameter)) for parameter, name in imported.weights.items()}
        self.names = {value: name for name, value in imported.values.items() if isinstance(value, relax.Var)}
        ids = np.random.default_rng(0).integers(0, encoder.vocab_size, min(self.sizes.context, _LONGEST_SAMPLE))
        ids[1::3], ids[0] = np.resize(_PADDING_IDS, len(ids[1::3])), encoder.vocab_size - 1
        self.samples = [_Sample(model, imported, ids[:length]) for length in (3, len(ids))]

    def plan(self, variable: Tensor, match: Match | None, value: Any) -> tuple[Emit, list[Tensor]]:
        """Return a way to make a value's rows, and the values that this reads."""
        shape = shape_of(variable) if isinstance(variable.ty, relax.TensorType) else []
        count, *widths = [extent for extent in shape if not self.sizes.equal([extent], [1])] or [0]
        _require(self.sizes.equal([count], [self.sizes.tokens]) and all(isinstance(each, int) for each in widths))
        if isinstance(match, Attention):
            return self.attend(match, *shape[2:]), match.inputs[:3]
        if match:
            _require(len(widths) == 1 and isinstance(shape[-1], int) and shape[-1] == widths[0])
            if isinstance(match, Lookup):
                return self.look_up(match), []
            return lambda _, *rows: row_wise(match, rows, self.shapes), match.inputs
        name = getattr(getattr(value, "op", None), "name", None)
        if name == "relax.add" and all(self.sizes.equal(shape_of(each), shape) for each in value.args):
            return lambda _, first, second: ops.add(first, second), list(value.args)
        is_cast = name == "relax.astype" and value.args[0].ty.dtype == variable.ty.dtype
        _require(is_cast or name == "relax.reshape" or isinstance(value, relax.Var))
        return lambda _, rows: rows, [value.args[0] if name else value]

    def attend(self, match: Attention, *sizes: int) -> Emit:
        _require(match.by_token and all(axes == sorted(axes) for axes in match.axes))
        for term in match.inputs[3:]:
            _require(
                all(not each.reads_ids(self.name(term)) and not each[self.name(term)].any() for each in self.samples)
            )
        op = ops.CachelessAttention(sizes[0], sizes[0], sizes[1], match.scale)
        return lambda inputs, *rows: op([*rows, inputs[2]], rows[0].ty)

    def look_up(self, match: Lookup) -> Emit:
        table, name = Weight(match.table, self.shapes[match.table], "vocabulary"), self.name(match.inputs[0])
        context, reads_ids = self.sizes.context, self.samples[0].reads_ids(name)

        def fits(expected: Callable[[Known], Known], rows: int) -> bool:
            found = (np.array_equal(each[name].ravel(), expected(each.ids)) for each in self.samples)
            return rows <= table.shape[0] and all(found)

        if fits(lambda ids: ids, self.encoder.vocab_size):
            return lambda inputs: ops.embed(inputs[0], table)
        if not reads_ids and fits(np.zeros_like, 1):
            return lambda inputs: ops.embed(inputs[1], table)
        paddings = _PADDING_IDS if reads_ids else [None]
        for padding in paddings:
            if fits(partial(_positions, padding), context + (0 if padding is None else padding + 1)):
                return partial(_embed_positions, table, padding)
        raise _UnpackableError

    def name(self, value: Tensor) -> str:
        _require(value in self.names)
        return self.names[value]


def _positions(padding: int | None, ids: Known) -> Known:
    return np.arange(len(ids)) if padding is None else np.cumsum(ids != padding) * (ids != padding) + padding


def _embed_positions(table: Weight, padding: int | None, inputs: Inputs) -> Tensor:
    return ops.embed(ops.number_tokens(inputs[0], inputs[2], padding), table)


class _Sample:
    """The values, by name, that a graph computes for some ids without its weights."""

    def __init__(self, model: onnx.ModelProto, imported: Imported, ids: Known) -> None:
        self.ids, self._imported = ids, imported
        self._nodes: Mapping[str, onnx.NodeProto] = {name: node for node in model.graph.node for name in node.output}
        given = {frontend.TOKEN_IDS: ids, frontend.POSITIONS: np.arange(len(ids))}
        given |= {name: np.full_like(ids, value) for name, value in frontend.FILLED_INPUTS.items()}
        types = {each.name: each.type.tensor_type.elem_type for each in model.graph.input if each.name in given}
        self._values = {
            name: given[name][None].astype(onnx.helper.tensor_dtype_to_np_dtype(types[name])) for name in types
        }
        self._from_ids = {frontend.TOKEN_IDS}

    def reads_ids(self, name: str) -> bool:
        _ = self[name]
        return name in self._from_ids

    def __getitem__(self, name: str) -> Known:
        if name in self._values:
            return self._values[name]
        if isinstance(known := self._imported.values[name], np.ndarray):
            return self._imported.sizes.at_length(known, len(self.ids))
        # A weight is an input of the graph, and so has no node.
        _require(name in self._nodes)
        node = self._nodes[name]
        inputs = [self[each] if each else None for each in node.input]
        try:
            self._values.update(zip(node.output, run_node(node, inputs, self._imported.opset), strict=False))
        except Exception:  # The reference evaluator raises every kind.
            raise _UnpackableError from None
        # RoBERTa gathers its token types from zeros, where no index matters.
        gathers_zeros = node.op_type.startswith("Gather") and not self[node.input[0]].any()
        if self._from_ids.intersection(node.input[:1] if gathers_zeros else node.input):
            self._from_ids.update(node.output)
        return self._values[name]


def _require(condition: bool) -> None:
    if not condition:
        raise _UnpackableError
