"""Reading a request's JSON, and the fields that every protocol shares."""

import codecs
import contextlib
import dataclasses
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_type_hints

import msgspec
from msgspec import Meta, Struct

from precast.runtime.chat.prompts import Chat, GenerationOptions
from precast.runtime.errors import RequestError
from precast.runtime.request import Sampling
from precast.server import limits
from precast.server.protocols.other_servers import UNSUPPORTED, refuse, rename
from precast.server.protocols.spellings import TOO_DEEP, check_nesting, respell, respell_schema
from precast.server.served import ServedModel

Body = TypeVar("Body", bound=Struct)
Document = dict[str, Any]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Limit = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
"""A number of tokens, or -1 for no limit."""
Choices = Annotated[int, Meta(ge=1, le=limits.CHOICES)]
TopLogprobs = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]


class JsonSchema(Struct):
    schema: Document | None = None
    strict: bool | None = None


class OutputFormat(JsonSchema, kw_only=True):
    """Chat completions nest the schema under `json_schema`, and the other protocols do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def required_schema(self) -> Document | None:
        schema = (self.json_schema or self).schema
        if schema is None and self.type == "json_schema":
            raise RequestError('An output format of type "json_schema" needs a "schema".', "response_format")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


if TYPE_CHECKING:
    _SamplingFields = Struct
else:
    _optional = [(name, kind | None, None) for name, kind in get_type_hints(Sampling).items()]
    _SamplingFields = msgspec.defstruct("SamplingFields", _optional, kw_only=True)


class GenerationFields(_SamplingFields, kw_only=True):
    """What every generating route takes. A field of `Sampling` that is left out has the model's default."""

    stream: bool = False
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    ignore_eos: bool = False
    min_tokens: Count = 0
    stop_token_ids: tuple[Count, ...] = ()
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    json_schema: Document | None = None
    regex: str | None = None
    grammar: str = ""
    guided_choice: Annotated[tuple[str, ...], Meta(min_length=1, max_length=limits.GRAMMAR_BYTES // 8)] | None = None
    repeat_penalty: float | None = None

    def options(
        self, model: ServedModel, output_format: OutputFormat | None, max_tokens: int | None, **own: Any
    ) -> GenerationOptions:
        """Return what these fields ask for. `own` holds the options that each protocol names differently."""
        schema = output_format.required_schema() if output_format else None
        if (
            sum(
                value is not None
                for value in (schema, self.json_schema, self.regex, self.grammar or None, self.guided_choice)
            )
            > 1
        ):
            raise RequestError(
                "Give only one of an output format, json_schema, regex, grammar and a choice.", "response_format"
            )
        limits.check_size("The grammar's length", len(self.grammar), limits.WRITTEN_GRAMMAR_CHARACTERS, "grammar")
        return GenerationOptions(
            sampling=self._sampling(model.default_sampling),
            seed=None if self.seed == -1 else self.seed,
            max_tokens=None if max_tokens == -1 else max_tokens,
            min_tokens=self.min_tokens,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            adapter=model.adapter or "",
            json_schema=respell_schema(self.json_schema if schema is None else schema),
            strict_schema=not output_format or (output_format.json_schema or output_format).strict is not False,
            regex=self.regex,
            grammar=self.grammar,
            one_of=self.guided_choice or (),
            **own,
        )

    def _sampling(self, defaults: Sampling) -> Sampling:
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(Sampling)}
        # How llama-server's and vLLM's clients spell two of them.
        if given["repetition_penalty"] is None:
            given["repetition_penalty"] = self.repeat_penalty
        if given["top_k"] == -1:
            given["top_k"] = 0
        return dataclasses.replace(defaults, **{name: value for name, value in given.items() if value is not None})


class ChatFields(GenerationFields, kw_only=True):
    """What every route that renders the chat template takes."""

    chat_template_kwargs: Document = msgspec.field(default_factory=dict)
    reasoning_budget: Limit | None = None
    thinking_budget_tokens: Limit | None = None

    def apply(self, chat: Chat) -> Chat:
        """Return a chat with these fields in it. A budget given here overrides the protocol's own."""
        limits.check_size("The number of tools", len(chat.tools), limits.TOOLS, "tools")
        budgets = (self.reasoning_budget, self.thinking_budget_tokens, chat.reasoning_budget)
        budget = next((each for each in budgets if each is not None), None)
        return dataclasses.replace(chat, chat_template_kwargs=self.chat_template_kwargs, reasoning_budget=budget)


def parse(data: bytes, shape: type[Body], unsupported: Mapping[str, tuple[Any, ...]] = UNSUPPORTED) -> Body:
    """Check a body against its route's fields. Nulls and unknown fields pass, unless they are `unsupported`."""
    document = {name: value for name, value in _decode(data).items() if value is not None}
    if issubclass(shape, GenerationFields):
        rename(document, shape.__struct_fields__)
    refuse(document, shape.__struct_fields__, unsupported)
    return convert(document, shape)


def skim(data: bytes, shape: type[Body]) -> Body:
    """Read a few fields of a body, and build none of the rest."""
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.decode(data, type=shape)
    # Far slower. It forgives what every route does, and words the refusal.
    limits.check_fields(data)
    return parse(data, shape, {})


def convert(value: Any, shape: type[Body], within: str = "") -> Body:
    """Check part of a body, which stands at the path `within`."""
    with contextlib.suppress(msgspec.ValidationError):
        return msgspec.convert(value, shape, str_keys=True)
    try:
        # Only now, since it takes many times as long.
        return msgspec.convert(respell(value, shape), shape, str_keys=True)
    except msgspec.ValidationError as error:
        problem, path = str(error), ""
        if place := re.search(r" - at (?:`key` in )?`\$(.*)`$", problem):
            problem, path = problem[: place.start()], place[1]
        field = (within + path).lstrip(".")
        raise RequestError(f"Invalid {field or 'request'}: {problem[:300]}.", field or None) from None


def _decode(data: bytes) -> Document:
    brackets = data.count(b"[") + data.count(b"{")
    limits.check_size("The number of [ and { in the body", brackets, limits.BRACKETS)
    try:
        document = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}") from None
    except RecursionError:
        raise RequestError(TOO_DEEP) from None
    if not isinstance(document, dict):
        raise RequestError("The body must be a JSON object.")
    if brackets > limits.NESTING:
        check_nesting(document)
    for name in ("messages", "input"):
        if isinstance(listed := document.get(name), list):
            limits.check_size(f"The length of {name}", len(listed), limits.MESSAGES, name)
    return document
