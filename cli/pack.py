"""`precast pack`."""

from pathlib import Path

import click

from precast.runtime.bundle.writing import pack


@click.command("pack")
@click.argument("bundle", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True, metavar="FILE.precast")
def command(bundle: Path, output: Path) -> None:
    """Write a bundle as one file, which runs with no unpacking."""
    pack(bundle, output)
    click.echo(output)
