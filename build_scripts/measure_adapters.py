"""Measure what adapters cost: 16 requests over four adapters of rank 16, against the model with none.

    python build_scripts/measure_adapters.py [MODEL] [--quant q4] [--threads N] [--rounds N]

The adapters are random, and change all seven matrices of every layer. The two bundles take turns, round by round.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from precast.cli.options import resolve_model
from precast.compiler import compile
from precast.runtime import Model
from precast.runtime.bundle.files import Contents

REQUESTS, ADAPTERS, RANK = 16, 4, 16
WORKLOADS = {"decoding": (8, 32), "reading prompts": (64, 1)}
"""Tokens of each prompt and of each answer."""


def write_adapter(folder: Path, bundle: Path, seed: int) -> Path:
    random, factors = np.random.default_rng(seed), {}
    for tensor in Contents(bundle).manifest.tensors:
        if tensor.name.endswith("_proj.weight"):
            module, (rows, columns) = f"base_model.model.{tensor.name.removesuffix('.weight')}", tensor.shape
            for part, shape in (("A", (RANK, columns)), ("B", (rows, RANK))):
                factors[f"{module}.lora_{part}.weight"] = random.normal(0, 0.01, shape).astype(np.float32)
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    save_file(factors, folder / "adapter_model.safetensors")
    return folder


def seconds(model: Model, names: list[str], prompt_tokens: int, answer_tokens: int) -> float:
    prompts = np.random.default_rng().integers(100, 10_000, (REQUESTS, prompt_tokens)).tolist()
    start = time.perf_counter()
    model.generate(
        prompts,
        [{"adapter": names[at % len(names)]} for at in range(REQUESTS)],
        max_tokens=answer_tokens,
        temperature=0,
        ignore_eos=True,
    )
    return time.perf_counter() - start


def measure(base: Path, adapted: Path, threads: int | None, rounds: int) -> None:
    with (
        Model(base, threads=threads, speculation=False) as plain,
        Model(adapted, threads=threads, speculation=False) as mixed,
    ):
        cases = {
            "the plain bundle": (plain, [""]),
            "four adapters": (mixed, mixed.adapters),
            "none chosen": (mixed, [""]),
        }
        for case in cases.values():
            seconds(*case, 1, 1)
        for workload, sizes in WORKLOADS.items():
            times = np.array([[seconds(*case, *sizes) for case in cases.values()] for _ in range(rounds)]).T
            for name, own in zip(cases, times, strict=True):
                speed, shares = REQUESTS * max(sizes) / statistics.median(own), times[0] / own
                print(
                    f"{workload}, {name}: {speed:.0f} tokens a second, "
                    f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    base = resolve_model(given.model, given.quant)
    with tempfile.TemporaryDirectory() as scratch:
        adapters = {f"adapter{at}": write_adapter(Path(scratch, str(at)), base, at) for at in range(ADAPTERS)}
        measure(base, compile(base, Path(scratch, "bundle"), adapters=adapters), given.threads, given.rounds)


if __name__ == "__main__":
    main()
