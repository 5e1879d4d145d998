"""The slots of recurrent state, and the short convolution.

A block takes one sequence, and reads its part of a slot before it writes any of it, so a state may be updated in place.
Every token goes through the same float32 operations wherever a chunk ends. Slot 0 is neither read nor written.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc, choose, pieces, size, smaller
from precast.compiler.kernels.gpu.builder import Builder, Pointer
from precast.compiler.kernels.gpu.functions import apply
from precast.compiler.kernels.gpu.primitives import WARP, equal, fma, integer, real, wide
from precast.compiler.kernels.layouts import StateLayout
from precast.models.ops import Activation, formulas


@dataclass(frozen=True)
class Turn:
    """One sequence's part of a step."""

    first_token: Expr
    count: Expr
    resumes: Expr
    saves: Expr
    old: Pointer
    new: Pointer
    """The kernel's array in each slot."""


class Slots:
    """The next parameters of a kernel, as those of `ops.StateSlots` and the layer."""

    def __init__(self, builder: Builder, layout: StateLayout) -> None:
        self.builder, self.layout, self.sequences = builder, layout, size("sequences")
        self.pool = builder.tensor("states", (size("slots"), layout.slot_bytes), "uint8")
        self.starts = builder.tensor("query_starts", (size("starts"),), "int32")
        self.numbers = [builder.tensor(name, (self.sequences,), "int32") for name in ("state_in", "state_out")]
        self.layer = builder.scalar("layer")

    @contextmanager
    def open(self, sequence: Expr) -> Iterator[Turn]:
        """Skip a sequence that only pads the step."""
        builder, layout = self.builder, self.layout
        first = builder.let(self.starts.integer(sequence))
        count = builder.let(self.starts.integer(sequence + 1) - first)
        source, destination = (builder.let(numbers.integer(sequence)) for numbers in self.numbers)
        layer = self.pool + wide(self.layer) * layout.layer_bytes + layout.offset
        old, new = ((layer + wide(slot) * layout.slot_bytes).pin() for slot in (source, destination))
        with builder.when(tirx.any(count > 0, destination > 0)):
            yield Turn(first, count, source > 0, destination > 0, old, new)


def convolve(
    layout: StateLayout, widths: Sequence[int], activation: Activation | None, bias: bool, dilation: int
) -> PrimFunc:
    """A lane takes a channel, and the warps take the tokens in turn. `widths` are those of the parts."""
    builder, tokens, (kept, channels) = Builder(), size("tokens"), layout.shape
    tap_count = kept // dilation + 1
    inputs, taps = [], []
    for part_width in widths:
        inputs.append(builder.tensor("inputs", (tokens, part_width), "float32"))
        taps.append(builder.vector("taps", tap_count * part_width))
    biases = builder.vector("bias", channels) if bias else None
    slots = Slots(builder, layout)
    outputs = builder.tensor("outputs", (tokens, channels), "float32")
    *firsts, _ = accumulate(widths, initial=0)
    grid = slots.sequences, -(-channels // WARP)
    with builder.launch(*grid, warps=4) as thread, slots.open(thread.x) as sequence:
        inside = thread.y * WARP + thread.lane < channels
        channel = builder.let(smaller(thread.y * WARP + thread.lane, channels - 1))
        part = builder.let(sum((integer(channel >= first) for first in firsts[1:]), integer(0)))
        width, column = builder.let(choose(part, widths)), builder.let(channel - choose(part, firsts))
        weights = [builder.let(builder.choose(part, taps).real(tap * width + column)) for tap in range(tap_count)]

        def history(slot: Pointer, age: Expr) -> Pointer:
            return slot.at(age * layout.entry_bytes + 4 * channel)

        def read(token: Expr) -> Expr:
            """Tokens before the sequence's first are in its history."""
            value = builder.register(real(0))
            with builder.when(token >= 0):
                value.value = builder.choose(part, inputs).real((sequence.first_token + token) * width + column)
            with builder.when(tirx.all(token < 0, sequence.resumes)):
                value.value = history(sequence.old, token + kept).real()
            return value.value

        with builder.when(inside), builder.loop(pieces(sequence.count - thread.warp, thread.warps)) as turn:
            token, total = builder.let(turn * thread.warps + thread.warp), real(0)
            for tap, weight in enumerate(weights):
                total = builder.let(fma(weight, read(token + (tap * dilation - kept)), total))
            if biases:
                total += biases.real(channel)
            if activation:
                total = apply(builder, getattr(formulas, activation), total)
            (outputs + 4 * ((sequence.first_token + token) * channels + channel)).store(total)
        builder.barrier()
        # Oldest first, so that in place a value has moved before it is overwritten.
        with builder.when(tirx.all(sequence.saves, inside, equal(thread.warp, 0))), builder.loop(kept) as age:
            history(sequence.new, age).store(read(sequence.count - kept + age))
    return builder.finish()
