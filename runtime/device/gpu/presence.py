"""Which GPUs this machine has, found with no need for TVM's runtime."""

import platform
import re

from precast.runtime.bundle.manifest import Target
from precast.runtime.device.gpu import cuda
from precast.runtime.errors import BundleError, CompileError
from precast.runtime.host import processor

OLDEST_MACOS = 15
"""Before it, Metal source cannot turn off the fast math that TVM's runtime asks for."""


def spell_out(target: str) -> str:
    """Turn a bare `cuda` into the architectures of the GPUs that are present. Any other target is left as it is."""
    if target != "cuda":
        return target
    remedy = "To compile for another machine's, name its architecture, as in --target cuda:sm_90"
    try:
        gpus = cuda.list_gpus()
    except cuda.NoDriverError as error:
        raise CompileError(f"--target cuda means this machine's GPU, but {error.problem}. {remedy}.") from None
    usable = sorted({number for _, number in gpus if number >= cuda.OLDEST_ARCHITECTURE})
    if not usable:
        found = ", ".join(f"{name} is sm_{number}" for name, number in gpus)
        raise CompileError(f"--target cuda needs sm_{cuda.OLDEST_ARCHITECTURE} or later, and {found}. {remedy}.")
    return f"cuda:{','.join(f'sm_{number}' for number in usable)}"


def runs_as(built: Target, wanted: str) -> bool:
    """Tell whether a bundle needs no rebuilding for a target that is spelled out."""
    if built.device == "cuda" and re.fullmatch(r"cuda:sm_\d{2,3}(,sm_\d{2,3})*", wanted):
        return all(cuda.runs(built.gpu_architectures, int(number)) for number in re.findall(r"\d+", wanted))
    return wanted == built.name or (wanted, built.device) == ("native", "cpu")


def idle_gpu_hint() -> str | None:
    """For a process that runs on the CPU: say how to use the GPU, if there is a usable one."""
    if (processor.system(), processor.architecture()) == ("darwin", "aarch64"):
        usable = (macos_release() or 0) >= OLDEST_MACOS
        return "GPU      This Mac's is not in use. Add --target metal to run on it." if usable else None
    try:
        gpus = cuda.list_gpus()
    except BundleError:
        return None
    for index, (name, number) in enumerate(gpus):
        if number >= cuda.OLDEST_ARCHITECTURE:
            flags = "--target cuda" + f" --device {index}" * bool(index)
            return f'GPU      {name} is not in use. To run on it, install the extra "cuda" and add {flags}.'
    return None


def macos_release() -> int | None:
    release = platform.mac_ver()[0]
    return int(release.partition(".")[0]) if release else None
