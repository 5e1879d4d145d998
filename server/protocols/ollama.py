"""Ollama's routes that run a model: POST /api/chat, /api/generate, /api/embed and /api/embeddings."""

import bisect
import math
import time
from abc import abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from precast.runtime.chat.answers import Answer, Delta
from precast.runtime.chat.messages import Content, Image, Message, Tool, ToolCall, join, read_content
from precast.runtime.chat.prompts import Chat, Effort, GenerationOptions, Job, completion_job
from precast.runtime.engine.encoder_inputs import Reading
from precast.runtime.errors import ContextLengthError, RequestError, SettingsError
from precast.server import limits
from precast.server.errors import ApiError
from precast.server.protocols.chat import Call, FunctionTool
from precast.server.protocols.encoding import LazyList, json_line
from precast.server.protocols.fields import ChatFields, Count, Document, Limit, TopLogprobs, parse, skim
from precast.server.protocols.ollama_models import timestamp
from precast.server.protocols.other_servers import UNSUPPORTED
from precast.server.protocols.replies import Deferred, Events, Head, Reply, call_object, logprob_entries
from precast.server.protocols.tokens import check_ids
from precast.server.served import EmbeddingRequest, EngineClient, ServedModel
from precast.server.startup import read_duration

_UNSUPPORTED = UNSUPPORTED | {"_debug_render_only": (False,), "prompt": ("",), "system": ("",), "template": ("",)}
_ROLES = ("system", "user", "assistant", "tool")
_PENALTY_WINDOW = 64
"""Ollama's `repeat_last_n`, which its clients' penalties were chosen for."""
_ROOM_FOR_ANSWER = 1024
"""What dropping old turns leaves free for an answer that has no limit."""


class _Skipped(Struct):
    pass


class _Head(Struct):
    model: str | None = None
    keep_alive: float | str | None = None
    prompt: str | None = None
    suffix: str | None = None
    messages: list[_Skipped] | None = None
    images: list[str] | None = None


class Turn(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class Body(ChatFields, kw_only=True):
    """`parse` has put `options`, `format` and `think` into these fields."""

    model: str = ""
    stream: bool = True
    truncate: bool = True
    num_predict: Limit | None = None
    stop: str | tuple[str, ...] = ()
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    reasoning_effort: Effort | None = None

    def generation(self, model: ServedModel) -> GenerationOptions:
        logprobs = self.top_logprobs if self.logprobs else None
        options = self.options(model, None, max_tokens=self.num_predict, stop=self.stop, logprobs=logprobs)
        penalizes = any(getattr(self, f"{kind}_penalty") for kind in ("repeat", "presence", "frequency"))
        if penalizes and getattr(self, "repeat_last_n", None) is None:
            return replace(options, sampling=replace(options.sampling, repeat_last_n=_PENALTY_WINDOW))
        return options


class ChatBody(Body, kw_only=True):
    messages: tuple[Turn, ...] = ()
    tools: tuple[FunctionTool, ...] = ()


class GenerateBody(Body, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: tuple[str, ...] = ()
    context: tuple[int, ...] = ()
    raw: bool = False


class EmbedBody(Struct):
    model: str = ""
    input: str | list[str] = ""
    truncate: bool = True
    dimensions: Count = 0


class EmbeddingsBody(Struct):
    prompt: str = ""


def read_head(data: bytes) -> Head:
    head = skim(data, _Head)
    return Head(head.model, _keep_alive(head.keep_alive))


def _read_generating_head(data: bytes, nothing: Document) -> Head:
    """A request with nothing to answer and a `keep_alive` of 0 unloads its model, and so must not load it first."""
    head = skim(data, _Head)
    seconds = _keep_alive(head.keep_alive)
    if seconds == 0 and not (head.messages or head.prompt or head.suffix or head.images):
        return Head(head.model, seconds, lambda name, _: _done(head.model or name, "unload") | nothing)
    return Head(head.model, seconds)


_NO_MESSAGE = {"message": {"role": "assistant", "content": ""}}
_NO_RESPONSE = {"response": ""}
read_chat_head = partial(_read_generating_head, nothing=_NO_MESSAGE)
read_generate_head = partial(_read_generating_head, nothing=_NO_RESPONSE)


def _keep_alive(given: float | str | None) -> float | None:
    if isinstance(given, str):
        try:
            return read_duration(given) if given else None
        except SettingsError as error:
            raise RequestError(f"Invalid keep_alive: {error}", "keep_alive") from None
    return None if given is None else given if given >= 0 else math.inf


def chat(data: bytes, model: ServedModel) -> Reply | Document:
    body = parse(data, ChatBody, _UNSUPPORTED)
    if not body.messages:
        return _done(body.model or model.name, "load") | _NO_MESSAGE
    messages = list(_messages(body.messages))
    # A last message of the assistant's is continued, and some clients add an empty one for the answer to fill.
    continued = messages[-1].role == "assistant" and not messages[-1].tool_calls
    if continued and not messages[-1].text and len(messages) > 1:
        messages, continued = messages[:-1], False
    tools = [_tool(tool) for tool in body.tools]
    asked = Chat(messages=messages, tools=tools, effort=body.reasoning_effort, continue_final_message=continued)
    asked, options = body.apply(asked), body.generation(model)
    if body.truncate:
        return ChatReply(_job_that_fits(asked, options, model), model, body)
    return ChatReply(model.require_prompter().job(asked, options), model, body)


def generate(data: bytes, model: ServedModel) -> Reply | Document:
    body = parse(data, GenerateBody, _UNSUPPORTED)
    if not (body.prompt or body.suffix or body.images):
        return _done(body.model or model.name, "load") | _NO_RESPONSE
    options = body.generation(model)
    if body.raw or body.suffix:
        for name in ("system", "images", "context"):
            if getattr(body, name):
                raise RequestError(f"{name} needs the chat template, which raw and suffix leave out.", name)
    if body.suffix:
        job = model.infiller.job([model.infiller.encode(body.prompt, body.suffix)], options)
    elif body.raw or not (model.prompter or body.system or body.images):
        job = completion_job([model.tokenizer.encode(body.prompt)], options)
    else:
        messages = [Message("system", read_content(body.system))] if body.system else []
        messages.append(Message("user", _content(body.prompt, body.images)))
        job = model.require_prompter().job(body.apply(Chat(messages=messages, effort=body.reasoning_effort)), options)
    return GenerateReply(_after_context(job, body, model) if body.context else job, model, body)


def embed(data: bytes, model: ServedModel) -> Deferred | Document:
    body, started = parse(data, EmbedBody, {}), time.perf_counter()
    name = body.model or model.name
    if not body.input:
        return {"model": name, "embeddings": []}
    inputs = [body.input] if isinstance(body.input, str) else body.input
    limits.check_size("The number of inputs", len(inputs), limits.EMBEDDING_INPUTS, "input")

    async def finish(engine: EngineClient) -> Document:
        reading = Reading(truncate=body.truncate and model.context)
        vectors, tokens = await engine.embed(EmbeddingRequest(inputs, reading, body.dimensions or None))
        # This route's vectors have unit length, whether or not the model's do.
        rows = LazyList(lambda: ((vector / (np.linalg.norm(vector) or 1)).tolist() for vector in vectors))
        duration = _nanoseconds(time.perf_counter() - started)
        return {"model": name, "embeddings": rows, "total_duration": duration, "prompt_eval_count": tokens}

    return finish


def embeddings(data: bytes, model: ServedModel) -> Deferred | Document:
    """The older route, which takes one text and leaves its vector as the model gives it."""
    body = parse(data, EmbeddingsBody, {})

    async def finish(engine: EngineClient) -> Document:
        vectors, _ = await engine.embed(EmbeddingRequest(body.prompt, Reading(truncate=model.context), None))
        return {"embedding": vectors[0].tolist()}

    return finish if body.prompt else {"embedding": []}


def _content(text: str | None, images: Sequence[str] | None) -> Content:
    return join("\n", filter(None, [*((Image.of(image),) for image in images or ()), read_content(text)]))


def _messages(turns: Sequence[Turn]) -> Iterator[Message]:
    """Most clients send no ids of calls, so a result goes to the first unanswered call of the tool that it names."""
    unanswered: defaultdict[str | None, deque[str]] = defaultdict(deque)
    for at, turn in enumerate(turns):
        if (role := turn.role.lower()) not in _ROLES:
            raise RequestError(f"The role {turn.role[:40]!r} is none of {', '.join(_ROLES)}.", f"messages[{at}].role")
        content = _content(turn.content, turn.images)
        if role == "tool":
            waiting = unanswered[turn.tool_name]
            yield Message(role, content, tool_call_id=turn.tool_call_id or (waiting.popleft() if waiting else None))
            continue
        calls = tuple(
            ToolCall.of(call.id or f"call_{at}_{index}", call.function.name, call.function.arguments)
            for index, call in enumerate(turn.tool_calls or ())
        )
        unanswered.clear()
        for call in calls:
            unanswered[call.name].append(call.id)
        yield Message(role, content, turn.thinking or None, calls)


def _tool(given: FunctionTool) -> Tool:
    """Ollama's Python client writes a parameter of several types as "integer, string", which is no schema."""

    def mended(schema: Any) -> Any:
        several = isinstance(schema, dict) and isinstance(schema.get("type"), str) and ", " in schema["type"]
        return schema | {"type": sorted(schema["type"].split(", "))} if several else schema

    tool = given.tool()
    if not (tool.parameters and isinstance(properties := tool.parameters.get("properties"), dict)):
        return tool
    properties = {name: mended(schema) for name, schema in properties.items()}
    return replace(tool, parameters={**tool.parameters, "properties": properties})


def _longest_prompt(model: ServedModel, max_tokens: int | None) -> int:
    return model.context - max(min(max_tokens or _ROOM_FOR_ANSWER, model.context // 4), 1)


def _job_that_fits(asked: Chat, options: GenerationOptions, model: ServedModel) -> Job:
    """Drop the fewest old turns that leave room for an answer. System messages and the user's last turn stay."""
    prompter, longest = model.require_prompter(), _longest_prompt(model, options.max_tokens)

    def from_turn(start: int) -> Chat:
        kept = [each for at, each in enumerate(asked.messages) if at >= start or each.role == "system"]
        return replace(asked, messages=kept)

    def fits(start: int) -> bool:
        try:
            return len(prompter.encode(from_turn(start))) <= longest
        except ContextLengthError:
            return False

    starts = [at for at, message in enumerate(asked.messages) if message.role == "user"][1:]
    try:
        job = prompter.job(asked, options)
        if not starts or len(job.requests[0].prompt) <= longest:
            return job
    except ContextLengthError:
        if not starts:
            raise
    return prompter.job(from_turn(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)]), options)


def _after_context(job: Job, body: GenerateBody, model: ServedModel) -> Job:
    """Put the ids that an earlier reply gave before the prompt, less the oldest if there are too many."""
    if body.images:
        raise RequestError("context cannot be combined with images. Use /api/chat.", "context")
    check_ids(body.context, model.tokenizer, "context")
    (request,) = job.requests
    bos = [token for token in model.tokenizer.encode("")[:1] if token == request.prompt[0] == body.context[0]]
    earlier = body.context[len(bos) :]
    if body.truncate:
        earlier = earlier[max(len(earlier) + len(request.prompt) - _longest_prompt(model, request.max_tokens), 0) :]
    return replace(job, requests=[replace(request, prompt=(*bos, *earlier, *request.prompt[len(bos) :]))])


def _nanoseconds(seconds: float) -> int:
    # Clients divide by a duration.
    return max(round(seconds * 1e9), 1)


def _done(name: str, reason: str) -> Document:
    return {"model": name, "created_at": timestamp(time.time()), "done": True, "done_reason": reason}


class OllamaReply(Reply):
    """A stream is a line of JSON for each token, in the shape of the whole reply, and a last one with the counts."""

    stream_type = b"application/x-ndjson"

    def __init__(self, job: Job, model: ServedModel, body: Body) -> None:
        super().__init__(job, model, body.stream)
        self._name, self._logprobs = body.model or model.name, body.logprobs

    def whole(self) -> Document:
        answer = self.answers[0]
        return self._last() | self._said(answer.text(), answer.text("reasoning"), self._calls()) | self._scores(0)

    def update(self, answer: Answer, deltas: Sequence[Delta]) -> Events:
        text, thinking = ("".join(d.text for d in deltas if d.block.kind == kind) for kind in ("text", "reasoning"))
        calls, scores = self._calls() if answer.finish else [], self._scores(max(len(answer.tokens) - 1, 0))
        return self._line(self._said(text, thinking, calls) | scores) if text or thinking or calls or scores else ()

    def heartbeat(self) -> Events:
        return self._line(self._said())

    def closing(self) -> Events:
        return json_line(self._last() | self._said())

    def failure(self, error: ApiError) -> Events:
        return json_line(error.for_ollama())

    @abstractmethod
    def _said(self, text: str = "", thinking: str = "", calls: Sequence[Document] = ()) -> Document: ...

    def _line(self, fields: Document) -> Events:
        return json_line({"model": self._name, "created_at": timestamp(time.time()), **fields, "done": False})

    def _calls(self) -> list[Document]:
        """The protocol has only whole calls, so one that was cut off is left out."""
        answer, calls = self.answers[0], []
        for index, block in enumerate(answer.calls):
            arguments = call_object(block.text)
            if isinstance(arguments, msgspec.Raw) or answer.finish != "length":
                function = {"index": index, "name": block.name, "arguments": arguments}
                calls.append({"id": f"call_{block.id}", "function": function})
        return calls

    def _scores(self, start: int) -> Document:
        if not (self._logprobs and self.answers[0].visible_logprobs(start)):
            return {}
        return {"logprobs": logprob_entries(self.model.tokenizer, self.answers[0], start)}

    def _last(self) -> Document:
        return _done(self._name, "length" if self.answers[0].finish == "length" else "stop") | {
            "total_duration": _nanoseconds(self.load_seconds + time.perf_counter() - self.started_at),
            "load_duration": _nanoseconds(self.load_seconds),
            "prompt_eval_count": self.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(self.first_token_at - self.started_at),
            "eval_count": self.output_tokens,
            "eval_duration": _nanoseconds(self.last_token_at - self.first_token_at),
        }


class ChatReply(OllamaReply):
    def _said(self, text: str = "", thinking: str = "", calls: Sequence[Document] = ()) -> Document:
        optional = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": text, **optional}}


class GenerateReply(OllamaReply):
    def __init__(self, job: Job, model: ServedModel, body: GenerateBody) -> None:
        super().__init__(job, model, body)
        self._has_context = not (body.raw or body.suffix or body.images)

    def _said(self, text: str = "", thinking: str = "", calls: Sequence[Document] = ()) -> Document:
        return {"response": text} | ({"thinking": thinking} if thinking else {})

    def _last(self) -> Document:
        answer = self.answers[0]
        return super()._last() | ({"context": [*answer.request.prompt, *answer.tokens]} if self._has_context else {})
