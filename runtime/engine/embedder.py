"""A loaded encoder: texts in and a vector for each out, or pairs of texts in and a score for each out.

Inputs lie end to end in a step, with no padding. No sum crosses from one to another, so none changes another's bits.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import accumulate, chain

import numpy as np

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.manifest import GRAPH, Probe
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.arrays import Floats
from precast.runtime.device.program import open_gpu
from precast.runtime.engine.encoder_inputs import Input, InputReader
from precast.runtime.errors import BundleError, CompileError, GenerationError, SettingsError
from precast.runtime.host.resources import default_threads, format_bytes, return_freed_memory
from precast.runtime.request import EngineStats, check_range
from precast.runtime.settings import EngineSettings

CPU_STEP_TOKENS = 512
"""More are no faster, and would keep other requests waiting."""

REPLAY_DISTANCE = 0.1
"""Relative. The most that a GPU explains, or another C library in a quantized ONNX graph that calls on it."""

_DECODER_FLAGS = ("kv_cache_tokens", "cache_reuse", "prompt_cache", "draft")


class Job:
    """The inputs of one request, and the rows of those that have run."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.inputs, self.tokens_left = inputs, sum(len(each.ids) for each in inputs)
        self.rows: list[Floats] = []


class Embedder:
    """Calls from several threads take turns, a step at a time, and each uses all of the kernels' threads."""

    def __init__(self, bundle: Bundle, settings: EngineSettings | None = None) -> None:
        from precast.runtime.device.encoder import CpuEncoder, GpuEncoder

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
        self.reader = InputReader(bundle, self.tokenizer, self.context)
        self._pinned, self._threads = settings.mlock, settings.threads or default_threads()
        if settings.mlock:
            bundle.lock_weights()
        self.gpu = gpu = open_gpu(bundle, settings.device)
        self.program = GpuEncoder(bundle, gpu) if gpu else CpuEncoder(bundle, self._threads)
        most = encoder.limits.step_tokens
        self._step_tokens = min(settings.max_batch_tokens or (most if gpu else CPU_STEP_TOKENS), most)
        self._lock, self._closed = threading.Lock(), False
        self._jobs: list[Job] = []
        self._tokens_run = 0
        if gpu:
            self.replay()
        return_freed_memory()

    def describe(self) -> list[str]:
        manifest, threads = self.bundle.manifest, self._threads
        place = self.gpu.name if self.gpu else f"{threads} thread{'s' * (threads > 1)}"
        return [
            f"Model    {manifest.name}, {manifest.quantization} weights, context of {self.context:,} tokens",
            f"{'Scores' if self._encoder.scores else 'Vectors':<9}{self._encoder.describe()}",
            f"Kernels  {self.bundle.library.variant} on {place}",
            f"Memory   {format_bytes(manifest.resident_bytes)} of weights{', pinned' * self._pinned}",
        ]

    def stats(self) -> EngineStats:
        idle, jobs = EngineStats(**{each.name: 0 for each in fields(EngineStats)}), len(self._jobs)
        return replace(idle, running=min(jobs, 1), waiting=max(jobs - 1, 0), prompt_tokens=self._tokens_run)

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None:
            check_range("dimensions", dimensions, 1, self._encoder.dimensions)

    def run(self, inputs: Sequence[Input], dimensions: int | None = None) -> Floats:
        """Return a row for each input. Kernels check nothing, so only those of `reader` will do."""
        with self.job(inputs) as job:
            while job.tokens_left:
                self.step(job)
        return self.result(job, dimensions)

    @contextmanager
    def job(self, inputs: Sequence[Input]) -> Iterator[Job]:
        """Meanwhile, another job's step may take these inputs along."""
        self._jobs.append(job := Job(inputs))
        try:
            yield job
        finally:
            self._jobs.remove(job)

    def step(self, job: Job) -> None:
        """Run a job's next inputs, and with them any other job that the rest of the step can finish."""
        with self._lock:
            if self._closed:
                raise GenerationError("The model has been closed.")
            room, places = self._step_tokens, self._encoder.limits.step_sequences
            chosen: list[tuple[Job, Input]] = []
            for each in job.inputs[len(job.rows) :][:places]:
                if chosen and len(each.ids) > room:
                    break
                chosen.append((job, each))
                room -= len(each.ids)
            if not chosen:
                return
            for other in list(self._jobs):
                left = len(other.inputs) - len(other.rows)
                if other is not job and other.tokens_left <= room and len(chosen) + left <= places:
                    chosen += [(other, each) for each in other.inputs[len(other.rows) :]]
                    room -= other.tokens_left
            for (owner, each), row in zip(chosen, self._encode([each for _, each in chosen]), strict=True):
                owner.rows.append(row)
                owner.tokens_left -= len(each.ids)
                self._tokens_run += len(each.ids)

    def result(self, job: Job, dimensions: int | None = None) -> Floats:
        """Return the rows of a finished job. One that is shortened has unit length again, if it had."""
        rows = np.array(job.rows, np.float32).reshape(-1, self._encoder.dimensions)
        if not (finite := np.isfinite(rows).all(axis=1)).all():
            raise GenerationError(
                f"{self.bundle.manifest.name} gave values that are not finite for an input of "
                f"{len(job.inputs[int(finite.argmin())].ids)} tokens. Test its bundle with `precast check`, and see "
                "that its config.json does not overstate its context."
            )
        if dimensions in (None, rows.shape[1]) or not self._encoder.normalize:
            return np.ascontiguousarray(rows[:, :dimensions])
        short = rows[:, :dimensions].astype(np.float64)
        # An exact sum, where the order of NumPy's may depend on the processor.
        lengths = [max(math.sqrt(math.fsum(squares.tolist())), 1e-12) for squares in short * short]
        return np.asarray(short / np.array(lengths)[:, None], np.float32)

    def close(self) -> None:
        """Stop after the current step. No lock: the garbage collector may call this on any thread."""
        self._closed = True

    def record(self, text: str) -> Probe:
        tokens = [token % self._encoder.vocab_size for token in self.reader.tokenize(text)[: self.context]]
        try:
            return Probe(tuple(tokens), tuple(self.run([Input(tokens)])[0].tolist()))
        except GenerationError:
            raise CompileError(
                f"{self.bundle.manifest.name} gives values that are not finite on a short text. Check its weights "
                "for NaN and infinity, and max_position_embeddings in its config.json."
            ) from None

    def replay(self) -> str:
        """Say how the recorded text's result compares with the compiling machine's, or raise `BundleError`."""
        bundle, probe, encoder = self.bundle, self.bundle.manifest.probe, self._encoder
        if (
            probe is None
            or not 0 < len(probe.tokens) <= encoder.limits.context
            or not all(0 <= token < encoder.vocab_size for token in probe.tokens)
            or len(probe.logprobs) != encoder.dimensions
        ):
            raise BundleError(f"{bundle.path} has no valid recorded text. Copy it again, or compile it again.")
        found, recorded = self._encode([Input(list(probe.tokens))])[0].astype(np.float64), np.array(probe.logprobs)
        what = "a score" if encoder.scores else "a vector"
        if np.array_equal(found, recorded):
            return f"{what} matches the compiling machine's to the bit"
        # A score may lie near zero.
        distance = float(np.linalg.norm(found - recorded)) / max(float(np.linalg.norm(recorded)), encoder.scores, 1e-30)
        if not distance <= (REPLAY_DISTANCE if self.gpu or GRAPH in bundle.manifest.files else 0):
            remedy = "`pytest -m gpu` in precast's source finds the kernel at fault"
            raise BundleError(
                f"The variant {bundle.library.variant} of {bundle.path} gives {what} for the recorded text that is "
                f"{distance:.2g} of its size from the compiling machine's. Do not serve it here: "
                f"{remedy if self.gpu else 'test the memory, or choose another variant with PRECAST_VARIANT'}."
            )
        return f"{what} differs from the compiling machine's by rounding, by {distance:.2g} of its size"

    def _encode(self, inputs: Sequence[Input]) -> Floats:
        starts = np.fromiter(accumulate((len(each.ids) for each in inputs), initial=0), np.int32)
        types = np.zeros(starts[-1], np.int32)
        for start, each in zip(starts, inputs, strict=False):
            if each.types:
                types[start : start + len(each.types)] = each.types
        arrays = {
            "token_ids": np.fromiter(chain.from_iterable(each.ids for each in inputs), np.int32),
            "token_types": types,
            "starts": starts,
            "pool_starts": starts[:-1] + np.array([each.unpooled for each in inputs], np.int32),
        }
        return self.program(arrays)
