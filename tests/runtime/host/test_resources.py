import os

import pytest

from precast.runtime.host.resources import available_memory, default_threads, usable_cores

GB = 1024**3
VERSION_2 = {
    "proc/self/cgroup": "0::/pods/ours\n",
    "proc/self/mountinfo": "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
}
# As Docker mounts them: the top of each mount is the container's own group.
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/ours\n3:cpu,cpuacct:/docker/ours\n2:cpuset:/other\n0::/\n",
    "proc/self/mountinfo": (
        "31 25 0:27 /docker/ours /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "32 25 0:28 /docker/ours /cgroup\\040memory ro - cgroup cgroup rw,memory\n"
    ),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with 8 cores and 16 GB available, and some further files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)

    def write(files):
        for name, text in {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   16777216 kB\n", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n".replace("\n\n", "\n"))
        return tmp_path

    return write


def each_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        (each_cpu("topology/thread_siblings_list", [f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)]), 8),
        (
            each_cpu("topology/thread_siblings_list", [f"{cpu & ~1}-{cpu | 1}" for cpu in range(12)])
            | {"sys/devices/cpu_atom/cpus": "12-15"},
            6,
        ),
        (each_cpu("cpu_capacity", [380] * 9 + [870] * 6 + [1024]), 7),
        ({"sys/devices/cpu_atom/cpus": "2-15"}, 4),
        (VERSION_2 | {"sys/fs/cgroup/pods/ours/cpu.max": "300000 100000"}, 3),
    ],
    ids=["unknown", "SMT", "Intel's hybrid", "big.LITTLE", "few fast cores", "quota"],
)
def test_the_default_is_a_thread_for_each_fast_core(machine, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    assert default_threads(machine(files)) == threads


def test_with_no_cgroups_the_whole_machine_is_usable(machine):
    root = machine({})
    assert (usable_cores(root), available_memory(root)) == (8, 16 * GB)


@pytest.mark.parametrize(
    ("own", "parent", "cores"),
    [("max", "max", 8), ("250000", "max", 2), ("50000", "max", 1), ("600000", "300000", 3), ("6400000", "max", 8)],
)
def test_the_tightest_version_2_quota_limits_the_cores(machine, own, parent, cores):
    files = {"sys/fs/cgroup/pods/ours/cpu.max": f"{own} 100000", "sys/fs/cgroup/pods/cpu.max": f"{parent} 100000"}
    assert usable_cores(machine(VERSION_2 | files)) == cores


@pytest.mark.parametrize(("quota", "cores"), [(-1, 8), (200000, 4)])
def test_a_version_1_quota_limits_the_cores(machine, quota, cores):
    folder = "sys/fs/cgroup/cpu,cpuacct"
    files = {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50000}
    assert usable_cores(machine(VERSION_1 | files)) == cores


def test_a_version_2_parent_limits_memory_and_cached_files_count_as_free(machine):
    files = {
        "sys/fs/cgroup/pods/ours/memory.max": "max",
        "sys/fs/cgroup/pods/memory.max": 8 * GB,
        "sys/fs/cgroup/pods/memory.current": 5 * GB,
        "sys/fs/cgroup/pods/memory.stat": f"anon {2 * GB}\nactive_file {GB}\ninactive_file {2 * GB}",
    }
    assert available_memory(machine(VERSION_2 | files)) == 6 * GB


@pytest.mark.parametrize(("limit", "available"), [(4 * GB, 2 * GB), (9223372036854771712, 16 * GB), (GB, 0)])
def test_a_version_1_limit_counts_the_groups_below_it(machine, limit, available):
    files = {
        "cgroup memory/memory.limit_in_bytes": limit,
        "cgroup memory/memory.usage_in_bytes": 3 * GB,
        "cgroup memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GB}",
    }
    assert available_memory(machine(VERSION_1 | files)) == available


def test_this_machine_has_cores_and_memory():
    assert 1 <= usable_cores() <= os.cpu_count()
    assert 0 < available_memory() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
