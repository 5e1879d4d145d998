"""The grammar that keeps tool calls well formed, written from their `CallFormat`."""

import json
import re
from collections.abc import Sequence

from precast.runtime.chat.dialects.dialect import CallFormat
from precast.runtime.chat.messages import Schema, Tool, ToolChoice
from precast.runtime.chat.schemas import json_rule
from precast.runtime.chat.tokenizer import Tokenizer

_ANY_TEXT = "/(?s:.*)/"


def call_grammar(
    form: CallFormat, tokenizer: Tokenizer, tools: Sequence[Tool], choice: ToolChoice, schema: Schema | None
) -> str:
    """Return a grammar for calls of `tools`, or for an answer in their place: free text, or JSON under a `schema`."""

    def spell(*strings: str) -> str:
        tokens = ((string, tokenizer.special_token(string)) for string in strings if string)
        return " ".join(json.dumps(string) if token is None else f"<[{token}]>" for string, token in tokens)

    def first_head(opening: str, tool: Tool) -> str:
        if form.marker:
            return spell(opening, tool.name, form.middle)
        # The lexer takes the longest lexeme and never backs up. So with no marker to tell them apart, a call's head
        # must be cut up as the answer that it competes with is: not at all beside text, and like JSON beside JSON.
        head = opening + tool.name + form.middle
        return spell(head) if schema is None else spell(*re.findall(r'"[^"]*"|. ?', head))

    if form.marker:
        call_as_text = f"{_ANY_TEXT} {json.dumps(form.marker)} {_ANY_TEXT}"
    else:
        call_as_text = f"({' | '.join(map(json.dumps, form.heads(tools)))}) {_ANY_TEXT}"
    rules = {"TEXT": f"{_ANY_TEXT} & ~({call_as_text})"}
    rules["answer"] = "TEXT" if schema is None else json_rule(schema, one_line=not form.marker)
    rules["start"] = {"none": "answer", "auto": "answer | calls", "required": "calls"}[choice.mode]

    if not form.marker:
        tag = tokenizer.special_token(form.optional_tag)
        rules["lead"] = '""' if tag is None else f"<[{tag}]>?"
    elif choice.mode == "required" or schema is not None:
        rules["lead"] = spell(form.marker)
    elif tokenizer.special_token(form.marker) is None:
        rules["lead[lazy]"] = f"{_ANY_TEXT} {spell(form.marker)}"
    else:
        rules["lead"] = f"TEXT {spell(form.marker)}"

    first, later = [], []
    for index, tool in enumerate(tools):
        enforced = choice.mode == "required" or (tool.strict and choice.mode == "auto")
        rules[f"arguments_{index}"] = json_rule(_arguments_schema(tool, enforced), one_line=True)
        first += [f"{first_head(opening, tool)} arguments_{index}" for opening in form.openings]
        later.append(f"{spell(tool.name, form.middle)} arguments_{index}")
    more = f"({spell(*form.separator)} ({' | '.join(later)}))*" if choice.parallel else ""
    rules["calls"] = f"lead ({' | '.join(first)}) {more} {spell(*form.closing)}"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _arguments_schema(tool: Tool, enforced: bool) -> Schema:
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    properties, required = schema.get("properties"), schema.get("required", [])
    lists_every_argument = (
        schema.keys() <= {"type", "properties", "required", "title", "description", "$defs", "$schema"}
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(name in list(properties) for name in required)
    )
    # JSON Schema allows properties that it does not list, but a function takes no argument that it does not name.
    if lists_every_argument and (enforced or not properties):
        return {**schema, "additionalProperties": False}
    return schema if enforced else {"type": "object"}
