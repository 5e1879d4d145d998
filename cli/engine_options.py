"""The flags of every command that starts an engine."""

import functools
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from precast.cli.options import Command, resolve_model
from precast.runtime.settings import PROMPT_CACHE_GB, EngineSettings

_OPTIONS = (
    click.option("--threads", type=int, metavar="N", help="Threads for the kernels.  [default: each fast core]"),
    click.option(
        "--max-context",
        type=int,
        metavar="N",
        help="Most tokens of a prompt and its answer.  [default: the model's, if the cache holds it]",
    ),
    click.option(
        "--kv-cache-tokens",
        type=int,
        metavar="N",
        help="Tokens that the cache holds, for all requests together.  [default: what fits; 32768 at most on a CPU]",
    ),
    click.option(
        "--max-batch-tokens",
        type=int,
        metavar="N",
        help="Most tokens of one step.  [default: 32 a thread, from 128 to 512; 2048 on a GPU]",
    ),
    click.option(
        "--max-image-tokens",
        type=int,
        metavar="N",
        help="Scale a larger image down to N tokens, for a sooner answer with less detail.  [default: the model's]",
    ),
    click.option(
        "--cache-reuse",
        type=int,
        default=0,
        metavar="N",
        help="Reuse a cached run of N or more tokens that has moved. This is approximate: answers may change.",
    ),
    click.option(
        "--prompt-cache",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="DIR",
        help="Keep the cache in this folder too, so that prompts outlive eviction and restarts.",
    ),
    click.option(
        "--prompt-cache-gb",
        type=float,
        metavar="N",
        help=f"Most gigabytes in that folder.  [default: {PROMPT_CACHE_GB}]",
    ),
    click.option(
        "--speculation/--no-speculation",
        default=True,
        help="Draft tokens ahead and verify them, which changes no answer.  [default: on]",
    ),
    click.option("--draft", metavar="MODEL", help="Draft with a small model that has the same tokenizer."),
    click.option("--mlock", is_flag=True, help="Pin the weights in memory."),
    click.option("--device", type=int, metavar="N", help="Which GPU runs a CUDA or Metal bundle.  [default: 0]"),
)


def engine_flags(command: Command) -> Command:
    """Add the flags to a command, which hands them to `take_settings`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def take_settings(flags: dict[str, Any]) -> EngineSettings:
    """Remove the engine's flags from a command's, and return them checked."""
    chosen = {field.name: flags.pop(field.name) for field in fields(EngineSettings)}
    # Checked before a draft model is downloaded and compiled for nothing.
    EngineSettings(**chosen)
    if chosen["draft"] is not None:
        chosen["draft"] = resolve_model(chosen["draft"], target=flags.get("target"))
    return EngineSettings(**chosen)


def engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command, which takes them as `settings: EngineSettings`."""

    @functools.wraps(command)
    def with_settings(*arguments: Any, **flags: Any) -> None:
        settings = take_settings(flags)
        command(*arguments, settings=settings, **flags)

    return engine_flags(with_settings)
