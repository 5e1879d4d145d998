"""`precast bench`: speed and memory, alone or beside another server."""

import dataclasses
import functools
import json
from collections.abc import Iterable
from typing import Any

import click

from precast.cli.benchmark.client import Client
from precast.cli.benchmark.profile import profile
from precast.cli.benchmark.report import processor_name, profile_tables, results_table
from precast.cli.benchmark.rounds import measure
from precast.cli.benchmark.workloads import USUAL, WORKLOADS, Workload
from precast.cli.options import model_options, resolve_model
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.manifest import Manifest
from precast.runtime.device.program import open_gpu
from precast.runtime.errors import SettingsError
from precast.runtime.host.resources import default_threads
from precast.runtime.settings import EngineSettings

_say = functools.partial(click.echo, err=True)


@click.command("bench")
@model_options
@click.option(
    "-w",
    "--workload",
    "names",
    type=click.Choice(list(WORKLOADS)),
    multiple=True,
    help="May be repeated.  [default: all but deep, where they fit the model's context]",
)
@click.option(
    "--rounds", type=click.IntRange(min=1), default=3, metavar="N", help="Times to repeat each.  [default: 3]"
)
@click.option("--against", metavar="URL", help="Give an OpenAI-compatible server the same work, in alternating rounds.")
@click.option("--against-model", metavar="NAME", help="Its name for the model.  [default: the first that it lists]")
@click.option("--against-key", metavar="KEY", envvar="PRECAST_AGAINST_KEY", show_envvar=True, help="Its API key.")
@click.option("--profile", "by_kernel", is_flag=True, help="Instead, split steps by kernel and by Python overhead.")
@click.option("--threads", type=int, metavar="N", help="Threads for the kernels.  [default: each fast core]")
@click.option("--max-batch-tokens", type=int, metavar="N", help="Most tokens of one step.  [default: as for serve]")
@click.option("--device", type=int, metavar="N", help="Which GPU runs a CUDA or Metal bundle.  [default: 0]")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON, with every round's.")
def command(
    names: tuple[str, ...],
    rounds: int,
    against: str | None,
    against_model: str | None,
    against_key: str | None,
    by_kernel: bool,
    threads: int | None,
    max_batch_tokens: int | None,
    device: int | None,
    as_json: bool,
    **source: Any,
) -> None:
    """Measure MODEL's speed and memory, over HTTP, with no speculation and no cache hits."""
    if source["adapters"]:
        raise click.UsageError("bench asks the model itself, and has no use for --adapter. Merge one with --lora.")
    if by_kernel and against:
        raise click.UsageError("--profile looks inside precast alone. Leave out --against, or run the two in turn.")
    settings = EngineSettings(
        threads=default_threads() if threads is None else threads,
        max_batch_tokens=max_batch_tokens,
        speculation=False,
        device=device,
    )
    other = None if against is None else Client(against, against_key, against_model)
    bundle = Bundle.open(resolve_model(**source))
    manifest = bundle.manifest
    workloads = _choose(names, manifest)
    # No more cache than the work needs, so that peak memory does not count the pages of earlier rounds.
    needed = max(each.requests * (each.context + manifest.decoder.cache_groups[0].page_tokens) for each in workloads)
    settings = dataclasses.replace(settings, kv_cache_tokens=needed)

    gpu = open_gpu(bundle, device)
    report: dict[str, Any] = {
        "model": manifest.name,
        "quantization": manifest.quantization,
        "kv_dtype": manifest.decoder.kv_dtype,
        "variant": bundle.library.variant,
        "threads": settings.threads,
        "processor": processor_name(),
    }
    if gpu:
        report["gpu"] = gpu.name
    place = gpu.name if gpu else "{threads} threads of {processor}".format(**report)
    heading = "{model}, {quantization}, {kv_dtype} cache; {variant} on ".format(**report) + place
    table: Iterable[str]
    if by_kernel:
        profiles = profile(bundle, settings, workloads, _say)
        report["profiles"], table = [dataclasses.asdict(each) for each in profiles], profile_tables(profiles)
    else:
        results = measure(bundle, settings, workloads, rounds, other, _say)
        report, table = report | dataclasses.asdict(results), results_table(results)
        for warning in results.warnings:
            _say(f"Warning: {warning}")
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join([heading, "", *table]))


def _choose(names: tuple[str, ...], manifest: Manifest) -> list[Workload]:
    chosen, context = [], manifest.decoder.limits.context
    for name in dict.fromkeys(names or USUAL):
        workload = WORKLOADS[name]
        problem = f"needs a context of {workload.context} tokens, and {manifest.name} has {context}"
        if workload.context <= context:
            chosen.append(workload)
        elif names:
            raise SettingsError(f"The {name} workload {problem}. Choose another.")
        else:
            _say(f"Skipping the {name} workload: it {problem}.")
    if not chosen:
        raise SettingsError(f"The context of {manifest.name} is too short for any workload.")
    return chosen
