"""The tools of the Responses API, as the plain functions that a model is shown."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from precast.runtime.chat.messages import Tool, ToolChoice
from precast.runtime.errors import RequestError
from precast.server import limits
from precast.server.protocols.built_in_tools import log_left_out
from precast.server.protocols.chat import Function
from precast.server.protocols.fields import Document, convert

_INPUT_START = re.compile(r'"input"\s*:\s*"')
_HIGH_SURROGATE = r"\\u[dD][89abAB]\w\w"
_WHOLE_CHARACTERS = re.compile(
    rf'(?:[^"\\]+|\\[^u]|{_HIGH_SURROGATE}(?:\\u\w{{4}}|(?=[^\\]|\\[^u]))|(?!{_HIGH_SURROGATE})\\u\w{{4}})*+'
)


class InputFormat(Struct):
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class CustomTool(Struct):
    """A tool whose input is free text. To the model it is a function of one string."""

    name: str
    description: str | None = None
    format: InputFormat | None = None

    def tool(self) -> Tool:
        text: Document = {"type": "string", "description": "The tool's whole input, as plain text."}
        description = self.description or ""
        if self.format and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif self.format and self.format.syntax:
            description += f"\n\nThe input must follow this Lark grammar:\n{self.format.definition}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
        return Tool(self.name, description.lstrip(), schema, strict=True)


class Namespace(Struct):
    name: str
    tools: list[Document]
    description: str | None = None


class Choice(Struct, omit_defaults=True):
    """One tool, a namespace of them, or with the type `allowed_tools` a list of those."""

    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[Document] | None = None


class Declared(NamedTuple):
    """A tool as the client knows it, and as the model does."""

    name: str
    namespace: str | None
    kind: str
    """Its `type`: function, custom or tool_search."""
    tool: Tool


def shown_name(namespace: str | None, name: str) -> str:
    """Join with underscores, since some dialects give a dot a meaning."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def read_tools(tools: Sequence[Document], loaded: Sequence[Document]) -> list[Declared]:
    """Read a body's tools, and those that items of its input have `loaded`, perhaps more than once."""
    left_out: list[str] = []

    def read(entries: Sequence[Document], path: str, within: Namespace | None) -> Iterator[Declared]:
        for at, entry in enumerate(entries):
            kind, place = entry.get("type") or "function", f"{path}[{at}]"
            if kind == "namespace" and within is None:
                group = convert(entry, Namespace, place)
                yield from read(group.tools, f"{place}.tools", group)
            elif kind == "tool_search" and entry.get("execution") == "client":
                yield Declared(kind, None, kind, convert(entry | {"name": kind}, Function, place).tool())
            elif kind in ("function", "custom"):
                namespace = within.name if within else None
                shape: type[CustomTool | Function] = CustomTool if kind == "custom" else Function
                tool = convert(entry, shape, place).tool()
                # The namespace is described once, with its first tool.
                about = [within.description if within and not at else None, tool.description]
                shown = replace(
                    tool, name=shown_name(namespace, tool.name), description="\n\n".join(filter(None, about))
                )
                yield Declared(tool.name, namespace, kind, shown)
            elif "name" in entry:
                raise RequestError(f"{place} has the type {kind!r:.60}. Use function, custom or namespace.", place)
            else:
                left_out.append(str(kind))

    declared = list(read(tools, "tools", None))
    names = {each.tool.name for each in declared}
    added = {each.tool.name: each for each in read(loaded, "input.tools", None) if each.tool.name not in names}
    limits.check_size("The number of tools", len(declared) + len(added), limits.TOOLS, "tools")
    log_left_out(left_out)
    return [*declared, *added.values()]


def echoed(entry: Any) -> Any:
    """Return a tool or a choice as a response repeats it, where a function has all of its fields."""
    match entry:
        case {"tools": list(inner)}:
            return entry | {"tools": list(map(echoed, inner))}
        case dict() if (entry.get("type") or "function") == "function":
            return dict.fromkeys(Function.__struct_fields__) | entry | {"type": "function"}
    return entry


def read_choice(
    choice: Literal["none", "auto", "required"] | Choice, tools: Sequence[Declared], parallel: bool
) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(mode=choice, parallel=parallel)
    if choice.type == "allowed_tools":
        limits.check_size("The number of allowed tools", len(choice.tools or ()), limits.TOOLS, "tool_choice")
        listed = (convert(each, Choice, f"tool_choice.tools[{at}]") for at, each in enumerate(choice.tools or ()))
        allowed = tuple(name for each in listed for name in _names(each, tools))
        return ToolChoice(mode=choice.mode or "auto", allowed=allowed, parallel=parallel)
    if choice.name is None:
        message = (
            f"tool_choice of type {choice.type[:60]!r} names none of the client's tools. No built-in one runs here."
        )
        raise RequestError(message, "tool_choice")
    return ToolChoice(mode="required", allowed=tuple(_names(choice, tools)), parallel=False)


def _names(choice: Choice, tools: Sequence[Declared]) -> list[str]:
    if choice.name is None:
        return []
    exact = shown_name(choice.namespace, choice.name)
    if choice.type == "namespace":
        found = [each.tool.name for each in tools if each.namespace == choice.name]
    elif choice.namespace or any(each.tool.name == exact for each in tools):
        found = []
    else:
        found = [each.tool.name for each in tools if each.name == choice.name]
    return found or [exact]


class InputReader:
    """Takes a custom tool's input out of the JSON of its call's arguments, as that arrives."""

    def __init__(self) -> None:
        self._held = ""
        self._inside = False

    def push(self, text: str) -> str:
        self._held += text
        if not self._inside and (start := _INPUT_START.search(self._held)):
            self._held, self._inside = self._held[start.end() :], True
        if not self._inside or not (whole := _WHOLE_CHARACTERS.match(self._held)):
            return ""
        self._held = self._held[whole.end() :]
        decoded: str = json.loads(f'"{whole[0]}"', strict=False)
        return decoded.encode(errors="replace").decode()
