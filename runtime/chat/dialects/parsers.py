"""Streaming parsers, which divide an answer's text into reasoning, text and tool calls however it is cut."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from precast.runtime.chat.dialects.dialect import CallFormat
from precast.runtime.chat.messages import TOOL_NAME, Tool
from precast.runtime.chat.tokenizer import Scanner
from precast.runtime.request import Reasoning


class Piece(NamedTuple):
    """More of an answer. A `call` holds a tool's name, and its `arguments` follow."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


class ReasoningSplitter:
    """Divides a stream of text into reasoning and answer, dropping the markers and the newlines around them."""

    def __init__(self, reasoning: Reasoning) -> None:
        self._opening = reasoning.opening
        self._closing = Scanner([reasoning.closing])
        self._undecided = ""
        self._newlines = ""
        self._part_has_text = False
        self.phase: Literal["undecided", "reasoning", "answer"] = "reasoning" if reasoning.opened else "undecided"

    def push(self, text: str) -> tuple[str, str]:
        """Return the reasoning and the answer that a piece of text adds."""
        if self.phase == "undecided":
            text = self._decide(text)
        thought = ""
        if self.phase == "reasoning":
            thought, text = self._trim(self._closing.push(text)), ""
            if self._closing.found:
                self.phase, self._part_has_text, text = "answer", False, self._closing.held
        if self.phase == "answer" and not self._part_has_text:
            text = text.lstrip("\n")
            self._part_has_text = bool(text)
        return thought, text

    def flush(self) -> tuple[str, str]:
        return self._trim(self._closing.flush()), self._undecided

    @property
    def marker_so_far(self) -> str:
        """The part of the next marker that the text ends with."""
        return self._undecided.lstrip() if self.phase == "undecided" else self._closing.held

    def _decide(self, text: str) -> str:
        text, self._undecided = self._undecided + text, ""
        if text.lstrip().startswith(self._opening):
            self.phase = "reasoning"
            return text.lstrip().removeprefix(self._opening)
        if self._opening.startswith(text.lstrip()):
            self._undecided = text
            return ""
        self.phase, self._part_has_text = "answer", True
        return text

    def _trim(self, thought: str) -> str:
        thought = self._newlines + thought if self._part_has_text else thought.lstrip("\n")
        trimmed = thought.rstrip("\n")
        self._newlines = thought[len(trimmed) :]
        self._part_has_text |= bool(trimmed)
        return trimmed


class CallParser:
    """Divides a stream of text, as `call_grammar` allows it, into text and calls."""

    def __init__(self, form: CallFormat, tools: Sequence[Tool], *, only_at_start: bool = False) -> None:
        self._triggers = (form.marker,) if form.marker else tuple(form.heads(tools))
        self._scanner = None if only_at_start or not form.marker else Scanner(self._triggers)
        self._head = re.compile(rf"({TOOL_NAME}){re.escape(form.middle)}\s*(?=\{{)")
        self._state: Literal["start", "text", "head", "arguments"] = "text" if self._scanner else "start"
        self._held = ""
        self._called = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def push(self, text: str) -> Iterator[Piece]:
        self._held += text
        if self._state == "start":
            if self._held.startswith(self._triggers):
                self._state = "head"
            elif not any(trigger.startswith(self._held) for trigger in self._triggers):
                self._state = "text"
        elif self._state == "text" and self._scanner:
            yield from self._scan(self._scanner, text)
        if self._state == "text" and not self._scanner:
            yield Piece("text", self._take(len(self._held)))
        while self._state == "arguments" or (self._state == "head" and self._head.search(self._held)):
            if self._state == "head" and (head := self._head.search(self._held)):
                self._take(head.end())
                self._state, self._called = "arguments", True
                yield Piece("call", head[1])
            yield Piece("arguments", self._take(self._read_arguments()))
            if self._depth:
                return
            self._state = "head"

    def flush(self) -> Iterator[Piece]:
        """Give back as text what was cut off before it named a tool."""
        if not self._called:
            yield Piece("text", self._held)

    def _scan(self, scanner: Scanner, text: str) -> Iterator[Piece]:
        """Pass on text up to the marker. Whitespace waits, because before a marker it is only layout."""
        scanner.push(text)
        undecided = len(scanner.held) + len(scanner.found or "")
        yield Piece("text", self._take(len(self._held[: len(self._held) - undecided].rstrip())))
        if scanner.found:
            self._state = "head"

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _read_arguments(self) -> int:
        """Follow the JSON object through the held text, and return how much of that belongs to it."""
        for at, character in enumerate(self._held):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return at + 1
        return len(self._held)
