"""What this machine can run. Nothing here reads /proc/cpuinfo, which is the host's under an emulator."""

import ctypes
import importlib
import platform
from functools import cache

AT_HWCAP2 = 26
HWCAP2_I8MM = 1 << 13
CPUID_INDEX_7_ECX_1 = 6
EAX_AVX_VNNI = 1 << 4


def system() -> str:
    return platform.system().lower()


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@cache
def features() -> frozenset[str]:
    """The instruction sets that NumPy detects, by its names, and `I8MM` and `AVXVNNI`, which it does not look for."""
    detected = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    names = {name for name, present in detected.items() if present}
    if architecture() == "aarch64" and _has_i8mm():
        names.add("I8MM")
    if (system(), architecture()) == ("linux", "x86_64") and _has_avx_vnni():
        names.add("AVXVNNI")
    return frozenset(names)


def sysctl(name: str) -> int:
    """Read a number that macOS keeps, or 0 if it has none of that name."""
    value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def _has_avx_vnni() -> bool:
    """From release 2.33, glibc gives each leaf of `cpuid`: the four registers, and then their usable bits."""
    if not (read_leaf := getattr(ctypes.CDLL(None), "__x86_get_cpu_feature_leaf", None)):
        return False
    read_leaf.restype = ctypes.POINTER(ctypes.c_uint32)
    return bool(read_leaf(CPUID_INDEX_7_ECX_1)[4] & EAX_AVX_VNNI)


def _has_i8mm() -> bool:
    if system() == "darwin":
        return bool(sysctl("hw.optional.arm.FEAT_I8MM"))
    libc = ctypes.CDLL(None)
    libc.getauxval.restype = ctypes.c_ulong
    return bool(libc.getauxval(ctypes.c_ulong(AT_HWCAP2)) & HWCAP2_I8MM)
