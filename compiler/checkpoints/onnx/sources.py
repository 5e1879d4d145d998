"""Where a new encoder bundle's graph and weights come from: an ONNX model, or a bundle that already has them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from precast.compiler.checkpoints.base import Checkpoint
from precast.compiler.checkpoints.encoders import EncoderRepository
from precast.compiler.options import DEFAULT_ENCODER_QUANT
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import TOKENIZER, Quantization, Tensor
from precast.runtime.bundle.pooling import GRAPH, Encoder
from precast.runtime.errors import BundleError

if TYPE_CHECKING:
    from precast.compiler.checkpoints.onnx.graph import EncoderGraph


@dataclass(frozen=True, kw_only=True)
class Plan:
    graph: bytes
    encoder: Encoder
    context: int
    width: int
    vocab_size: int
    tensors: tuple[Tensor, ...]


class OnnxSource:
    target = "native"
    is_slow = False
    activity = "Encoding the weights"
    chat_template = None
    _graph: "EncoderGraph"

    def __init__(self, repository: EncoderRepository, quant: Quantization | None) -> None:
        repository.refuse_decoder_config()
        self._repository = repository
        self.name, self.config = repository.repository.name, repository.config
        self.quantization = quant or DEFAULT_ENCODER_QUANT
        self.tokenizer_json = repository.tokenizer_json()

    def plan(self) -> Plan:
        from precast.compiler.checkpoints.onnx.graph import EncoderGraph
        from precast.compiler.weights.tensors import plan_tensor
        from precast.runtime.chat.tokenizer import Tokenizer

        try:
            tokens = Tokenizer(self.tokenizer_json).size
        except BundleError as error:
            self._repository.refuse(f"cannot be compiled. {error}")
        self._graph = graph = EncoderGraph(self._repository)
        # A tokenizer may have been given more tokens than its model has rows.
        rows = max((weight.shape[0] for weight in graph.weights if weight.role == "vocabulary"), default=tokens)
        return Plan(
            graph=graph.skeleton,
            encoder=graph.encoder,
            context=graph.context,
            width=graph.width,
            vocab_size=min(tokens, rows),
            tensors=tuple(plan_tensor(weight, cast(Checkpoint, graph), self.quantization) for weight in graph.weights),
        )

    def encode(self, tensors: Sequence[Tensor]) -> Iterator[memoryview]:
        from precast.compiler.weights.tensors import encode_tensor

        for tensor in tensors:
            yield from (piece.ravel().data for piece in encode_tensor(cast(Checkpoint, self._graph), tensor))


class EncoderBundleSource:
    is_slow = False
    activity = "Copying the weights"
    chat_template = None

    def __init__(self, contents: Contents, encoder: Encoder) -> None:
        # New hashes would otherwise vouch for damaged weights. The old libraries do not matter.
        manifest = contents.manifest
        contents.verify(manifest.files.keys() - {library.file for library in manifest.target.libraries})
        self._contents, self._encoder = contents, encoder
        self.name, self.config, self.quantization = manifest.name, manifest.config, manifest.quantization
        self.tokenizer_json = contents.text(TOKENIZER)
        self.target = manifest.target.name

    def plan(self) -> Plan:
        manifest = self._contents.manifest
        return Plan(
            graph=bytes(self._contents.files[GRAPH]),
            encoder=self._encoder,
            context=manifest.limits.context,
            width=manifest.hidden_size,
            vocab_size=manifest.vocab_size,
            tensors=manifest.tensors,
        )

    def encode(self, tensors: Sequence[Tensor]) -> Iterator[memoryview]:
        data = self._contents.tensor_bytes()
        for tensor in tensors:
            yield data[: tensor.size]
            data = data[tensor.size :]


EncoderSource = OnnxSource | EncoderBundleSource
