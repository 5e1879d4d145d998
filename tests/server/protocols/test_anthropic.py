import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from precast.runtime.errors import GenerationError
from support.serving import HELLO

PATH = "/v1/messages"
CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}, **CACHED}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>'
REQUEST = {"model": "claude", "max_tokens": 200, "messages": HELLO}
THINKING = {"type": "enabled", "budget_tokens": 100}


def both_ways(server, **options):
    with server.anthropic.messages.stream(**REQUEST | options) as stream:
        streamed = stream.get_final_message()
    return streamed, server.anthropic.messages.create(**REQUEST | options)


def test_replies_have_every_field_that_the_client_requires(scripted):
    scripted.model.script = f"<think>Hm.</think>Wait.{CALL}"
    body = REQUEST | {"tools": TOOLS, "thinking": THINKING}
    Message.model_validate(scripted.post(PATH, **body))
    events = list(map(pydantic.TypeAdapter(RawMessageStreamEvent).validate_python, scripted.events(PATH, **body)))
    assert [event.type for event in events if event.type != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 3,
        "message_delta",
        "message_stop",
    ]


def test_thinking_text_and_tool_use_go_round(scripted):
    scripted.model.script = f"<think>Hm.</think>Wait.{CALL}"
    for reply in both_ways(scripted, tools=TOOLS, thinking=THINKING):
        thought, text, use = reply.content
        assert (thought.thinking, text.text, use.name, use.input) == ("Hm.", "Wait.", "weather", {"city": "Tromsø"})
        assert reply.stop_reason == "tool_use"
    assert scripted.model.requests[-1].constraint.reasoning.budget == 100

    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "Snow."}], **CACHED}
    options = {
        "model": "claude",
        "system": [{"type": "text", "text": "Be brief.", **CACHED}],
        "tools": TOOLS,
        "messages": [
            *HELLO,
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
        ],
    }
    usage = scripted.anthropic.beta.messages.create(max_tokens=5, **options).usage
    for part in ("system\nBe brief.", f"<think>Hm.</think>Wait.{CALL}", "tool\nSnow.", "user\nAnd?"):
        assert part in scripted.model.prompt
    counted = scripted.anthropic.messages.count_tokens(**options).input_tokens
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (counted - 2, 2)


def test_there_is_no_thinking_unless_it_is_asked_for(scripted):
    scripted.anthropic.messages.create(**REQUEST)
    assert scripted.model.prompt.endswith("<think></think>")


@pytest.mark.parametrize(
    ("script", "options", "text", "reason", "sequence"),
    [
        ("Hi.", {}, "Hi.", "end_turn", None),
        ("", {}, "", "end_turn", None),
        ("one, two", {"stop_sequences": ["x", ", t"]}, "one", "stop_sequence", ", t"),
        ("Hi.", {"max_tokens": 2}, "Hi", "max_tokens", None),
    ],
)
def test_stop_reasons(scripted, script, options, text, reason, sequence):
    scripted.model.script = script
    for reply in both_ways(scripted, **options):
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (text, reason, sequence)


def test_tool_use_that_is_cut_off_still_has_an_object(scripted):
    scripted.model.script = CALL
    reply = scripted.anthropic.messages.create(**REQUEST | {"max_tokens": 40}, tools=TOOLS)
    assert (reply.stop_reason, reply.content[0].input) == ("max_tokens", {})


def test_last_assistant_turn_is_continued(scripted):
    both_ways(scripted, messages=[*HELLO, {"role": "assistant", "content": "Well,"}])
    assert scripted.model.prompt.endswith("assistant\nWell,")


def test_failure_within_a_stream_is_raised_by_the_client(scripted):
    scripted.model.then = GenerationError("Non-finite logits.")
    with pytest.raises(anthropic.APIStatusError, match="Non-finite"):
        list(scripted.anthropic.messages.create(**REQUEST, stream=True))


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "at least one"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ({"messages": [{"role": "user", "content": "1" * 5000}]}, "4096"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_errors_have_this_protocols_shape(scripted, body, named):
    response = scripted.http.post(PATH, json=REQUEST | body)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert named in response.json()["error"]["message"]
