"""Opening the program that suits a bundle's target. TVM's runtime is imported only here, when one is needed."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.errors import SettingsError

if TYPE_CHECKING:
    from precast.runtime.device.cpu import CompiledProgram
    from precast.runtime.device.gpu.device import Device
    from precast.runtime.device.gpu.program import GpuProgram


def open_gpu(bundle: Bundle, device: int | None) -> "Device | None":
    """Return the GPU that will run a bundle, or None for the CPU. Refuse one that cannot, with the remedy."""
    if bundle.manifest.target.device == "cpu":
        if device is not None:
            raise SettingsError(
                f"--device chooses a GPU, but {bundle.manifest.name} was compiled for the CPU. Leave it out, or "
                "compile with --target cuda:sm_90 or --target metal."
            )
        return None

    from precast.runtime.device.gpu.device import Device

    return Device(bundle.manifest.target, device or 0)


def open_program(
    bundle: Bundle, pages: Sequence[int], threads: int, device: int | None = None
) -> "CompiledProgram | GpuProgram":
    if gpu := open_gpu(bundle, device):
        from precast.runtime.device.gpu.program import GpuProgram

        return GpuProgram(bundle, pages, threads, gpu)

    from precast.runtime.device.cpu import CompiledProgram

    return CompiledProgram(bundle, pages, threads)


def bandwidth_meter(bundle: Bundle, threads: int, device: int | None) -> Callable[[], float]:
    """Return a way to measure the bytes a second that a bundle's kernels can read. It puts no weights on a GPU."""
    from precast.runtime.device.cpu import CompiledProgram, NativeLibrary

    if (gpu := open_gpu(bundle, device)) is None:
        return CompiledProgram(bundle, [2] * len(bundle.manifest.cache_groups), threads).read_bandwidth

    from precast.runtime.device.gpu.program import read_bandwidth

    library = NativeLibrary(bundle.library_path(), 1, gpu.handle)
    return lambda: read_bandwidth(library, gpu)
