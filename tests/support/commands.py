"""Running `precast` as a user does, in a process of its own."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
PRECAST = (sys.executable, "-P", "-m", "precast.cli")


def run(*command, env=None, **options):
    """`env` is added to this process's environment."""
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=900, check=False, **options
    )


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def refusal(*command, **options):
    """Return the one line with which a command fails."""
    result = run(*command, **options)
    assert result.returncode == 1, result.stderr
    assert result.stdout == ""
    assert "Traceback" not in result.stderr
    last = result.stderr.splitlines()[-1]
    assert last.startswith("Error: "), result.stderr
    return last


def fuzz(*command, runs, **options):
    """Run a program of libFuzzer's, which must find nothing. FUZZ_RUNS overrides `runs`."""
    runs = os.environ.get("FUZZ_RUNS", runs)
    # libFuzzer limits its peak memory, which a child starts with from the tests' process, unless it forks once more.
    forked = "sh", "-c", '"$@"; exit', "sh", *with_fixed_addresses(*command)
    result = run(*forked, "-seed=1", f"-runs={runs}", "-max_len=600", errors="replace", **options)
    assert result.returncode == 0 and f"Done {runs} runs" in result.stderr, result.stderr[-4000:]


def with_fixed_addresses(*command):
    """Sanitizers older than the kernel can fail on its wider randomization."""
    return "setarch", "--addr-no-randomize", *command


def process_state(pid):
    """Return the fields of a process that follow its name: its state, its parent's id, and so on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def children_of(parent):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int(process_state(folder.name)[1]) == parent:
                found.append(int(folder.name))
    return found


def require(present, remedy):
    """Skip a test whose tools are missing, except in CI, which must install them."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(remedy)


def require_program(name, package):
    path = shutil.which(name)
    require(path, f"{name} is missing: install {package}")
    return path
