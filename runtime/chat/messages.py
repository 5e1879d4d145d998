"""The messages of a conversation, and the tools that it offers, as every caller hands them over."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from precast.runtime.errors import RequestError
from precast.runtime.request import Tile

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


@dataclass(frozen=True, slots=True)
class Unread(Markup):
    """The note that stands for a part which the model cannot read, such as an image."""

    kind: str
    """The part's type, which a refusal names. It is empty where the note is enough."""


@dataclass(frozen=True, slots=True)
class Image(Unread):
    """An image as the caller gave it. It is opened only for a model that sees, and is a note to any other."""

    source: Any = field(repr=False)
    """A `data:` URL or bare base64, or from Python a file's bytes, its `Path` or a Pillow image. A str is no path."""
    low_detail: bool = False

    @classmethod
    def of(cls, source: Any, kind: str = "image", low_detail: bool = False) -> Self:
        return cls(_note(kind), kind, source, low_detail)


@dataclass(frozen=True, slots=True)
class Seen(Markup):
    """An image that has been opened for a model. Its text is the marker that the model's template writes for one."""

    spelling: str
    """What takes the marker's place in a prompt, with one token for each tile."""
    tiles: tuple[Tile, ...] = field(repr=False)


Content = tuple[Text | Markup, ...]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: Any

    @classmethod
    def of(cls, identifier: str, name: str, arguments: Any) -> Self:
        """Make a call from arguments that may be JSON text, or broken. Templates expect a mapping."""
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(arguments or "{}")
        if not isinstance(arguments, Mapping):
            arguments = {} if arguments is None else {"arguments": arguments}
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
        # An earlier message is an old turn, and what cannot be read in it must not have the new one refused.
        earlier = [tuple(map(_excused, each.content)) for each in run[:-1]]
        content = join("\n", filter(None, [*earlier, run[-1].content]))
        yield Message(role, content, reasoning, tuple(call for each in run for call in each.tool_calls))


def _excused(part: Text | Markup) -> Text | Markup:
    return replace(part, kind="") if isinstance(part, Unread) else part


def read_content(content: Any) -> Content:
    """Read a string, or a list of parts as any protocol writes them. Parts are joined by newlines."""
    if content is None or isinstance(content, str):
        return (Text(content),) if content else ()
    if not isinstance(content, Sequence) or not all(isinstance(part, Mapping) for part in content):
        raise RequestError("A message's content must be a string or a list of parts.", "messages")
    return join("\n", map(_read_part, content))


def read_message(message: Any) -> Message:
    """Read a message in the shape that transformers and OpenAI's chat completions share."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError('Each message must be a mapping with a "role" and a "content".', "messages")
    rest = dict(message)
    role, parts = rest.pop("role"), rest.pop("content", None)
    reasoning = rest.pop("reasoning_content", None) or rest.get("reasoning")
    if role == "assistant" and isinstance(parts, list) and any(map(_is_thought, parts)):
        reasoning = reasoning or "".join(part.text for part in read_content(list(filter(_is_thought, parts))))
        parts = list(itertools.filterfalse(_is_thought, parts))
    content = read_content(parts)
    try:
        calls = tuple(map(_read_call, rest.pop("tool_calls", None) or ()))
    except (AttributeError, KeyError, TypeError):
        raise RequestError('tool_calls must be a list of mappings, each with a "function".', "messages") from None
    return Message(role, content, reasoning, calls, rest.pop("tool_call_id", None), rest)


def _is_thought(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("thinking", "reasoning", "redacted_thinking")


def _read_part(part: Mapping[str, Any]) -> Content:
    match {"type": "text", **part}:
        case {"type": "text" | "input_text" | "output_text" | "refusal" as kind}:
            text = part.get("refusal" if kind == "refusal" else "text")
            if not isinstance(text, str):
                raise RequestError(f"A content part of type {kind!r} must hold a string.", "messages")
            return read_content(text)
        case {"type": "thinking" | "reasoning" | "redacted_thinking"}:
            return read_content(part.get("thinking") or part.get("reasoning") or part.get("text"))
        case {"type": "image" | "image_url" | "input_image" | "computer_screenshot" as kind}:
            holder = inner if isinstance(inner := part.get("image_url"), Mapping) else part
            return (Image.of(_image_source(part), kind, holder.get("detail") == "low"),)
        case {"type": "tool_reference", "tool_name": str(name)}:
            return Markup("[The tool "), Text(name), Markup(" can be called.]")
        case {"type": "document", "source": {"type": "text", "data": body} | {"type": "content", "content": body}} | {
            "type": "search_result",
            "content": body,
        }:
            labels = [label for key in ("title", "source", "context") if isinstance(label := part.get(key), str)]
            return join("\n", filter(None, map(read_content, [*labels, body])))
    # The name goes into a note of ours, so it may spell no marker.
    name = re.sub(r"\W", "", str(part["type"])[:40])
    return (Unread(_note(name), name),)


def _note(kind: str) -> str:
    return f"[Left out: content of type {kind}, which this model cannot read.]"


def _image_source(part: Mapping[str, Any]) -> Any:
    """Find an image's data where OpenAI, Anthropic or transformers puts it."""
    for name in ("image_url", "source", "image", "url", "base64", "data", "path"):
        if (value := part.get(name)) is not None:
            return _image_source(value) if isinstance(value, Mapping) else value
    return None


def _read_call(call: Mapping[str, Any]) -> ToolCall:
    function = call.get("function", call)
    return ToolCall.of(str(call.get("id") or ""), function["name"], function.get("arguments") or {})
