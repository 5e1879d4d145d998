"""Splits the engine's steps by kernel and by Python overhead, in this process."""

import collections
import contextlib
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from precast.cli.benchmark.workloads import WARM_UP, Prompts, Workload
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.cache.sequence import Sequence
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.cpu import CpuProgram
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

    def speed_ups(self) -> dict[str, float]:
        """Take each kernel's median call, since one interrupt makes a task seem to hold up all the others."""
        seconds = self.kernel_seconds()
        each = {
            name: statistics.median(alone / shared for alone, shared in calls) for name, calls in self.calls.items()
        }
        return each | {ALL: sum(seconds.values()) / sum(seconds[name] / each[name] for name in each)}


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


def profile(
    bundle: Bundle, settings: EngineSettings, workloads: Iterable[Workload], say: Callable[[str], None]
) -> list[StepProfile]:
    tokenizer = Tokenizer(bundle.tokenizer_json)
    prompts = Prompts(tokenizer, bundle.manifest.decoder.vocab_size)
    loaded = load(bundle, settings, tokenizer)
    core = loaded.core
    program = cast(CpuProgram, core.executor.program)
    stopwatch = _Stopwatch(program)

    def run(workload: Workload, timing: Callable[[], Any] = lambda: contextlib.nullcontext({})) -> dict[str, _Phase]:
        unanswered = set()
        for prompt in prompts.make(workload):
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
            with timing() as calls:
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

    run(WARM_UP)
    profiles = []
    for workload in workloads:
        say(f"Profiling {workload.name}")
        plain, timed = run(workload), run(workload, program.profile)
        on_cpu = bundle.manifest.target.device == "cpu"
        imagined = {cores: run(workload, partial(program.profile, cores=cores)) for cores in CORES if on_cpu}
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
                    speed_ups={cores: phases[name].speed_ups() for cores, phases in imagined.items()},
                )
            )
    return profiles
