"""The ops that sampling and logprobs need. `runtime/device/program.py` says what each gives."""

from precast.models.ops.declaration import Op, Tensor, rows_of, tensor_type, width_of


class LogSoftmax(Op, frozen=True):
    width: int


def log_softmax(logits: Tensor) -> Tensor:
    return LogSoftmax(width_of(logits))([logits], logits.ty)


class TopK(Op, frozen=True):
    width: int
    count: int


def top_k(values: Tensor, count: int) -> Tensor:
    return TopK(width_of(values), count)([values], rows_of(values, count, "int32"))


class Sample(Op, frozen=True):
    width: int
    teams: int
    """How many rows it works on at a time. Each needs scratch."""


def sample(logits: Tensor, orders: Tensor, teams: int, scratch_words: int) -> Tensor:
    results = [rows_of(logits, 2, "int32"), tensor_type((teams, scratch_words), "int32")]
    return Sample(width_of(logits), teams).emit([logits, orders], results)[0]


class Summarize(Op, frozen=True):
    width: int
    top_k: int


def summarize(logits: Tensor, wanted: Tensor, top_k: int, size: int) -> Tensor:
    return Summarize(width_of(logits), top_k)([logits, wanted], rows_of(logits, size, "int32"))
