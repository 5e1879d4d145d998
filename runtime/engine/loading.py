"""Sizes an engine for the machine, and puts its parts together."""

from collections.abc import Sequence
from dataclasses import dataclass

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.programs import open_gpu, open_program
from precast.runtime.engine import self_test
from precast.runtime.engine.executor import Executor
from precast.runtime.engine.pacing import Pacer
from precast.runtime.engine.scheduler import Scheduler
from precast.runtime.engine.speculation import Drafter, DraftModel, PromptLookup
from precast.runtime.engine.step import Worker
from precast.runtime.errors import SettingsError
from precast.runtime.host.resources import available_memory, format_bytes, usable_cores
from precast.runtime.settings import Capacity, EngineSettings, WindowPool, fit


@dataclass(frozen=True, slots=True)
class Loaded:
    worker: Worker
    capacity: Capacity
    description: list[str]


def load(bundle: Bundle, settings: EngineSettings, tokenizer: Tokenizer, memory: int | None = None) -> Loaded:
    manifest = bundle.manifest
    vocabulary = min(tokenizer.size, manifest.vocab_size)
    bundles = [bundle]
    draft = None if settings.draft is None else Bundle.open(settings.draft)
    # A wrong guess cannot be taken back out of a recurrent state.
    if draft and not manifest.state_bytes and not draft.manifest.state_bytes:
        _check_draft(bundle, draft, tokenizer, vocabulary)
        bundles.append(draft)
    gpu = open_gpu(bundle, settings.device)
    if gpu and settings.mlock:
        raise SettingsError("--mlock has no use with a GPU bundle, whose weights are on the device. Leave it out.")
    free = gpu.free_memory() if gpu else available_memory()
    capacity = fit([each.manifest for each in bundles], settings, free if memory is None else min(free, memory))
    threads = settings.threads or usable_cores()
    if settings.mlock:
        for each in bundles:
            each.lock_weights()
    slots = capacity.states.slots if capacity.states else 0
    executor = open_executor(bundle, capacity.pages, threads, settings.device, capacity.windows, slots)

    drafter: Drafter | None = None
    speculation = "off"
    if draft in bundles:
        own_bytes = sum(tensor.size for tensor in manifest.tensors)
        guesser = open_executor(bundles[1], capacity.pages, threads, settings.device, capacity.windows)
        drafter = DraftModel(guesser, vocabulary, capacity.step_tokens, capacity.weight_bytes / own_bytes - 1)
        speculation = f"by {bundles[1].manifest.name}"
    elif settings.speculation and not manifest.state_bytes:
        drafter, speculation = PromptLookup(capacity.step_tokens), "by prompt lookup"

    place = f"GPU {gpu.index} ({gpu.name})" if gpu else f"{threads} thread{'s' * (threads > 1)}"
    description = [
        f"Model    {manifest.name}, {manifest.quantization} weights, context of {capacity.context:,} tokens",
        f"Kernels  {bundle.library.variant} on {place}, speculation {speculation}",
        f"Memory   {format_bytes(capacity.weight_bytes)} of weights{', pinned' * settings.mlock}, and up to "
        f"{format_bytes(capacity.cache_bytes)} for {capacity.pages * capacity.page_tokens:,} "
        f"cached tokens in {manifest.cache_groups[0].dtype}",
    ]
    for pool in capacity.windows:
        description.append(
            f"Window   {pool.pages * capacity.page_tokens:,} tokens for the layers that see the last {pool.window:,}"
        )
    if states := capacity.states:
        description.append(
            f"States   up to {format_bytes(states.slots * states.slot_bytes)} for {states.slots} recurrent states: "
            f"at most {capacity.step_sequences} running and {states.checkpoints} kept as checkpoints"
        )
    if settings.speculation and manifest.state_bytes:
        unused = ", so --draft is not used" if draft else ""
        description.append(f"Guesses  are off: recurrent layers cannot take back a wrong one{unused}")
    elif draft and draft not in bundles:
        description.append(
            f"Guesses  by {draft.manifest.name} are off: its recurrent layers cannot take back a wrong one"
        )
    if settings.max_context is None and capacity.context < manifest.limits.context:
        description[0] += f" (of {manifest.limits.context:,}: see --max-context)"
    can_shift = all(group.can_shift for each in bundles for group in each.manifest.cache_groups)
    if settings.cache_reuse:
        description.append(
            f"Reuse    of moved runs of {settings.cache_reuse} tokens or more, which is approximate"
            if can_shift
            else "Reuse    is off: this model's cache cannot shift, so moved text is recomputed"
        )

    pacer = Pacer.for_model(manifest)
    worker = Worker(
        scheduler=Scheduler(capacity, pacer, settings.cache_reuse if can_shift else 0),
        executor=executor,
        pacer=pacer,
        drafter=drafter,
        vocabulary=vocabulary,
        stop_tokens=manifest.text.stop_tokens,
        token_bytes=tokenizer.token_bytes,
    )
    return Loaded(worker, capacity, description)


def open_executor(
    bundle: Bundle,
    pages: int,
    threads: int,
    device: int | None = None,
    windows: Sequence[WindowPool] = (),
    state_slots: int = 1,
) -> Executor:
    """Load a bundle's code, with `pages` pages beside the scratch page in each pool that is not sized otherwise."""
    sizes: dict[int | None, int] = {pool.window: pool.pages for pool in windows}
    counts = [sizes.get(group.window, pages) + 1 for group in bundle.manifest.paged_groups]
    if bundle.manifest.state_bytes:
        counts.append(state_slots + 1)
    program = open_program(bundle, counts, threads, device)
    if bundle.manifest.target.device != "cpu":
        self_test.verify(bundle, program)
    return Executor(program, bundle.manifest)


def same_tokens(bundle: Bundle, other: Bundle, tokenizer: Tokenizer) -> bool:
    """Tell whether every id means the same text to two models. `tokenizer` is the first one's."""
    if bundle.tokenizer_json == other.tokenizer_json:
        return True
    return tokenizer.vocabulary() == Tokenizer(other.tokenizer_json).vocabulary()


def _check_draft(bundle: Bundle, draft: Bundle, tokenizer: Tokenizer, vocabulary: int) -> None:
    draft.require_decoder()
    if draft.manifest.target.device != bundle.manifest.target.device:
        raise SettingsError(
            f"{draft.manifest.name} cannot draft for {bundle.manifest.name}: they run on different devices. "
            f"Compile it with --target {bundle.manifest.target.name}, and give --draft that bundle."
        )
    if draft.manifest.vocab_size < vocabulary or not same_tokens(bundle, draft, tokenizer):
        raise SettingsError(
            f"{draft.manifest.name} cannot draft for {bundle.manifest.name}: their tokenizers differ. "
            "Give --draft a smaller model of the same family."
        )
