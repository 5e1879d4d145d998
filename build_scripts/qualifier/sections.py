"""The sections that run a whole model, of random weights, through precast's engine."""

import gc
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from precast.cli.benchmark.profile import profile
from precast.cli.benchmark.report import profile_tables
from precast.cli.benchmark.rounds import read_bandwidth
from precast.cli.benchmark.workloads import Prompts, Workload
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import MANIFEST, WEIGHTS, Manifest
from precast.runtime.cache.sequence import Sequence
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.gpu import cuda
from precast.runtime.device.library import NativeLibrary
from precast.runtime.device.program import open_gpu
from precast.runtime.engine import self_test
from precast.runtime.engine.loading import load
from precast.runtime.errors import PrecastError
from precast.runtime.request import Request, Sampling
from precast.runtime.settings import EngineSettings

DECODE = Workload("decode, one request", 1, 16, 128, ())
PREFILLS = [Workload(f"prefill of {tokens}", 1, tokens, 1, ()) for tokens in (512, 8192)]
BATCHES = [Workload(f"decode, {requests} requests", requests, 128, 64, ()) for requests in (16, 64, 128)]
ROUNDS = 3


def open_model(folder):
    """Open the bundle, whose weights file is a hole. Each matrix is drawn from a sample's tiles as it is uploaded."""
    size = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest).files[WEIGHTS].size
    os.truncate(folder / WEIGHTS, size)
    bundle, samples = Bundle(Contents(folder)), dict(np.load(folder / "samples.npz"))

    def weights():
        random = np.random.default_rng(0)
        for tensor in bundle.manifest.tensors:
            if len(tensor.shape) == 1:
                yield np.ones(tensor.size // 4, np.float32).view(np.uint8)
            else:
                tiles = samples[f"{tensor.format.bits}_{tensor.shape[1]}"]
                yield tiles[random.integers(len(tiles), size=tensor.size // tiles.shape[1])].ravel()

    bundle.weights = weights
    # No CPU has run these weights, so there are no logprobs to compare with.
    self_test.verify = lambda *_: 0.0
    return bundle


def cache_for(workloads):
    return max(each.requests * (each.context + 16) for each in workloads)


class Model:
    def __init__(self, bundle, tokens, **settings):
        tokenizer = Tokenizer(bundle.tokenizer_json)
        loaded = load(bundle, EngineSettings(kv_cache_tokens=tokens, speculation=False, **settings), tokenizer)
        self.core, self.context = loaded.core, loaded.capacity.context
        self.prompts = Prompts(tokenizer, bundle.manifest.decoder.vocab_size)

    def requests(self, workload, **fields):
        """With default sampling."""
        fields |= {"sampling": Sampling(), "max_tokens": workload.answer_tokens, "ignore_eos": True}
        prompts = self.prompts.make(workload)
        return [Request(prompt=tuple(prompt), seed=seed, **fields) for seed, prompt in enumerate(prompts)]

    def steps(self, requests, clock=time.perf_counter):
        """Run requests together, and yield each step's seconds and its events, by the request's place."""
        places = {Sequence(request, self.context): place for place, request in enumerate(requests)}
        for sequence in places:
            self.core.add(sequence)
        while self.core.busy:
            started = clock()
            results = self.core.step()
            seconds = clock() - started
            for _, result in results:
                if isinstance(result, PrecastError):
                    raise result
            yield seconds, [(places[sequence], event) for sequence, event in results]

    def answers(self, requests):
        answers = [[] for _ in requests]
        for _, events in self.steps(requests):
            for place, event in events:
                answers[place].append((event.token, event.logprob))
        return answers

    def rate(self, workload):
        """Return the tokens a second of a prompt, or of the median step that decodes for every request."""
        steps = list(self.steps(self.requests(workload)))
        if workload.answer_tokens == 1:
            return workload.prompt_tokens / sum(seconds for seconds, _ in steps)
        full = [seconds for seconds, events in steps if len(events) == workload.requests]
        return workload.requests / statistics.median(full[1:])


def fitted(bundle, workloads):
    """Shorten the workloads for a model of a short context, as only the stand-in device is given."""
    context = bundle.manifest.decoder.limits.context
    if context > 8192:
        return workloads
    return [
        Workload(
            f"{each.name}, cut short",
            min(each.requests, 4),
            min(each.prompt_tokens, 24),
            min(each.answer_tokens, 4),
            (),
        )
        for each in workloads
    ]


def machine(bundle):
    print(f"Python {platform.python_version()}, NumPy {np.__version__}, {platform.platform()}")
    for index, (name, architecture) in enumerate(cuda.list_gpus()):
        print(f"GPU {index}: {name}, sm_{architecture}")
    fields = "name,driver_version,memory.total,memory.used,power.limit,clocks.max.sm,clocks.max.memory"
    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi", f"--query-gpu={fields}", "--format=csv"], check=False)
    manifest = bundle.manifest
    print(f"The model is {manifest.name}, at {manifest.quantization}, built for {manifest.target.name}")
    print(f"GPU 0 has {open_gpu(bundle, None).free_memory() / 1e9:.1f} GB free")


def bits(bundle):
    workloads = fitted(bundle, [Workload("", 1, tokens, 8, ()) for tokens in (1, 13, 70, 600, 2500)])
    tokens = len(workloads) * cache_for(workloads)
    model = Model(bundle, tokens)
    requests = [request for each in workloads for request in model.requests(each, logprobs=3)]
    alone, failed = [model.answers([request])[0] for request in requests], False
    # The next ways get an engine of their own, which has none of the prompts in its cache.
    for way, settings in (("cached", None), ("batched", {}), ("batched in chunks of 13", {"max_batch_tokens": 13})):
        if settings is not None:
            del model
            gc.collect()
            model = Model(bundle, tokens, **settings)
        pairs = zip(requests, alone, model.answers(requests), strict=True)
        differing = [len(request.prompt) for request, expected, found in pairs if expected != found]
        print(f"{way}: {f'DIFFERS for prompts of {differing} tokens' if differing else 'the same bits as alone'}")
        failed |= bool(differing)
    sys.exit(failed)


def speed(bundle):
    manifest, gpu = bundle.manifest, open_gpu(bundle, None)
    lines = min(1 << 14, manifest.resident_bytes >> 16)
    bandwidth = read_bandwidth(NativeLibrary(bundle.library_path(), 1, gpu.handle), gpu, max(lines, 1))
    del gpu
    print(f"Memory is read at {bandwidth / 1e9:,.1f} GB/s")
    workloads = fitted(bundle, [DECODE, *PREFILLS, *BATCHES])
    model = Model(bundle, cache_for(workloads))
    print(f"Tokens a second with default sampling: the median of {ROUNDS} rounds, after one to warm up")
    for workload in workloads:
        rates = [model.rate(workload) for _ in range(ROUNDS + 1)][1:]
        line = f"{workload.name}: {statistics.median(rates):,.0f} ({min(rates):,.0f}-{max(rates):,.0f})"
        if workload is workloads[0]:
            read = sum(tensor.size for tensor in manifest.tensors if "embed_tokens" not in tensor.name)
            line += f", which reads the weights at {statistics.median(rates) * read / bandwidth:.0%} of that"
        print(line)


def kernels(bundle):
    workloads = fitted(bundle, [replace(DECODE, answer_tokens=16), PREFILLS[1], replace(BATCHES[1], answer_tokens=16)])
    settings = EngineSettings(kv_cache_tokens=cache_for(workloads), speculation=False)
    print("Greedy, with each kernel launched alone and waited for, which adds some microseconds to each")
    print("\n".join(profile_tables(profile(bundle, settings, workloads, lambda _: None))))


if __name__ == "__main__":
    try:
        {each.__name__: each for each in (machine, bits, speed, kernels)}[sys.argv[1]](open_model(Path("model")))
    except PrecastError as error:
        sys.exit(str(error))
