"""Writes what a client asks for in llguidance's Lark syntax, the form that a `Constraint` carries."""

import json

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from precast.runtime.chat.messages import Schema
from precast.runtime.errors import RequestError

# Whitespace is bounded, or a small model may indent until it runs out of tokens.
_INDENTED = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Schema, *, one_line: bool = False) -> str:
    """Return an expression that matches the JSON that a schema allows."""
    # A schema's own options are replaced, since they could have keywords dropped in silence.
    options = {"lenient": False, "coerce_one_of": False, **(_ONE_LINE if one_line else _INDENTED)}
    return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)


def schema_grammar(schema: Schema) -> str:
    return f"start: {json_rule(schema)}"


def regex_grammar(regex: str) -> str:
    """Match the whole answer. As in JavaScript, `\\d` and `\\w` are ASCII."""
    return f"start: /{llguidance.regex_to_lark(regex, 'dw')}/"


def written_grammar(text: str) -> str:
    """Take a grammar in Lark or in GBNF."""
    try:
        return any_to_lark(text)
    except Exception as error:
        # The converter raises plain `Exception`, and runs into Python's own errors on some malformed text.
        raise RequestError(f"The grammar is neither Lark nor valid GBNF: {error}", "grammar") from None
