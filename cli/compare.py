"""`precast compare`: how far one model's predictions are from another's."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import get_args

import click
import webencodings

from precast.cli import cached_names
from precast.cli.options import resolve_model
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.manifest import Quantization
from precast.runtime.engine.comparison import built_in_text, compare
from precast.runtime.errors import RequestError
from precast.runtime.host.resources import default_threads
from precast.runtime.settings import MAX_THREADS


@click.command("compare")
@click.argument("a", shell_complete=cached_names.complete)
@click.argument("b", shell_complete=cached_names.complete)
@click.option("--quant-a", type=click.Choice(get_args(Quantization)), help="Weights for a source A.  [default: q8]")
@click.option("--quant-b", type=click.Choice(get_args(Quantization)), help="Weights for a source B.  [default: q8]")
@click.option(
    "--text",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The text to predict.  [default: built-in English prose, which calibration does not use]",
)
@click.option("--threads", type=click.IntRange(1, MAX_THREADS), metavar="N", help="[default: each fast core]")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(
    a: str,
    b: str,
    quant_a: Quantization | None,
    quant_b: Quantization | None,
    text: Path | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Measure how far model B's predictions are from model A's.

    Each is a bundle, a Hugging Face id or a folder of safetensors. They must have the same tokenizer.
    """
    try:
        contents = built_in_text() if text is None else webencodings.decode(text.read_bytes(), "utf-8", "strict")[0]
    except UnicodeDecodeError:
        raise RequestError(f"{text} is not UTF-8 text. Save it as UTF-8.") from None
    first, second = Bundle.open(resolve_model(a, quant_a)), Bundle.open(resolve_model(b, quant_b))
    with click.progressbar(length=100, label="Comparing", file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
        result = compare(
            first,
            second,
            contents.replace("\r\n", "\n"),
            threads or default_threads(),
            lambda done, total: bar.update(100 * done // total - bar.pos),
        )
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(result), indent=2))
        return
    rows = {
        "A": f"{first.manifest.name}, {first.manifest.quantization}",
        "B": f"{second.manifest.name}, {second.manifest.quantization}",
        "Tokens": f"{result.tokens:,}",
        "KL divergence": f"{result.kl:.5f} (standard error {result.kl_standard_error:.5f})",
        "Top-1 agreement": f"{result.top_1_agreement:.1%}",
        "Mean logprob error": f"{result.logprob_error:.4f}",
        "Perplexity of A": f"{result.perplexities[0]:.3f}",
        "Perplexity of B": f"{result.perplexities[1]:.3f}",
    }
    for name, value in rows.items():
        click.echo(f"{name:<20}{value}")
