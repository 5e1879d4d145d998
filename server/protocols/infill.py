"""POST /infill, which is llama-server's route for code completion."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from precast.runtime.chat.answers import Answer, Delta
from precast.runtime.chat.infill import SourceFile
from precast.runtime.chat.prompts import Job
from precast.runtime.request import TokenEvent
from precast.server.errors import ApiError
from precast.server.protocols.encoding import data_event
from precast.server.protocols.fields import Count, Document, GenerationFields, Limit, parse
from precast.server.protocols.replies import Events, Reply
from precast.server.served import ServedModel

_ANSWER_TOKENS = 256
"""What the other files leave free for an answer that has no limit."""


class Extra(Struct):
    text: str
    filename: str = "untitled"


class Body(GenerationFields, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: tuple[Extra, ...] = ()
    prompt: str = ""
    max_tokens: Limit = -1
    stop: str | tuple[str, ...] = ()
    n_indent: Count = 0
    response_fields: tuple[str, ...] = ()
    # Hints, which llama.cpp's editor plugins always send. A limit on time would make the answer depend on the load.
    samplers: Any = None
    t_max_predict_ms: Any = None


def create(data: bytes, model: ServedModel) -> Reply:
    body = parse(data, Body)
    options = body.options(model, None, max_tokens=body.max_tokens, stop=body.stop)
    files = [SourceFile(extra.filename, extra.text) for extra in body.input_extra]
    # With a floor, so that the plugins' warm-up, which asks for no token, caches the files that are then used.
    room = model.context - min(max(body.max_tokens, _ANSWER_TOKENS), model.context // 2)
    prompt, kept = model.infiller.encode_among(files, body.input_prefix + body.prompt, body.input_suffix, room)
    return InfillReply(model.infiller.job([prompt], options), model, body, truncated=kept < len(files))


class InfillReply(Reply):
    def __init__(self, job: Job, model: ServedModel, body: Body, truncated: bool) -> None:
        super().__init__(job, model, body.stream)
        self._least_indent, self._fields, self._truncated = body.n_indent, body.response_fields, truncated
        self._indent: int | None = None
        """Of the line so far, while it is blank and is not the first."""
        self._parts: list[str] = []

    def read(self, answer: Answer, event: TokenEvent) -> list[Delta]:
        """End the answer at the first line that is indented less than `n_indent`."""
        deltas = super().read(answer, event)
        text = "".join(delta.text for delta in deltas)
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._least_indent:
                text, answer.finish = text[:at], "length"
                break
            else:
                self._indent = 0 if character == "\n" else None
        self._parts.append(text)
        return deltas

    def whole(self) -> Document:
        return self._last("".join(self._parts))

    def update(self, answer: Answer, deltas: Sequence[Delta]) -> Events:
        return data_event(self._result(self._parts[-1], stop=False)) if self._parts[-1] else ()

    def closing(self) -> Events:
        return data_event(self._last(""))

    def failure(self, error: ApiError) -> Events:
        return data_event(error.for_openai())

    def _result(self, content: str, stop: bool) -> Document:
        counts = {"tokens_predicted": self.output_tokens, "tokens_evaluated": self.prompt_tokens}
        return {"index": 0, "content": content, "stop": stop, **counts}

    def _last(self, content: str) -> Document:
        answer, timings = self.answers[0], self.timings()
        result = self._result(content, stop=True) | {
            "model": self.model.name,
            "stop_type": "limit" if answer.finish == "length" else "word" if answer.stop_string else "eos",
            "stopping_word": answer.stop_string or "",
            "truncated": self._truncated,
            "tokens_cached": self.prompt_tokens + max(self.output_tokens - 1, 0),
            "timings": timings,
        }
        by_path = result | {f"timings/{name}": value for name, value in timings.items()}
        return {path: by_path[path] for path in self._fields if path in by_path} if self._fields else result
