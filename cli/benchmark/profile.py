"""Splits the engine's steps by kernel and by Python overhead, in this process."""

import collections
import contextlib
import heapq
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from precast.cli.benchmark.workloads import WARM_UP, Prompts, Workload
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.cache.sequence import Sequence
from precast.runtime.cache.sizing import ample_step_tokens
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.library import Call
from precast.runtime.device.program import Program
from precast.runtime.engine.loading import load
from precast.runtime.errors import GenerationError
from precast.runtime.request import Request, Sampling
from precast.runtime.settings import EngineSettings

CORES = (16, 64)
ALL = "Step"


@dataclass(frozen=True, slots=True, kw_only=True)
class StepProfile:
    """The mean of some steps, in seconds."""

    workload: str
    phase: str
    """`prefill` until every request has its first token, then `decode`."""
    steps: int
    seconds: float
    python_seconds: float
    """Outside the compiled program: scheduling, building indices and reporting tokens."""
    kernel_seconds: dict[str, float]
    """Slowest first. They come from a second run, because timing each kernel slows a step."""
    speed_ups: dict[int, dict[str, float]]
    """On a CPU, for each of `CORES`: what the tasks of each kernel allow, and under `ALL` those of the step."""


@dataclass
class _Phase:
    steps: int = 0
    seconds: float = 0.0
    python_seconds: float = 0.0
    calls: dict[str, list[Call]] = field(default_factory=dict)

    def kernel_seconds(self) -> dict[str, float]:
        return {name: sum(call.seconds for call in calls) for name, calls in self.calls.items()}

    def speed_ups(self, cores: int) -> dict[str, float]:
        # The least that a call takes outside its launches is the cost of timing it.
        timing = min(call.seconds for calls in self.calls.values() for call in calls)
        seconds = {name: _alone_and_shared(calls, cores) - timing * len(calls) for name, calls in self.calls.items()}
        seconds[ALL] = np.sum([*seconds.values()], axis=0)
        return {name: float(alone / shared) if shared > 0 else 1.0 for name, (alone, shared) in seconds.items()}


def _alone_and_shared(calls: Iterable[Call], cores: int) -> NDArray[np.float64]:
    """Return the seconds on one core, and with each task dealt to the core that is free first.

    A task's time is its median among calls that are cut alike, since one interrupt makes it seem to hold up the others.
    """
    alike, total = collections.defaultdict(list), np.zeros(2)
    for call in calls:
        alike[tuple(map(len, call.launches))].append(call)
    for some in alike.values():
        total += len(some) * np.median([call.seconds for call in some])
        for launch in zip(*(call.launches for call in some), strict=True):
            busy = [0.0] * cores
            for task in np.median(launch, axis=0).tolist():
                heapq.heapreplace(busy, busy[0] + task)
            total += len(some) * np.array([sum(busy), max(busy)])
    return total


class _Stopwatch:
    """Wraps a program's functions, and adds up the time spent inside them."""

    def __init__(self, program: Program) -> None:
        self.seconds = 0.0
        self._gpu = getattr(program, "device", None)
        for name in ("step", "head", "log_softmax", "top_k", "sample", "edit_pool"):
            if hasattr(program, name):
                setattr(program, name, self._timed(getattr(program, name)))

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            if self._gpu:
                self._gpu.wait()
            self.seconds += time.perf_counter() - started
            return result

        return call


class _Engine:
    def __init__(self, bundle: Bundle, settings: EngineSettings, tokenizer: Tokenizer) -> None:
        self._prompts = Prompts(tokenizer, bundle.manifest.decoder.vocab_size)
        self._loaded = load(bundle, settings, tokenizer)
        self._program = cast(Any, self._loaded.core.executor.program)
        self._stopwatch = _Stopwatch(self._program)
        self.run(WARM_UP)

    def run(self, workload: Workload, timed: bool = False, **options: int) -> dict[str, _Phase]:
        """If `timed`, each kernel is, by the program's `profile` with the options."""
        loaded, core, stopwatch, unanswered = self._loaded, self._loaded.core, self._stopwatch, set()
        for prompt in self._prompts.make(workload):
            request = Request(
                prompt=tuple(prompt[: loaded.capacity.context - 1]),
                sampling=Sampling(temperature=0),
                seed=0,
                max_tokens=workload.answer_tokens,
                ignore_eos=True,
            )
            sequence = Sequence(request, loaded.capacity.context)
            unanswered.add(sequence)
            core.add(sequence)
        phases: dict[str, _Phase] = collections.defaultdict(_Phase)
        while core.busy:
            phase = phases["prefill" if unanswered else "decode"]
            with self._program.profile(**options) if timed else contextlib.nullcontext({}) as calls:
                stopwatch.seconds, started = 0.0, time.perf_counter()
                results = core.step()
                seconds = time.perf_counter() - started
            phase.steps += 1
            phase.seconds += seconds
            phase.python_seconds += seconds - stopwatch.seconds
            for name, each in calls.items():
                phase.calls.setdefault(name, []).extend(each)
            for sequence, result in results:
                if isinstance(result, GenerationError):
                    raise result
                unanswered.discard(sequence)
        return phases


def profile(
    bundle: Bundle, settings: EngineSettings, workloads: Iterable[Workload], say: Callable[[str], None]
) -> list[StepProfile]:
    tokenizer = Tokenizer(bundle.tokenizer_json)

    @cache
    def engine(step_tokens: int | None) -> _Engine:
        return _Engine(bundle, replace(settings, max_batch_tokens=step_tokens), tokenizer)

    def imagine(workload: Workload, cores: int) -> dict[str, _Phase]:
        ample = min(ample_step_tokens(cores), bundle.manifest.decoder.limits.step_tokens)
        return engine(settings.max_batch_tokens or ample).run(workload, True, cores=cores)

    profiles = []
    for workload in workloads:
        say(f"Profiling {workload.name}")
        plain, timed = (engine(settings.max_batch_tokens).run(workload, each) for each in (False, True))
        on_cpu = bundle.manifest.target.device == "cpu"
        imagined = {cores: imagine(workload, cores) for cores in CORES if on_cpu}
        for name, phase in plain.items():
            kernels = sorted(timed[name].kernel_seconds().items(), key=lambda each: -each[1])
            profiles.append(
                StepProfile(
                    workload=workload.name,
                    phase=name,
                    steps=phase.steps,
                    seconds=phase.seconds / phase.steps,
                    python_seconds=phase.python_seconds / phase.steps,
                    kernel_seconds={kernel: seconds / phase.steps for kernel, seconds in kernels},
                    speed_ups={cores: phases[name].speed_ups(cores) for cores, phases in imagined.items()},
                )
            )
    return profiles
