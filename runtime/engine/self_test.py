"""A short prompt, scored when a bundle is compiled and again wherever it is checked."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.manifest import Manifest, Probe
from precast.runtime.device.logits import report
from precast.runtime.device.orders import NOT_FINITE, Order
from precast.runtime.engine.executor import Executor
from precast.runtime.errors import BundleError
from precast.runtime.host.resources import usable_cores

PROMPT = "The ferry leaves at 7:45, crosses the bay in half an hour, and is back in the harbour before noon."

GPU_TOLERANCE = 0.5
"""The most that a GPU's logprobs may differ from the CPU's on average. Rounding gives SmolLM2 about 0.06."""
LONG_TOKENS, LONG_TOKENS_WITH_A_CPU = 1100, 160
"""The first reaches a GPU's largest tiles and a second split of attention. A CPU would take too long over it."""
_CHUNK_TOKENS = 13
"""A step of this size is padded, recorded as a graph and replayed, and takes the kernels for few rows."""


def max_tokens(manifest: Manifest) -> int:
    limits = manifest.decoder.limits
    return min(limits.context, limits.step_tokens, limits.head_rows)


def record(bundle: Bundle, tokens: Sequence[int], threads: int) -> Probe:
    return Probe(tuple(tokens), _score(bundle, Executor.for_one_text(bundle, len(tokens), threads), tokens))


def _score(bundle: Bundle, executor: Executor, tokens: Sequence[int], step_tokens: int = 0) -> tuple[float, ...]:
    """By default, read all but the last input in one step and that one alone, so that both kinds of tile run."""
    vocabulary, scores = bundle.manifest.decoder.vocab_size, list[float]()
    for logits in executor.read(tokens, step_tokens or max(len(tokens) - 2, 1)):
        following = tokens[len(scores) + 1 :][: len(logits)]
        for row, pick in enumerate(executor.sample(logits, [Order(task=token) for token in following], vocabulary)):
            finite = pick[0] != NOT_FINITE
            scores.append(report(executor.program, logits, row, pick, None, vocabulary).value if finite else math.nan)
    return tuple(scores)


def _recorded(bundle: Bundle) -> Probe:
    recorded = bundle.manifest.probe
    if recorded is None or not 0 < len(recorded.logprobs) == len(recorded.tokens) - 1 < max_tokens(bundle.manifest):
        raise BundleError(f"{bundle.path} has no valid recorded prompt. Copy it again, or compile it again.")
    return recorded


def _long_tokens(manifest: Manifest) -> int:
    most = min(LONG_TOKENS, LONG_TOKENS_WITH_A_CPU) if manifest.host_bytes else LONG_TOKENS
    return min(most, manifest.decoder.limits.context)


def verify(bundle: Bundle, executor: Executor, step_tokens: int) -> float:
    """Return how far a GPU's logprobs are from the recorded ones on average, or raise `BundleError` if too far.

    Also raise it unless a longer text gets the same bits in steps of `step_tokens` and in small ones.
    """
    recorded, room = _recorded(bundle), executor.cache.pool.size * executor.cache.page_tokens
    long = list(itertools.islice(itertools.cycle(recorded.tokens), min(_long_tokens(bundle.manifest), room)))
    remedy = "Do not serve it here: `pytest -m gpu` in precast's source finds the kernel at fault."
    try:
        found = _score(bundle, executor, recorded.tokens[:room])
        whole, chunked = (_score(bundle, executor, long, min(size, step_tokens)) for size in (room, _CHUNK_TOKENS))
    except RuntimeError as error:
        raise BundleError(f"{bundle.path} fails on this GPU: {str(error).strip()}\n{remedy}") from None
    distance = float(np.abs(np.subtract(found, recorded.logprobs[: len(found)])).mean())
    if not distance <= GPU_TOLERANCE:
        raise BundleError(
            f"On this GPU, the logprobs of {bundle.path} for a short prompt are {distance:.2f} on average from those "
            f"of the CPU that compiled it, and rounding explains {GPU_TOLERANCE} at most. {remedy}"
        )
    for position, (first, second) in enumerate(zip(whole, chunked, strict=True), start=1):
        if first != second:
            raise BundleError(
                f"On this GPU, {bundle.path} gives token {position} of a text the logprob {first!r} when that is read "
                f"whole, and {second!r} when it is read in chunks. {remedy}"
            )
    return distance


def replay_on_gpu(bundle: Bundle, device: int | None) -> float:
    tokens = max(max_tokens(bundle.manifest), _long_tokens(bundle.manifest))
    executor = Executor.for_one_text(bundle, tokens, usable_cores(), device)
    return verify(bundle, executor, bundle.manifest.decoder.limits.step_tokens)


def replay(bundle: Bundle, threads: int) -> int:
    """Return how many logprobs were compared, or raise `BundleError` unless all have the recorded bits."""
    recorded = _recorded(bundle)
    replayed = record(bundle, recorded.tokens, threads)
    for position, (found, expected) in enumerate(zip(replayed.logprobs, recorded.logprobs, strict=True), start=1):
        if found != expected:
            raise BundleError(
                f"The variant {bundle.library.variant} of {bundle.path} gives the logprob {found!r} for token "
                f"{position} of the recorded prompt, and the compiling machine gave {expected!r}. Do not serve it "
                "here: test this machine's memory, or choose another variant with PRECAST_VARIANT."
            )
    return len(recorded.logprobs)
