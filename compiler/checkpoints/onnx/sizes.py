"""The arithmetic that an exported graph does on shapes, worked out at compile time.

An exporter spells each reshape as a small program over `Shape`, and TVM's front end follows only the plainest of
those. With one sequence to a call, each such value is a number or an expression of the count of tokens.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator
from tvm import sym, tirx

Size: TypeAlias = Any
"""A Python integer, or a TIR expression of the count of tokens."""

Known = NDArray[Any]
"""A tensor's values. Where some depend on the count of tokens, its dtype is `object` and it holds sizes."""

_MOVES = {"Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": tirx.truncdiv}


def is_symbolic(value: Known | None) -> bool:
    return value is not None and value.dtype == object


class Sizes:
    def __init__(self, context: int) -> None:
        self.context = context
        self.tokens = tirx.Var("tokens", "int64")
        self._analyzer = sym.Analyzer()
        self._analyzer.update(self.tokens, sym.ConstIntBound(1, context))

    def simplify(self, size: Size) -> Size:
        if not isinstance(size, int | np.integer):
            size = self._analyzer.simplify(size)
        return int(size) if isinstance(size, int | np.integer | tirx.IntImm) else size

    def holds(self, condition: Any) -> bool:
        """Whether something is true at every length."""
        return condition if isinstance(condition, bool) else bool(self._analyzer.can_prove(condition))

    def equal(self, first: Sequence[Size], second: Sequence[Size]) -> bool:
        differences = (self.simplify(one - other) for one, other in zip(first, second, strict=True))
        return len(first) == len(second) and all(isinstance(each, int) and each == 0 for each in differences)

    def array(self, sizes: Sequence[Size], shape: Sequence[int] = (-1,)) -> Known:
        values = np.empty(len(sizes), object)
        for place, size in enumerate(sizes):
            values[place] = self.simplify(size)
        return (values.astype(np.int64) if all(isinstance(each, int) for each in values) else values).reshape(shape)

    def at_length(self, value: Known, tokens: int) -> Known:
        if not is_symbolic(value):
            return value
        analyzer = sym.Analyzer()
        analyzer.bind(self.tokens, tirx.const(tokens, "int64"))
        sizes = [size if isinstance(size, int) else int(analyzer.simplify(size)) for size in value.ravel()]
        return np.reshape(sizes, value.shape)

    def evaluate(self, node: onnx.NodeProto, inputs: Sequence[Known | None], opset: int) -> list[Known] | None:
        """Return a node's outputs, or None if they must be left to run time."""
        if not any(map(is_symbolic, inputs)):
            return run_node(node, inputs, opset)
        given = [value for value in inputs if value is not None]
        result: Known | None = None
        match node.op_type:
            case name if name in _MOVES:
                result = self._move(node, inputs, opset)
            case _ if any(value.dtype.kind == "f" for value in given):
                pass
            case name if name in _ARITHMETIC:
                result = self._each(_ARITHMETIC[name], given)
            case "Cast" if node.attribute[0].i in (onnx.TensorProto.INT32, onnx.TensorProto.INT64):
                result = given[0]
            case "Where":
                result = self._each(lambda condition, chosen, otherwise: chosen if condition else otherwise, given)
            case "Equal":
                distances = self._each(operator.sub, given)
                listed = distances.ravel().tolist()
                if all(isinstance(each, int) or self.holds(each > 0) or self.holds(each < 0) for each in listed):
                    result = np.reshape([isinstance(each, int) and each == 0 for each in listed], distances.shape)
        return None if result is None else [result]

    def _each(self, function: Callable[..., Size], inputs: Sequence[Known]) -> Known:
        arrays = np.broadcast_arrays(*inputs)
        return self.array(list(map(function, *(array.ravel().tolist() for array in arrays))), arrays[0].shape)

    def _move(self, node: onnx.NodeProto, inputs: Sequence[Known | None], opset: int) -> Known | None:
        """Run an operator that only moves values, on numbers that stand for them."""
        moved = len(inputs) if node.op_type == "Concat" else 1
        if any(map(is_symbolic, inputs[moved:])):
            return None
        sizes: list[Size] = []
        numbered = []
        for value in inputs[:moved]:
            assert value is not None
            numbered.append(np.arange(len(sizes), len(sizes) + value.size).reshape(value.shape))
            sizes += value.ravel().tolist()
        (numbers,) = run_node(node, [*numbered, *inputs[moved:]], opset)
        return self.array([sizes[number] for number in numbers.ravel()], numbers.shape)


def run_node(node: onnx.NodeProto, inputs: Sequence[Known | None], opset: int) -> list[Known]:
    feeds = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    # A lone node would be run by the rules of the newest opset.
    function = onnx.helper.make_function(
        "", "", list(feeds), node.output, [node], [onnx.helper.make_opsetid("", opset)]
    )
    return [np.asarray(output) for output in ReferenceEvaluator(function).run(None, feeds, attributes={})]
