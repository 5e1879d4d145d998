"""Turns chunks into the arrays that a program takes. Kernels check no index, so every one is checked here."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from precast.runtime.bundle.manifest import Manifest
from precast.runtime.device.program import Ints, Program
from precast.runtime.engine.sequence import Chunk, Move

_INT32 = np.dtype(np.int32)


class Executor:
    def __init__(self, program: Program, manifest: Manifest) -> None:
        self.program = program
        self.limits = manifest.limits
        self._vocab_size = manifest.vocab_size
        self._page_tokens = manifest.cache_groups[0].page_tokens
        self.windows = [group.window for group in manifest.paged_groups]
        """For each paged cache group, its sliding window if it has one."""
        self._pages = [len(pool) for pool in program.pools[: len(self.windows)]]
        self._state_slots = len(program.pools[-1]) if manifest.state_bytes else 0

    def run(self, chunks: Sequence[Chunk], outputs: Sequence[Sequence[int]]) -> Iterator[Any]:
        """Run one step, and yield the logits of each chunk's `outputs` in order, a few rows at a time.

        A piece is valid until the next one is taken, so scoring a prompt never holds all of its logits.
        """
        hidden = self._step(chunks, outputs)
        for start in range(0, sum(map(len, outputs)), self.limits.head_rows):
            yield self.program.head(hidden[start : start + self.limits.head_rows])

    def move(self, move: Move) -> None:
        slots = {*move.sources, *move.destinations}
        if not (
            len(slots) == 2 * len(move.sources) == 2 * len(move.destinations)
            and self._page_tokens <= min(slots) <= max(slots) < min(self._pages) * self._page_tokens
            and abs(move.distance) < self.limits.context
        ):
            raise IndexError("A copy of cached positions overlaps itself or leaves the pool.")
        for start in range(0, len(move.sources), self.limits.step_tokens):
            piece = slice(start, start + self.limits.step_tokens)
            destinations = np.array(move.destinations[piece], np.int32)
            for group in range(len(self._pages)):
                self.program.copy_pages(group, np.array(move.sources[piece], np.int32), destinations)
                if move.distance:
                    self.program.rotate_keys(group, destinations, move.distance)

    def _step(self, chunks: Sequence[Chunk], outputs: Sequence[Sequence[int]]) -> Any:
        # Plain arrays until the end: at these sizes, each call into NumPy costs more than the work it does.
        tokens, positions, rows = array("i"), array("i"), array("i")
        query_starts, kv_lengths = array("i", [0]), array("i")
        for chunk, wanted in zip(chunks, outputs, strict=True):
            start, end = chunk.start, chunk.end
            known = 0 <= chunk.stop <= len(chunk.progress.tokens)
            if not (known and 0 <= start < end <= self.limits.context):
                raise IndexError(f"Positions {start} to {end} leave their sequence or the context.")
            for position in wanted:
                if not start <= position < end:
                    raise IndexError(f"Position {position} is not in its chunk.")
                rows.append(len(tokens) + position - start)
            tokens += chunk.progress.tokens[start : chunk.stop]
            if chunk.draft:
                tokens.extend(chunk.draft[max(0, start - chunk.stop) :])
            positions.extend(range(start, end))
            query_starts.append(len(tokens))
            kv_lengths.append(end)
        if len(tokens) > self.limits.step_tokens or len(chunks) > self.limits.step_sequences or len(rows) > len(tokens):
            raise IndexError(f"A step of {len(tokens)} tokens in {len(chunks)} sequences is past the bundle's limits.")
        if not _all_below(tokens, self._vocab_size):
            raise IndexError("A token is outside the vocabulary.")
        indices = [self._indices(chunks, group, max(kv_lengths)) for group in range(len(self._pages))]
        if self._state_slots:
            indices.append(self._states(chunks))
        return self.program.step(
            np.frombuffer(tokens, _INT32),
            np.frombuffer(positions, _INT32),
            np.frombuffer(query_starts, _INT32),
            np.frombuffer(kv_lengths, _INT32),
            # A step has at least one output, needed or not.
            np.frombuffer(rows or array("i", [0]), _INT32),
            indices,
        )

    def _indices(self, chunks: Sequence[Chunk], group: int, longest: int) -> tuple[Ints, Ints]:
        """Return the slots and the page table of one cache group."""
        size, window = self._page_tokens, self.windows[group]
        slots, table, width = array("i"), array("i"), -(-longest // size)
        for chunk in chunks:
            pages = chunk.progress.pages if window is None else chunk.progress.windows[window]
            used = -(-chunk.end // size)
            if used > len(pages):
                raise IndexError(f"Positions {chunk.start} to {chunk.end} leave their sequence's pages.")
            for position in range(chunk.start, chunk.end):
                slots.append(pages[position // size] * size + position % size)
            table += pages[:used]
            if used < width:
                table.frombytes(bytes(table.itemsize * (width - used)))
        if not _all_below(table, self._pages[group]):
            raise IndexError("A page is outside the pool.")
        return np.frombuffer(slots, _INT32), np.ndarray((len(chunks), width), _INT32, table)

    def _states(self, chunks: Sequence[Chunk]) -> tuple[Ints, Ints]:
        """Return the slots that recurrent layers read and write. Sequences run in any order, so none may interfere."""
        reads = array("i", [chunk.progress.state_in for chunk in chunks])
        writes = array("i", [chunk.progress.state_out for chunk in chunks])
        if not _all_below(reads + writes, self._state_slots) or 0 in writes:
            raise IndexError("A recurrent state is outside the pool.")
        written = set(writes)
        if len(written) < len(writes) or any(
            read != write and read in written for read, write in zip(reads, writes, strict=True)
        ):
            raise IndexError("A sequence would overwrite the recurrent state of another.")
        if any(chunk.draft or (chunk.start == 0) != (chunk.progress.state_in == 0) for chunk in chunks):
            raise IndexError("A recurrent state must start from zeros at position 0 only, and cannot take guesses.")
        return np.frombuffer(reads, _INT32), np.frombuffer(writes, _INT32)


def _all_below(values: "array[int]", limit: int) -> bool:
    if len(values) < 128:
        return min(values) >= 0 and max(values) < limit
    # Read as unsigned, a negative value is a very large one.
    return bool(np.frombuffer(values, np.uint32).max() < limit)
