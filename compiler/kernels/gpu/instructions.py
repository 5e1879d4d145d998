"""What differs between CUDA and Metal, beyond the spelling of the primitives in `cuda.h` and `metal.h`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Instructions:
    shared_bytes: int
    """What a block may declare."""
    accumulators: int
    """The float32 sums that a thread can keep in registers, beside their operands."""
    stages: int
    """Of a pipeline, at most. More than two help only where copies are asynchronous."""
    counts_arrivals: bool
    """Whether the last block of some can read what the others wrote, and so spare a launch. Metal promises no order."""
    plain_tokens: int
    """Steps of up to this many tokens cost less in plain multiply-adds than on the matrix unit, which takes eight."""


CUDA = Instructions(shared_bytes=48 * 1024, accumulators=128, stages=4, counts_arrivals=True, plain_tokens=0)
METAL = Instructions(shared_bytes=32 * 1024, accumulators=64, stages=2, counts_arrivals=False, plain_tokens=2)

INSTRUCTIONS = {"cuda": CUDA, "metal": METAL}
"""By device."""
