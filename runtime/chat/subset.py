"""Rewrites a JSON Schema, as pydantic and zod write them, into the subset that llguidance enforces."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from precast.runtime.chat.messages import Schema
from precast.runtime.errors import RequestError

_Node = dict[str, Any]
_Path = tuple["_Path", str] | None
"""The names of the properties that lead to a schema, as a linked list."""

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID = re.compile("uuid([1-8]?)")
_ANNOTATIONS = ("deprecated", "contentSchema", "discriminator")
_ASIDES = re.compile(r"\$|(title|description|default|examples|definitions)\Z")
"""Keywords that say nothing of a value."""
_UNSUPPORTED = frozenset(
    {"not", "if", "then", "else", "contains", "minContains", "maxContains", "dependencies", "dependentRequired"}
    | {"dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}
    | {"uniqueItems", "propertyNames"}
)
_SUBSCHEMAS = ("anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalItems", "additionalProperties")
_PATTERN_PARTS = re.compile(r"\\.|\(\?<?[=!]|[][]", re.DOTALL)
_IRREGULAR = re.compile(r"\(.*|\\[1-9kbB]")
"""A look-around, a back-reference or a word boundary."""
_MOST_STEPS = 1_000_000
"""References can make a small schema stand for a huge one. This bounds the work of following them."""


class Subset:
    """A copy of a schema that allows nothing more than it does, in `root`.

    A keyword that cannot be enforced is refused, with the `subject` and the property named. The exception is a
    `pattern` that no regular language matches, which is dropped unless `strict`.
    """

    def __init__(self, schema: Schema, *, strict: bool, subject: str) -> None:
        self._subject = subject
        self._steps = 0
        try:
            self.root: _Node = json.loads(json.dumps(schema))
        except RecursionError:
            raise RequestError(f"The schema of {subject} is nested too deeply.") from None
        except (TypeError, ValueError) as error:
            raise RequestError(f"The schema of {subject} is not JSON: {error}.") from None
        for node, path in self._walk(self.root):
            _translate(node)
            if "propertyNames" in node:
                self._restrict_names(node)
            if refused := _UNSUPPORTED.intersection(node):
                raise RequestError(
                    f"{self._place(path)} uses `{min(refused)}`, which cannot be enforced. Leave it out."
                )
            if isinstance(pattern := node.get("pattern"), str) and not _is_regular(pattern):
                if strict:
                    raise RequestError(
                        f"{self._place(path)} has a `pattern` with a look-ahead, a look-behind, a word boundary or a "
                        "back-reference, which cannot be enforced. Leave it out, or set `strict` to false."
                    )
                del node["pattern"]
            if isinstance(node.get("oneOf"), list) and "anyOf" not in node:
                self._require_tag(node)

    def standalone(self, schema: Any) -> _Node:
        """Return a part of the root as a schema of its own, with those definitions that it refers to."""
        targets: dict[str, str] = {}
        pending = [schema]

        def copied(value: Any) -> Any:
            self._spend(1 + len(value) // 64 if isinstance(value, str) else 1)
            if isinstance(value, list):
                return list(map(copied, value))
            if not isinstance(value, dict):
                return value
            copy = {key: copied(each) for key, each in value.items() if copied(key) != "$defs"}
            if (target := resolve(self.root, value)) is not value:
                if value["$ref"] not in targets:
                    targets[value["$ref"]] = f"#/$defs/{len(pending)}"
                    pending.append(target)
                copy["$ref"] = targets[value["$ref"]]
            return copy

        return {"$ref": "#/$defs/0", "$defs": {str(index): copied(each) for index, each in enumerate(pending)}}

    def alternatives(self, schema: Any) -> list[Any]:
        """List the schemas, neither references nor unions, of which a value must fit one.

        Each has the keywords that stood beside the unions and references on the way to it.
        """
        return [self._joined(beside, node) for node, beside in self._branches(schema) if node is not False]

    def _branches(self, schema: Any) -> Iterator[tuple[Any, _Node]]:
        pending: list[tuple[Any, _Node]] = [(schema, {})]
        seen: set[int] = set()
        for node, beside in pending:
            self._spend(1)
            if id(node) in seen:
                continue
            seen.add(id(node))
            target = resolve(self.root, node)
            match node:
                case _ if target is not node:
                    keyword, options = "$ref", [target]
                case {"anyOf": list(options)} | {"oneOf": list(options)}:
                    keyword = "anyOf" if "anyOf" in node else "oneOf"
                case {"allOf": [_] as options}:
                    keyword = "allOf"
                case _:
                    yield node, beside
                    continue
            own = {key: each for key, each in node.items() if key != keyword and not _ASIDES.match(key)}
            self._spend(len(node))
            beside = self._joined(beside, own)
            pending += ((each, beside) for each in options)

    def _joined(self, outer: _Node, inner: Any) -> Any:
        """Properties and requirements add up. Of any other keyword that both have, the inner one holds."""
        if not outer:
            return inner
        joined = outer | (inner if isinstance(inner, dict) else {})
        self._spend(len(joined))
        for keyword in ("properties", "required"):
            match outer.get(keyword), joined.get(keyword):
                case dict(first), dict(second):
                    self._spend(len(first) + len(second))
                    joined[keyword] = first | second
                case list(first), list(second):
                    self._spend(len(first) + len(second))
                    joined[keyword] = list(dict.fromkeys(map(str, first + second)))
        return joined

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise RequestError(f"The schema of {self._subject} is too large, once its references are followed.")

    def _walk(self, root: _Node) -> Iterator[tuple[_Node, _Path]]:
        """Yield each schema that is in use once. It may be edited before its own subschemas are looked for."""
        seen: set[int] = set()
        pending: list[tuple[Any, _Path]] = [(root, None)]
        for node, path in pending:
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            yield node, path
            pending.append((resolve(root, node), path))
            for value in filter(None, map(node.get, _SUBSCHEMAS)):
                pending += ((each, path) for each in (value if isinstance(value, list) else [value]))
            for keyword in ("properties", "patternProperties"):
                if isinstance(named := node.get(keyword), dict):
                    pending += ((each, (path, name)) for name, each in named.items())

    def _place(self, path: _Path) -> str:
        names = []
        while path:
            path, name = path
            names.append(name)
        place = f"The property {'.'.join(reversed(names))[-140:]!r}" if names else "The schema"
        return f"{place} of {self._subject}"

    def _restrict_names(self, node: _Node) -> None:
        """Replace `propertyNames` with other keywords, where they can say the same."""
        names = resolve(self.root, node["propertyNames"])
        if not isinstance(names := {} if names is True else names, dict) or names.get("type", "string") != "string":
            return
        self._spend(len(names))
        rules = {keyword: names[keyword] for keyword in names.keys() - {"type", "title", "description"}}
        if rules and ("properties" in node or "patternProperties" in node):
            return
        values = node.get("additionalProperties", True)
        match rules:
            case {"enum": list(listed)} if len(rules) == 1:
                self._spend(len(listed) * len(json.dumps(values)) // 4 + len(json.dumps(listed)) // 4)
                node["properties"] = {name: values for name in listed if isinstance(name, str)}
            case {"const": str(name)} if len(rules) == 1:
                self._spend(len(name))
                node["properties"] = {name: values}
            case {"pattern": str(pattern)} if rules.keys() <= {"pattern", "format"}:
                self._spend(len(pattern))
                node["patternProperties"] = {pattern: values}
            case {"format": str(name)} if len(rules) == 1 and (uuid := _UUID.fullmatch(name)):
                node["patternProperties"] = {_uuid_pattern(uuid[1]): values}
            case _ if rules.keys() & {"minLength", "maxLength"} and rules.keys() <= {"minLength", "maxLength"}:
                lengths = f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}"
                node["patternProperties"] = {f"^.{{{lengths}}}$": values}
            case _ if rules.keys() <= {"format"}:
                rules = {}
            case _:
                return
        del node["propertyNames"]
        if rules:
            node["additionalProperties"] = False

    def _require_tag(self, union: _Node) -> None:
        """Make a tagged `oneOf` an `anyOf` that requires its tag. Without the tag, a value would fit several."""
        branches = [[node for node, _ in self._branches(branch)] for branch in union["oneOf"]]
        objects = [each for branch in branches for each in branch]
        if not objects or not all(map(_lists_properties, objects)):
            return
        for tag in objects[0]["properties"]:
            values = [
                set().union(*(self._constants(each["properties"].get(tag)) for each in ones)) for ones in branches
            ]
            if not any(None in each for each in values) and len(set().union(*values)) == sum(map(len, values)):
                for each in objects:
                    self._spend(len(required := each.setdefault("required", [])))
                    required += [tag] * (tag not in required)
                union["anyOf"] = union.pop("oneOf")
                return

    def _constants(self, schema: Any) -> set[Any]:
        """Return the values that a schema allows, with None among them unless they are a few strings or numbers."""
        values: list[Any] = []
        for each in self.alternatives(schema):
            listed = each.get("enum", [each.get("const")]) if isinstance(each, dict) else None
            values += listed if isinstance(listed, list) else [None]
        self._spend(len(values))
        return {value if isinstance(value, str | int) else None for value in values}


def resolve(root: Schema, schema: Any) -> Any:
    """Return what a schema's `$ref` points to within `root`, or else the schema itself."""
    reference = schema.get("$ref") if isinstance(schema, dict) else None
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return schema
    target: Any = root
    for part in unquote(reference).split("/")[1:]:
        try:
            target = target[int(part) if isinstance(target, list) else part.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return schema
    return target


def _translate(node: _Node) -> None:
    """Respell those of a schema's own keywords that llguidance lacks, and drop those that assert nothing."""
    for keyword in _ANNOTATIONS:
        node.pop(keyword, None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("not") == {}:
        # How zod says that nothing fits.
        del node["not"]
        node["allOf"] = [False]
    if isinstance(name := node.get("format"), str) and name not in _FORMATS:
        del node["format"]
        if uuid := _UUID.fullmatch(name):
            node.setdefault("pattern", _uuid_pattern(uuid[1]))


def _uuid_pattern(version: str) -> str:
    return f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version or '[1-8]'}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"


def _lists_properties(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and node.get("type") == "object"
        and isinstance(node.get("properties"), dict)
        and isinstance(node.get("required", []), list)
    )


def _is_regular(pattern: str) -> bool:
    in_class = False
    for part in _PATTERN_PARTS.findall(pattern):
        if part in "[]":
            in_class = part == "["
        elif not in_class and _IRREGULAR.match(part):
            return False
    return True
