"""Tokenizes a chat so that its control tokens are those that the template wrote, and users' text stays text.

A template may trim, cut and join what it is given, so a prompt's characters cannot be traced to their writer after
the render. Before it, therefore, a mark is put after each character of the callers' that could begin or continue a
control token. What is still spelled whole in the result is the template's own. The mark is made of digits, which
pass unchanged through `tojson`, `repr` and a change of case.
"""

import copy
import dataclasses
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jinja2

from precast.runtime.chat.messages import Markup, Message, Text, Tool, ToolCall
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.chat.tokenizer import PartsEncoder, Tokenizer
from precast.runtime.errors import RequestError

Render = Callable[[Sequence[Message], Sequence[Tool], Mapping[str, Any]], str]
"""Returns the prompt for some messages, tools and template variables."""

MAX_MARKS = 2**20
_LONGEST_LITERAL = 64
"""Of the template's strings that it may look for in a message. Longer ones are prose."""


class PromptEncoder:
    """Renders and tokenizes chats with one template. It may be shared between threads.

    A control token is a special token, or an added token that the template, `markers` or `written` spell.
    `markers` are the strings of reasoning and calls, which an assistant's text keeps. If `trusting`, any text does.
    """

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        markers: Iterable[str] = (),
        written: Iterable[str] = (),
        *,
        trusting: bool = False,
    ) -> None:
        self._tokenizer, self._trusting = tokenizer, trusting
        literals, markup = _literals(template.source), "\n".join(markers)
        turns, calls, refuses_markup = _probe(template, markup)
        turns = "\n".join([turns, *written])
        known = "\n".join([turns, calls, markup, *literals])
        self.control: dict[str, int] = {
            name: token
            for token, name in tokenizer.added.items()
            if token in tokenizer.special or (_is_markup(name) and name in known)
        }
        self._spelling = _any_of(self.control)
        self.parts = PartsEncoder(tokenizer, self.control.values())
        self._for_users = _Rule(self.control, (), literals)
        # A model may quote what it has read, so its own turn cannot end itself or begin another's either.
        self.framing = set(self._spelling.findall(turns)) - set(self._spelling.findall(markup))
        if refuses_markup:
            # As gpt-oss's template does. As text, they cannot block the conversation.
            self.framing = set(self.control)
        self._for_assistant = _Rule(self.framing, self.control.keys() - self.framing, [*literals, *markup.split()])

    def encode(
        self, render: Render, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]
    ) -> tuple[str, list[int]]:
        """Return a chat's prompt and its ids. Where no text spells a control token, they are the usual ones."""
        if self._trusting:
            return self._as_written(render(messages, tools, variables))
        try:
            marker = _Marker(repr((messages, tools, variables)), self._for_users, self._for_assistant)
            # A variable such as `bos_token` is a setting, and no text.
            given = {name: each if name.endswith("_token") else marker.copy(each) for name, each in variables.items()}
            copies = marker.copy(messages), marker.copy(tools), given
        except RecursionError:
            raise RequestError("A call's arguments, a schema or a variable is nested too deeply.", "messages") from None
        marked = render(*copies)
        parts = self._split(marked, marker.mark)
        if not marker.spelled:
            # The marks may have led the template down another path, which harmless text must not suffer from.
            text, ids = self._as_written(render(messages, tools, variables) if marker.count else marked)
            written = [part for part in parts if isinstance(part, int)]
            # A normalizer can form a token that the text does not spell.
            formed = Counter(filter(self.parts.forged.__contains__, ids))
            if [self.control[name] for name in self._spelling.findall(text)] == written and formed <= Counter(written):
                return text, ids
        return marked.replace(marker.mark, ""), self.parts.encode(parts)

    def _as_written(self, text: str) -> tuple[str, list[int]]:
        # The template writes any BOS that it needs.
        return text, self._tokenizer.encode(text, add_special_tokens=False)

    def _split(self, marked: str, mark: str) -> list[str | int]:
        """Divide a marked prompt into the template's control tokens and the text between them."""
        parts: list[str | int] = []
        start = 0
        for match in self._spelling.finditer(marked):
            if not marked.startswith(mark, match.end()):
                parts += marked[start : match.start()].replace(mark, ""), self.control[match[0]]
                start = match.end()
        return [*parts, marked[start:].replace(mark, "")]


class _Rule:
    """Which characters of a text are marked, so that it has no part in any of some `tokens`."""

    def __init__(self, tokens: Collection[str], allowed: Iterable[str], literals: Collection[str]) -> None:
        self.spelling = _any_of(tokens)
        self.quotation = _any_of(f"`{token}" for token in tokens)
        # Every `<` is marked, whatever follows: a template that deletes "/think" makes a token of "<|im_/thinkend|>".
        initials = {token[0] for token in tokens if not (token[0].isalnum() or token[0].isspace())}
        openings = {token[:end] for token in tokens for end in range(1, len(token) + 1)}

        def is_harmless(text: str) -> bool:
            tails = (text[at:] for at, character in enumerate(text) if character in initials)
            return not self.spelling.search(text) and openings.isdisjoint(tails)

        # What the template may look for, such as "/no_think", is matched whole and left alone.
        sought = (text for text in literals if len(text) <= _LONGEST_LITERAL and not initials.isdisjoint(text))
        whole = [text for text in (*allowed, *filter(is_harmless, sought)) if len(text) > 1]
        words = [f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens if token[0] not in initials]
        self.marked = re.compile("|".join([*_branches(whole), *map(re.escape, initials), *words]) or "(?!)")

        # A template that writes "<" ~ key ~ ">" begins a token itself, and may end it too.
        ends = {text[-size:] for text in literals for size in range(1, _LONGEST_LITERAL)}
        starts = {text[:size] for text in literals for size in range(1, _LONGEST_LITERAL)}
        rests = {token[at:] for token in tokens for at in range(1, len(token)) if token[:at] in ends}
        self._rest = _any_of(rests)
        self._middles = {rest[:at] for rest in rests for at in range(1, len(rest)) if rest[at:] in starts}

    def continues_token(self, text: str) -> bool:
        return bool(self._rest.match(text)) or text.rstrip() in self._middles


class _Marker:
    """Makes the marked copy of one chat."""

    def __init__(self, chat: str, for_users: _Rule, for_assistant: _Rule) -> None:
        # From a digest, so that no text can hold the mark and yet a prompt depends on its chat alone.
        # Only the first digit is a 9, so the mark cannot overlap a neighbouring number.
        digest = hashlib.sha256(chat.encode(errors="surrogatepass")).digest()
        self.mark = "9" + "".join(str(byte % 9) for byte in digest[:15])
        self.count = 0
        self.spelled = False
        """Whether a text holds a whole control token."""
        self._for_users, self._for_assistant = for_users, for_assistant

    def copy(self, value: Any, rule: _Rule | None = None) -> Any:
        """Return a value with every string in it marked, the keys of mappings included."""
        match value:
            case str():
                return self._text(value, rule or self._for_users)
            case Mapping():
                return {self.copy(key): self.copy(each) for key, each in value.items()}
            case list() | tuple():
                items = [self.copy(each, rule) for each in value]
                return items if isinstance(value, list) else tuple(items)
            case Message():
                own = self._for_assistant if value.role == "assistant" else None
                # A template such as Phi's makes a token of the role, and is meant to.
                role = value.role if value.role.isidentifier() else self.copy(value.role)
                # Markers that are only talked of stay text, or a template would cut the answer at them.
                quotes = value.reasoning or self._for_users.quotation.search(value.text)
                content, reasoning = self.copy(value.content, None if quotes else own), self.copy(value.reasoning, own)
                return self._fields(value, None, role=role, content=content, reasoning=reasoning)
            case _ if dataclasses.is_dataclass(value) and not isinstance(value, Markup):
                return self._fields(value, rule)
        return value

    def _fields(self, record: Any, rule: _Rule | None, **given: Any) -> Any:
        # Not through the constructor, whose checks the marks could fail.
        marked = copy.copy(record)
        for name in (field.name for field in dataclasses.fields(record)):
            object.__setattr__(marked, name, given[name] if name in given else self.copy(getattr(record, name), rule))
        return marked

    def _text(self, text: str, rule: _Rule) -> str:
        self.spelled = self.spelled or bool(rule.spelling.search(text))
        body = text.lstrip()
        if rule.continues_token(body):
            self.count += 1
            return text[: len(text) - len(body) + 1] + self.mark + rule.marked.sub(self._after, body[1:])
        return rule.marked.sub(self._after, text)

    def _after(self, match: re.Match[str]) -> str:
        if len(match[0]) > 1:
            return match[0]
        self.count += 1
        if self.count > MAX_MARKS:
            raise RequestError(
                f"The chat has more than {MAX_MARKS:,} characters, such as {match[0]!r}, that begin a control token.",
                "messages",
            )
        return match[0] + self.mark


def _probe(template: ChatTemplate, markup: str) -> tuple[str, str, bool]:
    """Return what a template writes for plain turns, and for reasoning and calls. It may assemble a token's name.

    The last result is whether it refuses an answer for holding `markup`.
    """

    def render(*messages: Message, **options: Any) -> str:
        try:
            return template.render(messages, **options)
        except RequestError:
            return ""

    system, user, answer = (Message(role, (Text("a"),)) for role in ("system", "user", "assistant"))
    call = Message("assistant", reasoning="a", tool_calls=(ToolCall("123456789", "a", {"a": "a"}),))
    result = Message("tool", (Text("a"),), tool_call_id="123456789", extra={"name": "a"})
    tools = [Tool("a", "a", {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}})]
    thinking = [{"enable_thinking": on, "thinking": on} for on in (True, False)]
    return (
        render(system, user) + render(user, answer, user) + render(user, answer, result),
        "".join(render(user, call, result, tools=tools, variables=each) for each in thinking),
        bool(render(user, answer, user)) and not render(user, Message("assistant", (Text(f"a{markup}"),)), user),
    )


def _literals(source: str) -> set[str]:
    """Return a template's strings and plain text, cut where `format` would put a value."""
    found = (each.value for each in jinja2.Environment().lexer.tokenize(source) if each.type in ("string", "data"))
    return {piece.strip() for text in found for piece in re.split(r"\{\w*\}|%s", text)} - {""}


def _is_markup(name: str) -> bool:
    """Tell a tag from the words, punctuation and runs of spaces that some vocabularies add, as Gemma's does."""
    name = name.strip()
    is_tag = len(name) > 2 and name[0] + name[-1] == "<>"
    return is_tag or (any(map(str.isalpha, name)) and not name.isalnum())


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for the longest of some strings, whose cost does not grow with their number."""
    return re.compile("|".join(_branches(strings)) or "(?!)")


def _branches(strings: Iterable[str]) -> list[str]:
    """Return the branches of a trie, as patterns."""
    branches = []
    for first, group in itertools.groupby(sorted(set(strings) - {""}), lambda string: string[0]):
        rests = [string[1:] for string in group]
        if len(rests) == 1:
            branches.append(re.escape(first + rests[0]))
        else:
            branches.append(f"{re.escape(first)}(?:{'|'.join(_branches(rests))}){'?' * (rests[0] == '')}")
    return branches
