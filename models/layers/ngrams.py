"""Embeddings of hashed n-grams, which are added to a residual of several streams."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from precast.models import ops
from precast.models.layers.basic import DecoderConfig, linear
from precast.models.layers.caches import Cache, State, Step
from precast.models.layers.states import Convolution, state_slots
from precast.models.layers.streams import StreamNorm, Streams
from precast.models.ops import Constant, Tensor, Weight, formulas
from precast.models.ops.formulas import Formula


@dataclass(frozen=True, kw_only=True)
class NgramConfig:
    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    boundary: int
    """As `ops.HashNgrams` has them."""
    rows: int
    width: int
    """That of all heads together."""
    taps: int


@dataclass(frozen=True)
class TokenMarks:
    """The decoder's `layer_inputs`: for each block, a token's mark once for each token of the longest n-gram."""

    width: int

    def __call__(self, tokens: Tensor, embeddings: Tensor) -> Tensor:
        return ops.mark_tokens(tokens, self.width)


class NgramEmbedding:
    """Adds a value to each stream as far as a key agrees with it, and a dilated convolution of what it has added."""

    def __init__(self, name: str, decoder: DecoderConfig, streams: Streams, config: NgramConfig, layer: int) -> None:
        self.config, self.streams, self.size = config, streams, decoder.hidden_size
        length, width, inner = len(config.multipliers), streams.count * self.size, f"{name}.ple_embedding"
        shape = config.rows, config.width // len(config.sizes)
        self.table = Weight(f"{inner}.ngram_embedding.weight", shape, "table")
        self.constants = [
            Constant(f"{inner}.layer_multipliers", config.multipliers),
            Constant(f"{inner}.ngram_heads_vocab_sizes", config.sizes),
            Constant(f"{inner}.ngram_heads_offsets", tuple(accumulate(config.sizes[:-1], initial=0))),
        ]
        self.key = linear(f"{name}.key_proj", config.width, width)
        self.value = linear(f"{name}.value_proj", config.width, self.size)
        self.key_norm, self.query_norm, self.value_norm = (
            StreamNorm(f"{name}.norm_{part}", decoder, streams) for part in ("key", "query", "conv")
        )
        self.convolution = Convolution(f"{name}.conv1d", width, config.taps, "silu", dilation=length)
        self.cache = Cache(layer, State((("marks", (length - 1, length)), ("history", self.convolution.history))))

    def look_up(self, step: Step) -> Tensor:
        config = self.config
        # Channel n has a single tap, which gives it the mark of n tokens ago.
        delays = ops.fixed_vector(np.eye(len(config.multipliers))[::-1])
        marks = ops.convolve([(step.layer_input, delays)], state_slots(step, self.cache, "marks"), activation=None)
        return ops.embed(ops.hash_ngrams(marks, config.multipliers, config.sizes, config.boundary), self.table)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        embeddings = self.look_up(step)
        keys, values = self.key(embeddings), self.value(embeddings)
        products = ops.dot_streams(self.key_norm(keys), self.query_norm(x), self.streams.count)
        gates = ops.elementwise(lambda x: formulas.sigmoid(_signed_root(x * self.size**-0.5)), products)
        gated = ops.elementwise(lambda gate, value: gate * value, gates, self.streams(values, step))
        local = self.convolution(self.value_norm(gated), state_slots(step, self.cache, "history"))
        return ops.elementwise(lambda x, gated, local: x + (gated + local), x, gated, local)


def _signed_root(x: Formula) -> Formula:
    sign = formulas.clamp(formulas.clamp(x, 1) * 1e30, 1)
    return sign * formulas.sqrt(formulas.at_least(formulas.at_least(x, -x), 1e-6))
