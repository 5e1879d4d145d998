import functools
import random

import pytest

from precast.runtime.chat.messages import Message, Text, Tool, ToolCall, merge_runs, read_message
from precast.runtime.chat.prompts import Chat, Prompter
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.errors import RequestError
from support import templates
from support.vocabularies import byte_level

SOURCES = {name: source for name, source in vars(templates).items() if name.isupper() and name[0] != "_"}
TOOLS = [Tool("get", "Gets the time.", {"type": "object", "properties": {"zone": {"type": "string"}}})]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@functools.cache
def prompter(name):
    return Prompter(ChatTemplate(SOURCES[name], {}), byte_level())


def render(name, *messages, tools=()):
    read = [each if isinstance(each, Message) else read_message(each) for each in messages]
    return prompter(name).render(Chat(messages=read, tools=tools))


def said(role, content):
    return {"role": role, "content": content}


def call(zone, identifier="call_1", text=""):
    return Message(
        "assistant", (Text(text),) if text else (), tool_calls=(ToolCall(identifier, "get", {"zone": zone}),)
    )


def result(text, identifier="call_1"):
    return Message("tool", (Text(text),), tool_call_id=identifier)


@pytest.mark.parametrize("name", SOURCES)
def test_no_order_of_turns_is_refused_and_no_text_is_lost(name):
    chance = random.Random(15)
    for _ in range(60):
        messages, texts = [], []
        for index in range(chance.randint(1, 7)):
            role = chance.choice(["system", "developer", "user", "user", "assistant", "assistant", "tool", "tool"])
            is_assistant = role == "assistant"
            words = [f"w{index}x{at}." for at in range(chance.choice([0, 0, 1, 2]) * is_assistant)]
            calls = tuple(ToolCall(f"call_{at}", "get", {"zone": word}) for at, word in enumerate(words))
            content = () if is_assistant and chance.random() < 0.4 else (Text(f"t{index}."),)
            thought = chance.choice([None, "Hm."]) if is_assistant else None
            identifier = f"call_{chance.randrange(3)}" if role == "tool" else None
            messages.append(Message(role, content, thought, calls, identifier))
            texts += [*words, *(part.text for part in content)]
        messages.append(Message(chance.choice(["user", "tool", "system"]), (Text("Last."),)))
        prompt = render(name, *messages, tools=TOOLS)
        assert all(prompt.count(text) == 1 for text in [*texts, "Last.", "Gets the time."]), (messages, prompt)


def test_conversation_that_the_template_shows_is_left_as_it_is():
    messages = [said("assistant", "Hi."), said("user", "A"), said("user", "B"), said("system", "C")]
    template = ChatTemplate(templates.QWEN, {})
    assert render("QWEN", *messages) == template.render(list(map(read_message, messages)))


def test_late_system_message_is_folded_so_that_the_next_prompt_extends_this_one():
    first = [said("user", "Hello"), said("system", "Be brief.")]
    prompt = render("QWEN_TAGS", *first)
    assert prompt == "<|im_start|>user\nHello\n\nBe brief.<|im_end|>\n<|im_start|>assistant\n<think>\n"
    later = render("QWEN_TAGS", *first, call("UTC"), result("Noon."), said("system", "Go."))
    assert later.startswith(prompt.removesuffix("<think>\n"))


def test_turns_that_must_alternate_are_joined_or_bridged():
    assert render("NEMO", said("user", "A"), said("user", "B")) == "[INST]A\nB[/INST]"
    assert render("NEMO", said("assistant", "Hi."), said("user", "A")) == "[INST]Go on.[/INST]Hi.</s>[INST]A[/INST]"
    prompt = render("NEMO", said("user", "A"), call("UTC"), result("Noon."), said("user", "B"))
    assert prompt.endswith("[/TOOL_RESULTS]OK.</s>[INST]B[/INST]")


def test_system_text_reaches_nemo_after_a_result():
    prompt = render("NEMO", said("system", "Be brief."), said("user", "A"), call("UTC"), result("Noon."))
    assert prompt.startswith("[INST]Be brief.\n\nA[/INST][TOOL_CALLS]")


def test_template_that_takes_one_call_gets_each_with_its_result():
    both = Message("assistant", tool_calls=(*call("East").tool_calls, *call("West", "call_2").tool_calls))
    prompt = render("LLAMA", said("user", "A"), both, result("Dusk.", "call_2"), result("Dawn."))
    assert sorted(["West", "Dusk.", "Dawn.", "East"], key=prompt.index) == ["East", "Dawn.", "West", "Dusk."]


def test_schema_that_the_template_fails_on_is_declared_as_text():
    tool = Tool("any", "Takes anything.", {"type": "object"})
    assert "Takes anything." in render("HARMONY", said("user", "A"), tools=[tool])


@pytest.mark.parametrize("shape", [lambda line: [{"text": line}, {"text": "Be brief."}], "{}\nBe brief.".format])
def test_billing_line_is_left_out(shape):
    system, user = said("system", shape("x-anthropic-billing-header: cch=1f3;")), said("user", "A")
    assert render("QWEN", system, user) == render("QWEN", said("system", "Be brief."), user)


def test_old_parts_are_read_as_text_or_noted():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    document = {"type": "document", "title": "Memo", "source": {"type": "text", "data": "Paid."}}
    reference = {"type": "tool_reference", "tool_name": "get"}
    prompt = render(
        "QWEN",
        said("user", [IMAGE, document]),
        said("assistant", [thinking, {"type": "text", "text": "Yes."}]),
        said("tool", [reference, IMAGE]),
    )
    assert all(text in prompt for text in ("Memo\nPaid.", "<think>Hm.</think>Yes.", "The tool get can be called"))
    assert prompt.count("Left out: content of type image_url") == 2


def test_image_in_the_question_is_refused_but_blocks_no_later_one():
    with pytest.raises(RequestError, match="'image_url' is not supported"):
        render("QWEN", said("user", [IMAGE]))
    assert "Again" in render(
        "QWEN", *merge_runs(map(read_message, [said("user", [IMAGE]), said("user", "Again")]), "user")
    )


@pytest.mark.parametrize("arguments", ['{"zone": "UT', "[1]", "null"])
def test_old_call_with_broken_arguments_is_shown(arguments):
    old = Message("assistant", tool_calls=(ToolCall.of("call_1", "get", arguments),))
    assert "<function=get>" in render("QWEN_TAGS", said("user", "A"), old, result("Failed."))


def test_property_that_the_template_takes_for_a_keyword_is_described():
    listing = """{% for tool in tools %}{{ tool.function.name }} {{ tool.function.description }}
{% for name, schema in tool.function.parameters.properties.items() if name not in ['type', 'description'] %}
{{ name }}: {{ schema.description }}{% endfor %}{% endfor %}"""
    source = templates.QWEN.replace("{{ tools | tojson }}", listing)
    files = {"type": "array", "description": "Files.", "items": {"properties": {"type": {"enum": ["py"]}}}}
    tool = Tool("run", "Runs.", {"properties": {"description": {"type": "string"}, "files": files}})
    shown = Prompter(ChatTemplate(source, {}), byte_level()).render(Chat(messages=[Message("user")], tools=[tool]))
    assert 'Runs.\nIt also takes: {"description": {"type": "string"}, "files.type": {"enum": ["py"]}}' in shown
    assert "It also takes" not in render("QWEN", said("user", "A"), tools=[tool])
