"""`precast pull`."""

from typing import Any

import click

from precast.cli import cached_names
from precast.cli.main import printable
from precast.cli.options import model_options, resolve_model
from precast.runtime.bundle import storage
from precast.runtime.bundle.on_demand import require_compiler
from precast.runtime.errors import CompileError


@click.command("pull")
@model_options
def command(model: str, **options: Any) -> None:
    """Download and compile a model into the cache.

    One that is there already is compiled again if it has changed on the hub. Give the flags that you will run it with:
    each set of them has a bundle of its own.
    """
    require_compiler()
    if storage.is_bundle(cached_names.by_cache_name(model)):
        raise CompileError(f"{model} is a bundle already. To refresh a cached one, pull its SOURCE in `precast list`.")
    bundle = resolve_model(model, refresh=True, **options)
    click.echo(printable(f"{model} is up to date, as {bundle.name}"), err=True)
    click.echo(bundle)
