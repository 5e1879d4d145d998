"""The slots of recurrent state, whose layout is in `StateLayout`, and the short convolution.

A convolution's sum starts with the oldest input times its tap, and takes in the others by `fma`, in order. Any bias is
added last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tvm import tirx

from precast.compiler.kernels.builder import Expr, PrimFunc, choose, quotient, remainder, size, smaller
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index
from precast.compiler.kernels.cpu.functions import apply
from precast.compiler.kernels.cpu.primitives import LANES, constant, fma, multiply, vector
from precast.compiler.kernels.layouts import StateLayout
from precast.models.ops import Activation, formulas

TASK_CHANNELS = 1024


@dataclass(frozen=True)
class Turn:
    """A sequence's tokens in this step, and one array of its state before and after them."""

    first: Expr
    count: Expr
    before: Pointer
    after: Pointer
    fresh: Expr
    """1 if the state before is zeros, whatever `before` holds."""
    moves: Expr
    """1 if the two are different slots."""


class Slots:
    """The next parameters of a kernel: the pool of slots, what each sequence does with it, and the layer."""

    def __init__(self, builder: Builder, layout: StateLayout) -> None:
        self.builder, self.layout, self.sequences = builder, layout, size("sequences")
        self.pool = builder.tensor("states", (size("state_slots"), layout.slot_bytes), "uint8")
        self.starts = builder.tensor("query_starts", (size("starts"),), "int32")
        self.sides = [builder.tensor(name, (self.sequences,), "int32") for name in ("state_in", "state_out")]
        self.layer = builder.scalar("layer")

    def turn(self, sequence: Expr) -> Turn:
        builder, layout, first = self.builder, self.layout, self.starts.integer(sequence)
        source, destination = (side.integer(sequence) for side in self.sides)
        layer = self.pool + (self.layer * layout.layer_bytes + layout.offset)
        return Turn(
            first=first,
            count=builder.let(self.starts.integer(sequence + 1) - first),
            before=builder.pin(layer + source * layout.slot_bytes),
            after=builder.pin(layer + destination * layout.slot_bytes),
            fresh=builder.let(index(source < 1)),
            moves=builder.let(index(tirx.NE(source, destination))),
        )


def convolve(
    layout: StateLayout, widths: tuple[int, ...], activation: Activation | None, bias: bool, dilation: int
) -> PrimFunc:
    """A task is one sequence, and a span of the channels of one part."""
    builder, tokens, (kept, channels) = Builder(), size("tokens"), layout.shape
    tap_count = kept // dilation + 1
    inputs, taps = [], []
    for width in widths:
        inputs.append(builder.tensor("inputs", (tokens, width), "float32"))
        taps.append(builder.vector("taps", tap_count * width))
    biases = builder.vector("bias", channels) if bias else None
    slots = Slots(builder, layout)
    outputs = builder.tensor("outputs", (tokens, channels), "float32")

    *first_spans, spans = accumulate((-(-width // TASK_CHANNELS) for width in widths), initial=0)
    with builder.parallel(spans * slots.sequences) as task:
        span, turn = builder.let(quotient(task, slots.sequences)), slots.turn(remainder(task, slots.sequences))
        part = builder.let(sum((index(span >= first) for first in first_spans[1:]), index(0)))
        width, column = builder.let(choose(part, widths)), (span - choose(part, first_spans)) * TASK_CHANNELS
        channel = builder.let(choose(part, list(accumulate(widths[:-1], initial=0))) + column)
        count = builder.let(smaller(width - column, TASK_CHANNELS))
        source = builder.pin(builder.choose(part, inputs) + 4 * (turn.first * width + column))
        weights = builder.pin(builder.choose(part, taps) + 4 * column)
        zeros = builder.stack(4 * TASK_CHANNELS)
        with builder.when(turn.fresh > 0), builder.loop(TASK_CHANNELS // LANES) as at:
            (zeros + 4 * LANES * at).store(constant(0))

        def history(state: Pointer, row: Expr) -> Pointer:
            return state.at(row * layout.entry_bytes + 4 * channel)

        def input_row(row: Expr) -> Pointer:
            """Rows count from the oldest one that the state holds."""
            old = builder.choose(turn.fresh, [history(turn.before, row), zeros])
            return builder.choose(index(row >= kept), [old, source + 4 * (row - kept) * width])

        with builder.loop(turn.count) as token:
            window = [(input_row(token + tap * dilation), weights + 4 * tap * width) for tap in range(tap_count)]
            destination = builder.pin(outputs + 4 * ((turn.first + token) * channels + channel))
            for offset, floats in _vectors(builder, count, widths):
                (oldest, tap), *others = ([(side + offset).load(floats) for side in pair] for pair in window)
                total = multiply(oldest, tap)
                for values, tap in others:
                    total = fma(values, tap, total)
                if biases:
                    total += (biases + 4 * channel + offset).load(floats)
                if activation:
                    total = apply(builder, getattr(formulas, activation), total)
                (destination + offset).store(total)
        # Oldest first, so that in place a row is read before it is written.
        with builder.loop(kept) as row:
            latest = input_row(turn.count + row)
            for offset, floats in _vectors(builder, count, widths):
                (history(turn.after, row) + offset).store((latest + offset).load(floats))
    return builder.finish()


def _vectors(builder: Builder, count: Expr, widths: Sequence[int]) -> Iterator[tuple[Expr, str]]:
    """Yield an offset and a type inside a loop over whole vectors, then inside one over any floats that are left."""
    with builder.loop(quotient(count, LANES)) as at:
        yield builder.let(4 * LANES * at), vector("float32", LANES)
    if any(width % LANES for width in widths):
        with builder.loop(remainder(count, LANES)) as at:
            yield builder.let(4 * (count - 1 - at)), "float32"
