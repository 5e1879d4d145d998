"""A decoder's compiled functions as the engine sees them, and opening them on the device that they are for.

TVM's runtime is imported only when a program is opened.
"""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Protocol

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.device.arrays import Bytes, Floats, Ints
from precast.runtime.errors import SettingsError

if TYPE_CHECKING:
    from precast.runtime.device.gpu.device import Device


class Program(Protocol):
    """A library with its weights and its pools. Nothing here checks an index: that is the executor's job.

    Calls come from one thread at a time. An array that a function returns is valid until its next call.
    """

    @property
    def pools(self) -> Sequence[Sized]:
        """For each cache group, [pages, page_bytes]. On a CPU, a page costs memory only once it is written."""

    def step(self, inputs: Mapping[str, Ints]) -> Any:
        """Run T tokens of S sequences, and return the hidden states [R, width] of R >= 1 of them, to be sliced.

        `inputs` has each parameter that the manifest lists, but for the pools and the weights: `token_ids[T]`,
        `positions[T]`, `query_starts[S + 1]`, `kv_lengths[S]`, `output_rows[R]`, and each cache group's indices.
        With adapters, `adapters[T]` and `output_adapters[R]` say where each row's begins in the pool, or are 0.

        With an image encoder, `media_rows[T]` names each token's row of the floats `media[M, features]`, or is 0.
        A model with M-RoPE has `coordinates[T, 3]`, and one in which an image's tokens see each other has `visible[T]`.
        """

    def head(self, hidden: Any) -> Any:
        """Return logits [R, vocab_size] for at most `Limits.head_rows` hidden states. `logits.py` reads them."""

    def sample(self, logits: Any, orders: Ints) -> Callable[[], Ints]:
        """Start on some `orders.py`, and return a function that waits for the picks [R, 2]. No logit changes.

        A GPU needs no further copy for orders that were among the inputs of the last step, under that name.
        """

    def image_pool(self, pages: int) -> Any:
        """Return memory for the keys and values of one tile. The next call may return the same."""

    def encode(self, function: str, inputs: Mapping[str, Any]) -> Floats:
        """Call a function of the image encoder on some rows, `hidden`. `inputs` may have more than it takes."""

    def edit_pool(self, function: str, group: int, first: Ints, second: Ints) -> None:
        """Call a function of a group that can shift, on its pool.

        `copy_pages(sources, destinations)` copies positions from slots to slots, of which none may be among both.
        `rotate_keys(slots, [distance])` makes keys as they would be that many positions later.
        """

    def read_page(self, group: int, page: int) -> Bytes:
        """Return a copy of a page of a group's pool, which the caller may keep."""

    def write_page(self, group: int, page: int, data: Bytes) -> None: ...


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


def open_program(bundle: Bundle, pages: Sequence[int], threads: int, device: int | None = None) -> Program:
    if gpu := open_gpu(bundle, device):
        from precast.runtime.device.gpu.program import GpuProgram

        return GpuProgram(bundle, pages, threads, gpu)

    from precast.runtime.device.cpu import CpuProgram

    return CpuProgram(bundle, pages, threads)
