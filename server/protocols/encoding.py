"""Writes JSON a piece at a time, so that a long reply is never whole in memory and holds up no other."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

_ITEMS_A_PIECE = 64
_GAP = b"\0"
"""Stands in for a `LazyList`. JSON escapes control characters, so no text can be taken for it."""


class LazyList:
    """A JSON array whose items are made only as it is written."""

    def __init__(self, items: Callable[[], Iterable[Any]]) -> None:
        self.items = items


def encode(document: Any, template: bytes = b"%b") -> Iterator[bytes]:
    """Yield a document's JSON, put into a template. Each piece takes little work to make."""
    lists: list[LazyList] = []

    def put_off(value: LazyList) -> msgspec.Raw:
        lists.append(value)
        return msgspec.Raw(_GAP)

    first, *rest = (template % msgspec.json.encode(document, enc_hook=put_off)).split(_GAP)
    yield first
    for lazy, after in zip(lists, rest, strict=True):
        items, separator = iter(lazy.items()), b""
        yield b"["
        while some := list(islice(items, _ITEMS_A_PIECE)):
            yield separator + msgspec.json.encode(some)[1:-1]
            separator = b","
        yield b"]" + after


def data_event(document: Any) -> Iterator[bytes]:
    return encode(document, b"data: %b\n\n")


def json_line(document: Any) -> Iterator[bytes]:
    return encode(document, b"%b\n")


def named_event(document: dict[str, Any]) -> Iterator[bytes]:
    return encode(document, b"event: %b\ndata: %%b\n\n" % document["type"].encode())
