"""Text that arrives in pieces, and the ways in which a parser waits for more of it."""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple, TypeVar

from precast.runtime.chat.dialects.dialect import HOLES, KEY, KEY_TEXT, NAME, WORD, WORD_TEXT
from precast.runtime.chat.messages import TOOL_NAME


class Piece(NamedTuple):
    """More of an answer. A `call` holds a tool's name, and its `arguments` follow."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


_T = TypeVar("_T")
Reader = Generator[Piece | None, None, _T]
"""A part of a parser. It yields the pieces that it reads, and None when it needs more text."""

_SPACE = re.compile(r"\s*")


class Stream:
    """The text that a parser has yet to read. No more than some markup is ever kept from one piece to the next."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0

    def add(self, text: str) -> None:
        self._text, self._at = self.rest() + text, 0

    def rest(self) -> str:
        return self._text[self._at :]

    def skip(self, length: int) -> None:
        self._at += length

    def skip_space(self) -> str:
        found = self.take(_SPACE)
        return found[0] if found else ""

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def peek(self, length: int = 1) -> Reader[str]:
        while len(self._text) - self._at < length:
            yield None
        return self._text[self._at : self._at + length]

    def has(self, text: str) -> bool:
        return self._text.startswith(text, self._at)

    def skips(self, text: str) -> Reader[bool]:
        """Pass over a text if it comes next, and say whether it did."""
        for length in range(1, len(text) + 1):
            if (yield from self.peek(length)) != text[:length]:
                return False
        self.skip(len(text))
        return True

    def expect(self, patterns: Sequence[str]) -> Reader[tuple[int, str]]:
        """Read the first of some patterns that comes, and return its index and the name that it holds."""
        regexes = list(map(_regex, patterns))
        while True:
            for index, regex in enumerate(regexes):
                if found := self.take(regex):
                    return index, found[1]
            yield None

    def until(self, markers: Sequence[str], emit: Callable[[str], Piece | None]) -> Reader[None]:
        """Hand text to `emit`, up to the first of some markers, which is left unread."""
        whole, begun = _searches(tuple(filter(None, markers)))
        longest = max(map(len, markers))
        while True:
            found = whole.search(self._text, self._at)
            held = found or begun.search(self._text, max(self._at, len(self._text) - longest))
            text = self._text[self._at : held.start() if held else None]
            self._at += len(text)
            if text and (piece := emit(text)):
                yield piece
            if found:
                return
            yield None


@functools.lru_cache(256)
def _searches(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return a search for any of some markers, and one for the start of any at the end of a text."""
    starts = {marker[:end] for marker in markers for end in range(1, len(marker))}
    whole, begun = ("|".join(map(re.escape, each)) or "(?!)" for each in (markers, starts))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")


@functools.lru_cache(256)
def _regex(pattern: str) -> re.Pattern[str]:
    """Match a pattern however it is spaced. Space at its end is left, since it may be part of a value."""
    holes = {NAME: f"({TOOL_NAME})", KEY: f"({KEY_TEXT})", WORD: WORD_TEXT}
    core = pattern.strip()
    pieces = re.findall(rf"\s+|[{HOLES}]|\w+|.", core)
    text = r"\s*".join(holes.get(piece) or re.escape(piece) for piece in pieces if not piece.isspace())
    # A name at the end is whole only when something else follows.
    return re.compile(rf"\s*{text}" + (r"(?=[^\w.:/-])" if core[-1] in HOLES else ""))
