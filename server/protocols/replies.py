"""What a protocol has to supply to answer a request."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from precast.runtime.chat.answers import Answer, Delta
from precast.runtime.chat.prompts import Job
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.request import TokenEvent
from precast.server import limits
from precast.server.errors import ApiError
from precast.server.protocols.encoding import LazyList
from precast.server.protocols.fields import Document
from precast.server.served import Card, EngineClient, ServedModel

Deferred = Callable[[EngineClient], Awaitable[Document]]
"""A reply that takes work other than generating. It is cancelled if its caller hangs up."""
Events = Iterable[bytes]
"""Part of a stream, in pieces that are made as they are sent."""


class Head(NamedTuple):
    """What a body says that matters before its model is loaded."""

    model: str | None = None
    keep_alive: float | None = None
    answer: Callable[[str, Card], Document] | None = None
    """Gives the whole reply from the model's id and card, where that needs nothing loaded."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def call_object(arguments: str) -> msgspec.Raw | Document:
    """Return a call's arguments as an object."""
    try:
        return msgspec.json.decode(arguments, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        # Not begun, or cut off by max_tokens, and no protocol has a place for half an object.
        return {}


def token_name(tokenizer: Tokenizer, token: int) -> str:
    """Name a token so that no two are alike, even those that hold part of a character."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def logprob_entries(tokenizer: Tokenizer, answer: Answer, start: int, top: int | None = None) -> LazyList:
    """Return an answer's logprobs from some token on, as chat completions and the Responses API list them."""

    def entry(token: int, value: float) -> Document:
        return {"token": token_name(tokenizer, token), "logprob": value, "bytes": list(tokenizer.token_bytes(token))}

    def rows() -> Iterator[Document]:
        for token, logprob in answer.visible_logprobs(start):
            yield {**entry(token, logprob.value), "top_logprobs": [entry(*pair) for pair in logprob.top[:top]]}

    return LazyList(rows)


class Reply(ABC):
    """The answers to one HTTP request. A subclass spells them, whole or as a stream."""

    stream_type = b"text/event-stream; charset=utf-8"

    def __init__(self, job: Job, model: ServedModel, stream: bool) -> None:
        limits.check_job(job, model.context)
        self.model = model
        self.stream = stream
        self.answers = [Answer(job, model.tokenizer, index) for index in range(len(job.requests))]
        self.logprobs = 0
        """How many the generated tokens have had so far, the likeliest tokens' included."""
        self.load_seconds = 0.0
        """How long the request waited for its model."""
        self.created = int(time.time())
        self.started_at = self.first_token_at = self.last_token_at = time.perf_counter()

    def read(self, answer: Answer, event: TokenEvent) -> list[Delta]:
        self.last_token_at = time.perf_counter()
        if self.first_token_at == self.started_at:
            self.first_token_at = self.last_token_at
        if event.logprob is not None:
            self.logprobs += 1 + (answer.request.logprobs or 0)
            limits.check_logprobs(self.logprobs)
        return answer.read(event)

    @abstractmethod
    def whole(self) -> Document: ...

    def opening(self) -> Events:
        """Return the events that come before any delta. The first token, or some progress, has arrived by now."""
        return ()

    def progress(self, answer: Answer, event: TokenEvent) -> Events:
        """Return the events that say how much of a prompt has been read, in a protocol that can ask for them."""
        return ()

    @abstractmethod
    def update(self, answer: Answer, deltas: Sequence[Delta]) -> Events:
        """Return the events for one token, which was the answer's last if that has finished."""

    def heartbeat(self) -> Events:
        """Return something that a client passes over, for a stream that has long been silent."""
        return [b": keep-alive\n\n"]

    @abstractmethod
    def closing(self) -> Events: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Events: ...

    @property
    def prompt_tokens(self) -> int:
        return sum(len(answer.request.prompt) for answer in self.answers if answer.request.choice == 0)

    @property
    def cached_tokens(self) -> int:
        # A prompt's other choices find what its first has just computed, which is no saving to report.
        choices = self.answers[-1].request.choice + 1
        counts = [answer.cached_tokens for answer in self.answers]
        return sum(min(counts[start : start + choices]) for start in range(0, len(counts), choices))

    @property
    def output_tokens(self) -> int:
        return sum(len(answer.tokens) for answer in self.answers)

    @property
    def reasoning_tokens(self) -> int:
        return sum(answer.reasoning_tokens for answer in self.answers)

    def timings(self) -> dict[str, float]:
        """Return llama-server's figures. The first token's time belongs to the prompt, time in the queue included."""
        timings: dict[str, float] = {"cache_n": self.cached_tokens}
        computed, generated = self.prompt_tokens - self.cached_tokens, self.output_tokens
        for name, count, timed, seconds in (
            ("prompt", computed, computed, self.first_token_at - self.started_at),
            ("predicted", generated, generated - 1, self.last_token_at - self.first_token_at),
        ):
            measured = timed > 0 and seconds > 0
            timings[f"{name}_n"] = count
            timings[f"{name}_ms"] = round(1000 * seconds, 3)
            timings[f"{name}_per_token_ms"] = round(1000 * seconds / timed, 3) if measured else 0.0
            timings[f"{name}_per_second"] = round(timed / seconds, 3) if measured else 0.0
        return timings
