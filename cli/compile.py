"""`precast compile`."""

from pathlib import Path
from typing import Any

import click

from precast.cli import cached_names
from precast.cli.options import compile_options, ending_as_interrupt
from precast.runtime.bundle import storage
from precast.runtime.bundle.on_demand import require_compiler


@click.command("compile")
@click.argument("source", shell_complete=cached_names.complete)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="BUNDLE",
    help="A folder, or a file if it ends in .precast.  [default for a bundle: itself]",
)
@compile_options
@click.option("--dump-ir", type=click.Path(path_type=Path), metavar="DIR", help="Write the result of each pass here.")
def command(source: str, output: Path | None, **options: Any) -> None:
    """Compile a model into a bundle.

    SOURCE is a Hugging Face id, a folder of safetensors, a GGUF file, or one on the hub as in org/repo:Q4_K_M.
    An ONNX text encoder is given by its id, its folder or its file. SOURCE can also be a bundle, whose libraries
    are then rebuilt around the same weights, with its own target and cache format as the defaults.
    """
    require_compiler()
    from precast.compiler import compile

    if output is None and not storage.is_bundle(source):
        raise click.UsageError("Missing option '-o' / '--output'. To compile into the cache, use `precast pull`.")
    source = cached_names.by_cache_name(source)
    with ending_as_interrupt():
        click.echo(compile(source, output or source, progress=True, **options))
