"""`precast inspect`."""

from collections import Counter
from pathlib import Path

import click

from precast.cli.main import printable
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import CHAT_TEMPLATE, MANIFEST, TensorFormat
from precast.runtime.device.programs import open_gpu
from precast.runtime.errors import BundleError
from precast.runtime.host.resources import format_bytes


@click.command("inspect")
@click.argument("bundle", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print the whole manifest instead.")
def command(bundle: Path, as_json: bool) -> None:
    """Describe a bundle, without running any of its code."""
    contents = Contents(bundle)
    if as_json:
        click.echo(bytes(contents.files[MANIFEST]), nl=False)
        return
    for label, value in _describe(contents).items():
        click.echo(f"{label:<15}{printable(value)}")


def _describe(contents: Contents) -> dict[str, str]:
    manifest = contents.manifest
    target, limits = manifest.target, manifest.limits
    sizes: Counter[str] = Counter()
    for tensor in manifest.tensors:
        sizes[_format_name(tensor.format)] += tensor.size
    formats = ", ".join(f"{format_bytes(size)} {name}" for name, size in sizes.most_common())
    caches = (
        f"{group.dtype}, {group.layers} layers, {group.page_bytes // max(group.page_tokens, 1):,} bytes a token"
        + (f" in a window of {group.window:,}" if group.window else "")
        + (" as latents" if group.kind == "latent" else "")
        for group in manifest.paged_groups
    )
    states = {}
    if manifest.state_bytes:
        group = manifest.cache_groups[-1]
        states["State"] = f"{group.dtype}, {group.layers} recurrent layers, {group.page_bytes:,} bytes a sequence"
    defaults = ", ".join(f"{name} {value}" for name, value in manifest.text.sampling_defaults.items())
    of_its_kind = {
        "KV cache": "; ".join(caches),
        **states,
        "Step": f"up to {limits.step_tokens} tokens of {limits.step_sequences} sequences",
        "Chat template": "yes" if CHAT_TEMPLATE in manifest.files else "none",
        "Stop tokens": ", ".join(map(str, manifest.text.stop_tokens)) or "none",
        "Sampling": defaults or "no defaults of its own",
    }
    if encoder := contents.encoder():
        of_its_kind = {"Vectors": encoder.describe(manifest.hidden_size)}
    try:
        bundle = Bundle.open(contents.path)
        gpu = open_gpu(bundle, None)
        verdict = f"yes, as {bundle.library.variant}" + (f" on {gpu.name}" if gpu else "")
    except BundleError as error:
        verdict = f"no. {error}"
    return {
        "Model": manifest.name,
        "Family": f"{manifest.config.get('model_type', 'unnamed')}, width {manifest.hidden_size}",
        "Vocabulary": f"{manifest.vocab_size} tokens",
        "Context": f"{limits.context} tokens",
        "Weights": f"{manifest.quantization} ({formats})",
        **of_its_kind,
        "Target": f"{target.name} ({target.system} on {target.architecture})",
        "Variants": ", ".join(library.variant for library in target.libraries),
        "Versions": f"format {manifest.format_version}, step ABI {manifest.abi_version}, TVM {manifest.tvm_version}",
        "Size": format_bytes(sum(map(len, contents.files.values()))),
        "Runs here": verdict,
    }


def _format_name(format: TensorFormat) -> str:
    return f"{format.bits}-bit" if format.encoding == "int" else format.encoding
