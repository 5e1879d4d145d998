"""Run-time choices, and the sizes that follow from them. None but `cache_reuse` can change an answer."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from precast.runtime.bundle.manifest import Manifest
from precast.runtime.errors import SettingsError
from precast.runtime.host.resources import format_bytes, usable_cores

DEFAULT_CACHE_TOKENS = 32_768
DEFAULT_CACHE_BYTES = 4_000_000_000
SMALLEST_DEFAULT_CONTEXT = 256
WORKING_BYTES = 100_000_000
"""Set aside for activations, logits and requests."""
GPU_WORKING_BYTES = 500_000_000
"""On a GPU, also for the parts of attention, kernels and graphs."""
MAX_THREADS = 1024
WINDOW_SHARE = 8
"""However short memory is, a sliding window's pool has one in this many of the cache's pages beyond one sequence's."""
LEAST_STATES = 2
"""One for a request, and one for the checkpoint that it resumes from."""
TOKENS_PER_CHECKPOINT = 512
LEAST_CHECKPOINTS, MOST_CHECKPOINTS = 8, 512


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineSettings:
    """None stands for what fits the model and the machine."""

    threads: int | None = None
    max_context: int | None = None
    kv_cache_tokens: int | None = None
    max_batch_tokens: int | None = None
    cache_reuse: int = 0
    speculation: bool = True
    draft: Path | None = None
    """The bundle of a small model with the same tokenizer."""
    mlock: bool = False
    device: int | None = None
    """Which GPU runs a bundle that was compiled for one."""

    def __post_init__(self) -> None:
        for name in ("threads", "max_context", "kv_cache_tokens", "max_batch_tokens", "cache_reuse", "device"):
            value = getattr(self, name)
            least = {"cache_reuse": 0, "device": 0, "max_context": 2}.get(name, 1)
            if not (isinstance(value, int) and value >= least) and (value is not None or name == "cache_reuse"):
                raise SettingsError(
                    f"--{name.replace('_', '-')} must be a whole number of at least {least}, not {value!r}."
                )
        if self.threads is not None and self.threads > MAX_THREADS:
            raise SettingsError(f"--threads can be at most {MAX_THREADS}, not {self.threads}.")
        if self.draft is not None and not self.speculation:
            raise SettingsError("--draft has no use with --no-speculation. Leave out one of them.")


@dataclass(frozen=True, slots=True)
class WindowPool:
    """The pages of all layers that have one sliding window."""

    window: int
    pages: int
    page_bytes: int


@dataclass(frozen=True, slots=True)
class StatePool:
    """The slots of recurrent layers, each of which holds the state of one sequence."""

    slots: int
    """Not counting the scratch slot."""
    checkpoints: int
    """The most slots that are kept to resume from."""
    slot_bytes: int

    @property
    def requests(self) -> int:
        """The most that run at once. They leave up to a third of the slots, so that load does not end all reuse."""
        return self.slots - min(self.checkpoints, -(-self.slots // 3))


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    context: int
    pages: int
    """Not counting the scratch page."""
    page_tokens: int
    page_bytes: int
    """Of the layers that see everything."""
    weight_bytes: int
    step_tokens: int
    step_sequences: int
    windows: tuple[WindowPool, ...] = ()
    states: StatePool | None = None

    @property
    def cache_bytes(self) -> int:
        """Of the pages. The slots of `states` come on top."""
        return self.pages * self.page_bytes + sum(pool.pages * pool.page_bytes for pool in self.windows)


class _Prices:
    """The memory that a cache of some number of pages takes, with the least that its windows can do with."""

    def __init__(self, manifests: Sequence[Manifest], step_tokens: int) -> None:
        groups = [group for manifest in manifests for group in manifest.paged_groups]
        self.page_bytes = sum(group.page_bytes for group in groups if not group.window)
        # One sequence needs a window and a step's tokens, which may start anywhere in a page.
        self._lone = [
            WindowPool(
                window,
                -(-(window + step_tokens) // groups[0].page_tokens) + 1,
                sum(group.page_bytes for group in groups if group.window == window),
            )
            for window in sorted({group.window for group in groups if group.window})
        ]

    def windows(self, pages: int, spare_bytes: int = 0) -> tuple[WindowPool, ...]:
        extra = pages // WINDOW_SHARE + max(spare_bytes, 0) // (sum(pool.page_bytes for pool in self._lone) or 1)
        return tuple(replace(pool, pages=min(pages, pool.pages + extra)) for pool in self._lone)

    def of(self, pages: int) -> int:
        return pages * self.page_bytes + sum(pool.pages * pool.page_bytes for pool in self.windows(pages))

    def most_pages(self, memory: int) -> int:
        return bisect.bisect_right(range(1, 2**40), memory, key=self.of)


def checkpoints_for(cache_tokens: int) -> int:
    return min(max(cache_tokens // TOKENS_PER_CHECKPOINT, LEAST_CHECKPOINTS), MOST_CHECKPOINTS)


def fit(manifests: Sequence[Manifest], settings: EngineSettings, memory: int) -> Capacity:
    """Size the cache and context of a model, followed by its draft model if any, for `memory` free bytes."""
    model = manifests[0]
    on_cpu = model.target.device == "cpu"
    page_tokens = model.cache_groups[0].page_tokens
    most_tokens = min(manifest.limits.step_tokens for manifest in manifests)
    # A larger step costs memory for its activations, and pays only where it gives more threads a share of attention.
    ample_tokens = max(128, 32 * (settings.threads or usable_cores())) if on_cpu else most_tokens
    step_tokens = settings.max_batch_tokens or min(ample_tokens, most_tokens)
    if step_tokens > most_tokens:
        raise SettingsError(
            f"--max-batch-tokens is {step_tokens}, but the bundle was compiled for at most {most_tokens} tokens "
            "a step. Lower it or leave it out."
        )
    prices = _Prices(manifests, step_tokens)
    weight_bytes = sum(tensor.size for manifest in manifests for tensor in manifest.tensors)
    working_bytes = WORKING_BYTES if on_cpu else GPU_WORKING_BYTES * len(manifests)
    least_state_bytes = (LEAST_STATES + 1) * model.state_bytes
    spare_bytes = memory - weight_bytes - working_bytes - least_state_bytes
    spare_pages = prices.most_pages(spare_bytes)
    step_sequences = min(step_tokens, *(manifest.limits.step_sequences for manifest in manifests))
    on_cuda = model.target.device == "cuda"
    # The memory of a CUDA device is no use to the rest of the machine, so take most of it.
    ample_bytes = spare_bytes * 9 // 10 if on_cuda else spare_bytes * 3 // 4
    most_bytes = ample_bytes if on_cuda or settings.kv_cache_tokens else DEFAULT_CACHE_BYTES

    def pages_for(tokens: int) -> int:
        return -(-tokens // page_tokens)

    def further_state_bytes(pages: int, budget: int) -> int:
        """Return the memory for slots beyond the least, up to one for each request and each checkpoint."""
        slots = min(step_sequences, pages) + checkpoints_for(pages * page_tokens)
        return max(0, min((slots - LEAST_STATES) * model.state_bytes, budget, most_bytes))

    if settings.max_context is not None and settings.max_context > model.limits.context:
        raise SettingsError(
            f"--max-context is {settings.max_context}, but {model.name} has a context of "
            f"{model.limits.context} tokens. Lower it or leave it out."
        )
    if settings.kv_cache_tokens is not None:
        pages = pages_for(settings.kv_cache_tokens)
        remedy = "Lower --kv-cache-tokens"
        if settings.max_context is not None and settings.max_context > pages * page_tokens:
            raise SettingsError(
                f"--max-context is {settings.max_context}, but --kv-cache-tokens is {settings.kv_cache_tokens}. "
                "The cache must hold at least one whole context."
            )
    else:
        if on_cuda:
            ample = min(model.limits.step_sequences * pages_for(model.limits.context), spare_pages * 9 // 10)
        else:
            ample = min(pages_for(DEFAULT_CACHE_TOKENS), prices.most_pages(DEFAULT_CACHE_BYTES), spare_pages * 3 // 4)
        if model.state_bytes:
            ample = min(ample, prices.most_pages(ample_bytes - further_state_bytes(ample, ample_bytes // 2)))
        pages = max(ample, pages_for(settings.max_context or min(SMALLEST_DEFAULT_CONTEXT, model.limits.context)))
        remedy = "Lower --max-context"
    if pages > spare_pages:
        remedy = (
            f"{remedy} to {spare_pages * page_tokens} or less, or compile with --kv-dtype q8"
            if spare_pages > 0
            else "Free some memory, or use a smaller model or --quant q4"
        )
        for_states = f", {format_bytes(least_state_bytes)} for recurrent states" if model.state_bytes else ""
        raise SettingsError(
            f"{model.name} needs {format_bytes(weight_bytes)} for weights, {format_bytes(prices.of(pages))} for a "
            f"cache of {pages * page_tokens} tokens{for_states} and {format_bytes(working_bytes)} to work in, "
            f"but {format_bytes(memory)} of {'memory' if on_cpu else 'GPU memory'} is available. {remedy}."
        )

    # States and then windows get what is left of the budget, for more sequences at once and for the prefix cache.
    states, state_bytes = None, further_state_bytes(pages, ample_bytes - prices.of(pages))
    if model.state_bytes:
        slots = LEAST_STATES + state_bytes // model.state_bytes
        states = StatePool(slots, min(checkpoints_for(pages * page_tokens), slots - 1), model.state_bytes)
    budget = min(spare_bytes * 3 // 4 - state_bytes, most_bytes)
    return Capacity(
        context=settings.max_context or min(model.limits.context, pages * page_tokens),
        pages=pages,
        page_tokens=page_tokens,
        page_bytes=prices.page_bytes,
        windows=prices.windows(pages, budget - prices.of(pages)),
        weight_bytes=weight_bytes,
        step_tokens=step_tokens,
        step_sequences=min(step_sequences, states.requests) if states else step_sequences,
        states=states,
    )
