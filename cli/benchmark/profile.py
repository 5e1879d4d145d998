"""Splits the engine's steps by kernel and by Python overhead, in this process."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, cast

from precast.cli.benchmark.workloads import WARM_UP, Prompts, Workload
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.cache.sequence import Sequence
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.cpu import CpuProgram
from precast.runtime.device.program import Program
from precast.runtime.engine.loading import load
from precast.runtime.errors import GenerationError
from precast.runtime.request import Request, Sampling
from precast.runtime.settings import EngineSettings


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

    def run(workload: Workload, by_kernel: bool) -> dict[str, collections.Counter[str]]:
        """Return totals for each phase: seconds by kernel, or else the steps and their seconds."""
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
        totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        while core.busy:
            phase = totals["prefill" if unanswered else "decode"]
            with contextlib.ExitStack() as stack:
                kernels = stack.enter_context(program.profile()) if by_kernel else {}
                stopwatch.seconds, started = 0.0, time.perf_counter()
                results = core.step()
                seconds = time.perf_counter() - started
            phase.update(kernels if by_kernel else {"steps": 1, "all": seconds, "python": seconds - stopwatch.seconds})
            for sequence, result in results:
                if isinstance(result, GenerationError):
                    raise result
                unanswered.discard(sequence)
        return totals

    run(WARM_UP, by_kernel=False)
    profiles = []
    for workload in workloads:
        say(f"Profiling {workload.name}")
        plain, instrumented = run(workload, by_kernel=False), run(workload, by_kernel=True)
        for phase, totals in plain.items():
            kernels, steps = instrumented[phase], totals["steps"]
            profiles.append(
                StepProfile(
                    workload=workload.name,
                    phase=phase,
                    steps=steps,
                    seconds=totals["all"] / steps,
                    python_seconds=totals["python"] / steps,
                    kernel_seconds={name: seconds / steps for name, seconds in kernels.most_common()},
                )
            )
    return profiles
