"""`precast pack`."""

from pathlib import Path

import click

from precast.cli import cached_names
from precast.runtime.bundle.writing import pack


@click.command("pack")
@click.argument("bundle", shell_complete=cached_names.complete)
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True, metavar="FILE.precast")
def command(bundle: str, output: Path) -> None:
    """Write a bundle as one file, which runs with no unpacking.

    BUNDLE is a path, or a name or source in `precast list`.
    """
    pack(cached_names.require_bundle(bundle), output)
    click.echo(output)
