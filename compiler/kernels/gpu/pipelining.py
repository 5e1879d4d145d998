"""Copying ahead into shared memory, so that a block computes on one stage while the next ones arrive."""

from collections.abc import Callable

from precast.compiler.kernels.builder import Expr, remainder
from precast.compiler.kernels.gpu.builder import Builder, SharedPointer
from precast.compiler.kernels.gpu.primitives import integer

Fill = Callable[[int, SharedPointer], None]
"""Starts the copies of one stage, given how many stages it is ahead of the one that the block uses next."""


class Pipeline:
    """A ring of stages. Every thread of the block must take part in every call."""

    def __init__(self, builder: Builder, stage_bytes: int, stages: int) -> None:
        self._builder, self._stage_bytes, self._stages = builder, stage_bytes, stages
        self._memory, self._next = builder.shared_memory(stages * stage_bytes), builder.register(integer(0))

    def start(self, fill: Fill) -> None:
        for ahead in range(self._stages - 1):
            fill(ahead, self._stage(ahead))
            self._builder.do("commit_copies")

    def advance(self, fill: Fill) -> SharedPointer:
        """Return the next stage once it is whole, and refill the one that the block has just used."""
        builder, ahead, number = self._builder, self._stages - 1, self._next.value
        if ahead:
            builder.do(f"wait_for_copies<{ahead - 1}>")
        builder.barrier()
        fill(ahead, self._stage(remainder(number + ahead, self._stages)))
        builder.do("commit_copies")
        if not ahead:
            builder.do("wait_for_copies<0>")
            builder.barrier()
        self._next.value = remainder(number + 1, self._stages)
        return self._stage(number)

    def _stage(self, number: Expr) -> SharedPointer:
        return self._memory.at(number * self._stage_bytes).pin()
