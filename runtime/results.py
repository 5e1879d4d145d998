"""What `Model`'s methods return: an answer, whole or as it comes."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from precast.runtime.chat.answers import Answer
from precast.runtime.chat.prompts import Job
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.arrays import Floats
from precast.runtime.engine.engine import Engine
from precast.runtime.request import Logprob, TokenEvent

_ONE_WAY = "A stream is read either with `for` or with `async for`, and not with both."


@dataclass(frozen=True, slots=True)
class Ranked:
    index: int
    """The document's place in the list that was given."""
    score: float


def rank(scores: Floats, top_n: int | None) -> list[Ranked]:
    """Best first, and equal scores in the order of their documents."""
    ranked = (Ranked(index, score) for index, score in enumerate(scores.ravel().tolist()))
    return sorted(ranked, key=lambda each: -each.score)[:top_n]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    text: str
    """All that the model wrote, reasoning and calls included."""
    content: str = ""
    """The answer alone: `text` without the reasoning, the calls and their markers."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls that are complete."""
    tokens: tuple[int, ...]
    """Every token that was picked, a final stop token included."""
    finish_reason: Literal["stop", "tool_calls", "length"] | None
    """None while a stream has not ended."""
    seed: int
    """Giving it again repeats the answer."""
    prompt_tokens: int
    cached_tokens: int
    logprobs: tuple[Logprob, ...] | None
    prompt_logprobs: tuple[Logprob, ...] | None
    """One for each token of the prompt but the first."""


class Reader:
    """Reads the tokens of one of a job's requests both ways: as plain text, which says when to stop, and into parts."""

    def __init__(self, job: Job, tokenizer: Tokenizer, index: int = 0) -> None:
        self.request = job.requests[index]
        self._plain = Answer(dataclasses.replace(job, reasoning=None, tools=()), tokenizer, index)
        self._parts = Answer(job, tokenizer, index)

    @property
    def finished(self) -> bool:
        return self._plain.finish is not None

    def read(self, event: TokenEvent) -> str:
        """Take the next token, and return what it adds to the plain text."""
        self._parts.read(event)
        return "".join(delta.text for delta in self._plain.read(event))

    def completion(self) -> Completion:
        answer, request, reasoning = self._plain, self.request, self._parts.text("reasoning")
        return Completion(
            text=answer.text(),
            content=self._parts.text(),
            reasoning=reasoning.partition(answer.stop_string)[0] if answer.stop_string else reasoning,
            tool_calls=tuple(self._calls()),
            tokens=tuple(answer.tokens),
            finish_reason="tool_calls" if self._parts.finish == "tool_calls" else answer.finish,
            seed=request.seed,
            prompt_tokens=len(request.prompt),
            cached_tokens=answer.cached_tokens,
            logprobs=None if request.logprobs is None else tuple(logprob for _, logprob in answer.logprobs),
            prompt_logprobs=answer.prompt_logprobs,
        )

    def _calls(self) -> Iterator[ToolCall]:
        request = self.request
        for block in self._parts.calls:
            # Not random, so that a seed repeats a whole conversation, whose later prompts may hold the id.
            digest = hashlib.sha256(repr((request.prompt, request.seed, request.choice, block.index)).encode())
            with contextlib.suppress(ValueError):
                yield ToolCall(f"call_{digest.hexdigest():.24}", block.name, json.loads(block.text))


class Stream(
    Iterator[str],
    AsyncIterator[str],
    contextlib.AbstractContextManager["Stream"],
    contextlib.AbstractAsyncContextManager["Stream"],
):
    """The text of an answer as it comes, for `for` or `async for`. Closing it, or dropping it, stops the work."""

    def __init__(self, engine: Engine, reader: Reader, owner: object) -> None:
        self._engine, self._reader = engine, reader
        # Keeps the engine open for a caller who holds only the stream.
        self._owner = owner
        self._events: Generator[TokenEvent, None, None] | AsyncGenerator[TokenEvent, None] | None = None
        self._closed = False

    @property
    def completion(self) -> Completion:
        """What has been read so far."""
        return self._reader.completion()

    def __next__(self) -> str:
        while not self._closed:
            self._events = self._events or self._engine.generate_blocking(self._reader.request)
            if not isinstance(self._events, Generator):
                raise TypeError(_ONE_WAY)
            if piece := self._read(next(self._events, None)):
                return piece
        raise StopIteration

    async def __anext__(self) -> str:
        while not self._closed:
            self._events = self._events or self._engine.generate(self._reader.request)
            if not isinstance(self._events, AsyncGenerator):
                raise TypeError(_ONE_WAY)
            if piece := self._read(await anext(self._events, None)):
                return piece
        raise StopAsyncIteration

    def close(self) -> None:
        # An asynchronous generator is closed by its event loop, once it is dropped.
        events, self._events, self._closed = self._events, None, True
        if isinstance(events, Generator):
            events.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aexit__(self, *exception: object) -> None:
        if isinstance(self._events, AsyncGenerator):
            await self._events.aclose()
        self.close()

    def _read(self, event: TokenEvent | None) -> str:
        piece = "" if event is None else self._reader.read(event)
        if event is None or self._reader.finished:
            self.close()
        return piece
