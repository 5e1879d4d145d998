"""Writes what a client asks for in llguidance's Lark syntax, the form that a `Constraint` carries."""

import json
import re
from typing import Any

import llguidance
from llguidance import gbnf_to_lark as gbnf

from precast.runtime.chat.messages import Schema
from precast.runtime.chat.subset import Subset
from precast.runtime.errors import RequestError

# Whitespace is bounded, or a small model may indent until it runs out of tokens.
_INDENTED = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_SUBJECT = re.compile(r'%json \{"\$comment": ("(?:[^"\\]|\\.)*")')
_ANY_CHARACTER = "(?s:.)"


def json_rule(schema: Schema, *, one_line: bool = False, strict: bool = True, subject: str = "the answer") -> str:
    """Return an expression that matches the JSON that a schema allows. `Subset` explains the last two arguments."""
    return _rule(Subset(schema, strict=strict, subject=subject).root, one_line, subject)


def schema_grammar(schema: Schema, *, strict: bool = True) -> str:
    return f"start: {json_rule(schema, strict=strict)}"


def subject_of(line: str) -> str | None:
    """Return whose schema a line of a grammar holds, if it holds one that was written here."""
    found = _SUBJECT.findall(line)
    return found[0][1:-1] if len(set(found)) == 1 else None


def _rule(schema: dict[str, Any], one_line: bool, subject: str) -> str:
    # A schema's own options are replaced, since they could have keywords dropped in silence.
    options = {"lenient": False, "coerce_one_of": False, **(_ONE_LINE if one_line else _INDENTED)}
    schema.pop("$comment", None)
    return "%json " + json.dumps({"$comment": subject, **schema, "x-guidance": options}, ensure_ascii=False)


def listed_values(schema: Schema) -> list[Any] | None:
    """Return the values of a schema's `const` or `enum`, if it has one."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def text_terminal(schema: Schema) -> str | None:
    """Return a terminal's expression for the strings that a schema allows. Its `format` is not enforced."""
    kinds = schema.get("type", "string")
    if "string" not in (kinds if isinstance(kinds, list) else [kinds]):
        return None
    if (values := listed_values(schema)) is not None:
        return " | ".join(json.dumps(value, ensure_ascii=False) for value in values if isinstance(value, str)) or None
    least, most = (n if type(n) is int else "" for n in map(schema.get, ("minLength", "maxLength")))
    text = f"/{_ANY_CHARACTER}{{{least or 0},{most}}}/"
    if isinstance(pattern := schema.get("pattern"), str):
        # A schema's pattern may match anywhere in the string.
        before = "" if pattern.startswith("^") else f"{_ANY_CHARACTER}*"
        after = "" if re.search(r"(?<!\\)\$\Z", pattern) else f"{_ANY_CHARACTER}*"
        body = pattern[not before : len(pattern) - (not after)]
        text = f"({text} & /{before}(?:{llguidance.regex_to_lark(body, 'dw')}){after}/)"
    return text


def regex_grammar(regex: str) -> str:
    """Match the whole answer. As in JavaScript, `\\d` and `\\w` are ASCII."""
    return f"start: /{llguidance.regex_to_lark(regex, 'dw')}/"


def written_grammar(text: str) -> str:
    """Take a grammar in Lark or in GBNF."""
    try:
        if gbnf.is_lark_syntax(text):
            return text
        rules = _dependencies_first(gbnf.GrammarParser().parse(text))
        gbnf.resolve(rules)
        return "\n".join(map(str, rules.values()))
    except Exception as error:
        # The converter raises plain `Exception`, and runs into Python's own errors on some malformed text.
        raise RequestError(f"The grammar is neither Lark nor valid GBNF: {error}", "grammar") from None


def _dependencies_first(rules: dict[str, gbnf.RuleNode]) -> dict[str, gbnf.RuleNode]:
    """Order rules so that `resolve` finds every terminal in one pass. It makes a pass for each link that points on."""
    ordered: dict[str, gbnf.RuleNode] = {}
    entered: set[str] = set()
    pending: list[tuple[gbnf.ASTNode, bool]] = [(rule, False) for rule in rules.values()]
    while pending:
        node, leaving = pending.pop()
        if isinstance(node, gbnf.RuleRefNode):
            pending += [(rules[node.name], False)] if node.name in rules else []
        elif not isinstance(node, gbnf.RuleNode):
            pending += ((child, False) for child in node.children())
        elif leaving:
            ordered[node.name] = node
        elif node.name not in entered:
            entered.add(node.name)
            pending += [(node, True), (node.alternatives, False)]
    return ordered
