"""A loaded encoder: a text in, a vector out.

Each input runs alone, at its own length and with no padding, so nothing else can change its vector.
"""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import ALIGNMENT
from precast.runtime.bundle.manifest import Probe
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.engine.pooling import Vector, pool
from precast.runtime.errors import (
    BundleError,
    CompileError,
    GenerationError,
    InputLengthError,
    RequestError,
    SettingsError,
)
from precast.runtime.host.resources import format_bytes, return_freed_memory, usable_cores
from precast.runtime.settings import EngineSettings

Input = str | Sequence[int]

REPLAY_COSINE = 0.995
"""The least that another processor's C library explains, in a quantized model whose graph calls on it."""

_DECODER_FLAGS = ("kv_cache_tokens", "max_batch_tokens", "cache_reuse", "prompt_cache", "draft", "device")


def is_one_input(given: Input | Sequence[Any]) -> bool:
    return isinstance(given, str) or bool(len(given) and isinstance(given[0], int | np.integer))


class Embedder:
    """Calls from several threads take turns, an input at a time, and each uses all of the kernels' threads."""

    def __init__(self, bundle: Bundle, settings: EngineSettings | None = None) -> None:
        from precast.runtime.device.library import NativeLibrary, as_tensor

        manifest, settings = bundle.manifest, settings or EngineSettings()
        self._encoder = encoder = manifest.text_encoder
        if given := [name for name in _DECODER_FLAGS if getattr(settings, name)]:
            flag = f"--{given[0].replace('_', '-')}"
            raise SettingsError(f"{flag} has no use for {manifest.name}, which is an encoder. Leave it out.")
        self.context = settings.max_context or encoder.limits.context
        if self.context > encoder.limits.context:
            raise SettingsError(
                f"--max-context is {self.context}, but {manifest.name} has a context of "
                f"{encoder.limits.context} tokens. Lower it or leave it out."
            )
        self.bundle, self.tokenizer = bundle, Tokenizer(bundle.tokenizer_json)
        self.dimensions = encoder.dimensions
        self._pinned, self._threads = settings.mlock, settings.threads or usable_cores()
        if settings.mlock:
            bundle.lock_weights()
        self.library = NativeLibrary(bundle.library_path(), self._threads)
        self._encode = self.library.function("encode")
        self._weights = tuple(map(as_tensor, bundle.weights()))
        self._lock, self._closed = threading.Lock(), False
        # TVM's own kernels assume aligned inputs, which NumPy does not promise.
        memory = np.empty(self.context + ALIGNMENT // 8, np.int64)
        self._ids = memory[-memory.ctypes.data % ALIGNMENT // 8 :]
        return_freed_memory()

    def describe(self) -> list[str]:
        manifest, threads = self.bundle.manifest, self._threads
        weight_bytes = sum(tensor.size for tensor in manifest.tensors)
        return [
            f"Model    {manifest.name}, {manifest.quantization} weights, context of {self.context:,} tokens",
            f"Vectors  {self._encoder.describe()}",
            f"Kernels  {self.bundle.library.variant} on {threads} thread{'s' * (threads > 1)}",
            f"Memory   {format_bytes(weight_bytes)} of weights{', pinned' * self._pinned}",
        ]

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text.lower() if self._encoder.lowercase else text)

    def prepare_all(self, given: Input | Sequence[Any]) -> Iterator[list[int]]:
        """Yield the ids of one input, or of each in a list, or raise `RequestError`."""
        if is_one_input(given):
            yield self._prepare(cast(Input, given), "The input")
        else:
            yield from (self._prepare(each, f"Input {at}") for at, each in enumerate(given))

    def _prepare(self, given: object, label: str) -> list[int]:
        if not isinstance(given, str | list | tuple | np.ndarray):
            raise RequestError(f"{label} is {given!r:.40}, which is neither a text nor a list of token ids.", "input")
        ids = self.tokenize(given) if isinstance(given, str) else list(given)
        if not ids:
            raise RequestError(f"{label} is empty. It needs at least one token.", "input")
        if not isinstance(given, str):
            self._require_own_ids(ids, label)
        if len(ids) > self.context:
            raise InputLengthError(len(ids), self.context, label)
        vocabulary = self._encoder.vocab_size
        for token in ids:
            if not (isinstance(token, int | np.integer) and 0 <= token < vocabulary):
                raise RequestError(
                    f"{label} holds {token!r:.40}, but this model's token ids run from 0 to {vocabulary - 1}.", "input"
                )
        return ids

    def embed(self, ids: Sequence[int]) -> Vector:
        """Return the vector of ids that `prepare_all` gave. Kernels check nothing, so no others will do."""
        with self._lock:
            if self._closed:
                raise GenerationError("The model has been closed.")
            self._ids[: len(ids)] = ids
            rows = np.from_dlpack(self._encode(self._ids[None, : len(ids)], self._weights)).astype(np.float64)
        if not np.isfinite(rows).all():
            raise GenerationError(
                f"{self.bundle.manifest.name} gave values that are not finite for an input of {len(ids)} tokens. "
                "Test its bundle with `precast check`, and see that its config.json does not overstate its context."
            )
        return pool(rows, self._encoder)

    def close(self) -> None:
        """Stop after the current input. No lock: the garbage collector may call this on any thread."""
        self._closed = True

    def record(self, text: str) -> Probe:
        tokens = [token % self._encoder.vocab_size for token in self.tokenize(text)[: self.context]]
        try:
            return Probe(tuple(tokens), tuple(self.embed(tokens).tolist()))
        except GenerationError:
            raise CompileError(
                f"{self.bundle.manifest.name} gives values that are not finite on a short text. Check its weights "
                "for NaN and infinity, and max_position_embeddings in its config.json."
            ) from None

    def replay(self) -> str:
        """Say how the recorded text's vector compares with the compiling machine's, or raise `BundleError`."""
        bundle, probe = self.bundle, self.bundle.manifest.probe
        if probe is None or not 0 < len(probe.tokens) <= self.context or len(probe.logprobs) != self.dimensions:
            raise BundleError(f"{bundle.path} has no valid recorded text. Copy it again, or compile it again.")
        found, recorded = self.embed(probe.tokens).astype(np.float64), np.array(probe.logprobs)
        if np.array_equal(found, recorded):
            return f"all {len(found)} values of a vector match the compiling machine's to the bit"
        cosine = float(found @ recorded / max(np.linalg.norm(found) * np.linalg.norm(recorded), 1e-30))
        if not cosine >= REPLAY_COSINE:
            raise BundleError(
                f"The variant {bundle.library.variant} of {bundle.path} gives a vector for the recorded text at a "
                f"cosine of {cosine:.4f} to the compiling machine's. Do not serve it here: test this machine's memory, "
                "or choose another variant with PRECAST_VARIANT."
            )
        return f"a vector differs from the compiling machine's by rounding, at a cosine of {cosine:.6f}"

    def _require_own_ids(self, ids: list[int], label: str) -> None:
        """The ids of another tokenizer would be embedded as some other text. They lack this one's marks."""
        marks = self.tokenizer.encode("")
        if not all(mark in (ids[0], ids[-1]) for mark in marks[:1] + marks[-1:]):
            raise RequestError(
                f"{label} is a list of token ids that lacks this model's opening and closing ids, {marks}, so it "
                "seems to come from another tokenizer. Send text. In LangChain, set check_embedding_ctx_length=False.",
                "input",
            )
