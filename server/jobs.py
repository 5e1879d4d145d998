"""From what any protocol asks for to the engine's requests. All of it runs away from the event loop."""

import dataclasses
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from precast.runtime.chat import schemas
from precast.runtime.chat.reasoning import find_reasoning
from precast.runtime.chat.template import Message
from precast.runtime.chat.tool_prompts import ToolPrompts
from precast.runtime.chat.tools import Tool, ToolChoice, ToolFormat, tool_grammar
from precast.runtime.constraint import Constraint, Reasoning
from precast.runtime.errors import RequestError
from precast.runtime.request import Request
from precast.server import limits
from precast.server.backend import Model
from precast.server.protocols.fields import ChatFields, Document, Fields

_RESERVED_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation in the shape that chat templates read, with every content a string."""

    fields: ChatFields
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    schema: Document | None = None
    thinking: bool | None = None
    """None leaves it to the template."""
    reasoning_budget: int | None = None
    add_generation_prompt: bool = True
    continues: bool = False
    """Whether the answer carries on from the last message."""


@dataclass(frozen=True, kw_only=True)
class Amount:
    """How much to generate, and what to report of it."""

    max_tokens: int | None
    choices: int = 1
    stop: str | Sequence[str] = ()
    logprobs: int | None = None
    score_prompt: bool = False


@dataclass(frozen=True, kw_only=True)
class Job:
    """The engine's requests for one HTTP request, prompt by prompt, and how their tokens are read."""

    requests: Sequence[Request]
    stop: Sequence[str]
    continues: bool = True
    reasoning: Reasoning | None = None
    tools: Sequence[Tool] = ()
    """Those that may be called."""
    tool_format: ToolFormat | None = None
    has_schema: bool = False


class Planner:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.tool_prompts = ToolPrompts(model.template) if model.template else None

    def render(self, chat: Chat) -> str:
        if self.model.template is None or self.tool_prompts is None:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template FILE."
            )
        limits.check_size("The number of tools", len(chat.tools), limits.TOOLS, "tools")
        if reserved := _RESERVED_VARIABLES.intersection(chat.fields.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)!r}.", "chat_template_kwargs")
        variables: dict[str, Any] = {} if chat.thinking is None else {"enable_thinking": chat.thinking}
        messages, tools = self.tool_prompts.adapt(_join_system_messages(chat.messages), chat.tools)
        return self.model.template.render(
            messages,
            tools=tools,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continues,
            variables=variables | chat.fields.chat_template_kwargs,
        )

    def count(self, chat: Chat) -> int:
        return len(self.model.tokenizer.encode(self.render(chat), add_special_tokens=False))

    def chat(self, chat: Chat, amount: Amount) -> Job:
        text = self.render(chat)
        assert self.model.template and self.tool_prompts
        reasoning = find_reasoning(self.model.template.source, text, _reasoning_budget(chat))
        if reasoning and chat.continues and not reasoning.opened:
            reasoning = None
        form, tools = self.tool_prompts.format, _callable_tools(chat)
        schema = _only_schema(chat.fields, chat.schema)
        grammar = _grammar(chat.fields, schema)
        if tools and (grammar is None or chat.tool_choice.mode != "none"):
            if grammar is not None and schema is None:
                raise RequestError("A regex or a grammar cannot be combined with tools.", "tools")
            grammar = tool_grammar(form, self.model.tokenizer, tools, chat.tool_choice, schema)
        if chat.continues and (schema is not None or chat.tool_choice.mode == "required"):
            raise RequestError("A last message that is continued cannot also fit a schema or be a call.", "messages")
        prompt = self.model.tokenizer.encode(text, add_special_tokens=False)
        return dataclasses.replace(
            self._job([prompt], chat.fields, amount, grammar, reasoning),
            # A space that a regex or a grammar asked for is part of the answer, whatever the tokenizer makes of it.
            continues=chat.continues or bool(chat.fields.regex or chat.fields.grammar),
            tools=() if chat.tool_choice.mode == "none" else tools,
            tool_format=form,
            has_schema=schema is not None,
        )

    def completion(
        self, prompts: Sequence[Sequence[int]], fields: Fields, amount: Amount, schema: Document | None
    ) -> Job:
        return self._job(prompts, fields, amount, _grammar(fields, _only_schema(fields, schema)), None)

    def _job(
        self,
        prompts: Sequence[Sequence[int]],
        fields: Fields,
        amount: Amount,
        grammar: str | None,
        reasoning: Reasoning | None,
    ) -> Job:
        stop = [amount.stop] if isinstance(amount.stop, str) else amount.stop
        limits.check_size("The number of stop strings", len(stop), limits.STOP_STRINGS, "stop")
        limits.check_size("A stop string's length", max(map(len, stop), default=0), limits.STOP_CHARACTERS, "stop")
        constraint = None
        if grammar is not None or (reasoning and reasoning.budget is not None):
            size = len((grammar or "").encode())
            limits.check_size("The size of the schemas or grammar", size, limits.GRAMMAR_BYTES, "response_format")
            size *= len(prompts) * amount.choices
            limits.check_size("The schemas' or grammar's size times the answers", size, limits.ALL_GRAMMAR_BYTES, "n")
            constraint = Constraint(grammar=grammar, reasoning=reasoning)
        # Fixed here, so that an answer is a function of its request wherever and however often that is run.
        seed = secrets.randbits(63) if fields.seed is None or fields.seed == -1 else fields.seed
        sampling = fields.sampling(self.model.default_sampling)
        requests = [
            Request(
                prompt=prompt,
                sampling=sampling,
                seed=seed,
                choice=choice,
                max_tokens=amount.max_tokens,
                ignore_eos=fields.ignore_eos,
                logprobs=amount.logprobs,
                score_prompt=amount.score_prompt,
                cache_salt=fields.cache_salt,
                constraint=constraint,
            )
            for prompt in map(tuple, prompts)
            for choice in range(amount.choices)
        ]
        return Job(requests=requests, stop=stop, reasoning=reasoning)


def _join_system_messages(messages: Sequence[Message]) -> Sequence[Message]:
    """Many templates read only one system message, the first."""
    count = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if count < 2:
        return messages
    joined = "\n\n".join(message["content"] for message in messages[:count])
    return [{"role": "system", "content": joined}, *messages[count:]]


def _reasoning_budget(chat: Chat) -> int | None:
    for budget in (chat.fields.reasoning_budget, chat.fields.thinking_budget_tokens):
        if budget is not None:
            return None if budget == -1 else budget
    # Not every template reads `enable_thinking`, so it is enforced as well.
    thinking = chat.fields.chat_template_kwargs.get("enable_thinking", chat.thinking)
    return 0 if thinking is False else chat.reasoning_budget


def _callable_tools(chat: Chat) -> list[Tool]:
    tools = {tool.name: tool for tool in chat.tools}
    if len(tools) < len(chat.tools):
        raise RequestError("Two tools have the same name.", "tools")
    names = tuple(tools) if chat.tool_choice.allowed is None else chat.tool_choice.allowed
    if unknown := set(names) - tools.keys():
        raise RequestError(f"tool_choice names {min(unknown)[:140]!r}, which is not among the tools.", "tool_choice")
    if not names and (tools or chat.tool_choice.mode == "required"):
        raise RequestError("tool_choice leaves no tool to call.", "tool_choice")
    return [tools[name] for name in dict.fromkeys(names)]


def _only_schema(fields: Fields, schema: Document | None) -> Document | None:
    if sum(value is not None for value in (schema, fields.json_schema, fields.regex, fields.grammar or None)) > 1:
        raise RequestError("Give only one of an output format, json_schema, regex and grammar.", "response_format")
    return fields.json_schema if schema is None else schema


def _grammar(fields: Fields, schema: Document | None) -> str | None:
    if schema is not None:
        return schemas.schema_grammar(schema)
    if fields.regex is not None:
        return schemas.regex_grammar(fields.regex)
    if fields.grammar:
        limits.check_size("The grammar's length", len(fields.grammar), limits.WRITTEN_GRAMMAR_CHARACTERS, "grammar")
        return schemas.written_grammar(fields.grammar)
    return None
