"""What OpenAI's completions and chat completions have in common."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from msgspec import Struct

from precast.runtime.chat.answers import Answer
from precast.runtime.chat.prompts import Job
from precast.runtime.errors import RequestError
from precast.runtime.request import TokenEvent
from precast.server import limits
from precast.server.errors import ApiError
from precast.server.protocols.encoding import LazyList, data_event
from precast.server.protocols.fields import Document
from precast.server.protocols.replies import Events, Reply, new_id, token_name
from precast.server.served import ServedModel


class StreamOptions(Struct):
    include_usage: bool | None = None


def most_logprobs(logprobs: int | None, prompt_logprobs: int | None, stream: bool) -> int | None:
    """Return how many of the likeliest tokens to ask the engine for. It has one count for prompt and answer."""
    if prompt_logprobs and stream:
        raise RequestError("A stream has no prompt_logprobs. Use echo and logprobs on completions.", "prompt_logprobs")
    return max((count for count in (logprobs, prompt_logprobs) if count is not None), default=None)


class ChoicesReply(Reply):
    """A reply that is a list of choices, or a stream of chunks with one choice each."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, job: Job, model: ServedModel, stream: bool, options: StreamOptions | None) -> None:
        super().__init__(job, model, stream)
        scored = sum(len(each.prompt) * (1 + (each.logprobs or 0)) for each in job.requests if each.score_prompt)
        limits.check_size("The number of prompt logprobs", scored, limits.SCORED_LOGPROBS, "logprobs")
        self._include_usage = bool(options and options.include_usage)
        self._unfinished = len(self.answers)
        self._envelope: Document = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if stream else self.whole_object,
            "created": self.created,
            "model": model.name,
        }
        if stream and self._include_usage:
            self._envelope["usage"] = None

    @abstractmethod
    def choice(self, answer: Answer) -> Document: ...

    @abstractmethod
    def empty_choice(self) -> Document:
        """Return the fields of a chunk's choice that adds no text."""

    def whole(self) -> Document:
        return self._last([self.choice(answer) for answer in self.answers])

    def chunk(self, choice: Document) -> Events:
        chunk = {**self._envelope, "choices": [choice]}
        if choice["finish_reason"] is not None:
            self._unfinished -= 1
            if not self._unfinished and not self._include_usage:
                chunk["timings"] = self.timings()
        return data_event(chunk)

    def progress(self, answer: Answer, event: TokenEvent) -> Events:
        choice = {"index": answer.index, **self.empty_choice(), "logprobs": None, "finish_reason": None}
        figures = {
            "total": len(answer.request.prompt),
            "cache": event.cached_tokens,
            "processed": event.progress,
            "time_ms": round(1000 * (time.perf_counter() - self.started_at)),
        }
        return data_event({**self._envelope, "choices": [choice], "prompt_progress": figures})

    def closing(self) -> Events:
        if self._include_usage:
            yield from data_event(self._last([]))
        yield b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> Events:
        return data_event(error.for_openai())

    def prompt_logprobs(self, answer: Answer, count: int | None) -> Document:
        """Return vLLM's field, if it was asked for. A token that is not among the likeliest has no rank."""

        def rows() -> Iterator[Document | None]:
            yield None
            for token, logprob in zip(answer.request.prompt[1:], answer.prompt_logprobs or (), strict=True):
                ranks = {other: rank for rank, (other, _) in enumerate(logprob.top, 1)}
                yield {
                    str(each): {
                        "logprob": value,
                        "rank": ranks.get(each),
                        "decoded_token": token_name(self.model.tokenizer, each),
                    }
                    for each, value in ((token, logprob.value), *logprob.top[:count])
                }

        return {} if count is None else {"prompt_logprobs": LazyList(rows)}

    def _last(self, choices: Sequence[Document]) -> Document:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
        return {**self._envelope, "choices": choices, "usage": usage, "timings": self.timings()}
