"""The flags that choose how tokens are picked."""

from dataclasses import fields
from typing import Any

import click

from precast.cli.options import Command
from precast.runtime.request import Sampling

_OPTIONS = (
    click.option("--temperature", type=float, help="0 always picks the likeliest token.  [default: the model's]"),
    click.option("--top-k", type=int, help="Keep this many of the likeliest tokens. 0 keeps all."),
    click.option("--top-p", type=float, help="Keep the likeliest tokens up to this total probability."),
    click.option("--min-p", type=float, help="Drop tokens less likely than this share of the likeliest."),
    click.option("--typical-p", type=float, help="Keep the most typical tokens up to this total probability."),
    click.option("--repetition-penalty", type=float, help="Above 1, lowers tokens of the prompt and the answer."),
    click.option("--presence-penalty", type=float, help="Lowers each token of the answer once."),
    click.option("--frequency-penalty", type=float, help="Lowers a token for each time that the answer has it."),
    click.option("--dry-multiplier", type=float, help="Above 0, lowers tokens that would lengthen a repeat."),
    click.option("--xtc-probability", type=float, help="The chance of passing over the likeliest tokens."),
)


def sampling_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def take_sampling(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the sampling flags from a command's, and return those that were given, checked."""
    taken = {field.name: flags.pop(field.name, None) for field in fields(Sampling)}
    given = {name: value for name, value in taken.items() if value is not None}
    Sampling(**given)
    return given
