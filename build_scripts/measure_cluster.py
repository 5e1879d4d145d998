"""Measure replicas beside a single server: the figures of docs/cluster.md.

    python build_scripts/measure_cluster.py BUNDLE [--rounds N]

It needs Linux, and runs in namespaces of its own with no route out. Each round starts every server anew, one at a time.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from precast.cli.benchmark.client import Client
from precast.cli.benchmark.report import processor_name
from precast.cli.benchmark.workloads import WARM_UP, WORKLOADS, Prompts
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.tokenizer import Tokenizer

ISOLATE = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
PRECAST = [sys.executable, "-P", "-m", "precast.cli"]
ROUND_ROBIN = [
    sys.executable,
    "-Pc",
    "from precast.server.cluster.affinity import Affinity; from precast.cli.main import main\n"
    "Affinity.rank = lambda self, _, names: sorted(names, key=lambda name: self._last_turn.get(name, 0)); main()",
]
SERVERS = {
    "One server, one thread": (PRECAST, ["--threads=1"], ("hop", "crowd")),
    "One replica, one thread": (PRECAST, ["--threads=1", "--replicas=1"], ("hop", "crowd")),
    "Two replicas, one thread each": (PRECAST, ["--threads=1", "--replicas=2"], ("crowd", "chats")),
    "The same, round robin": (ROUND_ROBIN, ["--threads=1", "--replicas=2"], ("chats",)),
    "One server, two threads": (PRECAST, ["--threads=2"], ("crowd", "chats")),
}
CHATS, TURNS, CHATS_AT_ONCE, TURN_TOKENS, ANSWER_TOKENS = 32, 4, 8, 64, 8


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[tuple[Client, int]]:
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while "Listening on" not in (said := Path(log.name).read_text()):
                if server.poll() is not None:
                    sys.exit(said)
                time.sleep(0.2)
            yield Client("http://127.0.0.1:8080"), server.pid
        finally:
            server.terminate()


def thread_seconds() -> dict[tuple[int, int], float]:
    """The processor time of every thread in the namespace but this program's, by process and thread."""
    seconds = {}
    for file in Path("/proc").glob("[0-9]*/task/*/schedstat"):
        with contextlib.suppress(OSError):
            seconds[int(file.parts[2]), int(file.parts[4])] = int(file.read_text().split()[0]) / 1e9
    return {key: value for key, value in seconds.items() if key[0] != os.getpid()}


def hop(client: Client, front: int, prompts: Prompts) -> dict[str, float]:
    workload = replace(WORKLOADS["decode"], answer_tokens=256)
    before = thread_seconds()
    timings = client.run(prompts.make(workload), workload.answer_tokens)
    spent = {
        key: 1000 * (value - before.get(key, 0)) / workload.answer_tokens for key, value in thread_seconds().items()
    }
    del spent[max(spent, key=spent.__getitem__)]
    speed, first_token = (metric.measure(timings) for metric in workload.metrics)
    return {
        "ms a token": 1000 / speed,
        "ms to the first token": first_token,
        "processor ms a token, outside the engine's thread": sum(spent.values()),
        "of which in the front end": sum(value for (process, _), value in spent.items() if process == front),
    }


def crowd(client: Client, front: int, prompts: Prompts) -> dict[str, float]:
    workload = replace(WORKLOADS["concurrent"], requests=32)
    before = thread_seconds()
    timings = client.run(prompts.make(workload), workload.answer_tokens)
    spent = [value - before.get(key, 0) for key, value in thread_seconds().items() if key[0] == front]
    return {
        "tokens/s, 32 at once": workload.metrics[0].measure(timings),
        "its process's ms a token": 1000 * sum(spent) / (workload.requests * workload.answer_tokens),
    }


def chats(client: Client, front: int, prompts: Prompts) -> dict[str, float]:
    histories = prompts.make(replace(WARM_UP, requests=CHATS, prompt_tokens=TURNS * TURN_TOKENS))

    def chat(history: list[int]) -> list[tuple[int, int]]:
        counts = []
        for turn in range(1, TURNS + 1):
            # People do not answer in step, which round robin could profit or suffer from.
            time.sleep(random.uniform(0, 0.5))
            (timing,) = client.run([history[: turn * TURN_TOKENS]], ANSWER_TOKENS)
            counts.append((timing.cached_tokens, timing.prompt_tokens))
        return counts

    started = time.perf_counter()
    with ThreadPoolExecutor(CHATS_AT_ONCE) as pool:
        cached, total = map(sum, zip(*(turn for each in pool.map(chat, histories) for turn in each), strict=True))
    return {"% of prompt tokens cached": 100 * cached / total, "s for all chats": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if os.getpid() != 1:
        os.execvp(ISOLATE[0], [*ISOLATE, sys.executable, *sys.argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    bundle = Bundle.open(arguments.bundle)
    prompts = Prompts(Tokenizer(bundle.tokenizer_json), bundle.manifest.decoder.vocab_size)
    works = {work.__name__: work for work in (hop, crowd, chats)}
    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    for index in range(arguments.rounds):
        for name, (command, flags, kinds) in list(SERVERS.items())[:: -1 if index % 2 else 1]:
            with serving([*command, "serve", arguments.bundle, "--no-speculation", *flags]) as (client, front):
                client.run(prompts.make(WARM_UP), WARM_UP.answer_tokens)
                for kind in kinds:
                    for label, value in works[kind](client, front, prompts).items():
                        figures[name, label].append(value)
    print(f"{bundle.manifest.name}, {bundle.manifest.quantization}, on {processor_name()}")
    for (name, label), values in figures.items():
        print(f"{name:32}{statistics.median(values):8.2f} {label}  ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
