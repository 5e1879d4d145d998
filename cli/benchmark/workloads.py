"""The work that a benchmark gives, and the figures that it takes from the timings."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from precast.runtime.chat.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Timing:
    """When one request was sent, and when its first and last tokens came, in seconds."""

    sent: float
    first: float
    last: float
    prompt_tokens: int
    answer_tokens: int
    cached_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Metric:
    name: str
    label: str
    unit: str
    measure: Callable[[Sequence[Timing]], float]

    def advantage(self, ours: float, theirs: float) -> float:
        """Return a ratio that is above 1 where ours is the better figure."""
        return theirs / ours if self.unit == "ms" else ours / theirs


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    requests: int
    prompt_tokens: int
    answer_tokens: int
    metrics: tuple[Metric, ...]

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.answer_tokens


def _span(timings: Sequence[Timing]) -> float:
    return max(timing.last for timing in timings) - min(timing.sent for timing in timings)


def _reading(timings: Sequence[Timing]) -> float:
    return timings[0].prompt_tokens / (timings[0].first - timings[0].sent)


def _writing(timings: Sequence[Timing]) -> float:
    return (timings[0].answer_tokens - 1) / max(timings[0].last - timings[0].first, 1e-9)


def _first_token(timings: Sequence[Timing]) -> float:
    return 1000 * (timings[0].first - timings[0].sent)


def _all_tokens(timings: Sequence[Timing]) -> float:
    return sum(timing.prompt_tokens + timing.answer_tokens for timing in timings) / _span(timings)


def _answer_tokens(timings: Sequence[Timing]) -> float:
    return sum(timing.answer_tokens for timing in timings) / _span(timings)


_DECODE = (
    Metric("decode", "Decode, one request", "tokens/s", _writing),
    Metric("first_token", "First token of a 16-token prompt", "ms", _first_token),
)
_PREFILL = (Metric("prefill", "Prefill of 512 tokens", "tokens/s", _reading),)
_LONG = (
    Metric("long", "4,096 in, then 32 out", "tokens/s", _all_tokens),
    Metric("long_decode", "Decode after 4,096", "tokens/s", _writing),
)
_DEEP = (Metric("deep", "Decode after 8,000", "tokens/s", _writing),)
_CONCURRENT = (Metric("concurrent", "16 at once, 128 in and 64 out", "tokens/s", _answer_tokens),)

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("decode", requests=1, prompt_tokens=16, answer_tokens=128, metrics=_DECODE),
        Workload("prefill", requests=1, prompt_tokens=512, answer_tokens=1, metrics=_PREFILL),
        Workload("long", requests=1, prompt_tokens=4096, answer_tokens=32, metrics=_LONG),
        Workload("concurrent", requests=16, prompt_tokens=128, answer_tokens=64, metrics=_CONCURRENT),
        Workload("deep", requests=1, prompt_tokens=8000, answer_tokens=128, metrics=_DEEP),
    )
}
USUAL = ("decode", "prefill", "long", "concurrent")
WARM_UP = Workload("warm-up", requests=2, prompt_tokens=64, answer_tokens=16, metrics=())


class Prompts:
    """Random words as token ids: lengths are exact, and no cache has seen them, in this run or an earlier one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        tokens = [token for token in range(min(tokenizer.size, vocab_size)) if token not in tokenizer.special]
        self._words = [token for token in tokens if re.fullmatch(rb" [a-z]+", tokenizer.token_bytes(token))]
        if len(self._words) < 100:
            self._words = tokens
        self._openings: list[int] = []

    def make(self, workload: Workload) -> list[list[int]]:
        return [
            [self._opening(), *random.choices(self._words, k=workload.prompt_tokens - 1)]
            for _ in range(workload.requests)
        ]

    def _opening(self) -> int:
        # Some servers reuse a common prefix of even one token.
        self._openings = self._openings or random.sample(self._words, len(self._words))
        return self._openings.pop()
