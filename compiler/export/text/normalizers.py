"""A tokenizer's normalizers, as the steps that `c/normalize.c` runs."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from precast.compiler.export.text import charsmap
from precast.compiler.export.text.characters import POINTS, Json, characters, normalized, ranges, spaces
from precast.compiler.export.text.patterns import NO_PATTERN, pattern, saved_pattern
from precast.compiler.export.text.tables import Array, Field, Tables, refuse

_MAP, _REPLACE, _PREPEND, _STRIP, _REORDER, _COMPOSE, _CHARSMAP, _FINAL_SIGMA = range(8)
_IF_MISSING, _IF_FIRST = 1, 2
_ITSELF = b"\xff"
_NFD, _NFC = {"type": "NFD"}, {"type": "NFC"}
_LAST_MARK, _FIRST_MARK = "\u0345", "\u0334"
"""Of the highest combining class and the lowest."""
_NOTHING = Array()


def steps(tables: Tables, normalizer: Json | None) -> Iterator[Field]:
    """Yield the steps of a `normalizer` or a `piece_normalizer`, as `tokenizers` saves them."""
    match normalizer:
        case None | {"type": "Replace", "pattern": {"String": ""}}:
            pass
        case {"type": "Sequence", "normalizers": parts}:
            for part in parts:
                yield from steps(tables, part)
        case {"type": "Lowercase" | "StripAccents" | "Nmt"}:
            yield _map(tables, _changes(normalizer))
        case {"type": "NFD" | "NFKD" | "NFC" | "NFKC" as form}:
            classes = ranges(tables, _combining_classes())
            yield _map(tables, _changes({"type": form.replace("C", "D")}))
            yield _step(_REORDER, table=classes)
            if form.endswith("C"):
                yield _step(_COMPOSE, table=classes, data=_compositions(tables))
        case {"type": "BertNormalizer", "lowercase": lowercase, "strip_accents": strips}:
            yield _map(tables, _changes({**normalizer, "lowercase": False, "strip_accents": False}))
            strips = lowercase if strips is None else strips
            yield from steps(tables, _NFD if strips else None)
            changes = _changes({**normalizer, "clean_text": False, "handle_chinese_chars": False})
            gone = _changes(_NFD) if strips else {}
            yield _map(tables, {old: new for old, new in changes.items() if old not in gone})
        case {"type": "Precompiled", "precompiled_charsmap": saved}:
            changes = charsmap.short_entries(saved)
            lexicon = tables.lexicon({old.encode(): index for index, old in enumerate(changes)})
            texts = tables.array([tables.text(new) for new in changes.values()])
            yield _step(_CHARSMAP, table=lexicon, data=texts, regex=charsmap.cluster_pattern(tables))
        case {"type": "Replace", "pattern": saved, "content": content}:
            yield _step(_REPLACE, data=tables.text(content), regex=saved_pattern(tables, saved))
        case {"type": "Strip", "strip_left": left, "strip_right": right}:
            yield _step(_STRIP, left + 2 * right, ranges(tables, spaces()))
        case {"type": "Prepend", "prepend": prefix}:
            yield _step(_PREPEND, data=tables.text(prefix))
        case {"type": "PrefixSpace"}:
            yield _step(_PREPEND, _IF_MISSING, data=tables.text(" "))
        case {"type": "Metaspace", "replacement": mark, "prepend": when, "whitespace_match": kind}:
            any_space = kind == "any_unicode"
            yield from steps(tables, {"type": "Strip", "strip_left": True, "strip_right": True} if any_space else None)
            regex = pattern(tables, rf"\s+{re.escape(mark)}?" if any_space else " ")
            yield _step(_REPLACE, data=tables.text(mark), regex=regex)
            if when != "never":
                yield _step(_PREPEND, _IF_MISSING | _IF_FIRST * (when == "first"), data=tables.text(mark))
        case _:
            refuse(f"the tokenizer's normalizer {json.dumps(normalizer)[:200]}")


def python_lowercase(tables: Tables) -> list[Field]:
    """Return the steps of `str.lower`."""
    cased = np.array([f"{each}\u03a3".lower().endswith("\u03c2") for each in characters()])
    passed = np.array([f"a{each}\u03a3".lower().endswith("\u03c2") for each in characters()])
    changes = {each: each.lower() for each in characters() if each.lower() != each}
    return [_step(_FINAL_SIGMA, table=ranges(tables, np.where(cased, 1, 2 * passed))), _map(tables, changes)]


def _step(
    kind: int, flags: int = 0, table: Array = _NOTHING, data: Array = _NOTHING, regex: Field = NO_PATTERN
) -> Field:
    return kind, flags, table, data, regex


def _map(tables: Tables, changes: Mapping[str, str]) -> Field:
    texts = {_ITSELF: 0}
    indices = [
        texts.setdefault(new.encode().replace(old.encode(), _ITSELF), len(texts)) for old, new in changes.items()
    ]
    table = ranges(tables, _function(dict(zip(changes, indices, strict=True))))
    return _step(_MAP, table=table, data=tables.array(list(map(tables.text, texts))))


def _function(values: Mapping[str, int]) -> NDArray[np.uint32]:
    function = np.zeros(len(POINTS), np.uint32)
    function[np.searchsorted(POINTS, list(map(ord, values)))] = list(values.values())
    return function


def _changes(normalizer: Json) -> dict[str, str]:
    return _saved_changes(json.dumps(normalizer, sort_keys=True))


@functools.cache
def _saved_changes(normalizer: str) -> dict[str, str]:
    results = normalized(json.loads(normalizer), characters())
    return {old: new for old, new in zip(characters(), results, strict=True) if old != new}


@functools.cache
def _combining_classes() -> NDArray[np.uint32]:
    """Return numbers in the order of the classes, by seeing how marks are sorted."""
    decomposed = _changes(_NFD)
    probes = [_LAST_MARK + each + _FIRST_MARK for each in characters() if each not in decomposed]
    marks = [probe[1] for probe, result in zip(probes, normalized(_NFD, probes), strict=True) if probe != result]
    ordered = normalized(_NFD, ["".join(marks)])[0]
    swapped = [second + first for first, second in itertools.pairwise(ordered)]
    rises = (pair != result for pair, result in zip(swapped, normalized(_NFD, swapped), strict=True))
    return _function(dict(zip(ordered, itertools.accumulate(rises, initial=1), strict=True)))


def _compositions(tables: Tables) -> Array:
    """A composed character is made of its last part, and of what the others compose to."""
    parts = {whole: each for whole, each in _changes(_NFD).items() if len(each) > 1}
    wholes, starts = normalized(_NFC, parts.values()), normalized(_NFC, (each[:-1] for each in parts.values()))
    rows: dict[str, int] = {}
    pairs = {
        (rows.setdefault(start, len(rows) + 1), ord(each[-1])): ord(whole)
        for each, whole, start in zip(parts.values(), wholes, starts, strict=True)
        if len(whole) == len(start) == 1
    }
    return tables.array([ranges(tables, _function(rows)), *tables.pairs(pairs, len(rows) + 1)])
