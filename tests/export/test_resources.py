"""An export sizes itself to a machine as the runtime does."""

import os
import sys
from pathlib import Path

import pytest

from precast.runtime.host.resources import default_threads
from support.commands import output_of, run
from support.exports import SOURCES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's files")

CPU, GROUP = "sys/devices/system/cpu/cpu", "sys/fs/cgroup"
MOUNTED = {"proc/self/mountinfo": "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"}
SERVICE = MOUNTED | {"proc/self/cgroup": "1:name=systemd:/other\n0::/system.slice/ours"}


def siblings(lists):
    return {f"{CPU}{cpu}/topology/thread_siblings_list": each for cpu, each in enumerate(lists)}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("machine") / "machine"
    sources = Path(__file__).with_name("machine.c"), SOURCES / "c" / "resources.c"
    flags = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wl,--wrap=fopen,--wrap=sched_getaffinity"
    output_of("cc", *flags, f"-I{SOURCES / 'c'}", *sources, "-o", path)
    return path


@pytest.fixture
def sized(program, tmp_path):
    """A function from a machine's files to the threads and the memory that the library finds there."""

    def read(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tuple(map(int, output_of("setarch", "--addr-no-randomize", program, cwd=tmp_path).split()))

    return read


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        (siblings(f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)), 8),
        (siblings(f"{cpu & ~1}-{cpu | 1}" for cpu in range(12)) | {"sys/devices/cpu_atom/cpus": "12,13-15"}, 6),
        ({f"{CPU}{cpu}/cpu_capacity": each for cpu, each in enumerate([380] * 9 + [870] * 6 + [1024])}, 7),
        ({"sys/devices/cpu_atom/cpus": "2-15"}, 4),
        ({"sys/devices/cpu_atom/cpus": "0-15"}, 16),
        (SERVICE | {f"{GROUP}/system.slice/ours/cpu.max": "350000 100000"}, 3),
        (SERVICE | {f"{GROUP}/system.slice/ours/cpu.max": "max 100000", f"{GROUP}/system.slice/cpu.max": "2 1"}, 2),
        (MOUNTED | {"proc/self/cgroup": "0::/", f"{GROUP}/cpu.max": "50000 100000"}, 1),
    ],
    ids=["unknown", "SMT", "hybrid", "big.LITTLE", "few fast", "none fast", "service", "slice", "container"],
)
def test_default_threads_are_the_runtimes(sized, tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    assert sized(files)[0] == default_threads(tmp_path) == threads


def test_memory_is_the_least_limit_of_any_enclosing_cgroup(sized):
    assert sized(SERVICE)[1] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert sized({f"{GROUP}/system.slice/ours/memory.max": "max", f"{GROUP}/system.slice/memory.max": 900})[1] == 900
    assert sized({f"{GROUP}/system.slice/ours/memory.high": 500})[1] == 500


def test_run_takes_the_runtimes_threads_on_this_machine(folder):
    assert f" on {default_threads()} thread" in run(folder / "run").stderr
