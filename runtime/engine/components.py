"""A bundle's components, loaded. Callers ask for the one that they need, and only this module tells them apart."""

import math
from typing import NamedTuple, cast

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.manifest import Manifest, Probe
from precast.runtime.cache.memories import WORKING_BYTES
from precast.runtime.cache.sizing import fit
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.program import open_gpu
from precast.runtime.engine import self_test
from precast.runtime.engine.embedder import Embedder
from precast.runtime.engine.engine import Engine
from precast.runtime.errors import CompileError, RequestError, SettingsError
from precast.runtime.host.resources import format_bytes, usable_cores
from precast.runtime.request import EngineStats
from precast.runtime.settings import EngineSettings

NO_RERANKER = "is no reranker. Use a cross-encoder, or a decoder whose modules.json has a LogitScore module."


class LoadedModel:
    def __init__(self, bundle: Bundle, settings: EngineSettings, memory: int | None = None) -> None:
        """`memory` is the most bytes to plan for, weights included, where the machine is shared."""
        self._main = (
            Engine(bundle, settings, memory) if bundle.manifest.components.decoder else Embedder(bundle, settings)
        )
        self.bundle, self.tokenizer, self.context = bundle, self._main.tokenizer, self._main.context

    @property
    def engine(self) -> Engine:
        """What generates text, or a `RequestError` if the bundle has no decoder."""
        _ = self.bundle.manifest.decoder
        return cast(Engine, self._main)

    def embedder(self, scores: bool = False) -> Embedder:
        """What gives embeddings, or with `scores` what reranks, or a `RequestError` if the bundle does not."""
        name, encoder = self.bundle.manifest.name, self.bundle.manifest.components.text_encoder
        if scores and not (encoder and encoder.scores):
            raise RequestError(f"{name} {NO_RERANKER}", "model")
        if self.bundle.manifest.text_encoder.scores and not scores:
            raise RequestError(f"{name} is a reranker, and gives no embeddings. Use `Model.rerank`.", "model")
        return cast(Embedder, self._main)

    @property
    def healthy(self) -> bool:
        return not isinstance(self._main, Engine) or self._main.healthy

    @property
    def step_seconds(self) -> float:
        return self._main.step_seconds if isinstance(self._main, Engine) else 0.0

    def stats(self) -> EngineStats:
        return self._main.stats()

    def tokenize(self, text: str) -> list[int]:
        return self._main.reader.tokenize(text) if isinstance(self._main, Embedder) else self.tokenizer.encode(text)

    def describe(self) -> list[str]:
        return self._main.describe()

    def close(self) -> None:
        self._main.close()


class Footprint(NamedTuple):
    context: int
    least_bytes: int
    """The least memory that gives that context."""
    most_bytes: int
    """What it comes to with its cache full."""


def footprint(manifests: list[Manifest], settings: EngineSettings, memory: int, integrated: bool = False) -> Footprint:
    """Return what a model, followed by its draft model if any, would make of `memory` bytes, or refuse so few."""
    model = manifests[0]
    if model.components.decoder:
        capacity = fit(manifests, settings, memory, integrated=integrated)
        return Footprint(capacity.context, capacity.least_bytes, capacity.most_bytes)
    if (size := model.resident_bytes + WORKING_BYTES) > memory:
        raise SettingsError(f"{model.name} needs {format_bytes(size)}, but {format_bytes(memory)} is available.")
    return Footprint(settings.max_context or model.main.limits.context, size, size)


def record_probe(bundle: Bundle) -> Probe:
    """Run a short text through a new bundle, or raise `CompileError` if what comes out is not finite."""
    manifest = bundle.manifest
    if manifest.components.text_encoder:
        return Embedder(bundle).record(self_test.PROMPT)
    prompt = Tokenizer(bundle.tokenizer_json).encode(self_test.PROMPT)[: self_test.max_tokens(manifest)]
    probe = self_test.record(bundle, [token % manifest.decoder.vocab_size for token in prompt], usable_cores())
    if not all(map(math.isfinite, probe.logprobs)):
        raise CompileError(
            f"{manifest.name} gives logprobs that are not finite on a short prompt. Check its weights for NaN "
            "and infinity. If they are sound, its keys may overflow the cache: try --kv-dtype bf16."
        )
    return probe


def replay_probe(bundle: Bundle, device: int | None) -> str:
    """Say how this machine's result for that text compares with the recorded one, or raise `BundleError`."""
    variant = bundle.library.variant
    if bundle.manifest.components.text_encoder:
        return f"{Embedder(bundle, EngineSettings(device=device)).replay()}, on {variant}"
    if gpu := open_gpu(bundle, device):
        distance = self_test.replay_on_gpu(bundle, device)
        return f"the logprobs are {distance:.3f} on average from the compiling machine's, on {gpu.name}"
    count = self_test.replay(bundle, usable_cores())
    return f"all {count} logprobs match the compiling machine's to the bit, on {variant}"
