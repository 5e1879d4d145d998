"""`precast check`."""

from pathlib import Path

import click

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import Contents
from precast.runtime.host.resources import usable_cores
from precast.runtime.settings import EngineSettings


@click.command("check")
@click.argument("bundle", type=click.Path(path_type=Path))
@click.option("--device", type=click.IntRange(0), metavar="N", help="Which GPU runs a CUDA or Metal bundle.")
def command(bundle: Path, device: int | None) -> None:
    """Verify a bundle's hashes and its answer on this machine.

    The answer is the logprobs of a short prompt, which must equal those of the compiling machine to the bit, or
    on a GPU come close to them. An encoder's answer is the vector of a short text.
    """
    from precast.runtime.device.programs import open_gpu
    from precast.runtime.engine.embedder import Embedder
    from precast.runtime.engine.self_test import replay, replay_on_gpu

    contents = Contents(bundle)
    contents.verify()
    click.echo(f"Hashes: all {len(contents.manifest.files)} files match the manifest")
    opened = Bundle.open(bundle)
    if opened.encoder:
        verdict = Embedder(opened, EngineSettings(device=device)).replay()
        click.echo(f"Replay: {verdict}, on {opened.library.variant}")
        return
    if gpu := open_gpu(opened, device):
        distance = replay_on_gpu(opened, device)
        click.echo(f"Replay: the logprobs are {distance:.3f} on average from the compiling machine's, on {gpu.name}")
        return
    count = replay(opened, usable_cores())
    click.echo(f"Replay: all {count} logprobs match the compiling machine's to the bit, on {opened.library.variant}")
