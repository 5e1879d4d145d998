"""The server's models: which one a name selects, and which are loaded.

Everything here runs on the event loop. Only loading and unloading go to another thread, one model at a time.
"""

import asyncio
import itertools
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field
from typing import Literal, NamedTuple, Protocol, Self

from precast.runtime.errors import PrecastError, RequestError, SettingsError
from precast.server.errors import ApiError, logger
from precast.server.served import Ability, Card, EngineClient, ServedModel

State = Literal["unloaded", "loading", "loaded", "failed"]
DEFAULT_TAG = ":latest"
"""What Ollama's clients add to a name."""


class Running(NamedTuple):
    engine: EngineClient
    model: ServedModel


class Loader(Protocol):
    """Loads and unloads one model. Its methods block."""

    def check(self) -> None:
        """Raise what `load` would for the model's files, before any other model is unloaded in vain."""

    def load(self) -> Running: ...

    def unload(self) -> None:
        """Stop the engine, and if it runs, and give its memory back to the system."""

    def fits_beside(self, others: Sequence["Loader"]) -> bool:
        """Tell whether there is memory for it while those are loaded. This one does not block."""

    def shares_memory_with(self, other: "Loader") -> bool: ...


@dataclass(eq=False, kw_only=True)
class Entry:
    """One model that the operator named. With no loader it is always running, as replicas are."""

    card: Card
    loader: Loader | None = None
    running: Running | None = None
    other_names: Sequence[str] = ()
    """What selects it beside its id, such as the path that was typed."""
    keep_alive: float = math.inf
    """Idle seconds after which it is unloaded."""
    asked_keep_alive: float | None = None
    """What a request has put in its place, for as long as the model stays loaded."""
    error: str | None = None
    """Why it last failed to load."""
    loading: bool = False
    loads: int = 0
    last_used: float = field(default_factory=time.monotonic)
    past_counts: Counter[str] = field(default_factory=Counter)
    """The sums of `EngineStats` over engines that have been unloaded, so that counters never fall."""
    waiting: dict[asyncio.Future[None], int] = field(default_factory=dict)
    """Requests that wait for it, each with its place in the order of arrival."""
    users: set[asyncio.Future[None]] = field(default_factory=set)

    @property
    def state(self) -> State:
        if self.running:
            return "loaded"
        return "loading" if self.waiting or self.loading else "failed" if self.error else "unloaded"

    @property
    def idle(self) -> bool:
        return not self.users

    @property
    def expires_in(self) -> float:
        """Seconds until `keep_alive` ends, if no request comes."""
        seconds = self.keep_alive if self.asked_keep_alive is None else self.asked_keep_alive
        return seconds - (time.monotonic() - self.last_used if self.idle else 0)


class Choice(NamedTuple):
    """What a name selects."""

    entry: Entry
    adapter: str | None = None

    @property
    def name(self) -> str:
        return self.adapter or self.entry.card.name


class Registry:
    def __init__(self, entries: Sequence[Entry], any_name: bool = False) -> None:
        """With `any_name`, a lone model with no adapters answers to whatever a request calls it."""
        self.entries = entries
        self.choices = [Choice(entry, adapter) for entry in entries for adapter in (None, *entry.card.adapters)]
        """One for each id."""
        self.lone = entries[0] if any_name and len(self.choices) == 1 else None
        for name, count in Counter(choice.name for choice in self.choices).items():
            if count > 1:
                raise SettingsError(f"Two models are named {name!r}. Give each a name of its own, as NAME=MODEL.")
        counts = Counter(name for entry in entries for name in set(entry.other_names))
        typed = {name: Choice(entry) for entry in entries for name in entry.other_names if counts[name] == 1}
        self._by_name = typed | {choice.name: choice for choice in self.choices}
        self._arrivals = itertools.count()
        self._change: asyncio.Task[None] | None = None
        self._leaving: Sequence[Entry] = ()
        """Loaded models that take no more requests, because another needs their memory."""
        self._timer: asyncio.TimerHandle | None = None

    @classmethod
    def of(cls, engine: EngineClient, model: ServedModel) -> Self:
        """Return a registry of one model, which its caller has started and will stop."""
        return cls([Entry(card=model.card, running=Running(engine, model))], any_name=True)

    def find(self, name: str) -> Choice:
        """Return what a name selects. It is only ever looked up, so no client can have a path or a hub id opened."""
        for spelling in (name, name.removesuffix(DEFAULT_TAG), name + DEFAULT_TAG):
            if choice := self._by_name.get(spelling):
                return choice
        message = f"There is no model {name[:200]!r}. This server has {_listed(self.choices)}."
        raise ApiError(404, message, code="model_not_found", field="model")

    def choose(self, name: str | None, ability: Ability | None = None) -> Choice:
        """Return a request's model. One that names none gets the only model that can answer it."""
        if self.lone:
            return Choice(self.lone)
        if name:
            return self.find(name)
        able = [Choice(entry) for entry in self.entries if ability is None or ability in entry.card.abilities]
        if len(able) != 1:
            raise RequestError(f"Name a model. This server has {_listed(able or self.choices)}.", "model")
        return able[0]

    @asynccontextmanager
    async def use(self, choice: Choice) -> AsyncIterator[Running]:
        """Wait until a model is loaded, and keep it so."""
        entry, turn = choice.entry, asyncio.get_running_loop().create_future()
        entry.waiting[turn] = next(self._arrivals)
        try:
            self.advance()
            await turn
            assert entry.running
            if choice.adapter not in (None, *entry.card.adapters):
                message = f"{entry.card.name} has been replaced by a bundle with no adapter {choice.adapter!r}."
                raise ApiError(404, message, code="model_not_found", field="model")
            yield Running(entry.running.engine, entry.running.model.with_adapter(choice.adapter))
        finally:
            entry.waiting.pop(turn, None)
            entry.users.discard(turn)
            entry.last_used = time.monotonic()
            self.advance()

    def keep(self, entry: Entry, seconds: float | None) -> None:
        """Give a loaded model the `keep_alive` that a request asked for, if it did."""
        if entry.running and entry.loader and seconds is not None:
            entry.asked_keep_alive = seconds
            self.advance()

    def advance(self) -> None:
        """Let in the requests that can run, and start the next load or unload."""
        wanted = None
        if self._change is None:
            absent = (entry for entry in self.entries if entry.waiting and not entry.running)
            wanted = min(absent, key=lambda entry: next(iter(entry.waiting.values())), default=None)
            stopped = [entry for entry in self._loaded() if self._has_stopped(entry)]
            self._leaving = [*stopped, *(self._in_the_way_of(wanted, stopped) if wanted else ())]
        for entry in self.entries:
            if entry.running and entry not in self._leaving and not self._has_stopped(entry):
                _admit(entry)
        if self._change is not None:
            return
        idle = [entry for entry in self._loaded() if entry.idle]
        if spent := [entry for entry in idle if entry.expires_in <= 0 or self._has_stopped(entry)]:
            self._leaving = [*self._leaving, *spent]
            self._start(self._unload(spent))
        elif wanted and all(entry.idle for entry in self._leaving):
            self._start(self._load(wanted, self._leaving))
        if self._timer:
            self._timer.cancel()
        if (delay := min((entry.expires_in for entry in idle), default=math.inf)) < math.inf:
            self._timer = asyncio.get_running_loop().call_later(delay, self.advance)

    def close(self) -> None:
        """Unload every model, once the event loop has ended."""
        for entry in self.entries:
            if entry.loader:
                entry.loader.unload()

    def _loaded(self) -> list[Entry]:
        """Return the models that could be unloaded."""
        return [entry for entry in self.entries if entry.running and entry.loader]

    def _has_stopped(self, entry: Entry) -> bool:
        """A lone model's failure is the server's, which /health reports. One of several is loaded afresh."""
        return entry is not self.lone and entry.running is not None and not entry.running.engine.healthy

    def _in_the_way_of(self, wanted: Entry, gone: Sequence[Entry]) -> list[Entry]:
        """Return the models to unload for another: idle ones before busy ones, and the least recently used first."""
        loader = wanted.loader
        assert loader
        # A model that is leaving stays chosen, although each request that it ends makes it the last used.
        order = sorted(self._loaded(), key=lambda entry: (not entry.idle, entry not in self._leaving, entry.last_used))
        staying: list[Loader] = []
        leaving: list[Entry] = []
        for entry in reversed(order):
            if entry.loader and entry not in gone and loader.shares_memory_with(entry.loader):
                if loader.fits_beside([*staying, entry.loader]):
                    staying.append(entry.loader)
                else:
                    leaving.insert(0, entry)
        return leaving

    def _start(self, change: Coroutine[None, None, None]) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            self._change = None
            if not task.cancelled():
                self.advance()
                task.result()

        self._change = asyncio.create_task(change)
        self._change.add_done_callback(finish)

    async def _load(self, entry: Entry, in_the_way: Sequence[Entry]) -> None:
        assert entry.loader
        entry.loading, started = True, time.monotonic()
        try:
            await asyncio.to_thread(entry.loader.check)
            if self._in_the_way_of(entry, in_the_way):
                # Its bundle has grown or been mended since those were chosen, and `advance` chooses again.
                return
            await self._unload(in_the_way)
            entry.running = await asyncio.to_thread(entry.loader.load)
        except Exception as error:
            known = isinstance(error, PrecastError)
            entry.error = str(error) if known else "The server's log has the details."
            message = f"{entry.card.name} cannot be loaded. {entry.error}"
            logger.error("%s", message, exc_info=not known)
            for turn in entry.waiting:
                if not turn.done():
                    turn.set_exception(ApiError(503, message, code="model_failed"))
            entry.waiting.clear()
        else:
            entry.card, entry.error, entry.last_used = entry.running.model.card, None, time.monotonic()
            entry.loads += 1
            logger.info("Loaded %s in %.2fs", entry.card.name, entry.last_used - started)
            # At once, so that every load serves someone before the next can undo it.
            _admit(entry)
        finally:
            entry.loading = False

    async def _unload(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            assert entry.running and entry.loader
            entry.past_counts.update(asdict(entry.running.engine.stats()))
            entry.running = entry.asked_keep_alive = None
            await asyncio.to_thread(entry.loader.unload)
            logger.info("Unloaded %s", entry.card.name)


def _admit(entry: Entry) -> None:
    for turn in entry.waiting:
        if not turn.done():
            turn.set_result(None)
            entry.users.add(turn)
    entry.waiting.clear()


def _listed(choices: Iterable[Choice]) -> str:
    return ", ".join(repr(choice.name) for choice in choices)
