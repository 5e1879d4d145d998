"""The grammar of arguments that are not a JSON object, written from the tool's schema."""

import json
import re
from collections.abc import Callable
from typing import Any

from precast.runtime.chat.dialects.dialect import KEY_TEXT, Pairs, Wrapping
from precast.runtime.chat.dialects.lark import Lark, either, literal, without
from precast.runtime.chat.dialects.values import TYPES, allowed_types, type_name
from precast.runtime.chat.messages import Schema
from precast.runtime.chat.schemas import json_rule, listed_values, text_terminal
from precast.runtime.chat.subset import Subset
from precast.runtime.errors import RequestError

_Pair = Callable[[str, Any, bool], str]
"""Takes a terminal's expression for a name, its value's schema, and whether a pair comes before."""

_CONSTANTS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}
_PYTHON_STRING = r"""/"([^"\\]|\\(?s:.))*"|'([^'\\]|\\(?s:.))*'/"""
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
_COMMA, _COLON = '"," " "?', '":" " "?'
_ONLY_AS_JSON = {
    "string": {"allOf"},
    "number": {"allOf"},
    "array": {"allOf", "prefixItems", "minItems", "maxItems"},
    "object": {"allOf", "patternProperties", "minProperties", "maxProperties"},
}
"""Keywords that only llguidance's own JSON can enforce. The parser reads that in every notation."""
_DEEPEST = 24


class PairRules:
    """Writes the rules for one tool."""

    def __init__(self, lark: Lark, pairs: Pairs, schema: Schema, *, strict: bool, subject: str) -> None:
        self._lark, self._pairs = lark, pairs
        self._strict, self._subject = strict, subject
        self._subset = Subset(schema, strict=strict, subject=subject)
        self._literals: dict[int, str] = {}
        self._depth = 0

    def arguments(self) -> str:
        """Return an expression for all the arguments of a call."""
        options = [each for each in self._subset.alternatives(self._subset.root) if isinstance(each, dict)]
        for option in options:
            if self._strict and (keywords := _ONLY_AS_JSON["object"].intersection(option)):
                raise RequestError(
                    f"The schema of {self._subject} uses `{min(keywords)}` at its top, which cannot be enforced in "
                    "this model's format for calls. Leave it out, or set `strict` to false.",
                    "tools",
                )
            if odd := [name for name in _required(option) if not re.fullmatch(KEY_TEXT, name)]:
                raise RequestError(
                    f"The property {odd[0][:140]!r} of {self._subject} cannot be written in this model's format for "
                    "calls. Name it with up to 128 letters, digits and underscores.",
                    "tools",
                )
        return self._lark.rule(either([self._members(each, self._argument) for each in options] or ['""']))

    def _argument(self, name: str, schema: Any, later: bool) -> str:
        lark, pairs = self._lark, self._pairs

        def key(wrapping: Wrapping, before: str = "") -> str:
            return lark.spell(pairs.separator * later + (before or wrapping.before), name)

        if not pairs.bare:
            return f"{key(pairs.other)} {self._literal(schema)}"
        options, texts, others = [], [], []
        for option, kind in self._kinds(schema):
            if kind == "string":
                texts.append(text_terminal(option))
            elif pairs.notation == "json" and kind in ("array", "object"):
                others.append(self._json(option, kind))
            else:
                others.append(self._value(option, kind))
        if texts:
            # Its space is part of the lexeme, which could not otherwise be told from a value that begins with space.
            before, marker = pairs.string.before.rstrip(), pairs.string.after.strip()
            lead, trail = pairs.string.before[len(before) :], pairs.string.after.partition(marker)[0]
            body = f"({_exactly(lead)} {either(list(filter(None, texts)))} {_exactly(trail)})"
            rest = lark.spell(pairs.string.after.partition(marker)[2])
            options.append(f"{key(pairs.string, before)} {lark.until(without(body, marker), marker)} {rest}")
        # Bare text that may be anything leaves no other lexeme a chance, and the parser gives it its type.
        if others and not (pairs.string == pairs.other and text_terminal({}) in texts):
            before = pairs.other.before.rstrip()
            value = f"{_exactly(pairs.other.before[len(before) :])} {either(others)}"
            options.append(f"{key(pairs.other, before)} {value} {lark.spell(pairs.other.after)}")
        return either(options or [self._nothing()])

    def _members(self, schema: Schema, pair: _Pair) -> str:
        """Return an expression for an object's pairs: those that it lists, in order, and then any others."""
        lark, required = self._lark, dict.fromkeys(_required(schema))
        listed = {**_properties(schema)}
        extra = schema.get("additionalProperties", not listed)
        listed |= {name: extra or True for name in required if name not in listed}
        names = [name for name in listed if re.fullmatch(KEY_TEXT, name) and self._subset.alternatives(listed[name])]
        first, later = '""', ""
        if extra is not False:
            name = f"(/{KEY_TEXT}/ & ~{either(list(map(literal, names)))})" if names else f"/{KEY_TEXT}/"
            later = lark.rule(f"({pair(lark.terminal(name), extra, True)})*")
            first = lark.rule(f"({pair(lark.terminal(name), extra, False)} {later})?")
        if self._pairs.sorted:
            names.sort(key=str.lower)
        # Only the pairs up to the first required one can come first.
        leading = next((index for index, name in enumerate(names) if name in required), len(names))
        for index, name in reversed(list(enumerate(names))):
            if index <= leading:
                begun = f"{pair(literal(name), listed[name], False)} {later}"
                first = lark.rule(begun if name in required else f"{begun} | {first}")
            if index:
                optional = "" if name in required else "?"
                later = lark.rule(f"({pair(literal(name), listed[name], True)}){optional} {later}")
        return first

    def _kinds(self, schema: Any) -> list[tuple[Schema, str]]:
        """List a schema's alternatives, once for each type that they allow."""
        found: list[tuple[Schema, str]] = []
        for each in self._subset.alternatives(schema):
            option = each if isinstance(each, dict) else {}
            kinds = TYPES
            for named in (_types(option), allowed_types(self._subset.root, [option])):
                kinds &= {"number" if kind == "integer" else kind for kind in named}
            found += [(option, kind) for kind in sorted(kinds)]
        return found

    def _literal(self, schema: Any) -> str:
        """Return the rule for a value in the dialect's notation."""
        if (name := self._literals.get(id(schema))) is None:
            name = self._literals[id(schema)] = self._lark.reserve()
            self._depth += 1
            options = [self._value(option, kind) for option, kind in self._kinds(schema)]
            self._depth -= 1
            self._lark.define(name, either(options or [self._nothing()]))
        return name

    def _value(self, schema: Schema, kind: str) -> str:
        lark, quote, values = self._lark, self._pairs.quote, listed_values(schema)
        if kind in ("boolean", "null"):
            allowed = [value for value in values or _CONSTANTS if type_name(value) == kind]
            return either([literal(word) for value in allowed for word in _CONSTANTS[value]])
        if kind == "string" and quote and (text := text_terminal(schema)):
            return f"{lark.spell(quote)} {lark.until(without(f'({text})', quote), quote)}"
        if kind == "string" and values:
            strings = [value for value in values if isinstance(value, str)]
            return either([literal(spell(value)) for value in strings for spell in (repr, literal)])
        if kind == "string" and not {"pattern", "format", "minLength", "maxLength", "allOf"}.intersection(schema):
            return lark.terminal(_PYTHON_STRING)
        if kind == "string" and not {"format", "allOf"}.intersection(schema):
            plain = without(f"({text_terminal(schema)})", "'", "\\")
            return either([lark.terminal(f""" "'" {plain} "'" """), self._json(schema, kind)])
        if kind == "number" and not schema:
            return lark.terminal(_NUMBER)
        if kind in ("string", "number") or values or _ONLY_AS_JSON[kind].intersection(schema) or self._depth > _DEEPEST:
            return self._json(schema, kind)
        if kind == "array":
            item = self._literal(schema.get("items", True))
            return f'"[" ({item} ({_COMMA} {item})*)? "]"'
        if not all(re.fullmatch(KEY_TEXT, name) for name in _required(schema)):
            return self._json(schema, kind)
        return f'"{{" {self._members(schema, self._member)} "}}"'

    def _member(self, name: str, schema: Any, later: bool) -> str:
        if self._pairs.quote:
            key = name
        elif name.startswith('"'):
            key = f"{literal(name)} | {literal(repr(json.loads(name)))}"
        else:
            key = _PYTHON_STRING
        return f"{_COMMA * later} {self._lark.terminal(key)} {_COLON} {self._literal(schema)}"

    def _json(self, schema: Schema, kind: str) -> str:
        narrowed = {**schema, "type": "integer" if kind not in _types(schema) else kind}
        standalone = self._subset.standalone(narrowed)
        return self._lark.rule(json_rule(standalone, one_line=True, strict=self._strict, subject=self._subject))

    def _nothing(self) -> str:
        raise RequestError(f"The schema of {self._subject} has a property that no value fits.", "tools")


def _exactly(space: str) -> str:
    return space and literal(space)


def _types(schema: Schema) -> list[str]:
    named = schema.get("type", sorted(TYPES))
    return list(map(str, named if isinstance(named, list) else [named]))


def _properties(schema: Schema) -> dict[str, Any]:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _required(schema: Schema) -> list[str]:
    listed = schema.get("required")
    return [name for name in listed if isinstance(name, str)] if isinstance(listed, list) else []
