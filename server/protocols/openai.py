"""What OpenAI's completions and chat completions have in common."""

from abc import abstractmethod
from collections.abc import Sequence

from msgspec import Struct

from precast.runtime.chat.answers import Answer
from precast.runtime.chat.prompts import Job
from precast.server.errors import ApiError
from precast.server.protocols.encoding import data_event
from precast.server.protocols.fields import Document
from precast.server.protocols.replies import Events, Reply, new_id
from precast.server.served import ServedModel


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoicesReply(Reply):
    """A reply that is a list of choices, or a stream of chunks with one choice each."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, job: Job, model: ServedModel, stream: bool, options: StreamOptions | None) -> None:
        super().__init__(job, model, stream)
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

    def whole(self) -> Document:
        return self._last([self.choice(answer) for answer in self.answers])

    def chunk(self, choice: Document) -> Events:
        chunk = {**self._envelope, "choices": [choice]}
        if choice["finish_reason"] is not None:
            self._unfinished -= 1
            if not self._unfinished and not self._include_usage:
                chunk["timings"] = self.timings()
        return data_event(chunk)

    def closing(self) -> Events:
        if self._include_usage:
            yield from data_event(self._last([]))
        yield b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> Events:
        return data_event(error.for_openai())

    def _last(self, choices: Sequence[Document]) -> Document:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
        return {**self._envelope, "choices": choices, "usage": usage, "timings": self.timings()}
