"""The indexer of sparse attention."""

from dataclasses import dataclass

import numpy as np

from precast.models import ops
from precast.models.layers.basic import DecoderConfig, RMSNorm, stacked_linears
from precast.models.layers.caches import Cache, Pages, State, Step
from precast.models.layers.states import state_slots
from precast.models.ops import Budget, Picks, Tensor


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    head_size: int
    budget: Budget


class Indexer:
    """Picks the blocks that each token attends to. A block's key is the norm of the mean of its tokens' keys."""

    def __init__(self, name: str, decoder: DecoderConfig, config: IndexerConfig, layer: int) -> None:
        size, block_size = config.head_size, config.budget.block_size
        self.config, self.rope = config, decoder.rope
        self.inputs = stacked_linears(f"{name}.index_qk_proj", decoder.hidden_size, [config.heads * size, size])
        self.query_norm, self.key_norm = (RMSNorm(f"{name}.{side}_layernorm", decoder, size) for side in "qk")
        widths = {"keys": size, "rotations": 2 * len(self.rope.frequencies)}
        self.recent = Cache(layer, State(tuple((name, (block_size - 1, width)) for name, width in widths.items())))
        self.cache = Cache(layer, Pages(heads=1, head_size=size // block_size, rope=None, latent=size // block_size))

    def __call__(self, x: Tensor, step: Step) -> Picks:
        size, budget = self.config.head_size, self.config.budget
        queries, keys = (projection(x) for projection in self.inputs)
        queries = step.rotate(self.query_norm(queries), self.rope, size)
        taps = ops.fixed_vector(np.full((budget.block_size, size), 1 / budget.block_size))
        keys = self.key_norm(ops.convolve([(keys, taps)], state_slots(step, self.recent, "keys"), activation=None))
        # A block turns as its first token does, which may have come in an earlier step, or lie in an image.
        rotations = step.rotations(self.rope)
        delay = ops.fixed_vector(np.outer(np.eye(budget.block_size)[0], np.ones(ops.width_of(rotations))))
        delayed = ops.convolve([(rotations, delay)], state_slots(step, self.recent, "rotations"), activation=None)
        pool, layer = step.paged[self.cache]
        keys = ops.rope(keys, delayed, size)
        pool.data = ops.append_blocks(pool.data, keys, step.positions, pool.slots, pages=pool.pages, layer=layer)
        sequences = step.query_starts, step.kv_lengths, pool.page_table
        return ops.pick_blocks(queries, pool.data, *sequences, budget=budget, pages=pool.pages, layer=layer)
