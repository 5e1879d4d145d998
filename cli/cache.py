"""`precast cache`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from precast.cli.main import printable
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.on_demand import require_compiler
from precast.runtime.errors import BundleError, CompileError
from precast.runtime.host.resources import format_bytes

if TYPE_CHECKING:
    from precast.compiler.cache import Entry


@click.group("cache")
def command() -> None:
    """List or remove the bundles that were compiled on demand."""
    require_compiler("There is no cache, because this")


@command.command("list")
def list_entries() -> None:
    """List the cached bundles."""
    from precast.compiler import cache

    rows = [_row(entry) for entry in cache.entries()]
    click.echo(f"{'Bundles' if rows else 'There are no bundles'} in {cache.folder()}", err=True)
    if rows:
        rows.insert(0, ("NAME", "WEIGHTS", "KV", "SIZE", "SOURCE"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo(printable("  ".join(map(str.ljust, row, widths)).rstrip()))


@command.command("remove")
@click.argument("names", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Remove every cached bundle.")
def remove_entries(names: tuple[str, ...], everything: bool) -> None:
    """Remove cached bundles, each given by its name or by its source.

    The files that were downloaded for them stay in Hugging Face's own cache.
    """
    from precast.compiler import cache

    if bool(names) == everything:
        raise click.UsageError("Give the names or sources that `precast cache list` shows, or else --all.")
    entries = cache.entries()
    for name in names:
        if not any(_is_named(entry, name) for entry in entries):
            raise CompileError(f"No cached bundle has the name or source '{name}'. See `precast cache list`.")
    for entry in entries:
        if everything or any(_is_named(entry, name) for name in names):
            size = _size(entry)
            entry.remove()
            click.echo(f"Removed {entry.path.name} ({size})")


def _is_named(entry: "Entry", name: str) -> bool:
    names = (entry.path.name, str(entry.path.resolve()), entry.origin.source if entry.origin else None)
    return name in names or str(Path(name).resolve()) in names


def _row(entry: "Entry") -> tuple[str, ...]:
    try:
        manifest = Contents(entry.path).manifest
    except BundleError:
        return entry.path.name, "damaged", "", _size(entry), entry.origin.source if entry.origin else ""
    weights, source = manifest.quantization, manifest.name
    if origin := entry.origin:
        weights += f" (calibration: {origin.calibration})" if weights == "q4" else ""
        source = f"{origin.source} at {origin.revision}" if origin.revision else origin.source
        source += f" with {origin.adapter}" if origin.adapter else ""
        source += f" with the adapters {', '.join(origin.adapters)}" if origin.adapters else ""
    cache_types = {group.dtype for group in manifest.main.cache_groups}
    return entry.path.name, weights, ", ".join(cache_types), _size(entry), source


def _size(entry: "Entry") -> str:
    return format_bytes(sum(file.lstat().st_size for file in entry.path.iterdir()))
