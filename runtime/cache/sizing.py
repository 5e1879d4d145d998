"""The memory fit: how large a cache, a context and a step the settings and the free memory allow."""

import bisect
from contextlib import suppress
from dataclasses import dataclass, replace

from precast.runtime.bundle.manifest import Limits, Manifest
from precast.runtime.cache.groups import managers_for
from precast.runtime.cache.manager import Manager
from precast.runtime.cache.memories import demands, other_splits
from precast.runtime.errors import SettingsError
from precast.runtime.host.resources import available_memory, default_threads, format_bytes
from precast.runtime.settings import EngineSettings

DEFAULT_CACHE_TOKENS = 32_768
DEFAULT_CACHE_BYTES = 4_000_000_000
SMALLEST_DEFAULT_CONTEXT = 256
SUGGESTED_CONTEXT = 8192
"""A refusal names a split that leaves room for this, where there is one and no other context was asked for."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    context: int
    managers: list[Manager]
    weight_bytes: int
    step_tokens: int
    step_sequences: int
    uncut_step_tokens: int = 0
    """Where an image's tokens must run in one step: the most that such a step may have."""
    least_bytes: int = 0
    """The least memory that gives this context, weights and working space included."""
    most_bytes: int = 0
    """What it comes to with every page in use."""

    @property
    def cache_bytes(self) -> int:
        """The memory of the pages that hold tokens."""
        return sum(each.pages * each.page_bytes for each in self.managers if each.paged)


class _NoRoom(SettingsError):
    pass


class _Budget:
    """The memory that the weights leave, and what the kinds of cache make of it."""

    def __init__(self, managers: list[Manager], sequences: int, free_bytes: int, *, greedy: bool, capped: bool) -> None:
        self._managers, self._sequences, self._greedy = managers, sequences, greedy
        self._fixed_bytes = sum(each.least_bytes(0) for each in managers)
        self._spare_bytes = free_bytes - self._fixed_bytes
        # A GPU's own memory is no use to the rest of the machine, so there it is `greedy`.
        self._ample_bytes = self._spare_bytes * 9 // 10 if greedy else self._spare_bytes * 3 // 4
        self._most_bytes = DEFAULT_CACHE_BYTES if capped and not greedy else self._ample_bytes
        self.most_pages = self._pages_within(self._spare_bytes)

    def price(self, pages: int) -> int:
        """Return the least that a cache of so many pages costs, beyond an empty one."""
        return sum(each.least_bytes(pages) for each in self._managers) - self._fixed_bytes

    def default_pages(self, limits: Limits) -> int:
        page_tokens = self._managers[0].page_tokens
        if self._greedy:
            pages = min(limits.step_sequences * -(-limits.context // page_tokens), self.most_pages * 9 // 10)
        else:
            pages = min(self._pages_within(DEFAULT_CACHE_BYTES), self.most_pages * 3 // 4)
            pages = min(pages, DEFAULT_CACHE_TOKENS // page_tokens)
        if granted := sum(self._grants(pages, self._ample_bytes // 2)):
            pages = min(pages, self._pages_within(self._ample_bytes - granted))
        return pages

    def divide(self, pages: int) -> list[Manager]:
        """Size each kind. What the pages leave goes to more sequences at once, and to the prefix cache."""
        grants = self._grants(pages, self._ample_bytes - self.price(pages))
        leftover = min(self._spare_bytes * 3 // 4 - sum(grants), self._most_bytes) - self.price(pages)
        shares = [each.page_bytes * each.takes_leftovers for each in self._managers]
        leftover_pages = max(leftover, 0) // (sum(shares) or 1)
        return [
            each.sized(pages, grant + leftover_pages * share)
            for each, grant, share in zip(self._managers, grants, shares, strict=True)
        ]

    def _grants(self, pages: int, memory: int) -> list[int]:
        """Give each kind in turn what it wants beyond its least, while the memory lasts."""
        grants: list[int] = []
        for each in self._managers:
            wanted = each.wanted_bytes(pages, self._sequences)
            grants.append(max(0, min(wanted, memory - sum(grants), self._most_bytes)))
        return grants

    def _pages_within(self, memory: int) -> int:
        return bisect.bisect_right(range(1, 2**40), memory, key=self.price)


def fit(manifests: list[Manifest], settings: EngineSettings, memory: int, *, integrated: bool = False) -> Capacity:
    """Size the cache and context of a model, followed by its draft model if any, for `memory` free bytes.

    `integrated` is whether they are on a CUDA device whose memory is the machine's own.
    """
    dedicated = manifests[0].target.device == "cuda" and not integrated
    try:
        return _fit(manifests, settings, memory, dedicated)
    except _NoRoom as refusal:
        # Where both use one memory, a split frees none.
        split = _split_that_fits(manifests, settings, memory) if dedicated else ""
        raise SettingsError(f"{refusal}{split}") from None


def _split_that_fits(manifests: list[Manifest], settings: EngineSettings, memory: int) -> str:
    decoder, roomy = manifests[0].decoder, settings
    if not (settings.max_context or settings.kv_cache_tokens):
        roomy = replace(settings, max_context=min(SUGGESTED_CONTEXT, decoder.limits.context))
    for wanted in (roomy, settings):
        for other in other_splits(manifests[0]):
            with suppress(_NoRoom):
                _fit([other, *manifests[1:]], wanted, memory, dedicated=True)
                return f" It would fit with {other.decoder.split.flags(decoder.layers)}, which uses the CPU too."
    return ""


def _fit(manifests: list[Manifest], settings: EngineSettings, memory: int, dedicated: bool) -> Capacity:
    model, limits = manifests[0], manifests[0].decoder.limits
    on_cpu = model.target.device == "cpu"
    step_tokens = _step_tokens(manifests, settings)
    sequences = min(step_tokens, *(manifest.decoder.limits.step_sequences for manifest in manifests))
    uncut = encoder.uncut_tokens if (encoder := model.components.image_encoder) else 0
    groups = [group for manifest in manifests for group in manifest.decoder.cache_groups]
    managers = managers_for(groups, max(step_tokens, uncut))
    page_tokens = managers[0].page_tokens
    own, host = demands(manifests)
    memories = [(own, memory, "memory" if on_cpu else "GPU memory")]
    if host:
        memories += [(host, available_memory() if dedicated else memory - own.with_cache(0), "the CPU's memory")]
    scarce, scarce_bytes, scarce_name = min(memories, key=lambda each: each[0].room_for_cache(each[1]))
    # A cache that is partly in the CPU's memory is sized as a CPU's is.
    greedy, free_bytes = dedicated and not (host and host.cache_share), scarce.room_for_cache(scarce_bytes)
    budget = _Budget(managers, sequences, free_bytes, greedy=greedy, capped=not settings.kv_cache_tokens)

    if settings.max_context is not None and settings.max_context > limits.context:
        raise SettingsError(
            f"--max-context is {settings.max_context}, but {model.name} has a context of "
            f"{limits.context} tokens. Lower it or leave it out."
        )
    least_tokens = settings.kv_cache_tokens or settings.max_context or min(SMALLEST_DEFAULT_CONTEXT, limits.context)
    pages = -(-least_tokens // page_tokens)
    if settings.kv_cache_tokens is None:
        pages = max(pages, budget.default_pages(limits))
    if settings.max_context is not None and settings.max_context > pages * page_tokens:
        raise SettingsError(
            f"--max-context is {settings.max_context}, but --kv-cache-tokens is {settings.kv_cache_tokens}. "
            "The cache must hold at least one whole context."
        )
    if pages > budget.most_pages:
        flag = "--kv-cache-tokens" if settings.kv_cache_tokens else "--max-context"
        remedy = (
            f"Lower {flag} to {budget.most_pages * page_tokens} or less, or compile with --kv-dtype q8"
            if budget.most_pages
            else "Free some memory, or use a smaller model or --quant q4"
        )
        fixed = "".join(
            f", {format_bytes(each.least_bytes(0))} for {each.contents}" for each in managers if each.least_bytes(0)
        )
        raise _NoRoom(
            f"{model.name} needs {format_bytes(scarce.weight_bytes)} for weights, "
            f"{format_bytes(int(budget.price(pages) * scarce.cache_share))} for a cache of {pages * page_tokens} "
            f"tokens{fixed} and {format_bytes(scarce.working_bytes)} to work in, "
            f"but {format_bytes(scarce_bytes)} of {scarce_name} is available. {remedy}."
        )
    sized = budget.divide(pages)
    context = settings.max_context or min(limits.context, pages * page_tokens)
    least_pages = -(-(settings.kv_cache_tokens or context) // page_tokens)
    full_bytes = sum(each.least_bytes(0) + (each.pages - each.sized(0).pages) * each.page_bytes for each in sized)
    return Capacity(
        context=context,
        least_bytes=own.with_cache(sum(each.least_bytes(least_pages) for each in managers)),
        most_bytes=own.with_cache(full_bytes),
        managers=sized,
        weight_bytes=own.weight_bytes,
        step_tokens=step_tokens,
        uncut_step_tokens=limits.step_tokens if uncut else 0,
        step_sequences=min(sequences, *(each.most_sequences for each in sized)),
    )


def ample_step_tokens(threads: int) -> int:
    """On a CPU, a larger step costs memory for its activations, and pays only where it gives more threads a share."""
    return max(128, 32 * threads)


def _step_tokens(manifests: list[Manifest], settings: EngineSettings) -> int:
    most = min(manifest.decoder.limits.step_tokens for manifest in manifests)
    if (settings.max_batch_tokens or 0) > most:
        raise SettingsError(
            f"--max-batch-tokens is {settings.max_batch_tokens}, but the bundle was compiled for at most {most} tokens "
            "a step. Lower it or leave it out."
        )
    ample = ample_step_tokens(settings.threads or default_threads()) if manifests[0].target.device == "cpu" else most
    return settings.max_batch_tokens or min(ample, most)
