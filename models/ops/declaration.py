"""What an op is, and how a call to one is written in Relax."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import msgspec
import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax

Tensor: TypeAlias = Any
"""A Relax expression."""

_PREFIX = "precast."
DECLARED: dict[str, type["Op"]] = {}


@dataclass(frozen=True)
class Weight:
    """A tensor of the checkpoint. A `vocabulary` matrix has a row for each token.

    A shape of three is a matrix for each expert or head, whose number stands for the `*` in the name. A `router` is
    any small matrix that steers others, and is never quantized. A `table` is too large for memory, and only the rows
    that are looked up are read. A checkpoint may store it in shards, each below the last.
    """

    name: str
    shape: tuple[int, ...]
    role: Literal["vector", "matrix", "vocabulary", "router", "table"]
    offset: float = 0.0
    """Added to the stored values."""
    part_of: tuple[str, int, int] | None = None
    """Where to look if a checkpoint has no tensor of this name: a matrix, the first row to take, and its rows in all.

    With a shape of three, that tensor holds so many rows for each expert or head, one after another.
    """
    transposed: bool = False
    """Whether the rows of `part_of` are this matrix's columns."""
    stride: int = 1
    """How far apart its rows lie in `part_of`. Those of a vector are its values."""
    stored_by_column: bool = False
    """Whether `part_of`, unless it is quantized, holds each expert's matrix as [inputs, outputs]."""
    runs: int = 0
    """For a vector that joins one for each expert, which is stored as [runs, size]."""
    taps: int = 0
    """For a convolution, which is stored as [channels, taps] and becomes a vector of [taps, channels]."""
    stored_shape: tuple[int, ...] = ()
    """For a matrix whose values a checkpoint has in the same order, but in more dimensions."""
    bound: bool = False
    """Whether it is the limit of a clamp, which may be infinite."""


@dataclass(frozen=True)
class Constant:
    """Whole numbers that follow from the config. A checkpoint that also stores them must agree."""

    name: str
    values: tuple[int, ...]


class Op(msgspec.Struct, frozen=True):
    """An operation that has no body until the compiler gives it a kernel. Its fields are its static attributes.

    A back end's kernel for `RmsNorm` is the function `rms_norm`, which takes attributes by their names. The
    attribute `layer` is passed at run time instead, so that all layers share one kernel.
    """

    name: ClassVar[str]
    row_wise: ClassVar[bool] = False
    """Whether a pass may run it on only the rows that are wanted of its result."""
    in_place: ClassVar[bool] = False
    """Whether it updates its first input. Go on with the result: TVM deletes a call whose result is unused."""

    def __init_subclass__(cls) -> None:
        cls.name = re.sub(r"\B(?=[A-Z])", "_", cls.__name__).lower()
        DECLARED[cls.name] = cls

    def __call__(self, inputs: Sequence[Tensor | Weight], result: Any) -> Tensor:
        return self.emit(inputs, [result])[0]

    def emit(self, inputs: Sequence[Tensor | Weight], results: Sequence[Any]) -> list[Tensor]:
        """Add a call to the function being traced, given the types of its results."""
        tensors = [Load(each)([], tensor_type(each.shape)) if isinstance(each, Weight) else each for each in inputs]
        attributes = tvm.ir.make_node("ir.DictAttrs", **msgspec.to_builtins(self))
        result = results[0] if len(results) == 1 else relax.TupleType(list(results))
        return self.bind(relax.Call(relax.ExternFunc(_PREFIX + self.name), tensors, attributes, [result]))

    def bind(self, call: Any) -> list[Tensor]:
        # Variables and functions share one supply of names, and a function must keep its own.
        builder, name = relax.BlockBuilder.current(), f"{self.name}_out"
        result = builder.emit(call, name)
        if not isinstance(result.ty, relax.TupleType):
            return [result]
        return [builder.emit(result[at], name) for at in range(len(result.ty.fields))]


class Load(Op, frozen=True):
    """Stands for a weight. It has no kernel: lowering puts the weight's packed bytes in its place."""

    weight: Weight


def read_op(value: Any) -> Op | None:
    """Return the op that a Relax expression calls, if it is one of ours."""
    if isinstance(value, relax.Call) and (name := getattr(value.op, "global_symbol", "")).startswith(_PREFIX):
        return msgspec.convert(_plain(dict(value.attrs.items())), DECLARED[name.removeprefix(_PREFIX)])
    return None


def _plain(value: Any) -> Any:
    """Turn TVM's strings and containers into Python's."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, Sequence) else value


def fixed_vector(values: NDArray[Any]) -> Tensor:
    """Stands where an op takes a vector of weights, for values that no checkpoint holds."""
    return relax.const(np.pad(values.astype(np.float32).ravel(), (0, -values.size % 32)).view(np.uint8))


def tensor_type(shape: Sequence[Any], dtype: str = "float32") -> Any:
    return relax.TensorType(list(shape), dtype)


def rows_of(source: Tensor, width: int, dtype: str = "float32") -> Any:
    """The type of a tensor with as many rows as `source`."""
    return tensor_type((source.ty.shape[0], width), dtype)


def width_of(tensor: Tensor) -> int:
    return int(tensor.ty.shape[1])
