"""The description of a dialect, from which both the grammar and the parsers are made.

Markup is given as patterns: strings in which a few private characters are holes for what varies.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from precast.runtime.chat.messages import Content, Markup, Text, Tool, ToolCall
from precast.runtime.request import Reasoning

NAME, KEY, WORD = "\ue000", "\ue001", "\ue002"
"""The holes for a tool's name, an argument's name, and a word that is not read, such as an id or an index."""
HOLES = NAME + KEY + WORD
KEY_TEXT = r"""[^\s<>"'=(){},:]{1,128}"""
WORD_TEXT = r"[A-Za-z0-9_-]{1,64}"
TAG = rf"<[^<>\s{HOLES}]+>|\[/?[A-Z][A-Z_ ]+\]"
"""What a marker looks like, for those that are not tokens."""


@dataclass(frozen=True, slots=True)
class Wrapping:
    """The markup before and after an argument's value."""

    before: str
    after: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Pairs:
    """Arguments that are written one by one, each as a name and a value."""

    string: Wrapping
    other: Wrapping
    separator: str
    notation: Literal["json", "python", "quoted"]
    """How lists and objects are written. With `quoted`, names are bare and strings stand between two of `quote`."""
    quote: str = ""
    sorted: bool = False
    cdata: bool = False
    """Whether a string may be an XML CDATA section."""

    @property
    def bare(self) -> bool:
        """Whether a value is any text up to a marker. If not, it is a literal, which shows its own type and end."""
        return bool(self.other.after.strip())

    def write(self, arguments: dict[str, Any]) -> Iterator[Text | Markup]:
        for index, (key, value) in enumerate(arguments.items()):
            verbatim = isinstance(value, str) and (self.bare or self.quote)
            wrapping = self.string if verbatim else self.other
            yield from _fill(self.separator * (index > 0) + wrapping.before, key)
            yield Text(value if verbatim else self._literal(value))
            yield Markup(wrapping.after)

    def _literal(self, value: Any) -> str:
        as_python = self.notation == "python" and not isinstance(value, str)
        return repr(value) if as_python else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    """Tool calls, written `opening ARGUMENTS (separator ARGUMENTS)* closing`. Each has one or more spellings."""

    openings: tuple[str, ...]
    """For a call that begins the answer."""
    after_text: tuple[str, ...]
    """For one that follows text. There are none where no marker tells a call from text."""
    separators: tuple[str, ...]
    closings: tuple[str, ...]
    pairs: Pairs | None = None
    """None where the arguments are a JSON object."""
    indented: bool = False

    def write(self, calls: Sequence[ToolCall]) -> Content:
        """Return calls as the model would write them, for a template that cannot."""
        parts: list[Text | Markup] = []
        for index, call in enumerate(calls):
            parts += _fill(self.separators[0] if index else self.openings[0].lstrip(), call.name)
            as_json = [Text(json.dumps(call.arguments, ensure_ascii=False))]
            parts += self.pairs.write(call.arguments) if self.pairs else as_json
        return (*parts, Markup(self.closings[0])) if parts else ()

    def patterns(self) -> list[str]:
        wrappings = (self.pairs.string, self.pairs.other) if self.pairs else ()
        around = [side for each in wrappings for side in (each.before, each.after)]
        return [*self.openings, *self.after_text, *self.separators, *self.closings, *around]


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """What follows the reasoning: text, which some models wrap in markers, and then calls."""

    calls: CallFormat
    text_openings: tuple[str, ...] = ()
    text_closing: str = ""
    endings: tuple[str, ...] = ()
    """The markers that end a turn."""

    def inside_text(self) -> "Layout":
        """Return the layout of an answer whose text the prompt has begun."""
        calls = replace(self.calls, openings=self.calls.after_text or self.calls.openings)
        return replace(self, calls=calls, text_openings=())

    def trigger(self, pattern: str) -> str:
        """Return as much of a call's opening as tells it from text."""
        pattern = pattern.strip().partition(WORD)[0]
        taken = [each.strip() for each in (*self.text_openings, self.text_closing)]
        for tag in re.finditer(TAG, pattern):
            if not any(each.startswith(pattern[: tag.end()]) for each in taken):
                return pattern[: tag.end()]
        # JSON is a common answer, so it is a call only once it has named a tool.
        lead = pattern.partition(NAME)[0].rstrip()
        return pattern if not lead or lead[0] in "{[" or any(each.startswith(lead) for each in taken) else lead

    def markers(self) -> list[str]:
        """Return the strings at which text ends and calls begin."""
        return list(dict.fromkeys(map(self.trigger, self.calls.after_text)))

    def heads(self, tools: Sequence[Tool]) -> list[str]:
        """Return the strings with which an answer that is a call begins."""
        triggers = map(self.trigger, self.calls.openings)
        return list(dict.fromkeys(each.replace(NAME, tool.name) for each in triggers for tool in tools))

    def patterns(self) -> list[str]:
        return [*self.text_openings, self.text_closing, *self.calls.patterns()]


@dataclass(frozen=True, slots=True)
class Switch:
    """The template's variable that turns thinking on and off, with its two values."""

    name: str = "enable_thinking"
    on: Any = True
    off: Any = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """How one model writes reasoning and tool calls, and how its template takes them."""

    layout: Layout
    source: Literal["learned", "built in", "generic"] = "learned"
    reasoning: Reasoning | None = None
    header: str = ""
    """What the template writes from a user's text to the assistant's, before any reasoning."""
    switch: Switch = field(default_factory=Switch)
    declares_tools: bool = False
    """Whether the template does. If not, they go into the messages' text."""
    call_style: Literal["mapping", "text", "text, no content", "named id"] | None = None
    """How the template takes a call. None where it writes none, and they go into the messages' text."""
    reasoning_field: str | None = None
    """The field of a message from which the template reads reasoning, where it is not a usual one."""

    def reasoning_after(self, prompt: str, budget: int | None = None) -> Reasoning | None:
        """Return how the answer to a prompt may reason, or None if it has no markers or the prompt has closed them."""
        if self.reasoning is None:
            return None
        end, closing = prompt.rstrip(), self.reasoning.closing
        # Where reasoning is a message of its own, it is closed by the header of the next.
        if end.endswith(closing) and not self.header.rstrip().endswith(closing):
            return None
        return replace(self.reasoning, opened=end.endswith(self.reasoning.opening), budget=budget)

    def patterns(self) -> list[str]:
        """Return all the markup that an answer may hold."""
        thinking = (self.reasoning.opening, self.reasoning.closing) if self.reasoning else ()
        return [*thinking, *self.layout.patterns()]

    def describe(self) -> str:
        """Name the dialect in one line, by what a call and reasoning look like."""
        call = self.layout.calls.write([ToolCall("", "NAME", {"KEY": "VALUE"})])
        text = "calls as " + "".join(part.text for part in call)
        if self.reasoning:
            text += f", reasoning as {self.reasoning.opening}...{self.reasoning.closing}"
        source = {"learned": "the template's own", "generic": "generic, since the template teaches no calls"}
        return f"{source.get(self.source, self.source)}: {' '.join(text.split())}"


def _fill(pattern: str, name: str) -> Iterator[Text | Markup]:
    for index, piece in enumerate(re.split(f"[{NAME}{KEY}]", pattern.replace(WORD, "0"))):
        yield from (Text(name), Markup(piece)) if index else (Markup(piece),)
