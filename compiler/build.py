"""A whole compile: from a source to a bundle that has run once."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from precast.compiler.checkpoints.lora import Adapter, open_adapters
from precast.compiler.disk import CODE_BYTES, require_room, require_temporary_room
from precast.compiler.networks import DecoderNetwork
from precast.compiler.options import read_size, require_choices, require_split
from precast.compiler.processes import LibraryJob, spec_for, start_jobs
from precast.compiler.progress import Progress
from precast.compiler.sources import Source, open_source
from precast.models.config import ConfigError
from precast.runtime.bundle import storage
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import Contents, weights_header
from precast.runtime.bundle.hub_urls import read_hub_url
from precast.runtime.bundle.manifest import (
    ABI_VERSION,
    ADAPTERS,
    CHAT_TEMPLATE,
    FORMAT_VERSION,
    MANIFEST,
    TOKENIZER,
    WEIGHTS,
    File,
    KVType,
    Library,
    Manifest,
    Probe,
    Quantization,
    Target,
    encode,
)
from precast.runtime.bundle.writing import describe_os_error, publish, require_replaceable, staging_folder, write_file
from precast.runtime.engine.components import record_probe
from precast.runtime.errors import CompileError
from precast.runtime.host import processor
from precast.runtime.host.tvm_runtime import runtime_version

if TYPE_CHECKING:
    from precast.compiler.targets import TargetSpec


def compile(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    quant: Quantization | None = None,
    max_size: int | str | None = None,
    kv_dtype: KVType | None = None,
    target: str | None = None,
    gpu_layers: int | None = None,
    cpu_experts: bool = False,
    revision: str | None = None,
    calibration: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | None = None,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    long_context: bool = False,
    mmproj: str | os.PathLike[str] | None = None,
    text_only: bool = False,
    dump_ir: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> Path:
    """Compile a Hugging Face id, a folder, a GGUF or ONNX file or a bundle, and return the path of the new bundle.

    `quant` defaults to `q8` (`none` for an encoder), `kv_dtype` to `q12` or `f16` and `target` to `native`, or each to
    what a bundle has. A decoder's `q4` weights are calibrated on built-in text, unless `calibration` is a text file
    or "none". An `output` that ends in `.precast` is packed. A failure raises `PrecastError` and leaves `output` as
    it was.

    `max_size` is bytes, or a text such as "700MB". In place of `quant`, it gives the most accurate weights that fit.

    `lora` is a PEFT adapter to merge into the weights. `adapters` are kept beside them by name, for requests to choose
    among, and are added to any that a bundle has. `long_context` chooses the long factors of a LongRoPE model.
    `mmproj` is the vision tower of a GGUF model, where that is not found beside it. `text_only` leaves any tower out.

    For a GPU, `gpu_layers` leaves all but so many layers on the CPU, and `cpu_experts` leaves every expert there. With
    neither, a bundle keeps the split that it has.
    """
    require_choices(quant, kv_dtype)
    source, revision = read_hub_url(source, revision)
    output, report, start = Path(output), Progress(progress), time.monotonic()
    dump_ir = None if dump_ir is None else Path(dump_ir)
    packed = output.suffix == ".precast" or (output.is_file() and storage.is_bundle(output))
    try:
        require_replaceable(output, packed)
        if dump_ir and dump_ir.resolve().is_relative_to(output.resolve()):
            raise CompileError(f"--dump-ir is inside {output}, which is replaced whole. Choose a folder outside it.")
        named = open_adapters(adapters or {}, report)
        choices = lora, long_context, mmproj, text_only, read_size(max_size)
        opened = open_source(source, quant, revision, calibration, report, *choices)
        target = target or opened.target
        if gpu_layers is not None or cpu_experts:
            require_split(target, gpu_layers)
            opened.split(gpu_layers, cpu_experts)
        with staging_folder(output) as staging:
            staged = staging / "bundle"
            build = Build(opened, staged, kv_dtype, target, report, named)
            build.require_space(output, copies=2 if packed else 1)
            build.run(dump_ir)
            if packed:
                write_file(staging / "packed", storage.archive_pieces(Contents(staged).files))
            publish(staging / "packed" if packed else staged, output)
    except OSError as error:
        raise CompileError(describe_os_error(error, output)) from None
    report.say(f"Compiled {opened.name} in {time.monotonic() - start:.0f} s")
    return output


class Build:
    """Fills one folder. Everything that can be refused quickly is, before any weight is downloaded."""

    def __init__(
        self,
        source: Source,
        folder: Path,
        kv_dtype: KVType | None,
        target: str,
        progress: Progress,
        adapters: Mapping[str, Adapter],
    ) -> None:
        progress.say(f"Compiling {source.name}: {source.quantization} weights, target {target}")
        self._source, self._folder, self._progress = source, folder, progress
        if adapters and not isinstance(source.network, DecoderNetwork):
            raise CompileError(f"{source.name} is an encoder. Leave out --adapter, which is for models that generate.")
        self._aim_at(target)
        try:
            source.choose_cache(kv_dtype, self._target.device)
            components = source.network.describe(self._target.device)
        except (ConfigError, CompileError) as error:
            raise CompileError(f"Cannot compile {source.name}. {error}") from None
        for note in source.network.notes():
            progress.say(note)
        tensors = source.plan()
        if not components.image_encoder and any(tensor.for_images for tensor in tensors):
            components = source.network.describe(self._target.device)
        self._network = source.network
        if isinstance(self._network, DecoderNetwork):
            tensors = self._network.with_layers(tensors, self._target.device)
        stop_tokens, suppressed = (
            tuple(token for token in tokens if token < components.main.vocab_size)
            for tokens in (source.text.stop_tokens, source.text.suppress_tokens)
        )
        self._manifest = Manifest(
            format_version=FORMAT_VERSION,
            abi_version=ABI_VERSION,
            tvm_version=runtime_version(),
            name=source.name,
            config=source.config,
            quantization=source.quantization,
            target=self._target,
            components=components,
            text=replace(source.text, stop_tokens=stop_tokens, suppress_tokens=suppressed),
            tensors=tensors,
            files={},
        )
        self._adapters: list[bytes | memoryview] = []
        self._shared_weights: Path | None = None
        """A file to link to, so that a set of adapters or a GPU's code costs the disk no second copy of the weights."""
        weights = source.contents and source.contents.path / WEIGHTS
        # --text-only may have left some tensors out.
        whole = source.contents and len(source.contents.manifest.tensors) == len(tensors)
        if (adapters or self._target.device != "cpu") and weights and whole and weights.is_file():
            self._shared_weights = weights if weights.stat().st_dev == folder.parent.stat().st_dev else None
        if adapters or (source.contents and source.contents.manifest.adapters):
            self._add_adapters(adapters)

    def _add_adapters(self, adapters: Mapping[str, Adapter]) -> None:
        from precast.compiler.weights.adapters import Base, Pool, held_adapters, pack_adapters

        source, tensors, network = self._source, self._manifest.tensors, self._network
        assert isinstance(network, DecoderNetwork)
        packed = {each.description.name: each for each in held_adapters(source.contents)} if source.contents else {}
        base = Base(source.name, network.define(), tensors, source.tokenizer_json, source.chat_template, source.text)
        for each, notes in pack_adapters(adapters, base):
            packed[each.description.name] = each
            for note in notes:
                self._progress.warn(note)
        pool = Pool(list(packed.values()), tensors)
        self._network, self._adapters = replace(network, adapted=pool.matrices), pool.pieces
        components = self._network.describe(self._target.device)
        assert components.decoder
        decoder = replace(components.decoder, adapters=pool.adapters)
        self._manifest = replace(self._manifest, components=replace(components, decoder=decoder))

    def require_space(self, output: Path, copies: int) -> None:
        weights = sum(tensor.size for tensor in self._manifest.tensors)
        data = weights + sum(map(len, self._adapters)) + len(self._source.tokenizer_json)
        shared = weights if self._shared_weights else 0
        require_room(output, self._folder.parent, copies * data - shared + CODE_BYTES)
        require_temporary_room(CODE_BYTES)

    def run(self, dump_ir: Path | None) -> None:
        self._folder.mkdir()
        jobs = [self._job(self._target, library, dump_ir) for library in self._target.libraries]
        # A bundle for another machine gets a library for this one too, just long enough to record the probe.
        borrowed = () if self._host is self._target else self._host.libraries[:1]
        jobs += [self._job(self._host, library, None) for library in borrowed]
        with start_jobs(jobs, busy=self._source.is_slow) as finish_jobs:
            files = self._write_data()
            self._progress.say(f"Building code for {', '.join(job.variant for job in jobs)}")
            finish_jobs()
        if self._target.device != "cpu":
            workspace_bytes, components = jobs[0].take_workspace_bytes(), self._manifest.components
            decoder = components.decoder and replace(components.decoder, workspace_bytes=workspace_bytes)
            self._manifest = replace(self._manifest, components=replace(components, decoder=decoder))

        self._write_manifest(self._for_this_machine(borrowed) if borrowed else self._manifest, files, None)
        probe = record_probe(bundle := Bundle(Contents(self._folder)))
        self._source.judge(bundle)
        for library in borrowed:
            (self._folder / library.file).unlink()
        self._write_manifest(self._manifest, files, probe)

    def _for_this_machine(self, libraries: tuple[Library, ...]) -> Manifest:
        manifest = replace(self._manifest, target=replace(self._host, libraries=libraries))
        if self._target.device == "cpu":
            return manifest
        components = self._network.describe("cpu")
        decoder = components.decoder and replace(components.decoder, adapters=manifest.adapters)
        return replace(manifest, components=replace(components, decoder=decoder))

    def _aim_at(self, target: str) -> None:
        """Find the tools for a target, and for this machine too if it cannot run the result."""
        self._target = self._host = _describe(spec_for(self._source.network, require_tools(target)))
        if not _runnable(self._target):
            self._host = _describe(require_tools("native"))

    def _job(self, target: Target, library: Library, dump_ir: Path | None) -> LibraryJob:
        if dump_ir:
            dump_ir = dump_ir / library.variant if len(target.libraries) > 1 else dump_ir
            dump_ir.mkdir(parents=True, exist_ok=True)
        return LibraryJob(
            network=self._network,
            tensors=self._manifest.tensors,
            target=target.name,
            variant=library.variant,
            output=str(self._folder / library.file),
            dump_ir=str(dump_ir) if dump_ir else None,
        )

    def _write_data(self) -> dict[str, File]:
        texts = {TOKENIZER: self._source.tokenizer_json, CHAT_TEMPLATE: self._source.chat_template}
        data = self._network.files() | {name: text.encode() for name, text in texts.items() if text}
        files = {name: write_file(self._folder / name, [content]) for name, content in data.items()}
        if self._adapters:
            files[ADAPTERS] = write_file(self._folder / ADAPTERS, self._adapters)
        return files | {WEIGHTS: self._write_weights()}

    def _write_weights(self) -> File:
        path = self._folder / WEIGHTS
        if self._shared_weights and (contents := self._source.contents):
            # Some file systems have no hard links, and the bundle may have been replaced since it was verified.
            with suppress(OSError):
                path.hardlink_to(self._shared_weights.resolve())
                if (contents.path / MANIFEST).read_bytes() == contents.files[MANIFEST]:
                    return contents.manifest.files[WEIGHTS]
            path.unlink(missing_ok=True)
        return write_file(path, self._weights())

    def _weights(self) -> Iterator[bytes | memoryview]:
        tensors = self._manifest.tensors
        yield weights_header(tensors)
        with self._progress.bar(self._source.activity, sum(tensor.size for tensor in tensors)) as advance:
            for piece in self._source.encode(tensors):
                yield piece
                advance(piece.nbytes)

    def _write_manifest(self, manifest: Manifest, data: dict[str, File], probe: Probe | None) -> None:
        libraries = [self._folder / library.file for library in manifest.target.libraries]
        # Written again so that they reach the disk before the rename does, as the other files have.
        files = {path.name: write_file(path, [path.read_bytes()]) for path in libraries} | data
        write_file(self._folder / MANIFEST, [encode(replace(manifest, files=files, probe=probe))])


def require_tools(target: str) -> "TargetSpec":
    """Return a target, or refuse it if this machine lacks what builds for it."""
    # These take seconds to import, which a mistyped name should not wait for.
    from precast.compiler.codegen.link import find_linker
    from precast.compiler.codegen.nvcc import require_nvcc
    from precast.compiler.targets import resolve_target

    spec = resolve_target(target)
    find_linker(spec)
    if spec.device == "cuda":
        require_nvcc(spec.gpu_architectures)
    return spec


def _describe(target: "TargetSpec") -> Target:
    libraries = tuple(
        Library(variant.name, f"{target.system}-{variant.name}{target.library_suffix}", tuple(variant.features))
        for variant in target.variants
    )
    return Target(target.name, target.system, target.architecture, libraries, target.device, target.gpu_architectures)


def _runnable(target: Target) -> bool:
    if target.device != "cpu":
        return False
    return (target.system, target.architecture) == (processor.system(), processor.architecture()) and any(
        processor.features().issuperset(library.features) for library in target.libraries
    )
