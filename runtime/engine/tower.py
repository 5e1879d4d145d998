"""Runs the image encoder between steps, a few patches at a time, so that other requests never wait long for it.

Timing decides only where a tile's patches are cut into pieces, which changes no bit of its features.
"""

import time
from collections.abc import Generator, Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.runtime.bundle.images import ImageEncoder, ImageProcessing
from precast.runtime.cache.sequence import Sequence
from precast.runtime.device.arrays import INT32, Floats
from precast.runtime.device.program import Program
from precast.runtime.host.recent import Recent
from precast.runtime.request import Tile

PIECE_SECONDS = 0.1
"""What a piece should take. No further one is begun after this long, so a step waits for at most twice as much."""
LEAST_PATCHES = 16
KEPT_BYTES = 2**28
"""Of features, for the tiles whose pages are not all in the cache when they come again."""


class Tower:
    """Encodes one tile at a time. The sequences that wait for one take turns."""

    def __init__(self, program: Program, encoder: ImageEncoder, width: int, step_tokens: int) -> None:
        """`width` is that of the decoder."""
        self._program, self._encoder, self._width, self._step_tokens = program, encoder, width, step_tokens
        self._recent: Recent[Floats] = Recent(KEPT_BYTES)
        self._line: dict[Sequence, Tile] = {}
        self._work: tuple[Sequence, Tile, Iterator[Floats | None]] | None = None
        self._allowance = 8.0 * LEAST_PATCHES
        """The cost of a piece, in patches of a tile so small that attention costs nothing."""
        self.encoded_tiles = 0

    def advance(self, running: list[Sequence]) -> Iterator[tuple[Sequence, Exception]]:
        """Work for a short while on the tiles that are needed next, and yield any sequence whose tile fails."""
        deadline = time.perf_counter() + PIECE_SECONDS
        self._line_up(running)
        while self._line and time.perf_counter() < deadline:
            sequence, tile = next(iter(self._line.items()))
            self._work = self._work or (sequence, tile, self._encode(tile))
            try:
                features = next(self._work[2])
            except Exception as error:
                self.forget(sequence)
                yield sequence, error
                return
            if features is not None:
                self.encoded_tiles += 1
                self._recent.put(_key(sequence, tile), features, features.nbytes)
                self.forget(sequence)
                self._line_up(running)

    def forget(self, sequence: Sequence) -> None:
        self._line.pop(sequence, None)
        if self._work and self._work[0] is sequence:
            self._work = None

    def _line_up(self, running: list[Sequence]) -> None:
        """Hand out the features that are at hand, and note who waits for others."""
        waiting = {}
        for sequence in running:
            while (tile := sequence.next_unencoded()) and tile.start < sequence.computed + self._step_tokens:
                if (features := self._recent.get(_key(sequence, tile))) is None:
                    waiting[sequence] = tile
                    break
                sequence.features[tile.start] = features
        for sequence in [each for each, tile in self._line.items() if waiting.get(each) is not tile]:
            self.forget(sequence)
        self._line |= waiting

    def _encode(self, tile: Tile) -> Generator[Floats | None, None, None]:
        """Yield None after each piece, and at last the features [tokens, outputs * width]."""
        encoder, processing = self._encoder, self._encoder.processing
        merged, patches, coordinates = processing.merge**2, *_patches(tile, processing)
        count, pages = len(patches), -(-len(patches) // encoder.page_tokens)
        levels = _levels(processing)
        table_rows, table_shares = _table_taps(coordinates, processing)
        by_patch = {"coordinates": coordinates, "table_rows": table_rows, "table_shares": table_shares}
        by_patch |= {"slots": np.arange(count, dtype=INT32), "visible": np.full(count, count, INT32)}
        shared = {"kv_lengths": np.array([count], INT32), "page_table": np.arange(pages, dtype=INT32)[None]}
        shared["pool"] = self._program.image_pool(pages)
        hidden = np.empty((count, encoder.hidden_size), np.float32)
        features = np.empty((tile.tokens, len(encoder.outputs), self._width), np.float32)
        # Attention over twice as many patches as the tower is wide takes about as long as a layer's matrices.
        cost = 1 + count / (2 * encoder.hidden_size)
        for stage in range(encoder.stages):
            name = f"image_stage{stage}"
            for piece in self._pieces(count, cost):
                started, size = time.perf_counter(), piece.stop - piece.start
                inputs = shared | {name: values[piece] for name, values in by_patch.items()}
                inputs["query_starts"] = np.array([0, size], INT32)
                inputs["hidden"] = hidden[piece] if stage else _values(patches[piece], levels, processing)
                hidden[piece] = self._program.encode(name, inputs)
                if "visible" in encoder.functions[name]:
                    measured = PIECE_SECONDS * size * cost / (time.perf_counter() - started)
                    self._allowance = min(measured, (self._allowance + measured) / 2)
                yield None
            for output in (at for at, after in enumerate(encoder.outputs) if after == stage):
                rows = hidden.reshape(tile.tokens, -1)
                for piece in self._pieces(tile.tokens, min(merged, 4)):
                    features[piece, output] = self._program.encode(f"image_output{output}", {"hidden": rows[piece]})
                    yield None
        yield features.reshape(tile.tokens, -1)

    def _pieces(self, count: int, cost: float) -> Iterator[slice]:
        """Cut some rows of a cost each into pieces of about equal size."""
        start = 0
        while (left := count - start) > 0:
            most = min(max(int(self._allowance / cost), LEAST_PATCHES), self._encoder.step_patches)
            size = -(-left // -(-left // most))
            yield slice(start, start + size)
            start += size


def _key(sequence: Sequence, tile: Tile) -> Hashable:
    return sequence.request.cache_salt, tile.digest


def _patches(tile: Tile, processing: ImageProcessing) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Return a tile's patches [count, y, x, channel], token by token, and the row and column of each."""
    patch, merge = processing.patch, processing.merge
    pixels = np.frombuffer(tile.pixels, np.uint8).reshape(tile.rows, merge, patch, tile.columns, merge, patch, 3)
    grid = np.indices((tile.rows * merge, tile.columns * merge), INT32).reshape(
        2, tile.rows, merge, tile.columns, merge
    )
    coordinates = np.ascontiguousarray(grid.transpose(1, 3, 2, 4, 0)).reshape(-1, 2)
    return pixels.transpose(0, 3, 1, 4, 2, 5, 6).reshape(-1, patch, patch, 3), coordinates


def _levels(processing: ImageProcessing) -> Floats:
    """Return what each channel's 256 levels become, rounded as in transformers."""
    mean, deviation = (np.array(each, np.float32)[:, None] for each in (processing.mean, processing.deviation))
    return ((np.arange(256) * processing.rescale).astype(np.float32) - mean) / deviation


def _values(patches: NDArray[np.uint8], levels: Floats, processing: ImageProcessing) -> Floats:
    channels = [levels[channel].take(patches[..., channel]) for channel in range(3)]
    repeated = [each for each in channels for _ in range(processing.frames)]
    return np.stack(repeated, axis=-1 if processing.channels_last else 1).reshape(len(patches), -1)


def _table_taps(coordinates: NDArray[np.int32], processing: ImageProcessing) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the rows of the table of positions that each patch reads, and the share of each."""
    side = processing.table_side
    if processing.table != "grid":
        if coordinates.max() >= side:
            raise IndexError("A patch is outside the table of positions.")
        x_and_y = coordinates[:, ::-1]
        rows = x_and_y + np.array([0, side]) if processing.table == "stacked" else 2 * x_and_y + np.array([0, 1])
        return rows.astype(INT32), np.ones(rows.shape, np.float32)
    # Bilinear, with the corners of the table on those of the tile.
    exact = (coordinates * (side - 1)).astype(np.float32) / np.maximum(coordinates.max(axis=0), 1).astype(np.float32)
    below = np.floor(exact)
    taps = np.minimum(below.astype(INT32)[..., None] + np.arange(2, dtype=INT32), side - 1)
    shares = np.stack([1 - (exact - below), exact - below], axis=-1)
    rows = taps[:, 0, :, None] * side + taps[:, 1, None, :]
    return rows.reshape(-1, 4), (shares[:, 0, :, None] * shares[:, 1, None, :]).reshape(-1, 4)
