"""Chat templates, rendered as transformers renders them."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser

from precast.runtime.chat.messages import Markup, Message, Seen, Text, Tool
from precast.runtime.chat.sandbox import OverBudget, Sandbox
from precast.runtime.errors import PrecastError, RequestError

# From the private use area, so that no template treats it specially. The space shows whether the template trims.
_END_OF_MESSAGE = "\U000f0e0d\U000f0e0e "


class TemplateLimitError(RequestError):
    """A rendering went past its budget of time or text."""


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _environment() -> Sandbox:
    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _as_parts(message: Message) -> list[dict[str, str]]:
    parts: list[dict[str, str]] = []
    for are_images, run in itertools.groupby(message.content, lambda part: isinstance(part, Seen)):
        texts = [part.text for part in run]
        parts += [{"type": "image"} for _ in texts] if are_images else [{"type": "text", "text": "".join(texts)}]
    return parts or [{"type": "text", "text": ""}]


def _as_mapping(message: Message, in_parts: bool) -> dict[str, Any]:
    """Give a message the shape that templates read: no null fields, and content as a string unless it has an image."""
    in_parts = in_parts or any(isinstance(part, Seen) for part in message.content)
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    fields = {
        "role": message.role,
        "content": _as_parts(message) if in_parts else message.text,
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning,
        "tool_calls": calls or None,
        "tool_call_id": message.tool_call_id,
    }
    mapping = {key: value for key, value in (*fields.items(), *message.extra.items()) if value is not None}
    # DeepSeek's templates write calls only beside a null content, which `extra` can ask for.
    return mapping | {"content": message.extra["content"]} if "content" in message.extra else mapping


class ChatTemplate:
    """A model's Jinja template, in a sandbox with a budget. `special_tokens` are variables, like `bos_token`."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        try:
            self._render = _environment().load(source)
        except jinja2.TemplateSyntaxError as error:
            raise PrecastError(f"The chat template is not valid Jinja, at line {error.lineno}: {error}") from None
        except (RecursionError, SyntaxError):
            raise PrecastError("The chat template is nested too deeply to be compiled.") from None
        self._in_parts = False
        """Whether it reads only lists of parts, as some templates of models that see do."""
        if not self._shows_text():
            self._in_parts = True
            self._in_parts = self._shows_text()

    def _shows_text(self) -> bool:
        try:
            text = self.render([Message("user", (Text("Hello"),))])
        except TemplateLimitError as error:
            raise PrecastError(f"{error} It did so on one short message. Use another, with --chat-template.") from None
        except RequestError:
            return False  # It may need a system message, or variables.
        return "Hello" in text and "'Hello'" not in text

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt for a conversation. With `continue_final_message`, it ends inside the last message."""
        if not messages:
            raise RequestError("A chat needs at least one message.", "messages")
        conversation = [_as_mapping(message, self._in_parts) for message in messages]
        if continue_final_message:
            last = replace(messages[-1], content=(*messages[-1].content, Markup(_END_OF_MESSAGE)), extra={})
            conversation[-1]["content"] = _as_mapping(last, self._in_parts)["content"]
        context = {"documents": None, **self._special_tokens, **(variables or {})}
        context["messages"] = conversation
        context["tools"] = [{"type": "function", "function": tool.declaration()} for tool in tools] or None
        context["add_generation_prompt"] = add_generation_prompt and not continue_final_message
        try:
            text = self._render(context)
        except OverBudget as error:
            raise TemplateLimitError(f"The chat template {error}.", "messages") from None
        except Exception as error:
            # A template is a program from the model's authors, and can fail in any way on input it did not foresee.
            raise RequestError(f"The chat template refused the messages: {error}", "messages") from None
        return _cut_at_end_of_message(text) if continue_final_message else text


def _cut_at_end_of_message(text: str) -> str:
    before, mark, after = text.rpartition(_END_OF_MESSAGE.rstrip())
    if not mark:
        raise RequestError("The chat template leaves out the last message, so it cannot be continued.", "messages")
    return before if after.startswith(" ") else before.rstrip()
