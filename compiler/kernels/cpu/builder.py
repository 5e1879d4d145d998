"""The builder of CPU kernels, which work on explicit vectors. Indices are int64."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import tvm
from tvm import tirx

from precast.compiler.kernels.builder import BaseBuilder, Expr, choose, pieces, size, smaller

MOST_STREAMS = 4


def index(value: Expr) -> Expr:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value.astype("int64")


def intrinsic(dtype: str, name: str, *arguments: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, _identifier(name), *arguments)


@cache
def _identifier(name: str) -> Expr:
    return tirx.const(tvm.target.codegen.llvm_lookup_intrinsic_id(name), "uint32")


@dataclass(frozen=True)
class Pointer:
    """An address. Adding to it counts bytes, and no access needs alignment."""

    builder: "Builder"
    base: Expr
    offset: Expr = 0

    def at(self, offset: Expr) -> "Pointer":
        return Pointer(self.builder, self.base, self.offset + offset)

    __add__ = at

    @property
    def address(self) -> Expr:
        return tirx.handle_add_byte_offset(self.base, index(self.offset))

    def load(self, dtype: str) -> Expr:
        return self.builder.let(tirx.BufferLoad(*self._view(dtype)))

    def store(self, value: Expr) -> None:
        buffer, indices = self._view(str(value.ty.dtype))
        self.builder.emit(tirx.BufferStore(buffer, value, indices))

    def integer(self, position: Expr) -> Expr:
        """Read an index from an array of int32."""
        return index((self + 4 * position).load("int32"))

    def pointer(self) -> "Pointer":
        """Read what `store_pointer` wrote."""
        return Pointer(self.builder, self.builder.let(tirx.reinterpret("handle", self.load("uint64"))))

    def store_pointer(self, other: "Pointer") -> None:
        self.store(tirx.reinterpret("uint64", other.address))

    def prefetch(self) -> None:
        """Ask for the cache line. The address need not be mapped."""
        read, keep_in_every_level, data = 0, 3, 1
        call = tirx.call_llvm_intrin(
            "void", _identifier("llvm.prefetch"), self.address, read, keep_in_every_level, data
        )
        self.builder.emit(tirx.Evaluate(call))

    def _view(self, dtype: str) -> tuple[Any, list[Expr]]:
        element, _, count = dtype.partition("x")
        lanes = int(count or 1)
        buffer = tirx.decl_buffer((lanes,), element, "view", data_alignment=1, layout=None)
        self.builder.emit(tirx.DeclBuffer(buffer, data=self.address))
        return buffer, [tirx.Ramp(0, 1, lanes) if lanes > 1 else 0]


class Register:
    """A mutable value, which LLVM keeps in a machine register where it can."""

    def __init__(self, builder: "Builder", initial: Expr) -> None:
        self._builder = builder
        self._buffer = builder.allocate("register", 1, initial.ty.dtype)
        self.value = initial

    @property
    def value(self) -> Expr:
        return self._builder.let(tirx.BufferLoad(self._buffer, [0]))

    @value.setter
    def value(self, value: Expr) -> None:
        self._builder.emit(tirx.BufferStore(self._buffer, value, [0]))


class Builder(BaseBuilder[Pointer]):
    def tensor(self, name: str, shape: Sequence[Expr], dtype: str) -> Pointer:
        buffer = tirx.decl_buffer([index(extent) for extent in shape], dtype, name, data_alignment=1, layout=None)
        self._parameters.append(buffer)
        return Pointer(self, self.let(tirx.handle_add_byte_offset(buffer.data, index(0))))

    def pin(self, pointer: Pointer) -> Pointer:
        """Compute an address here, once."""
        return Pointer(self, self.let(pointer.address))

    def choose(self, which: Expr, options: Sequence[Pointer]) -> Pointer:
        """Return `options[which]`."""
        address = choose(which, [tirx.reinterpret("uint64", option.address) for option in options])
        return Pointer(self, self.let(tirx.reinterpret("handle", address.astype("uint64"))))

    def register(self, initial: Expr) -> Register:
        return Register(self, initial)

    def stack(self, count: int) -> Pointer:
        """Reserve bytes from the start of a cache line, on the stack of the thread that runs the current scope."""
        start = Pointer(self, self.allocate("stack", count + 64, "uint8").data)
        return self.pin(start + (-index(tirx.reinterpret("uint64", start.address)) & 63))

    def allocate(self, name: str, count: int, dtype: str) -> Any:
        buffer = tirx.decl_buffer((count,), dtype, name, scope="local", layout=None)
        # Without the annotation, TVM takes the memory from its heap.
        self.emit(tirx.AllocBuffer(buffer, annotations={"disable_lower_builtin": tirx.IntImm("bool", 1)}))
        return buffer

    def loop(self, count: Expr, keep: bool = False) -> AbstractContextManager[Expr]:
        """With `keep`, hide a constant count from LLVM, so that it does not unroll the loop away."""
        if keep:
            count = intrinsic("float32", "llvm.arithmetic.fence", tirx.const(count, "float32")).astype("uint8")
        return self._loop(count, tirx.ForKind.SERIAL)

    def parallel(self, count: Expr) -> AbstractContextManager[Expr]:
        """Share iterations among the threads of `threads.c`, in no fixed way."""
        count = self.let(index(count))
        self.emit(tirx.Evaluate(tirx.call_extern("int32", "precast_expect_tasks", count.astype("int32"))))
        return self._loop(count, tirx.ForKind.PARALLEL)

    def streams(self, length: Expr) -> Expr:
        """How many places a task should read by turns, where the next launch only has `length` bytes to read."""
        return self.let(index(tirx.call_extern("int32", "precast_count_streams", index(length))))

    def expect_reads(self, starts: Pointer, streams: Expr, length: int) -> None:
        """Tell `read_ahead.h` what a task reads: `length` bytes from each of some stored pointers."""
        arguments = starts.address, index(streams).astype("int32"), length
        self.emit(tirx.Evaluate(tirx.call_extern("int32", "precast_expect_reads", *arguments)))

    def threads(self) -> Expr:
        """How many threads share a parallel loop. It may decide the size of tasks, but never the order of a sum."""
        return self.let(index(tirx.call_extern("int32", "precast_count_threads")))

    @contextmanager
    def parallel_rows(self, rows: Expr, rows_a_task: Expr = 8) -> Iterator[Expr]:
        """Loop over rows of cheap work: up to four stay on the calling thread, and more are shared evenly."""
        rows = index(rows)
        rows_a_task = self.let(tirx.Select(rows <= 4, index(4), smaller(pieces(rows, self.threads()), rows_a_task)))
        with self.parallel(pieces(rows, rows_a_task)) as task:
            first = self.let(task * rows_a_task)
            with self.loop(smaller(rows - first, rows_a_task)) as row:
                yield self.let(first + row)

    def chunks(self, total: int, chunk: int) -> Iterator[tuple[Expr, int]]:
        """Yield a start and a length inside a loop over the full chunks, then once more for any rest."""
        full, rest = divmod(total, chunk)
        if full:
            with self.loop(full) as position:
                yield self.let(position * chunk), chunk
        if rest:
            yield index(full * chunk), rest

    @contextmanager
    def _loop(self, count: Expr, kind: Any) -> Iterator[Expr]:
        variable, count = size("i"), self.let(index(count))
        self._scopes.append([])
        yield variable
        body = self._close()
        self.emit(tirx.For(variable, index(0), count, kind, body))
