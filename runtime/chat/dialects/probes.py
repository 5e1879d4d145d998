"""Probe conversations, whose texts can be found again in what a template makes of them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from precast.runtime.chat.dialects.dialect import Dialect
from precast.runtime.chat.messages import Message, Text, Tool, ToolCall
from precast.runtime.chat.template import ChatTemplate, TemplateLimitError
from precast.runtime.errors import RequestError

QUESTION, ANSWER, THOUGHT, DESCRIPTION = "Qzquestion", "Qzanswer", "Qzthought", "Qzdescription"
USER = Message("user", (Text(QUESTION),))
_PARAMETERS = {"type": "object", "properties": {"qza": {"type": "string", "description": "A."}}, "required": []}
_KEYWORDS = ("type", "description", "properties", "required", "nullable", "items", "enum", "title", "name", "default")
TOOLS = (Tool("qzfirst", DESCRIPTION, _PARAMETERS), Tool("qzsecond", DESCRIPTION, _PARAMETERS))


def render(
    template: ChatTemplate,
    messages: Sequence[Message],
    *,
    tools: Sequence[Tool] = (),
    generate: bool = True,
    variables: Mapping[str, Any] | None = None,
) -> str:
    """Return a prompt, or nothing if the template refuses the messages."""
    try:
        return template.render(messages, tools=tools, add_generation_prompt=generate, variables=variables)
    except TemplateLimitError:
        raise
    except RequestError:
        return ""


def named_id(call: ToolCall, index: int) -> str:
    """Return the id that Kimi K2 gives a call. Its template writes that in place of a name."""
    return f"functions.{call.name}:{index}"


def styled(message: Message, dialect: Dialect) -> Message:
    """Return a message with its reasoning and its calls' arguments in the form that the template takes."""
    extra, calls = dict(message.extra), message.tool_calls
    if dialect.reasoning_field and message.reasoning:
        extra[dialect.reasoning_field] = message.reasoning
    if dialect.call_style in ("text", "text, no content"):
        calls = tuple(replace(call, arguments=json.dumps(call.arguments, ensure_ascii=False)) for call in calls)
    if dialect.call_style == "text, no content" and calls and not message.content:
        extra["content"] = None
    return replace(message, tool_calls=calls, extra=extra)


class Shapes:
    """Which shapes of conversation a template shows with no text lost. Each is probed when it is first needed."""

    def __init__(self, template: ChatTemplate, dialect: Dialect) -> None:
        self._template, self._dialect = template, dialect
        self._known: dict[tuple[str, bool], bool] = {}

    def shows(self, shape: str, in_order: bool = False) -> bool:
        """Take a shape as a list of words, one a message, such as `user text+call result`.

        A template that refuses even one question is taken to show everything, since no rewriting would help.
        """
        if (known := self._known.get((shape, in_order))) is None:
            known = self._probe(shape, in_order) or shape == "user" or not self._probe("user", False)
            self._known[shape, in_order] = known
        return known

    @cached_property
    def hidden_properties(self) -> frozenset[str]:
        """Names of properties that the template takes for a schema's keywords, and leaves out, as Gemma 4's does."""
        listed = {name: {"type": "string", "description": f"Qz{name}z"} for name in ("qza", *_KEYWORDS)}
        tool = replace(TOOLS[0], parameters={**_PARAMETERS, "properties": listed})
        prompt = render(self._template, [USER], tools=[tool])
        return frozenset(name for name in _KEYWORDS if "Qzqzaz" in prompt and f"Qz{name}z" not in prompt)

    def _probe(self, shape: str, in_order: bool) -> bool:
        messages, sought, ids = [], [], []
        for index, word in enumerate(shape.split()):
            text, parts = f"Qztext{index}z", word.split("+")
            message = Message(word if word in ("system", "user") else "assistant", reasoning="")
            if "thought" in parts:
                message = replace(message, reasoning=THOUGHT)
            if "unreasoned" in parts:
                message = replace(message, reasoning=None)
            if {"system", "user", "text", "result"}.intersection(parts):
                message = replace(message, content=(Text(text),))
                sought.append(text)
            for number in range(parts.count("call")):
                ids.append(f"qzcall{index}{number}" + ("_longer" if "long" in parts else "0"))
                sought.append(f"Qzvalue{index}x{number}")
                call = ToolCall(ids[-1], TOOLS[0].name, {"qza": sought[-1]})
                message = replace(message, tool_calls=(*message.tool_calls, call))
            if "result" in parts:
                extra = {} if "nameless" in parts else {"name": TOOLS[0].name}
                message = Message("tool", message.content, tool_call_id=ids.pop(0) if ids else "qzcall000", extra=extra)
            messages.append(styled(message, self._dialect))
        prompt = render(self._template, messages, tools=TOOLS if self._dialect.declares_tools else ())
        places = [prompt.find(text) for text in sought]
        return bool(prompt) and -1 not in places and (not in_order or places[-1] == max(places))
