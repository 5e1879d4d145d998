"""Whatever else an engine is doing, each request gets the bits of a lone run on a cold cache."""

import collections
import functools
import itertools
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.cache.full import FullManager
from precast.runtime.cache.recurrent import RecurrentManager
from precast.runtime.cache.sequence import Sequence
from precast.runtime.cache.sizing import fit
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.engine.loading import load
from precast.runtime.request import Sampling, Tile
from precast.runtime.settings import EngineSettings
from support.disks import InlineWorker, page_files, with_disk
from support.fake_model import (
    PAGE,
    bits,
    fake_core,
    request_for,
    run_together,
    tightest_fit,
    tokens_from,
    with_states,
)
from support.matrix import SEEING, cases_on

CONTEXT = 96
SLOTS = {"lookup": 4, "model": 12, None: 2}
"""The draw of a drafter also chooses how many states a hybrid has room for."""
# Prompts are cut from a few texts that begin alike and repeat themselves, for the prefix cache and prompt lookup.
TEXTS = (tokens_from(1, 70), tokens_from(1, 32) + tokens_from(2, 38), tokens_from(3, 7) * 10)
SAMPLINGS = (
    Sampling(temperature=0),
    # Whatever the model, a run of one token and then a mix of two, so that some drafts are right and some wrong.
    Sampling(temperature=0, logit_bias={5: 100, 6: 86}, frequency_penalty=2.0),
    Sampling(temperature=0.3),
    Sampling(temperature=0.9, top_k=20, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.3),
    Sampling(min_p=0.01, typical_p=0.9, dry_multiplier=0.8, xtc_probability=0.5, xtc_threshold=0.02),
)
OPTIONS = {
    "sampling": st.sampled_from(SAMPLINGS),
    "choice": st.integers(0, 1),
    "max_tokens": st.sampled_from([24, 0, 1, 7, 40]),
    "score_prompt": st.sampled_from([False, False, True]),
    "cache_salt": st.sampled_from(["", "", "", "tenant"]),
    "call": st.sampled_from([None, 1, 1, 2]),
    "ignore_eos": st.sampled_from([True, False]),
}


def paged_managers(core):
    return [manager for manager in core.scheduler.cache.managers if isinstance(manager, FullManager)]


def machine_for(make_core, seen, adapters=(), images=()):
    """`make_core(pages, step_tokens, drafter, threads)` builds a core. `seen` counts what the runs exercised.

    `images` are tuples of tiles. A prompt has those of one tuple that end within it.
    """
    lone = make_core(CONTEXT // PAGE, 512, None, 1)
    known = {}
    further = {name: st.sampled_from(values) for name, values in (("adapter", adapters), ("tiles", images)) if values}
    choices = st.fixed_dictionaries(OPTIONS | further)

    def cold_run(request):
        if repr(request) not in known:
            for manager in paged_managers(lone):
                for page in range(1, manager.pool.size + 1):
                    manager.pool.forget(page)
            (events,) = run_together(lone, [request], CONTEXT)
            assert events[0].cached_tokens == 0
            known[repr(request)] = bits(events)
        return known[repr(request)]

    class Machine(RuleBasedStateMachine):
        core = folder = None

        @initialize(
            pages=st.sampled_from([6, 7, 9, 12]),
            step_tokens=st.sampled_from([17, 1, 3, 8, 33, 512]),
            drafter=st.sampled_from(["lookup", "model", None]),
            threads=st.sampled_from([2, 3, 1]),
            disk_bytes=st.sampled_from([10**9, 0, 0, 100_000]),
        )
        def start(self, pages, step_tokens, drafter, threads, disk_bytes):
            self.core = make_core(pages, step_tokens, drafter, threads)
            if disk_bytes:
                self.folder = Path(tempfile.mkdtemp())
                with mock.patch("precast.runtime.cache.disk.Worker", InlineWorker):
                    with_disk(self.core, self.folder, disk_bytes)
            # A history must replay exactly, so the clock may not decide how prompts are cut.
            self.core.scheduler.pacer.record = lambda batch, seconds: None
            self.pool = self.core.scheduler.cache.pool
            self.live = {}
            self.chats = []
            seen[f"{threads} threads"] += 1

        @rule(text=st.sampled_from(TEXTS), length=st.sampled_from([33, 1, 5, 16, 32, 47, 70]), options=choices)
        def arrive(self, text, length, options):
            self.add(request_for(text[:length], **options))

        @rule(text=st.sampled_from(TEXTS), length=st.sampled_from([20, 32, 40]), options=choices)
        def arrive_with_three_choices(self, text, length, options):
            for choice in range(3):
                self.add(request_for(text[:length], **options | {"choice": choice}))

        @precondition(lambda self: self.chats)
        @rule(options=choices)
        def go_on_with_a_chat(self, options):
            self.add(request_for((*self.chats[-1][: CONTEXT - 3], 1, 2), **options))

        @precondition(lambda self: self.live)
        @rule(which=st.integers(0, 10))
        def cancel(self, which):
            sequence = list(self.live)[which % len(self.live)]
            self.core.remove(sequence)
            events = self.live.pop(sequence)
            assert bits(events) == cold_run(sequence.request)[: len(events)]
            seen["cancels"] += 1

        @precondition(lambda self: self.live)
        @rule(count=st.sampled_from([1, 2, 5, 20]))
        def run(self, count):
            for _ in range(count):
                if self.core.busy:
                    self.step()

        @precondition(lambda self: self.folder and self.chats)
        @rule(damaged=st.sampled_from([None, None, 0, 1, 5]), options=choices)
        def go_on_from_the_disk(self, damaged, options):
            for manager in paged_managers(self.core):
                for page in list(manager.pool._idle):
                    manager.pool.forget(page)
            if damaged is not None and (files := page_files(self.folder)):
                data = (file := files[damaged % len(files)]).read_bytes()
                file.write_bytes(data[:-1] + bytes([(data[-1] + 1) % 256]))
            self.go_on_with_a_chat(options)

        @invariant()
        def no_page_leaks(self):
            for manager in paged_managers(self.core):
                assert manager.tables.keys() == set(self.core.scheduler.running)
                held = {page for table in manager.tables.values() for page in table}
                assert 0 not in held or manager.pool is not self.pool
                assert len(held - {0}) + manager.pool.available == manager.pool.size

        def teardown(self):
            if self.core is None:
                return
            while self.core.busy:
                self.step()
            if self.folder:
                shutil.rmtree(self.folder)
            assert not self.live
            self.no_page_leaks()
            assert self.pool.available == self.pool.size
            seen["preemptions"] += self.core.scheduler.preemptions
            seen["cache hits"] += self.core.scheduler.cached_tokens
            seen["accepted drafts"] += self.core.accepted_tokens
            seen["rejected drafts"] += self.core.drafted_tokens - self.core.accepted_tokens

        def add(self, request):
            request = replace(request, tiles=tuple(tile for tile in request.tiles if tile.end < len(request.prompt)))
            sequence = Sequence(request, CONTEXT)
            self.live[sequence] = []
            self.core.add(sequence)

        def step(self):
            # All ones is NaN in every float type, and so in the scales of a q8 page too.
            for group, memory in zip(self.core.executor.groups, self.core.executor.program.pools, strict=True):
                memory[[0, *self.core.scheduler.cache.manager_of(group).pool._free]] = np.uint8(0xFF)
            seen["restores"] += any(sequence.restoring for sequence in self.core.scheduler.running)
            seen["mixed adapters"] += len({each.request.adapter for each in self.core.scheduler.running}) > 1
            running = self.core.scheduler.running
            seen["images beside answers"] += any(each.next_unencoded() for each in running) and len(running) > 1
            for sequence, event in self.core.step():
                assert not isinstance(event, Exception), event
                self.live[sequence].append(event)
                if event.finish:
                    assert bits(self.live.pop(sequence)) == cold_run(sequence.request)
                    self.chats.append(sequence.tokens.tolist())

    class HybridMachine(Machine):
        @precondition(lambda self: self.chats)
        @rule(kept=st.sampled_from([-1, -9, -20, 17, 40]), options=choices)
        def edit_a_chat(self, kept, options):
            self.add(request_for((*self.chats[-1][:kept][: CONTEXT - 12], *TEXTS[2][:9]), **options))

        @precondition(lambda self: self.live and not self.core._apart)
        @rule()
        def fail_once_after_writing(self):
            program = self.core.executor.program

            def step(*arguments):
                del program.step
                program.step(*arguments)
                raise RuntimeError("A passing fault.")

            program.step = step
            self.step()
            # A step that waited for the disk has run nothing.
            vars(program).pop("step", None)
            seen["lost states"] += len(self.core._apart)

        @invariant()
        def no_slot_leaks(self):
            states = self.core.scheduler.cache.managers[-1]
            assert states.trails.keys() == set(self.core.scheduler.running)
            held = {slot for trail in states.trails.values() for slot in (trail.state_in, trail.state_out)}
            assert len(held - {0}) + states.pool.available == states.pool.size

        def teardown(self):
            super().teardown()
            if self.core:
                self.no_slot_leaks()

    return HybridMachine if isinstance(lone.scheduler.cache.managers[-1], RecurrentManager) else Machine


def explore(make_core, examples, wanted=("accepted drafts", "rejected drafts"), adapters=(), images=()):
    seen = collections.Counter()
    limits = settings(
        max_examples=examples,
        stateful_step_count=16,
        deadline=None,
        database=None,
        print_blob=True,
        suppress_health_check=list(HealthCheck),
    )
    machine = machine_for(make_core, seen, adapters, images)
    # CI must repeat. Elsewhere each run explores new histories, which may by chance miss one of the `wanted` events.
    if os.environ.get("CI") != "true":
        run_state_machine_as_test(machine, settings=limits)
        return
    run_state_machine_as_test(seed(0)(machine), settings=limits)
    wanted += ("preemptions", "cache hits", "cancels")
    assert all(seen[name] for name in (*wanted, "1 threads", "2 threads", "3 threads")), seen


@pytest.mark.parametrize(("windows", "examples"), [((None,), 120), ((None, 20), 30), ((2, 33), 30)])
def test_scheduling_changes_no_bit_of_a_fake_model(windows, examples):
    def make_core(pages, step_tokens, drafter, threads):
        return fake_core(pages=pages, step_tokens=step_tokens, drafter=drafter, windows=windows, tight=any(windows))

    explore(make_core, examples, wanted=("accepted drafts", "rejected drafts", "restores"))


@pytest.fixture
def close_checkpoints(monkeypatch):
    """Bring every kind of checkpoint within a short context."""
    monkeypatch.setattr("precast.runtime.cache.recurrent.SPACING", 2 * PAGE)
    monkeypatch.setattr("precast.runtime.cache.recurrent.LEAST_SAVING", PAGE)


@pytest.mark.usefixtures("close_checkpoints")
@pytest.mark.parametrize(("windows", "groups", "examples"), [((None,), 1, 30), ((None, 20), 2, 10), ((), 2, 10)])
def test_scheduling_changes_no_bit_of_a_fake_hybrid(windows, groups, examples):
    def make_core(pages, step_tokens, drafter, threads):
        slots = SLOTS[drafter]
        return fake_core(
            pages=pages,
            step_tokens=step_tokens,
            drafter=drafter,
            windows=windows,
            tight=any(windows),
            states=slots,
            recurrent_groups=groups,
        )

    explore(make_core, examples, wanted=("lost states", "accepted drafts", "rejected drafts"))


@pytest.mark.parametrize(
    ("quant", "kv_dtype"),
    [("q8", "q12"), ("q4", "q8"), ("none", "f32"), pytest.param("q8", "bf16", marks=pytest.mark.matrix)],
)
def test_scheduling_changes_no_bit_of_a_compiled_model(tiny_bundle, quant, kv_dtype):
    # The same weights in another format draft right often, but not always.
    draft = functools.partial(tiny_bundle, quant="q4", kv_dtype="q8")
    explore(compiled_cores(tiny_bundle(quant=quant, kv_dtype=kv_dtype), draft), examples=20)


def test_scheduling_changes_no_bit_with_adapters(adapted_bundle, tiny_bundle):
    wanted = ("accepted drafts", "rejected drafts", "mixed adapters", "restores")
    explore(compiled_cores(adapted_bundle(), tiny_bundle), 20, wanted, adapters=("wide", "narrow", ""))


@pytest.mark.usefixtures("close_checkpoints")
@pytest.mark.parametrize("name", cases_on("determinism"))
def test_scheduling_changes_no_bit_of_any_family(family_bundle, monkeypatch, name):
    bundle = family_bundle(name)
    make_plain_core = compiled_cores(bundle, functools.partial(family_bundle, "tiny-gemma3"))

    def make_hybrid_core(pages, step_tokens, drafter, threads):
        monkeypatch.setattr(
            "precast.runtime.engine.loading.fit", lambda *given, **_: with_states(fit(*given), SLOTS[drafter])
        )
        return make_plain_core(pages, step_tokens, drafter or "lookup", threads)

    if any(group.kind == "recurrent" for group in Bundle.open(bundle).manifest.decoder.cache_groups):
        explore(make_hybrid_core, examples=12, wanted=("lost states",))
    else:
        monkeypatch.setattr("precast.runtime.engine.loading.fit", tightest_fit)
        explore(make_plain_core, examples=12)


@pytest.mark.usefixtures("close_checkpoints")
@pytest.mark.parametrize("name", SEEING)
def test_scheduling_changes_no_bit_with_images(seeing_bundle, monkeypatch, name):
    bundle = seeing_bundle(name)
    side = Bundle.open(bundle).manifest.components.image_encoder.processing.token_side

    def tile(seed, start, rows, columns):
        return replace(
            Tile.of(np.random.default_rng(seed).bytes(3 * rows * columns * side**2), rows, columns), start=start
        )

    # The same tokens stand for other pixels, and the same pixels at other places. One image is longer than a window.
    first, other, long = tile(1, 3, 3, 3), tile(2, 3, 3, 3), tile(3, 14, 5, 6)
    images = ((first, long), (other, long), (first, replace(first, start=20)), (replace(long, start=1),), ())
    # By this clock the tower takes one piece between two steps, so that a history replays.
    monkeypatch.setattr(
        "precast.runtime.engine.tower.time", mock.Mock(perf_counter=itertools.count(0, 1 / 32).__next__)
    )
    monkeypatch.setattr("precast.runtime.engine.loading.fit", tightest_fit)
    make_plain_core = compiled_cores(bundle, lambda: bundle)

    def make_core(pages, step_tokens, drafter, threads):
        core = make_plain_core(pages, step_tokens, drafter, threads)
        core.tower._encoder = msgspec.structs.replace(core.tower._encoder, step_patches=min(16 + 2 * step_tokens, 512))
        return core

    explore(make_core, 8, ("images beside answers",), images=images)


def compiled_cores(path, draft):
    bundle = Bundle.open(path)
    tokenizer = Tokenizer(bundle.tokenizer_json)

    def make_core(pages, step_tokens, drafter, threads):
        chosen = EngineSettings(
            threads=threads,
            kv_cache_tokens=pages * PAGE,
            max_batch_tokens=step_tokens,
            speculation=drafter is not None,
            draft=draft() if drafter == "model" else None,
        )
        return load(bundle, chosen, tokenizer).core

    return make_core
