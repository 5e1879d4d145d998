"""From a chat or a raw prompt to the engine's requests: the one path that every caller takes."""

import contextlib
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from precast.runtime.chat import schemas
from precast.runtime.chat.control_tokens import PromptEncoder
from precast.runtime.chat.dialects.built_in import OPTIONAL_TAG
from precast.runtime.chat.dialects.dialect import Layout
from precast.runtime.chat.dialects.grammar import answer_grammar, wrapped_grammar
from precast.runtime.chat.dialects.lark import either, literal
from precast.runtime.chat.dialects.learning import learn_dialect
from precast.runtime.chat.dialects.probes import USER, Shapes, render
from precast.runtime.chat.fitting import TAGS, fit, fit_tool
from precast.runtime.chat.images import ImageReader, render_images
from precast.runtime.chat.messages import Message, Schema, Seen, Tool, ToolChoice
from precast.runtime.chat.template import ChatTemplate, TemplateLimitError
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import RequestError
from precast.runtime.request import Constraint, Reasoning, Request, Sampling, Tile

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_EFFORT_BUDGETS: dict[Effort | None, int] = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
"""Tokens of reasoning. Higher efforts have no limit."""
_USUAL_EFFORTS: dict[Effort, str] = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
"""What a template that reads `reasoning_effort` is given for an effort that it does not name."""
_RESERVED_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation, and how the next turn of it is asked for."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    effort: Effort | None = None
    thinking: bool | None = None
    """None follows `effort`, or with no effort the template's own default."""
    reasoning_budget: int | None = None
    """The most tokens of reasoning. -1 is no limit, and None follows `thinking` and `effort`."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def variables(self) -> dict[str, Any]:
        """Return what the template is given beside the messages and tools."""
        if reserved := _RESERVED_VARIABLES.intersection(self.chat_template_kwargs):
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)!r}.", "chat_template_kwargs")
        thinking = self.effort != "none" if self.thinking is None and self.effort else self.thinking
        return {**({} if thinking is None else {"enable_thinking": thinking}), **self.chat_template_kwargs}

    def budget(self) -> int | None:
        """Return the most tokens of reasoning, or None for no limit."""
        if self.reasoning_budget is not None:
            return None if self.reasoning_budget == -1 else self.reasoning_budget
        # Not every template reads `enable_thinking`, so it is enforced as well.
        return 0 if self.variables().get("enable_thinking") is False else _EFFORT_BUDGETS.get(self.effort)

    def callable_tools(self) -> list[Tool]:
        tools = {tool.name: tool for tool in self.tools}
        if len(tools) < len(self.tools):
            raise RequestError("Two tools have the same name.", "tools")
        names = tuple(tools) if self.tool_choice.allowed is None else self.tool_choice.allowed
        if unknown := set(names) - tools.keys():
            name = min(unknown)[:140]
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools.", "tool_choice")
        if not names and (tools or self.tool_choice.mode == "required"):
            raise RequestError("tool_choice leaves no tool to call.", "tool_choice")
        return [tools[name] for name in dict.fromkeys(names)]


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """How to generate from a prompt, and what to report. At most one of the last four constrains the text."""

    sampling: Sampling
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    choices: int = 1
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    score_prompt: bool = False
    report_progress: bool = False
    cache_salt: str = ""
    adapter: str = ""
    strict_schema: bool = True
    """Whether a `pattern` of `json_schema` that cannot be enforced is refused, and not left out."""
    json_schema: Schema | None = None
    regex: str | None = None
    grammar: str = ""
    one_of: Sequence[str] = ()
    """Strings of which the answer is one."""

    def text_grammar(self) -> str | None:
        if self.json_schema is not None:
            return schemas.schema_grammar(self.json_schema, strict=self.strict_schema)
        if self.regex is not None:
            return schemas.regex_grammar(self.regex)
        if self.one_of:
            return f"start: CHOICE\nCHOICE: {either(list(map(literal, self.one_of)))}"
        return schemas.written_grammar(self.grammar) if self.grammar else None


@dataclass(frozen=True, kw_only=True)
class Job:
    """The engine's requests for one call, prompt by prompt and choice by choice, and how their tokens are read."""

    requests: Sequence[Request]
    stop: Sequence[str]
    continues: bool = True
    """Whether an answer carries on the prompt's text, and so keeps a leading space."""
    reasoning: Reasoning | None = None
    tools: Sequence[Tool] = ()
    """Those that may be called."""
    layout: Layout | None = None
    has_schema: bool = False


class Prompter:
    """Turns chats into prompts with one model's template, in its dialect. It may be shared between threads."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        trust_special_tokens: bool = False,
        images: ImageReader | None = None,
    ) -> None:
        """`images` is for a model that sees."""
        self._template, self._images = template, images
        self.dialect = dialect = learn_dialect(template, tokenizer)
        self._shapes = Shapes(template, dialect)
        markers = [*dialect.patterns(), OPTIONAL_TAG]
        specials = tokenizer.special_tokens([*markers, *dialect.layout.endings])
        self._specials = {tokenizer.added[token]: token for token in specials}
        self.stop_tokens = tuple(token for token, name in tokenizer.added.items() if name in dialect.layout.endings)
        written = () if dialect.declares_tools and dialect.call_style else TAGS
        written = (*written, *(images.markup if images else ()))
        self.encoder = PromptEncoder(template, tokenizer, markers, written, trusting=trust_special_tokens)

    def render(self, chat: Chat) -> str:
        return self._render(self._opened(chat))[0]

    def _opened(self, chat: Chat, salt: str = "") -> Chat:
        return replace(chat, messages=self._images.open(chat.messages, salt)) if self._images else chat

    def _render(self, chat: Chat) -> tuple[str, list[Seen]]:
        """Return a chat's prompt, which has a marker for each of its images, and those images in order."""
        dialect = self.dialect
        show = partial(
            render_images,
            self._template.render,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            variables=self._variables(chat),
        )
        messages = fit(chat.messages, chat.tools, dialect, self._shapes.shows)
        tools = [fit_tool(tool, self._shapes.hidden_properties) for tool in chat.tools if dialect.declares_tools]
        try:
            return show(messages, tools=tools)
        except TemplateLimitError:
            raise
        except RequestError as error:
            # A template can also fail on one schema or one old call. As text, neither can block the conversation.
            if chat.tools or any(message.tool_calls for message in messages):
                as_text = replace(dialect, declares_tools=False, call_style=None)
                with contextlib.suppress(RequestError):
                    return show(fit(chat.messages, chat.tools, as_text, self._shapes.shows))
            raise error

    def encode(self, chat: Chat) -> list[int]:
        return self.prompt(chat)[1]

    def job(self, chat: Chat, options: GenerationOptions) -> Job:
        """Return the job that answers a chat."""
        tools, schema = chat.callable_tools(), options.json_schema
        continues, mode = chat.continue_final_message, chat.tool_choice.mode
        if continues and (schema is not None or mode == "required"):
            raise RequestError("A last message that is continued cannot also fit a schema or be a call.", "messages")
        text, ids, tiles = self._prompt(chat, options.cache_salt)
        reasoning = self.dialect.reasoning_after(text, self._switched(chat).budget())
        if reasoning and continues and not reasoning.opened:
            reasoning = None
        layout = self.dialect.layout.inside_text() if continues else self.dialect.layout
        constrains_text = bool(options.regex is not None or options.grammar or options.one_of)
        if tools and constrains_text and mode != "none":
            raise RequestError("A regex or a grammar cannot be combined with tools.", "tools")
        grammar: str | None
        if tools and (mode != "none" or (schema is None and not constrains_text)):
            grammar = answer_grammar(layout, self._specials, tools, chat.tool_choice, schema, options.strict_schema)
        else:
            written = options.text_grammar()
            grammar = None if written is None else wrapped_grammar(layout, self._specials, written)
        if not options.ignore_eos:
            options = replace(options, stop_token_ids=(*options.stop_token_ids, *self.stop_tokens))
        return replace(
            _job([ids], options, grammar, reasoning, tiles),
            # A space that a regex or a grammar asked for is part of the answer, whatever the tokenizer makes of it.
            continues=continues or constrains_text,
            tools=() if mode == "none" else tools,
            layout=layout,
            has_schema=schema is not None,
        )

    def _switched(self, chat: Chat) -> Chat:
        """Let a caller who sets the template's own switch have the last word on thinking."""
        switch, given = self.dialect.switch, chat.chat_template_kwargs
        return replace(chat, thinking=given[switch.name] != switch.off) if switch.name in given else chat

    def _variables(self, chat: Chat) -> dict[str, Any]:
        """Say whether and how hard to think in the template's own words."""
        variables, switch, own = self._switched(chat).variables(), self.dialect.switch, {}
        if chat.effort and "reasoning_effort" in (source := self._template.source):
            named = chat.effort if re.search(f"['\"]{chat.effort}['\"]", source) else None
            effort = {"reasoning_effort": named or _USUAL_EFFORTS.get(chat.effort, chat.effort)}
            own = effort if render(self._template, [USER], variables=effort) else {}
        if (thinking := variables.get("enable_thinking")) is not None:
            own[switch.name] = switch.on if thinking else switch.off
        return own | variables

    def prompt(self, chat: Chat) -> tuple[str, list[int]]:
        """Return a chat's prompt as text, and as ids."""
        return self._prompt(chat)[:2]

    def _prompt(self, chat: Chat, salt: str = "") -> tuple[str, list[int], tuple[Tile, ...]]:
        chat, images, shown = self._opened(chat, str(salt)), self._images, list[Seen]()

        def marked(messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]) -> str:
            text, shown[:] = self._render(replace(chat, messages=messages, tools=tools, chat_template_kwargs=variables))
            return images.spell_out(text, shown) if images else text

        text, ids = self.encoder.encode(marked, chat.messages, chat.tools, chat.chat_template_kwargs)
        ids, tiles = images.place(ids, shown) if images else (ids, ())
        return text, ids, tiles


def completion_job(prompts: Sequence[Sequence[int]], options: GenerationOptions) -> Job:
    """Return the job that continues raw prompts, whose answers are text alone."""
    return _job(prompts, options, options.text_grammar(), None)


def _job(
    prompts: Sequence[Sequence[int]],
    options: GenerationOptions,
    grammar: str | None,
    reasoning: Reasoning | None,
    tiles: tuple[Tile, ...] = (),
) -> Job:
    stop = options.stop if isinstance(options.stop, list | tuple) else [options.stop]
    if not all(isinstance(each, str) for each in stop):
        raise RequestError("stop must be a string or a list of strings.", "stop")
    constrained = grammar is not None or (reasoning and reasoning.budget is not None)
    # Fixed here, so that an answer is a function of its request wherever and however often that is run.
    seed = secrets.randbits(63) if options.seed is None else options.seed
    call = secrets.randbits(63)
    requests = [
        Request(
            prompt=prompt,
            tiles=tiles,
            sampling=options.sampling,
            seed=seed,
            choice=choice,
            max_tokens=options.max_tokens,
            min_tokens=options.min_tokens,
            stop_token_ids=options.stop_token_ids,
            ignore_eos=options.ignore_eos,
            logprobs=options.logprobs,
            score_prompt=options.score_prompt,
            report_progress=options.report_progress and choice == 0,
            cache_salt=options.cache_salt,
            adapter=options.adapter,
            constraint=Constraint(grammar=grammar, reasoning=reasoning) if constrained else None,
            call=call,
        )
        for prompt in map(tuple, prompts)
        for choice in range(options.choices)
    ]
    return Job(requests=requests, stop=tuple(map(str, stop)), reasoning=reasoning)
