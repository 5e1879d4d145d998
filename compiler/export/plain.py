"""The last pass of an export: in place of the virtual machine, plain C that calls kernels on plain addresses.

Every buffer that memory planning chose gets a fixed place in one workspace. No two functions share a place, so what
one returns can be given to the next. `c/program.h` declares the result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import tvm
from tvm import relax, tirx

from precast.compiler.export.spelling import literal
from precast.runtime.bundle.files import ALIGNMENT
from precast.runtime.bundle.manifest import Tensor
from precast.runtime.errors import CompileError

_OPERATORS = {tirx.Add: "+", tirx.Sub: "-", tirx.Mul: "*", tirx.FloorDiv: "/"}


@dataclass(frozen=True)
class _Tensor:
    address: str
    shape: tuple[str, ...] = ()
    """Both are C expressions. Only a size that varies is ever read."""


_Value = _Tensor | str | tuple["_Value", ...]


def _sizes(kernel: Any) -> dict[Any, tuple[int, int]]:
    """Map each size that a kernel reads from its tensors to the parameter and the axis that first has it."""
    found: dict[Any, tuple[int, int]] = {}
    for place, parameter in enumerate(kernel.params):
        for axis, extent in enumerate(getattr(parameter.ty, "shape", ())):
            if isinstance(extent, tirx.Var):
                found.setdefault(extent, (place, axis))
    return found


def _unpacked(kernel: Any, symbol: str) -> Any:
    """Return a kernel that takes an address for each tensor, and its sizes last."""
    parameters, views = [], []
    for parameter in kernel.params:
        if hasattr(parameter.ty, "shape"):
            parameters.append(tirx.Var(parameter.name, parameter.data.ty))
            views.append(tirx.DeclBuffer(parameter, data=parameters[-1]))
        else:
            parameters.append(parameter)
    body = tirx.SeqStmt([*views, kernel.body, tirx.Return(tirx.const(0, "int32"))])
    function = tirx.PrimFunc([*parameters, *_sizes(kernel)], body, tvm.ir.PrimType("int32"), kernel.attrs)
    return function.with_attr("global_symbol", symbol)


class PlainProgram:
    """The C source and the kernels of some functions of a module whose memory has been planned."""

    def __init__(self, module: Any, tensors: Sequence[Tensor], symbol: str) -> None:
        self._module, self._symbol = module, symbol
        starts = accumulate((tensor.size for tensor in tensors), initial=0)
        self._weights = tuple(_Tensor(f"weights + {start}") for start in starts)
        self.kernels: dict[str, Any] = {}
        self._constants: dict[bytes, str] = {}
        self._functions: dict[str, list[str]] = {}
        self._workspace_bytes = 0
        self._values: dict[Any, _Value] = {}

    def add(self, name: str, inputs: Sequence[str]) -> None:
        """Add a function, whose caller will give these inputs in this order."""
        function, self._functions[name] = self._module[name], []
        places: Mapping[str, int] = {each: place for place, each in enumerate(inputs)}
        self._values = {}
        for parameter in function.params:
            if parameter.name == "weights" and isinstance(parameter.ty, relax.TupleType):
                self._values[parameter] = self._weights
                continue
            if parameter.name not in places:
                raise CompileError(f"The function {name} takes {parameter.name}, which an export cannot supply.")
            given = f"inputs[{places[parameter.name]}]"
            for axis, extent in enumerate(parameter.ty.shape):
                if isinstance(extent, tirx.Var):
                    self._values.setdefault(extent, f"{given}.shape[{axis}]")
            self._values[parameter] = _Tensor(f"{given}.data", self._shape(parameter.ty.shape))
        for block in function.body.blocks:
            for binding in block.bindings:
                self._values[binding.var] = self._evaluate(binding.value, self._functions[name])
        result = self._evaluate(function.body.body, self._functions[name])
        assert isinstance(result, _Tensor)
        self._functions[name].append(f"return {result.address};")

    def source(self) -> str:
        lines = ['#include "program.h"', ""]
        for symbol, kernel in self.kernels.items():
            kinds = ("const void *" if isinstance(each.ty, tvm.ir.PointerType) else "int64_t" for each in kernel.params)
            lines.append(f"int32_t {symbol}({', '.join(kinds)});")
        lines += [
            f"static _Alignas({ALIGNMENT}) const uint8_t {name}[] = {literal(tuple(data))};"
            for data, name in self._constants.items()
        ]
        for name, statements in self._functions.items():
            lines += ["", f"static void *{name}(const pc_tensor *inputs, const char *weights, char *workspace) {{"]
            lines += [*(f"  {statement}" for statement in statements), "}"]
        fields = [f".workspace_bytes = {self._workspace_bytes}", *(f".{name} = {name}" for name in self._functions)]
        return "\n".join([*lines, "", f"const pc_program {self._symbol} = {{{', '.join(fields)}}};", ""])

    def _evaluate(self, value: Any, statements: list[str]) -> _Value:
        if value in self._values:
            return self._values[value]
        if isinstance(value, relax.Tuple):
            return tuple(self._evaluate(field, statements) for field in value.fields)
        if isinstance(value, relax.TupleGetItem):
            fields = self._evaluate(value.tuple_value, statements)
            assert isinstance(fields, tuple)
            return fields[int(value.index)]
        if isinstance(value, tvm.ir.GenericConst):
            array = value.value.numpy()
            name = self._constants.setdefault(array.tobytes(), f"constant{len(self._constants)}")
            return _Tensor(name, tuple(map(str, array.shape)))
        if not isinstance(value, relax.Call):
            return self._size(value)
        if isinstance(value.op, tvm.ir.GlobalVar):
            statements.append(self._call(value.op.name_hint, [self._evaluate(each, statements) for each in value.args]))
            return ()
        match value.op.name:
            case "relax.memory.alloc_storage":
                start = self._workspace_bytes
                self._workspace_bytes += -(-int(value.args[0][0]) // ALIGNMENT) * ALIGNMENT
                return f"workspace + {start}"
            case "relax.memory.alloc_tensor" if int(value.args[1]) == 0:
                return _Tensor(str(self._values[value.args[0]]), self._shape(value.args[2]))
        raise CompileError(f"The model uses {value.op.name}, which only TVM's runtime can run.")

    def _call(self, name: str, arguments: list[_Value]) -> str:
        kernel, symbol = self._module[name], f"{self._symbol}_{name}"
        if "tirx.is_scheduled" not in kernel.attrs:
            raise CompileError(f"The model uses TVM's operator {name}, which only TVM's runtime can run.")
        if symbol not in self.kernels:
            self.kernels[symbol] = _unpacked(kernel, symbol)
        given = [each.address if isinstance(each, _Tensor) else str(each) for each in arguments]
        for place, axis in _sizes(kernel).values():
            tensor = arguments[place]
            assert isinstance(tensor, _Tensor)
            given.append(tensor.shape[axis])
        return f"{symbol}({', '.join(given)});"

    def _shape(self, extents: Any) -> tuple[str, ...]:
        return tuple(map(self._size, extents))

    def _size(self, size: Any) -> str:
        if isinstance(size, tirx.IntImm):
            return str(size.value)
        if size in self._values:
            return str(self._values[size])
        if type(size) not in _OPERATORS:
            raise CompileError(f"The model has a tensor of the size {size}, which only TVM's runtime can work out.")
        return f"({self._size(size.a)} {_OPERATORS[type(size)]} {self._size(size.b)})"
