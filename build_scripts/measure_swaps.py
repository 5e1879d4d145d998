"""Swap three models through memory for two. Or time one: from unloaded to a first token, and beside a busy twin."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from precast.cli.options import resolve_model
from precast.runtime.bundle.manifest import WEIGHTS

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import swapping
from support.serving import HELLO, serve_process, wait_until

ROUNDS = 5


def swaps(folder: Path, bundles: list[Path], count: int) -> None:
    expected = swapping.answers_alone(folder, bundles)
    with swapping.with_memory_for_two(folder, bundles) as server:
        compared = 0
        for loads in range(count // 10, count + 1, count // 10):
            # The first two loads unload nothing.
            compared += swapping.swap(server, expected, loads + 2)
            memory, threads, files, mappings = swapping.resources(server, expected)
            print(
                f"{loads:4} swaps, {compared:4} answers the same: {memory / 1e6:.0f} MB, {threads} threads, "
                f"{files} descriptors, {mappings} mappings",
                flush=True,
            )


def drop_from_memory(bundle: Path) -> None:
    with (bundle / WEIGHTS if bundle.is_dir() else bundle).open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_answer(folder: Path, bundle: Path) -> None:
    with serve_process(folder, f"a={bundle}", f"b={bundle}", "--keep-alive=0.3") as server:
        for turn, source in enumerate(["the disk"] + ["the file cache"] * ROUNDS, start=1):
            if source == "the disk":
                drop_from_memory(bundle)
            started = time.perf_counter()
            server.post("/v1/chat/completions", model="a", messages=HELLO, max_tokens=1)
            seconds, loaded = time.perf_counter() - started, server.metric("process_resident_memory_bytes")
            wait_until(lambda turn=turn: server.log.read_text().count("Unloaded") == turn)
            unloaded = server.metric("process_resident_memory_bytes")
            print(f"First token in {seconds:.2f} s from {source}: {loaded / 1e6:.0f} MB, then {unloaded / 1e6:.0f} MB")


def sharing(folder: Path, bundle: Path) -> None:
    with (
        serve_process(folder, f"a={bundle}", f"b={bundle}", "--no-speculation") as server,
        ThreadPoolExecutor() as pool,
    ):

        def speed(name: str) -> float:
            reply = server.post("/v1/completions", model=name, prompt="Once", max_tokens=48, ignore_eos=True)
            return float(reply["timings"]["predicted_per_second"])

        list(map(speed, "ab"))
        rounds = [(speed("a"), *sorted(pool.map(speed, "ab"))) for _ in range(ROUNDS)]
    alone, slower, faster = map(statistics.median, zip(*rounds, strict=True))
    print(f"Tokens a second: {alone:.1f} alone, and {slower:.1f} + {faster:.1f} side by side")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="three to swap, or one to time")
    parser.add_argument("--swaps", type=int, default=300)
    arguments = parser.parse_args()
    if len(arguments.models) not in (1, 3):
        parser.error("give one model or three")
    bundles = [resolve_model(model) for model in arguments.models]
    with tempfile.TemporaryDirectory() as folder:
        if len(bundles) == 3:
            swaps(Path(folder), bundles, arguments.swaps)
        else:
            first_answer(Path(folder), bundles[0])
            sharing(Path(folder), bundles[0])


if __name__ == "__main__":
    main()
