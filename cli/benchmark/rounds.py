"""Gives our server, and another if there is one, the same work over HTTP."""

import dataclasses
import math
import mmap
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from precast.cli.benchmark.child import serving
from precast.cli.benchmark.client import Client
from precast.cli.benchmark.workloads import WARM_UP, WORKLOADS, Prompts, Workload
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.manifest import Manifest
from precast.runtime.cache.groups import KINDS
from precast.runtime.cache.recurrent import checkpoints_for
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.cpu import reserve
from precast.runtime.device.gpu.device import Device
from precast.runtime.device.library import NativeLibrary
from precast.runtime.device.program import open_gpu
from precast.runtime.settings import EngineSettings

_PAUSE_SECONDS = 0.2
"""Long enough for one server's threads to stop spinning before the other starts."""


@dataclass(frozen=True, slots=True)
class Samples:
    median: float
    rounds: list[float]


@dataclass(frozen=True, slots=True)
class Figure:
    label: str
    unit: str
    ours: Samples
    theirs: Samples | None
    ratio: float | None
    """The median of the rounds' own ratios, which cancels a drift in the machine. Above 1, ours is ahead."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Results:
    figures: dict[str, Figure]
    against: str | None
    peak_memory_bytes: int
    weight_bytes: int
    cache_bytes: int
    bandwidth_bytes_per_second: float | None
    bandwidth_share: float | None
    """The bytes that decoding one request must read in a second, over what its threads can read."""
    peak_products_per_second: float | None
    peak_share: float | None
    """The products of weights that prefill takes in a second, over those of the integer dot product alone."""
    warnings: list[str]


def measure(
    bundle: Bundle,
    settings: EngineSettings,
    workloads: Sequence[Workload],
    rounds: int,
    other: Client | None,
    say: Callable[[str], None],
) -> Results:
    """`settings` must give `threads` and `kv_cache_tokens`."""
    assert settings.threads and settings.kv_cache_tokens
    manifest = bundle.manifest
    prompts = Prompts(Tokenizer(bundle.tokenizer_json), manifest.decoder.vocab_size)
    metrics = [metric for workload in workloads for metric in workload.metrics]
    values: list[dict[str, list[float]]] = [{metric.name: [] for metric in metrics} for _ in range(2)]
    warnings, bandwidths, peaks = set(), [], []
    gpu = open_gpu(bundle, settings.device)
    library = NativeLibrary(bundle.library_path(), settings.threads, gpu and gpu.handle)
    with serving(bundle.path, settings) as child:
        clients = [Client(child.url), *([other] if other else [])]
        warm_up = dataclasses.replace(WARM_UP, prompt_tokens=min(each.prompt_tokens for each in (WARM_UP, *workloads)))
        for client in clients:
            client.run(prompts.make(warm_up), warm_up.answer_tokens)
        for index in range(rounds):
            for workload in workloads:
                say(f"Round {index + 1} of {rounds}: {workload.name}")
                work = prompts.make(workload)
                # Each side goes first in every other round.
                for side, client in list(enumerate(clients))[:: -1 if index % 2 else 1]:
                    time.sleep(_PAUSE_SECONDS)
                    timings = client.run(work, workload.answer_tokens)
                    for metric in workload.metrics:
                        values[side][metric.name].append(metric.measure(timings))
                    if any(timing.cached_tokens > 2 for timing in timings):
                        warnings.add(f"{client.url} had cache hits in the {workload.name} workload.")
                if workload.name == "decode":
                    time.sleep(_PAUSE_SECONDS)
                    bandwidths.append(read_bandwidth(library, gpu))
                if workload.name == "prefill" and not gpu and manifest.quantization != "none":
                    time.sleep(_PAUSE_SECONDS)
                    peaks.append(integer_peak(library, settings.threads))

    figures = {}
    for metric in metrics:
        ours, theirs = (side[metric.name] for side in values)
        ratio = statistics.median(map(metric.advantage, ours, theirs)) if other else None
        figures[metric.name] = Figure(
            metric.label, metric.unit, _samples(ours), _samples(theirs) if other else None, ratio
        )
    bandwidth = statistics.median(bandwidths) if bandwidths else None
    peak = statistics.median(peaks) if peaks else None
    states = max(workload.requests for workload in workloads) + checkpoints_for(settings.kv_cache_tokens)
    return Results(
        figures=figures,
        against=other.url if other else None,
        peak_memory_bytes=child.peak_memory,
        weight_bytes=manifest.resident_bytes,
        cache_bytes=_cache_bytes(manifest, settings.kv_cache_tokens, states),
        bandwidth_bytes_per_second=bandwidth,
        bandwidth_share=bandwidth and figures["decode"].ours.median * _bytes_read_per_token(manifest) / bandwidth,
        peak_products_per_second=peak,
        peak_share=peak and figures["prefill"].ours.median * _products_per_token(manifest) / peak,
        warnings=sorted(warnings),
    )


def read_bandwidth(library: NativeLibrary, gpu: Device | None, lines: int = 1 << 14) -> float:
    """Return the most bytes a second that kernels read, by default of a gigabyte, which no processor caches."""
    if gpu:
        data, sums = gpu.allocate((lines, 1 << 16), "uint8").tensor, gpu.allocate((lines, 16), "int32").tensor
    else:
        data, sums = reserve(lines, 1 << 16), np.empty((lines, 16), np.int32)
        data[:, :: mmap.PAGESIZE] = 1
    scan, seconds = library.kernel("read_memory"), []
    tries, repeats = (3, 8) if gpu else (8, 1)
    for _ in range(tries):
        start = time.perf_counter()
        for _ in range(repeats):
            scan(data, sums)
        if gpu:
            gpu.wait()
        seconds.append(time.perf_counter() - start)
    return repeats * (lines << 16) / min(seconds)


def integer_peak(library: NativeLibrary, threads: int) -> float:
    """Return the most products a second that a CPU's threads take, with every operand in a register."""
    multiply, counts, seconds = library.kernel("multiply_integers"), np.ones((64 * threads, 32), np.int32), []
    for _ in range(8):
        start = time.perf_counter()
        multiply(counts)
        seconds.append(time.perf_counter() - start)
    return int(counts[:, 0].sum(dtype=np.int64)) / min(seconds)


def _products_per_token(manifest: Manifest) -> float:
    """Attention's are left out, and so is the head, which prefill runs once."""
    matrices = [each for each in manifest.tensors if each.shape[1:] and each.shape[0] != manifest.decoder.vocab_size]
    return sum(math.prod(tensor.shape) * manifest.share_read(tensor) for tensor in matrices)


def _samples(values: list[float]) -> Samples:
    return Samples(statistics.median(values), values)


def _cache_bytes(manifest: Manifest, tokens: float, states: int) -> int:
    return sum(
        int(group.page_bytes * (tokens / group.page_tokens if KINDS[group.kind].paged else states))
        for group in manifest.decoder.cache_groups
    )


def _bytes_read_per_token(manifest: Manifest) -> float:
    decoder, decode = manifest.decoder, WORKLOADS["decode"]
    tables = [tensor for tensor in manifest.tensors if tensor.shape[1:] and tensor.shape[0] == decoder.vocab_size]
    # Of an embedding table that is not also the head, a token reads one row.
    head = [table for table in tables if table.shape == (decoder.vocab_size, decoder.hidden_size)][-1]
    read = [head, *(tensor for tensor in manifest.tensors if tensor not in tables)]
    weights = sum(tensor.size * manifest.share_read(tensor) for tensor in read)
    return weights + _cache_bytes(manifest, decode.prompt_tokens + decode.answer_tokens / 2, states=1)
