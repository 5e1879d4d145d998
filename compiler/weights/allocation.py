"""Sharing a number of bytes among matrices, so that the sum of their effects is least."""

import heapq
from collections.abc import Mapping

from precast.compiler.formats import FITTED, Q8
from precast.compiler.weights.tensors import size_in
from precast.models.ops import Weight
from precast.runtime.bundle.manifest import TensorFormat

LADDER = (*FITTED, Q8)

DISTORTION = dict(zip(LADDER, (0.101, 0.0244, 0.0058, 0.00165, 0.00041, 0.000029), strict=True))
"""The mean squared error of normal weights of variance 1. A matrix's effect is taken to be in proportion."""


def allocate(sensitivities: Mapping[Weight, float], budget: int) -> dict[Weight, TensorFormat]:
    """Start from the smallest formats, and keep taking the step up that fits and gains most for each byte.

    A sensitivity is a matrix's effect for each unit of `DISTORTION`.
    """
    formats = dict.fromkeys(sensitivities, LADDER[0])
    budget -= sum(size_in(LADDER[0], weight) for weight in formats)
    steps: list[tuple[float, str, int, Weight, TensorFormat]] = []

    def offer(weight: Weight) -> None:
        held = formats[weight]
        for better in LADDER[LADDER.index(held) + 1 :][:1]:
            cost = size_in(better, weight) - size_in(held, weight)
            gain = sensitivities[weight] * (DISTORTION[held] - DISTORTION[better])
            heapq.heappush(steps, (-gain / cost, weight.name, cost, weight, better))

    for weight in formats:
        offer(weight)
    while steps:
        *_, cost, weight, better = heapq.heappop(steps)
        if cost <= budget:
            formats[weight], budget = better, budget - cost
            offer(weight)
    return formats
