"""`precast inspect`."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click
import msgspec

from precast.cli import cached_names
from precast.cli.main import printable
from precast.runtime.bundle import storage
from precast.runtime.bundle.bundle import Bundle, StaleLibraryError, chosen_variant
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.hub_urls import read_hub_url
from precast.runtime.bundle.manifest import CHAT_TEMPLATE, MANIFEST, TOKENIZER, CacheGroup, TensorFormat
from precast.runtime.bundle.on_demand import has_compiler, require_compiler
from precast.runtime.chat.dialects.learning import learn_dialect
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.program import open_gpu
from precast.runtime.errors import BundleError, PrecastError
from precast.runtime.host.resources import available_memory, format_bytes

if TYPE_CHECKING:
    from precast.compiler.estimate import Estimate


@click.command("inspect")
@click.argument("source", shell_complete=cached_names.complete)
@click.option("--revision", metavar="REVISION", help="Branch, tag or commit of a Hugging Face model.")
@click.option("--estimate", "anew", is_flag=True, help="Say what a model needs, even if it has cached bundles.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead: for a bundle, its whole manifest.")
def command(source: str, revision: str | None, anew: bool, as_json: bool) -> None:
    """Describe a bundle, or what a model would need.

    SOURCE is a bundle or a cached model, none of whose code is run. Of any other Hugging Face id, a folder, a
    config.json or a GGUF file, this says whether the model is supported, and its disk and memory at each --quant.
    No weights are downloaded.
    """
    if not (anew or revision or os.path.lexists(source)):
        source = str(cached_names.find_bundle(source) or source)
    if not storage.is_bundle(source):
        require_compiler(f"'{source}' is not a bundle, and this")
        from precast.compiler.estimate import estimate

        found = estimate(*read_hub_url(source, revision))
        lines = (f"{label:<15}{printable(value)}" for label, value in _describe_source(found))
        click.echo(msgspec.json.format(msgspec.json.encode(found), indent=1) if as_json else "\n".join(lines))
        return
    if anew:
        raise click.UsageError(f"{source} is a bundle. Leave out --estimate.")
    contents = Contents(source)
    contents.require_weights(None, revision, None)
    if as_json:
        # Programs written for format 1 look for the main component's fields at the top level.
        document = msgspec.to_builtins(contents.manifest.main) | msgspec.json.decode(contents.files[MANIFEST])
        click.echo(msgspec.json.format(msgspec.json.encode(document), indent=1))
        return
    for label, value in _describe(contents).items():
        click.echo(f"{label:<15}{printable(value)}")


def _describe_source(found: "Estimate") -> Iterator[tuple[str, str]]:
    yield "Model", found.name
    yield "Supported", "yes" if found.sizes else "as far as can be told without its weights"
    if found.sizes:
        yield "Family", f"{found.family}, {found.parameters / 1e9:,.2f} billion parameters"
        yield "Context", f"{found.context} tokens"
        yield "Checkpoint", f"{found.stored_as}, about {format_bytes(found.checkpoint_bytes)} for text"
        yield "This machine", f"{format_bytes(available_memory())} of memory available"
        contexts = (f"Memory, {tokens:,} tokens" for tokens in found.sizes[0].memory_bytes)
        yield "", f"{'Disk':<12}" + "".join(f"{heading:<28}" for heading in contexts).rstrip()
    for size in found.sizes:
        memory = "".join(f"{format_bytes(each):<28}" for each in size.memory_bytes.values())
        yield f"--quant {size.quant}", f"{format_bytes(size.disk_bytes):<12}{memory}".rstrip()
    yield from (("Note", note) for note in found.notes)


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
        **({"Adapters": ", ".join(each.describe() for each in manifest.adapters)} if manifest.adapters else {}),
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
        if manifest.components.image_encoder:
            size = sum(tensor.size for tensor in manifest.tensors if tensor.for_images)
            yield "Images", f"yes, by an encoder of {format_bytes(size)}"
        yield "Chat template", "yes" if CHAT_TEMPLATE in manifest.files else "none"
        if source := contents.chat_template():
            yield "Dialect", _describe_dialect(source, contents)
        yield "Stop tokens", ", ".join(map(str, manifest.text.stop_tokens)) or "none"
        defaults = ", ".join(f"{name} {value}" for name, value in manifest.text.sampling_defaults.items())
        yield "Sampling", defaults or "no defaults of its own"
    if encoder := manifest.components.text_encoder:
        yield "Scores" if encoder.scores else "Vectors", encoder.describe()
        if encoder.text.prompts:
            yield "Prompts", ", ".join(f"{name} {text!r}" for name, text in encoder.text.prompts.items())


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
