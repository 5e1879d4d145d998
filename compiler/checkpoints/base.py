"""What the compiler needs from a source, whatever its file format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from precast.runtime.bundle.manifest import TensorFormat, Text


@dataclass(frozen=True)
class Codes:
    """Quantized rows in plain order, each array [rows, ...] and of the type that the format stores."""

    format: TensorFormat
    codes: NDArray[Any]
    levels: list[NDArray[Any]]
    """The scales, then any minimums."""
    factors: list[NDArray[Any]]


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str
    """As NumPy and ml_dtypes name it, such as `bfloat16`, or a container's name for a quantized type."""
    format: TensorFormat | None = None
    """For a quantized type, the nearest format of a bundle."""
    read_codes: Callable[[slice], Codes] | None = None
    """Gives some rows, if that format holds them exactly. The rows of a stack are numbered through all its matrices."""

    def keeps_codes(self, format: TensorFormat) -> bool:
        return self.read_codes is not None and format == self.format


class Tensors(Protocol):
    """The weights of a source."""

    name: str

    @property
    def tensors(self) -> Mapping[str, StoredTensor]:
        """Asking for the first time may download the weights."""

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        """Return some rows of a tensor, as stored or decoded to float32, keeping none of it in memory afterwards."""


class Checkpoint(Tensors, Protocol):
    config: dict[str, Any]
    text: Text
    tokenizer_json: str
    chat_template: str | None
