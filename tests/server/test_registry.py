"""The order of loads and unloads, with loaders that only count memory."""

import asyncio
import threading
from contextlib import AsyncExitStack

import pytest

from precast.runtime.errors import BundleError
from precast.runtime.request import Sampling
from precast.server.errors import ApiError
from precast.server.registry import Entry, Registry, Running
from precast.server.served import ServedModel
from support.serving import ScriptedModel


class Unit:
    """A model of which two fit."""

    def __init__(self, name, log):
        self.name, self.log, self.broken, self.gate = name, log, False, threading.Event()
        self.model = ServedModel(name=name, tokenizer=None, prompter=None, context=9, default_sampling=Sampling())
        self.size = 1
        self.gate.set()

    def check(self):
        if self.broken:
            raise BundleError("It is damaged.")

    def load(self):
        self.gate.wait(60)
        self.log.append(f"+{self.name}")
        return Running(ScriptedModel(), self.model)

    def unload(self):
        self.log.append(f"-{self.name}")

    def fits_beside(self, others):
        return sum(each.size for each in (self, *others)) <= 2

    def shares_memory_with(self, other):
        return True


class Three(Registry):
    def __init__(self):
        self.log = []
        units = [Unit(name, self.log) for name in "abc"]
        super().__init__([Entry(card=unit.model.card, loader=unit) for unit in units])
        self.a, self.b, self.c = self.entries

    async def ask(self, names):
        for name in names:
            async with self.use(self.choose(name)):
                pass

    async def hold(self, name):
        stack = AsyncExitStack()
        await stack.enter_async_context(self.use(self.choose(name)))
        return stack


def play(scene):
    models = Three()
    asyncio.run(asyncio.wait_for(scene(models), 60))
    return " ".join(models.log)


def test_idle_model_used_longest_ago_makes_room():
    assert play(lambda models: models.ask("abacab")) == "+a +b -b +c -c +b"


def test_busy_model_stays_although_it_is_the_oldest():
    async def scene(models):
        async with await models.hold("a"):
            await models.ask("bc")

    assert play(scene) == "+a +b -b +c"


def test_where_all_are_busy_one_finishes_its_requests_and_takes_no_more():
    async def scene(models):
        first, second = await models.hold("a"), await models.hold("b")
        waiting, late = asyncio.create_task(models.ask("c")), asyncio.create_task(models.ask("a"))
        await asyncio.sleep(0.05)
        assert (models.log, models.c.state, late.done()) == (["+a", "+b"], "loading", False)
        await first.aclose()
        await asyncio.gather(waiting, late)
        await second.aclose()

    assert play(scene) == "+a +b -a +c -c +a"


def test_model_that_is_to_leave_stays_chosen_while_its_requests_end():
    async def scene(models):
        first, second, other = [await models.hold(name) for name in "aab"]
        models.a.last_used = 0
        waiting, late = asyncio.create_task(models.ask("c")), asyncio.create_task(models.hold("a"))
        await asyncio.sleep(0)
        await first.aclose()
        assert len(models.a.users) == 1
        await second.aclose()
        await waiting
        await (await late).aclose()
        await other.aclose()

    assert play(scene) == "+a +b -a +c -c +a"


def test_small_model_stays_where_a_large_one_must_go_anyway():
    async def scene(models):
        models.a.loader.size, models.b.loader.size, models.c.loader.size = 0.25, 1.5, 1.5
        await models.ask("abca")

    assert play(scene) == "+a +b -b +c"


def test_latest_may_be_left_out_or_added():
    models = Registry([Entry(card=Unit(name, []).model.card) for name in ("a:latest", "b")])
    assert [models.find(name).name for name in ("a", "a:latest", "b", "b:latest")] == ["a:latest"] * 2 + ["b"] * 2


def test_hang_up_of_the_only_waiter_frees_the_model_that_was_to_leave():
    async def scene(models):
        async with await models.hold("a"), await models.hold("b"):
            waiting = asyncio.create_task(models.ask("c"))
            await asyncio.sleep(0)
            waiting.cancel()
            await models.ask("ab")

    assert play(scene) == "+a +b"


def test_loaded_model_answers_during_a_load_which_its_requests_share():
    async def scene(models):
        await models.ask("a")
        models.b.loader.gate.clear()
        waiting = asyncio.gather(*(models.ask("b") for _ in range(5)))
        await asyncio.sleep(0)
        await models.ask("a")
        models.b.loader.gate.set()
        await waiting

    assert play(scene) == "+a +b"


def test_damaged_model_unloads_no_other_and_is_tried_again():
    async def scene(models):
        models.c.loader.broken = True
        with pytest.raises(ApiError, match=r"c cannot be loaded\. It is damaged"):
            await models.ask("abc")
        assert [entry.state for entry in models.entries] == ["loaded", "loaded", "failed"]
        models.c.loader.broken = False
        await models.ask("c")

    assert play(scene) == "+a +b -a +c"


def test_stopped_engine_is_replaced():
    async def scene(models):
        await models.ask("a")
        models.a.running.engine.healthy = False
        await models.ask("a")

    assert play(scene) == "+a -a +a"


def test_quiet_time_starts_when_the_last_request_ends():
    async def scene(models):
        models.a.keep_alive = 0.01
        async with await models.hold("a"):
            await models.ask("b")
            await asyncio.sleep(0.05)
            models.advance()
            assert models.a.state == "loaded"
        while len(models.log) < 3:
            await asyncio.sleep(0.01)

    assert play(scene) == "+a +b -a"
