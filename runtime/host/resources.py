"""The cores and memory that this process may use, container limits included."""

import ctypes
import mmap
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from precast.runtime.host.processor import sysctl

_ROOT = Path("/")


def on_huge_pages(memory: mmap.mmap) -> mmap.mmap:
    """Ask for huge pages where the system has them. Kernels sweep far more memory than a TLB covers in small ones."""
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def limit_memory(extra: int) -> None:
    """Let this process, a child that works on a client's text, grow by some bytes and no more."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Only Linux has these files, or enforces the limit. A limit that is already lower stays.
    with suppress(OSError, ValueError):
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + extra
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    # If the machine itself runs out, this process goes before the engine does.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def read_sparsely(address: int, size: int) -> None:
    """Have a fault in part of a mapped file read one small page, with no huge page and no read-ahead."""
    slack = address % mmap.PAGESIZE
    with suppress(AttributeError):
        for advice in ("MADV_RANDOM", "MADV_NOHUGEPAGE"):
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(address - slack), ctypes.c_size_t(size + slack), getattr(mmap, advice)
            )


def return_freed_memory() -> None:
    """Make glibc give back what it holds free, such as the tens of megabytes that parsing a tokenizer leaves."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def usable_cores(root: Path = _ROOT) -> int:
    """Count the cores that the affinity mask and every enclosing cgroup allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu", root):
        allowance = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(allowance) == 2:
            # Rounded down: one throttled thread holds up all the others at every barrier.
            cores = min(cores, max(1, allowance[0] // allowance[1]))
    return cores


def default_threads(root: Path = _ROOT) -> int:
    """Count the usable cores that help a kernel: one thread of each, and no efficiency core.

    A launch lasts as long as its slowest task. Yet fewer than four threads cannot keep memory busy, so any count then.
    """
    if not hasattr(os, "sched_getaffinity"):
        fast = sysctl("hw.perflevel0.physicalcpu") or usable_cores(root)
    else:
        folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in os.sched_getaffinity(0)}
        # Intel lists its efficiency cores, and ARM gives each core a capacity.
        slow = _cpu_list(root / "sys/devices/cpu_atom/cpus")
        capacities = {cpu: sum(_numbers(folder / "cpu_capacity")) for cpu, folder in folders.items() if cpu not in slow}
        fast = len(
            {
                min(_cpu_list(folders[cpu] / "topology/thread_siblings_list"), default=cpu)
                for cpu, capacity in capacities.items()
                if 2 * capacity >= max(capacities.values())
            }
            or folders
        )
    return min(usable_cores(root), max(fast, 4))


def _cpu_list(path: Path) -> set[int]:
    """Read ranges such as 0-3,8."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", _read(path))
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def available_memory(root: Path = _ROOT) -> int:
    """Return the bytes that this process could still take. Cached files count as free."""
    machine = _fields(root / "proc/meminfo")
    if "MemAvailable:" in machine:
        available = machine["MemAvailable:"] * 1024
    else:
        # macOS has no such figure. Leave a quarter to the system and other programs.
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    for folder in _cgroups("memory", root):
        limits = [
            limit
            for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
            for limit in _numbers(folder / name)
        ]
        if limits:
            used = sum(_numbers(folder / "memory.current") or _numbers(folder / "memory.usage_in_bytes"))
            usage = _fields(folder / "memory.stat")
            cached = sum(usage.get(f"total_{name}", usage.get(name, 0)) for name in ("active_file", "inactive_file"))
            available = min(available, min(limits) - max(0, used - cached))
    return max(0, available)


def format_bytes(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:,.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e7 else f"{count / 1e6:.1f} MB"


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's cgroup and its visible ancestors, in both versions of the hierarchy."""
    memberships = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            memberships["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            memberships["cgroup"] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        kind = filesystem[0]
        if kind not in memberships or (kind == "cgroup" and controller not in filesystem[-1].split(",")):
            continue
        top, mount_point = (_unescape(field) for field in mount[3:5])
        # A container's mount starts at its own cgroup, while the membership may give the host's path.
        own = memberships[kind].relative_to(top) if memberships[kind].is_relative_to(top) else PurePosixPath()
        for folder in (own, *own.parents):
            yield root / mount_point.lstrip("/") / folder


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _numbers(file: Path) -> list[int]:
    """Read a file of counts. It gives none where it is missing or says `max` or -1."""
    words = _read(file).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _fields(file: Path) -> dict[str, int]:
    lines = (line.split() for line in _read(file).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
