"""What the compiler needs from a source, whatever its file format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from precast.runtime.bundle.manifest import TensorFormat, Text

HEAD = "lm_head.weight"
COMPARED_VALUES = 1 << 20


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
    read_order: Callable[[], NDArray[Any]] | None = None
    """Gives the column that each column of the codes stands for, if they are not in plain order."""
    stays: bool = False
    """Whether it keeps its codes under any `--quant` that would not make it smaller."""

    def keeps_codes(self, format: TensorFormat, reorders: bool = False) -> bool:
        """`reorders` is whether the bundle will have the order of its columns."""
        return self.read_codes is not None and format == self.format and (reorders or self.read_order is None)


@dataclass(frozen=True)
class Offer:
    """A tensor, and the way to read some of its first axis."""

    stored: StoredTensor
    read: Callable[[slice], NDArray[Any]]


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
    notes: list[str]
    """What in its files is not followed, as known before the weights are read."""


def same_values(source: Tensors, first: str, second: str) -> bool:
    shape = source.tensors[first].shape
    if shape != source.tensors[second].shape or len(shape) != 2:
        return False
    step = max(COMPARED_VALUES // max(shape[1], 1), 1)
    pieces = (slice(row, row + step) for row in range(0, shape[0], step))
    return all(
        (source.read(first, rows).astype("float32") == source.read(second, rows).astype("float32")).all()
        for rows in pieces
    )


def with_fields(config: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Set some fields of a config, and of its text model if it has others beside that."""
    inner = config.get("text_config")
    return config | fields | ({"text_config": inner | fields} if isinstance(inner, dict) else {})


def plain_name(name: str) -> str:
    """A text model's name for a tensor, whether or not it stands beside a vision tower."""
    return name.replace("language_model.", "", 1).replace("model.text_model.", "model.", 1)
