"""`precast check`."""

import click

from precast.cli import cached_names
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import Contents


@click.command("check")
@click.argument("bundle", shell_complete=cached_names.complete)
@click.option("--device", type=click.IntRange(0), metavar="N", help="Which GPU runs a CUDA or Metal bundle.")
def command(bundle: str, device: int | None) -> None:
    """Verify a bundle's hashes and its answer on this machine.

    BUNDLE is a path, or a name or source in `precast list`.

    The answer is the logprobs of a short prompt, which must equal those of the compiling machine to the bit, or
    on a GPU come close to them. An encoder's answer is the vector of a short text.
    """
    from precast.runtime.engine.components import replay_probe

    contents = Contents(cached_names.require_bundle(bundle))
    contents.verify()
    click.echo(f"Hashes: all {len(contents.manifest.files)} files match the manifest")
    click.echo(f"Replay: {replay_probe(Bundle.of(contents), device)}")
