"""The arguments that name a model, and the step from them to a bundle."""

import os
import shlex
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from precast.cli import cached_names
from precast.runtime.bundle import storage
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.hub_urls import read_hub_url
from precast.runtime.bundle.manifest import KVType, Manifest, Quantization, Split
from precast.runtime.bundle.on_demand import compile_into_cache, has_compiler
from precast.runtime.device.gpu.presence import runs_as, spell_out
from precast.runtime.errors import CompileError

Command = TypeVar("Command", bound=Callable[..., Any])


def _one_adapter(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> str | None:
    if len(given) > 1:
        raise click.UsageError(
            "--lora merges one adapter into the weights, and was given more than once. "
            "To serve several, give each as --adapter NAME=PATH. To combine them, use PEFT's add_weighted_adapter()."
        )
    return given[0] if given else None


def _named_adapters(context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for name, _, path in (each.partition("=") for each in given):
        # A name alone has `run` choose among those that a bundle holds.
        if not name or not (path or context.command.name == "run"):
            raise click.BadParameter("Give each as NAME=PATH, such as sql=./sql-adapter.")
        if name in adapters:
            raise click.BadParameter(f"Two adapters are named {name!r}. Give each a name of its own.")
        # A shell does not always expand a tilde after the equals sign.
        adapters[name] = os.path.expanduser(path)  # noqa: PTH111
    return adapters


_COMPILE_OPTIONS = (
    click.option(
        "--quant",
        type=click.Choice(get_args(Quantization)),
        help="Format of the weights.  [default: q8, or none for ONNX and quantized GGUF]",
    ),
    click.option(
        "--max-size",
        metavar="SIZE",
        help="In place of --quant, the most accurate weights that fit a size such as 700MB. It takes minutes.",
    ),
    click.option(
        "--kv-dtype",
        type=click.Choice(get_args(KVType)),
        help="Format of the KV cache.  [default: q12 or f16]",
    ),
    click.option("--revision", metavar="REVISION", help="Branch, tag or commit of a Hugging Face model."),
    click.option(
        "--calibration",
        metavar="FILE|none",
        help="Text that q4 and --max-size fit weights to, or none for q4 to skip that.  [default: built-in text]",
    ),
    click.option(
        "--lora",
        metavar="ADAPTER",
        multiple=True,
        callback=_one_adapter,
        help="A PEFT adapter's folder or hub id, to merge into the weights.",
    ),
    click.option(
        "--adapter",
        "adapters",
        metavar="NAME=PATH",
        multiple=True,
        callback=_named_adapters,
        help="A PEFT adapter's folder or hub id, which requests choose by NAME. Repeatable.",
    ),
    click.option("--long-context", is_flag=True, help="For a model with LongRoPE: its long factors and whole context."),
    click.option(
        "--mmproj",
        type=click.Path(),
        metavar="FILE",
        help="The vision tower of a GGUF model.  [default: the mmproj file that comes with it]",
    ),
    click.option("--text-only", is_flag=True, help="Leave out the vision tower of a model that has one."),
    click.option(
        "--target",
        metavar="TARGET",
        help="native, cuda, metal, or for another machine x86-64, aarch64, macos-arm64, cuda:sm_90 and the like.  "
        "[default: native, which is the CPU, or a bundle's own]",
    ),
    click.option(
        "--gpu-layers",
        type=click.IntRange(min=0),
        metavar="N",
        help="Put only the last N layers on the GPU, and run the others on the CPU.  [default: all]",
    ),
    click.option("--cpu-experts", is_flag=True, help="Run a GPU model's experts on the CPU."),
)

trust_option = click.option(
    "--trust-special-tokens",
    is_flag=True,
    help="Read control tokens that messages spell out, such as <|im_end|>, as those tokens and not as text.",
)


def compile_options(command: Command) -> Command:
    """Add the flags that a command takes under the names that `resolve_model` has for them."""
    for option in reversed(_COMPILE_OPTIONS):
        command = option(command)
    return command


def model_options(command: Command) -> Command:
    """Add MODEL and the compile flags. The command hands them all to `resolve_model`."""
    return click.argument("model", shell_complete=cached_names.complete)(compile_options(command))


def resolve_model(
    model: str,
    quant: Quantization | None = None,
    kv_dtype: KVType | None = None,
    revision: str | None = None,
    calibration: str | None = None,
    lora: str | None = None,
    long_context: bool = False,
    adapters: dict[str, str] | None = None,
    target: str | None = None,
    mmproj: str | None = None,
    text_only: bool = False,
    gpu_layers: int | None = None,
    cpu_experts: bool = False,
    max_size: str | None = None,
    refresh: bool = False,
    decoder_only: Sequence[str] = (),
) -> Path:
    """Return the path of a bundle, compiling a source into the user's cache first where that is needed.

    `refresh` asks the hub whether the source has changed. `decoder_only` names the arguments to leave out if the source
    proves to be an encoder.
    """
    model, revision = read_hub_url(cached_names.by_cache_name(model), revision)
    target = target and spell_out(target)
    split: dict[str, Any] = {"gpu_layers": gpu_layers, "cpu_experts": cpu_experts}
    split = split if gpu_layers is not None or cpu_experts else {}
    if storage.is_bundle(model):
        bundle = Contents(model)
        bundle.require_weights(quant, revision, calibration, lora, max_size)
        if long_context and not bundle.manifest.config.get("precast_long_context"):
            raise CompileError(
                f"{model} is a bundle, whose context is fixed. Leave out --long-context, or rebuild it: "
                f"precast compile {shlex.quote(model)} --long-context"
            )
        held = bundle.manifest.main.kv_dtype
        if kv_dtype is not None and held is None:
            raise CompileError(f"{model} has no KV cache. Leave out --kv-dtype.")
        if (kv_dtype, held) == ("f16", "q12"):
            # A command that names f16 as the default must go on working.
            click.echo(f"Warning: {model} has a q12 cache. For f16, rebuild it with precast compile.", err=True)
        elif kv_dtype not in (None, held):
            raise CompileError(
                f"{model} is a bundle with a {held} cache. Leave out --kv-dtype, or rebuild it: "
                f"precast compile {shlex.quote(model)} --kv-dtype {kv_dtype}"
            )
        target = None if target and runs_as(bundle.manifest.target, target) else target
        text_only = text_only and bundle.manifest.components.image_encoder is not None
        if split and not target and _has_split(bundle.manifest, gpu_layers, cpu_experts):
            split = {}
        if not (adapters or target or split or text_only or mmproj):
            return bundle.path

    options: dict[str, Any] = {"quant": quant, "kv_dtype": kv_dtype, "revision": revision, "calibration": calibration}
    options |= {"lora": lora, "long_context": long_context, "mmproj": mmproj, "text_only": text_only}
    options |= {"max_size": max_size}
    if has_compiler() and not (adapters or split or refresh) and target in (None, "native"):
        from precast.compiler.cache import Recipe

        # The child would find it too, but starting one takes a good part of a warm start.
        if found := Recipe(model, **options).find():
            return found
    options |= {"adapters": adapters, "target": target, "refresh": refresh, "decoder_only": decoder_only}
    with ending_as_interrupt():
        return compile_into_cache(model, **split, **options)


def _has_split(manifest: Manifest, gpu_layers: int | None, cpu_experts: bool) -> bool:
    if manifest.target.device == "cpu" or not (decoder := manifest.components.decoder):
        return False
    return decoder.split == Split.asked(decoder.layers, gpu_layers, cpu_experts)


@contextmanager
def ending_as_interrupt() -> Iterator[None]:
    """Have SIGTERM unwind as Ctrl-C does, so that files and child processes are cleaned up."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
