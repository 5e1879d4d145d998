import dataclasses
import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from precast.runtime.errors import GenerationError
from precast.runtime.request import Sampling
from support import templates
from support.serving import HELLO, serve_scripted

PATH = "/v1/chat/completions"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Looks outside.", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>'
CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def create(server, messages=HELLO, **options):
    return server.openai.chat.completions.create(model="gpt-4o", messages=messages, **options)


def test_replies_have_every_field_that_the_client_requires(scripted):
    scripted.model.script = f"<think>Hm.</think>One moment.\n{WEATHER}"
    body = {"messages": HELLO, "tools": TOOLS, "logprobs": True, "top_logprobs": 1}
    reply = ChatCompletion.model_validate(scripted.post(PATH, **body))
    chunks = scripted.events(PATH, **body, stream_options={"include_usage": True})
    *deltas, last = map(ChatCompletionChunk.model_validate, chunks)
    assert last.usage == reply.usage
    assert last.choices == []
    assert len({chunk["id"] for chunk in chunks}) == 1
    streamed = [entry for chunk in deltas if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content]
    assert streamed == reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in streamed).decode() == scripted.model.script
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.timings["cache_n"] == 2
    assert reply.timings["predicted_n"] == reply.usage.completion_tokens == len(streamed) + 1


def test_reasoning_comes_apart_from_the_answer(scripted):
    scripted.model.script = "<think>\nStop 🫠\n</think>\n\nGo. Stop here"
    reply = create(scripted, stop="Stop")
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == ("Stop 🫠", "Go. ")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 13
    deltas = [chunk["choices"][0]["delta"] for chunk in scripted.events(PATH, messages=HELLO, stop="Stop")]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Stop 🫠"
    assert "".join(delta.get("content", "") for delta in deltas) == "Go. "


@pytest.mark.parametrize(
    ("options", "reasoning", "content"),
    [
        ({"reasoning_budget": 2}, "12", "345"),
        ({"thinking_budget_tokens": 0}, None, "12345"),
        ({"reasoning_budget": -1}, "12345", ""),
    ],
)
def test_budget_closes_reasoning_that_the_template_opened(scripted, options, reasoning, content):
    scripted.model.script = "12345"
    reply = scripted.post(PATH, messages=HELLO, chat_template_kwargs={"open_thinking": True}, **options)
    message = reply["choices"][0]["message"]
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)


def test_reasoning_effort_reaches_the_template_and_the_budget(scripted):
    create(scripted, reasoning_effort="none")
    assert scripted.model.prompt.endswith("<think></think>")
    create(scripted, reasoning_effort="low")
    assert scripted.model.requests[-1].constraint.reasoning.budget == 1024


def test_schema_binds_the_answer_of_a_model_that_reasons_first(scripted):
    scripted.model.script = '<think>No JSON here.</think>\n{"city": "Oslo"}'
    message = create(scripted, response_format={"type": "json_object"}).choices[0].message
    assert (message.reasoning_content, message.content) == ("No JSON here.", '{"city": "Oslo"}')


def test_streamed_calls_have_one_id_and_a_stable_index(scripted):
    scripted.model.script = f"Looking.\n{WEATHER}\n{CLOCK}"
    chunks = [chunk.choices[0] for chunk in create(scripted, tools=TOOLS, stream=True)]
    parts = [part for chunk in chunks for part in chunk.delta.tool_calls or ()]
    assert [(part.index, part.function.name) for part in parts if part.id] == [(0, "weather"), (1, "clock")]
    joined = ["".join(part.function.arguments for part in parts if part.index == index) for index in (0, 1)]
    assert joined == ['{"city": "Tromsø"}', "{}"]
    assert len(parts) > 10
    assert "".join(chunk.delta.content or "" for chunk in chunks) == "Looking."
    assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == ["tool_calls"]


def test_reply_can_be_echoed_into_the_history(scripted):
    scripted.model.script = WEATHER
    message = create(scripted, tools=TOOLS).choices[0].message
    assert message.content is None
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": [{"type": "text", "text": "Snow."}]}
    echoed = message.model_dump() | {"parsed": None}
    echoed["tool_calls"][0] |= {"index": 0, "function": echoed["tool_calls"][0]["function"] | {"parsed_arguments": {}}}
    create(scripted, [*HELLO, echoed, result], tools=TOOLS)
    assert f"assistant\n{WEATHER}<|im_end|>\n<|im_start|>tool\nSnow." in scripted.model.prompt


def test_call_that_is_cut_off_says_so(scripted):
    scripted.model.script = WEATHER
    assert create(scripted, tools=TOOLS, max_completion_tokens=40).choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (templates.LLAMA, '{"name": "clock", "parameters": {}}'),
        (templates.MISTRAL_LIST, '[TOOL_CALLS][{"name": "clock", "arguments": {}}]'),
        (templates.MISTRAL_ARGS, "[TOOL_CALLS]clock[ARGS]{}"),
    ],
    ids=["llama", "mistral list", "mistral args"],
)
def test_calls_are_read_in_the_format_of_the_template(template, script):
    with serve_scripted(template) as server:
        server.model.script = script
        message = create(server, tools=TOOLS).choices[0].message
        assert (message.content, message.tool_calls[0].function.name) == (None, "clock")
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Noon."}
        create(server, [*HELLO, message, result], tools=TOOLS)
        assert "Noon." in server.model.prompt


def test_tool_choice_none_still_declares_the_tools(scripted):
    assert create(scripted, tools=TOOLS, tool_choice="none").choices[0].message.content == "Hi."
    assert "Looks outside." in scripted.model.prompt


def test_developer_role_parts_names_nulls_and_unknown_fields_pass(scripted):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "Hello", "name": "ada"},
    ]
    nulls = dict.fromkeys(["temperature", "stop", "n", "seed", "audio", "max_tokens", "logit_bias", "tools"])
    neutral = {"modalities": ["text"], "mirostat": 0, "stop_token_ids": []}
    reply = scripted.post(PATH, messages=messages, user="u", store=True, novelty={"a": 1}, **nulls, **neutral)
    assert reply["model"] == "org/scripted"
    expected = "<|im_start|>system\nBe brief.\n\nBe kind.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"  # fmt: skip  # noqa: E501
    assert scripted.model.prompt == scripted.post("/apply-template", messages=messages)["prompt"] == expected


def test_every_sampling_field_reaches_the_engine_over_the_models_defaults(scripted):
    create(scripted, top_p=0.5)
    assert scripted.model.requests[-1].sampling == Sampling(temperature=0.6, top_k=20, top_p=0.5)
    chosen = {field.name: 0.25 if field.type is float else 3 for field in dataclasses.fields(Sampling)}
    chosen |= {"dry_base": 2.5, "dry_sequence_breakers": ("a",), "logit_bias": {7: -1.5}}
    scripted.post(PATH, messages=HELLO, **chosen, cache_salt="tenant", ignore_eos=True)
    request = scripted.model.requests[-1]
    assert (request.sampling, request.cache_salt, request.ignore_eos) == (Sampling(**chosen), "tenant", True)


def test_unseeded_request_gets_one_seed_for_all_its_choices(scripted):
    reply = create(scripted, n=3)
    create(scripted)
    *together, apart = scripted.model.requests
    assert [(request.seed, request.choice) for request in together] == [(together[0].seed, at) for at in range(3)]
    assert apart.seed != together[0].seed
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(apart.prompt), 12)


def test_stop_string_ends_the_work_of_every_choice(scripted):
    scripted.model.script, scripted.model.then = "one, two", "repeat"
    assert [choice.message.content for choice in create(scripted, n=4, stop=[", t"]).choices] == ["one"] * 4


def test_failure_has_a_status_before_the_stream_and_is_an_event_within_it(scripted):
    scripted.model.script, scripted.model.then = "", GenerationError("Non-finite logits.")
    with pytest.raises(openai.InternalServerError, match="Non-finite"):
        create(scripted, stream=True, n=2)
    scripted.model.script = "Hi"
    stream = create(scripted, stream=True)
    with pytest.raises(openai.APIError, match="Non-finite"):
        list(stream)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
UNIQUE = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": IMAGE}, "image_url"),
        ({"temperature": -5}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"mirostat": 2}, "mirostat"),
        ({"functions": [{"name": "a"}]}, "functions"),
        ({"echo": True}, "echo"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "/v1/responses"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "absent"}}}, "absent"),
        ({"tools": TOOLS, "regex": "a"}, "cannot be combined"),
        ({"response_format": UNIQUE}, "uniqueItems"),
        ({"response_format": {"type": "json_schema"}}, "needs a"),
        ({"response_format": UNIQUE, "regex": "a"}, "only one"),
        ({"regex": "(a"}, "regex"),
        ({"grammar": "root ::= absent"}, "absent"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_request_is_a_400_that_names_the_cause(scripted, body, named, stream):
    response = scripted.http.post(PATH, json={"messages": HELLO, "stream": stream} | body)
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert named in response.json()["error"]["message"]


def test_template_that_raises_gives_its_message():
    template = "{{ raise_exception('Send a document.') }}"
    with serve_scripted(template) as server, pytest.raises(openai.BadRequestError, match="Send a document"):
        create(server)


def test_model_with_no_template_says_what_to_do():
    with serve_scripted(None) as server:
        with pytest.raises(openai.BadRequestError, match="--chat-template"):
            create(server)
        assert server.post("/v1/completions", prompt="a")["choices"][0]["text"] == "Hi."


def test_body_with_a_byte_order_mark_is_read(scripted):
    response = scripted.http.post(PATH, content=json.dumps({"messages": HELLO}).encode("utf-8-sig"))
    assert response.status_code == 200
