# ruff: noqa: RUF001
import functools
import json
import re
import tracemalloc
from dataclasses import replace
from typing import NamedTuple

import pytest

from precast.runtime.chat.dialects.parsers import AnswerParser
from precast.runtime.chat.dialects.values import TYPES, types_of
from precast.runtime.chat.messages import Message, Text, Tool, ToolCall, ToolChoice
from precast.runtime.chat.prompts import Chat, Prompter
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.errors import RequestError
from support import templates
from support.checkpoints import CHAT_TEMPLATE
from support.round_trips import GREEDY, read, say
from support.vocabularies import Forbidden, byte_level, guides_for, sentencepiece

PLACE = {"type": "object", "properties": {"km": {"type": "number", "minimum": 0}}, "required": ["km"]}
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]+$"},
        "days": {"anyOf": [{"type": "integer", "maximum": 9}, {"type": "null"}]},
        "exact": {"type": "boolean"},
        "near": {"type": "array", "items": {"$ref": "#/$defs/Place"}},
        "unit": {"enum": ["C", "F"]},
    },
    "required": ["city"],
    "$defs": {"Place": PLACE},
}
TOOLS = [Tool("get", "Gets the time."), Tool("get_weather", "Gets the weather.", WEATHER)]
TRICKY = {
    "city": ' a "}" \\ \'{é\n</b>\n',
    "code": "12",
    "days": None,
    "exact": True,
    "near": [{"km": 1.5}],
    "unit": "F",
}
TIME, OSLO = ("get", {}), ("get_weather", {"city": "Oslo"})
QUESTION = Message("user", (Text("Weather?"),))


def pairs(arguments, form, separator="", show=json.dumps):
    return separator.join(
        form.format(k, v if isinstance(v, str) else show(v), json.dumps(isinstance(v, str)))
        for k, v in arguments.items()
    )


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {dumps(arguments)}}}\n</tool_call>'


class Family(NamedTuple):
    """A template, and how its models write calls and reasoning, as their makers document it."""

    source: str
    call: object
    between: str = ""
    around: str = "{}"
    thought: str = "{}\n</think>\n"
    text: str = "{}"
    text_before_call: str | None = "{}\n\n"

    def write(self, *calls):
        return self.around.format(self.between.join(self.call(*each) for each in calls))


FAMILIES = {
    "hermes": Family(templates.QWEN, hermes, "\n", thought="<think>{}</think>"),
    "generic": Family(CHAT_TEMPLATE, hermes, "\n", thought=""),
    "smollm3": Family(templates.SMOLLM3, hermes, "\n", thought="<think>\n{}\n</think>\n"),
    "llama": Family(
        templates.LLAMA, lambda n, a: dumps({"name": n, "parameters": a}), "; ", thought="", text_before_call=None
    ),
    "mistral list": Family(
        templates.MISTRAL_LIST, lambda n, a: dumps({"name": n, "arguments": a}), ", ", "[TOOL_CALLS] [{}]", ""
    ),
    "mistral args": Family(templates.MISTRAL_ARGS, lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{dumps(a)}", thought=""),
    "qwen tags": Family(
        templates.QWEN_TAGS,
        lambda n, a: (
            f"<tool_call>\n<function={n}>\n"
            + pairs(a, "<parameter={}>\n{}\n</parameter>\n")
            + "</function>\n</tool_call>"
        ),
        "\n",
    ),
    "ling": Family(
        templates.LING,
        lambda n, a: (
            f"<tool_call>{n}\n" + pairs(a, "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>") + "\n</tool_call>"
        ),
        "\n",
    ),
    "lfm": Family(
        templates.LFM,
        lambda n, a: f"{n}({', '.join(f'{key}={value!r}' for key, value in a.items())})",
        ", ",
        "<|tool_call_start|>[{}]<|tool_call_end|>",
    ),
    "deepseek": Family(
        templates.DEEPSEEK,
        lambda n, a: f"<｜tool▁call▁begin｜>{n}<｜tool▁sep｜>{dumps(a)}<｜tool▁call▁end｜>",
        around="<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>",
    ),
    "deepseek tags": Family(
        templates.DEEPSEEK_TAGS,
        lambda n, a: (
            f'<｜DSML｜invoke name="{n}">\n'
            + pairs(a, '<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n')
            + "</｜DSML｜invoke>\n"
        ),
        around="<｜DSML｜function_calls>\n{}</｜DSML｜function_calls>",
    ),
    "kimi": Family(
        templates.KIMI,
        lambda n, a: f"<|tool_call_begin|>functions.{n}:12<|tool_call_argument_begin|>{dumps(a)}<|tool_call_end|>",
        around="<|tool_calls_section_begin|>{}<|tool_calls_section_end|>",
    ),
    "gemma 4": Family(
        templates.GEMMA_4,
        lambda n, a: f"<|tool_call>call:{n}{gemma(a)}<tool_call|>",
        thought="<|channel>thought\n{}\n<channel|>",
    ),
    "harmony": Family(
        templates.HARMONY,
        lambda n, a: f"<|channel|>commentary to=functions.{n} <|constrain|>json<|message|>{dumps(a)}",
        "<|end|><|start|>assistant",
        "{}<|call|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
        "<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
    ),
    "unheard of": Family(
        templates.UNHEARD_OF,
        lambda n, a: f" run {n} with" + pairs(a, " <set {}>{}<unset>") + " <go>",
        around="<<do>>{}<<done>>",
        thought="{}\n[AHA]\n",
    ),
}


class Speaker:
    """A scripted model of one family."""

    def __init__(self, family, special):
        markup = family.source + hermes(*TIME) + "<|constrain|><|python_tag|>"
        tags = set(
            re.findall(r"｜DSML｜|<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[[A-Z_]+\]|</?(?:think|tool_call)>", markup)
        )
        tags = sorted(tags - {"<|im_start|>", "<|im_end|>"})
        self.family, self.tokenizer = (
            family,
            sentencepiece(special=tags) if special else byte_level(special=["<|tool_response>"]),
        )
        self.prompter = Prompter(ChatTemplate(family.source, {}), self.tokenizer)
        self._guides = guides_for(self.tokenizer)

    def hear(self, script, tools=TOOLS, options=GREEDY, **choice):
        """Return the text and the calls that are read from a script, or None if it is forbidden."""
        chat = Chat(messages=[QUESTION], tools=tools, tool_choice=ToolChoice(**choice), thinking=True)
        job = self.prompter.job(chat, options)
        try:
            thought, *rest = read(say(job, self.tokenizer, self._guides, self.family.thought.format("Hm.") + script))
        except Forbidden:
            return None
        assert thought == ("Hm." if self.family.thought else "")
        return tuple(rest)


@functools.cache
def speaker(name, special=True):
    return Speaker(FAMILIES[name], special)


every_family = pytest.mark.parametrize("name", FAMILIES)


@every_family
@pytest.mark.parametrize("special", [True, False], ids=["special", "spelled"])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_reasoning_and_parallel_calls_are_allowed_and_read_back(name, special, mode):
    calls = [("get_weather", TRICKY), TIME, OSLO]
    assert speaker(name, special).hear(FAMILIES[name].write(*calls), mode=mode) == ("", calls)


@every_family
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_calls_are_parsed_however_they_are_cut(name, size):
    calls, parser = [TIME, ("get_weather", TRICKY)], AnswerParser(speaker(name).prompter.dialect.layout, TOOLS)
    text = FAMILIES[name].write(*calls)
    pieces = [piece for at in range(0, len(text), size) for piece in parser.push(text[at : at + size])]
    found = []
    for kind, piece in [*pieces, *parser.flush(complete=True)]:
        if kind == "call":
            found.append([piece, ""])
        else:
            assert kind == "arguments"
            found[-1][1] += piece
    assert [(called, json.loads(arguments)) for called, arguments in found] == calls


@every_family
def test_auto_allows_text_and_any_arguments_of_a_declared_tool(name):
    family, hear = FAMILIES[name], speaker(name).hear
    for text in ("Sunny <b> [1] {2}. \n", '{"name": "Ada"}', "a <tool_ b [TOOL", '{"name": "get'):
        assert hear(family.text.format(text)) == hear(family.text.format(text), tools=()) == (text, [])
    other = ("get_weather", {"town": [1, "a"]})
    assert hear(family.write(other)) == ("", [other])
    assert hear(family.write(("get", {"a": 1}))) is None
    if family.text_before_call:
        assert hear(family.text_before_call.format("Let me look.") + family.write(TIME)) == ("Let me look.", [TIME])
        assert hear(family.write(("absent", {}))) is None


@every_family
def test_required_and_strict_bind_the_arguments(name):
    family, hear = FAMILIES[name], speaker(name).hear
    wrong = [{"code": "1a"}, {"days": 10}, {"near": [{"km": -1}]}, {"near": [{}]}, {"unit": "K"}, {"zone": 1}]
    for arguments in [{}, *({"city": "a", **each} for each in wrong)]:
        assert hear(family.write(("get_weather", arguments)), mode="required") is None
    strict = [Tool("get_weather", "", WEATHER, strict=True)]
    assert hear(family.write(OSLO), tools=strict) == ("", [OSLO])
    assert hear(family.write(("get_weather", {})), tools=strict) is None
    assert hear(family.text.format("Sunny."), mode="required") is None


@every_family
def test_tool_choice_limits_the_calls(name):
    family, hear = FAMILIES[name], speaker(name).hear
    named = {"mode": "required", "allowed": ("get",), "parallel": False}
    assert hear(family.write(TIME), **named) == ("", [TIME])
    assert hear(family.write(TIME, TIME), **named) is hear(family.write(OSLO), **named) is None
    assert hear(family.text.format("Sunny."), mode="none") == ("Sunny.", [])
    assert hear(family.write(TIME), mode="none") is None


@every_family
def test_schema_binds_the_answer_that_is_no_call(name):
    family, hear = FAMILIES[name], speaker(name).hear
    options, answer = replace(GREEDY, json_schema={"type": "object"}), '{"name": "get", "age": 3}'
    for tools in (TOOLS, ()):
        assert hear(family.text.format(answer), tools, options) == (answer, [])
        assert hear(family.text.format("Sunny."), tools, options) is None
    assert hear(family.write(TIME), options=options) == ("", [TIME])


@pytest.mark.parametrize("name", ["hermes", "harmony"])
def test_answer_may_be_one_of_some_strings(name):
    family, hear, options = FAMILIES[name], speaker(name).hear, replace(GREEDY, one_of=("yes", 'n"o/'))
    assert hear(family.text.format('n"o/'), (), options) == ('n"o/', [])
    assert hear(family.text.format("maybe"), (), options) is None


def test_marker_inside_a_json_answer_is_no_call():
    text = '{"tag": "<tool_call>"}'
    assert speaker("hermes", False).hear(text, options=replace(GREEDY, json_schema={"type": "object"})) == (text, [])


def test_llama_may_lead_with_its_tag_or_a_type():
    assert speaker("llama").hear('<|python_tag|>{"type": "function", "name": "get", "parameters": {}}') == ("", [TIME])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "False", False),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"type": ["string", "integer"]}, "1.10", "1.10"),
        ({"type": ["string", "integer"]}, "110", 110),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "12", "12"),
        ({"type": "array"}, "['a\\n', None]", ["a\n", None]),
        ({"type": "number"}, "1e999", "1e999"),
        ({}, "1 2", "1 2"),
        ({}, "", ""),
        ({}, '{"a": [1', '{"a": [1'),
    ],
)
def test_bare_text_gets_its_type_from_the_schema(schema, text, value):
    tools = [Tool("set", "", {"type": "object", "properties": {"a": schema}})]
    script = FAMILIES["qwen tags"].write(("set", {"a": text}))
    assert speaker("qwen tags").hear(script, tools) == ("", [("set", {"a": value})])


ZIP = {"type": "object", "properties": {"zip": {"type": "string"}}, "required": ["zip"]}


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize(
    "schema",
    [{"anyOf": [PLACE, ZIP]}, {"allOf": [ZIP]}, {"additionalProperties": {"type": "string"}}],
    ids=["anyOf", "allOf", "additionalProperties"],
)
def test_bare_text_gets_its_type_wherever_the_schema_declares_it(schema, mode):
    call, tools = ("set", {"zip": "12345"}), [Tool("set", "", {"type": "object", **schema})]
    assert speaker("qwen tags").hear(FAMILIES["qwen tags"].write(call), tools, mode=mode) == ("", [call])


@pytest.mark.parametrize("name", ["hermes", "qwen tags", "deepseek tags", "gemma 4", "lfm"])
@pytest.mark.parametrize(
    ("schema", "right", "wrongs"),
    [
        ({"allOf": [{"$ref": "#/$defs/Colour"}], "description": "As pydantic 1 writes it."}, "red", ["hello"]),
        ({"type": "integer", "anyOf": [{"minimum": 5}, {"maximum": 0}]}, 7, ["hello", 3]),
        ({"allOf": [{"type": "integer"}, {"type": "integer", "minimum": 5}]}, 7, ["hello", 3]),
        ({"anyOf": [{"not": {}}, {"type": "integer"}]}, 7, ["hello"]),
    ],
)
def test_keywords_around_a_union_or_a_reference_bind_an_argument(name, schema, right, wrongs):
    properties, definitions = {"a": schema, "never": {"not": {}}}, {"Colour": {"type": "string", "enum": ["red"]}}
    tools = [Tool("set", "", {"type": "object", "properties": properties, "$defs": definitions}, strict=True)]
    heard = [speaker(name).hear(FAMILIES[name].write(("set", {"a": each})), tools) for each in (right, *wrongs)]
    assert heard == [("", [("set", {"a": right})]), *[None] * len(wrongs)]


def test_union_that_holds_itself_is_not_copied_for_each_reference():
    union = {"anyOf": [{"$ref": "#/properties/a"}] * 100_000}
    tracemalloc.start()
    try:
        assert types_of({"properties": {"a": union}}, "a") == TYPES
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


def test_long_string_is_streamed_and_not_kept():
    parser = AnswerParser(speaker("qwen tags").prompter.dialect.layout, TOOLS)
    list(parser.push("<tool_call>\n<function=get_weather>\n<parameter=city>\n"))
    assert all(list(parser.push("word ")) == [("arguments", "word ")] for _ in range(1000))


@pytest.mark.parametrize(
    ("name", "thinking", "end"),
    [
        ("deepseek", {"effort": "high"}, "<｜Assistant｜><think>"),
        ("deepseek", {}, "<｜Assistant｜></think>"),
        ("deepseek", {"chat_template_kwargs": {"enable_thinking": True}}, "<think>"),
        ("deepseek", {"thinking": False, "chat_template_kwargs": {"thinking": True}}, "<think>"),
        ("unheard of", {"effort": "none"}, "[AHA]\n\n"),
        ("qwen tags", {"thinking": False}, "</think>\n\n"),
    ],
)
def test_thinking_is_switched_in_the_templates_own_words(name, thinking, end):
    prompter, chat = speaker(name).prompter, Chat(messages=[QUESTION], **thinking)
    assert prompter.render(chat).endswith(end)
    reasoning = prompter.job(chat, GREEDY).reasoning
    assert (reasoning.opened and reasoning.budget is None) if end.endswith("<think>") else reasoning is None


@pytest.mark.parametrize(("effort", "word"), [("low", "low"), ("minimal", "low"), ("max", "high"), (None, "medium")])
def test_effort_reaches_a_template_that_reads_it(effort, word):
    assert f"Reasoning: {word}<" in speaker("harmony").prompter.render(Chat(messages=[QUESTION], effort=effort))


def test_end_of_turn_stops_a_chat_unless_stops_are_ignored():
    model = speaker("gemma 4")
    assert model.hear("Sunny.<turn|>And so on.", tools=()) == ("Sunny.", [])
    job = model.prompter.job(Chat(messages=[QUESTION]), replace(GREEDY, ignore_eos=True))
    assert job.requests[0].stop_token_ids == ()


def test_generic_dialect_says_that_it_is():
    assert speaker("generic").prompter.dialect.describe().startswith("generic")
    assert speaker("lfm").prompter.dialect.describe() == (
        'the template\'s own: calls as <|tool_call_start|>[NAME(KEY="VALUE")]<|tool_call_end|>, '
        "reasoning as <think>...</think>"
    )


def test_format_that_cannot_be_read_back_gives_way_to_the_generic_one():
    source = templates.QWEN.replace("{{ call.function | tojson }}", "<function={{ call.function.name }}>")
    assert Prompter(ChatTemplate(source, {}), byte_level()).dialect.source == "generic"


def test_template_that_declares_no_tools_is_given_them_in_its_own_format():
    prompt = speaker("deepseek").prompter.render(Chat(messages=[QUESTION], tools=TOOLS))
    assert "Gets the weather." in prompt
    assert "<｜tool▁call▁begin｜>function name<｜tool▁sep｜>" in prompt
    assert "<tool_call>" not in prompt


def test_kimi_is_shown_ids_that_name_the_tool():
    history = [QUESTION, Message("assistant", tool_calls=(ToolCall("call_1", *OSLO),))]
    assert "functions.get_weather:0<" in speaker("kimi").prompter.render(Chat(messages=history, tools=TOOLS))


@pytest.mark.parametrize("arguments", [("a b",), ('a"',), ("",), ("a", "", {"type": "string"})])
def test_tool_that_could_not_be_called_is_refused(arguments):
    with pytest.raises(RequestError, match="tool"):
        Tool(*arguments)


def test_stop_strings_wait_for_min_tokens():
    options = replace(GREEDY, stop=["."], min_tokens=3)
    assert speaker("generic", False).hear("A. B. C.", (), options) == ("A. B", [])


def test_tool_with_very_many_properties_is_refused_before_its_grammar_is_whole():
    properties = {f"p{index}": {"type": "boolean"} for index in range(12_000)}
    with pytest.raises(RequestError, match="too many properties"):
        speaker("ling").hear("", [Tool("a", "", {"properties": properties}, strict=True)])
