"""Where a new bundle's weights come from: a checkpoint, or a bundle that already has them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from precast.compiler.checkpoints import is_gguf, open_checkpoint
from precast.compiler.checkpoints.base import Checkpoint
from precast.compiler.checkpoints.encoders import EncoderRepository
from precast.compiler.checkpoints.lora import Adapter, MergedCheckpoint
from precast.compiler.checkpoints.onnx.sources import EncoderBundleSource, EncoderSource, OnnxSource
from precast.compiler.options import DEFAULT_KV_DTYPE, DEFAULT_QUANT, Calibration, choose_calibration
from precast.compiler.progress import Progress
from precast.models.config import LONG_CONTEXT
from precast.runtime.bundle import storage
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import TOKENIZER, Quantization, Tensor

if TYPE_CHECKING:
    from precast.compiler.checkpoints.gguf.checkpoint import GGUFCheckpoint
    from precast.models.layers import Decoder

COPY_BYTES = 1 << 24


class CheckpointSource:
    kv_dtype = DEFAULT_KV_DTYPE
    target = "native"

    def __init__(self, checkpoint: Checkpoint, quant: Quantization, calibration: Calibration) -> None:
        self._checkpoint = checkpoint
        self._calibration = calibration
        self._tokens: list[int] | None = None
        self.name = checkpoint.name
        self.config = checkpoint.config
        self.text = checkpoint.text
        self.tokenizer_json = checkpoint.tokenizer_json
        self.chat_template = checkpoint.chat_template
        self._quant = quant
        self.quantization: str = quant
        self.is_slow = calibration != "none"
        self.activity = "Calibrating and encoding the weights" if self.is_slow else "Encoding the weights"

    def plan(self, model: "Decoder") -> tuple[Tensor, ...]:
        from precast.compiler.weights.planning import plan_tensors

        if self._calibration != "none":
            from precast.compiler.weights.calibration import calibration_tokens

            file = None if self._calibration == "built-in" else self._calibration
            self._tokens = calibration_tokens(self.tokenizer_json, file)
        return plan_tensors(model, self._checkpoint, self._quant)

    def encode(self, model: "Decoder", tensors: Sequence[Tensor]) -> Iterator[memoryview]:
        from precast.compiler.weights.planning import encode_tensors

        for piece in encode_tensors(model, self._checkpoint, tensors, self._tokens):
            yield piece.ravel().data


class GGUFSource(CheckpointSource):
    """A quantized file keeps its own quantization, and its name for that, unless another is asked for."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        file: "GGUFCheckpoint",
        quant: Quantization | None,
        calibration: Calibration,
        progress: Progress,
    ) -> None:
        """`checkpoint` is the file, with any adapter merged into it."""
        super().__init__(checkpoint, quant or ("none" if file.quantization else DEFAULT_QUANT), calibration)
        self._file, self._progress = file, progress
        if self._quant == "none" and file.quantization:
            self.quantization = file.quantization

    def plan(self, model: "Decoder") -> tuple[Tensor, ...]:
        from precast.compiler.checkpoints.gguf.conversion import describe_conversions
        from precast.compiler.weights.planning import model_weights
        from precast.compiler.weights.views import as_stored

        tensors = super().plan(model)
        stored = as_stored(model_weights(model), tensors, self._checkpoint)
        stored = [tensor for tensor in stored if tensor.name in self._file.tensors]
        for line in describe_conversions(self._file, stored, asked=self._quant != "none"):
            self._progress.say(line)
        return tensors


class BundleSource:
    is_slow = False
    activity = "Copying the weights"

    def __init__(self, contents: Contents) -> None:
        # New hashes would otherwise vouch for damaged weights. The old libraries do not matter.
        manifest = contents.manifest
        contents.verify(manifest.files.keys() - {library.file for library in manifest.target.libraries})
        self._contents = contents
        self.name = manifest.name
        self.config = manifest.config
        self.text = manifest.text
        self.tokenizer_json = contents.text(TOKENIZER)
        self.chat_template = contents.chat_template()
        self.quantization = manifest.quantization
        self.kv_dtype = manifest.cache_groups[0].dtype
        self.target = manifest.target.name

    def plan(self, model: "Decoder") -> tuple[Tensor, ...]:
        return self._contents.manifest.tensors

    def encode(self, model: "Decoder", tensors: Sequence[Tensor]) -> Iterator[memoryview]:
        data = self._contents.tensor_bytes()
        for start in range(0, len(data), COPY_BYTES):
            yield data[start : start + COPY_BYTES]


Source = CheckpointSource | BundleSource


def open_source(
    source: str | os.PathLike[str],
    quant: Quantization | None,
    revision: str | None,
    calibration: str | os.PathLike[str] | None,
    progress: Progress,
    lora: str | os.PathLike[str] | None = None,
    long_context: bool = False,
) -> Source | EncoderSource:
    if storage.is_bundle(source):
        contents = Contents(source)
        contents.require_weights(quant, revision, calibration, lora)
        encoder = contents.encoder()
        return (
            EncoderBundleSource(contents, encoder) if encoder else _with_context(BundleSource(contents), long_context)
        )
    chosen = choose_calibration(quant, calibration)
    adapter = None if lora is None else Adapter(lora, progress)
    checkpoint = open_checkpoint(source, revision, progress)
    if isinstance(checkpoint, EncoderRepository):
        if isinstance(chosen, Path):
            checkpoint.refuse("is an encoder, whose weights are not calibrated. Leave out --calibration.")
        if adapter or long_context:
            checkpoint.refuse("is an encoder. Leave out --lora and --long-context, which are for models that generate.")
        return OnnxSource(checkpoint, quant)
    merged = MergedCheckpoint(checkpoint, adapter) if adapter else checkpoint
    if is_gguf(source):
        return _with_context(
            GGUFSource(merged, cast("GGUFCheckpoint", checkpoint), quant, chosen, progress), long_context
        )
    return _with_context(CheckpointSource(merged, quant or DEFAULT_QUANT, chosen), long_context)


def _with_context(source: Source, long_context: bool) -> Source:
    """Record the choice in the config, which is all that a family sees and which the bundle keeps."""
    if long_context:
        source.config = source.config | {LONG_CONTEXT: True}
    return source
