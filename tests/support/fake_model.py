"""A stand-in for a compiled model, whose logits depend on exactly what it reads back from its cache.

A slot holds its token, its position and a hash of everything before it. So a wrong page, slot or length
anywhere changes the logits, as it would in a real model, and a step costs microseconds. A recurrent state
holds a count of tokens and a running hash of them, so a token that it misses or takes twice shows too.
"""

import bisect
import dataclasses
import functools
import zlib

import numpy as np

from precast.runtime.bundle.manifest import CacheGroup, Limits, Manifest, Target, Tensor, TensorFormat, Text
from precast.runtime.engine.executor import Executor
from precast.runtime.engine.pacing import Pacer
from precast.runtime.engine.scheduler import Scheduler
from precast.runtime.engine.sequence import Progress
from precast.runtime.engine.speculation import DraftModel, PromptLookup
from precast.runtime.engine.step import Worker
from precast.runtime.errors import SettingsError
from precast.runtime.request import Request, Sampling
from precast.runtime.settings import EngineSettings, StatePool, fit

PAGE = 16
STATE_BYTES = 16
VOCABULARY = 50
"""The head has a few rows more."""
STOP_TOKENS = (47, 48, 49)


def fake_manifest(
    *, context=256, page_bytes=PAGE * 24, weight_bytes=64_000, can_shift=True, windows=(None,), state_bytes=0
):
    recurrent = (CacheGroup("recurrent", 3, "f32", PAGE, state_bytes, False),) if state_bytes else ()
    return Manifest(
        format_version=1,
        abi_version=1,
        tvm_version="",
        name="fake",
        config={},
        quantization="none",
        vocab_size=VOCABULARY + 3,
        hidden_size=2,
        target=Target("native", "linux", "x86_64", ()),
        limits=Limits(context=context, step_tokens=512, step_sequences=128, head_rows=32, top_k=20),
        cache_groups=tuple(
            CacheGroup("window" if window else "full", 1, "f32", PAGE, page_bytes, can_shift and not window, window)
            for window in windows
        )
        + recurrent,
        text=Text(STOP_TOKENS, {}, {}),
        tensors=(Tensor("weights", (160, 100), TensorFormat("f32"), weight_bytes),),
        files={},
    )


@functools.lru_cache(maxsize=4096)
def _noise(seed):
    return np.random.default_rng(seed).normal(size=VOCABULARY + 3).astype(np.float32)


class FakeProgram:
    def __init__(self, pages, noise=0.3, windows=((None, None),), state_slots=0):
        """`windows` has the window of each paged group, and its own count of pages if it has one."""
        self.windows = [window for window, _ in windows]
        self.pools = [np.zeros((own or pages, PAGE * 24), np.uint8) for _, own in windows]
        if state_slots:
            self.pools.append(np.zeros((state_slots, STATE_BYTES), np.uint8))
        self.slots = self.pools[0].view(np.int64).reshape(-1, 3)
        self.noise = noise
        self.steps = []

    def step(self, tokens, positions, query_starts, kv_lengths, output_rows, indices):
        assert len(output_rows) >= 1
        self.steps.append(np.diff(query_starts).tolist())
        hidden = np.stack([tokens, 0 * tokens], axis=1).astype(np.float32)
        assert len(indices) == len(self.pools)
        for pool, window, (slots, table) in zip(self.pools, self.windows, indices, strict=False):
            assert len(set(slots.tolist())) == len(slots), "two tokens write one slot"
            cache = pool.view(np.int64).reshape(-1, 3)
            for sequence, length in enumerate(kv_lengths):
                own = (table[sequence, :, None] * PAGE + np.arange(PAGE)).ravel()
                assert positions[query_starts[sequence + 1] - 1] == length - 1
                for row in range(query_starts[sequence], query_starts[sequence + 1]):
                    cache[slots[row]] = tokens[row], positions[row], 0
                    digest = zlib.crc32(cache[own[: positions[row] + 1][-(window or 0) :]].tobytes())
                    cache[slots[row], 2] = digest
                    hidden[row, 1] = (int(hidden[row, 1]) + digest) % 4000
        if len(self.pools) > len(self.windows):
            self._recur(hidden, query_starts, *indices[-1])
        return hidden[output_rows]

    def _recur(self, hidden, query_starts, state_in, state_out):
        states = self.pools[-1].view(np.int64)
        for sequence, (source, destination) in enumerate(zip(state_in, state_out, strict=True)):
            assert destination not in np.delete([state_in, state_out], sequence, axis=1), "a state is not its own"
            states[destination] = states[source] if source else 0
            for row in range(query_starts[sequence], query_starts[sequence + 1]):
                digest = zlib.crc32(states[destination].tobytes() + hidden[row].tobytes())
                states[destination] = states[destination, 0] + 1, digest
                hidden[row, 1] = digest % 4000

    def head(self, hidden):
        """Mostly a function of the last token, so that answers repeat themselves and some guesses are right."""
        assert len(hidden) <= 32
        logits = np.stack([2 * _noise(5000 + int(token)) + self.noise * _noise(int(rest)) for token, rest in hidden])
        logits[:, VOCABULARY:] += 3
        return logits

    def log_softmax(self, logits):
        shifted = logits - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    def top_k(self, values, k):
        return np.argsort(-values, axis=1, kind="stable")[:, :k].astype(np.int32)

    @staticmethod
    def exp(values):
        assert values.dtype == np.float32 and (values <= 0).all()
        return np.where(values < -87, np.float32(0), np.exp(np.maximum(values, np.float32(-87))))

    def copy_pages(self, group, sources, destinations):
        self.slots[destinations] = self.slots[sources]

    def rotate_keys(self, group, slots, distance):
        self.slots[slots, 1] += distance


def tightest_fit(manifests, settings, _memory=None):
    """Size a cache for the least memory that will do, which leaves its windows the smallest pools."""

    def fits(memory):
        try:
            return bool(fit(manifests, settings, memory))
        except SettingsError:
            return False

    return fit(manifests, settings, bisect.bisect_left(range(10**10), True, key=fits))


def with_states(capacity, slots, checkpoints=None):
    """Unlike `fit`, this lets requests take every slot."""
    states = StatePool(slots, checkpoints or slots - 1, capacity.states.slot_bytes)
    return dataclasses.replace(capacity, states=states, step_sequences=min(capacity.step_tokens, 128))


def fake_worker(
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
):
    """Where the model has a sliding window, its draft model has another. With `states` slots, it is a hybrid."""
    manifests = [fake_manifest(context=context, windows=windows, state_bytes=STATE_BYTES if states else 0)]
    if drafter == "model":
        manifests.append(fake_manifest(context=context, windows=[window and window + 7 for window in windows]))
    settings = EngineSettings(kv_cache_tokens=pages * PAGE, max_batch_tokens=step_tokens)
    capacity = (tightest_fit if tight else fit)(manifests, settings, 10**10)
    if states:
        capacity = with_states(capacity, states, checkpoints)
    sizes = {pool.window: pool.pages + 1 for pool in capacity.windows}

    def executor(manifest, noise):
        groups = [(group.window, sizes.get(group.window)) for group in manifest.paged_groups]
        return Executor(FakeProgram(pages + 1, noise, groups, states and states + 1), manifest)

    pacer = Pacer(doubling_position=1000)
    if drafter == "model":
        drafter = DraftModel(executor(manifests[1], 0.1), VOCABULARY, step_tokens, 0.05)
    elif drafter == "lookup":
        drafter = PromptLookup(step_tokens)
    return Worker(
        scheduler=Scheduler(capacity, pacer, cache_reuse),
        executor=executor(manifests[0], 0.3),
        pacer=pacer,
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


def run_together(worker, requests, context=256, guides=None):
    """Return the results of each request."""
    results = {Progress(request, context): [] for request in requests}
    for progress, guide in zip(results, guides or [None] * len(results), strict=True):
        worker.add(progress, guide)
    while worker.busy:
        for progress, result in worker.step():
            results[progress].append(result)
    return list(results.values())


def bits(events):
    """What the promise covers: everything but the count of cached tokens."""
    return [(event.token, event.logprob, event.finish, event.prompt_logprobs) for event in events]
