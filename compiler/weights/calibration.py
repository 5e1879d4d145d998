"""The text that weights are fitted to, and how much each column of each matrix matters on it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from precast.compiler.checkpoints.base import Checkpoint
from precast.compiler.checkpoints.repository import read_text
from precast.compiler.weights.quantization.encode import Floats
from precast.compiler.weights.stages import Head, Walk, first_states
from precast.compiler.weights.tensors import plan_tensor
from precast.models.layers.decoder import Decoder
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import CompileError

BUILT_IN_TEXT = Path(__file__).with_name("calibration.txt")
MORE_TEXT = BUILT_IN_TEXT.with_name("calibration_more.txt")
"""Correlations between columns take more text to measure than their squares do."""
MIN_TOKENS, MAX_TOKENS = 32, 4096
_EXCERPTS, _EXCERPT_CHARACTERS = 8, 8192


def calibration_tokens(tokenizer_json: str, file: Path | None) -> list[int]:
    """Tokenize the built-in text or a file. Of a long file, take excerpts from all through it."""
    file = file or BUILT_IN_TEXT
    try:
        text = read_text(file)
    except OSError as error:
        raise CompileError(f"Cannot read the calibration text {file}: {error.strerror}.") from None
    tokenizer = Tokenizer(tokenizer_json)
    tokens = tokenizer.encode(text[: _EXCERPTS * _EXCERPT_CHARACTERS])
    if len(tokens) > MAX_TOKENS:
        starts = [number * len(text) // _EXCERPTS for number in range(_EXCERPTS)]
        excerpts = [tokenizer.encode(text[start : start + _EXCERPT_CHARACTERS]) for start in starts]
        tokens = [token for excerpt in excerpts for token in excerpt[: MAX_TOKENS // _EXCERPTS]]
    if len(tokens) < MIN_TOKENS:
        raise CompileError(
            f"The calibration text {file} has {len(tokens)} tokens, and needs at least {MIN_TOKENS}. "
            "A page or two of text like your prompts works well."
        )
    return tokens


def measure_importance(model: Decoder, checkpoint: Checkpoint, tokens: Sequence[int]) -> Iterator[tuple[str, Floats]]:
    """Yield the name of each matrix but the head as the text reaches it, and its columns' relative squared inputs."""
    states = first_states(model, tokens)
    for stage in Walk(model, checkpoint, lambda weight: plan_tensor(weight, checkpoint, "none")):
        if isinstance(stage, Head):
            return
        states, seen = stage.measure(states)
        for weights, inputs in seen.items():
            sums, _ = inputs.squares
            importance = np.asarray(sums / np.maximum(sums.max(axis=-1, keepdims=True), 1e-300), np.float32)
            yield from ((weight.name, importance.reshape(*weight.shape[:-2], -1)) for weight in weights)
        del seen
