"""Measure an export's size, memory and speed on Linux, beside `precast run` of the bundle that it was made from.

python build_scripts/measure_export.py EXPORT BUNDLE
"""

import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

ROUNDS = 5
WEIGHTS = "weights.safetensors"
PROSE = (Path(__file__).parent.parent / "compiler" / "weights" / "calibration.txt").read_text(encoding="utf-8")


def first_text(*command):
    """Return the seconds from launching a program to its first byte."""
    start = time.perf_counter()
    with subprocess.Popen([*command, "Hello", "--max-tokens=1", "--temperature=0"], stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        return time.perf_counter() - start


def decoding(*command):
    flags = "Write a long story about a lighthouse.", "--max-tokens=128", "--seed=1", "--verbose"
    result = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
    return float(re.search(r"at ([\d.]+) a second", result.stderr)[1]), result.stdout


def memory(program):
    """Return the resident bytes after a long turn, but for the weights and the cache, which ask for huge pages."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([program, "--verbose", "--max-tokens=32", "--top-p=0.9"], text=True, **pipes) as process:
        print(" ".join(PROSE.split())[:4000], file=process.stdin, flush=True)
        note = next(line for line in process.stderr if line.startswith("Read"))
        mappings = re.findall(
            r"^Rss: +(\d+).*?^VmFlags:(.*?)$", Path(f"/proc/{process.pid}/smaps").read_text(), re.M | re.S
        )
        process.communicate()
    return sum(1024 * int(size) for size, flags in mappings if "hg" not in flags.split()), note.split()[1]


def main(export, bundle):
    own, python = [export.resolve() / "run"], [sys.executable, "-m", "precast.cli", "run", bundle]
    tables = (export / WEIGHTS).stat().st_size - (bundle / WEIGHTS).stat().st_size
    code = sum(file.stat().st_size for file in export.iterdir() if file.name != WEIGHTS)
    print(f"Size: {code / 1e6:.2f} MB of files and {tables / 1e6:.2f} MB of tables")
    resident, tokens = memory(*own)
    print(f"Memory: {(resident + tables) / 1e6:.1f} MB with the tables, after a prompt of {tokens} tokens")
    for name, command in (("run", own), ("run --raw", [*own, "--raw"]), ("precast run", python)):
        print(f"First token, {name}: {median(first_text(*command) for _ in range(ROUNDS)):.3f} s")
    rounds = [(decoding(*own), decoding(*python)) for _ in range(ROUNDS)]
    assert all(ours[1] == theirs[1] for ours, theirs in rounds)
    for name, results in zip(("run", "precast run"), zip(*rounds, strict=True), strict=True):
        speeds = sorted(speed for speed, _ in results)
        print(f"Decoding, {name}: {median(speeds)} tokens a second ({speeds[0]} to {speeds[-1]})")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
