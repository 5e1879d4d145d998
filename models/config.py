"""Reading a checkpoint's `config.json`. A value that would change the answer is honoured or refused."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

LONG_CONTEXT = "precast_long_context"
"""A field of our own, with which a compile asks for LongRoPE's long factors."""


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
        value = self._get(name, default)
        if type(value) is not int or not least <= value < 2**31:
            raise self.refuse(name, f"a whole number of {least} or more")
        return value

    def number(self, name: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self._get(name, default)
        if not (_is_positive(value) or (zero and isinstance(value, int | float) and value == 0)):
            raise self.refuse(name, "a number that is not negative" if zero else "a positive number")
        return float(value)

    def numbers(self, name: str, length: int) -> list[float]:
        values = self._get(name, None)
        if not (isinstance(values, list) and len(values) == length and all(map(_is_positive, values))):
            raise self.refuse(name, f"a list of {length} positive numbers")
        return values

    def negative(self, name: str) -> float:
        value = self._get(name, None)
        if not (type(value) in (int, float) and _is_positive(-value)):
            raise self.refuse(name, "a negative number")
        return float(value)

    def per_layer(self, name: str, length: int) -> list[float]:
        """Read a number for each layer, where a missing one is 0. A list may go on for layers that are skipped."""
        values = self._get(name, [0] * length)
        if not (
            isinstance(values, list)
            and len(values) >= length
            and all(value in (0, None) or _is_positive(value) for value in values)
        ):
            raise self.refuse(name, f"a list of {length} numbers, none negative")
        return [float(value or 0) for value in values[:length]]

    def indices(self, name: str) -> list[int]:
        values = self._get(name, [])
        if not (isinstance(values, list) and all(type(value) is int for value in values)):
            raise self.refuse(name, "a list of whole numbers")
        return values

    def choices(self, name: str, choices: Sequence[str], length: int) -> list[str]:
        values = self._get(name, None)
        if not (isinstance(values, list) and len(values) == length and all(value in choices for value in values)):
            raise self.refuse(name, f"a list of {length}, each one of {', '.join(choices)}")
        return values

    def flag(self, name: str, default: bool) -> bool:
        value = self._get(name, default)
        if not isinstance(value, bool):
            raise self.refuse(name, "true or false")
        return value

    def text(self, name: str, default: str | None = None) -> str:
        value = self._get(name, default)
        if not isinstance(value, str):
            raise self.refuse(name, "text")
        return value

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        value = self._get(name, default)
        if not isinstance(value, str) or value not in choices:
            raise self.refuse(name, f"one of {', '.join(sorted(choices))}")
        return value

    def section(self, name: str) -> "ConfigFields":
        value = self._get(name, {})
        if not isinstance(value, Mapping):
            raise self.refuse(name, "an object")
        return ConfigFields(value, f"{self._path}{name}.")

    def refuse(self, name: str, needed: str) -> Exception:
        found = repr(self.values[name])[:80] if name in self else "missing"
        return ConfigError(
            f"In the model's config, {self._path}{name} is {found}, and precast needs {needed}. "
            "Correct it, or choose another model."
        )

    def _get(self, name: str, default: Any) -> Any:
        return self.values[name] if name in self else default


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e38
