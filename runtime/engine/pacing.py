"""How much prompt a step can take on without stalling the answers that stream beside it."""

import math

from precast.runtime.bundle.manifest import Manifest
from precast.runtime.cache.groups import KINDS
from precast.runtime.cache.sequence import Batch

STEP_SECONDS = 0.25
LEAST_COST = 24.0
"""Prompts get this much of any step, however slow the machine: a smaller piece mostly waits for memory."""
_ATTENTION_SLOWDOWN = 3
"""A multiply-add of attention, in float32, beside one of a matmul."""


class Pacer:
    """Counts cost in tokens at position 0, and learns how much of it the machine does in a second.

    Timing decides only how a prompt is cut into chunks, which changes no bit of its answer.
    """

    def __init__(self, doubling_position: float) -> None:
        self._doubling_position = doubling_position
        self.allowance = 2 * LEAST_COST

    @classmethod
    def for_model(cls, manifest: Manifest) -> "Pacer":
        decoder = manifest.decoder
        matrices = (tensor for tensor in manifest.tensors if decoder.vocab_size not in tensor.shape)
        weights = sum(math.prod(tensor.shape) * manifest.share_read(tensor) for tensor in matrices)
        layers = sum(group.layers for group in decoder.cache_groups if KINDS[group.kind].paged)
        attention = 2 * decoder.hidden_size * max(1, layers)
        return cls(max(1.0, weights / (_ATTENTION_SLOWDOWN * attention)))

    def token_cost(self, position: float) -> float:
        return 1 + position / self._doubling_position

    def record(self, batch: Batch, seconds: float) -> None:
        if all(chunk.stop - chunk.start == 1 for chunk in batch.chunks):
            return
        cost = sum((chunk.end - chunk.start) * self.token_cost((chunk.start + chunk.end) / 2) for chunk in batch.chunks)
        if cost >= LEAST_COST / 2 and seconds > 0:
            measured = STEP_SECONDS * cost / seconds
            # A slow step counts at once, and a quick one by half.
            self.allowance = min(measured, (self.allowance + measured) / 2)
