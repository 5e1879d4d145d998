"""The keys and values at the head of a GGUF file, read as a config's fields are."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from precast.models.config import ConfigFields
from precast.runtime.errors import CompileError

Value = bool | int | float | str | list[str] | NDArray[Any]

REMEDY = "Download it again, or convert the model again with a current llama.cpp."


class Metadata(ConfigFields):
    """The format allows a size to be given once, or for each layer."""

    def __init__(self, values: Mapping[str, Value], location: str, path: str = "") -> None:
        super().__init__(values, path)
        self._location = location

    def section(self, name: str) -> "Metadata":
        prefix = f"{name}."
        values = {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}
        return Metadata(values, self._location, self._path + prefix)

    def count(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.values.get(name)
        if isinstance(value, np.ndarray) and value.size and (value == value[0]).all():
            return Metadata({name: value[0].item()}, self._location, self._path).count(name, least=least)
        return super().count(name, default, least=least)

    def per_layer(self, name: str, length: int) -> list[float]:
        if not isinstance(values := self.values.get(name), np.ndarray):
            return [self.number(name, 0, zero=True)] * length
        return list(map(float, self.array(name, max(length, len(values)))[:length]))

    def indices(self, name: str) -> list[int]:
        if isinstance(values := self.values.get(name), np.ndarray) and values.dtype.kind in "iu":
            return list(values.tolist())
        return super().indices(name)

    def texts(self, name: str) -> list[str]:
        return self._list(name, "a list of texts", lambda value: isinstance(value, str))

    def array(self, name: str, length: int, default: float | None = None) -> list[Any]:
        value = self.values.get(name, None if default is None else np.full(length, default))
        if not isinstance(value, np.ndarray) or len(value) != length or np.isnan(value).any():
            raise self.refuse(name, f"a list of {length:,} numbers")
        return list(value.tolist())

    def refuse(self, name: str, needed: str) -> CompileError:
        value, key = self.values.get(name), self._path + name
        found = f"a list of {len(value):,}" if isinstance(value, list | np.ndarray) else repr(value)[:80]
        problem = f"has no {key}" if value is None else f"has {found} as its {key}"
        return CompileError(f"{self._location} {problem}, where precast needs {needed}. {REMEDY}")

    def refuse_file(self, problem: str) -> NoReturn:
        raise CompileError(f"{self._location} {problem}") from None
