"""Sizes an engine for the machine, and puts its parts together."""

from dataclasses import dataclass

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.manifest import encode
from precast.runtime.cache.disk import DiskCache, Part
from precast.runtime.cache.folder import PageFolder
from precast.runtime.cache.groups import KINDS, Cache
from precast.runtime.cache.manager import Manager
from precast.runtime.cache.sizing import Capacity, fit
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.program import open_gpu
from precast.runtime.engine import self_test
from precast.runtime.engine.executor import Executor
from precast.runtime.engine.pacing import Pacer
from precast.runtime.engine.scheduler import Scheduler
from precast.runtime.engine.speculation import Drafter, DraftModel, PromptLookup
from precast.runtime.engine.step import EngineCore
from precast.runtime.engine.tower import Tower
from precast.runtime.errors import SettingsError
from precast.runtime.host.resources import available_memory, default_threads, format_bytes
from precast.runtime.settings import PROMPT_CACHE_GB, EngineSettings


@dataclass(frozen=True, slots=True)
class Loaded:
    core: EngineCore
    capacity: Capacity
    description: list[str]


def load(bundle: Bundle, settings: EngineSettings, tokenizer: Tokenizer, memory: int | None = None) -> Loaded:
    manifest, decoder = bundle.manifest, bundle.manifest.decoder
    vocabulary = min(tokenizer.size, decoder.vocab_size)
    bundles, notes = [bundle], []
    draft = None if settings.draft is None else Bundle.open(settings.draft)
    if draft and (obstacle := _cannot_rewind(draft)):
        notes.append(f"Drafts   by {draft.manifest.name} are off: its {obstacle}")
    elif draft:
        _check_draft(bundle, draft, tokenizer, vocabulary)
        bundles.append(draft)
    if manifest.adapters:
        notes.append(f"Adapters {', '.join(each.describe() for each in manifest.adapters)}")
    can_shift = all(group.can_shift for each in bundles for group in each.manifest.decoder.cache_groups)
    if settings.cache_reuse:
        notes.append(
            f"Reuse    of moved runs of {settings.cache_reuse} tokens or more, which is approximate"
            if can_shift
            else "Reuse    is off: this model's cache cannot shift, so moved text is recomputed"
        )

    gpu = open_gpu(bundle, settings.device)
    if gpu and settings.mlock:
        raise SettingsError("--mlock has no use with a GPU bundle, whose weights are on the device. Leave it out.")
    free = gpu.free_memory() if gpu else available_memory()
    free = free if memory is None else min(free, memory)
    capacity = fit([each.manifest for each in bundles], settings, free, integrated=bool(gpu and gpu.shares_memory))
    cache = Cache(capacity.managers, settings.cache_reuse if can_shift else 0)
    threads = settings.threads or default_threads()
    executors = []
    for each in bundles:
        if settings.mlock:
            each.lock_weights()
        executors.append(Executor.open(each, cache, threads, settings.device, drafts=each is not bundle))
        if gpu:
            self_test.verify(each, executors[-1], capacity.step_tokens)

    if settings.prompt_cache is not None:
        # A manifest has the hashes of the weights and libraries. All CPUs give the same bits, but not all GPUs.
        identity = b"".join(encode(each.manifest) for each in bundles) + (gpu.identity if gpu else "").encode()
        limit = int(1e9 * (settings.prompt_cache_gb or PROMPT_CACHE_GB))
        attach_disk(executors, PageFolder(settings.prompt_cache.expanduser(), limit, identity))
        notes.append(f"Disk     up to {format_bytes(limit)} of cached prompts in {settings.prompt_cache}")

    drafter: Drafter | None = None
    speculation = "off"
    if draft in bundles:
        relative_size = capacity.weight_bytes / manifest.resident_bytes - 1
        drafter = DraftModel(executors[1], vocabulary, capacity.step_tokens, relative_size)
        speculation = f"by {bundles[1].manifest.name}"
    elif settings.speculation:
        drafter, speculation = PromptLookup(capacity.step_tokens), "by prompt lookup"
    if flags := decoder.split.flags(decoder.layers):
        notes.append(f"Split    {flags}: {format_bytes(manifest.host_bytes)} more of weights, on {threads} CPU threads")
    tower = None
    if encoder := manifest.components.image_encoder:
        tower = Tower(executors[0].program, encoder, decoder.hidden_size, capacity.step_tokens)
        size = format_bytes(sum(tensor.size for tensor in manifest.tensors if tensor.for_images))
        notes.append(f"Images   by an encoder of {size}, which is loaded with the first one")
    core = EngineCore(
        scheduler=Scheduler(cache, capacity, Pacer.for_model(manifest)),
        executor=executors[0],
        drafter=drafter,
        vocabulary=vocabulary,
        stop_tokens=manifest.text.stop_tokens,
        suppress_tokens=manifest.text.suppress_tokens,
        token_bytes=tokenizer.token_bytes,
        tower=tower,
    )

    place = f"GPU {gpu.index} ({gpu.name})" if gpu else f"{threads} thread{'s' * (threads > 1)}"
    shortened = settings.max_context is None and capacity.context < decoder.limits.context
    description = [
        f"Model    {manifest.name}, {manifest.quantization} weights, context of {capacity.context:,} tokens"
        + f" (of {decoder.limits.context:,}: see --max-context)" * shortened,
        f"Kernels  {bundle.library.variant} on {place}, speculation {speculation}",
        f"Memory   {format_bytes(capacity.weight_bytes)} of weights{', pinned' * settings.mlock}, and up to "
        f"{format_bytes(capacity.cache_bytes)} for {cache.pool.size * cache.page_tokens:,} "
        f"cached tokens in {decoder.kv_dtype}",
        *(line for manager in capacity.managers for line in manager.describe(capacity.step_sequences)),
    ]
    return Loaded(core, capacity, description + notes)


def attach_disk(executors: list[Executor], folder: PageFolder) -> None:
    """Have the cache that some executors share keep its pages in a folder too."""
    cache = executors[0].cache
    parts: dict[Manager, list[Part]] = {manager: [] for manager in cache.managers}
    for executor in executors:
        for index, group in enumerate(executor.groups):
            parts[cache.manager_of(group)].append(Part(executor.program, index, group.page_bytes))
    cache.disk = DiskCache(folder, parts)


def _cannot_rewind(bundle: Bundle) -> str | None:
    """Return why a model cannot draft for another, if it cannot."""
    for group in bundle.manifest.decoder.cache_groups:
        if not KINDS[group.kind].can_rewind:
            return f"{group.kind} layers cannot take back a rejected token"
    return None


def same_tokens(bundle: Bundle, other: Bundle, tokenizer: Tokenizer) -> bool:
    """Tell whether every id means the same text to two models. `tokenizer` is the first one's."""
    if bundle.tokenizer_json == other.tokenizer_json:
        return True
    return tokenizer.vocabulary() == Tokenizer(other.tokenizer_json).vocabulary()


def _check_draft(bundle: Bundle, draft: Bundle, tokenizer: Tokenizer, vocabulary: int) -> None:
    if draft.manifest.target.device != bundle.manifest.target.device:
        raise SettingsError(
            f"{draft.manifest.name} cannot draft for {bundle.manifest.name}: they run on different devices. "
            f"Compile it with --target {bundle.manifest.target.name}, and give --draft that bundle."
        )
    if draft.manifest.decoder.vocab_size < vocabulary or not same_tokens(bundle, draft, tokenizer):
        raise SettingsError(
            f"{draft.manifest.name} cannot draft for {bundle.manifest.name}: their tokenizers differ. "
            "Give --draft a smaller model of the same family."
        )
