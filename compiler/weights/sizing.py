"""`--max-size`: what a size leaves for the matrices, and what the user is told of the result."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from precast.compiler.checkpoints.base import Checkpoint
from precast.compiler.progress import Progress
from precast.compiler.weights.allocation import LADDER, allocate
from precast.compiler.weights.calibration import MORE_TEXT
from precast.compiler.weights.fitting import Fitting, is_fitted
from precast.compiler.weights.planning import model_weights
from precast.compiler.weights.quantization.encode import Bytes
from precast.compiler.weights.tensors import size_in
from precast.compiler.weights.views import find_views
from precast.models.layers.decoder import Decoder
from precast.models.ops import Weight
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import weights_header
from precast.runtime.bundle.manifest import WEIGHTS, Tensor, TensorFormat
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.engine.comparison import built_in_text, read_logprobs
from precast.runtime.engine.executor import Executor
from precast.runtime.errors import CompileError
from precast.runtime.host.resources import default_threads


def _megabytes(size: int) -> str:
    """Round up, so that the figure works as a `--max-size`."""
    return f"{math.ceil(size / 1e6)}MB" if size >= 1e8 else f"{math.ceil(size / 1e4) / 100:g}MB"


class Sizing:
    def __init__(
        self, model: Decoder, checkpoint: Checkpoint, tokens: Sequence[int], built_in: bool, progress: Progress
    ) -> None:
        """`built_in` is whether the tokens are the built-in text's, to which more is then added."""
        self._checkpoint, self._progress, self._stages = checkpoint, progress, len(model.blocks) + 2
        self._tokenizer, self._weights = Tokenizer(checkpoint.tokenizer_json), model_weights(model)
        more = self._tokenizer.encode(MORE_TEXT.read_text(encoding="utf-8")) if built_in else []
        self._fitting = Fitting(model, checkpoint, [*tokens, *more])

    def plan(self, usual: Sequence[Tensor], limit: int) -> tuple[tuple[Tensor, ...], str]:
        """Given the tensors at `q8`, return those whose file fits, and a name for their quantization."""
        matrices, rotations = list(filter(is_fitted, self._weights)), self._fitting.rotations()
        tower = [tensor for tensor in usual if tensor.for_images]

        def tensors(formats: dict[Weight, TensorFormat]) -> tuple[Tensor, ...]:
            planned = []
            for weight, tensor in zip(self._weights, usual, strict=False):
                if format := formats.get(weight):
                    rotation = rotations[weight].name if weight in rotations else None
                    tensor = replace(tensor, format=format, size=size_in(format, weight), rotation=rotation)
                planned.append(tensor)
            return (*planned, *dict.fromkeys(rotations.values()), *tower)

        # The header is longest when its numbers are largest.
        largest = tensors(dict.fromkeys(matrices, LADDER[-1]))
        fixed = len(weights_header(largest)) + sum(tensor.size for tensor in largest)
        fixed -= sum(size_in(LADDER[-1], weight) for weight in matrices)
        if limit < (least := fixed + sum(size_in(LADDER[0], weight) for weight in matrices)):
            raise CompileError(
                f"{self._checkpoint.name} does not fit in {_megabytes(limit)}. With every matrix at 2 bits, the "
                f"smallest --max-size is {_megabytes(least)}{', or less with --text-only' * bool(tower)}."
            )
        if any(find_views(weight, self._checkpoint)[0].stored.format for weight in matrices):
            self._progress.warn("The weights are quantized already, and are rounded again. Floats would do better.")
        with self._progress.bar("Measuring the effect of each matrix", self._stages, in_bytes=False) as advance:
            sensitivities = self._fitting.measure(self._tokenizer.encode(built_in_text()), advance)
        formats, counts = allocate(sensitivities, limit - fixed), Counter[int]()
        for weight, format in formats.items():
            counts[format.bits] += math.prod(weight.shape)
        shares = (f"{count / counts.total():.0%} at {bits}" for bits, count in sorted(counts.items()))
        self._progress.say(f"Bits of the weights: {', '.join(shares)}")
        mean = 8 * sum(size_in(format, weight) for weight, format in formats.items()) / counts.total()
        return tensors(formats), f"{mean:.1f}-bit"

    def encode(self, tensors: Sequence[Tensor]) -> Iterator[Bytes]:
        return self._fitting.encode(self._weights, tensors)

    def judge(self, bundle: Bundle) -> None:
        decoder, divergences = bundle.manifest.decoder, []
        tokens = min(decoder.limits.step_tokens, decoder.limits.context)
        executor = Executor.for_one_text(bundle, tokens, default_threads())
        for ids, reference in self._fitting.reference():
            for exact, own in zip(reference, read_logprobs(executor, ids, decoder.vocab_size), strict=False):
                divergences.append(np.exp(exact, dtype=np.float64) @ (exact - own))
        self._progress.say(
            f"The weights take {_megabytes(bundle.manifest.files[WEIGHTS].size)}. Their KL divergence from the "
            f"checkpoint is {np.mean(divergences):.4f}, on {len(divergences):,} tokens that calibration did not use."
        )
