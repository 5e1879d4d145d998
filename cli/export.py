"""`precast export`."""

from pathlib import Path
from typing import Any, cast

import click

from precast.cli.options import ending_as_interrupt, model_options, resolve_model
from precast.runtime.bundle import storage
from precast.runtime.bundle.on_demand import require_compiler


@click.command("export")
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True, metavar="FOLDER", help="The result.")
@model_options
@click.option("--tokens-only", is_flag=True, help="Leave out the tokenizer and the chat template.")
def command(output: Path, target: str | None, tokens_only: bool, **source: Any) -> None:
    """Make a C library of a model, and a program that runs it. Neither needs Python.

    MODEL is a bundle, or anything that `precast compile` takes but an ONNX graph.
    """
    require_compiler()
    from precast.compiler.export.build import Export
    from precast.compiler.progress import Progress

    if source["adapters"]:
        raise click.UsageError("An export has no --adapter to choose among. Merge one with --lora.")
    if source["mmproj"]:
        raise click.UsageError("An export reads no images. Leave out --mmproj.")
    if source["gpu_layers"] is not None or source["cpu_experts"]:
        raise click.UsageError("An export runs on a CPU alone. Leave out --gpu-layers and --cpu-experts.")
    # A bundle's vision tower is left behind with no rebuild.
    source["text_only"] = not storage.is_bundle(source["model"])
    export = Export(output, target or "native", Progress(shown=True))
    bundle = resolve_model(**source)
    with ending_as_interrupt():
        export.write(bundle, tokens_only)
    click.echo(output)


_SHARED = {option.name: cast(click.Option, option) for option in command.params}
_SHARED["target"].help = "native, x86-64, aarch64, macos-arm64 or windows-x86-64.  [default: native]"
for _name in ("adapters", "mmproj", "text_only", "gpu_layers", "cpu_experts"):
    _SHARED[_name].hidden = True
