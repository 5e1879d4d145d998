import json

import pytest

from precast.runtime.chat.dialects.dialect import HERMES, LLAMA, MISTRAL_ARGS, MISTRAL_LIST, detect_dialect
from precast.runtime.chat.dialects.grammar import call_grammar
from precast.runtime.chat.dialects.parsers import CallParser
from precast.runtime.chat.fitting import fit
from precast.runtime.chat.messages import Message, Text, Tool, ToolCall, ToolChoice
from precast.runtime.chat.prompts import Chat, Prompter
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.errors import RequestError
from precast.runtime.request import Constraint
from support import templates
from support.checkpoints import CHAT_TEMPLATE
from support.vocabularies import accepts, byte_level, guides_for, sentencepiece

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [Tool("get", "Gets the time."), Tool("get_weather", "Gets the weather.", CITY)]
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
TOKENIZERS = {
    "spelled": byte_level(),
    "plain": byte_level(plain=MARKERS),
    "special": sentencepiece(special=[*MARKERS, "<|python_tag|>"]),
}
TRICKY = json.dumps({"city": 'a "}" \\ {é'}, ensure_ascii=False)


def write(form, *calls):
    """Spell calls as each family's own template does."""
    if form is HERMES:
        return "\n".join(
            f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>' for name, text in calls
        )
    if form is LLAMA:
        return "; ".join(f'{{"name": "{name}", "parameters": {text}}}' for name, text in calls)
    if form is MISTRAL_LIST:
        return "[TOOL_CALLS][" + ", ".join(f'{{"name": "{name}", "arguments": {text}}}' for name, text in calls) + "]"
    return "".join(f"[TOOL_CALLS]{name}[ARGS]{text}" for name, text in calls)


@pytest.fixture(params=[HERMES, LLAMA, MISTRAL_LIST, MISTRAL_ARGS], ids=["hermes", "llama", "list", "args"])
def form(request):
    return request.param


@pytest.fixture(params=TOKENIZERS)
def allows(request, form):
    tokenizer = TOKENIZERS[request.param]
    guides = guides_for(tokenizer)

    def allows(script, tools=TOOLS, schema=None, **choice):
        grammar = call_grammar(form, tokenizer, tools, ToolChoice(**choice), schema)
        return accepts(tokenizer, guides.start(Constraint(grammar=grammar)), script)

    return allows


def parse(form, text, size, **options):
    parser, content, calls = CallParser(form, TOOLS, **options), "", []
    pieces = [piece for at in range(0, len(text), size) for piece in parser.push(text[at : at + size])]
    for kind, piece in [*pieces, *parser.flush()]:
        if kind == "text":
            content += piece
        elif kind == "call":
            calls.append((piece, ""))
        else:
            calls[-1] = (calls[-1][0], calls[-1][1] + piece)
    return content, calls


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_calls_are_parsed_however_they_arrive(form, size):
    calls = [("get_weather", TRICKY), ("get", "{}"), ("get_weather", '{"city": {"a": {}}}')]
    assert parse(form, write(form, *calls), size) == ("", calls)
    if form.marker:
        assert parse(form, "Let me look.\n\n" + write(form, *calls), size) == ("Let me look.", calls)


@pytest.mark.parametrize("text", ["Sunny. \n", '{"name": "Ada", "age": 3}', "a <tool_ b [TOOL", '{"name": "get'])
def test_text_that_is_no_call_is_kept_whole(form, text):
    assert parse(form, text, 1) == (text, [])


def test_marker_inside_a_json_answer_is_no_call():
    text = '{"tag": "<tool_call>"}'
    assert parse(HERMES, text, 1, only_at_start=True) == (text, [])


def test_auto_allows_text_or_well_formed_calls(form, allows):
    assert allows("Sunny <b> [1] {2}.")
    assert allows('{"name": "Ada"}')
    assert allows(write(form, ("get_weather", TRICKY), ("get", "{}")))
    assert allows(write(form, ("get_weather", '{"town": 1}')))
    assert not allows(write(form, ("get_weather", "{town}")))
    assert not allows(write(form, ("get", '{"a": 1}')))
    if form.marker:
        assert allows("Let me look.\n" + write(form, ("get", "{}")))
        assert not allows(write(form, ("absent", "{}")))


def test_required_and_strict_bind_the_arguments(form, allows):
    for options in ({"mode": "required"}, {"tools": [Tool("get_weather", "", CITY, strict=True)]}):
        assert allows(write(form, ("get_weather", TRICKY)), **options)
        assert not allows(write(form, ("get_weather", '{"city": 1}')), **options)
        assert not allows(write(form, ("get_weather", '{"city": "a", "b": 1}')), **options)
    assert not allows("Sunny.", mode="required")


def test_parallel_calls_can_be_forbidden(form, allows):
    assert allows(write(form, ("get", "{}")), parallel=False)
    assert not allows(write(form, ("get", "{}"), ("get", "{}")), parallel=False)


def test_none_allows_only_text(form, allows):
    assert allows("Sunny.", mode="none")
    assert not allows(write(form, ("get", "{}")), mode="none")


def test_schema_binds_the_answer_that_is_no_call(form, allows):
    assert allows('{"city": "a"}', schema=CITY)
    assert allows(write(form, ("get", "{}")), schema=CITY)
    assert not allows("Sunny.", schema=CITY)
    assert allows('{"name": "get", "age": 3}', schema={"type": "object"})
    assert allows(write(form, ("get", "{}")), schema={"properties": {"name": {"type": "integer"}}})


def test_llama_may_lead_with_its_tag_or_a_type():
    tokenizer, call = TOKENIZERS["special"], '{"type": "function", "name": "get", "parameters": {}}'
    constraint = Constraint(grammar=call_grammar(LLAMA, tokenizer, TOOLS, ToolChoice(), None))
    assert accepts(tokenizer, guides_for(tokenizer).start(constraint), "<|python_tag|>" + call)
    assert parse(LLAMA, call, 1) == ("", [("get", "{}")])


CALLS = (ToolCall.of("call_1", "get_weather", '{"city": "Oslo"}'), ToolCall.of("call_2", "get", ""))
HISTORY = [
    Message("user", (Text("Weather?"),)),
    Message("assistant", tool_calls=CALLS),
    Message("tool", (Text("Snow."),), tool_call_id="call_1"),
    Message("tool", (Text("Noon."),), tool_call_id="call_2"),
]


@pytest.mark.parametrize(
    ("source", "expected", "native"),
    [
        (templates.QWEN, HERMES, True),
        (templates.LLAMA, LLAMA, True),
        (templates.MISTRAL_LIST, MISTRAL_LIST, True),
        (templates.MISTRAL_ARGS, MISTRAL_ARGS, True),
        (templates.QWEN.replace("{{ call.function | tojson }}", "<function={{ call.function.name }}>"), HERMES, False),
        (CHAT_TEMPLATE, HERMES, False),
        (templates.NO_SYSTEM, HERMES, False),
    ],
    ids=["qwen", "llama", "list", "args", "unknown format", "no tools", "no system"],
)
def test_format_comes_from_the_template_and_nothing_is_dropped(source, expected, native):
    prompter = Prompter(ChatTemplate(source, {}), TOKENIZERS["plain"])
    assert (prompter.dialect.calls, prompter.dialect.native_tools) == (expected, native)
    text = prompter.render(Chat(messages=HISTORY, tools=TOOLS))
    for part in ("Gets the time.", "Gets the weather.", "Weather?", '{"city": "Oslo"}', "Snow.", "Noon."):
        assert text.count(part) == 1


@pytest.mark.parametrize("arguments", [("a b",), ('a"',), ("",), ("a", "", {"type": "string"})])
def test_tool_that_could_not_be_called_is_refused(arguments):
    with pytest.raises(RequestError, match="tool"):
        Tool(*arguments)


def test_fitting_keeps_the_callers_text_apart_from_its_own_markup():
    fitted = fit(HISTORY, TOOLS, detect_dialect(ChatTemplate(templates.NO_SYSTEM, {})))
    callers = "".join(part.text for message in fitted for part in message.content if isinstance(part, Text))
    assert all(text in callers for text in ("Gets the time.", "Weather?", "Oslo", "Snow.", "Noon."))
    assert "<tool" not in callers
    assert "<tool_response>" in fitted[-1].text


def test_the_prompt_says_whether_reasoning_is_open():
    assert detect_dialect(ChatTemplate("no markers", {})).reasoning_after("<think>") is None
    dialect = detect_dialect(ChatTemplate("</think>", {}))
    assert dialect.reasoning_after("assistant\n<think>\n\n</think>\n\n") is None
    assert dialect.reasoning_after("assistant\n<think>\n").opened
    assert not dialect.reasoning_after("user: <think> assistant\n").opened
