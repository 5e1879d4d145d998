"""POST /v1/messages and POST /v1/messages/count_tokens"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Literal

import msgspec
from msgspec import Struct

from precast.runtime.chat.answers import Answer, Block, Delta
from precast.runtime.chat.messages import Markup, Message, Tool, ToolCall, ToolChoice, merge_runs, read_content
from precast.runtime.chat.prompts import Chat, Effort
from precast.runtime.errors import RequestError
from precast.server.errors import ApiError
from precast.server.protocols.built_in_tools import log_left_out
from precast.server.protocols.encoding import named_event
from precast.server.protocols.fields import ChatFields, Count, Document, Limit, OutputFormat, convert, parse
from precast.server.protocols.replies import Events, Reply, call_object, new_id
from precast.server.protocols.spellings import respell_schema
from precast.server.served import ServedModel

_HOSTED_TOOLS = ("web_search_", "web_fetch_", "code_execution_", "tool_search_", "advisor_")


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Document]


class ThinkingBlock(Struct):
    thinking: str


class UseBlock(Struct):
    id: str
    name: str
    input: Document


class ResultBlock(Struct):
    tool_use_id: str
    content: str | list[Document] | None = None
    is_error: bool | None = None
    status: str | None = None


class CustomTool(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Document | None = None
    input_examples: list[Document] | None = None
    strict: bool | None = None

    @property
    def hosted(self) -> bool:
        return (self.type or "").startswith(_HOSTED_TOOLS)

    def tool(self) -> Tool:
        if self.type not in (None, "custom"):
            raise RequestError(
                f"The tool {self.name[:140]!r} has the type {self.type[:60]!r}, which only Anthropic's models know. "
                "Give it an input_schema, and no type.",
                "tools",
            )
        examples = [f"Example input: {msgspec.json.encode(example).decode()}" for example in self.input_examples or ()]
        description = "\n".join(filter(None, [self.description, *examples]))
        return Tool(self.name, description, respell_schema(self.input_schema), bool(self.strict))


class Choice(Struct):
    type: Literal["none", "auto", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: Effort | None = None


class KeepAll(Struct):
    type: Literal["all"]


class ContextEdit(Struct):
    """Only the edit that keeps everything, which some agents always send."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeepAll


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None


class Body(ChatFields, kw_only=True):
    messages: list[Turn]
    system: str | list[Document] = ""
    max_tokens: Limit | None = None
    stop_sequences: tuple[str, ...] = ()
    tools: tuple[CustomTool, ...] = ()
    tool_choice: Choice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None


def create(data: bytes, model: ServedModel) -> Reply:
    body = parse(data, Body)
    if body.max_tokens is None:
        raise RequestError("max_tokens is required.", "max_tokens")
    output_format = (body.output_config and body.output_config.format) or body.output_format
    options = body.options(model, output_format, max_tokens=body.max_tokens, stop=body.stop_sequences)
    return MessageReply(model.require_prompter().job(_chat(body), options), model, body.stream)


def count_tokens(data: bytes, model: ServedModel) -> Document:
    return {"input_tokens": len(model.require_prompter().encode(_chat(parse(data, Body))))}


def _chat(body: Body) -> Chat:
    if not body.messages:
        raise RequestError("A chat needs at least one message.", "messages")
    messages = [Message("system", system)] if (system := read_content(body.system)) else []
    turns = (_messages(turn, f"messages[{at}].content") for at, turn in enumerate(body.messages))
    # The protocol joins the user's consecutive turns, and many templates refuse them apart.
    messages += merge_runs(chain.from_iterable(turns), "user")
    prefill = messages[-1].role == "assistant" and not messages[-1].tool_calls
    if prefill and not messages[-1].text:
        messages, prefill = messages[:-1], False
    # In this protocol there is no thinking unless it is asked for: clients read the first block as text.
    thinking = body.thinking if body.thinking and body.thinking.type != "disabled" else None
    log_left_out(tool.type or "" for tool in body.tools if tool.hosted)
    chat = Chat(
        messages=messages,
        tools=[tool.tool() for tool in body.tools if not tool.hosted],
        tool_choice=_tool_choice(body.tool_choice or Choice("auto")),
        effort=body.output_config.effort if body.output_config else None,
        thinking=thinking is not None,
        reasoning_budget=thinking.budget_tokens if thinking else None,
        continue_final_message=prefill,
    )
    return body.apply(chat)


def _messages(turn: Turn, path: str) -> Iterator[Message]:
    """Yield a turn's tool results, each as a message, and then the rest of it."""
    if isinstance(turn.content, str):
        yield Message(turn.role, read_content(turn.content))
        return
    texts, thoughts, calls, results = [], [], [], 0
    for at, block in enumerate(turn.content):
        match block.get("type"):
            case "thinking":
                thoughts.append(convert(block, ThinkingBlock, f"{path}[{at}]").thinking)
            case "redacted_thinking":
                pass
            case "tool_use":
                use = convert(block, UseBlock, f"{path}[{at}]")
                calls.append(ToolCall(use.id, use.name, use.input))
            case "tool_result":
                result, results = convert(block, ResultBlock, f"{path}[{at}]"), results + 1
                label = (Markup("Error: "),) if result.is_error or result.status == "failed" else ()
                yield Message("tool", (*label, *read_content(result.content)), tool_call_id=result.tool_use_id)
            case _:
                texts.append(block)
    if texts or calls or not results:
        yield Message(turn.role, read_content(texts), "\n".join(thoughts) or None, tuple(calls))


def _tool_choice(choice: Choice) -> ToolChoice:
    if choice.type == "tool":
        return ToolChoice(mode="required", allowed=(choice.name or "",), parallel=False)
    mode: Literal["none", "auto", "required"] = "required" if choice.type == "any" else choice.type
    return ToolChoice(mode=mode, parallel=not choice.disable_parallel_tool_use)


def _content_block(block: Block, text: str) -> Document:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": call_object(text)}


_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}


class MessageReply(Reply):
    def whole(self) -> Document:
        content = [_content_block(block, block.text) for block in self._blocks()]
        return {**self._message(), "content": content, **self._stop(), "timings": self.timings()}

    def opening(self) -> Events:
        return named_event({"type": "message_start", "message": self._message()})

    def update(self, answer: Answer, deltas: Sequence[Delta]) -> Events:
        for block, text, opens in deltas:
            if opens:
                yield from _block_stop(block.index - 1) if block.index else ()
                yield from _block_start(block)
            if text:
                kind, key = _DELTAS[block.kind]
                delta = {"type": kind, key: text}
                yield from named_event({"type": "content_block_delta", "index": block.index, "delta": delta})

    def closing(self) -> Events:
        last = self._blocks()[-1]
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage(), "timings": self.timings()}
        yield from () if self.answers[0].blocks else _block_start(last)
        yield from _block_stop(last.index)
        yield from named_event(delta)
        yield from named_event({"type": "message_stop"})

    def failure(self, error: ApiError) -> Events:
        return named_event(error.for_anthropic())

    def _blocks(self) -> list[Block]:
        """Clients index the first block, so an empty answer has one too."""
        return self.answers[0].blocks or [Block("text", 0)]

    def _message(self) -> Document:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Document:
        answer = self.answers[0]
        reason = "stop_sequence" if answer.stop_string else _STOP_REASONS[answer.finish or "stop"]
        if answer.finish == "length" and len(answer.tokens) != answer.request.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": answer.stop_string}

    def _usage(self) -> Document:
        """Unlike OpenAI's, this protocol's count of input leaves out what came from the cache."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"thinking_tokens": self.reasoning_tokens},
        }


def _block_start(block: Block) -> Events:
    return named_event(
        {"type": "content_block_start", "index": block.index, "content_block": _content_block(block, "")}
    )


def _block_stop(index: int) -> Events:
    return named_event({"type": "content_block_stop", "index": index})
