"""Reading a checkpoint's `config.json`. A value that would change the answer is honoured or refused."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

LONG_CONTEXT = "precast_long_context"
"""A field of our own, with which a compile asks for LongRoPE's long factors."""

_NUMBERS = (int, float)


class ConfigError(ValueError):
    """A config describes a model that cannot be built."""


class ConfigFields:
    """A JSON object with checked access. A null counts as missing, and a field with no default is required."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values, self._path = values, path

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def __bool__(self) -> bool:
        return bool(self.values)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ConfigFields":
        """Fill in the fields that are left out. A null stays, as a config's way to switch a default off."""
        return ConfigFields({**defaults, **self.values}, self._path)

    def with_values(self, values: Mapping[str, Any]) -> "ConfigFields":
        return ConfigFields({**self.values, **values}, self._path)

    def without(self, *names: str) -> "ConfigFields":
        return ConfigFields({name: value for name, value in self.values.items() if name not in names}, self._path)

    def first_of(self, *names: str) -> str:
        """Return the spelling of a field that is present, or else the last."""
        return next((name for name in names if name in self), names[-1])

    def count(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        needed = f"a whole number of {least} or more"
        return int(self._get(name, default, needed, lambda value: type(value) is int and least <= value < 2**31))

    def number(self, name: str, default: float | None = None, *, zero: bool = False) -> float:
        if zero:
            return float(self._get(name, default, "a number that is not negative", _is_positive_or_zero))
        return float(self._get(name, default, "a positive number", _is_positive))

    def negative(self, name: str) -> float:
        return float(self._get(name, None, "a negative number", lambda x: type(x) in _NUMBERS and _is_positive(-x)))

    def flag(self, name: str, default: bool) -> bool:
        return bool(self._get(name, default, "true or false", lambda value: isinstance(value, bool)))

    def text(self, name: str, default: str | None = None) -> str:
        return str(self._get(name, default, "text", lambda value: isinstance(value, str)))

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        needed = f"one of {', '.join(sorted(choices))}"
        return str(self._get(name, default, needed, lambda value: isinstance(value, str) and value in choices))

    def numbers(self, name: str, length: int) -> list[float]:
        return self._list(name, f"a list of {length} positive numbers", _is_positive, length)

    def choices(self, name: str, choices: Sequence[str], length: int) -> list[str]:
        return self._list(name, f"a list of {length}, each one of {', '.join(choices)}", choices.__contains__, length)

    def indices(self, name: str) -> list[int]:
        return self._list(name, "a list of whole numbers", lambda value: type(value) is int) if name in self else []

    def per_layer(self, name: str, length: int) -> list[float]:
        """Read a number for each layer, where a missing one is 0. A list may go on for layers that are skipped."""
        needed = f"a list of {length} numbers, none negative"
        values = self._list(name, needed, lambda x: _is_positive_or_zero(x or 0)) if name in self else [0] * length
        if len(values) < length:
            raise self.refuse(name, needed)
        return [float(value or 0) for value in values[:length]]

    def section(self, name: str) -> "ConfigFields":
        values = self._get(name, {}, "an object", lambda value: isinstance(value, Mapping))
        return ConfigFields(values, f"{self._path}{name}.")

    def refuse(self, name: str, needed: str) -> Exception:
        found = repr(self.values[name])[:80] if name in self else "missing"
        return ConfigError(
            f"In the model's config, {self._path}{name} is {found}, and precast needs {needed}. "
            "Correct it, or choose another model."
        )

    def _get(self, name: str, default: Any, needed: str, valid: Callable[[Any], bool]) -> Any:
        value = self.values[name] if name in self else default
        if not valid(value):
            raise self.refuse(name, needed)
        return value

    def _list(self, name: str, needed: str, valid: Callable[[Any], bool], length: int | None = None) -> list[Any]:
        values = self._get(name, None, needed, lambda value: isinstance(value, list) and all(map(valid, value)))
        if length not in (None, len(values)):
            raise self.refuse(name, needed)
        return list(values)


def _is_positive(value: Any) -> bool:
    return type(value) in _NUMBERS and 0 < value < 1e38


def _is_positive_or_zero(value: Any) -> bool:
    return isinstance(value, _NUMBERS) and 0 <= value < 1e38
