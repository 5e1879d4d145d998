"""A benchmark's figures as tables."""

import contextlib
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from precast.cli.benchmark.profile import ALL, StepProfile
from precast.cli.benchmark.rounds import Results, Samples
from precast.runtime.host.resources import format_bytes


def processor_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.machine()


def results_table(results: Results) -> Iterator[str]:
    rows = [["Work", "Unit", "precast", "(range)", *(["other", "(range)", "Ratio"] if results.against else [])]]
    for figure in results.figures.values():
        other = [*_cells(figure.theirs), f"{figure.ratio:.2f}x"] if figure.theirs else []
        rows.append([figure.label, figure.unit, *_cells(figure.ours), *other])
    yield from _aligned(rows, text_columns=2)
    yield ""
    if results.against:
        yield f"The other server is {results.against}. A ratio above 1 favours precast."
    yield (
        f"Peak memory is {format_bytes(results.peak_memory_bytes)}, with {format_bytes(results.weight_bytes)} "
        f"of weights and up to {format_bytes(results.cache_bytes)} of cache."
    )
    if results.bandwidth_bytes_per_second:
        yield (
            f"Decoding reaches {results.bandwidth_share:.0%} of the measured memory bandwidth, "
            f"{results.bandwidth_bytes_per_second / 1e9:.1f} GB/s."
        )
    if results.peak_products_per_second:
        yield (
            f"Prefill's matmuls reach {results.peak_share:.0%} of the measured integer peak, "
            f"{results.peak_products_per_second / 1e9:.0f} billion products a second."
        )


def profile_tables(profiles: Sequence[StepProfile]) -> Iterator[str]:
    for index, step in enumerate(profiles):
        # Negative where the run that timed the kernels was the slower one.
        rest = step.seconds - step.python_seconds - sum(step.kernel_seconds.values())
        parts = {**step.kernel_seconds, "Calls and noise": rest, "Python": step.python_seconds, ALL: step.seconds}
        rows = [[f"{step.workload}: mean of {step.steps} {step.phase} step{'s' * (step.steps > 1)}", "ms", "Share"]]
        rows[0] += [f"{cores} cores" for cores in step.speed_ups]
        for name, seconds in parts.items():
            allowed = [f"{each[name]:.1f}x" if name in each else "" for each in step.speed_ups.values()]
            rows.append([name, f"{1000 * seconds:,.3f}", f"{seconds / step.seconds:.1%}", *allowed])
        yield from [""] * (index > 0) + _aligned(rows, text_columns=1)


def _cells(samples: Samples) -> list[str]:
    return [f"{samples.median:,.1f}", f"({min(samples.rounds):,.0f}-{max(samples.rounds):,.0f})"]


def _aligned(rows: list[list[str]], text_columns: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
