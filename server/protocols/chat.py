"""POST /v1/chat/completions and POST /apply-template"""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, to_builtins

from precast.runtime.chat.answers import Answer, Block, Delta
from precast.runtime.chat.messages import Message, Tool, ToolChoice, read_message
from precast.runtime.chat.prompts import Chat, Effort, Job
from precast.runtime.errors import RequestError
from precast.server.protocols.fields import ChatFields, Choices, Document, Limit, OutputFormat, TopLogprobs, parse
from precast.server.protocols.openai import ChoicesReply, StreamOptions, most_logprobs
from precast.server.protocols.replies import Events, Reply, logprob_entries
from precast.server.protocols.spellings import respell_schema
from precast.server.served import ServedModel


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Document | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description or "", respell_schema(self.parameters), bool(self.strict))


class FunctionTool(Struct):
    function: Function | None = None
    type: str | None = None

    def tool(self) -> Tool:
        if self.type not in (None, "function"):
            raise RequestError(f"Tools of type {self.type!r:.60} are not supported here. Use /v1/responses.", "tools")
        if self.function is None:
            raise RequestError('On this route a tool has its name and parameters under "function".', "tools")
        return self.function.tool()


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[FunctionTool]


class NamedChoice(Struct, tag="function", tag_field="type"):
    function: Function


class AllowedChoice(Struct, tag="allowed_tools", tag_field="type"):
    allowed_tools: AllowedTools


class CalledFunction(Struct):
    name: str
    arguments: str | Document | None = None


class Call(Struct):
    function: CalledFunction
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Document] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None


class Thinking(Struct):
    """The `reasoning` object of the Responses API, which some clients send to chat completions too."""

    effort: Effort | None = None


class Body(ChatFields, kw_only=True):
    messages: list[ChatMessage]
    max_tokens: Limit | None = None
    n: Choices = 1
    stop: str | tuple[str, ...] = ()
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    prompt_logprobs: TopLogprobs | None = None
    response_format: OutputFormat | None = None
    tools: tuple[FunctionTool, ...] = ()
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning: Thinking | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    stream_options: StreamOptions | None = None
    return_progress: bool = False


def create(data: bytes, model: ServedModel) -> Reply:
    body = parse(data, Body)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    options = body.options(
        model,
        body.response_format,
        max_tokens=body.max_tokens,
        choices=body.n,
        stop=body.stop,
        logprobs=most_logprobs(body.top_logprobs if body.logprobs else None, body.prompt_logprobs, body.stream),
        score_prompt=body.prompt_logprobs is not None,
        report_progress=body.stream and body.return_progress,
    )
    return ChatReply(model.require_prompter().job(_chat(body), options), model, body)


def apply_template(data: bytes, model: ServedModel) -> Document:
    return {"prompt": model.require_prompter().render(_chat(parse(data, Body)))}


def encode(data: bytes, model: ServedModel) -> list[int]:
    return model.require_prompter().encode(_chat(parse(data, Body)))


def _chat(body: Body) -> Chat:
    chat = Chat(
        messages=[_message(message) for message in body.messages],
        tools=[tool.tool() for tool in body.tools],
        tool_choice=_tool_choice(body),
        effort=body.reasoning_effort or (body.reasoning.effort if body.reasoning else None),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )
    return body.apply(chat)


def _message(message: ChatMessage) -> Message:
    for name in ("function_call", "audio"):
        if getattr(message, name) is not None:
            raise RequestError(f"A message's {name!r} is not supported. Use text and tool_calls.", "messages")
    if message.content is None and message.role != "assistant":
        raise RequestError(f"A message with the role {message.role!r} needs content.", "messages")
    return read_message(to_builtins(message) | {"content": message.content or message.refusal, "refusal": None})


def _tool_choice(body: Body) -> ToolChoice:
    match body.tool_choice:
        case NamedChoice(function=function):
            return ToolChoice(mode="required", allowed=(function.name,), parallel=False)
        case AllowedChoice(allowed_tools=allowed):
            names = tuple(tool.tool().name for tool in allowed.tools)
            return ToolChoice(mode=allowed.mode, allowed=names, parallel=body.parallel_tool_calls)
        case mode:
            return ToolChoice(mode=mode, parallel=body.parallel_tool_calls)


def _call(block: Block, arguments: str) -> Document:
    return {"id": f"call_{block.id}", "type": "function", "function": {"name": block.name, "arguments": arguments}}


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, job: Job, model: ServedModel, body: Body) -> None:
        super().__init__(job, model, body.stream, body.stream_options)
        self._top, self._prompt_top = body.top_logprobs if body.logprobs else None, body.prompt_logprobs

    def whole(self) -> Document:
        return super().whole() | self.prompt_logprobs(self.answers[0], self._prompt_top)

    def choice(self, answer: Answer) -> Document:
        text, calls = answer.text(), [_call(block, block.text) for block in answer.calls]
        message: Document = {"role": "assistant", "content": (text or None) if calls else text, "refusal": None}
        if reasoning := answer.text("reasoning"):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        logprobs = self._logprobs(answer, 0)
        return {"index": answer.index, "message": message, "logprobs": logprobs, "finish_reason": answer.finish}

    def empty_choice(self) -> Document:
        return {"delta": {}}

    def opening(self) -> Events:
        for answer in self.answers:
            yield from self._chunk(answer, {"role": "assistant", "content": ""})

    def update(self, answer: Answer, deltas: Sequence[Delta]) -> Events:
        last = max(len(answer.tokens) - 1, 0)
        logprobs = self._logprobs(answer, last) if answer.visible_logprobs(last) else None
        for delta in deltas:
            yield from self._chunk(answer, self._delta(answer, delta), logprobs)
            logprobs = None
        if logprobs:
            yield from self._chunk(answer, {}, logprobs)
        if answer.finish:
            yield from self._chunk(answer, {}, None, answer.finish)

    def _chunk(
        self, answer: Answer, delta: Document, logprobs: Document | None = None, finish: str | None = None
    ) -> Events:
        return self.chunk({"index": answer.index, "delta": delta, "logprobs": logprobs, "finish_reason": finish})

    def _delta(self, answer: Answer, delta: Delta) -> Document:
        if delta.block.kind != "call":
            return {"content" if delta.block.kind == "text" else "reasoning_content": delta.text}
        call = _call(delta.block, delta.text) if delta.opens else {"function": {"arguments": delta.text}}
        # Calls come last, so they are numbered from the first of them.
        return {"tool_calls": [{"index": delta.block.index - answer.calls[0].index, **call}]}

    def _logprobs(self, answer: Answer, start: int) -> Document | None:
        if self._top is None:
            return None
        return {"content": logprob_entries(self.model.tokenizer, answer, start, self._top), "refusal": None}
