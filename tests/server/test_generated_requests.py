"""Requests made by changing valid ones at random never fail the server."""

import copy
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from precast.server.protocols import anthropic, chat, completions, ollama, responses
from support.serving import parse_events

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 1}}, "required": ["a"]}
TEXT = {"type": "text", "text": "a"}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
CHAT = {
    "messages": [
        {"role": "user", "content": [TEXT]},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "b"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "max_tokens": 3,
    "logprobs": True,
}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"text": "r"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "b"},
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "max_output_tokens": 3,
}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}, TEXT]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "max_tokens": 3,
}
OLLAMA = {"options": {"stop": ["b"], "repeat_penalty": 1.1}, "num_predict": 3, "keep_alive": -1, "think": False}
OLLAMA_CHAT = {
    "messages": [
        {"role": "user", "content": "a", "images": []},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
        {"role": "tool", "tool_name": "f", "content": "b"},
    ],
    "tools": CHAT["tools"],
}
VALID = {
    "/api/chat": (OLLAMA | OLLAMA_CHAT, ollama.ChatBody),
    "/api/generate": (OLLAMA | {"prompt": "a", "context": [5], "format": SCHEMA}, ollama.GenerateBody),
    "/v1/chat/completions": (CHAT, chat.Body),
    "/apply-template": (CHAT, chat.Body),
    "/v1/completions": (
        {"prompt": ["a", [5]], "max_tokens": 3, "echo": True, "logprobs": 1, "stop": ["b"], "logit_bias": {"5": 1}},
        completions.Body,
    ),
    "/v1/responses": (RESPONSES, responses.Body),
    "/v1/responses/input_tokens": (RESPONSES, responses.Body),
    "/v1/messages": (MESSAGES, anthropic.Body),
    "/v1/messages/count_tokens": (MESSAGES, anthropic.Body),
    "/tokenize": ({"content": "a", "with_pieces": True}, completions.Body),
    "/detokenize": ({"tokens": [5, 200]}, completions.Body),
}

EDGES = [0, 1, -1, 2, 0.5, 1e-320, 1e308, 2**31, 2**63, 2**64, -(10**400), "", "\0", "\ud800", float("nan"), [], {}]
WORDS = ["user", "assistant", "system", "tool", "none", "auto", "required", "object", "<|im_end|>", 'root ::= "a"', "["]
scalars = st.none() | st.booleans() | st.sampled_from(EDGES + WORDS) | st.text(max_size=5) | st.integers(-3, 30)
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.sampled_from(["type", "$ref", "5"]), scalars)
seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@st.composite
def bodies(draw, path):
    valid, shape = VALID[path]
    body = json.loads(json.dumps(valid)) | {"stream": draw(st.booleans())}
    for _ in range(draw(st.integers(0, 3))):
        fields = st.tuples(st.just(body), st.sampled_from(shape.__struct_fields__))
        present = list(places(body))
        parent, key = draw(fields | st.integers(0, len(present) - 1).map(present.__getitem__))
        parent[key] = copy.deepcopy(draw(values))
    # An answer may otherwise run to the end of the context, which only takes time.
    for name in ("max_tokens", "max_output_tokens", "max_completion_tokens", "num_predict"):
        if name in body and (body[name] is None or (type(body[name]) is int and body[name] > 30)):
            body[name] = 3
    # The server is shared, and its model would be unloaded.
    if type(body.get("keep_alive")) in (int, float):
        body["keep_alive"] = -1
    return json.dumps(body).encode()


def check(server, path, content):
    response = server.http.post(path, content=content)
    if response.status_code != 200:
        assert response.status_code == 400, response.text
        error = response.json()["error"]
        assert (error if path.startswith("/api/") else error["message"]).strip()
    elif "ndjson" in response.headers["content-type"]:
        assert json.loads(response.content.splitlines()[-1])["done"], response.text
    elif "event-stream" in response.headers["content-type"]:
        assert not any("error" in event for event in parse_events(response.text)), response.text
    else:
        assert response.json()
    return response.status_code


@pytest.mark.parametrize("path", VALID)
def test_changed_requests_are_answered_or_refused(tiny, path):
    statuses = set()

    @settings(seeded, max_examples=150)
    @given(bodies(path))
    def send(content):
        statuses.add(check(tiny, path, content))

    send()
    assert statuses == {200, 400}
    assert tiny.http.get("/health").status_code == 200


@seeded
@given(st.sampled_from(list(VALID)), st.data())
def test_damaged_bytes_are_answered_or_refused(tiny, path, data):
    content = json.dumps(VALID[path][0]).encode()
    at = data.draw(st.integers(0, len(content)))
    check(tiny, path, content[:at] + data.draw(st.binary(max_size=3)) + content[at + data.draw(st.integers(0, 3)) :])


@pytest.mark.parametrize(
    ("constraint", "status"),
    [
        (
            {
                "json_schema": {
                    "$defs": {at: {"$ref": f"#/$defs/{at + 1}"} for at in range(12_000)},
                    "$ref": "#/$defs/0",
                }
            },
            400,
        ),
        ({"grammar": "start: r0\n" + "".join(f"r{at}: ((((r{at + 1}))))\n" for at in range(5000)) + 'r5000: "a"'}, 200),
        ({"grammar": 'start: "a" start'}, 400),
        ({"json_schema": {"$ref": "#"}}, 400),
    ],
    ids=["chain of references", "chain of rules", "endless rule", "endless schema"],
)
def test_deep_and_endless_grammars_are_answered_or_refused(tiny, constraint, status):
    assert check(tiny, "/v1/completions", json.dumps({"prompt": "a", **constraint})) == status
