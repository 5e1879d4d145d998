"""The description of a bundle, which the compiler writes and the runtime reads."""

import hashlib
import json
from typing import Any, Literal

import msgspec
from msgspec import Struct

FORMAT_VERSION = 1
"""Covers the manifest and the packing of the weights."""

ABI_VERSION = 1
"""Covers the functions that a library exports and the layout of a cache page."""

Quantization = Literal["none", "q8", "q4"]
KVType = Literal["f16", "bf16", "f32", "q8"]

MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")

COMPILED_FIELDS = ("config", "vocab_size", "hidden_size", "target", "limits", "cache_groups", "tensors")
"""What the libraries were built for. Kernels check nothing, so a changed value here could crash them."""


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


class Tensor(Struct, frozen=True):
    """One entry of the weights file, where it is `size` plain bytes, a multiple of 64."""

    name: str
    shape: tuple[int, ...]
    format: TensorFormat
    size: int


class CacheGroup(Struct, frozen=True, omit_defaults=True):
    """Layers that share a pool. A page holds `page_tokens` positions of every one of them.

    A `latent` group is paged as a `full` one is, but holds one compressed vector where that holds keys and values.
    The pool of a `recurrent` group has slots for pages: `page_bytes` hold the state of one sequence in all its layers,
    whatever its length. A model has at most one such group, listed last.
    """

    kind: Literal["full", "window", "latent", "recurrent"]
    layers: int
    dtype: KVType
    page_tokens: int
    page_bytes: int
    can_shift: bool
    window: int | None = None
    """For the kind `window`: the positions that a token reads, its own included. Earlier pages may be freed."""


class Limits(Struct, frozen=True):
    """Upper bounds that the libraries were planned for. Settings can only lower them."""

    context: int
    step_tokens: int
    step_sequences: int
    head_rows: int
    top_k: int


class Text(Struct, frozen=True):
    """What a checkpoint says about generating, beside its tokenizer and chat template."""

    stop_tokens: tuple[int, ...]
    special_tokens: dict[str, str]
    """Variables of the chat template, such as `bos_token`."""
    sampling_defaults: dict[str, int | float]
    """Fields of `Sampling` that the model's authors chose."""


class Probe(Struct, frozen=True):
    """A short prompt, and the logprob of each of its tokens but the first on the machine that compiled it."""

    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int
    abi_version: int
    tvm_version: str
    name: str
    config: dict[str, Any]
    quantization: str
    vocab_size: int
    """Rows of the output head, which may outnumber the tokenizer's tokens."""
    hidden_size: int
    target: Target
    limits: Limits
    cache_groups: tuple[CacheGroup, ...]
    text: Text
    tensors: tuple[Tensor, ...]
    """In the order in which the libraries take them."""
    files: dict[str, File]
    probe: Probe | None = None
    chosen_experts: int = 0
    """How many matrices a token reads of a tensor that has one for each expert."""

    @property
    def paged_groups(self) -> tuple[CacheGroup, ...]:
        return tuple(group for group in self.cache_groups if group.kind != "recurrent")

    @property
    def state_bytes(self) -> int:
        """Of one sequence in the recurrent layers, or 0 where there are none."""
        return sum(group.page_bytes for group in self.cache_groups if group.kind == "recurrent")

    def share_read(self, tensor: Tensor) -> float:
        """Return how much of a tensor one token reads. It reads all of a stack that has a matrix for each head."""
        return self.chosen_experts / tensor.shape[0] if ".experts.*." in tensor.name else 1.0


def encode(manifest: Manifest) -> bytes:
    document = msgspec.json.decode(msgspec.json.encode(manifest))
    return msgspec.json.format(msgspec.json.encode(document | {"checksum": checksum(document)}), indent=1) + b"\n"


def checksum(document: dict[str, Any]) -> str:
    """Taken over the JSON rather than the structs, so that it outlasts fields added to them."""
    compiled = {field: document.get(field) for field in COMPILED_FIELDS}
    return hashlib.sha256(json.dumps(compiled, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
