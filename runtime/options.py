"""The keywords of `Model`'s methods, and their translation into the conversation layer's types."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

import msgspec

from precast.runtime.chat.messages import Image, Message, Schema, Tool, ToolChoice, read_message
from precast.runtime.chat.prompts import Chat, Effort, GenerationOptions
from precast.runtime.errors import RequestError
from precast.runtime.request import Sampling, check_range
from precast.runtime.results import ToolCall

Messages = Sequence[Mapping[str, Any]]


class _ChatOptions(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any]]
    tool_choice: Literal["none", "auto", "required"] | Mapping[str, Any]
    parallel_tool_calls: bool
    reasoning_effort: Effort
    reasoning_budget: int
    chat_template_kwargs: Mapping[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool


class Options(_ChatOptions, total=False):
    """The keywords of every method that generates. A sampling option that is left out is the model's own."""

    suffix: str
    max_tokens: int | None
    min_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    seed: int | None
    ignore_eos: bool
    logprobs: int | None
    score_prompt: bool
    cache_salt: str
    adapter: str
    json_schema: Mapping[str, Any] | type
    regex: str
    grammar: str
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    repeat_last_n: int
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    dry_sequence_breakers: Sequence[str]
    xtc_probability: float
    xtc_threshold: float
    logit_bias: Mapping[int, float]


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Any = None
    strict: bool | None = None


class _AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]]


def given_options(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge sets of keywords, the later over the earlier. `None` is the same as leaving one out."""
    for layer in layers:
        if unknown := layer.keys() - Options.__optional_keys__:
            raise TypeError(f"Unknown option {min(unknown)!r}. The options are: {', '.join(Options.__annotations__)}.")
    return {name: value for layer in layers for name, value in layer.items() if value is not None}


def refuse_chat_options(options: Mapping[str, Any]) -> None:
    if misplaced := options.keys() & _ChatOptions.__optional_keys__:
        raise TypeError(f"{min(misplaced)} is an option of chats, and a raw prompt has no use for it.")


def read_generation(options: Mapping[str, Any], defaults: Sampling, choices: int) -> GenerationOptions:
    rest = {name: value for name, value in options.items() if name not in {"suffix", *_ChatOptions.__optional_keys__}}
    sampling = {field.name: rest.pop(field.name) for field in dataclasses.fields(defaults) if field.name in rest}
    if len(constraints := sorted(rest.keys() & {"json_schema", "regex", "grammar"})) > 1:
        raise RequestError("Give only one of json_schema, regex and grammar.", constraints[0])
    for name in constraints:
        rest[name] = _schema(rest[name], name) if name == "json_schema" else _checked(rest[name], str, name)
    if "stop_token_ids" in rest:
        rest["stop_token_ids"] = tuple(read_ids(rest["stop_token_ids"], "stop_token_ids"))
    return GenerationOptions(sampling=dataclasses.replace(defaults, **sampling), choices=choices, **rest)


def read_suffix(prompt: Any, options: Mapping[str, Any]) -> str | None:
    if "suffix" in options and not (isinstance(prompt, str) and isinstance(options["suffix"], str)):
        raise RequestError("suffix must be a text, and so must its prompt.", "suffix")
    return options.get("suffix")


def read_ids(ids: Any, field: str) -> list[int]:
    """Make NumPy's integers Python's. Any other item is left for the engine to refuse."""
    if not isinstance(ids, Iterable):
        raise RequestError(f"{field} must be a list of token ids, not {ids!r:.40}.", field)
    return [int(token) if hasattr(token, "__index__") else token for token in ids]


def read_chat(messages: Messages, options: Mapping[str, Any]) -> Chat:
    def option(name: str, kind: Any, default: Any = None) -> Any:
        return _checked(options[name], kind, name) if name in options else default

    if "suffix" in options:
        raise TypeError("suffix is an option of raw prompts, and a chat has no use for it.")
    if (budget := options.get("reasoning_budget")) is not None:
        check_range("reasoning_budget", budget, -1, 2**31 - 1)
    functions = (_function(tool, "tools") for tool in option("tools", list[dict[str, Any]], ()))
    return Chat(
        messages=[_with_paths(read_message(_with_plain_calls(message))) for message in messages],
        tools=[
            Tool(each.name, each.description or "", _schema(each.parameters or {}, "tools") or None, bool(each.strict))
            for each in functions
        ],
        tool_choice=_tool_choice(options.get("tool_choice", "auto"), option("parallel_tool_calls", bool, True)),
        effort=option("reasoning_effort", Effort),
        reasoning_budget=budget,
        chat_template_kwargs=option("chat_template_kwargs", dict[str, Any], {}),
        add_generation_prompt=option("add_generation_prompt", bool, True),
        continue_final_message=option("continue_final_message", bool, False),
    )


def _with_paths(message: Message) -> Message:
    """Let a string name an image's file. That is for Python alone: the server reads no path for a client."""

    def is_path(source: Any) -> bool:
        if not isinstance(source, str) or re.match(r"data:|\w\w+://", source):
            return False
        return "." in source or os.path.isfile(source)  # noqa: PTH113 (Path's method raises on a name that is too long)

    content = (
        dataclasses.replace(part, source=Path(part.source))
        if isinstance(part, Image) and is_path(part.source)
        else part
        for part in message.content
    )
    return dataclasses.replace(message, content=tuple(content))


def _with_plain_calls(message: Any) -> Any:
    """Let a completion's `tool_calls` go back into a message as they are."""
    if not isinstance(message, Mapping) or not isinstance(calls := message.get("tool_calls"), list | tuple):
        return message
    return {
        **message,
        "tool_calls": [dataclasses.asdict(each) if isinstance(each, ToolCall) else each for each in calls],
    }


def _tool_choice(choice: Any, parallel: bool) -> ToolChoice:
    match choice:
        case "none" | "auto" | "required":
            return ToolChoice(mode=choice, parallel=parallel)
        case {"type": "allowed_tools"}:
            allowed = _checked(choice.get("allowed_tools", choice), _AllowedTools, "tool_choice")
            names = tuple(_function(tool, "tool_choice").name for tool in allowed.tools)
            return ToolChoice(mode=allowed.mode, allowed=names, parallel=parallel)
        case Mapping():
            return ToolChoice(mode="required", allowed=(_function(choice, "tool_choice").name,), parallel=False)
    forms = '"auto", "none", "required" or {"name": NAME}'
    raise RequestError(f"tool_choice must be {forms}, not {choice!r:.40}.", "tool_choice")


def _function(tool: Mapping[str, Any], field: str) -> _Function:
    """Read a function that is wrapped as in chat completions, or bare as in the Responses API."""
    if "input_schema" in tool:
        raise RequestError('A tool has an "input_schema". Give it as "parameters".', field)
    function: _Function = _checked(tool.get("function", tool), _Function, field)
    return function


def _schema(schema: Any, field: str) -> Schema:
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise RequestError(f"A schema must be a dict or a pydantic model's class, not {schema!r:.60}.", field)
    try:
        plain: Schema = msgspec.to_builtins(dict(schema))
    except (TypeError, RecursionError) as error:
        raise RequestError(f"A schema must hold only what JSON can: {error}.", field) from None
    return plain


def _checked(value: Any, kind: Any, field: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise RequestError(f"Invalid {field}: {error}.", field) from None
