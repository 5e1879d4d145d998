"""Time a prompt's first token cold, and from the prompt cache on disk after a restart. Run it on an idle machine."""

import argparse
import contextlib
import os
import random
import tempfile
import time
from pathlib import Path

from precast.cli.options import resolve_model
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.engine.engine import Engine
from precast.runtime.request import Request, Sampling, TokenEvent
from precast.runtime.settings import EngineSettings


def first_token(bundle: Bundle, folder: Path, prompt: tuple[int, ...]) -> tuple[float, TokenEvent]:
    def request(tokens: tuple[int, ...]) -> Request:
        return Request(prompt=tokens, sampling=Sampling(temperature=0), seed=0, max_tokens=1, logprobs=5)

    settings = EngineSettings(prompt_cache=folder, max_context=len(prompt) + 1)
    with contextlib.closing(Engine(bundle, settings)) as engine:
        # The first step maps the weights.
        list(engine.generate_blocking(request(prompt[:2])))
        started = time.perf_counter()
        (event,) = engine.generate_blocking(request(prompt))
        return time.perf_counter() - started, event


def drop_from_memory(folder: Path) -> None:
    for path in folder.glob("*/*.page"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=4100)
    parser.add_argument("--under", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    bundle = Bundle.open(resolve_model(arguments.model))
    prompt = tuple(random.Random(0).choices(range(bundle.manifest.decoder.vocab_size // 2), k=arguments.tokens))
    with tempfile.TemporaryDirectory(dir=arguments.under) as name:
        cold, expected = first_token(bundle, Path(name), prompt)
        print(f"Computed {len(prompt):,} tokens in {cold:.2f} s")
        for source in ("the system's file cache", "the disk"):
            if source == "the disk":
                drop_from_memory(Path(name))
            seconds, event = first_token(bundle, Path(name), prompt)
            assert event.logprob == expected.logprob, "the bits differ"
            print(f"Restored {event.cached_tokens:,} from {source} in {seconds:.2f} s: {cold / seconds:.1f}x as fast")


if __name__ == "__main__":
    main()
