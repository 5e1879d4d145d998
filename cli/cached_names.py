"""The names that cached bundles go by, for the commands that take them and for a shell to complete."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem

from precast.runtime.bundle import storage
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.hub_urls import read_hub_url
from precast.runtime.bundle.on_demand import has_compiler
from precast.runtime.errors import BundleError, CompileError
from precast.runtime.host.resources import format_bytes

if TYPE_CHECKING:
    from precast.compiler.cache import Entry


def entries() -> list["Entry"]:
    if not has_compiler():
        return []
    from precast.compiler import cache

    return cache.entries()


def of_source(source: str) -> list["Entry"]:
    """Return the bundles that were compiled from a source, and those that were built around their weights."""
    source, revision = read_hub_url(source)
    spellings = (source, os.path.realpath(source))
    return [
        entry
        for entry in entries()
        if any(each.source in spellings and revision in (None, each.revision) for each in entry.origins)
    ]


def named(name: str) -> list["Entry"]:
    """Return the bundles with this name in the cache, or else this source, or else this name in their manifests."""
    return (
        [entry for entry in entries() if name == entry.path.name or os.path.realpath(name) == str(entry.path.resolve())]
        or of_source(name)
        or [entry for entry in entries() if name == _manifest_name(entry)]
    )


def by_cache_name(model: str) -> str:
    """Put a bundle's path in place of the cache's name for it. A file or folder of that name comes first."""
    found = () if "/" in model or os.path.lexists(model) else entries()
    return next((str(entry.path) for entry in found if entry.path.name == model), model)


def find_bundle(name: str) -> Path | None:
    """Return the bundle at a path, or else the only cached one that has this name. Nothing is compiled."""
    if storage.is_bundle(name):
        return Path(name)
    if len(found := named(name)) > 1:
        raise CompileError(f"'{name}' has {len(found)} cached bundles. Give the NAME of one:\n{table(found)}")
    return found[0].path if found else None


def require_bundle(name: str) -> Path:
    if not ((found := find_bundle(name)) or os.path.lexists(name)) and has_compiler():
        raise BundleError(
            f"There is no bundle at {name}, and `precast list` has none of that name. "
            "Make one with `precast pull MODEL`, or with `precast compile SOURCE -o BUNDLE`."
        )
    return found or Path(name)


def complete(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Offer the cache's names and hub ids, and leave paths to the shell."""
    found = entries()
    sources = {each.source for entry in found for each in entry.origins if not Path(each.source).is_absolute()}
    names = sorted(name for name in sources | {entry.path.name for entry in found} if name.startswith(typed))
    # In bash, the request for paths discards whatever came before it.
    return [CompletionItem(typed, type="file"), *map(CompletionItem, names)]


def table(listed: Sequence["Entry"]) -> str:
    rows = [("NAME", "WEIGHTS", "KV", "SIZE", "SOURCE"), *map(_row, listed)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def size_of(entry: "Entry") -> str:
    return format_bytes(sum(file.lstat().st_size for file in entry.path.iterdir()))


def _row(entry: "Entry") -> tuple[str, ...]:
    try:
        manifest = Contents(entry.path).manifest
    except BundleError:
        return entry.path.name, "damaged", "", size_of(entry), entry.origin.source if entry.origin else ""
    weights, source = manifest.quantization, manifest.name
    if origins := entry.origins:
        origin = origins[-1]
        weights += f" (calibration: {origin.calibration})" if weights == "q4" or weights.endswith("-bit") else ""
        source = f"{origin.source} at {origin.revision}" if origin.revision else origin.source
        source += f" with {origin.adapter}" if origin.adapter else ""
        source += f" with the adapters {', '.join(origins[0].adapters)}" if origins[0].adapters else ""
        source += f" for {manifest.target.name}" if manifest.target.device != "cpu" else ""
    cache_types = {group.dtype for group in manifest.main.cache_groups}
    return entry.path.name, weights, ", ".join(cache_types), size_of(entry), source


def _manifest_name(entry: "Entry") -> str | None:
    try:
        return Contents(entry.path).manifest.name
    except BundleError:
        return None
