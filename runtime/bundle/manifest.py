"""The description of a bundle, which the compiler writes and the runtime reads."""

import hashlib
import json
from typing import Any, Literal

import msgspec
from msgspec import Struct

from precast.runtime.bundle.images import ImageEncoder
from precast.runtime.errors import RequestError

FORMAT_VERSION = 2
"""Covers the manifest and the packing of the weights."""

ABI_VERSION = 2
"""Covers the functions that a library exports and the layout of a cache page."""

Quantization = Literal["none", "q8", "q4"]
KVType = Literal["f16", "bf16", "f32", "q8", "q12"]
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""By the names of sentence-transformers."""

MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
GRAPH = "graph.onnx"
ADAPTERS = "adapters.bin"

ON_CPU = "cpu_"
"""Begins the name of an input that is another one's copy in the CPU's memory, for a step that runs on both."""

ADAPTER_UNIT = 64
"""Bytes. Places and sizes in the adapters' file are counted in these."""

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "typical_p", *_PENALTIES)

CHECKSUM_FIELDS = {
    1: ("config", "vocab_size", "hidden_size", "target", "limits", "cache_groups", "tensors"),
    2: ("config", "target", "components", "tensors"),
}
"""By format, what the libraries were built for. Kernels check nothing, so a changed value here could crash them."""


class File(Struct, frozen=True):
    size: int
    sha256: str


class Library(Struct, frozen=True):
    """Machine code for one instruction set. `features` are spelled as in `processor.features`."""

    variant: str
    file: str
    features: tuple[str, ...]


class Target(Struct, frozen=True, omit_defaults=True):
    """Where the libraries run. They are listed fastest first."""

    name: str
    system: str
    architecture: str
    libraries: tuple[Library, ...]
    device: Literal["cpu", "cuda", "metal"] = "cpu"
    gpu_architectures: tuple[int, ...] = ()
    """What a CUDA library holds machine code for, such as 90 for sm_90."""


class TensorFormat(Struct, frozen=True, omit_defaults=True):
    """How a tensor's values are stored. Only the `int` encoding uses the other fields."""

    encoding: Literal["f32", "f16", "bf16", "int"]
    bits: int = 0
    group_size: int = 0
    minimum: bool = False
    row_factors: bool = False
    factor_columns: int = 0
    """Where factors cover this many columns rather than a whole row."""
    levels: Literal["nibble", "e8m0", "e4m3"] | None = None
    """The type of scales and minimums, where it is neither f16 nor a byte's worth of factors."""
    codebook: str | None = None
    """What the codes index, where they are not the weights' own steps."""


class Tensor(Struct, frozen=True, omit_defaults=True):
    """One entry of the weights file, where it is `size` plain bytes, a multiple of 64."""

    name: str
    shape: tuple[int, ...]
    format: TensorFormat
    size: int
    on_disk: bool = False
    """Whether it is a table so large, and so sparsely read, that the CPU fetches only the rows that are needed."""
    for_images: bool = False
    """Whether it is one of the image encoder's, which come last and are not read until an image is."""
    layer: int | None = None
    """In a GPU's decoder, the layer with which a `Split` moves it. The head's have none."""
    rotation: str | None = None
    """For a matrix that takes rotated inputs, the vector by which they are multiplied first."""

    @property
    def resident(self) -> bool:
        return not (self.on_disk or self.for_images)


class CacheGroup(Struct, frozen=True, omit_defaults=True):
    """Layers that share a pool. A page holds `page_tokens` positions of every one of them.

    A `latent` group is paged as a `full` one is, but holds one compressed vector where that holds keys and values.
    The pool of a `recurrent` group has slots for pages: `page_bytes` hold the state of one sequence in all its layers,
    whatever its length.
    """

    kind: Literal["full", "window", "latent", "recurrent"]
    layers: int
    dtype: KVType
    page_tokens: int
    page_bytes: int
    can_shift: bool
    window: int | None = None
    """For the kind `window`: the positions that a token reads, its own included. Earlier pages may be freed."""
    owners: tuple[int, ...] = ()
    """On a GPU, the number of each of its layers in the model."""


class Split(Struct, frozen=True, omit_defaults=True):
    """What a GPU's decoder leaves to the CPU."""

    cpu_layers: int = 0
    """The first so many, with their caches, and the embedding unless the head shares it."""
    cpu_experts: bool = False

    @classmethod
    def asked(cls, layers: int, gpu_layers: int | None, cpu_experts: bool) -> "Split":
        return cls(0 if gpu_layers is None else max(layers - gpu_layers, 0), bool(cpu_experts))

    def leaves(self, name: str, layer: int | None, on_disk: bool) -> bool:
        """Tell whether a weight stays on the CPU, as one that is `on_disk` does in any split."""
        return layer is not None and (on_disk or layer < self.cpu_layers or (self.cpu_experts and ".experts." in name))

    def layers_left(self, group: CacheGroup) -> int:
        """Count a group's layers that are on the CPU. In the split that was compiled, they are all or none."""
        return sum(owner < self.cpu_layers for owner in group.owners)

    def flags(self, layers: int) -> str:
        flags = [f"--gpu-layers {layers - self.cpu_layers}"] * bool(self.cpu_layers)
        return " ".join(flags + ["--cpu-experts"] * self.cpu_experts)


class Limits(Struct, frozen=True):
    """Upper bounds that the libraries were planned for. Settings can only lower them."""

    context: int
    step_tokens: int
    step_sequences: int
    head_rows: int
    top_k: int


class Text(Struct, frozen=True, omit_defaults=True):
    """What a checkpoint says about generating, beside its tokenizer and chat template."""

    stop_tokens: tuple[int, ...]
    special_tokens: dict[str, str]
    """Variables of the chat template, such as `bos_token`."""
    sampling_defaults: dict[str, int | float]
    """Fields of `Sampling` that the model's authors chose."""
    suppress_tokens: tuple[int, ...] = ()
    """Ids that are not picked, unless a constraint allows no other."""


class Probe(Struct, frozen=True):
    """A short prompt, and the logprob of each of its tokens but the first on the machine that compiled it."""

    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]


class Component(Struct, frozen=True, kw_only=True):
    """One network of a bundle, and the functions that its libraries export for it."""

    vocab_size: int
    """Rows of its embedding table, which may outnumber the tokenizer's tokens."""
    hidden_size: int
    limits: Limits
    functions: dict[str, tuple[str, ...]]
    """The names of each function's inputs, in order. One that reads weights takes them all as a last argument."""
    cache_groups: tuple[CacheGroup, ...] = ()

    @property
    def kv_dtype(self) -> KVType | None:
        return self.cache_groups[0].dtype if self.cache_groups else None


class Adapter(Struct, frozen=True, omit_defaults=True):
    """A LoRA adapter that a request may choose. Its factors lie in the adapters' file."""

    name: str
    rank: int
    """The largest among its matrices."""
    start: int
    size: int
    """Both count `ADAPTER_UNIT`."""
    chat_template: str | None = None
    """The one that it was trained with, if that is not the model's."""

    def describe(self) -> str:
        return f"{self.name} (rank {self.rank})"


class Decoder(Component, frozen=True, kw_only=True):
    """A network that generates text."""

    chosen_experts: int = 0
    """How many matrices a token reads of a tensor that has one for each expert."""
    adapters: tuple[Adapter, ...] = ()
    layers: int = 0
    split: Split = Split()
    workspace_bytes: int = 0
    """What the bundle's functions work in on a GPU."""


class EncoderText(Struct, frozen=True, omit_defaults=True):
    """What a checkpoint says about making an encoder's input of a text."""

    prompts: dict[str, str] = {}
    pools_prompt: bool = True
    max_tokens: int | None = None
    """Where its authors cut an input, if that is short of the context."""
    cuts_start: bool = False
    chat: bool = False
    """Whether texts go through the chat template."""
    chat_variables: dict[str, Any] = {}


class TextEncoder(Component, frozen=True, kw_only=True):
    """A network that gives one vector for a text, or one score for a pair."""

    pooling: tuple[Pooling, ...]
    """The parts of a vector, in order. There are none where an ONNX graph pools by itself."""
    normalize: bool
    lowercase: bool
    output_size: int | None = None
    """Where layers follow the pooling."""
    scores: bool = False
    token_types: int = 0
    text: EncoderText = EncoderText()

    @property
    def dimensions(self) -> int:
        return self.output_size or self.hidden_size * max(len(self.pooling), 1)

    def describe(self) -> str:
        pooling = f"{' and '.join(self.pooling)} pooling" if self.pooling else "pooled by the graph"
        if self.scores:
            return f"one for a query and a document, {pooling}"
        return f"{self.dimensions} dimensions, {pooling}, {'unit length' if self.normalize else 'not normalized'}"


class Components(Struct, frozen=True, omit_defaults=True):
    decoder: Decoder | None = None
    text_encoder: TextEncoder | None = None
    image_encoder: ImageEncoder | None = None
    """Beside a decoder."""

    def __post_init__(self) -> None:
        if (self.decoder is None) == (self.text_encoder is None):
            raise ValueError("Expected either a decoder or a text encoder")

    @property
    def main_name(self) -> str:
        """The name of the component that reads tokens."""
        return "decoder" if self.decoder else "text_encoder"

    @property
    def main(self) -> Component:
        component: Component = getattr(self, self.main_name)
        return component


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int
    abi_version: int
    tvm_version: str
    name: str
    config: dict[str, Any]
    quantization: str
    target: Target
    components: Components
    text: Text
    tensors: tuple[Tensor, ...]
    """In the order in which the libraries take them."""
    files: dict[str, File]
    probe: Probe | None = None

    @property
    def main(self) -> Component:
        """The component that reads tokens."""
        return self.components.main

    @property
    def decoder(self) -> Decoder:
        """The decoder, or a `RequestError` for whoever wanted text of a bundle that has none."""
        if self.components.decoder is None:
            route, method = ("rerank", "rerank") if self.text_encoder.scores else ("embeddings", "embed")
            raise RequestError(
                f"{self.name} is an encoder, and generates no text. "
                f"Use `precast serve` and its route /v1/{route}, or `Model.{method}` in Python.",
                "model",
            )
        return self.components.decoder

    @property
    def text_encoder(self) -> TextEncoder:
        """The text encoder, or a `RequestError` for whoever wanted embeddings of a bundle that has none."""
        if self.components.text_encoder is None:
            raise RequestError(f"{self.name} generates text, and gives no embeddings. Use an encoder.", "model")
        return self.components.text_encoder

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        return self.components.decoder.adapters if self.components.decoder else ()

    def adapter(self, name: object) -> Adapter:
        """Return the adapter of a name, or raise `RequestError`."""
        for adapter in self.adapters:
            if adapter.name == name:
                return adapter
        names = ", ".join(adapter.name for adapter in self.adapters)
        remedy = f"Choose one of {names}" if names else "Give it some with --adapter, or `adapters` in Python"
        raise RequestError(f"{self.name} has no adapter named {name!r:.80}. {remedy}.", "adapter")

    @property
    def resident_bytes(self) -> int:
        """The size of the weights that the device must hold. A GPU needs room for an image encoder's at once."""
        on_cpu = self.target.device == "cpu"
        held = sum(each.size for each in self.tensors if (each.resident if on_cpu else not self.left_on_cpu(each)))
        return held + ADAPTER_UNIT * sum(adapter.size for adapter in self.adapters)

    @property
    def host_bytes(self) -> int:
        """The size of the weights that a split needs in the CPU's memory."""
        return sum(tensor.size for tensor in self.tensors if tensor.resident and self.left_on_cpu(tensor))

    def left_on_cpu(self, tensor: Tensor) -> bool:
        decoder = self.components.decoder
        return decoder is not None and decoder.split.leaves(tensor.name, tensor.layer, tensor.on_disk)

    def share_read(self, tensor: Tensor) -> float:
        """Return how much of a tensor one token reads. It reads all of a stack that has a matrix for each head."""
        if not tensor.resident:
            return 0.0
        return self.decoder.chosen_experts / tensor.shape[0] if ".experts.*." in tensor.name else 1.0


def encode(manifest: Manifest) -> bytes:
    document = msgspec.json.decode(msgspec.json.encode(manifest))
    return msgspec.json.format(msgspec.json.encode(document | {"checksum": checksum(document)}), indent=1) + b"\n"


def checksum(document: dict[str, Any]) -> str:
    """Taken over the JSON rather than the structs, so that it outlasts fields added to them."""
    compiled = {field: document.get(field) for field in CHECKSUM_FIELDS[document["format_version"]]}
    return hashlib.sha256(json.dumps(compiled, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
