"""A way to write TIR from plain Python functions, so that kernels can be put together from named steps.

Kernels are written fully scheduled, on byte addresses. Python control flow unrolls at compile time, while a
builder's `loop` and `when` become control flow of the kernel.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeAlias, TypeVar

import tvm
from tvm import tirx

from precast.compiler.formats import F32, packed_size
from precast.models.ops import Operand

Expr: TypeAlias = Any
"""A TIR expression, or a Python number where that is allowed."""

PrimFunc: TypeAlias = tirx.PrimFunc


def size(name: str) -> Expr:
    """A dimension that is known only at run time."""
    return tirx.Var(name, "int64")


smaller, larger = tirx.min, tirx.max

quotient, remainder = tirx.truncdiv, tirx.truncmod
"""For indices that are not negative, without the sign fix-up of `//` and `%`."""


def pieces(total: Expr, piece: Expr) -> Expr:
    return quotient(total + piece - 1, piece)


def choose(which: Expr, options: Sequence[Expr]) -> Expr:
    """Return `options[which]`, as an index of the type of `which`."""
    dtype = which.ty.dtype
    *others, result = (tirx.const(each, dtype) if isinstance(each, int) else each.astype(dtype) for each in options)
    for position in reversed(range(len(others))):
        result = tirx.Select(tirx.EQ(which, tirx.const(position, dtype)), others[position], result)
    return result


Address = TypeVar("Address", bound=Any)


class BaseBuilder(ABC, Generic[Address]):
    """Collects the parameters and statements of one kernel, for any device."""

    def __init__(self) -> None:
        self._parameters: list[Any] = []
        self._scopes: list[list[Any]] = [[]]

    @abstractmethod
    def tensor(self, name: str, shape: Sequence[Expr], dtype: str) -> Address:
        """Declare the next parameter. Inputs come first, then scalars, then outputs."""

    def scalar(self, name: str) -> Expr:
        self._parameters.append(size(name))
        return self._parameters[-1]

    def vector(self, name: str, count: int) -> Address:
        """Declare a packed vector of weights."""
        return self.tensor(name, (packed_size((count,), F32),), "uint8")

    def operand(self, tokens: Expr, operand: Operand) -> Callable[[Expr], Address]:
        """Declare an operand of `Elementwise`, and return the way to find a token's row of it."""
        if not operand.per_token:
            weights = self.vector("operand", operand.width)
            return lambda _: weights
        rows = self.tensor("operand", (tokens, operand.width), "float32")
        return lambda token: rows + 4 * operand.width * token

    def emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def let(self, value: Expr) -> Expr:
        """Compute a value here, once. TVM cannot bind a vector of booleans."""
        if isinstance(value, int | tirx.IntImm | tirx.Var):
            return value
        variable = tirx.Var("v", value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = self._close()
        self.emit(tirx.IfThenElse(condition, body, None))

    def finish(self) -> PrimFunc:
        attributes = tvm.ir.make_node("ir.DictAttrs", **{"tirx.is_scheduled": True})
        return tirx.PrimFunc(self._parameters, self._close(), attrs=attributes)

    def _close(self) -> Any:
        statements = self._scopes.pop()
        return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)
