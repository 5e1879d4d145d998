"""How far one model's predictions are from another's, on the same text."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

import numpy as np
from numpy.typing import NDArray

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.engine.executor import Executor
from precast.runtime.engine.loading import same_tokens
from precast.runtime.errors import GenerationError, RequestError

WINDOW = 2048
"""A longer text is read in windows of this many tokens, each with no memory of the one before."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Comparison:
    """Means over `tokens` predictions. Logarithms are natural."""

    tokens: int
    kl: float
    """Of the second model's distribution from the first's, which is the reference."""
    kl_standard_error: float
    top_1_agreement: float
    logprob_error: float
    """The absolute difference between the logprobs that the two give the text's own tokens."""
    perplexities: tuple[float, float]


def built_in_text() -> str:
    return resources.files("precast.runtime.engine").joinpath("comparison.txt").read_text(encoding="utf-8")


def compare(
    first: Bundle, second: Bundle, text: str, threads: int, on_progress: Callable[[int, int], None] | None = None
) -> Comparison:
    """Run both models over a text. `on_progress` is told the predictions so far, and their total."""
    bundles = (first, second)
    decoders = [bundle.manifest.decoder for bundle in bundles]
    tokenizer = Tokenizer(first.tokenizer_json)
    if not same_tokens(first, second, tokenizer):
        raise RequestError(
            f"{first.path} and {second.path} have different tokenizers, so their predictions cannot be compared. "
            "Give two builds of one model, or two models of one family."
        )
    vocabulary = min(tokenizer.size, *(decoder.vocab_size for decoder in decoders))
    tokens = tokenizer.encode(text)
    if len(tokens) < 2:
        raise RequestError("The text is too short to predict any of it. Give a few hundred words or more.")
    if max(tokens) >= vocabulary:
        raise RequestError(f"The text holds token {max(tokens)}, which the models do not predict. Remove it.")
    size = min(WINDOW, len(tokens), *(decoder.limits.context for decoder in decoders))
    opening = [token for token in tokenizer.encode("")[:1] if token == tokens[0]]
    body, stride = tokens[len(opening) :], size - len(opening)
    windows = [opening + body[start : start + stride] for start in range(0, len(body), stride)]
    total = sum(len(window) - 1 for window in windows)
    executors = [Executor.for_one_text(bundle, size, threads) for bundle in bundles]

    figures = []
    for window in windows:
        sides = [read_logprobs(executor, window, vocabulary) for executor in executors]
        for token, reference, other in zip(window[1:], *sides, strict=True):
            divergence = (np.exp(reference) * (reference - other)).sum()
            figures.append((divergence, reference.argmax() == other.argmax(), reference[token], other[token]))
            if on_progress:
                on_progress(len(figures), total)
    divergences, agreements, first_logprobs, second_logprobs = np.array(figures, np.float64).T
    return Comparison(
        tokens=total,
        kl=float(divergences.mean()),
        kl_standard_error=float(divergences.std() / math.sqrt(total)),
        top_1_agreement=float(agreements.mean()),
        logprob_error=float(np.abs(first_logprobs - second_logprobs).mean()),
        perplexities=(float(np.exp(-first_logprobs.mean())), float(np.exp(-second_logprobs.mean()))),
    )


def read_logprobs(executor: Executor, window: Sequence[int], vocabulary: int) -> Iterator[NDArray[np.float64]]:
    """Yield the distribution of the token after each position but the last."""
    for piece in executor.read(window, executor.limits.step_tokens):
        logits = piece if isinstance(piece, np.ndarray) else piece.read()
        if not np.isfinite(logits).all():
            raise GenerationError("A model gave non-finite logits. Run `precast check` on both bundles.")
        for row in logits:
            scores = row[:vocabulary].astype(np.float64)
            scores -= scores.max()
            yield scores - np.log(np.exp(scores).sum())
