"""Send each limit's worst case to a server beside a steady stream: the figures of docs/server.md.

    python build_scripts/measure_limits.py [PATTERN ...] [--list]

It needs Linux. The model is tiny and random, with SmolLM2's tokenizer, so that the server's own work is what shows.
A gap is the longest wait for the stream's next token. On a busy machine, go by the server's CPU time in that wait.
"""

import argparse
import fnmatch
import re
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from huggingface_hub import hf_hub_download

from precast.compiler import compile
from support.checkpoints import SMOL, write_tiny_checkpoint
from support.serving import serve_process
from support.worst_cases import COMPLETIONS, LONG_CASES, Case, cases

MOST_GAP_SECONDS = 0.5
MOST_MEGABYTES = 600
VOCABULARY, CONTEXT = 49152, 8192
SETTLING_SECONDS = 1.0


class Stream(threading.Thread):
    """Reads one answer after another, and keeps the longest gap by the clock and by the server's CPU time."""

    def __init__(self, server: Any) -> None:
        super().__init__(daemon=True)
        self._server = server
        self.stopping = False
        self.gaps = [0.0, 0.0]

    def run(self) -> None:
        # What clock_getcpuclockid gives for a process, which Python does not offer.
        clocks = (time.CLOCK_MONOTONIC, ~self._server.process.pid << 3 | 2)
        body = {"prompt": "a", "stream": True, "ignore_eos": True, "logprobs": 0, "max_tokens": 500}
        last = [time.clock_gettime(clock) for clock in clocks]
        while not self.stopping:
            with self._server.http.stream("POST", COMPLETIONS, json=body) as response:
                for _ in response.raise_for_status().iter_raw():
                    now = [time.clock_gettime(clock) for clock in clocks]
                    self.gaps = [max(gap, end - start) for gap, start, end in zip(self.gaps, last, now, strict=True)]
                    last = now
                    if self.stopping:
                        return


def build(folder: Path) -> Path:
    checkpoint = write_tiny_checkpoint(folder / "tiny", vocab_size=VOCABULARY, max_position_embeddings=CONTEXT)
    shutil.copyfile(hf_hub_download(SMOL, "tokenizer.json"), checkpoint / "tokenizer.json")
    compile(checkpoint, folder / "bundle", quant="q8")
    return folder / "bundle"


def megabytes(server: Any, field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
    assert found, "The server has ended."
    return int(found[1]) * 1024 / 1e6


def children_megabytes(pid: int) -> float:
    """Add up the processes that descend from one, counting the pages that they share once."""
    total = 0.0
    with suppress(OSError):
        for child in " ".join(file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children")).split():
            found = re.search(r"Pss:\s*(\d+)", Path(f"/proc/{child}/smaps_rollup").read_text())
            total += (int(found[1]) * 1024 / 1e6 if found else 0) + children_megabytes(int(child))
    return total


def measure(server: Any, name: str, case: Case) -> bool:
    """Print a case's row, and return whether it passed."""

    def send(body: bytes) -> int:
        with server.http.stream("POST", case.path, content=body, timeout=600) as response:
            for _ in response.iter_raw():
                pass
            return int(response.status_code)

    bodies = [case.body()] * case.copies
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    (stream := Stream(server)).start()
    started = time.monotonic()
    with ThreadPoolExecutor(case.copies) as pool:
        replies, children = [pool.submit(send, body) for body in bodies], 0.0
        while True:
            children = max(children, children_megabytes(server.process.pid))
            if not wait(replies, 0.1).not_done:
                break
    statuses = sorted({reply.result() for reply in replies})
    seconds = time.monotonic() - started
    time.sleep(SETTLING_SECONDS)
    alive, stream.stopping = stream.is_alive(), True
    stream.join()
    (gap, cpu_gap), peak, after = stream.gaps, megabytes(server, "VmHWM") + children, megabytes(server, "VmRSS")
    passed = alive and set(statuses) <= set(case.statuses) and gap < MOST_GAP_SECONDS and peak < MOST_MEGABYTES
    figures = f"{seconds:7.1f} {gap:6.2f} {cpu_gap:8.2f} {peak:8.0f} {after:9.0f}"
    print(f"{name:22} {','.join(map(str, statuses)):8} {figures}{'' if passed else '  FAILED'}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="such as 'regex-*'. '*' adds the longest cases")
    parser.add_argument("--list", action="store_true", help="name the cases, and stop")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the bundle and the log here, for the next run"
    )
    arguments = parser.parse_args()
    chosen = cases(VOCABULARY)
    if patterns := arguments.patterns or ["*"] * arguments.list:
        chosen |= LONG_CASES
        chosen = {name: case for name, case in chosen.items() if any(fnmatch.fnmatch(name, each) for each in patterns)}
    if not chosen:
        sys.exit("No case has such a name. See --list.")
    if arguments.list:
        print("\n".join(chosen))
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        bundle = folder / "bundle" if (folder / "bundle").exists() else build(folder)
        with serve_process(folder, bundle, "--threads=1", f"--kv-cache-tokens={16 * CONTEXT}") as server:
            print(f"{'Case':22} Status   Seconds    Gap  CPU gap  Peak MB  After MB")
            failed = [name for name, case in chosen.items() if not measure(server, name, case)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
