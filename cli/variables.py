"""A command whose flags can also come from `PRECAST_` variables, and from a TOML file."""

import copy
import difflib
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click
import webencodings
from click.core import ParameterSource

_PATHS_OR_IDS = ("draft", "lora", "calibration")
"""Keys whose value is a path only if there is such a file."""


class VariableCommand(click.Command):
    """Each flag has the variable of its name, in which commas part the values of a repeatable one."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for parameter in self.params:
            parameter.envvar = "PRECAST_" + key_of(parameter).upper().replace("-", "_")
            if _repeats(parameter):
                parameter.type = copy.copy(parameter.type)
                parameter.type.split_envvar_value = _split  # type: ignore[method-assign]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.BadParameter as error:
            if error.param and error.param.name and not error.param_hint:
                places = {
                    ParameterSource.ENVIRONMENT: str(error.param.envvar),
                    ParameterSource.DEFAULT_MAP: f"{key_of(error.param)} in the --config file",
                }
                error.param_hint = places.get(ctx.get_parameter_source(error.param.name) or ParameterSource.DEFAULT)
            raise


class PortOption(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        # Kubernetes sets PRECAST_PORT=tcp://... in every pod beside a service named precast.
        value = super().resolve_envvar_value(ctx)
        return None if value and value.startswith(("tcp://", "udp://", "sctp://")) else value


def key_of(parameter: click.Parameter) -> str:
    return max(parameter.opts, key=len).removeprefix("--")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(webencodings.decode(path.read_bytes(), "utf-8", "strict")[0])
    except (UnicodeDecodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise click.BadParameter(f"{path} is not valid TOML: {error}.") from None


def read_table(
    table: Mapping[str, Any], parameters: Iterable[click.Parameter], folder: Path, place: str
) -> dict[click.Parameter, Any]:
    """Return a table's values as they would be typed, with its paths starting from `folder`."""
    by_key, typed = {key_of(parameter): parameter for parameter in parameters}, {}
    for key, value in table.items():
        if (parameter := by_key.get(key.replace("_", "-"))) is None:
            near = difflib.get_close_matches(key, by_key, 1, 0.75)
            advice = f"Did you mean {near[0]!r}?" if near else f"It can have: {', '.join(by_key)}."
            raise click.UsageError(f"{place} cannot have the key {key!r}. {advice}")
        values = value if isinstance(value, list) and _repeats(parameter) else [value]
        if not all(isinstance(each, str | int | float) for each in values):
            raise click.UsageError(f"In {place}, {key} must be a text, a number, true or false, not {value!r:.60}.")
        words = [str(each) for each in values]
        if isinstance(parameter.type, click.Path) or key in _PATHS_OR_IDS:
            words = [path_from(folder, word, certain=key not in _PATHS_OR_IDS) for word in words]
        if key == "adapter":
            parts = (word.partition("=") for word in words)
            words = [name + equals + (path and path_from(folder, path)) for name, equals, path in parts]
        typed[parameter] = words if _repeats(parameter) else words[0]
    return typed


def path_from(folder: Path, word: str, certain: bool = False) -> str:
    path = folder / os.path.expanduser(word)  # noqa: PTH111 (Path's method raises on an unknown user)
    return str(path) if certain or os.path.exists(path) else word  # noqa: PTH110


def _split(rv: str) -> list[str]:
    return [each.strip() for each in rv.split(",")]


def _repeats(parameter: click.Parameter) -> bool:
    return parameter.multiple or parameter.nargs == -1
