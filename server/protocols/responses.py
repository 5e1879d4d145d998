"""POST /v1/responses and POST /v1/responses/input_tokens. No response is stored."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from precast.runtime.chat.answers import Answer, Block, Delta
from precast.runtime.chat.messages import Message, ToolCall, merge_runs, read_content
from precast.runtime.chat.prompts import Chat, Job
from precast.runtime.errors import RequestError
from precast.server.errors import ApiError
from precast.server.protocols.chat import Thinking
from precast.server.protocols.encoding import LazyList, named_event
from precast.server.protocols.fields import ChatFields, Document, Limit, OutputFormat, TopLogprobs, convert, parse
from precast.server.protocols.replies import Events, Reply, call_object, logprob_entries, new_id
from precast.server.protocols.responses_tools import (
    Choice,
    Declared,
    InputReader,
    echoed,
    read_choice,
    read_tools,
    shown_name,
)
from precast.server.served import ServedModel

_UNSHOWN = ("id", "status", "result")
"""Of a built-in tool's item. A `result` is an image."""


class TextOptions(Struct):
    format: OutputFormat | None = None


class MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Document]


class CallItem(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Document = ""
    input: str = ""


class ResultItem(Struct):
    call_id: str
    output: str | list[Document]


class ToolsItem(Struct):
    tools: list[Document]


class ReasoningPart(Struct):
    text: str


class ReasoningItem(Struct):
    content: list[ReasoningPart] | None = None
    summary: list[ReasoningPart] | None = None


class Body(ChatFields, kw_only=True):
    input: str | Annotated[list[Document], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    text: TextOptions | None = None
    tools: tuple[Document, ...] = ()
    tool_choice: Literal["none", "auto", "required"] | Choice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Thinking | None = None
    include: tuple[str, ...] = ()
    top_logprobs: TopLogprobs = 0
    metadata: Document | None = None


def create(data: bytes, model: ServedModel) -> Reply:
    body = parse(data, Body)
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    options = body.options(
        model,
        body.text.format if body.text else None,
        max_tokens=body.max_output_tokens,
        logprobs=body.top_logprobs if wants_logprobs else None,
    )
    tools = _tools(body)
    return ResponsesReply(model.require_prompter().job(_chat(body, tools), options), model, body, tools)


def input_tokens(data: bytes, model: ServedModel) -> Document:
    body = parse(data, Body)
    prompt = model.require_prompter().encode(_chat(body, _tools(body)))
    return {"object": "response.input_tokens", "input_tokens": len(prompt)}


def _tools(body: Body) -> list[Declared]:
    loaded: list[Document] = []
    for at, item in enumerate([] if isinstance(body.input, str) else body.input):
        if item.get("type") in ("additional_tools", "tool_search_output"):
            loaded += convert(item, ToolsItem, f"input[{at}]").tools
    return read_tools(body.tools, loaded)


def _chat(body: Body, tools: Sequence[Declared]) -> Chat:
    messages = [Message("system", read_content(body.instructions))] if body.instructions else []
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    read = filter(None, (_message(item, f"input[{at}]") for at, item in enumerate(items)))
    # An assistant's reasoning, text and calls are separate items here, but one message to a template.
    messages += merge_runs(read, "assistant")
    choice = read_choice(body.tool_choice, tools, body.parallel_tool_calls)
    effort = body.reasoning.effort if body.reasoning else None
    return body.apply(Chat(messages=messages, tools=[each.tool for each in tools], tool_choice=choice, effort=effort))


def _message(item: Document, path: str) -> Message | None:
    match item.get("type") or "message":
        case "message":
            message = convert(item, MessageItem, path)
            return Message(message.role, read_content(message.content))
        case "reasoning":
            reasoning = convert(item, ReasoningItem, path)
            parts = reasoning.content or reasoning.summary
            return Message("assistant", reasoning="\n".join(part.text for part in parts)) if parts else None
        case "function_call" | "custom_tool_call" as kind:
            call = convert(item, CallItem, path)
            arguments = call.arguments if kind == "function_call" else {"input": call.input}
            made = ToolCall.of(call.call_id, shown_name(call.namespace, call.name), arguments)
            return Message("assistant", tool_calls=(made,))
        case "function_call_output" | "custom_tool_call_output":
            result = convert(item, ResultItem, path)
            return Message("tool", read_content(result.output), tool_call_id=result.call_id)
        case "tool_search_call" if item.get("execution") == "client":
            return _message(item | {"type": "function_call", "name": "tool_search"}, path)
        case "tool_search_output" if item.get("execution") == "client":
            names = ", ".join(each.tool.name for each in read_tools(convert(item, ToolsItem, path).tools, ()))
            found = f"These tools can now be called: {names}." if names else "No tool was found."
            return _message(item | {"type": "function_call_output", "output": found}, path)
        case "additional_tools":
            return None
        case str(kind) if kind.endswith(("_call", "_output")) or kind.startswith("mcp_"):
            # A built-in tool's work, from a conversation that began elsewhere.
            record = {name: value for name, value in item.items() if name not in _UNSHOWN and value is not None}
            role = "user" if kind.endswith(("_output", "_response")) else "assistant"
            return Message(role, read_content(msgspec.json.encode(record).decode()))
        case other:
            raise RequestError(
                f"Input items of type {other!r:.60} are not supported. Nothing is stored here: "
                "send messages, reasoning, calls and their outputs in full.",
                path,
            )


_ECHOED = ("instructions", "max_output_tokens", "parallel_tool_calls")
_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesReply(Reply):
    def __init__(self, job: Job, model: ServedModel, body: Body, tools: Sequence[Declared]) -> None:
        super().__init__(job, model, body.stream)
        given = {name: getattr(body, name) for name in _ECHOED} | {
            "tool_choice": echoed(msgspec.to_builtins(body.tool_choice)),
            "tools": list(map(echoed, body.tools)),
            "metadata": body.metadata or {},
        }
        # Encoded once, and away from the event loop: a stream repeats them three times, and they may be most of a body.
        self._echoed = {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in given.items()}
        self._tools = {each.tool.name: each for each in tools}
        self._input = InputReader()
        self._answer = self.answers[0]
        self._id = new_id("resp_")
        self._sequence_number = -1
        self._logprobs_sent = 0

    def whole(self) -> Document:
        cut_off = self._answer.finish == "length"
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        return self._response(
            "incomplete" if cut_off else "completed",
            incomplete_details={"reason": "max_output_tokens"} if cut_off else None,
            output=[self._item(block) for block in self._answer.blocks],
            usage=usage,
            timings=self.timings(),
        )

    def opening(self) -> Events:
        response = self._response("in_progress")
        yield from self._event("created", response=response)
        yield from self._event("in_progress", response=response)

    def update(self, answer: Answer, deltas: Sequence[Delta]) -> Events:
        for block, text, opens in deltas:
            if opens:
                yield from self._done(answer.blocks[block.index - 1]) if block.index else ()
                yield from self._added(block)
                self._input = InputReader()
            if self._tool_kind(block) == "custom":
                if added := self._input.push(text):
                    yield from self._block_event("custom_tool_call_input.delta", block, delta=added)
            elif text and self._tool_kind(block) != "tool_search":
                extra = {"logprobs": self._new_logprobs()} if block.kind == "text" else {}
                yield from self._block_event(f"{_EVENT_NAMES[block.kind]}.delta", block, delta=text, **extra)

    def closing(self) -> Events:
        response = self.whole()
        for block in self._answer.blocks[-1:]:
            yield from self._done(block)
        yield from self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Events:
        # The specification has the fields at the top. The openai package raises only when they are under "error".
        fields = error.for_openai()["error"]
        yield from named_event({**fields, "type": "error", "error": fields, "sequence_number": self._next_number()})
        failed = self._response("failed", error={"code": "server_error", "message": str(error)})
        yield from self._event("failed", response=failed)

    def _response(self, status: str, **fields: Any) -> Document:
        sampling = self._answer.request.sampling
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "model": self.model.name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **self._echoed,
            "previous_response_id": None,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "truncation": "disabled",
            **fields,
        }

    def _tool_kind(self, block: Block) -> str | None:
        return self._tools[block.name].kind if block.kind == "call" else None

    def _item(self, block: Block, started: bool = False) -> Document:
        cut_off = self._answer.finish == "length" and block is self._answer.blocks[-1]
        status = "in_progress" if started else "incomplete" if cut_off else "completed"
        item = {"id": _ID_PREFIXES[block.kind] + block.id, "status": status}
        if block.kind == "call":
            arguments = "" if started else block.text
            tool = self._tools[block.name]
            item["call_id"] = f"call_{block.id}"
            if tool.kind == "tool_search":
                return {"type": "tool_search_call", **item, "execution": "client", "arguments": call_object(arguments)}
            item |= {"name": tool.name, **({"namespace": tool.namespace} if tool.namespace else {})}
            if tool.kind == "custom":
                return {"type": "custom_tool_call", **item, "input": InputReader().push(arguments)}
            return {"type": "function_call", **item, "arguments": arguments}
        content = [] if started else [self._part(block)]
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _part(self, block: Block, started: bool = False) -> Document:
        text = "" if started else block.text
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        entries: Any = (
            [] if started else logprob_entries(self.model.tokenizer, self._answer, self._answer.reasoning_tokens)
        )
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": entries}

    def _new_logprobs(self) -> LazyList:
        start, self._logprobs_sent = max(self._logprobs_sent, self._answer.reasoning_tokens), len(self._answer.tokens)
        return logprob_entries(self.model.tokenizer, self._answer, start)

    def _added(self, block: Block) -> Events:
        yield from self._event("output_item.added", output_index=block.index, item=self._item(block, started=True))
        if block.kind != "call":
            yield from self._block_event("content_part.added", block, part=self._part(block, started=True))

    def _done(self, block: Block) -> Events:
        item, name = self._item(block), f"{_EVENT_NAMES[block.kind]}.done"
        if self._tool_kind(block) == "custom":
            yield from self._block_event("custom_tool_call_input.done", block, input=item["input"])
        elif self._tool_kind(block) == "function":
            yield from self._block_event(name, block, name=item["name"], arguments=block.text)
        elif block.kind != "call":
            part = item["content"][0]
            yield from self._block_event(name, block, **{key: part[key] for key in ("text", "logprobs") if key in part})
            yield from self._block_event("content_part.done", block, part=part)
        yield from self._event("output_item.done", output_index=block.index, item=item)

    def _block_event(self, event: str, block: Block, /, **fields: Any) -> Events:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(event, item_id=_ID_PREFIXES[block.kind] + block.id, output_index=block.index, **fields)

    def _event(self, event: str, /, **fields: Any) -> Events:
        return named_event({"type": f"response.{event}", "sequence_number": self._next_number(), **fields})

    def _next_number(self) -> int:
        self._sequence_number += 1
        return self._sequence_number
