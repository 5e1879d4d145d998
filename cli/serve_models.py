"""From what `precast serve` was given to its models: their names, their flags and their bundles."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click

from precast.cli import cached_names
from precast.cli.engine_options import take_settings
from precast.cli.main import printable
from precast.cli.options import resolve_model
from precast.cli.sampling_options import take_sampling
from precast.cli.variables import key_of, path_from, read_table
from precast.runtime.bundle import storage
from precast.runtime.bundle.bundle import Bundle, chosen_variant
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.hub_urls import is_hub_url
from precast.runtime.bundle.manifest import Manifest
from precast.runtime.errors import BundleError, PrecastError, SettingsError
from precast.server.loading import LocalLoader, Machine, ModelSpec
from precast.server.registry import Entry
from precast.server.served import Card

_DECODER_COMPILE_FLAGS = ("kv_dtype", "max_size", "calibration", "long_context", "mmproj", "gpu_layers", "cpu_experts")
_DECODER_FLAGS = (
    *("kv_cache_tokens", "max_batch_tokens", "cache_reuse", "prompt_cache", "prompt_cache_gb", "draft", "device"),
    *("chat_template", *_DECODER_COMPILE_FLAGS),
)
"""Given to several models at once, these pass over the encoders."""


@dataclass(frozen=True)
class Listed:
    """A model as its operator gave it."""

    source: str
    own_flags: Mapping[str, Any] = field(default_factory=dict)
    other_names: Sequence[str] = ()


def from_argument(word: str) -> Listed:
    name, equals, source = word.partition("=")
    if not equals or os.path.lexists(word) or is_hub_url(word):
        return Listed(word, other_names=[word])
    if not (name and source):
        raise click.UsageError(f"{word!r} is neither a path nor NAME=MODEL.")
    return Listed(os.path.expanduser(source), {"alias": name}, [source, word])  # noqa: PTH111


def from_file(context: click.Context, path: Path, tables: object, flags: Mapping[str, Any]) -> list[Listed]:
    """Read the tables under `models`, each of which may set any of `flags` for itself."""
    if not (isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values())):
        raise click.UsageError(f"In {path}, give each model a table of its own, such as [models.chat].")
    parameters = [each for each in context.command.params if each.name in flags and each.name != "alias"]
    listed = []
    for name, table in tables.items():
        place, own = f"[models.{name}] of {path}", {"alias": name}
        if not isinstance(source := table.pop("model", None), str):
            raise click.UsageError(f'{place} needs model = "...". A name with a dot needs quotes: [models."a.b"].')
        for parameter, value in read_table(table, parameters, path.parent, place).items():
            try:
                own[str(parameter.name)] = parameter.process_value(context, value)
            except click.BadParameter as error:
                error.param_hint = f"{key_of(parameter)} in {place}"
                raise
        listed.append(Listed(path_from(path.parent, source), own, [source]))
    return listed


def from_cache() -> list[Listed]:
    """List the cached bundles that open as they are. Those that share a name get the cache's names for them."""
    found = {}
    adapters: set[str] = set()
    for entry in cached_names.entries():
        try:
            manifest = Bundle(Contents(entry.path), chosen_variant()).manifest
            if taken := adapters & {each.name for each in manifest.adapters}:
                raise BundleError(f"Another bundle has an adapter named {min(taken)!r} too.")
            adapters |= {each.name for each in manifest.adapters}
            found[entry] = manifest.name
        except BundleError as error:
            click.echo(printable(f"Left out {entry.path.name}: {error}"), err=True)
    if not found:
        raise click.UsageError("Give a MODEL. There is no cached one to offer.")
    counts = Counter(found.values())
    return [
        Listed(
            str(entry.path),
            {"alias": name if counts[name] == 1 else entry.path.name},
            [entry.path.name, *(_spellings(origin.source) if (origin := entry.origin) else ())],
        )
        for entry, name in found.items()
    ]


def _spellings(source: str) -> list[str]:
    """Ollama's clients name a model of the hub by its address."""
    return [source] if Path(source).is_absolute() else [source, f"hf.co/{source}"]


def resolve(listed: Listed, shared_flags: Mapping[str, Any], alone: bool) -> ModelSpec:
    """Download and compile what a model needs, so that no request ever has to."""
    flags = {**shared_flags, **listed.own_flags}
    decoder_only = []
    if not alone and (known := _known_manifest(listed.source)):
        flags = {**_suited(shared_flags, known), **listed.own_flags}
    elif not alone:
        decoder_only = [name for name in _DECODER_COMPILE_FLAGS if name not in listed.own_flags]
    path = resolve_model(listed.source, decoder_only=decoder_only, **_split(flags)[1])
    manifest = Contents(path).manifest
    if not alone:
        flags = {**_suited(shared_flags, manifest), **listed.own_flags}
    if flags["chat_template"] and not manifest.components.decoder:
        raise click.UsageError(f"--chat-template has no use for {manifest.name}, which is an encoder.")
    return replace(_split(flags)[0], path=path)


def chooses_a_device(listed: Listed, shared_flags: Mapping[str, Any]) -> bool:
    """Tell whether a model was given a target, or is a bundle for a GPU."""
    with suppress(BundleError):
        if storage.is_bundle(listed.source) and Contents(listed.source).manifest.target.device != "cpu":
            return True
    return bool({**shared_flags, **listed.own_flags}["target"])


def rebuilt(spec: ModelSpec) -> ModelSpec:
    """Put copies with new libraries in place of any bundles from another release."""
    draft = spec.settings.draft and Bundle.open(spec.settings.draft).path
    return replace(spec, path=Bundle.open(spec.path).path, settings=replace(spec.settings, draft=draft))


def entry_of(listed: Listed, shared_flags: Mapping[str, Any], **state: Any) -> Entry:
    keep_alive = {**shared_flags, **listed.own_flags}["keep_alive"]
    return Entry(other_names=listed.other_names, keep_alive=keep_alive, **state)


def entries_of(models: Sequence[Listed], shared_flags: Mapping[str, Any], machine: Machine) -> list[Entry]:
    """Prepare models that load at first use. A bundle that cannot is kept, since it may yet be mended."""
    entries = []
    for listed in models:
        error = None
        try:
            spec = rebuilt(resolve(listed, shared_flags, alone=False))
        except BundleError:
            if not _is_damaged(listed.source):
                raise
            spec = replace(_split({**shared_flags, **listed.own_flags})[0], path=Path(listed.source))
        # Settled now, since the bundle may be replaced by one of another name.
        name = spec.alias or _name_of(spec.path)
        loader = LocalLoader(replace(spec, alias=name), machine)
        try:
            card = loader.card()
        except PrecastError as refusal:
            card, error = Card(name, 0, ()), str(refusal)
        entries.append(entry_of(listed, shared_flags, card=card, loader=loader, error=error))
    if all(entry.error for entry in entries):
        raise SettingsError("\n".join(f"{entry.card.name} cannot be loaded. {entry.error}" for entry in entries))
    return entries


def _split(given: Mapping[str, Any]) -> tuple[ModelSpec, dict[str, Any]]:
    """Part a model's flags into those of serving, in a spec with no path yet, and those of compiling."""
    flags = dict(given)
    del flags["keep_alive"]
    spec = ModelSpec(
        path=Path(),
        sampling=take_sampling(flags),
        settings=take_settings(flags),
        alias=flags.pop("alias"),
        template=flags.pop("chat_template"),
        trust_special_tokens=flags.pop("trust_special_tokens"),
    )
    return spec, flags


def _known_manifest(source: str) -> Manifest | None:
    """Return the manifest of a bundle, or of any that was compiled from a source."""
    if storage.is_bundle(source := cached_names.by_cache_name(source)):
        return Contents(source).manifest
    for entry in cached_names.of_source(source):
        with suppress(BundleError):
            return Contents(entry.path).manifest
    return None


def _suited(shared_flags: Mapping[str, Any], manifest: Manifest) -> dict[str, Any]:
    """Return what applies to one model of the flags that were given to all."""
    flags = dict(shared_flags)
    if flags["max_context"]:
        flags["max_context"] = min(flags["max_context"], manifest.main.limits.context)
    if not manifest.components.decoder:
        flags |= dict.fromkeys(_DECODER_FLAGS) | {"cache_reuse": 0}
    return flags


def _is_damaged(source: str) -> bool:
    try:
        Bundle(Contents(source), chosen_variant())
    except BundleError:
        return storage.is_bundle(source)
    return False


def _name_of(path: Path) -> str:
    try:
        return Contents(path).manifest.name
    except BundleError:
        return path.name.removesuffix(".precast")
