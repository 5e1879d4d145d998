"""The messages of a conversation, and the tools that it offers, as every caller hands them over."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from precast.runtime.errors import RequestError

Schema = Mapping[str, Any]
TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,128}"


@dataclass(frozen=True, slots=True)
class Text:
    """A part of a message that the caller wrote."""

    text: str


@dataclass(frozen=True, slots=True)
class Markup:
    """A part of a message that precast wrote around the caller's: a separator, a tag or an instruction."""

    text: str


Content = tuple[Text | Markup, ...]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: Any

    @classmethod
    def of(cls, identifier: str, name: str, arguments: Any) -> Self:
        """Make a call from arguments that may be JSON text. Templates expect a mapping."""
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments or "{}")
            except (ValueError, RecursionError):
                arguments = {"arguments": arguments}
        return cls(identifier, name, arguments)


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: Content = ()
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    """The call whose result this is."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Other fields, such as `name`, which reach the template as they are."""

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(TOOL_NAME, self.name):
            raise RequestError(
                f"The tool name {self.name[:140]!r} must be 1 to 128 letters, digits or any of _.:/-", "tools"
            )
        if self.parameters and self.parameters.get("type", "object") != "object":
            raise RequestError(f"The parameters of the tool {self.name!r} must be of type object.", "tools")

    def declaration(self) -> dict[str, Any]:
        """Return the function as a model is shown it."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {"name": self.name, "description": self.description, "parameters": parameters}


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolChoice:
    """What an answer may call. Naming a tool is `required`, with that tool as the only one allowed."""

    mode: Literal["none", "auto", "required"] = "auto"
    allowed: tuple[str, ...] | None = None
    parallel: bool = True


def join(separator: str, contents: Iterable[Content]) -> Content:
    """Return several contents as one, with a separator between each two."""
    between = Markup(separator)
    return tuple(part for content in contents for part in (between, *content))[1:]


def merge_runs(messages: Iterable[Message], role: str) -> Iterator[Message]:
    """Yield messages, with each run of one role's made into a single turn that keeps the last reasoning."""
    for each_role, group in itertools.groupby(messages, lambda message: message.role):
        run = list(group)
        if each_role != role:
            yield from run
            continue
        reasoning = next((each.reasoning for each in reversed(run) if each.reasoning is not None), None)
        content = join("\n", [each.content for each in run if each.content])
        yield Message(role, content, reasoning, tuple(call for each in run for call in each.tool_calls))


def read_content(content: Any) -> Content:
    """Read a string, or a list of parts as any protocol writes them. Text parts are joined by newlines."""
    if content is None or isinstance(content, str):
        return (Text(content),) if content else ()
    if not isinstance(content, Sequence) or not all(isinstance(part, Mapping) for part in content):
        raise RequestError("A message's content must be a string or a list of text parts.", "messages")
    return join("\n", map(_read_part, content))


def read_message(message: Any) -> Message:
    """Read a message in the shape that transformers and OpenAI's chat completions share."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError('Each message must be a mapping with a "role" and a "content".', "messages")
    rest = dict(message)
    role, content = rest.pop("role"), read_content(rest.pop("content", None))
    reasoning = rest.pop("reasoning_content", None) or rest.get("reasoning")
    try:
        calls = tuple(map(_read_call, rest.pop("tool_calls", None) or ()))
    except (AttributeError, KeyError, TypeError):
        raise RequestError('tool_calls must be a list of mappings, each with a "function".', "messages") from None
    return Message(role, content, reasoning, calls, rest.pop("tool_call_id", None), rest)


def _read_part(part: Mapping[str, Any]) -> Content:
    kind = part.get("type", "text")
    if kind not in ("text", "input_text", "output_text", "refusal"):
        raise RequestError(f"Content of type {kind!r} is not supported: this model reads only text.", "messages")
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        raise RequestError(f"A content part of type {kind!r} must hold a string.", "messages")
    return read_content(text)


def _read_call(call: Mapping[str, Any]) -> ToolCall:
    function = call.get("function", call)
    return ToolCall.of(str(call.get("id") or ""), function["name"], function.get("arguments") or {})
