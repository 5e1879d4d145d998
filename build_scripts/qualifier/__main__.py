"""Check and time precast's CUDA kernels on this machine's first GPU, and write one report.

It needs Python, NumPy and NVIDIA's driver, and nothing else. CUDA_VISIBLE_DEVICES chooses another GPU.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path

SECTIONS = (
    ("Machine", "sections.py machine", 1),
    ("Kernels against NumPy", "kernel_checks.py", 8),
    ("The same bits alone, batched and chunked", "sections.py bits", 4),
    ("Speed", "sections.py speed", 4),
    ("Speed by kernel", "sections.py kernels", 4),
    ("PyTorch on the same shapes", "pytorch.py", 3),
)
"""Each runs in a process of its own, since a fatal error of CUDA lasts as long as one, with a share of the time."""


def unpack(archive, folder):
    """Extract the archive, and install the wheels that suit this Python."""
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(folder)
    version = f"{sys.version_info[0]}.{sys.version_info[1]}"
    listed = folder / "wheels" / f"{version}.txt"
    if not listed.exists():
        held = ", ".join(sorted(path.stem for path in listed.parent.glob("*.txt")))
        sys.exit(f"This is Python {version}, and the archive is for {held}. Run it with one of those.")
    for name in listed.read_text().split():
        with zipfile.ZipFile(listed.with_name(name)) as wheel:
            wheel.extractall(folder / "site")


def require_numpy():
    try:
        import numpy as np
    except ImportError:
        sys.exit(f"{sys.executable} has no NumPy. Install it, or run this with a Python that has it.")
    # Earlier ones cannot share a read-only array by DLPack.
    if tuple(map(int, re.findall(r"\d+", np.__version__)[:2])) < (2, 1):
        sys.exit(f"This needs NumPy 2.1 or later, and finds {np.__version__}.")


def run_section(folder, command, seconds, write):
    """Pass on what a section prints, and return why it failed, if it did."""
    script, *arguments = command.split()
    environment = dict(os.environ, PYTHONUNBUFFERED="1", PYTHONIOENCODING="utf-8")
    # PyTorch brings CUDA libraries of its own.
    if script != "pytorch.py":
        paths = [str(folder / "site"), str(folder / "tests"), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
    command = [sys.executable, script, *arguments]
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **options) as process:

        def stop():
            os.killpg(process.pid, 9)

        timer = threading.Timer(seconds, stop)
        timer.start()
        try:
            for line in process.stdout:
                write(line.rstrip())
        except BaseException:
            stop()
            raise
        finally:
            late = timer.finished.is_set()
            timer.cancel()
    if late or process.returncode == -9:
        return f"stopped, with {seconds:.0f} s allowed"
    return f"status {process.returncode}" if process.returncode else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("precast-report.txt"), metavar="REPORT")
    parser.add_argument("--seconds", type=float, default=280, help="for all sections together (default: 280)")
    arguments = parser.parse_args()
    require_numpy()
    deadline, verdicts = time.monotonic() + arguments.seconds, []
    try:
        report = arguments.output.open("w", encoding="utf-8")
    except OSError as error:
        sys.exit(f"Cannot write {arguments.output}: {error.strerror}. Give -o another place.")
    with report, tempfile.TemporaryDirectory(prefix="precast-") as folder:

        def write(line):
            print(line, flush=True)
            print(line, file=report, flush=True)

        unpack(Path(__file__).parent, Path(folder))
        for place, (title, command, share) in enumerate(SECTIONS):
            write(f"\n== {title} ==")
            # What one section leaves unused goes to those after it.
            started = time.monotonic()
            seconds = (deadline - started) * share / sum(later[2] for later in SECTIONS[place:])
            problem = run_section(Path(folder), command, seconds, write)
            verdicts.append((title, problem, time.monotonic() - started))
        write("\n== Summary ==")
        for title, problem, seconds in verdicts:
            write(f"{f'FAILED ({problem})' if problem else 'ok'}: {title}, {seconds:.0f} s")
    print(f"\nThe report is in {arguments.output}")
    sys.exit(any(problem for _, problem, _ in verdicts))


if __name__ == "__main__":
    main()
