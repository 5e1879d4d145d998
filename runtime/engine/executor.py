"""Turns chunks into the inputs of a program. Kernels check no index, so every one is checked on its way there."""

from array import array
from collections.abc import Collection, Iterator
from typing import Any, Self

import numpy as np

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.manifest import Decoder
from precast.runtime.cache.groups import Cache, managers_for
from precast.runtime.cache.manager import Manager, Match, all_below
from precast.runtime.cache.sequence import Chunk, Move, Sequence
from precast.runtime.device.arrays import INT32, Ints
from precast.runtime.device.orders import Order, pack
from precast.runtime.device.program import Program, open_program
from precast.runtime.engine.media import MediaInputs
from precast.runtime.request import Request, Sampling


class Executor:
    def __init__(self, program: Program, decoder: Decoder, cache: Cache, media: MediaInputs | None = None) -> None:
        """The program's pools must have the cache's sizes, as `open` gives them."""
        self.program = program
        self.cache = cache
        self.groups = decoder.cache_groups
        self.limits = decoder.limits
        self._media = media
        self._vocab_size = decoder.vocab_size
        self._adapters = {adapter.name: adapter.start for adapter in decoder.adapters}
        self._names: dict[Manager, list[tuple[str, int]]] = {}
        """The parameters that each manager fills, with the place of each among its indices."""
        for index, group in enumerate(self.groups):
            manager = cache.manager_of(group)
            names = self._names.setdefault(manager, [])
            names += [(f"{name}{index}", place) for place, name in enumerate(manager.inputs)]

    @classmethod
    def open(cls, bundle: Bundle, cache: Cache, threads: int, device: int | None = None, drafts: bool = False) -> Self:
        """Load a bundle's code, with a pool for each of its groups in a cache. One that `drafts` sees no image."""
        decoder = bundle.manifest.decoder
        pages = [cache.manager_of(group).pages + 1 for group in decoder.cache_groups]
        media = MediaInputs(bundle.manifest, blind=drafts) if bundle.manifest.components.image_encoder else None
        return cls(open_program(bundle, pages, threads, device), decoder, cache, media)

    @classmethod
    def for_one_text(cls, bundle: Bundle, tokens: int, threads: int, device: int | None = None) -> Self:
        """Load a bundle's code, with just the cache to `read` so many tokens."""
        decoder = bundle.manifest.decoder
        managers = managers_for(decoder.cache_groups, decoder.limits.step_tokens)
        cache = Cache([manager.sized(-(-tokens // manager.page_tokens)) for manager in managers])
        return cls.open(bundle, cache, threads, device)

    def run(self, chunks: list[Chunk], outputs: list[list[int]]) -> Iterator[Any]:
        """Run one step, and yield the logits of each chunk's `outputs` in order, a few rows at a time.

        A piece is valid until the next one is taken, so scoring a prompt never holds all of its logits.
        """
        return self.launch(self.inputs(chunks, outputs), sum(map(len, outputs)))

    def launch(self, inputs: dict[str, Ints], rows: int) -> Iterator[Any]:
        """Like `run`, from what `inputs` gave."""
        hidden = self.program.step(inputs)
        for start in range(0, rows, self.limits.head_rows):
            yield self.program.head(hidden[start : start + self.limits.head_rows])

    def sample(self, logits: Any, orders: list[Order], vocabulary: int) -> Ints:
        """Return the pick for each row, given orders that have no edit or mask."""
        return self.program.sample(logits, pack(dict(enumerate(orders)), len(logits), vocabulary)[0])()

    def read(self, tokens: Collection[int], step_tokens: int) -> Iterator[Any]:
        """Run a text by itself in an idle cache, and yield the logits of all but its last token, as `run` does."""
        sequence = Sequence(Request(prompt=tuple(tokens), sampling=Sampling(), seed=0), len(tokens))
        self.cache.start(sequence, Match(0, 0, 0))
        try:
            while (start := sequence.computed) < len(tokens) - 1:
                chunk = Chunk(sequence, start, self.cache.extend(sequence, min(start + step_tokens, len(tokens) - 1)))
                yield from self.run([chunk], [list(range(start, chunk.stop))])
                self.cache.advance(chunk, chunk.stop)
        finally:
            self.cache.finish(sequence, suspect=True)

    def move(self, move: Move) -> None:
        slots, page_tokens = {*move.sources, *move.destinations}, self.cache.page_tokens
        if not (
            len(slots) == 2 * len(move.sources) == 2 * len(move.destinations)
            and page_tokens <= min(slots) <= max(slots) < min(map(len, self.program.pools)) * page_tokens
            and abs(move.distance) < self.limits.context
        ):
            raise IndexError("A copy of cached positions overlaps itself or leaves the pool.")
        for start in range(0, len(move.sources), self.limits.step_tokens):
            piece = slice(start, start + self.limits.step_tokens)
            destinations = np.array(move.destinations[piece], INT32)
            for group in range(len(self.groups)):
                self.program.edit_pool("copy_pages", group, np.array(move.sources[piece], INT32), destinations)
                if move.distance:
                    self.program.edit_pool("rotate_keys", group, destinations, np.array([move.distance], INT32))

    def inputs(self, chunks: list[Chunk], outputs: list[list[int]]) -> dict[str, Ints]:
        # Plain arrays until the end: at these sizes, each call into NumPy costs more than the work it does.
        tokens, positions, rows = array("i"), array("i"), array("i")
        query_starts, kv_lengths = array("i", [0]), array("i")
        for chunk, wanted in zip(chunks, outputs, strict=True):
            start, end = chunk.start, chunk.end
            known = 0 <= chunk.stop <= len(chunk.sequence.tokens)
            if not (known and 0 <= start < end <= self.limits.context):
                raise IndexError(f"Positions {start} to {end} leave their sequence or the context.")
            for position in wanted:
                if not start <= position < end:
                    raise IndexError(f"Position {position} is not in its chunk.")
                rows.append(len(tokens) + position - start)
            tokens += chunk.sequence.tokens[start : chunk.stop]
            if chunk.draft:
                tokens.extend(chunk.draft[max(0, start - chunk.stop) :])
            positions.extend(range(start, end))
            query_starts.append(len(tokens))
            kv_lengths.append(end)
        if len(tokens) > self.limits.step_tokens or len(chunks) > self.limits.step_sequences or len(rows) > len(tokens):
            raise IndexError(f"A step of {len(tokens)} tokens in {len(chunks)} sequences is past the bundle's limits.")
        if not all_below(tokens, self._vocab_size):
            raise IndexError("A token is outside the vocabulary.")
        inputs = {
            "token_ids": np.frombuffer(tokens, INT32),
            "positions": np.frombuffer(positions, INT32),
            "query_starts": np.frombuffer(query_starts, INT32),
            "kv_lengths": np.frombuffer(kv_lengths, INT32),
            # A step has at least one output, needed or not.
            "output_rows": np.frombuffer(rows or array("i", [0]), INT32),
        }
        if self._media:
            self._media.add(chunks, inputs)
        if self._adapters:
            # A draft model has none of the large model's adapters, and drafts without them.
            starts = [self._adapters.get(chunk.sequence.request.adapter, 0) for chunk in chunks]
            inputs["adapters"] = np.repeat(np.array(starts, INT32), [chunk.end - chunk.start for chunk in chunks])
            inputs["output_adapters"] = inputs["adapters"][inputs["output_rows"]]
        for manager, names in self._names.items():
            indices = manager.indices(chunks, max(kv_lengths))
            for name, place in names:
                inputs[name] = indices[place]
        return inputs
