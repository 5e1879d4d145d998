from datetime import datetime

import pytest

from precast.runtime.chat.messages import read_message
from precast.runtime.chat.prompts import Chat, Prompter
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.errors import PrecastError, RequestError
from support.checkpoints import CHAT_TEMPLATE
from support.vocabularies import sentencepiece


def read(*messages):
    return [read_message(message) for message in messages]


MESSAGES = read(
    {"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}
)

# The results are those of transformers 5.27.
RENDERED = {
    "{% for m in messages %}{% if loop.index == 3 %}{% break %}{% endif %}{{ m.content }}{% endfor %}": "<é>b",
    "{% for m in messages %}{% if m.role == 'user' %}{% continue %}{% endif %}{{ m.content }}{% endfor %}": "b",
    "{{ messages[0] | tojson }}": '{"role": "user", "content": "<é>"}',
    "{{ messages[1] | tojson(indent=1, sort_keys=true) }}": '{\n "content": "b",\n "role": "assistant"\n}',
    "  {% if true %}\n  a\n  {% endif %}\nb\n": "  a\nb",
    "{% for m in messages %}{% generation %}{{ loop.index }}{% endgeneration %}{% endfor %}": "123",
    "{{ tools }} {{ documents }} {{ add_generation_prompt }} {{ bos_token }}{{ missing }}": "None None True <s>",
}


@pytest.mark.parametrize("source", RENDERED)
def test_renders_as_transformers_does(source):
    assert ChatTemplate(source, {"bos_token": "<s>"}).render(MESSAGES) == RENDERED[source]


def test_strftime_now_gives_the_date():
    before, text = datetime.now(), ChatTemplate("{{ strftime_now('%d %b %Y') }}", {}).render(MESSAGES)
    assert text in {f"{before:%d %b %Y}", f"{datetime.now():%d %b %Y}"}


def test_raised_exception_is_a_request_error_with_its_message():
    with pytest.raises(RequestError, match="No third turn"):
        ChatTemplate("{{ raise_exception('No third turn') }}", {}).render(MESSAGES)


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ 1 // 0 }}"])
def test_template_that_misbehaves_fails_only_its_request(source):
    with pytest.raises(RequestError):
        ChatTemplate(source, {}).render(MESSAGES)


def test_syntax_error_names_its_line():
    with pytest.raises(PrecastError, match="line 2"):
        ChatTemplate("a\n{% if %}", {})


def test_bos_from_the_template_is_the_only_one():
    template = ChatTemplate("{{ bos_token }}{{ messages[0].content }}", {"bos_token": "<s>"})
    ids = Prompter(template, sentencepiece()).encode(Chat(messages=MESSAGES))
    assert ids[0] == 1
    assert ids.count(1) == 1


def test_text_parts_give_the_prompt_of_the_plain_string():
    template = ChatTemplate(CHAT_TEMPLATE, {})
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert template.render(read({"role": "user", "content": parts[:1]})) == template.render(
        read({"role": "user", "content": "one"})
    )
    assert "one\ntwo" in template.render(read({"role": "user", "content": parts}))


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([], "at least one"),
        (["hello"], "role"),
        ([{"role": "assistant", "tool_calls": ["get"]}], "tool_calls"),
        ([{"role": "user", "content": 5}], "string or a list"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
    ],
)
def test_bad_messages_are_named(messages, problem):
    with pytest.raises(RequestError, match=problem):
        Prompter(ChatTemplate(CHAT_TEMPLATE, {}), sentencepiece()).render(Chat(messages=read(*messages)))


def test_last_message_can_be_continued():
    messages = read({"role": "assistant", "content": "It is "})
    assert ChatTemplate(CHAT_TEMPLATE, {}).render(messages, continue_final_message=True).endswith("assistant\nIt is ")
    trimming = ChatTemplate("{{ messages[0].content | trim }}</s>", {})
    assert trimming.render(messages, continue_final_message=True) == "It is"


def test_a_messages_other_fields_and_roles_reach_the_template():
    template = ChatTemplate("{% for m in messages %}{{ m.role }} {{ m.title }} {{ m.thinking }};{% endfor %}", {})
    messages = read({"role": "document", "title": "A"}, {"role": "assistant", "reasoning_content": "B"})
    assert template.render(messages) == "document A ;assistant  B;"
