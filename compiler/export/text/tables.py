"""Writes the arrays and structs of `c/tables.h`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from precast.runtime.errors import CompileError

NONE = 2**32 - 1
_HEADER_BYTES = 512

Field = int | Sequence["Field"]
"""A word, or a struct of fields."""


class Array(NamedTuple):
    offset: int = 0
    length: int = 0


def refuse(what: str) -> NoReturn:
    raise CompileError(f"An export cannot reproduce {what}. --tokens-only exports without the tokenizer and template.")


class Tables:
    """One block of memory, in which equal arrays are stored once."""

    def __init__(self) -> None:
        self._memory = bytearray(_HEADER_BYTES)
        self._offsets: dict[tuple[bytes, int], int] = {}

    def text(self, text: str | bytes) -> Array:
        data = text.encode() if isinstance(text, str) else text
        return Array(self._store(data, 1), len(data))

    def array(self, items: Sequence[Field] | NDArray[np.integer]) -> Array:
        words = items if isinstance(items, np.ndarray) else list(_words(items))
        return Array(self._store(np.asarray(words, "<u4").tobytes(), 4), len(items))

    def doubles(self, values: Sequence[float]) -> Array:
        return Array(self._store(np.asarray(values, "<f8").tobytes(), 8), len(values))

    def lexicon(self, values: Mapping[bytes, int]) -> Array:
        entries = [(*self.text(key), values[key]) for key in sorted(values) if key]
        return self.array(np.array(entries, np.uint32))

    def pairs(self, values: Mapping[tuple[int, int], int], rows: int) -> tuple[Array, Array]:
        """Return where each row starts, and the pairs."""
        pairs = np.array([(*pair, value) for pair, value in values.items()], np.uint32).reshape(-1, 3)
        pairs = pairs[np.lexsort((pairs[:, 1], pairs[:, 0]))]
        return self.array(np.searchsorted(pairs[:, 0], np.arange(rows + 1))), self.array(pairs[:, 1:])

    def finish(self, header: Field) -> bytes:
        data = np.asarray(list(_words([header])), "<u4").tobytes().ljust(_HEADER_BYTES, b"\0")
        return data + self._memory[_HEADER_BYTES:]

    def _store(self, data: bytes, alignment: int) -> int:
        if (offset := self._offsets.get((data, alignment))) is None:
            self._memory += bytes(-len(self._memory) % alignment)
            offset = self._offsets[data, alignment] = len(self._memory)
            self._memory += data
        return offset


def _words(fields: Iterable[Field]) -> Iterator[int]:
    for field in fields:
        if isinstance(field, int):
            yield field
        else:
            yield from _words(field)
