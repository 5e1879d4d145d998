"""The ops that sampling and logprobs need. `runtime/device/program.py` says what each gives."""

from precast.models.ops.declaration import Op, Tensor, rows_of, width_of


class LogSoftmax(Op, frozen=True):
    width: int


def log_softmax(logits: Tensor) -> Tensor:
    return LogSoftmax(width_of(logits))([logits], logits.ty)


class TopK(Op, frozen=True):
    width: int
    count: int


def top_k(values: Tensor, count: int) -> Tensor:
    return TopK(width_of(values), count)([values], rows_of(values, count, "int32"))


class Exp(Op, frozen=True):
    """Of a vector of any length."""


def exp(values: Tensor) -> Tensor:
    return Exp()([values], values.ty)


class Summarize(Op, frozen=True):
    width: int
    top_k: int


def summarize(logits: Tensor, wanted: Tensor, top_k: int, size: int) -> Tensor:
    return Summarize(width_of(logits), top_k)([logits, wanted], rows_of(logits, size, "int32"))
