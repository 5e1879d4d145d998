"""Reads values as other languages' JSON writers mean them.

Some write every number as a float, or every unset field as null. PHP writes an empty object as `[]`, and Lua an empty
array as `{}`.
"""

import functools
from typing import Any

from msgspec import inspect

from precast.runtime.errors import RequestError
from precast.server import limits

TOO_DEEP = f"The body is nested past the limit of {limits.NESTING} levels."

_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMAS = {
    "items",
    "additionalItems",
    "additionalProperties",
    "contains",
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
}
_LISTS = {"required", "enum", *_SCHEMA_LISTS}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_NEVER_NULL = {
    *("type", "format", "pattern", "$ref", "uniqueItems", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *(_SCHEMA_MAPS | _SCHEMAS | _LISTS | _COUNTS),
}

_type_info = functools.cache(inspect.type_info)


def check_nesting(document: dict[str, Any]) -> None:
    """Refuse a document that is too deep to be walked by recursion."""
    level: list[Any] = [document]
    for _ in range(limits.NESTING):
        inner = (value for outer in level for value in (outer.values() if isinstance(outer, dict) else outer))
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise RequestError(TOO_DEEP)


def respell(value: Any, shape: type) -> Any:
    """Return a value with its parts spelled as a type declares them. What cannot be is left for its check to refuse."""
    return _respell(value, _type_info(shape))


def respell_schema(schema: Any) -> Any:
    """Do the same for a JSON schema. A valid one comes back equal to itself, and in the same order."""
    if not isinstance(schema, dict):
        return {} if schema == [] else schema
    return {key: _keyword(key, value) for key, value in schema.items() if value is not None or key not in _NEVER_NULL}


def _keyword(key: str, value: Any) -> Any:
    if key in _SCHEMA_MAPS and (value == [] or isinstance(value, dict)):
        return {name: respell_schema(schema) for name, schema in dict(value).items()}
    if key in _LISTS and value == {}:
        return []
    if key in _SCHEMA_LISTS and isinstance(value, list):
        return list(map(respell_schema, value))
    if key in _SCHEMAS:
        return respell_schema(value)
    return _whole(value) if key in _COUNTS else value


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _respell(value: Any, declared: inspect.Type) -> Any:
    kinds = declared.types if isinstance(declared, inspect.UnionType) else (declared,)
    if not isinstance(value, dict | list):
        return _whole(value) if any(isinstance(kind, inspect.IntType) for kind in kinds) else value
    array = next((kind for kind in kinds if isinstance(kind, inspect.CollectionType)), None)
    objects = [kind for kind in kinds if isinstance(kind, inspect.StructType | inspect.DictType)]
    if isinstance(value, list):
        if array:
            return [_respell(item, array.item_type) for item in value]
        return {} if objects and not value else value
    for kind in objects:
        if isinstance(kind, inspect.StructType) and (len(objects) == 1 or value.get(kind.tag_field) == kind.tag):
            fields = {field.encode_name: field for field in kind.fields}
            return {
                name: _respell(item, fields[name].type) if name in fields else item
                for name, item in value.items()
                if item is not None or (name in fields and fields[name].required)
            }
    return [] if array and not objects and not value else value
