"""A stand-in for a compiled model, whose logits depend on exactly what it reads back from its cache.

A slot holds its token, its position and a hash of everything before it. So a wrong page, slot or length
anywhere changes the logits, as it would in a real model, and a step costs microseconds. A recurrent state
holds a count of tokens and a running hash of them, so a token that it misses or takes twice shows too.
"""

import bisect
import dataclasses
import functools
import zlib

import msgspec
import numpy as np

from precast.runtime.bundle.manifest import (
    CacheGroup,
    Components,
    Decoder,
    Limits,
    Manifest,
    Target,
    Tensor,
    TensorFormat,
    Text,
)
from precast.runtime.cache.groups import Cache
from precast.runtime.cache.sequence import Sequence
from precast.runtime.cache.sizing import fit
from precast.runtime.engine.executor import Executor
from precast.runtime.engine.pacing import Pacer
from precast.runtime.engine.scheduler import Scheduler
from precast.runtime.engine.speculation import DraftModel, PromptLookup
from precast.runtime.engine.step import EngineCore
from precast.runtime.errors import SettingsError
from precast.runtime.request import Request, Sampling
from precast.runtime.settings import EngineSettings
from support.sampling import sample_on_cpu

PAGE = 16
STATE_BYTES = 16
VOCABULARY = 50
"""The head has a few rows more."""
STOP_TOKENS = (47, 48, 49)


def fake_manifest(*, context=256, page_bytes=PAGE * 24, weight_bytes=64_000, windows=(None,), state_bytes=()):
    """It has a paged group for each of `windows`, and a recurrent one for each of `state_bytes`."""
    groups = [CacheGroup("window" if size else "full", 1, "f32", PAGE, page_bytes, not size, size) for size in windows]
    groups += [CacheGroup("recurrent", 3, "f32", PAGE, size, False) for size in state_bytes]
    decoder = Decoder(
        vocab_size=VOCABULARY + 3,
        hidden_size=2,
        limits=Limits(context=context, step_tokens=512, step_sequences=128, head_rows=32, top_k=20),
        cache_groups=tuple(groups),
        functions={},
    )
    return Manifest(
        format_version=1,
        abi_version=1,
        tvm_version="",
        name="fake",
        config={},
        quantization="none",
        target=Target("native", "linux", "x86_64", ()),
        components=Components(decoder=decoder),
        text=Text(STOP_TOKENS, {}, {}),
        tensors=(Tensor("weights", (160, 100), TensorFormat("f32"), weight_bytes),),
        files={},
    )


@functools.lru_cache(maxsize=4096)
def _noise(seed):
    return np.random.default_rng(seed).normal(size=VOCABULARY + 3).astype(np.float32)


class FakeProgram:
    def __init__(self, groups, pages, noise):
        self.groups = groups
        self.pools = [np.zeros((count, group.page_bytes), np.uint8) for group, count in zip(groups, pages, strict=True)]
        self.noise = noise
        self.steps = []

    def slots(self, group):
        return self.pools[group].view(np.int64).reshape(-1, 3)

    def step(self, inputs):
        tokens, query_starts = inputs["token_ids"], inputs["query_starts"]
        assert len(inputs["output_rows"]) >= 1
        self.steps.append(np.diff(query_starts).tolist())
        hidden = np.stack([tokens, 0 * tokens], axis=1).astype(np.float32)
        for index, group in enumerate(self.groups):
            (self._recur if group.kind == "recurrent" else self._attend)(hidden, inputs, index)
        return hidden[inputs["output_rows"]]

    def _attend(self, hidden, inputs, group):
        tokens, positions, query_starts = inputs["token_ids"], inputs["positions"], inputs["query_starts"]
        cache, slots, table = self.slots(group), inputs[f"slots{group}"], inputs[f"page_table{group}"]
        assert len(set(slots.tolist())) == len(slots), "two tokens write one slot"
        for sequence, length in enumerate(inputs["kv_lengths"]):
            own = (table[sequence, :, None] * PAGE + np.arange(PAGE)).ravel()
            assert positions[query_starts[sequence + 1] - 1] == length - 1
            for row in range(query_starts[sequence], query_starts[sequence + 1]):
                cache[slots[row]] = tokens[row], positions[row], 0
                digest = zlib.crc32(cache[own[: positions[row] + 1][-(self.groups[group].window or 0) :]].tobytes())
                cache[slots[row], 2] = digest
                hidden[row, 1] = (int(hidden[row, 1]) + digest) % 4000

    def _recur(self, hidden, inputs, group):
        query_starts, states = inputs["query_starts"], self.pools[group].view(np.int64)
        state_in, state_out = inputs[f"state_in{group}"], inputs[f"state_out{group}"]
        for sequence, (source, destination) in enumerate(zip(state_in, state_out, strict=True)):
            assert destination not in np.delete([state_in, state_out], sequence, axis=1), "a state is not its own"
            states[destination] = states[source] if source else 0
            for row in range(query_starts[sequence], query_starts[sequence + 1]):
                digest = zlib.crc32(states[destination].tobytes() + hidden[row].tobytes())
                states[destination] = states[destination, 0] + 1, digest
                hidden[row, 1] = digest % 4000

    def head(self, hidden):
        """Mostly a function of the last token, so that answers repeat themselves and some drafts are right."""
        assert len(hidden) <= 32
        logits = np.stack([2 * _noise(5000 + int(token)) + self.noise * _noise(int(rest)) for token, rest in hidden])
        logits[:, VOCABULARY:] += 3
        return logits

    def log_softmax(self, logits):
        shifted = logits - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    def top_k(self, values, k):
        return np.argsort(-values, axis=1, kind="stable")[:, :k].astype(np.int32)

    def sample(self, logits, orders):
        picks = sample_on_cpu(logits, orders)
        return lambda: picks

    def read_page(self, group, page):
        return self.pools[group][page].copy()

    def write_page(self, group, page, data):
        self.pools[group][page] = data

    def edit_pool(self, function, group, first, second):
        if function == "copy_pages":
            self.slots(group)[second] = self.slots(group)[first]
        else:
            self.slots(group)[first, 1] += second


def change_decoder(bundle, **fields):
    components = Components(decoder=msgspec.structs.replace(bundle.manifest.decoder, **fields))
    bundle.manifest = msgspec.structs.replace(bundle.manifest, components=components)


def tightest_fit(manifests, settings, _memory=None, **_device):
    """Size a cache for the least memory that will do, which leaves its windows the smallest pools."""

    def fits(memory):
        try:
            return bool(fit(manifests, settings, memory))
        except SettingsError:
            return False

    return fit(manifests, settings, bisect.bisect_left(range(10**10), True, key=fits))


def with_states(capacity, slots, checkpoints=None):
    """Unlike `fit`, this lets requests take every slot."""
    *paged, states = capacity.managers
    states = dataclasses.replace(states, pages=slots, checkpoints=checkpoints or slots - 1)
    return dataclasses.replace(capacity, managers=[*paged, states], step_sequences=min(capacity.step_tokens, 128))


def fake_core(
    *,
    pages=32,
    step_tokens=512,
    cache_reuse=0,
    drafter=None,
    context=256,
    windows=(None,),
    tight=False,
    states=0,
    checkpoints=None,
    recurrent_groups=1,
):
    """Where the model has a sliding window, its draft model has another. With `states` slots, it is a hybrid."""
    state_bytes = [STATE_BYTES] * recurrent_groups if states else ()
    manifests = [fake_manifest(context=context, windows=windows, state_bytes=state_bytes)]
    if drafter == "model":
        manifests.append(fake_manifest(context=context, windows=[window and window + 7 for window in windows]))
    settings = EngineSettings(kv_cache_tokens=pages * PAGE, max_batch_tokens=step_tokens)
    capacity = (tightest_fit if tight else fit)(manifests, settings, 10**10)
    if states:
        capacity = with_states(capacity, states, checkpoints)
    cache = Cache(capacity.managers, cache_reuse)

    def executor(manifest, noise):
        groups = manifest.decoder.cache_groups
        program = FakeProgram(groups, [cache.manager_of(group).pool.size + 1 for group in groups], noise)
        return Executor(program, manifest.decoder, cache)

    if drafter == "model":
        drafter = DraftModel(executor(manifests[1], 0.1), VOCABULARY, step_tokens, 0.05)
    elif drafter == "lookup":
        drafter = PromptLookup(step_tokens)
    return EngineCore(
        scheduler=Scheduler(cache, capacity, Pacer(doubling_position=1000)),
        executor=executor(manifests[0], 0.3),
        drafter=drafter,
        vocabulary=VOCABULARY,
        stop_tokens=STOP_TOKENS,
        token_bytes=lambda token: b"\n" if token == 0 else b"w%d" % token,
    )


def tokens_from(seed, count, vocabulary=40):
    return tuple(np.random.default_rng(seed).integers(0, vocabulary, count).tolist())


def request_for(prompt, *, sampling=None, **fields):
    """A greedy request for a few tokens and their logprobs, unless told otherwise."""
    defaults = {"seed": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 2}
    return Request(prompt=tuple(prompt), sampling=sampling or Sampling(temperature=0), **defaults | fields)


def run_together(core, requests, context=256, guides=None):
    """Return the results of each request."""
    results = {Sequence(request, context): [] for request in requests}
    for sequence, guide in zip(results, guides or [None] * len(results), strict=True):
        core.add(sequence, guide)
    while core.busy:
        for sequence, result in core.step():
            results[sequence].append(result)
    return list(results.values())


def bits(events):
    """What the promise covers: everything but the count of cached tokens."""
    return [(event.token, event.logprob, event.finish, event.prompt_logprobs) for event in events]
