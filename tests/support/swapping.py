"""Three models in a server with memory for two, under mixed load. A test and a measuring script share it."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from precast.runtime.bundle.files import Contents
from precast.runtime.engine.components import footprint
from precast.runtime.settings import EngineSettings
from support.serving import serve_process

NAMES = ("a", "b", "c")
FLAGS = ("--max-context=256", "--kv-cache-tokens=512")
STORY = "The ferry leaves at 7:45, crosses the bay in half an hour, and is back before noon. "
BODIES = [
    {"prompt": STORY[: 20 + 16 * at], "max_tokens": 4 + 2 * at, "seed": at, "temperature": at % 2, "logprobs": 3}
    | {"stream": at % 3 == 0, "n": 1 + (at == 4)}
    for at in range(5)
]


def answer(server, name, body):
    """Return every token with its logprobs, however they came in events."""
    body = {"model": name, **body}
    replies = server.events("/v1/completions", **body) if body["stream"] else [server.post("/v1/completions", **body)]
    rows = [choice["logprobs"] for reply in replies for choice in reply["choices"]]
    return [token for row in rows for token in zip(row["tokens"], row["top_logprobs"], strict=True)]


def answers_alone(folder, bundles, *flags):
    expected = {}
    for name, bundle in zip(NAMES, bundles, strict=True):
        with serve_process(folder, bundle, *FLAGS, *flags) as server:
            expected[name] = [answer(server, name, body) for body in BODIES]
    return expected


@contextmanager
def with_memory_for_two(folder, bundles, *flags):
    settings = EngineSettings(max_context=256, kv_cache_tokens=512)
    needs = sorted(footprint([Contents(bundle).manifest], settings, 2**40).least_bytes for bundle in bundles)
    named = [f"{name}={bundle}" for name, bundle in zip(NAMES, bundles, strict=True)]
    with serve_process(folder, *named, f"--memory-gb={(sum(needs) - needs[0] / 2) / 1e9}", *FLAGS, *flags) as server:
        yield server


def swap(server, expected, loads, clients=3):
    """Ask from several threads until there have been so many loads in all. Return how many answers were compared."""
    compared, done = itertools.count(), threading.Event()

    def ask(seed):
        chance = random.Random(f"{loads} {seed}")
        try:
            while not done.is_set() and server.metric("precast_model_loads_total") < loads:
                name, at = chance.choice(NAMES), chance.randrange(len(BODIES))
                assert answer(server, name, BODIES[at]) == expected[name][at] != []
                assert server.metric("precast_model_loaded") <= 2
                next(compared)
        finally:
            done.set()

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, range(clients)))
    return next(compared)


def resources(server, expected):
    """Return the process's resident bytes, threads, descriptors and mappings, with the same two models loaded."""
    for name in "abab":
        assert answer(server, name, BODIES[1]) == expected[name][1]
    folder = Path(f"/proc/{server.process.pid}")
    threads, files = (len(list((folder / name).iterdir())) for name in ("task", "fd"))
    mappings = len((folder / "maps").read_text().splitlines())
    return server.metric("process_resident_memory_bytes"), threads, files, mappings
