"""Tool calls: how each family of models writes them, and the grammar and parser that go with it."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from precast.runtime.chat.schemas import Schema, json_rule
from precast.runtime.chat.tokenizer import Scanner, Tokenizer
from precast.runtime.errors import RequestError

_NAME = r"[A-Za-z0-9_.:/-]{1,128}"


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(_NAME, self.name):
            raise RequestError(
                f"The tool name {self.name[:140]!r} must be 1 to 128 letters, digits or any of _.:/-", "tools"
            )
        if self.parameters and self.parameters.get("type", "object") != "object":
            raise RequestError(f"The parameters of the tool {self.name!r} must be of type object.", "tools")

    def declaration(self) -> dict[str, Any]:
        """Return the tool as chat templates expect it."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolChoice:
    """What an answer may call. Naming a tool is `required`, with that tool as the only one allowed."""

    mode: Literal["none", "auto", "required"] = "auto"
    allowed: tuple[str, ...] | None = None
    parallel: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    """Calls are `marker opening NAME middle ARGUMENTS (separator NAME middle ARGUMENTS)* closing`.

    A string that may be a special token stands alone. With no marker, calls can only begin an answer.
    """

    name: str
    marker: str
    openings: tuple[str, ...]
    middle: str
    separator: tuple[str, ...]
    closing: tuple[str, ...]

    def heads(self, tools: Sequence[Tool]) -> list[str]:
        """Return every way to go from the marker to the first arguments."""
        return [opening + tool.name + self.middle for opening in self.openings for tool in tools]


HERMES = ToolFormat(
    name="Hermes",
    marker="<tool_call>",
    openings=('\n{"name": "',),
    middle='", "arguments": ',
    separator=("}\n", "</tool_call>", "\n", "<tool_call>", '\n{"name": "'),
    closing=("}\n", "</tool_call>"),
)
LLAMA = ToolFormat(
    name="Llama 3",
    marker="",
    openings=('{"name": "', '{"type": "function", "name": "'),
    middle='", "parameters": ',
    separator=('}; {"name": "',),
    closing=("}",),
)
MISTRAL_LIST = ToolFormat(
    name="Mistral",
    marker="[TOOL_CALLS]",
    openings=('[{"name": "', ' [{"name": "'),
    middle='", "arguments": ',
    separator=('}, {"name": "',),
    closing=("}]",),
)
MISTRAL_ARGS = ToolFormat(
    name="Mistral", marker="[TOOL_CALLS]", openings=("",), middle="[ARGS]", separator=("[TOOL_CALLS]",), closing=()
)

_ANY_TEXT = "/(?s:.*)/"


def tool_grammar(
    form: ToolFormat, tokenizer: Tokenizer, tools: Sequence[Tool], choice: ToolChoice, schema: Schema | None
) -> str:
    """Return a grammar for calls of `tools`, or for an answer in their place: free text, or JSON under a `schema`."""

    def spell(*strings: str) -> str:
        tokens = ((string, tokenizer.special_token(string)) for string in strings if string)
        return " ".join(json.dumps(string) if token is None else f"<[{token}]>" for string, token in tokens)

    def first_head(opening: str, tool: Tool) -> str:
        if form.marker:
            return spell(opening, tool.name, form.middle)
        # The lexer takes the longest lexeme and never backs up. So with no marker to tell them apart, a call's head
        # must be cut up as the answer that it competes with is: not at all beside text, and like JSON beside JSON.
        head = opening + tool.name + form.middle
        return spell(head) if schema is None else spell(*re.findall(r'"[^"]*"|. ?', head))

    if form.marker:
        call_as_text = f"{_ANY_TEXT} {json.dumps(form.marker)} {_ANY_TEXT}"
    else:
        call_as_text = f"({' | '.join(map(json.dumps, form.heads(tools)))}) {_ANY_TEXT}"
    rules = {"TEXT": f"{_ANY_TEXT} & ~({call_as_text})"}
    rules["answer"] = "TEXT" if schema is None else json_rule(schema, one_line=not form.marker)
    rules["start"] = {"none": "answer", "auto": "answer | calls", "required": "calls"}[choice.mode]

    if not form.marker:
        tag = tokenizer.special_token("<|python_tag|>")
        rules["lead"] = '""' if tag is None else f"<[{tag}]>?"
    elif choice.mode == "required" or schema is not None:
        rules["lead"] = spell(form.marker)
    elif tokenizer.special_token(form.marker) is None:
        rules["lead[lazy]"] = f"{_ANY_TEXT} {spell(form.marker)}"
    else:
        rules["lead"] = f"TEXT {spell(form.marker)}"

    first, later = [], []
    for index, tool in enumerate(tools):
        enforced = choice.mode == "required" or (tool.strict and choice.mode == "auto")
        rules[f"arguments_{index}"] = json_rule(_arguments_schema(tool, enforced), one_line=True)
        first += [f"{first_head(opening, tool)} arguments_{index}" for opening in form.openings]
        later.append(f"{spell(tool.name, form.middle)} arguments_{index}")
    more = f"({spell(*form.separator)} ({' | '.join(later)}))*" if choice.parallel else ""
    rules["calls"] = f"lead ({' | '.join(first)}) {more} {spell(*form.closing)}"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _arguments_schema(tool: Tool, enforced: bool) -> Schema:
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    properties, required = schema.get("properties"), schema.get("required", [])
    lists_every_argument = (
        schema.keys() <= {"type", "properties", "required", "title", "description", "$defs", "$schema"}
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(name in list(properties) for name in required)
    )
    # JSON Schema allows properties that it does not list, but a function takes no argument that it does not name.
    if lists_every_argument and (enforced or not properties):
        return {**schema, "additionalProperties": False}
    return schema if enforced else {"type": "object"}


class Piece(NamedTuple):
    """More of an answer. A `call` holds a tool's name, and its `arguments` follow."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


_JSON_HEAD = re.compile(rf'"name"\s*:\s*"({_NAME})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)')
_ARGS_HEAD = re.compile(rf"({_NAME})\[ARGS\]\s*(?=\{{)")


class ToolParser:
    """Divides a stream of text, as `tool_grammar` allows it, into text and calls."""

    def __init__(self, form: ToolFormat, tools: Sequence[Tool], *, only_at_start: bool = False) -> None:
        self._triggers = (form.marker,) if form.marker else tuple(form.heads(tools))
        self._scanner = None if only_at_start or not form.marker else Scanner(self._triggers)
        self._head = _ARGS_HEAD if form is MISTRAL_ARGS else _JSON_HEAD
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
