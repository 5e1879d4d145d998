"""NVIDIA's driver and runtime library: finding them, and the few calls that TVM does not make for us."""

import ctypes
import gc
import importlib.util
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from precast.runtime.errors import BundleError, SettingsError

DRIVER, RUNTIME = "libcuda.so.1", "libcudart.so.13"
OLDEST_ARCHITECTURE = 80
_OLDEST_DRIVER = 13_000
_INTEGRATED, _MAJOR_VERSION, _MINOR_VERSION = 18, 75, 76
_NO_DEVICE = 100
_CAPTURE_ON_THIS_THREAD = 1
_WITHOUT_TIMING = 2
_OTHERWISE = "or rebuild the bundle for the CPU with `precast compile BUNDLE --target native`"


class NoDriverError(BundleError):
    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"This bundle runs on CUDA, and {problem}. {remedy}, {_OTHERWISE}.")
        self.problem = problem


@cache
def _driver() -> ctypes.CDLL:
    install = "Install NVIDIA's driver 580 or later (in a container, pass --gpus all)"
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        raise NoDriverError(f"NVIDIA's driver ({DRIVER}) is missing", install) from None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < _OLDEST_DRIVER:
        found = f"{version.value // 1000}.{version.value % 1000 // 10}"
        raise NoDriverError(f"NVIDIA's driver, which must run CUDA 13, runs only CUDA {found}", install)
    if status := driver.cuInit(0):
        problem = "sees no GPU" if status == _NO_DEVICE else f"cannot start (CUDA error {status})"
        raise NoDriverError(f"NVIDIA's driver {problem}", "Check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return driver


def toolkit_folders() -> Iterator[Path]:
    """Yield where CUDA's files may be: in NVIDIA's Python packages, or in an installed toolkit."""
    packages = importlib.util.find_spec("nvidia")
    for folder in (packages and packages.submodule_search_locations) or ():
        yield Path(folder, "cu13")
    yield Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")


@cache
def load_runtime() -> ctypes.CDLL:
    for candidate in (RUNTIME, *(folder / name / RUNTIME for folder in toolkit_folders() for name in ("lib", "lib64"))):
        try:
            return ctypes.CDLL(str(candidate))
        except OSError:
            continue
    raise BundleError(
        f"This bundle runs on CUDA, and the CUDA runtime library ({RUNTIME}) is missing. "
        'Get it with pip install "nvidia-cuda-runtime>=13,<14", or set CUDA_HOME to a CUDA 13 toolkit.'
    )


def _count() -> int:
    count = ctypes.c_int()
    _driver().cuDeviceGetCount(ctypes.byref(count))
    return count.value


def _handle(index: int) -> ctypes.c_int:
    if index >= (count := _count()):
        raise SettingsError(
            f"--device is {index}, but this machine shows {count} GPU{'s' * (count != 1)}, "
            "numbered from 0. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    device = ctypes.c_int()
    _driver().cuDeviceGet(ctypes.byref(device), index)
    return device


def _attribute(index: int, attribute: int) -> int:
    value = ctypes.c_int()
    _driver().cuDeviceGetAttribute(ctypes.byref(value), attribute, _handle(index))
    return value.value


def identify(index: int) -> tuple[str, int]:
    """Return a GPU's name and its architecture, such as 90 for sm_90."""
    text = ctypes.create_string_buffer(256)
    _driver().cuDeviceGetName(text, len(text), _handle(index))
    architecture = 10 * _attribute(index, _MAJOR_VERSION) + _attribute(index, _MINOR_VERSION)
    return text.value.decode(errors="replace"), architecture


def list_gpus() -> list[tuple[str, int]]:
    return [identify(index) for index in range(_count())]


def is_integrated(index: int) -> bool:
    """Tell whether a GPU's memory is the machine's own, as on a Jetson or a DGX Spark."""
    return bool(_attribute(index, _INTEGRATED))


def runs(architectures: Sequence[int], own: int) -> bool:
    """Machine code runs on its own architecture, and on the later minor versions of that one's major version."""
    return any(built // 10 == own // 10 and built <= own for built in architectures)


def check_device(index: int, architectures: Sequence[int]) -> str:
    """Return the name of a GPU, if it can run machine code for one of some architectures."""
    name, own = identify(index)
    if own < OLDEST_ARCHITECTURE:
        raise BundleError(
            f"GPU {index} ({name}) is sm_{own}, and precast needs sm_{OLDEST_ARCHITECTURE} or later. "
            f"Choose another with --device, {_OTHERWISE}."
        )
    if not runs(architectures, own):
        raise BundleError(
            f"GPU {index} ({name}) is sm_{own}, and this bundle holds code for "
            f"{', '.join(f'sm_{built}' for built in architectures)}. Rebuild it wherever the compiler is installed, "
            f"with no need for its source: precast compile BUNDLE --target cuda:sm_{own}"
        )
    return name


def _call(name: str, *arguments: object) -> None:
    if status := getattr(load_runtime(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


class Pinned:
    """Host memory that the current device copies by itself, and an event that marks the end of such a copy."""

    def __init__(self, size: int) -> None:
        address, self._event = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cudaMallocHost", ctypes.byref(address), ctypes.c_size_t(size))
        weakref.finalize(self, load_runtime().cudaFreeHost, address).atexit = False
        _call("cudaEventCreateWithFlags", ctypes.byref(self._event), _WITHOUT_TIMING)
        weakref.finalize(self, load_runtime().cudaEventDestroy, self._event).atexit = False
        self.bytes = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (size,))

    def mark(self) -> None:
        _call("cudaEventRecord", self._event, None)

    def wait(self) -> None:
        """Finish the work that was queued before the last `mark`."""
        _call("cudaEventSynchronize", self._event)


class Graph:
    """The launches that `record` makes on a stream, to be made again by one call. Recording runs nothing."""

    def __init__(self, stream: int, record: Callable[[], object]) -> None:
        graph, self._executable = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cudaStreamBeginCapture", ctypes.c_void_p(stream), _CAPTURE_ON_THIS_THREAD)
        # A collection could free the device memory of some closed engine, which would spoil the recording.
        collecting = gc.isenabled()
        gc.disable()
        try:
            record()
        finally:
            if collecting:
                gc.enable()
            _call("cudaStreamEndCapture", ctypes.c_void_p(stream), ctypes.byref(graph))
        try:
            _call("cudaGraphInstantiate", ctypes.byref(self._executable), graph, ctypes.c_ulonglong(0))
        finally:
            _call("cudaGraphDestroy", graph)
        weakref.finalize(self, load_runtime().cudaGraphExecDestroy, self._executable).atexit = False

    def launch(self) -> None:
        """On the default stream, as every other launch and copy is."""
        _call("cudaGraphLaunch", self._executable, None)
