"""What the compiler needs from a source, whatever its file format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from precast.runtime.bundle.manifest import Text


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str
    """As NumPy and ml_dtypes name it, such as `bfloat16`."""


class Checkpoint(Protocol):
    name: str
    config: dict[str, Any]
    text: Text
    tokenizer_json: str
    chat_template: str | None

    @property
    def tensors(self) -> Mapping[str, StoredTensor]:
        """Asking for the first time may download the weights."""

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        """Return some rows of a tensor in its stored type, keeping none of it in memory afterwards."""
