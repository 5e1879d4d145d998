"""`precast batch`."""

import asyncio
import contextlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from precast.cli.engine_options import engine_options
from precast.cli.options import model_options, resolve_model, trust_option
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.engine.components import LoadedModel
from precast.runtime.errors import SettingsError
from precast.runtime.settings import EngineSettings
from precast.server.batch.files import Line, Output, open_output, read_lines
from precast.server.batch.runner import Runner
from precast.server.loading import ModelSpec
from precast.server.local import LocalClient
from precast.server.startup import prepare_process


@click.command("batch")
@model_options
@click.argument("requests", metavar="INPUT", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="FILE",
    help="Where the results go, in the input's order. A run that was interrupted goes on where it stopped.",
)
@click.option("--seed", type=int, default=0, metavar="N", help="Varies the answers of requests that have no seed.")
@trust_option
@engine_options
def command(
    requests: Path, output: Path, seed: int, trust_special_tokens: bool, settings: EngineSettings, **source: Any
) -> None:
    """Answer a file of requests in OpenAI's batch format.

    Each line of INPUT is JSON with a custom_id, a url such as /v1/chat/completions, and the body to send there.
    """
    for path in (requests, output):
        if path.exists() and not path.is_file():
            raise SettingsError(f"{path} is a pipe or a device. A batch needs plain files, so that it can resume.")
    if not output.absolute().parent.is_dir():
        raise SettingsError(f"There is no folder {output.parent} for the output.")
    if not (total := sum(1 for _ in read_lines(requests))):
        raise SettingsError(f"{requests} holds no requests.")
    bundle = Bundle.open(resolve_model(**source))
    run = repr((_identity(bundle), seed, trust_special_tokens, settings.max_image_tokens))
    with open_output(output) as results:
        results.resume(read_lines(requests, run))
        if results.count < total:
            with contextlib.closing(LocalClient(loaded := LoadedModel(bundle, settings))) as engine:
                spec = ModelSpec(path=bundle.path, settings=settings, trust_special_tokens=trust_special_tokens)
                runner = Runner(engine, spec.served(bundle, loaded.tokenizer, loaded.context), seed)
                prepare_process()
                _answer(runner, itertools.islice(read_lines(requests, run), results.count, None), results, total)
    click.echo(f"{output} has {results.count:,} results, of which {results.failed:,} failed.", err=True)


def _identity(bundle: Bundle) -> object:
    """Return what decides a model's answers. Its libraries do not, so a run may resume on another machine."""
    manifest = bundle.manifest
    libraries = {library.file for library in manifest.target.libraries}
    hashes = sorted(file.sha256 for name, file in manifest.files.items() if name not in libraries)
    hashes += map(repr, manifest.adapters)
    return hashes, manifest.main.kv_dtype, manifest.target.device


def _answer(runner: Runner, lines: Iterator[Line], results: Output, total: int) -> None:
    label = (
        f"Resuming after {results.count:,} of {total:,} requests" if results.count else f"Running {total:,} requests"
    )
    left = total - results.count
    with click.progressbar(length=left, label=label, show_pos=True, show_eta=True, width=0, file=sys.stderr) as bar:

        def write(result: bytes) -> None:
            results.append(result)
            bar.update(1)

        asyncio.run(runner.run(lines, write))
