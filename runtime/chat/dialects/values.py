"""Readers of an argument's value in each notation, which all give JSON."""

import codecs
import itertools
import json
import math
import re
import string
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from precast.runtime.chat.dialects.dialect import Wrapping
from precast.runtime.chat.dialects.stream import Piece, Reader, Stream
from precast.runtime.chat.messages import Schema
from precast.runtime.chat.subset import resolve

TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
_TYPE_NAMES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_MOST_ALTERNATIVES = 256
_JSON_PLAIN = re.compile(r'[^"\\{}]+|.', re.DOTALL)
_WORD = re.compile(r"[^\s,:()\[\]{}]*")
_ESCAPE_LENGTHS = {"x": 4, "u": 6, "U": 10}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/", "\\": "\\", "'": "'", '"': '"'}


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def types_of(parameters: Schema | None, name: str) -> Collection[str]:
    """Return the types that a tool's schema allows one argument. Where it does not say, that is all of them."""
    root = parameters or {}
    pending, listed, others = [root], list[Any](), list[Any]()
    for each in itertools.islice(pending, _MOST_ALTERNATIVES):
        if isinstance(each, Mapping):
            if isinstance(properties := each.get("properties"), dict) and name in properties:
                listed.append(properties[name])
            others += filter(None, [each.get("additionalProperties")])
            pending += _parts(root, each)
    return allowed_types(root, listed or others or [True])


def allowed_types(root: Schema, schemas: Iterable[Any]) -> Collection[str]:
    """Return the types that any of some parts of a schema allows, or more."""
    pending, types = list(schemas), set[str]()
    for count, each in enumerate(pending):
        match each:
            case _ if count > _MOST_ALTERNATIVES:
                return TYPES
            case {"const": value}:
                types.add(type_name(value))
            case {"enum": list(listed)}:
                types.update(map(type_name, listed))
            case {"type": str(kind)}:
                types.add(kind)
            case {"type": list(kinds)}:
                types.update(map(str, kinds))
            case dict() if parts := _parts(root, each):
                pending += parts
            case _ if each is not False and each != {"not": {}}:
                return TYPES
    return types


def _parts(root: Schema, schema: Schema) -> list[Any]:
    """Return what a schema refers to, and what it is a union or an intersection of, up to one too many."""
    lists = (each for each in map(schema.get, ("anyOf", "oneOf", "allOf")) if isinstance(each, list))
    target = resolve(root, schema)
    return [*[target] * (target is not schema), *itertools.islice(itertools.chain(*lists), _MOST_ALTERNATIVES + 1)]


def read_json(stream: Stream) -> Reader[None]:
    """Pass on a JSON object as it is written."""
    while (yield from stream.peek()).isspace():
        stream.skip(1)
    depth, in_string, escaped = 0, False, False
    while True:
        parts = []
        while found := stream.take(_JSON_PLAIN):
            parts.append(text := found[0])
            if in_string:
                in_string, escaped = escaped or text != '"', not escaped and text == "\\"
            else:
                in_string, depth = text == '"', depth + (text == "{") - (text == "}")
            if not depth:
                yield Piece("arguments", "".join(parts))
                return
        yield Piece("arguments", "".join(parts))
        yield None


def read_bare(stream: Stream, wrapping: Wrapping, types: Collection[str], cdata: bool = False) -> Reader[None]:
    """Read any text up to a marker, as the first of `types` that it can be, and as a string last."""
    before, marker = wrapping.before, wrapping.after.strip()
    lead, trail = before[len(before.rstrip()) :], wrapping.after.partition(marker)[0]
    yield from stream.skips(lead)
    ends = [trail + marker, marker]
    if cdata and (yield from stream.skips("<![CDATA[")):
        ends = ["]]>" + marker, marker]
    if set(types) == {"string"}:
        yield Piece("arguments", '"')
        yield from stream.until(ends, _escaped)
        yield Piece("arguments", '"')
    else:
        parts: list[str] = []
        yield from stream.until(ends, parts.append)
        yield Piece("arguments", _typed("".join(parts), types))
    stream.skip(len(next(filter(stream.has, ends))))


def read_literal(stream: Stream, quote: str = "") -> Reader[None]:
    """Read one value as Python or JSON writes it, or with bare names and strings between two of `quote`."""
    depth = 0
    while True:
        first = yield from stream.peek()
        if first.isspace() or first in ",:":
            stream.skip(1)
            if not first.isspace():
                yield Piece("arguments", first + " ")
            continue
        if first in "[]{}":
            stream.skip(1)
            depth += 1 if first in "[{" else -1
            yield Piece("arguments", first)
        elif first in "\"'":
            yield from _read_string(stream, first)
        elif quote and first == quote[0]:
            yield from stream.peek(len(quote))
            stream.skip(len(quote))
            yield from read_bare(stream, Wrapping(quote, quote), {"string"})
        else:
            yield from _read_word(stream)
        if depth <= 0:
            return


def _read_word(stream: Stream) -> Reader[None]:
    """Read a number, a constant or a bare name."""
    parts = [(yield from stream.peek())]
    stream.skip(1)
    while (yield from stream.peek()) and (found := stream.take(_WORD)) and found[0]:
        parts.append(found[0])
    word = "".join(parts)
    is_name = (yield from stream.peek()) == ":"
    yield Piece("arguments", json.dumps(word, ensure_ascii=False) if is_name else _CONSTANTS.get(word, word))


def _read_string(stream: Stream, quote: str) -> Reader[None]:
    stream.skip(1)
    yield Piece("arguments", '"')
    while True:
        yield from stream.until([quote, "\\"], _escaped)
        if (yield from stream.peek()) == quote:
            break
        kind = (yield from stream.peek(2))[1]
        escape = yield from _peek_escape(stream, _ESCAPE_LENGTHS.get(kind, 2))
        if re.fullmatch(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5})", escape):
            stream.skip(len(escape))
            # Kept as an escape, since it may be half of a surrogate pair.
            yield Piece("arguments", json.dumps(codecs.decode(escape, "unicode_escape"))[1:-1])
        else:
            # As in Python, a backslash that escapes nothing stands for itself.
            stream.skip(2)
            yield _escaped(_ESCAPES.get(kind, escape[:2]))
    stream.skip(1)
    yield Piece("arguments", '"')


def _peek_escape(stream: Stream, length: int) -> Reader[str]:
    """Return an escape of some length, or as far as its first character that is no hexadecimal digit."""
    escape = yield from stream.peek(2)
    while len(escape) < length and (len(escape) == 2 or escape[-1] in string.hexdigits):
        escape = yield from stream.peek(len(escape) + 1)
    return escape


def _escaped(text: str) -> Piece:
    return Piece("arguments", json.dumps(text, ensure_ascii=False)[1:-1])


def _typed(text: str, types: Collection[str]) -> str:
    """Return the JSON for a bare value."""
    stream, parts = Stream(), []
    stream.add(text + ",")
    for piece in read_literal(stream):
        if piece is None:
            break
        parts.append(piece.text)
    else:
        try:
            value = json.loads(converted := "".join(parts), parse_constant=_finite, parse_float=_finite)
        except (ValueError, RecursionError):
            pass
        else:
            named = {type_name(value), "integer"} if type(value) is int else {type_name(value)} - {"string"}
            fits = "string" not in types or not named.isdisjoint(types)
            if fits and stream.rest().strip() == ",":
                return converted
    return json.dumps(text, ensure_ascii=False)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value
