"""`precast cache`, whose commands are also `precast list` and `precast rm`."""

import click

from precast.cli import cached_names
from precast.cli.main import printable
from precast.runtime.bundle.on_demand import require_compiler
from precast.runtime.errors import CompileError

_NO_CACHE = "There is no cache, because this"


@click.group("cache")
def command() -> None:
    """List or remove the bundles that were compiled on demand."""


@command.command("list")
def list_entries() -> None:
    """List the cached bundles."""
    require_compiler(_NO_CACHE)
    from precast.compiler import cache

    entries = cache.entries()
    click.echo(f"{'Bundles' if entries else 'There are no bundles'} in {cache.folder()}", err=True)
    if entries:
        click.echo(printable(cached_names.table(entries)))


@command.command("remove")
@click.argument("names", nargs=-1, shell_complete=cached_names.complete)
@click.option("--all", "everything", is_flag=True, help="Remove every cached bundle.")
def remove_entries(names: tuple[str, ...], everything: bool) -> None:
    """Remove cached bundles, by name or by source.

    The files that were downloaded for them stay in Hugging Face's own cache.
    """
    require_compiler(_NO_CACHE)
    if bool(names) == everything:
        raise click.UsageError("Give the names or sources that `precast list` shows, or else --all.")
    chosen = cached_names.entries() if everything else []
    for name in names:
        if not (found := cached_names.named(name)):
            raise CompileError(f"No cached bundle has the name or source '{name}'. See `precast list`.")
        if len({each.source for entry in found for each in entry.origins[-1:]}) > 1:
            raise CompileError(
                f"Several models are named '{name}'. Give a NAME or SOURCE:\n{cached_names.table(found)}"
            )
        chosen += found
    for entry in dict.fromkeys(chosen):
        size = cached_names.size_of(entry)
        entry.remove()
        click.echo(f"Removed {entry.path.name} ({size})")
