"""What differs when the bundle being built is an encoder's."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

import msgspec
from msgspec.structs import replace

from precast.compiler.build import Build
from precast.compiler.checkpoints.onnx.sources import EncoderSource
from precast.compiler.codegen.processes import LibraryJob
from precast.compiler.progress import Progress
from precast.compiler.sources import Source
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import (
    ABI_VERSION,
    FORMAT_VERSION,
    File,
    KVType,
    Library,
    Limits,
    Manifest,
    Probe,
    Target,
    Text,
)
from precast.runtime.bundle.pooling import ENCODER, GRAPH
from precast.runtime.bundle.writing import write_file
from precast.runtime.errors import CompileError, GenerationError


class EncoderBuild(Build):
    def __init__(
        self, source: EncoderSource, folder: Path, kv_dtype: KVType | None, target: str, progress: Progress
    ) -> None:
        if kv_dtype is not None:
            raise CompileError(f"{source.name} is an encoder, which has no KV cache. Leave out --kv-dtype.")
        progress.say(f"Compiling {source.name}: an encoder, {source.quantization} weights, target {target}")
        from precast.compiler.targets import TARGETS, resolve_target
        from precast.runtime.device.cpu import runtime_version

        spec = resolve_target(target)
        if spec.device != "cpu":
            raise CompileError(
                f"{source.name} is an encoder, and encoders have no GPU kernels. "
                f"Give --target one of native, {', '.join(TARGETS)}."
            )
        self._aim_at(spec)
        self._source, self._folder, self._progress = cast(Source, source), folder, progress
        # An encoder's library reads no cache, whatever its job says.
        self._kv_dtype = "f32"
        self._encoder, self._plan = source, source.plan()
        context = self._plan.context
        self._manifest = Manifest(
            format_version=FORMAT_VERSION,
            abi_version=ABI_VERSION,
            tvm_version=runtime_version(),
            name=source.name,
            config=source.config,
            quantization=source.quantization,
            vocab_size=self._plan.vocab_size,
            hidden_size=self._plan.width,
            target=self._target,
            limits=Limits(context=context, step_tokens=context, step_sequences=1, head_rows=0, top_k=0),
            cache_groups=(),
            text=Text((), {}, {}),
            tensors=self._plan.tensors,
            files={},
        )

    def _job(self, target: Target, library: Library, dump_ir: Path | None) -> LibraryJob:
        return replace(super()._job(target, library, dump_ir), encoder=(self._plan.graph, self._plan.context))

    def _write_data(self) -> dict[str, File]:
        own = {GRAPH: self._plan.graph, ENCODER: msgspec.json.encode(self._plan.encoder) + b"\n"}
        return {name: write_file(self._folder / name, [data]) for name, data in own.items()} | super()._write_data()

    def _encode(self) -> Iterator[memoryview]:
        return self._encoder.encode(self._manifest.tensors)

    def _record_probe(self, manifest: Manifest) -> Probe:
        from precast.runtime.engine.embedder import Embedder
        from precast.runtime.engine.self_test import PROMPT

        embedder = Embedder(Bundle(Contents(self._folder)))
        tokens = [token % manifest.vocab_size for token in embedder.tokenize(PROMPT)[: embedder.context]]
        try:
            return Probe(tuple(tokens), tuple(embedder.embed(tokens).tolist()))
        except GenerationError:
            raise CompileError(
                f"{manifest.name} gives values that are not finite on a short text. Check its weights for NaN and "
                "infinity, and max_position_embeddings in its config.json."
            ) from None
