"""Writes what a client asks for in llguidance's Lark syntax, the form that a `Constraint` carries."""

import json
import re
from dataclasses import dataclass
from typing import Any

import llguidance
from llguidance import gbnf_to_lark as gbnf

from precast.runtime.chat.messages import Schema
from precast.runtime.chat.subset import Subset, resolve
from precast.runtime.errors import RequestError

# Whitespace is bounded, or a small model may indent until it runs out of tokens.
_INDENTED = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_SUBJECT = re.compile(r'%json \{"\$comment": ("(?:[^"\\]|\\.)*")')
_ANY_CHARACTER = "(?s:.)"


@dataclass(frozen=True, slots=True, kw_only=True)
class Argument:
    """One property of a tool's schema, for a dialect that writes each between markers of its own."""

    name: str
    required: bool
    json: str
    """An expression that matches its value as JSON on one line."""
    text: str | None
    """A terminal's expression that matches its value as bare text, if that can be a string."""
    only_text: bool


def json_rule(schema: Schema, *, one_line: bool = False, strict: bool = True, subject: str = "the answer") -> str:
    """Return an expression that matches the JSON that a schema allows. `Subset` explains the last two arguments."""
    return _rule(Subset(schema, strict=strict, subject=subject).root, one_line, subject)


def schema_grammar(schema: Schema, *, strict: bool = True) -> str:
    return f"start: {json_rule(schema, strict=strict)}"


def arguments(schema: Schema, *, strict: bool, subject: str) -> list[Argument]:
    """List the properties of an object's schema, in its order."""
    subset = Subset(schema, strict=strict, subject=subject)
    top = resolve(subset.root, subset.root)
    if not isinstance(top, dict) or not isinstance(properties := top.get("properties"), dict):
        return []
    listed = top.get("required")
    required = {name for name in listed if isinstance(name, str)} if isinstance(listed, list) else set()
    found = []
    for name, part in properties.items():
        rule = _rule(subset.standalone(part), True, subject)
        options = [each if isinstance(each, dict) else {} for each in subset.alternatives(part) if each is not False]
        texts = list(filter(None, map(_text, options)))
        found.append(
            Argument(
                name=name,
                required=name in required,
                json=rule,
                text=f"({' | '.join(texts)})" if texts else None,
                only_text=bool(texts) and all(map(_only_text, options)),
            )
        )
    return found


def subject_of(line: str) -> str | None:
    """Return whose schema a line of a grammar holds, if it holds one that was written here."""
    found = _SUBJECT.findall(line)
    return found[0][1:-1] if len(set(found)) == 1 else None


def _rule(schema: dict[str, Any], one_line: bool, subject: str) -> str:
    # A schema's own options are replaced, since they could have keywords dropped in silence.
    options = {"lenient": False, "coerce_one_of": False, **(_ONE_LINE if one_line else _INDENTED)}
    schema.pop("$comment", None)
    return "%json " + json.dumps({"$comment": subject, **schema, "x-guidance": options}, ensure_ascii=False)


def _listed(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _only_text(schema: Schema) -> bool:
    values = _listed(schema)
    return schema.get("type") in ("string", ["string"]) or all(isinstance(value, str) for value in values or [None])


def _text(schema: Schema) -> str | None:
    """Return a terminal's expression for the strings that a schema allows. Its `format` is not enforced."""
    kinds = schema.get("type", "string")
    if "string" not in (kinds if isinstance(kinds, list) else [kinds]):
        return None
    if (values := _listed(schema)) is not None:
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
