"""The builder of GPU kernels. `launch` opens the code of one thread of a grid, and outside it `when` is the host's."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, TypeVar

import tvm
from tvm import tirx

from precast.compiler.kernels.builder import BaseBuilder, Expr, pieces, smaller
from precast.compiler.kernels.gpu.instructions import METAL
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

ARRIVALS = 4096
"""The counters that `cuda.h` declares."""

_UNROLLED = "unrolled"

Combine = Callable[[Expr, Expr], Expr]
Kind = TypeVar("Kind", bound="Pointer")


@dataclass(frozen=True)
class Pointer:
    """An address in the device's memory. Adding to it counts bytes. An access must be aligned to its size."""

    builder: "Builder"
    base: Expr
    offset: Expr = 0

    _prefix: ClassVar[str] = ""
    _index = staticmethod(wide)

    def at(self: Kind, offset: Expr) -> Kind:
        return type(self)(self.builder, self.base, self._index(self.offset) + self._index(offset))

    __add__ = at

    def pin(self: Kind) -> Kind:
        """Compute the address here, once."""
        return type(self)(self.builder, self.base, self.builder.let(self.offset))

    @property
    def address(self) -> tuple[Expr, Expr]:
        """As a primitive takes it."""
        return self.base, self._index(self.offset)

    def bits(self, size: int = 4) -> Expr:
        """Read 1, 2 or 4 bytes."""
        return self.builder.let(call("uint32", f"{self._prefix}load{size}", *self.address))

    def words(self, count: int) -> list[Expr]:
        """Read 1, 2 or 4 words at once."""
        if count == 1:
            return [self.bits()]
        return self.builder.results(count, f"{self._prefix}load{4 * count}", *self.address)

    def real(self, position: Expr = 0) -> Expr:
        """Read from an array of float32."""
        return from_bits((self + 4 * position).bits())

    def integer(self, position: Expr = 0) -> Expr:
        """Read from an array of int32."""
        return integer((self + 4 * position).bits())

    def store(self, value: Expr, size: int = 4) -> None:
        bits = to_bits(value) if value.ty.dtype == "float32" else word(value)
        self.builder.do(f"{self._prefix}store{size}", *self.address, bits)


class SharedPointer(Pointer):
    """An address in a block's shared memory."""

    _prefix = "shared_"
    _index = staticmethod(integer)

    def copy_from(self, source: Pointer, size: Expr = 16) -> None:
        """Start to fill 16 bytes: the first `size` from `source`, and the rest with zeros. A `Pipeline` waits."""
        self.builder.do("start_copy", *self.address, *source.address, integer(size))

    def operands(self, lane: Expr, line: int, down: int, across: int, by_column: bool = False) -> list[list[Expr]]:
        """Read 16 by 16 values of 16 bits, as two right-hand operands of `multiply_tiles`, side by side.

        They lie in quarters of 8 by 8, the lower ones `down` bytes on and the right ones `across`. A quarter's rows,
        or `by_column` its columns, are `line` bytes apart. Every lane of the warp must take part.
        """
        name = "load_operands_by_column" if by_column else "load_operands_by_row"
        pairs = self.builder.results(4, name, *self.address, line, down, across, lane)
        return [pairs[:2], pairs[2:]]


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
    def share(self, count: Expr, unrolled: bool = False) -> Iterator[Expr]:
        """Deal the numbers below `count` to the threads of the block, in turn."""
        builder, threads = self.builder, WARP * self.warps
        known = isinstance(count, int)
        with builder.loop(-(-count // threads) if known else pieces(count, threads), unrolled) as turn:
            number = builder.let(turn * threads + self.index)
            with nullcontext() if known and count % threads == 0 else builder.when(number < count):
                yield number

    def hold(self, count: int, read: Callable[[Expr], Expr]) -> Array:
        """Read what `share` would deal this thread into a register for each turn. Spare ones repeat the last value."""
        builder, threads = self.builder, WARP * self.warps
        values = Array(builder, "local", -(-count // threads), "float32")
        with builder.unrolled(-(-count // threads)) as turn:
            values[turn] = read(builder.let(smaller(turn * threads + self.index, count - 1)))
        return values

    def own_warp(self) -> "Thread":
        """This thread, as if its warp were the whole block."""
        return _Warp(self.builder, self.x, self.y, integer(0), self.lane, self.lane, 1)

    def is_last_to_arrive(self, counter: Expr, blocks: Expr) -> Expr:
        """Whether this block is the last of some that share a counter. If so, it sees all that they have written.

        Only for `Instructions.counts_arrivals`. Nothing waits, and the last block leaves the counter at zero.
        """
        builder = self.builder
        last = builder.shared(1, "int32")
        builder.barrier()
        with builder.when(equal(self.index, 0)):
            last[0] = call("int32", "arrive", integer(counter), integer(blocks))
        builder.barrier()
        return last[0] > 0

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


class _Warp(Thread):
    def across_block(self, value: Expr, combine: Combine) -> Expr:
        return self.across_lanes(value, combine)


class Builder(BaseBuilder[Pointer]):
    def __init__(self, shared_limit: int = METAL.shared_bytes) -> None:
        super().__init__()
        self._shared_limit = shared_limit
        self._launch_depth = 0
        self._shared_bytes = 0

    def tensor(self, name: str, shape: Sequence[Expr], dtype: str) -> Pointer:
        buffer = tirx.decl_buffer([wide(extent) for extent in shape], dtype, name, layout=None)
        self._parameters.append(buffer)
        return Pointer(self, buffer.data)

    def scalar(self, name: str, ahead_of: int = 0) -> Expr:
        """`ahead_of` is how many outputs have been declared already."""
        value = super().scalar(name)
        self._parameters.insert(len(self._parameters) - 1 - ahead_of, self._parameters.pop())
        return integer(value)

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
        with self.unrolled(count) as at:
            array[at] = real(0)
        return array

    def do(self, primitive: str, *arguments: Expr) -> None:
        self.emit(tirx.Evaluate(call("void", primitive, *arguments)))

    def results(self, count: int, primitive: str, *arguments: Expr) -> list[Expr]:
        """Call a primitive that gives several words."""
        # Through an array, because TVM's CUDA source makes a call that returns a vector once for each element.
        words = Array(self, "local", count, "uint32")
        self.do(primitive, *arguments, words.address)
        return [words[at] for at in range(count)]

    def shared(self, count: int, dtype: str = "float32") -> Array:
        """Reserve 32-bit values that the threads of a block share, for the whole launch."""
        self._shared_bytes += 4 * count
        if self._shared_bytes > self._shared_limit:
            raise ValueError(f"A kernel needs {self._shared_bytes} bytes of shared memory, of {self._shared_limit}.")
        inner = self._scopes[self._launch_depth :]
        del self._scopes[self._launch_depth :]
        array = Array(self, "shared", count, dtype)
        self._scopes += inner
        return array

    def shared_memory(self, size: int) -> SharedPointer:
        """Reserve bytes that start at a multiple of 16."""
        return SharedPointer(self, self.shared(size // 4, "uint32").address)

    def barrier(self) -> None:
        """Wait for every thread of the block, and see what they wrote to shared memory."""
        self.do("barrier")

    @contextmanager
    def launch(self, x: Expr, y: Expr = 1, *, warps: int, resident_blocks: int = 0) -> Iterator[Thread]:
        """Run a grid of blocks. CUDA takes at most 65,535 along `y`.

        `resident_blocks` tells nvcc to aim for no more on a multiprocessor, and to spend registers on early loads.
        """
        extents = {"threadIdx.x": WARP * warps, "blockIdx.y": y, "blockIdx.x": x}
        index, block_y, block_x = variables = [tirx.Var(tag.replace(".", "_"), "int32") for tag in extents]
        self._scopes.append([])
        self._launch_depth, self._shared_bytes = len(self._scopes), 0
        # The mask changes nothing, but tells the compiler that an index is small, which spares registers.
        warp, lane = (
            self.let(index >> 5 & (1 << (warps - 1).bit_length()) - 1),
            self.let(call("int32", "lane_of", index)),
        )
        yield Thread(self, block_x, block_y, warp, lane, self.let(WARP * warp + lane), warps)
        body = self._close()
        if resident_blocks:
            body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", integer(resident_blocks), body)
        for variable, (tag, extent) in zip(variables, extents.items(), strict=True):
            axis = tirx.IterVar(tvm.ir.Range(0, integer(extent)), variable, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", integer(extent), body)
        self.emit(body)

    @contextmanager
    def loop(self, count: Expr, unrolled: bool = False) -> Iterator[Expr]:
        variable, count = tirx.Var(_UNROLLED if unrolled else "i", "int32"), self.let(integer(count))
        self._scopes.append([])
        yield variable
        body = self._close()
        self.emit(tirx.For(variable, 0, count, tirx.ForKind.SERIAL, body))

    def unrolled(self, count: int) -> AbstractContextManager[Expr]:
        """A loop that the vendor's compiler unrolls, so that it may index registers."""
        return self.loop(count, unrolled=True)


def with_attributes(source: str) -> str:
    """Add to generated source what TVM can say only on CUDA: the loops to unroll, and shared memory's alignment."""
    source = re.sub(r"(threadgroup \w+ \w+\[\d+\]);", r"\1 __attribute__((aligned(16)));", source)
    return source.replace(f"for (int {_UNROLLED}", f"UNROLL for (int {_UNROLLED}")
