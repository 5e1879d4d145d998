"""Rewrites a conversation into one that its template can show, losing no text."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from precast.runtime.chat.dialects.dialect import Dialect
from precast.runtime.chat.messages import Content, Markup, Message, Text, Tool, ToolCall, join

_BEFORE_TOOLS = Markup("You can call these functions, each given as a line of JSON:\n<tools>\n")
_AFTER_TOOLS = Markup("""
</tools>

To call one, write its name and arguments like this, and wait for the result:
<tool_call>
{"name": "function name", "arguments": {"parameter name": "value"}}
</tool_call>""")


def fit(messages: Sequence[Message], tools: Sequence[Tool], dialect: Dialect) -> list[Message]:
    """Return the messages to render. Where the template has no tools of its own, they declare `tools` too."""
    fitted = _with_one_system_message(messages)
    if not dialect.native_tools:
        return _with_tools_declared(list(_with_calls_as_text(fitted)), tools, dialect.takes_system)
    if dialect.calls.one_per_message:
        fitted = [single for message in fitted for single in _split_calls(message)]
    if length := dialect.calls.id_length:
        fitted = [_with_ids_of(length, message) for message in fitted]
    return fitted


def _with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Join the leading system and developer messages. Many templates read only the first."""
    renamed = [replace(message, role="system") if message.role == "developer" else message for message in messages]
    leading = [message.content for message in itertools.takewhile(lambda each: each.role == "system", renamed)]
    return renamed if len(leading) < 2 else [Message("system", join("\n\n", leading)), *renamed[len(leading) :]]


def _with_tools_declared(messages: list[Message], tools: Sequence[Tool], takes_system: bool) -> list[Message]:
    if not tools or not messages:
        return messages
    lines = "\n".join(json.dumps(tool.declaration(), ensure_ascii=False) for tool in tools)
    instructions = (_BEFORE_TOOLS, Text(lines), _AFTER_TOOLS)
    first, *rest = messages
    if first.role == "system":
        return [replace(first, content=join("\n\n", [first.content, instructions])), *rest]
    if takes_system:
        return [Message("system", instructions), *messages]
    return [replace(first, content=join("\n\n", [instructions, first.content])), *rest]


def _with_calls_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Write calls into the assistant's text, and each run of results into one turn of the user's."""
    results: list[Content] = []
    for message in messages:
        if message.role == "tool":
            results.append((Markup("<tool_response>\n"), *message.content, Markup("\n</tool_response>")))
            continue
        if results and message.role != "user":
            yield Message("user", join("\n", results))
            results = []
        contents = filter(None, [*results, message.content, *map(_call_as_text, message.tool_calls)])
        yield replace(message, content=join("\n", contents), tool_calls=())
        results = []
    if results:
        yield Message("user", join("\n", results))


def _call_as_text(call: ToolCall) -> Content:
    text = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
    return Markup("<tool_call>\n"), Text(text), Markup("\n</tool_call>")


def _split_calls(message: Message) -> list[Message]:
    return [replace(message, tool_calls=(call,)) for call in message.tool_calls] or [message]


def _with_ids_of(length: int, message: Message) -> Message:
    def shorten(identifier: str) -> str:
        fits = len(identifier) == length and identifier.isalnum()
        return identifier if fits else hashlib.sha256(identifier.encode()).hexdigest()[:length]

    if message.role == "tool":
        return replace(message, tool_call_id=shorten(message.tool_call_id or ""))
    return replace(message, tool_calls=tuple(replace(call, id=shorten(call.id)) for call in message.tool_calls))
