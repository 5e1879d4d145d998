"""What goes into the engine and what comes out. All of it is plain data."""

import bisect
import hashlib
import struct
from array import array
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, Self

from precast.runtime.errors import RequestError

FALLBACK_TEMPERATURE = 0.6
"""In `precast run` and an export, if a model's authors chose no sampling. At 1, a small model soon rambles."""

_LARGEST_COUNT = 2**31 - 1
_MOST_BREAKERS = 64
_LONGEST_BREAKER = 64


def _ranged(default: float, least: float, most: float) -> Any:
    return field(default=default, metadata={"range": (least, most)})


def check_range(name: str, value: object, least: float, most: float) -> None:
    """Raise `RequestError` unless a value is a number in a range, and a whole one where `least` is."""
    whole = isinstance(least, int)
    if not isinstance(value, int | float) or (whole and isinstance(value, float)) or not least <= value <= most:
        kind = "a whole number" if whole else "a number"
        raise RequestError(f"{name} must be {kind} from {least} to {most}, not {value!r:.40}.", name)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a token is picked from the logits. A value out of range raises `RequestError`."""

    temperature: float = _ranged(1.0, 0.0, 100.0)
    top_k: int = _ranged(0, 0, _LARGEST_COUNT)
    top_p: float = _ranged(1.0, 0.0, 1.0)
    min_p: float = _ranged(0.0, 0.0, 1.0)
    typical_p: float = _ranged(1.0, 0.0, 1.0)
    presence_penalty: float = _ranged(0.0, -2.0, 2.0)
    frequency_penalty: float = _ranged(0.0, -2.0, 2.0)
    repetition_penalty: float = _ranged(1.0, 0.01, 100.0)
    repeat_last_n: int = _ranged(-1, -1, _LARGEST_COUNT)
    dry_multiplier: float = _ranged(0.0, 0.0, 100.0)
    dry_base: float = _ranged(1.75, 1.0, 100.0)
    dry_allowed_length: int = _ranged(2, 1, 256)
    dry_penalty_last_n: int = _ranged(-1, -1, _LARGEST_COUNT)
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    xtc_probability: float = _ranged(0.0, 0.0, 1.0)
    xtc_threshold: float = _ranged(0.1, 0.0, 1.0)
    logit_bias: dict[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for each in fields(self):
            if each.metadata:
                check_range(each.name, getattr(self, each.name), *each.metadata["range"])
        for token, bias in self.logit_bias.items():
            if not (isinstance(token, int) and 0 <= token <= _LARGEST_COUNT):
                raise RequestError(f"The keys of logit_bias must be token ids, not {token!r:.40}.", "logit_bias")
            check_range("logit_bias", bias, -100.0, 100.0)
        breakers = self.dry_sequence_breakers
        if (
            isinstance(breakers, str)
            or len(breakers) > _MOST_BREAKERS
            or not all(isinstance(text, str) and 0 < len(text) <= _LONGEST_BREAKER for text in breakers)
        ):
            raise RequestError(
                f"dry_sequence_breakers must be at most {_MOST_BREAKERS} strings "
                f"of 1 to {_LONGEST_BREAKER} characters.",
                "dry_sequence_breakers",
            )

    @cached_property
    def biases(self) -> "tuple[array[int], array[float]]":
        """The ids of `logit_bias` in order, and their values, made once for all the choices that share them."""
        ids = sorted(self.logit_bias)
        return array("q", ids), array("d", map(self.logit_bias.__getitem__, ids))


@dataclass(frozen=True, slots=True, kw_only=True)
class Reasoning:
    """The free text, between two markers, with which an answer may begin."""

    opening: str
    closing: str
    opened: bool = False
    """Whether the prompt has already written the opening."""
    budget: int | None = None
    """The closing is forced after this many tokens."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Constraint:
    """Limits on which tokens an answer may hold. `sampling/grammar.py` enforces them."""

    grammar: str | None = None
    """In llguidance's Lark syntax. It binds what follows the reasoning."""
    reasoning: Reasoning | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Tile:
    """An image or a part of one, at the size at which it is encoded, and the run of a prompt's tokens that it fills."""

    start: int = 0
    rows: int
    columns: int
    """Both count tokens."""
    pixels: bytes = field(repr=False, compare=False)
    """RGB, row by row."""
    digest: bytes

    @classmethod
    def of(cls, pixels: bytes, rows: int, columns: int) -> Self:
        digest = hashlib.sha256(struct.pack("<ii", rows, columns))
        digest.update(pixels)
        return cls(rows=rows, columns=columns, pixels=pixels, digest=digest.digest())

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One answer to produce. Its tokens are a function of these fields alone."""

    prompt: tuple[int, ...]
    tiles: tuple[Tile, ...] = ()
    """The prompt's images, in order."""
    sampling: Sampling
    seed: int
    choice: int = 0
    """Which of several answers to one prompt and seed this is."""
    generated: tuple[int, ...] = ()
    """The start of the answer, when it resumes. It counts towards `max_tokens`."""
    max_tokens: int | None = None
    """None runs to the end of the context. Zero only reads the prompt."""
    min_tokens: int = 0
    """No stop token is picked until the answer has this many tokens, unless a constraint allows no other."""
    stop_token_ids: tuple[int, ...] = ()
    """Tokens that end the answer as the model's own stop tokens do, whatever `ignore_eos` says."""
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each token's logprob, with this many of the likeliest tokens beside it."""
    score_prompt: bool = False
    report_progress: bool = False
    """Send an event with `progress` after each step that leaves some of the prompt unread."""
    cache_salt: str = ""
    adapter: str = ""
    """The name of one of the bundle's adapters, or nothing for the base model."""
    constraint: Constraint | None = None
    call: int | None = field(default=None, compare=False, repr=False)
    """Shared by the requests of one call, which the scheduler treats as one client. It changes no token."""

    def tiles_within(self, start: int, end: int) -> tuple[Tile, ...]:
        """Return the tiles that have some of the positions from `start` up to `end`."""
        if not self.tiles:
            return ()
        first = bisect.bisect_right(self.tiles, start, key=lambda tile: tile.end)
        return self.tiles[first : bisect.bisect_left(self.tiles, end, key=lambda tile: tile.start)]


@dataclass(frozen=True, slots=True)
class Logprob:
    """The model's own figures, before penalties and temperature. `top` pairs ids with logprobs."""

    value: float
    top: tuple[tuple[int, float], ...] = ()


class _Packed:
    """Stands before the slot of `Logprob.top`, and keeps each pair in 12 bytes, where Python's objects take 120."""

    _PAIR = struct.Struct("<id")

    def __init__(self, slot: Any) -> None:
        self._slot = slot

    def __get__(self, instance: Logprob | None, owner: type) -> Any:
        return self if instance is None else tuple(self._PAIR.iter_unpack(self._slot.__get__(instance)))

    def __set__(self, instance: Logprob, pairs: tuple[tuple[int, float], ...]) -> None:
        self._slot.__set__(instance, b"".join([self._PAIR.pack(*pair) for pair in pairs]))


Logprob.top = _Packed(vars(Logprob)["top"])  # type: ignore[assignment, misc]

Finish = Literal["stop", "length"]


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenEvent:
    """One token of an answer. The last event has `finish`; with `stop`, its token is a stop token, not text."""

    token: int | None
    """None beside `progress`, or when `max_tokens` leaves room for no token."""
    progress: int | None = None
    """With `report_progress`, before the first token: how much of the prompt has been read or found in the cache."""
    logprob: Logprob | None = None
    finish: Finish | None = None
    cached_tokens: int = 0
    """Prompt tokens that came from the cache."""
    prompt_logprobs: tuple[Logprob, ...] | None = None
    """With `score_prompt`, on the first event: one for each prompt token but the first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineStats:
    """A snapshot. The fields from `prompt_tokens` on count up from the start."""

    waiting: int
    running: int
    pages: int
    pages_in_use: int
    pages_cached: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int
