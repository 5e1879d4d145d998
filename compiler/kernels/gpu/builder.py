"""The builder of GPU kernels. `launch` opens the code of one thread of a grid, and outside it `when` is the host's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

import tvm
from tvm import tirx

from precast.compiler.kernels.builder import BaseBuilder, Expr
from precast.compiler.kernels.gpu.primitives import (
    WARP,
    call,
    equal,
    exchange,
    from_bits,
    integer,
    real,
    to_bits,
    wide,
    word,
)

SHARED_BYTES = 32 * 1024
"""What a block may have on Apple silicon. CUDA allows 48 KB."""

Combine = Callable[[Expr, Expr], Expr]


@dataclass(frozen=True)
class Pointer:
    """An address in the device's memory. Adding to it counts bytes. An access must be aligned to its size."""

    builder: "Builder"
    base: Expr
    offset: Expr = 0

    def at(self, offset: Expr) -> "Pointer":
        return Pointer(self.builder, self.base, wide(self.offset) + wide(offset))

    __add__ = at

    def pin(self) -> "Pointer":
        """Compute the address here, once."""
        return Pointer(self.builder, self.base, self.builder.let(self.offset))

    def bits(self, size: int = 4) -> Expr:
        """Read 1, 2 or 4 bytes."""
        return self.builder.let(call("uint32", f"load{size}", self.base, wide(self.offset)))

    def words(self, count: int) -> list[Expr]:
        """Read 1, 2 or 4 words at once."""
        if count == 1:
            return [self.bits()]
        # Through an array, because TVM's CUDA source makes a call that returns a vector once for each element.
        loaded = Array(self.builder, "local", count, "uint32")
        self.builder.emit(tirx.Evaluate(call("void", f"load{4 * count}", self.base, wide(self.offset), loaded.address)))
        return [loaded[at] for at in range(count)]

    def real(self, position: Expr = 0) -> Expr:
        """Read from an array of float32."""
        return from_bits((self + 4 * position).bits())

    def integer(self, position: Expr = 0) -> Expr:
        """Read from an array of int32."""
        return integer((self + 4 * position).bits())

    def store(self, value: Expr, size: int = 4) -> None:
        bits = to_bits(value) if value.ty.dtype == "float32" else word(value)
        self.builder.emit(tirx.Evaluate(call("void", f"store{size}", self.base, wide(self.offset), bits)))


class Array:
    """Values in a block's shared memory, or in a thread's registers."""

    def __init__(self, builder: "Builder", scope: str, count: int, dtype: str) -> None:
        self._builder = builder
        self._buffer = tirx.decl_buffer((count,), dtype, f"{scope}_values", scope=scope, data_alignment=16, layout=None)
        builder.emit(tirx.AllocBuffer(self._buffer))
        self.address = self._buffer.data

    def __getitem__(self, position: Expr) -> Expr:
        return self._builder.let(tirx.BufferLoad(self._buffer, [integer(position)]))

    def __setitem__(self, position: Expr, value: Expr) -> None:
        self._builder.emit(tirx.BufferStore(self._buffer, value, [integer(position)]))


class Register:
    def __init__(self, builder: "Builder", initial: Expr) -> None:
        self._array = Array(builder, "local", 1, initial.ty.dtype)
        self.value = initial

    @property
    def value(self) -> Expr:
        return self._array[0]

    @value.setter
    def value(self, value: Expr) -> None:
        self._array[0] = value


@dataclass(frozen=True)
class Thread:
    """One thread of a launch. `x` and `y` place its block in the grid, and `index` is `WARP * warp + lane`."""

    builder: "Builder"
    x: Expr
    y: Expr
    warp: Expr
    lane: Expr
    index: Expr
    warps: int

    @contextmanager
    def share(self, count: int) -> Iterator[Expr]:
        """Deal the numbers below `count` to the threads of the block, in turn."""
        builder, threads = self.builder, WARP * self.warps
        with builder.loop(-(-count // threads)) as turn:
            number = builder.let(turn * threads + self.index)
            with builder.when(number < count):
                yield number

    def across_lanes(self, value: Expr, combine: Combine, masks: Sequence[int] = (1, 2, 4, 8, 16)) -> Expr:
        """Combine the lanes that differ in some bits. `combine` must commute, so that all get the same result."""
        value = self.builder.let(value)
        for mask in masks:
            value = self.builder.let(combine(value, self.builder.let(exchange(value, mask))))
        return value

    def across_block(self, value: Expr, combine: Combine) -> Expr:
        """Combine the lanes of each warp, and then the warps in order."""
        builder = self.builder
        value = self.across_lanes(value, combine)
        parts = builder.shared(self.warps, value.ty.dtype)
        with builder.when(equal(self.lane, 0)):
            parts[self.warp] = value
        builder.barrier()
        result = builder.let(reduce(combine, [parts[warp] for warp in range(self.warps)]))
        builder.barrier()
        return result


class Builder(BaseBuilder[Pointer]):
    def __init__(self) -> None:
        super().__init__()
        self._launch_depth = 0
        self._shared_bytes = 0

    def tensor(self, name: str, shape: Sequence[Expr], dtype: str) -> Pointer:
        buffer = tirx.decl_buffer([wide(extent) for extent in shape], dtype, name, layout=None)
        self._parameters.append(buffer)
        return Pointer(self, buffer.data)

    def scalar(self, name: str) -> Expr:
        return integer(super().scalar(name))

    def choose(self, which: Expr, tensors: Sequence[Pointer]) -> Pointer:
        """Return `tensors[which]`, for parameters of one type."""
        base = tensors[-1].base
        for position in reversed(range(len(tensors) - 1)):
            # Declared as an integer: TVM would cast a pointer, and in Metal drop its address space.
            base = call("int64", "either", equal(which, position), tensors[position].base, base)
        return Pointer(self, base)

    def register(self, initial: Expr) -> Register:
        return Register(self, initial)

    def zeros(self, count: int) -> Array:
        """Reserve float32 registers."""
        array = Array(self, "local", count, "float32")
        for at in range(count):
            array[at] = real(0)
        return array

    def shared(self, count: int, dtype: str = "float32") -> Array:
        """Reserve 32-bit values that the threads of a block share, for the whole launch."""
        self._shared_bytes += 4 * count
        if self._shared_bytes > SHARED_BYTES:
            raise ValueError(f"A kernel needs {self._shared_bytes} bytes of shared memory, of {SHARED_BYTES}.")
        inner = self._scopes[self._launch_depth :]
        del self._scopes[self._launch_depth :]
        array = Array(self, "shared", count, dtype)
        self._scopes += inner
        return array

    def barrier(self) -> None:
        """Wait for every thread of the block, and see what they wrote to shared memory."""
        self.emit(tirx.Evaluate(call("void", "barrier")))

    @contextmanager
    def launch(self, x: Expr, y: Expr = 1, *, warps: int, resident_blocks: int = 0) -> Iterator[Thread]:
        """Run a grid of blocks. CUDA takes at most 65,535 along `y`.

        `resident_blocks` tells nvcc to aim for no more on a multiprocessor, and to spend registers on early loads.
        """
        extents = {"threadIdx.x": WARP * warps, "blockIdx.y": y, "blockIdx.x": x}
        index, block_y, block_x = variables = [tirx.Var(tag.replace(".", "_"), "int32") for tag in extents]
        self._scopes.append([])
        self._launch_depth, self._shared_bytes = len(self._scopes), 0
        warp, lane = self.let(index >> 5), self.let(call("int32", "lane_of", index))
        yield Thread(self, block_x, block_y, warp, lane, self.let(WARP * warp + lane), warps)
        body = self._close()
        if resident_blocks:
            body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", integer(resident_blocks), body)
        for variable, (tag, extent) in zip(variables, extents.items(), strict=True):
            axis = tirx.IterVar(tvm.ir.Range(0, integer(extent)), variable, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", integer(extent), body)
        self.emit(body)

    @contextmanager
    def loop(self, count: Expr) -> Iterator[Expr]:
        variable, count = tirx.Var("i", "int32"), self.let(integer(count))
        self._scopes.append([])
        yield variable
        body = self._close()
        self.emit(tirx.For(variable, 0, count, tirx.ForKind.SERIAL, body))
