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
_OLDEST_DRIVER = 13_000
_MAJOR_VERSION, _MINOR_VERSION = 75, 76
_NO_DEVICE = 100
_CAPTURE_ON_THIS_THREAD = 1
_WITHOUT_TIMING = 2
_OTHERWISE = "or rebuild the bundle for the CPU with `precast compile BUNDLE --target native`"


@cache
def _driver() -> ctypes.CDLL:
    install = f"Install NVIDIA's driver 580 or later (in a container, pass --gpus all), {_OTHERWISE}."
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        raise BundleError(f"This bundle runs on CUDA, and NVIDIA's driver ({DRIVER}) is missing. {install}") from None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < _OLDEST_DRIVER:
        found = f"{version.value // 1000}.{version.value % 1000 // 10}"
        raise BundleError(f"This bundle needs CUDA 13, and NVIDIA's driver here runs only CUDA {found}. {install}")
    if status := driver.cuInit(0):
        problem = "sees no GPU" if status == _NO_DEVICE else f"cannot start (CUDA error {status})"
        raise BundleError(f"NVIDIA's driver {problem}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, {_OTHERWISE}.")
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


def identify(index: int) -> tuple[str, int]:
    """Return a GPU's name and its architecture, such as 90 for sm_90."""
    driver = _driver()
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    driver.cuDeviceGetCount(ctypes.byref(count))
    if index >= count.value:
        raise SettingsError(
            f"--device is {index}, but this machine shows {count.value} GPU{'s' * (count.value != 1)}, "
            "numbered from 0. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    text = ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(text, len(text), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR_VERSION, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR_VERSION, device)
    return text.value.decode(errors="replace"), 10 * major.value + minor.value


def check_device(index: int, architectures: Sequence[int]) -> str:
    """Return the name of a GPU, if it can run machine code for one of some architectures."""
    name, own = identify(index)
    if own < 80:
        raise BundleError(
            f"GPU {index} ({name}) is sm_{own}, and precast needs sm_80 or later. "
            f"Choose another with --device, {_OTHERWISE}."
        )
    # Machine code also runs on the later minor versions of its own major version.
    if not any(built // 10 == own // 10 and built <= own for built in architectures):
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
