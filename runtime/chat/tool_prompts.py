"""Puts tools, earlier calls and their results into a prompt, whether or not its template knows about them."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from precast.runtime.chat.template import ChatTemplate, Message
from precast.runtime.chat.tools import HERMES, LLAMA, MISTRAL_ARGS, MISTRAL_LIST, Tool, ToolFormat
from precast.runtime.errors import RequestError

_INSTRUCTIONS = """\
You can call these functions, each given as a line of JSON:
<tools>
{tools}
</tools>

To call one, write its name and arguments like this, and wait for the result:
<tool_call>
{{"name": "function name", "arguments": {{"parameter name": "value"}}}}
</tool_call>"""

# How each format writes a call of `probe`, with whitespace removed.
_SIGNATURES = {
    '<tool_call>{"name":"probe","arguments":{"a":1}}</tool_call>': HERMES,
    '[TOOL_CALLS][{"name":"probe","arguments":{"a":1}': MISTRAL_LIST,
    "[TOOL_CALLS]probe[": MISTRAL_ARGS,
    '<|end_header_id|>{"name":"probe","parameters":{"a":1}}': LLAMA,
}


def call_message(identifier: str, name: str, arguments: Any) -> dict[str, Any]:
    """Return an entry of a message's `tool_calls`. Templates expect arguments as a mapping, not as JSON text."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            arguments = {"arguments": arguments}
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


class ToolPrompts:
    """Finds out how a template writes tool calls by having it write one."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        question = {"role": "user", "content": "?"}
        call = {"role": "assistant", "tool_calls": [call_message("123456789", "probe", {"a": 1})]}
        result = {"role": "tool", "tool_call_id": "123456789", "name": "probe", "content": "!"}
        tool = Tool("probe", "Declared.", {"type": "object", "properties": {"a": {"type": "integer"}}})
        text = self._try([question, call, result], [tool.declaration()])
        found = next((form for signature, form in _SIGNATURES.items() if signature in text), None)

        self.native: bool = found is not None and tool.description in text
        """Whether the template itself declares tools and writes calls, in a format that can be read back."""
        self.format: ToolFormat = found if found and self.native else HERMES
        self._takes_system = "Instructed." in self._try([{"role": "system", "content": "Instructed."}, question], None)

    def adapt(
        self, messages: Sequence[Message], tools: Sequence[Tool]
    ) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """Return the messages and the tools to render. Every message's content must be a string."""
        declarations = [tool.declaration() for tool in tools]
        if not self.native:
            return self._describe(list(_as_plain_text(messages)), declarations), None
        if self.format is LLAMA:
            return list(_one_call_a_message(messages)), declarations or None
        if self.format is not HERMES:
            return [_with_short_ids(message) for message in messages], declarations or None
        return list(messages), declarations or None

    def _describe(self, messages: list[Message], declarations: Sequence[dict[str, Any]]) -> list[Message]:
        if not declarations or not messages:
            return messages
        lines = "\n".join(json.dumps(declaration["function"], ensure_ascii=False) for declaration in declarations)
        instructions = _INSTRUCTIONS.format(tools=lines)
        first, *rest = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
        if self._takes_system:
            return [{"role": "system", "content": instructions}, *messages]
        return [{**first, "content": f"{instructions}\n\n{first['content']}"}, *rest]

    def _try(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]] | None) -> str:
        try:
            return "".join(self._template.render(messages, tools=tools).split())
        except RequestError:
            return ""


def _as_plain_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Write calls into the assistant's text, and each run of results into one turn of the user's."""
    results: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            results.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            continue
        if results and message["role"] != "user":
            yield {"role": "user", "content": "\n".join(results)}
            results = []
        calls = [
            f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
            for call in message.get("tool_calls") or ()
        ]
        content = "\n".join(filter(None, [*results, message["content"], *calls]))
        yield {**message, "content": content, "tool_calls": None}
        results = []
    if results:
        yield {"role": "user", "content": "\n".join(results)}


def _one_call_a_message(messages: Sequence[Message]) -> Iterator[Message]:
    """Llama's templates refuse a message with several calls."""
    for message in messages:
        if calls := message.get("tool_calls"):
            yield from ({**message, "tool_calls": [call]} for call in calls)
        else:
            yield message


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse any id but nine letters and digits."""

    def shorten(identifier: str) -> str:
        fits = len(identifier) == 9 and identifier.isalnum()
        return identifier if fits else hashlib.sha256(identifier.encode()).hexdigest()[:9]

    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**call, "id": shorten(call["id"])} for call in calls]}
    if message["role"] == "tool":
        return {**message, "tool_call_id": shorten(message.get("tool_call_id") or "")}
    return message
