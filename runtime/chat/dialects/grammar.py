"""The grammar that keeps an answer in its dialect, and its tool calls well formed."""

import re
from collections.abc import Mapping, Sequence

from precast.runtime.chat.dialects.arguments import PairRules
from precast.runtime.chat.dialects.built_in import OPTIONAL_TAG
from precast.runtime.chat.dialects.dialect import NAME, TAG, Layout
from precast.runtime.chat.dialects.lark import ANY_TEXT, SPACE, Lark, either, literal, without
from precast.runtime.chat.messages import Schema, Tool, ToolChoice
from precast.runtime.chat.schemas import json_rule


def answer_grammar(
    layout: Layout,
    specials: Mapping[str, int],
    tools: Sequence[Tool],
    choice: ToolChoice,
    schema: Schema | None = None,
    strict: bool = True,
) -> str:
    """Return a grammar for calls of `tools`, or for an answer in their place: free text, or JSON under a `schema`."""
    lark, calls = Lark(specials), layout.calls
    marked = bool(calls.after_text)
    text = without(ANY_TEXT, *layout.markers(), layout.text_closing)
    if not layout.text_openings:
        text = f"({text} & ~(/\\s*/ {either(list(map(literal, layout.heads(tools))))} {ANY_TEXT}))"
    if schema is None:
        answer = _wrapped(lark, layout, lark.terminal(text))
        if layout.text_closing:
            answer += f" | {_opening(lark, layout)} {lark.until(text, layout.text_closing)}"
    else:
        answer = _wrapped(lark, layout, lark.rule(json_rule(schema, one_line=not marked, strict=strict)))
    if choice.mode == "none":
        return lark.text(answer)

    arguments = {literal(tool.name): _arguments(lark, layout, tool, choice) for tool in tools}

    def call(pattern: str) -> str:
        """Return an expression for a pattern with any tool's name in it, and that tool's arguments."""
        # The tools share what comes before the lexeme that holds the name.
        tags = [tag for tag in re.finditer(TAG, pattern.partition(NAME)[0]) if lark.is_special(tag[0])]
        at = tags[-1].end() if tags else 0
        options = [f"{lark.spell(pattern[at:], name)} {rule}" for name, rule in arguments.items()]
        return f"{lark.spell(pattern[:at])} {lark.rule(either(options))}"

    def after_marker(pattern: str) -> str:
        rest = pattern.lstrip().removeprefix(layout.trigger(pattern))
        # Mistral's tokenizers put a space after the marker, which their templates do not show.
        return f"{SPACE} {call(rest)}" if rest.startswith("[") else call(rest)

    free = choice.mode == "auto" and schema is None
    first = []
    for opening in calls.openings:
        trigger = layout.trigger(opening)
        if NAME not in trigger and free and not layout.text_openings:
            first.append(f"{lark.until(SPACE, trigger)} {after_marker(opening)}")
        elif NAME not in trigger:
            first.append(f"{SPACE} {lark.spell(trigger)} {after_marker(opening)}")
        elif layout.text_openings or re.search(TAG, opening):
            first.append(f"{SPACE} {call(opening.lstrip())}")
        else:
            # With no marker to tell them apart, a call's head must be cut up as the answer that it competes with is:
            # not at all beside text, and like JSON beside JSON.
            for tool, rule in zip(tools, arguments.values(), strict=True):
                head = opening.lstrip().replace(NAME, tool.name)
                pieces = [head] if schema is None else re.findall(r'"[^"]*"|. ?', head)
                first.append(f"{' '.join(map(lark.lexeme, pieces))} {rule}")
    start = either(first)
    if not marked and OPTIONAL_TAG in specials:
        start = f"{lark.spell(OPTIONAL_TAG)}? {start}"
    if free and marked:
        later = [f"{lark.until(text, layout.trigger(each))} {after_marker(each)}" for each in calls.after_text]
        start = f"({start} | {_opening(lark, layout)} {either(later)})"
    more = f"{either(list(map(call, calls.separators)))}*" if choice.parallel else ""
    rule = f"{start} {more} {either([_closing(lark, each) for each in calls.closings])} {SPACE} {_ending(lark, layout)}"
    return lark.text(rule if choice.mode == "required" else f"{answer} | {rule}")


def wrapped_grammar(layout: Layout, specials: Mapping[str, int], grammar: str) -> str:
    """Return a grammar that holds another inside the markers that the dialect puts around text."""
    if not layout.text_openings and not layout.text_closing:
        return grammar
    lark = Lark(specials)
    return lark.text(_wrapped(lark, layout, lark.rule(f"%lark {{\n{grammar}\n}}")))


def _opening(lark: Lark, layout: Layout) -> str:
    return f"{SPACE} {either([lark.spell(each) for each in layout.text_openings])}" if layout.text_openings else ""


def _wrapped(lark: Lark, layout: Layout, text: str) -> str:
    closing = f"({lark.spell(layout.text_closing)} {SPACE})?" if layout.text_closing else ""
    return f"{_opening(lark, layout)} {text} {closing} {_ending(lark, layout)}"


def _ending(lark: Lark, layout: Layout) -> str:
    tokens = [lark.spell(each) for each in layout.endings if lark.is_special(each)]
    return f"{either(tokens)}?" if tokens else ""


def _closing(lark: Lark, closing: str) -> str:
    """A special token at the very end may be a stop token, and so cannot be demanded."""
    last = re.search(f"(?:{TAG})$", closing)
    if last and lark.is_special(last[0]):
        return f"{lark.spell(closing[: last.start()])} {lark.spell(last[0])}?"
    return lark.spell(closing) or '""'


def _arguments(lark: Lark, layout: Layout, tool: Tool, choice: ToolChoice) -> str:
    schema = _arguments_schema(tool, enforced=choice.mode == "required" or tool.strict)
    subject = f"the tool {tool.name!r}"
    if pairs := layout.calls.pairs:
        return PairRules(lark, pairs, schema, strict=tool.strict, subject=subject).arguments()
    return lark.rule(json_rule(schema, one_line=not layout.calls.indented, strict=tool.strict, subject=subject))


def _arguments_schema(tool: Tool, enforced: bool) -> Schema:
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    properties, required = schema.get("properties"), schema.get("required", [])
    lists_every_argument = (
        schema.keys() <= {"type", "properties", "required", "title", "description", "$defs", "$schema"}
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )
    # JSON Schema allows properties that it does not list, but a function takes no argument that it does not name.
    if lists_every_argument and (enforced or not properties):
        return {**schema, "additionalProperties": False}
    return schema if enforced else {"type": "object"}
