"""What `tokenizers` makes of each character, found by running it.

Its parts follow several versions of Unicode, and none is Python's. So no property is taken from another source.
"""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from precast.compiler.export.text.tables import Array, Tables
from precast.runtime.chat.tokenizer import BYTE_LEVEL

Json = Mapping[str, Any]
Members = NDArray[np.bool_]
"""A set of characters, as a flag for each of `POINTS`."""

_PLANE = 0x10000
_UNIFORM = [0xE1000, *(plane * _PLANE + at for plane in (*range(4, 14), 15, 16) for at in (0, 0xFFFE)), 0xEFFFE]
POINTS = np.sort(np.r_[:0xD800, 0xE000 : 4 * _PLANE, 0xE0000:0xE1000, _UNIFORM])
"""The characters that are tried. Where a plane is empty or private, each stands for those up to the next."""
_SEPARATOR = "<next>"


@functools.cache
def characters() -> str:
    return POINTS.astype("<u4").tobytes().decode("utf-32-le")


def is_tried(point: int) -> bool:
    return point < 4 * _PLANE or 0xE0000 <= point < 0xE1000


def members(text: str) -> Members:
    return np.isin(POINTS, np.frombuffer(text.encode("utf-32-le"), "<u4"))


def ranges(tables: Tables, values: NDArray[Any]) -> Array:
    """Store a function of characters, given its value for each of `POINTS`."""
    starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
    return tables.array(np.stack([POINTS[starts], values[starts]], axis=1))


def normalized(normalizer: Json, texts: Iterable[str]) -> list[str]:
    model = {"type": "BPE", "byte_level": True, "vocab": BYTE_LEVEL, "merges": []}
    # No text has the byte 255.
    ids = _encode(texts, len(BYTE_LEVEL), model=model, normalizer=normalizer).clip(max=255)
    return [each.decode() for each in ids.astype(np.uint8).tobytes().split(b"\xff")]


def word_counts(pre_tokenizer: Json, texts: Iterable[str]) -> NDArray[np.intp]:
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    return np.diff(np.flatnonzero(np.r_[1, _encode(texts, 1, model=model, pre_tokenizer=pre_tokenizer), 1])) - 1


@functools.cache
def matching(regex: str, syntax: str = "fancy_regex") -> Members:
    """Return the characters that a regex for one character matches."""
    remover = {"type": "Replace", "pattern": {"Regex": {"pattern": f"(?:{regex})+", "syntax": syntax}}, "content": ""}
    return ~members(normalized(remover, [characters()])[0])


@functools.cache
def spaces() -> Members:
    return matching(r"\s")


@functools.cache
def word_characters() -> Members:
    """Return those beside which an added token is not a single word."""
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    word = {"id": 2, "content": "<word>", "single_word": True}
    ids = _encode((f"{each}<word>" for each in characters()), 1, word, model=model)
    return np.asarray(ids[np.r_[np.flatnonzero(ids == 1), len(ids)] - 1] != 2)


def _encode(texts: Iterable[str], separator: int, *more: Json, **parts: Json) -> NDArray[np.uint32]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added: Sequence[Json] = [{"id": separator, "content": _SEPARATOR}, *more]
    document = {"version": "2.0", "added_tokens": [{**flags, **each} for each in added], **parts}
    return np.array(tokenizers.Tokenizer.from_str(json.dumps(document)).compile().encode(_SEPARATOR.join(texts)).ids)
