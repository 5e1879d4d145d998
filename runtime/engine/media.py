"""The inputs of `step` that a model with an image encoder has besides."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.runtime.bundle.manifest import Manifest
from precast.runtime.cache.sequence import Chunk
from precast.runtime.device.arrays import INT32, Floats, Ints


class MediaInputs:
    def __init__(self, manifest: Manifest, blind: bool) -> None:
        """A `blind` model, such as one that drafts, reads an image's tokens as it would any others."""
        encoder, parameters = manifest.components.image_encoder, manifest.decoder.functions["step"]
        assert encoder is not None
        self._blind, self._step_token = blind, encoder.processing.step_token
        self._has_coordinates, self._two_way = "coordinates" in parameters, "visible" in parameters
        self._nothing = np.zeros((1, len(encoder.outputs) * manifest.decoder.hidden_size), np.float32)

    def add(self, chunks: list[Chunk], inputs: dict[str, NDArray[Any]]) -> None:
        positions = inputs["positions"]
        rows, visible, first = np.zeros(len(positions), INT32), positions + 1, 0
        coordinates = np.repeat(positions[:, None], 3, axis=1) if self._has_coordinates else None
        media: list[Floats] = [self._nothing]
        for chunk in () if self._blind else chunks:
            start, end, sequence = chunk.start, chunk.end, chunk.sequence
            if coordinates is not None and sequence.request.tiles:
                _place_in_three_axes(chunk, coordinates[first : first + end - start])
            for tile in sequence.request.tiles_within(start, end):
                low, high, taken = max(start, tile.start), min(end, tile.end), sum(map(len, media))
                if self._two_way and high < tile.end:
                    raise IndexError(f"A chunk ends at {end}, inside an image whose tokens see each other.")
                place = slice(first + low - start, first + high - start)
                media.append(sequence.features[tile.start][low - tile.start : high - tile.start])
                rows[place], visible[place] = np.arange(taken, taken + high - low), tile.end
                if self._step_token is not None:
                    inputs["token_ids"][place] = self._step_token
            first += end - start
        inputs |= {"media": np.concatenate(media) if media[1:] else self._nothing, "media_rows": rows}
        if coordinates is not None:
            inputs["coordinates"] = coordinates
        if self._two_way:
            inputs["visible"] = visible


def _place_in_three_axes(chunk: Chunk, coordinates: Ints) -> None:
    """Turn positions into a time, a row and a column. An image takes only as many of them as its longer side."""
    start, saved, done = chunk.start, 0, 0
    for tile in chunk.sequence.request.tiles_within(0, chunk.end):
        if tile.end > start:
            within = np.arange(max(start - tile.start, 0), min(chunk.end, tile.end) - tile.start)
            first = max(tile.start - start, 0)
            coordinates[done:first] -= saved
            done = first + len(within)
            coordinates[first:done] = tile.start - saved
            coordinates[first:done, 1:] += np.stack(np.divmod(within, tile.columns), axis=1)
        saved += tile.tokens - max(tile.rows, tile.columns)
    coordinates[done:] -= saved
