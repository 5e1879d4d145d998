"""Rewrites a conversation into one that its template can show, losing no text.

A rewrite is made only where a probe finds that the template refuses that shape of conversation, or drops some of it.
"""

import hashlib
import itertools
import json
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from precast.runtime.chat.dialects.dialect import Dialect
from precast.runtime.chat.dialects.probes import named_id, styled
from precast.runtime.chat.messages import Content, Markup, Message, Text, Tool, ToolCall, Unread, join, merge_runs
from precast.runtime.errors import RequestError

TAGS = ("<tools>", "</tools>", "<tool_response>", "</tool_response>")
"""The markup that is written here, beside the dialect's own."""

_BEFORE_TOOLS = Markup("You can call these functions, each given as a line of JSON:\n<tools>\n")
_AFTER_TOOLS = Markup("\n</tools>\n\nTo call one, write its name and arguments like this, and wait for the result:\n")
_EXAMPLE = ToolCall("", "function name", {"parameter name": "value"})
_USER_BRIDGE = Message("user", (Markup("Go on."),))
_ASSISTANT_BRIDGE = Message("assistant", (Markup("OK."),))
_GAPS = {
    ("start", "assistant"): ("text user", _USER_BRIDGE),
    ("start", "call"): ("call result text user", _USER_BRIDGE),
    ("assistant", "call"): ("user text call result text user", _USER_BRIDGE),
    ("tool", "user"): ("user call result user", _ASSISTANT_BRIDGE),
    ("call", "user"): ("user call user", _ASSISTANT_BRIDGE),
}
"""For two turns in a row, the probe that a template must pass, and what goes between them if it does not."""
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_LONGEST_PATH = 256
_ID_LENGTH = 9
"""Of the ids that Mistral's templates demand."""


class Shows(Protocol):
    def __call__(self, shape: str, in_order: bool = False) -> bool: ...


def fit(messages: Sequence[Message], tools: Sequence[Tool], dialect: Dialect, shows: Shows) -> list[Message]:
    """Return the messages to render. Where the template does not declare `tools`, they do."""
    if not messages:
        return []
    _refuse_unread(messages[-1])
    fitted = _with_one_system_message(messages)
    if tools and not dialect.declares_tools:
        fitted = _with_tools_declared(fitted, tools, dialect)
    fitted = list(_with_late_system_folded(fitted, shows))
    if dialect.call_style:
        fitted = list(_with_calls_fitted(fitted, dialect, shows))
    else:
        fitted = list(_with_calls_as_text(fitted, dialect, shows))
    fitted = _with_system_shown(list(_with_turns_bridged(fitted, shows)), shows)
    for index, message in enumerate(fitted):
        if message.role == "assistant" and message.reasoning is None and not shows("user text+unreasoned user"):
            fitted[index] = replace(message, reasoning="")
    return [styled(message, dialect) for message in fitted]


def fit_tool(tool: Tool, hidden: Collection[str]) -> Tool:
    """Add to a tool's description those of its properties, at any depth, whose names the template leaves out."""
    lost: dict[str, Any] = {}
    pending: list[tuple[str, Any]] = [("", tool.parameters)] if hidden else []
    for path, schema in pending:
        if not isinstance(schema, Mapping):
            continue
        pending.append((path, schema.get("items")))
        for name, each in properties.items() if isinstance(properties := schema.get("properties"), Mapping) else ():
            if name in hidden:
                lost[path + name] = each
            else:
                pending.append((f"{path}{name}."[-_LONGEST_PATH:], each))
    if not lost:
        return tool
    return replace(tool, description=f"{tool.description}\nIt also takes: {json.dumps(lost, ensure_ascii=False)}")


def _refuse_unread(last: Message) -> None:
    """The question itself must be readable. In a result or an old turn, a note takes the part's place."""
    for part in last.content:
        if last.role == "user" and isinstance(part, Unread) and part.kind:
            message = f"Content of type {part.kind!r} is not supported: this model reads only text."
            raise RequestError(message, "messages")


def _with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Join the leading system and developer messages. Many templates read only the first."""
    renamed = [replace(message, role="system") if message.role == "developer" else message for message in messages]
    leading = [message.content for message in itertools.takewhile(lambda each: each.role == "system", renamed)]
    rest = renamed[len(leading) :]
    # Claude Code's first line changes with each request, and would leave nothing of the prompt cached.
    if leading and leading[0] and _BILLING_LINE.match(leading[0][0].text):
        first, *others = leading[0]
        kept = (Text(_BILLING_LINE.sub("", first.text)), *others)
        leading[0] = tuple(itertools.dropwhile(lambda part: not part.text.strip("\n"), kept))
        leading = list(filter(None, leading))
        return [Message("system", join("\n\n", leading)), *rest] if leading or not rest else rest
    return renamed if len(leading) < 2 else [Message("system", join("\n\n", leading)), *rest]


def _with_tools_declared(messages: list[Message], tools: Sequence[Tool], dialect: Dialect) -> list[Message]:
    lines = "\n".join(json.dumps(tool.declaration(), ensure_ascii=False) for tool in tools)
    example = Markup("".join(part.text for part in dialect.layout.calls.write([_EXAMPLE])))
    instructions = (_BEFORE_TOOLS, Text(lines), _AFTER_TOOLS, example)
    first, *rest = messages
    if first.role == "system":
        return [replace(first, content=join("\n\n", [first.content, instructions])), *rest]
    return [Message("system", instructions), *messages]


def _with_late_system_folded(messages: list[Message], shows: Shows) -> Iterator[Message]:
    """Add a system message that is not the first to the user's turn or the result before it, or make it a user's."""
    late = any(message.role == "system" for message in messages[1:])
    if not late or (shows("system user system") and shows("system user text system user")):
        yield from messages
        return
    turns: list[tuple[Message, list[Content]]] = []
    for message in messages:
        if message.role == "system" and turns and turns[-1][0].role in ("user", "tool"):
            turns[-1][1].append(message.content)
        else:
            turns.append((replace(message, role="user") if message.role == "system" and turns else message, []))
    for message, added in turns:
        yield replace(message, content=join("\n\n", [message.content, *added]))


def _with_calls_fitted(messages: Sequence[Message], dialect: Dialect, shows: Shows) -> Iterator[Message]:
    """Fit each turn that makes calls, with the results that follow it."""
    numbers = itertools.count()
    for turn, results in _exchanges(messages):
        calls = turn.tool_calls if turn else ()
        answers, strays = _match(calls, results)
        if calls and dialect.call_style == "named id":
            ids = [named_id(call, next(numbers)) for call in calls]
        elif calls and not shows("user call+long result"):
            ids = [_short_id(call.id) for call in calls]
        else:
            ids = [call.id for call in calls]
        calls = tuple(replace(call, id=each) for call, each in zip(calls, ids, strict=True))
        for index, result in answers.items():
            named = {} if shows("user call result+nameless") else {"name": calls[index].name}
            answers[index] = replace(result, tool_call_id=calls[index].id, extra={**named, **result.extra})
        if turn and calls and turn.text:
            shape = "user thought+text+call result" if turn.reasoning else "user text+call result"
            if not (shows(shape, in_order=True) and shows(f"{shape} text user")):
                yield replace(turn, tool_calls=(), reasoning=None)
                turn = replace(turn, content=())
        if turn and len(calls) > 1 and not shows("user call+call result result"):
            for index, call in enumerate(calls):
                yield Message("assistant", tool_calls=(call,)) if index else replace(turn, tool_calls=(call,))
                yield from [answers[index]] if index in answers else []
        elif turn:
            yield replace(turn, tool_calls=calls)
            yield from answers.values()
        if strays and not calls and all(map(shows, ("user result", "user text result", "user call+long result"))):
            yield from strays
        elif strays:
            yield Message("user", join("\n", map(_result_as_text, strays)))


def _exchanges(messages: Iterable[Message]) -> list[tuple[Message | None, list[Message]]]:
    """Pair each message with the results that follow it."""
    exchanges: list[tuple[Message | None, list[Message]]] = [(None, [])]
    for message in messages:
        if message.role == "tool":
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return exchanges


def _match(calls: Sequence[ToolCall], results: Sequence[Message]) -> tuple[dict[int, Message], list[Message]]:
    """Return the results by their call's index, and those left over. One whose id is unknown goes by its place."""
    waiting: dict[str | None, deque[int]] = {}
    for index, call in enumerate(calls):
        waiting.setdefault(call.id, deque()).append(index)
    found = [queue.popleft() if (queue := waiting.get(result.tool_call_id)) else None for result in results]
    free = iter(sorted(itertools.chain.from_iterable(waiting.values())))
    placed = [(next(free, None) if index is None else index, each) for index, each in zip(found, results, strict=True)]
    return {at: each for at, each in placed if at is not None}, [each for at, each in placed if at is None]


def _short_id(identifier: str) -> str:
    fits = len(identifier) == _ID_LENGTH and identifier.isalnum()
    return identifier if fits else hashlib.sha256(identifier.encode(errors="replace")).hexdigest()[:_ID_LENGTH]


def _with_calls_as_text(messages: Sequence[Message], dialect: Dialect, shows: Shows) -> Iterator[Message]:
    """Write calls into the assistant's text, and each run of results into one turn of the user's."""
    results: list[Content] = []
    for message in messages:
        # A template that declares tools has its own way to show a result.
        if message.role == "tool" and not (dialect.declares_tools and shows("user text result result")):
            results.append(_result_as_text(message))
            continue
        if results and message.role != "user":
            yield Message("user", join("\n", results))
            results = []
        contents = filter(None, [*results, message.content, dialect.layout.calls.write(message.tool_calls)])
        yield replace(message, content=join("\n", contents), tool_calls=())
        results = []
    if results:
        yield Message("user", join("\n", results))


def _result_as_text(result: Message) -> Content:
    return Markup("<tool_response>\n"), *result.content, Markup("\n</tool_response>")


def _is_results(message: Message) -> bool:
    return message.content[:1] == _result_as_text(message)[:1]


def _with_turns_bridged(messages: list[Message], shows: Shows) -> Iterator[Message]:
    """Where turns must alternate, join those of one role, and put a short one of the other between the rest."""

    def is_empty(message: Message) -> bool:
        return message.role == "assistant" and not message.text and not message.tool_calls

    def repeats(role: str) -> bool:
        return any(first.role == second.role == role for first, second in itertools.pairwise(messages))

    if any(map(is_empty, messages[:-1])) and not shows("user empty user"):
        messages = [*itertools.filterfalse(is_empty, messages[:-1]), messages[-1]]
    turns = [message for message in messages if message.role != "system"]
    if turns and all(each.role != "user" or _is_results(each) for each in turns) and not shows("text"):
        at = messages.index(turns[0])
        messages = [*messages[:at], _USER_BRIDGE, *messages[at:]]
    if repeats("user") and not shows("user user"):
        messages = list(merge_runs(messages, "user"))
    if repeats("assistant") and not shows("user text text user"):
        runs = itertools.groupby(messages, lambda message: bool(message.tool_calls))
        messages = [each for called, run in runs for each in (run if called else merge_runs(run, "assistant"))]
    previous = "start"
    for message in messages:
        role = "call" if message.tool_calls else message.role
        shape, bridge = _GAPS.get((previous, role), ("", None))
        if bridge and not shows(shape):
            yield bridge
        yield message
        previous = previous if role == "system" else role


def _with_system_shown(messages: list[Message], shows: Shows) -> list[Message]:
    """Move the system text into a user's turn, if the template would refuse it or leave it out."""
    system, *rest = messages
    if system.role != "system":
        return messages
    users = [index for index, message in enumerate(rest) if message.role == "user"]
    if not users:
        return messages if shows("system") else [replace(system, role="user"), *rest]
    if not shows("system user"):
        at = users[0]
    elif rest[-1].role != "user" and not shows("system user text"):
        # Mistral Nemo puts it before the user's last message, but only where that ends the conversation.
        at = users[-1]
    else:
        return messages
    rest[at] = replace(rest[at], content=join("\n\n", [system.content, rest[at].content]))
    return rest
