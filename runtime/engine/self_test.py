"""A short prompt, scored when a bundle is compiled and again wherever it is checked."""

from collections.abc import Sequence

import numpy as np

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.manifest import Manifest, Probe
from precast.runtime.device.logits import row_of
from precast.runtime.device.program import Program
from precast.runtime.device.programs import open_program
from precast.runtime.errors import BundleError

PROMPT = "The ferry leaves at 7:45, crosses the bay in half an hour, and is back in the harbour before noon."

GPU_TOLERANCE = 0.5
"""The most that a GPU's logprobs may differ from the CPU's on average. Rounding gives SmolLM2 about 0.06."""


def max_tokens(manifest: Manifest) -> int:
    return min(manifest.limits.context, manifest.limits.step_tokens, manifest.limits.head_rows)


def record(bundle: Bundle, tokens: Sequence[int], threads: int) -> Probe:
    return Probe(tuple(tokens), _score(bundle.manifest, _open(bundle, threads), tokens))


def _open(bundle: Bundle, threads: int, device: int | None = None) -> Program:
    manifest = bundle.manifest
    pages = [-(-max_tokens(manifest) // group.page_tokens) + 1 for group in manifest.paged_groups]
    return open_program(bundle, [*pages, 2] if manifest.state_bytes else pages, threads, device)


def _score(manifest: Manifest, program: Program, tokens: Sequence[int]) -> tuple[float, ...]:
    """Read all but the last input in one step and that one alone, so that both kinds of tile run."""
    groups = manifest.paged_groups
    count = len(tokens) - 1
    pages = [-(-count // group.page_tokens) for group in groups]
    ids = np.array(tokens, np.int32)
    logprobs: list[float] = []
    for start, stop in ((0, count - 1), (count - 1, count)):
        if start == stop:
            continue
        positions = np.arange(start, stop, dtype=np.int32)
        # The sequence takes the pages from 1 on, in order.
        indices = [
            (positions + group.page_tokens, np.arange(1, used + 1, dtype=np.int32)[None])
            for group, used in zip(groups, pages, strict=True)
        ]
        if manifest.state_bytes:
            indices.append((np.array([start > 0], np.int32), np.ones(1, np.int32)))
        rows = positions - start
        bounds, lengths = np.array([0, stop - start], np.int32), np.array([stop], np.int32)
        hidden = program.step(ids[start:stop], positions, bounds, lengths, rows, indices)
        logits = program.head(hidden)
        for index, token in enumerate(tokens[start + 1 : stop + 1]):
            logprobs.append(row_of(program, logits, index, manifest.vocab_size).reporter()(token, None).value)
    return tuple(logprobs)


def _recorded(bundle: Bundle) -> Probe:
    recorded = bundle.manifest.probe
    if recorded is None or not 0 < len(recorded.logprobs) == len(recorded.tokens) - 1 < max_tokens(bundle.manifest):
        raise BundleError(f"{bundle.path} has no valid recorded prompt. Copy it again, or compile it again.")
    return recorded


def verify(bundle: Bundle, program: Program) -> float:
    """Return how far a GPU's logprobs are from the recorded ones on average, or raise `BundleError` if too far."""
    recorded, groups = _recorded(bundle), bundle.manifest.paged_groups
    room = min((len(pool) - 1) * group.page_tokens for pool, group in zip(program.pools, groups, strict=False))
    remedy = "Do not serve it here: `pytest -m gpu` in precast's source finds the kernel at fault."
    try:
        found = _score(bundle.manifest, program, recorded.tokens[: room + 1])
    except RuntimeError as error:
        raise BundleError(f"{bundle.path} fails on this GPU: {str(error).strip()}\n{remedy}") from None
    distance = float(np.abs(np.subtract(found, recorded.logprobs[: len(found)])).mean())
    if not distance <= GPU_TOLERANCE:
        raise BundleError(
            f"On this GPU, the logprobs of {bundle.path} for a short prompt are {distance:.2f} on average from those "
            f"of the CPU that compiled it, and rounding explains {GPU_TOLERANCE} at most. {remedy}"
        )
    return distance


def replay_on_gpu(bundle: Bundle, device: int | None) -> float:
    return verify(bundle, _open(bundle, 1, device))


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
