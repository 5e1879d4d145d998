"""`precast inspect`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from precast.cli.main import printable
from precast.runtime.bundle.bundle import Bundle, StaleLibraryError, chosen_variant
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import CHAT_TEMPLATE, MANIFEST, TOKENIZER, CacheGroup, TensorFormat
from precast.runtime.bundle.on_demand import has_compiler
from precast.runtime.chat.dialects.learning import learn_dialect
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.program import open_gpu
from precast.runtime.errors import BundleError, PrecastError
from precast.runtime.host.resources import format_bytes


@click.command("inspect")
@click.argument("bundle", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print the whole manifest instead.")
def command(bundle: Path, as_json: bool) -> None:
    """Describe a bundle, without running any of its code."""
    contents = Contents(bundle)
    if as_json:
        # Programs written for format 1 look for the main component's fields at the top level.
        document = msgspec.to_builtins(contents.manifest.main) | msgspec.json.decode(contents.files[MANIFEST])
        click.echo(msgspec.json.format(msgspec.json.encode(document), indent=1))
        return
    for label, value in _describe(contents).items():
        click.echo(f"{label:<15}{printable(value)}")


def _describe(contents: Contents) -> dict[str, str]:
    manifest = contents.manifest
    target, main = manifest.target, manifest.main
    sizes: Counter[str] = Counter()
    for tensor in manifest.tensors:
        sizes[_format_name(tensor.format)] += tensor.size
    formats = ", ".join(f"{format_bytes(size)} {name}" for name, size in sizes.most_common())
    return {
        "Model": manifest.name,
        "Family": f"{manifest.config.get('model_type', 'unnamed')}, width {main.hidden_size}",
        "Vocabulary": f"{main.vocab_size} tokens",
        "Context": f"{main.limits.context} tokens",
        "Weights": f"{manifest.quantization} ({formats})",
        **dict(_describe_components(contents)),
        "Target": f"{target.name} ({target.system} on {target.architecture})",
        "Variants": ", ".join(library.variant for library in target.libraries),
        "Versions": f"format {manifest.format_version}, step ABI {manifest.abi_version}, TVM {manifest.tvm_version}",
        "Size": format_bytes(sum(map(len, contents.files.values()))),
        "Runs here": _verdict(contents),
    }


def _describe_components(contents: Contents) -> Iterator[tuple[str, str]]:
    manifest = contents.manifest
    if decoder := manifest.components.decoder:
        caches = [_describe_group(group) for group in decoder.cache_groups]
        for label in dict(caches):
            yield label, "; ".join(text for other, text in caches if other == label)
        yield "Step", f"up to {decoder.limits.step_tokens} tokens of {decoder.limits.step_sequences} sequences"
        yield "Chat template", "yes" if CHAT_TEMPLATE in manifest.files else "none"
        if source := contents.chat_template():
            yield "Dialect", _describe_dialect(source, contents)
        yield "Stop tokens", ", ".join(map(str, manifest.text.stop_tokens)) or "none"
        defaults = ", ".join(f"{name} {value}" for name, value in manifest.text.sampling_defaults.items())
        yield "Sampling", defaults or "no defaults of its own"
    if encoder := manifest.components.text_encoder:
        yield "Vectors", encoder.describe()


def _describe_dialect(source: str, contents: Contents) -> str:
    try:
        template = ChatTemplate(source, contents.manifest.text.special_tokens)
        return learn_dialect(template, Tokenizer(contents.text(TOKENIZER))).describe()
    except PrecastError as error:
        return f"none. {error}"


def _describe_group(group: CacheGroup) -> tuple[str, str]:
    if group.kind == "recurrent":
        return "State", f"{group.dtype}, {group.layers} recurrent layers, {group.page_bytes:,} bytes a sequence"
    text = f"{group.dtype}, {group.layers} layers, {group.page_bytes // max(group.page_tokens, 1):,} bytes a token"
    text += f" in a window of {group.window:,}" if group.window else ""
    return "KV cache", text + " as latents" * (group.kind == "latent")


def _verdict(contents: Contents) -> str:
    try:
        bundle = Bundle(contents, chosen_variant())
        gpu = open_gpu(bundle, None)
    except BundleError as error:
        if isinstance(error, StaleLibraryError) and has_compiler():
            return "yes, with new libraries, which its first use builds in the cache"
        return f"no. {error}"
    return f"yes, as {bundle.library.variant}" + (f" on {gpu.name}" if gpu else "")


def _format_name(format: TensorFormat) -> str:
    return f"{format.bits}-bit" if format.encoding == "int" else format.encoding
