"""Where a new bundle's network and weights come from: a checkpoint, an ONNX model, or a bundle that has them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from precast.compiler.checkpoints import is_gguf, open_checkpoint
from precast.compiler.checkpoints.base import Checkpoint, Tensors, with_fields
from precast.compiler.checkpoints.encoders import EncoderCheckpoint, EncoderRepository
from precast.compiler.checkpoints.lora import Adapter, MergedCheckpoint
from precast.compiler.checkpoints.quantized.schemes import Scheme
from precast.compiler.checkpoints.towers import SavedTower
from precast.compiler.checkpoints.transformers import TransformersCheckpoint
from precast.compiler.networks import DecoderNetwork, EncoderNetwork, Network, OnnxNetwork, network_of
from precast.compiler.options import (
    DEFAULT_KV_DTYPE,
    DEFAULT_QUANT,
    Calibration,
    choose_calibration,
    require_cache_type,
)
from precast.compiler.progress import Progress
from precast.models.config import IMAGES, LONG_CONTEXT, ConfigError
from precast.models.recipe import RECIPE
from precast.runtime.bundle import storage
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import TOKENIZER, KVType, Quantization, Tensor, Text
from precast.runtime.errors import BundleError, CompileError

if TYPE_CHECKING:
    from precast.compiler.checkpoints.gguf.checkpoint import GGUFCheckpoint
    from precast.compiler.weights.quantization.encode import Bytes
    from precast.models.ops import Weight

COPY_BYTES = 1 << 24


class Source(ABC):
    name: str
    config: dict[str, Any]
    network: Network
    quantization: str
    tokenizer_json: str
    text = Text((), {}, {})
    chat_template: str | None = None
    target = "native"
    """The default."""
    activity = "Encoding the weights"
    is_slow = False
    contents: Contents | None = None
    """The bundle that it is, if it is one."""

    def split(self, gpu_layers: int | None, cpu_experts: bool) -> None:
        try:
            if not isinstance(self.network, DecoderNetwork):
                raise CompileError("An encoder runs on one device. Leave out --gpu-layers and --cpu-experts.")
            self.network = self.network.with_split(gpu_layers, cpu_experts)
        except (ConfigError, CompileError) as error:
            raise CompileError(f"Cannot compile {self.name}. {error}") from None

    def choose_cache(self, kv_dtype: KVType | None, device: str) -> None:
        require_cache_type(kv_dtype, device != "cpu")
        if not kv_dtype and isinstance(self.network, DecoderNetwork):
            kv_dtype = self._usual_cache(self.network, device)
        if kv_dtype:
            self.network = self.network.with_cache(kv_dtype)

    def _usual_cache(self, network: DecoderNetwork, device: str) -> KVType:
        """q12 is faster, and its error is lost in that of quantized weights. Latent attention gains nothing by it."""
        if device != "cpu" or self.quantization == "none":
            return DEFAULT_KV_DTYPE
        return (
            DEFAULT_KV_DTYPE if any(getattr(each.contents, "latent", 0) for each in network.define().groups) else "q12"
        )

    @abstractmethod
    def plan(self) -> tuple[Tensor, ...]:
        """Choose each tensor's format. This may download the weights, which may correct `config` and `network`."""

    @abstractmethod
    def encode(self, tensors: Sequence[Tensor]) -> Iterator[memoryview]:
        """Yield pieces that, one after another, are the planned tensors."""

    def judge(self, bundle: Bundle) -> None:  # noqa: B027
        """Say how accurate the new bundle is, where that cannot be known beforehand."""


@dataclass(frozen=True)
class Sight:
    """How to find a checkpoint's vision tower, and what to do with it."""

    find: Callable[[], SavedTower | None]
    quant: Quantization | None
    required: bool
    """Whether a tower that cannot be compiled fails the compile. Otherwise the bundle reads only text."""


class CheckpointSource(Source):
    network: DecoderNetwork
    sight: Sight | None = None

    def __init__(
        self, checkpoint: Checkpoint, quant: Quantization, calibration: Calibration, progress: Progress
    ) -> None:
        self._progress = progress
        self._checkpoint, self._quant, self._calibration = checkpoint, quant, calibration
        self._tokens: list[int] | None = None
        self._tower: SavedTower | None = None
        self.name, self.config, self.text = checkpoint.name, checkpoint.config, checkpoint.text
        self.tokenizer_json, self.chat_template = checkpoint.tokenizer_json, checkpoint.chat_template
        self.network, self.quantization = DecoderNetwork(checkpoint.config), quant
        if calibration != "none":
            self.activity, self.is_slow = "Calibrating and encoding the weights", True

    def plan(self) -> tuple[Tensor, ...]:
        from precast.compiler.weights.calibration import calibration_tokens
        from precast.compiler.weights.leftovers import describe_leftovers, has_head_of_its_own
        from precast.compiler.weights.planning import plan_tensors

        checkpoint, warn = self._checkpoint, self._progress.warn
        for note in checkpoint.notes:
            warn(note)
        if self._calibration != "none":
            file = None if self._calibration == "built-in" else self._calibration
            self._tokens = calibration_tokens(self.tokenizer_json, file)
        if has_head_of_its_own(self.network.define(), checkpoint):
            warn("The config has tie_word_embeddings, but the saved lm_head.weight differs. The saved head is used.")
            self.config = with_fields(self.config, {"tie_word_embeddings": False})
            self.network = replace(self.network, config=self.config)
        tensors = plan_tensors(self.network.define(), checkpoint, self._quant)
        tensors += self._plan_tower(self.sight) if self.sight else ()
        tower = (
            self.network.tower() if self._tower and isinstance(self._tower.tensors, TransformersCheckpoint) else None
        )
        for note in describe_leftovers(self.config, checkpoint, tower.weights if tower else ()):
            warn(note)
        return tensors

    def _plan_tower(self, sight: Sight) -> tuple[Tensor, ...]:
        from precast.compiler.weights.towers import plan_tower, require_token

        try:
            if (saved := sight.find()) is None:
                return ()
            network = replace(self.network, config=self.config | saved.config)
            tower = network.tower()
            assert tower is not None
            require_token(tower, self.tokenizer_json, network.define().config.vocab_size)
            tensors = plan_tower(tower, saved.tensors, sight.quant)
        except (ConfigError, CompileError) as error:
            if sight.required:
                raise CompileError(f"Cannot compile the vision tower of {self.name}. {error}") from None
            self._progress.warn(f"The vision tower cannot be compiled, so the bundle reads only text. {error}")
            return ()
        if saved.tensors.name != self.name:
            self._progress.say(f"Taking the vision tower from {saved.tensors.name}")
        self._tower, self.config, self.network = saved, network.config, network
        return tensors

    def encode(self, tensors: Sequence[Tensor]) -> Iterator[memoryview]:
        from precast.compiler.weights.towers import encode_tower

        text = _for_text(tensors)
        yield from (piece.ravel().data for piece in self._encode_text(text))
        if self._tower and (tower := self.network.tower()):
            yield from (piece.ravel().data for piece in encode_tower(tower, self._tower.tensors, tensors[len(text) :]))

    def _encode_text(self, tensors: Sequence[Tensor]) -> "Iterator[Bytes]":
        from precast.compiler.weights.planning import encode_tensors

        return encode_tensors(self.network.define(), self._checkpoint, tensors, self._tokens)


class SizedSource(CheckpointSource):
    """The most accurate weights whose file has at most some bytes."""

    def __init__(self, checkpoint: Checkpoint, limit: int, calibration: Calibration, progress: Progress) -> None:
        super().__init__(checkpoint, "q8", calibration, progress)
        self._limit, self.quantization = limit, "fitted"

    def plan(self) -> tuple[Tensor, ...]:
        from precast.compiler.weights.sizing import Sizing

        tensors, model = super().plan(), self.network.define()
        assert self._tokens is not None
        self._sizing = Sizing(model, self._checkpoint, self._tokens, self._calibration == "built-in", self._progress)
        tensors, self.quantization = self._sizing.plan(tensors, self._limit)
        return tensors

    def _encode_text(self, tensors: Sequence[Tensor]) -> "Iterator[Bytes]":
        return self._sizing.encode(tensors)

    def judge(self, bundle: Bundle) -> None:
        self._sizing.judge(bundle)


class QuantizedSource(CheckpointSource):
    """Safetensors with integer or table codes, which are kept. `quant` is for the tensors that are floats."""

    def __init__(
        self, checkpoint: Checkpoint, scheme: Scheme, quant: Quantization, calibration: Calibration, progress: Progress
    ) -> None:
        super().__init__(checkpoint, quant, calibration, progress)
        self.quantization = scheme.name if quant == "none" else f"{scheme.name}+{quant}"

    def plan(self) -> tuple[Tensor, ...]:
        from precast.compiler.weights.conversions import describe_lost_codes
        from precast.compiler.weights.planning import model_weights

        tensors = super().plan()
        for line in describe_lost_codes(self._checkpoint, model_weights(self.network.define()), _for_text(tensors)):
            self._progress.warn(line)
        return tensors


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
        quant = quant or ("none" if file.quantization else DEFAULT_QUANT["decoder"])
        super().__init__(checkpoint, quant, calibration, progress)
        self._file = file
        if self._quant == "none" and file.quantization:
            self.quantization = file.quantization

    def plan(self) -> tuple[Tensor, ...]:
        from precast.compiler.weights.conversions import describe_conversions
        from precast.compiler.weights.planning import model_weights

        tensors = super().plan()
        planned = zip(model_weights(self.network.define()), _for_text(tensors), strict=True)
        for line in describe_conversions(self._file, self._checkpoint, planned, asked=self._quant != "none"):
            self._progress.say(line)
        return tensors


class _Uncalibrated(Source):
    """An encoder's weights, each of which is encoded by itself."""

    _stored: Tensors
    _weights: "list[Weight]"
    _quant: Quantization

    def plan(self) -> tuple[Tensor, ...]:
        from precast.compiler.weights.tensors import plan_tensor

        return tuple(plan_tensor(weight, self._stored, self._quant) for weight in self._weights)

    def encode(self, tensors: Sequence[Tensor]) -> Iterator[memoryview]:
        from precast.compiler.weights.tensors import encode_tensor

        for weight, tensor in zip(self._weights, tensors, strict=True):
            yield from (piece.ravel().data for piece in encode_tensor(weight, self._stored, tensor))


class EncoderSource(_Uncalibrated):
    def __init__(
        self, checkpoint: "EncoderCheckpoint | GGUFCheckpoint", quant: Quantization | None, progress: Progress
    ) -> None:
        from precast.models.ops import Weight

        self._stored = self._checkpoint = checkpoint
        self._quant, self._progress = quant or DEFAULT_QUANT["text_encoder"], progress
        self.name, self.config = checkpoint.name, checkpoint.config
        self.text = Text((), checkpoint.text.special_tokens, {})
        self.tokenizer_json, self.chat_template = checkpoint.tokenizer_json, checkpoint.chat_template
        self.quantization = (self._quant == "none" and checkpoint.quantization) or self._quant
        lowercase = isinstance(checkpoint, EncoderCheckpoint) and checkpoint.lowercases
        self.network = EncoderNetwork(checkpoint.config, checkpoint.encoder_text, lowercase)
        self._weights = self.network.define().parts(Weight)

    def plan(self) -> tuple[Tensor, ...]:
        from precast.compiler.weights.conversions import describe_conversions, describe_lost_codes
        from precast.compiler.weights.leftovers import describe_unknown
        from precast.compiler.weights.views import find_views

        checkpoint, weights, tensors = self._checkpoint, self._weights, super().plan()
        if isinstance(checkpoint, EncoderCheckpoint):
            unused = checkpoint.unused({view.source for weight in weights for view in find_views(weight, checkpoint)})
            notes = [*describe_unknown(unused, checkpoint), *describe_lost_codes(checkpoint, weights, tensors)]
        else:
            planned = zip(weights, tensors, strict=True)
            notes = list(describe_conversions(checkpoint, checkpoint, planned, asked=self._quant != "none"))
        for note in checkpoint.notes + notes:
            self._progress.warn(note)
        return tensors


class OnnxSource(_Uncalibrated):
    def __init__(self, repository: EncoderRepository, quant: Quantization | None) -> None:
        repository.refuse_decoder_config()
        self.name, self.config = repository.repository.name, repository.config
        self.quantization = self._quant = quant or DEFAULT_QUANT["text_encoder"]
        self.tokenizer_json = repository.tokenizer_json()
        from precast.compiler.checkpoints.onnx.graph import EncoderGraph
        from precast.runtime.chat.tokenizer import Tokenizer

        try:
            tokens = Tokenizer(self.tokenizer_json).size
        except BundleError as error:
            repository.refuse(f"cannot be compiled. {error}")
        self._stored = graph = EncoderGraph(repository, tokens)
        self.network, self._weights = OnnxNetwork(graph.skeleton, graph.encoder), graph.weights


class BundleSource(Source):
    activity = "Copying the weights"
    contents: Contents

    def __init__(self, contents: Contents, text_only: bool) -> None:
        # New hashes would otherwise vouch for damaged weights. The old libraries do not matter.
        manifest = contents.manifest
        contents.verify(manifest.files.keys() - {library.file for library in manifest.target.libraries})
        self.contents, self.network = contents, network_of(contents)
        self.name, self.config, self.text = manifest.name, manifest.config, manifest.text
        self.tokenizer_json, self.chat_template = contents.text(TOKENIZER), contents.chat_template()
        self.quantization, self.target = manifest.quantization, manifest.target.name
        self._tensors = _for_text(manifest.tensors) if text_only else manifest.tensors
        if text_only and isinstance(self.network, DecoderNetwork):
            self.config = {name: value for name, value in self.config.items() if name != IMAGES}
            self.network = replace(self.network, config=self.config)

    def _usual_cache(self, network: DecoderNetwork, device: str) -> KVType:
        return DEFAULT_KV_DTYPE if network.kv_dtype == "q12" and device != "cpu" else network.kv_dtype

    def plan(self) -> tuple[Tensor, ...]:
        return self._tensors

    def encode(self, tensors: Sequence[Tensor]) -> Iterator[memoryview]:
        data = self.contents.tensor_bytes()[: sum(tensor.size for tensor in tensors)]
        for start in range(0, len(data), COPY_BYTES):
            yield data[start : start + COPY_BYTES]


def open_source(
    source: str | os.PathLike[str],
    quant: Quantization | None,
    revision: str | None,
    calibration: str | os.PathLike[str] | None,
    progress: Progress,
    lora: str | os.PathLike[str] | None = None,
    long_context: bool = False,
    mmproj: str | os.PathLike[str] | None = None,
    text_only: bool = False,
    max_size: int | None = None,
) -> Source:
    if mmproj is not None and (text_only or not is_gguf(source)):
        raise CompileError("--mmproj gives a GGUF model its vision tower. It goes with no other, nor with --text-only.")
    if mmproj is not None and not Path(mmproj).is_file():
        raise CompileError(f"There is no file named '{mmproj}'. Give --mmproj the one that came with the model.")
    if storage.is_bundle(source):
        contents = Contents(source)
        contents.require_weights(quant, revision, calibration, lora, max_size)
        return _with_context(BundleSource(contents, text_only), long_context)
    chosen = choose_calibration(quant, calibration, max_size is not None)
    adapter = None if lora is None else Adapter(lora, progress)
    checkpoint = open_checkpoint(source, revision, progress)
    if is_encoder(checkpoint):
        if max_size is not None:
            raise CompileError(f"{source} is an encoder. Leave out --max-size, and give --quant q8 or q4 for a size.")
        if isinstance(chosen, Path):
            raise CompileError(f"{source} is an encoder, whose weights are not calibrated. Leave out --calibration.")
        if adapter or long_context or mmproj:
            raise CompileError(f"{source} is an encoder. Leave out --lora, --long-context and --mmproj.")
        if isinstance(checkpoint, EncoderRepository):
            return OnnxSource(checkpoint, quant)
        return EncoderSource(cast("EncoderCheckpoint | GGUFCheckpoint", checkpoint), quant, progress)
    assert not isinstance(checkpoint, EncoderRepository)
    merged = MergedCheckpoint(checkpoint, adapter) if adapter else checkpoint
    opened: CheckpointSource
    find: Callable[[], SavedTower | None]
    if isinstance(checkpoint, TransformersCheckpoint):
        scheme, weights, find = checkpoint.description.scheme, quant or DEFAULT_QUANT["decoder"], checkpoint.tower
        if scheme and scheme.has_codes:
            opened = QuantizedSource(merged, scheme, weights, chosen, progress)
        else:
            opened = CheckpointSource(merged, weights, chosen, progress)
    else:
        file = cast("GGUFCheckpoint", checkpoint)
        opened, find = (
            GGUFSource(merged, file, quant, chosen, progress),
            partial(file.tower, Path(mmproj) if mmproj else None),
        )
    if max_size is not None:
        opened = SizedSource(merged, max_size, chosen, progress)
    # The base model's tower would not be the one that such an adapter was trained with.
    if not text_only and not (adapter and adapter.skipped):
        opened.sight = Sight(find, quant, required=mmproj is not None)
    return _with_context(opened, long_context)


def is_encoder(checkpoint: Checkpoint | EncoderRepository) -> bool:
    return isinstance(checkpoint, EncoderRepository) or RECIPE in checkpoint.config


def _for_text(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(tensor for tensor in tensors if not tensor.for_images)


def _with_context(source: Source, long_context: bool) -> Source:
    """Record the choice in the config, which is all that a family sees and which the bundle keeps."""
    if long_context and isinstance(source.network, DecoderNetwork):
        source.config = source.config | {LONG_CONTEXT: True}
        source.network = replace(source.network, config=source.config)
    return source
