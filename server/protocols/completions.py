"""POST /v1/completions"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from precast.runtime.chat.answers import Answer, Delta
from precast.runtime.chat.prompts import Job, completion_job
from precast.runtime.chat.tokenizer import Detokenizer, Tokenizer
from precast.runtime.errors import RequestError
from precast.runtime.request import Logprob
from precast.server import limits
from precast.server.protocols.encoding import LazyList
from precast.server.protocols.fields import Choices, Document, GenerationFields, Limit, OutputFormat, TopLogprobs, parse
from precast.server.protocols.openai import ChoicesReply, StreamOptions, most_logprobs
from precast.server.protocols.replies import Events, Reply, token_name
from precast.server.protocols.tokens import text_of
from precast.server.served import ServedModel

Prompt = str | list[int]


class Body(GenerationFields, kw_only=True):
    prompt: str | list[str | int | list[int]]
    suffix: str = ""
    max_tokens: Limit = 16
    n: Choices = 1
    best_of: Choices | None = None
    stop: str | tuple[str, ...] = ()
    echo: bool = False
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True
    response_format: OutputFormat | None = None
    stream_options: StreamOptions | None = None
    return_progress: bool = False


def create(data: bytes, model: ServedModel) -> Reply:
    body = parse(data, Body)
    if body.best_of not in (None, 1, body.n):
        raise RequestError("best_of is not supported. Ask for n answers with logprobs, and pick one.", "best_of")
    prompts = _prompts(body.prompt)
    limits.check_size("n times the number of prompts", body.n * len(prompts), limits.ANSWERS, "prompt")
    if body.suffix and (body.echo or not all(isinstance(prompt, str) for prompt in prompts)):
        raise RequestError("suffix needs a prompt that is text, and cannot be combined with echo.", "suffix")
    limits.check_size(
        "The suffix's length times the prompts", len(body.suffix) * len(prompts), limits.BODY_BYTES, "suffix"
    )
    ids = [_encode(prompt, body, model) if isinstance(prompt, str) else prompt for prompt in prompts]
    options = body.options(
        model,
        body.response_format,
        max_tokens=body.max_tokens,
        choices=body.n,
        stop=body.stop,
        logprobs=most_logprobs(body.logprobs, body.prompt_logprobs, body.stream),
        score_prompt=(body.echo and body.logprobs is not None) or body.prompt_logprobs is not None,
        report_progress=body.stream and body.return_progress,
    )
    texts = []
    if body.echo or body.logprobs is not None:
        texts = [text_of(each, model.tokenizer, "prompt") if isinstance(each, list) else each for each in prompts]
    if body.echo:
        echoed = body.n * sum(map(len, texts))
        limits.check_size("n times the length of the prompts to echo", echoed, limits.TEXT_CHARACTERS, "echo")
    job = model.infiller.job(ids, options) if body.suffix else completion_job(ids, options)
    return CompletionReply(job, model, body, texts)


def _encode(prompt: str, body: Body, model: ServedModel) -> list[int]:
    if body.suffix:
        return model.infiller.encode(prompt, body.suffix, body.add_special_tokens)
    return model.tokenizer.encode(prompt, body.add_special_tokens)


def _prompts(prompt: str | list[Any]) -> list[Prompt]:
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [prompt]
    if any(isinstance(item, int) for item in prompt):
        raise RequestError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    return prompt


class _LogprobTable:
    """Lays out one answer's logprobs in columns, with each token's offset in the prompt and answer together."""

    def __init__(self, tokenizer: Tokenizer, answer: Answer, prompt: str, echo: bool, top: int | None) -> None:
        self._top_count = top
        self._tokenizer = tokenizer
        self._answer = answer
        self._prompt = prompt
        self._echo = echo
        self._detokenizer = Detokenizer(tokenizer)
        self._offset = len(prompt)
        self._taken = 0

    def take(self) -> Document:
        """Return the rows that have not been returned yet. They must be written before any more are taken."""
        answer, echo = self._answer, self._echo
        # A final stop token is listed too: evaluation harnesses drop the last row without looking at it.
        generated = answer.logprobs[self._taken :]
        self._echo, self._taken = False, len(answer.logprobs)

        def rows() -> Iterator[tuple[int, Logprob | None]]:
            scores = chain([None], answer.prompt_logprobs or ())
            return chain(zip(answer.request.prompt, scores, strict=True) if echo else (), generated)

        def offsets() -> Iterator[int]:
            yield from self._prompt_offsets() if echo else ()
            for token, _ in generated:
                yield self._offset
                self._offset += len(self._detokenizer.push(token))

        return {
            "tokens": LazyList(lambda: (token_name(self._tokenizer, token) for token, _ in rows())),
            "token_logprobs": LazyList(lambda: (None if each is None else each.value for _, each in rows())),
            "top_logprobs": LazyList(lambda: (self._top(*row) for row in rows())),
            "text_offset": LazyList(offsets),
        }

    def _prompt_offsets(self) -> Iterator[int]:
        ids, offset = self._answer.request.prompt, 0
        special = self._tokenizer.special.intersection(ids)
        written = {token for token in special if token_name(self._tokenizer, token) in self._prompt}
        detokenizer = Detokenizer(self._tokenizer, continues=False, shown=written)
        for token in ids:
            yield offset
            offset += len(detokenizer.push(token))

    def _top(self, token: int, logprob: Logprob | None) -> dict[str, float] | None:
        if logprob is None:
            return None
        top: dict[str, float] = {}
        # A vocabulary may spell one text twice, as a word and as a byte. The likelier keeps the name.
        for other, value in (*logprob.top[: self._top_count], (token, logprob.value)):
            top.setdefault(token_name(self._tokenizer, other), value)
        return top


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, job: Job, model: ServedModel, body: Body, prompts: Sequence[str]) -> None:
        super().__init__(job, model, body.stream, body.stream_options)
        self._n, self._echo, self._scored = body.n, body.echo, body.logprobs is not None
        self._top, self._prompt_top = body.logprobs, body.prompt_logprobs
        self._prompts = prompts
        self._tables: dict[int, _LogprobTable] = {}

    def choice(self, answer: Answer) -> Document:
        return self._choice(answer, answer.text(), first=True) | self.prompt_logprobs(answer, self._prompt_top)

    def empty_choice(self) -> Document:
        return {"text": ""}

    def update(self, answer: Answer, deltas: Sequence[Delta]) -> Events:
        choice = self._choice(answer, "".join([delta.text for delta in deltas]), first=len(answer.tokens) <= 1)
        return self.chunk(choice) if choice["text"] or choice["logprobs"] or answer.finish else ()

    def _choice(self, answer: Answer, text: str, first: bool) -> Document:
        if first and (self._echo or self._scored):
            prompt = self._prompts[answer.index // self._n]
            self._tables[answer.index] = _LogprobTable(self.model.tokenizer, answer, prompt, self._echo, self._top)
            text = prompt + text if self._echo else text
        logprobs = self._tables[answer.index].take() if self._scored else None
        return {"index": answer.index, "text": text, "logprobs": logprobs, "finish_reason": answer.finish}
