"""Reading a checkpoint's `config.json`. A value that would change the answer is honoured or refused."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

LONG_CONTEXT = "precast_long_context"
"""A field of our own, with which a compile asks for LongRoPE's long factors."""

IMAGES = "precast_images"
"""A field of our own, with the tower's `model_type` and its image processor's config. Without it, only text is read."""

TOWER_MODULES = r"visual|(?:vision|audio)_\w+|embed_(?:vision|audio)|multi_modal_projector|connector"
"""A pattern for the modules that are no part of the text model."""

_NUMBERS = (int, float)

_LARGEST = {
    r"num_hidden_layers|.*(head_dim|d_head|d_state|state_size)": 1 << 12,
    r".*(_heads|_experts|_groups?|_kernel(_dim|_size)?|d_conv)": 1 << 16,
    r"vocab_size|.*(hidden_size|intermediate_size|_rank)": 1 << 24,
}
"""By a count's name. Each is far above any real model's, and below what would take all memory to describe."""


class ConfigError(ValueError):
    """A config describes a model that cannot be built."""


class ConfigFields:
    """A JSON object with checked access. A null counts as missing, and a field with no default is required.

    It records which fields were asked for, and so do the objects that are made from it.
    """

    def __init__(self, values: Mapping[str, Any], path: str = "", asked: set[str] | None = None) -> None:
        self.values, self._path = values, path
        self._asked = set() if asked is None else asked

    def __contains__(self, name: str) -> bool:
        self._asked.add(self._path + name)
        return self.values.get(name) is not None

    def __bool__(self) -> bool:
        return bool(self.values)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ConfigFields":
        """Fill in the fields that are left out. A null stays, as a config's way to switch a default off."""
        self._asked.update(self._path + name for name in defaults)
        return ConfigFields({**defaults, **self.values}, self._path, self._asked)

    def with_values(self, values: Mapping[str, Any]) -> "ConfigFields":
        return ConfigFields({**self.values, **values}, self._path, self._asked)

    def without(self, *names: str) -> "ConfigFields":
        self._asked.update(self._path + name for name in names)
        kept = {name: value for name, value in self.values.items() if name not in names}
        return ConfigFields(kept, self._path, self._asked)

    def unread(self) -> Iterator[tuple[str, str]]:
        """Yield the path and the name of each field that has a value and was never asked for."""
        for name, value in self.values.items():
            path = self._path + name
            if isinstance(value, Mapping) and any(asked.startswith(f"{path}.") for asked in self._asked):
                yield from ConfigFields(value, f"{path}.", self._asked).unread()
            elif value not in (None, [], {}) and path not in self._asked:
                yield path, name

    def first_of(self, *names: str) -> str:
        """Return the spelling of a field that is present, or else the last."""
        return ([name for name in names if name in self] or names[-1:])[0]

    def count(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        count = int(
            self._get(name, default, f"a whole number of {least} or more", lambda x: is_whole(x) and x >= least)
        )
        largest = next((largest for names, largest in _LARGEST.items() if re.fullmatch(names, name)), 2**31 - 1)
        if name in self and count > largest:
            raise self.refuse(name, f"at most {largest:,}")
        return count

    def number(self, name: str, default: float | None = None, *, zero: bool = False) -> float:
        if zero:
            return float(self._get(name, default, "a number that is not negative", _is_positive_or_zero))
        return float(self._get(name, default, "a positive number", _is_positive))

    def negative(self, name: str) -> float:
        return float(self._get(name, None, "a negative number", lambda x: type(x) in _NUMBERS and _is_positive(-x)))

    def flag(self, name: str, default: bool) -> bool:
        return bool(
            self._get(name, default, "true or false", lambda value: isinstance(value, _NUMBERS) and value in (0, 1))
        )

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
        return list(map(int, self._list(name, "a list of whole numbers", is_whole))) if name in self else []

    def per_layer(self, name: str, length: int) -> list[float]:
        """Read a number for each layer, where a missing one is 0. A list may go on for layers that are skipped."""
        needed = f"a list of {length} numbers, none negative"
        values = self._list(name, needed, lambda x: _is_positive_or_zero(x or 0)) if name in self else [0] * length
        if len(values) < length:
            raise self.refuse(name, needed)
        return [float(value or 0) for value in values[:length]]

    def section(self, name: str) -> "ConfigFields":
        values = self._get(name, {}, "an object", lambda value: isinstance(value, Mapping))
        return ConfigFields(values, f"{self._path}{name}.", self._asked)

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


def is_whole(value: Any) -> bool:
    """JSON has one kind of number, and many writers spell 2048 as 2048.0."""
    return type(value) is int or (type(value) is float and value.is_integer())


def _is_positive(value: Any) -> bool:
    return type(value) in _NUMBERS and 0 < value < 1e38


def _is_positive_or_zero(value: Any) -> bool:
    return isinstance(value, _NUMBERS) and 0 <= value < 1e38
