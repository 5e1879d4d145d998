"""`precast run`: one prompt, or a chat."""

import dataclasses
import sys
from pathlib import Path
from typing import Any, cast

import click
import webencodings

from precast.cli.conversation import Conversation, repl
from precast.cli.engine_options import engine_options
from precast.cli.options import model_options, resolve_model, trust_option
from precast.cli.sampling_options import sampling_options, take_sampling
from precast.runtime.bundle.files import Contents
from precast.runtime.device.gpu.presence import idle_gpu_hint
from precast.runtime.errors import RequestError
from precast.runtime.model import Model
from precast.runtime.options import Options
from precast.runtime.request import FALLBACK_TEMPERATURE
from precast.runtime.settings import EngineSettings


@click.command("run")
@model_options
@click.argument("prompt", required=False)
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="A JPEG, PNG, WebP or GIF file to show with the first message. May be repeated.",
)
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@click.option("--max-tokens", type=click.IntRange(min=1), metavar="N", help="Most tokens of an answer.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End an answer before this text. May be repeated.")
@click.option("--seed", type=int, metavar="N", help="The same seed gives the same answer.  [default: random]")
@sampling_options
@click.option("-v", "--verbose", is_flag=True, help="Say what was loaded, and each answer's speed and seed.")
@trust_option
@engine_options
def command(
    prompt: str | None,
    system: str | None,
    images: tuple[Path, ...],
    raw: bool,
    verbose: bool,
    trust_special_tokens: bool,
    settings: EngineSettings,
    **flags: Any,
) -> None:
    """Answer PROMPT, or start a chat when there is none.

    MODEL is a bundle, a Hugging Face id or a folder of safetensors. A PROMPT of - is read from standard input.
    Sampling flags that are left out take the model's own defaults, or else a temperature of 0.6.
    """
    source = {name: value for name, value in flags.items() if name not in Options.__optional_keys__}
    options = {name: value for name, value in flags.items() if name not in source and value is not None}
    # A mistyped value is refused before a model is downloaded and compiled.
    take_sampling(dict(options))
    if len(adapters := source["adapters"]) > 1:
        raise click.UsageError("run answers with one --adapter. `precast serve` and `precast batch` take several.")
    if adapters:
        (options["adapter"],) = adapters
        source["adapters"] = {name: path for name, path in adapters.items() if path}
    if raw and (system is not None or images):
        raise click.UsageError(f"--{'image' if images else 'system'} needs the chat template, which --raw leaves out.")
    if prompt == "-":
        try:
            prompt = webencodings.decode(sys.stdin.buffer.read(), "utf-8", "strict")[0]
        except UnicodeDecodeError:
            raise RequestError("Standard input is not UTF-8 text. Convert it, with iconv for example.") from None
    if prompt == "":
        raise RequestError("The prompt is empty. Give some text, or leave PROMPT out to chat.")

    model, path = source["model"], resolve_model(**source)
    manifest = Contents(path).manifest
    # A bundle that generates no text is refused before it is loaded.
    _ = manifest.decoder
    if images and not manifest.components.image_encoder:
        raise RequestError(f"{model} reads only text, so it takes no --image.")
    templates = [manifest.adapter(name).chat_template for name in adapters]
    if not manifest.text.sampling_defaults:
        options.setdefault("temperature", FALLBACK_TEMPERATURE)
    with Model(path, trust_special_tokens=trust_special_tokens, **dataclasses.asdict(settings)) as loaded:
        if verbose or prompt is None:
            click.echo("\n".join(loaded.describe()), err=True)
        # A script that runs one prompt after another would pay each time for starting the driver.
        watched = verbose or prompt is None or sys.stderr.isatty()
        if watched and not source["target"] and manifest.target.device == "cpu" and (hint := idle_gpu_hint()):
            click.echo(hint, err=True)
        if not raw and not (loaded.can_chat or any(templates)):
            if system is not None or images:
                given = "--image" if images else "--system message"
                raise RequestError(f"{model} has no chat template, so it takes no {given}.")
            click.echo(f"{model} has no chat template, so it continues the text as it is.", err=True)
            raw = True
        conversation = Conversation(loaded, cast(Options, options), system=system, raw=raw, verbose=verbose)
        conversation.images += images
        if prompt is None:
            repl(conversation)
        else:
            conversation.answer(prompt)
