"""Streaming parsers, which divide an answer's text into reasoning, text and tool calls however it is cut."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Literal

from precast.runtime.chat.dialects import values
from precast.runtime.chat.dialects.dialect import Layout, Pairs
from precast.runtime.chat.dialects.stream import Piece, Reader, Stream
from precast.runtime.chat.messages import Tool
from precast.runtime.chat.tokenizer import Scanner
from precast.runtime.request import Reasoning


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


class AnswerParser:
    """Divides what follows the reasoning into text and calls, whose arguments it gives as JSON.

    With `tools`, the text is as `answer_grammar` allows it. With `only_at_start`, text is never followed by a call.
    """

    def __init__(self, layout: Layout, tools: Sequence[Tool] = (), *, only_at_start: bool = False) -> None:
        self._layout, self._calls = layout, layout.calls
        self._tools = {tool.name: tool for tool in tools}
        self._heads = tuple(layout.heads(tools))
        self._markers = layout.markers() if tools and not only_at_start else []
        self._stream = Stream()
        self._held: list[str] = []
        """Text that goes out only if no call follows."""
        self._called = False
        self._pair_count: int | None = None
        """How many arguments the last call has, if its closing brace may come next."""
        self._steps = self._read()

    def push(self, text: str) -> Iterator[Piece]:
        self._stream.add(text)
        while piece := next(self._steps):
            yield piece

    def flush(self, complete: bool = False) -> Iterator[Piece]:
        """Close the last call if the model itself stopped, or give back as text what was cut off before any."""
        if not self._called:
            rest = self._stream.rest()
            closing = self._layout.text_closing
            yield Piece("text", "".join(self._held) + ("" if closing and rest.startswith(closing) else rest))
        elif complete and self._pair_count is not None:
            yield Piece("arguments", "}" if self._pair_count else "{}")

    def _read(self) -> Reader[None]:
        calls, stream = self._calls, self._stream
        patterns = calls.openings
        while not (yield from self._begins_with_call()):
            stops = [*self._markers, self._layout.text_closing]
            yield from stream.until(stops, self._text)
            if self._markers:
                patterns = calls.after_text
                break
            stream.skip(len(self._layout.text_closing))
        _, name = yield from stream.expect(patterns)
        self._called = True
        while True:
            yield Piece("call", name)
            if calls.pairs:
                name = yield from self._read_pairs(calls.pairs, self._tools.get(name))
            else:
                yield from values.read_json(stream)
                _, name = yield from stream.expect(calls.separators)

    def _begins_with_call(self) -> Reader[bool]:
        """Wait until the answer shows whether it begins with a call, and pass over the opening of text."""
        stream, openings = self._stream, self._layout.text_openings
        starts = (*openings, *self._heads)
        if not starts:
            return False
        while True:
            self._held.append(stream.skip_space())
            rest = stream.rest()
            if opening := next(filter(rest.startswith, openings), None):
                stream.skip(len(opening))
                self._held.clear()
                return False
            if rest.startswith(self._heads):
                return True
            if not any(start.startswith(rest) for start in starts):
                return False
            yield None

    def _text(self, text: str) -> Piece | None:
        """Pass on text. Whitespace waits, because before a marker it is only layout."""
        visible = text.rstrip() if self._markers else text
        piece = Piece("text", "".join(self._held) + visible) if visible else None
        if visible:
            self._held.clear()
        self._held.append(text[len(visible) :])
        return piece

    def _read_pairs(self, pairs: Pairs, tool: Tool | None) -> Reader[str]:
        """Read one call's arguments, and return the next call's name."""
        wrappings = list(dict.fromkeys((pairs.string, pairs.other))) if pairs.bare else [pairs.other]
        for count in itertools.count():
            self._pair_count = count
            keys = [pairs.separator * (count > 0) + each.before for each in wrappings]
            index, name = yield from self._stream.expect([*keys, *self._calls.separators])
            self._pair_count = None
            if index >= len(keys):
                yield Piece("arguments", "}" if count else "{}")
                break
            yield Piece("arguments", f"{', ' if count else '{'}{json.dumps(name, ensure_ascii=False)}: ")
            if not pairs.bare:
                yield from values.read_literal(self._stream, pairs.quote)
                continue
            # Where strings have markup of their own, that gives the type.
            told = {"string"} if index == 0 else values.TYPES - {"string"}
            types = told if len(keys) > 1 else values.types_of(tool.parameters if tool else None, name)
            yield from values.read_bare(self._stream, wrappings[index], types, pairs.cdata)
        return name
