"""Requests as other languages' JSON writers spell them give the engine what Python's spelling does."""

import json

import pytest

from support.serving import HELLO

CHAT = "/v1/chat/completions"


def tool(parameters):
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}


def used(arguments):
    call = {"type": "tool_use", "id": "1", "name": "f", "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "b"}
    return {"messages": [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]}


@pytest.mark.parametrize(
    ("path", "spelled", "meant"),
    [
        (
            CHAT,
            {"max_tokens": 100.0, "n": 2.0, "seed": 1e18, "top_k": 4e1},
            {"max_tokens": 100, "n": 2, "seed": 10**18, "top_k": 40},
        ),
        ("/v1/completions", {"prompt": [[5.0, 6.0], "a"], "logprobs": 1.0}, {"prompt": [[5, 6], "a"], "logprobs": 1}),
        (CHAT, {"logit_bias": [], "chat_template_kwargs": [], "stream_options": [], "reasoning": []}, {}),
        (CHAT, {"stop": {}, "tools": {}, "functions": {}, "messages": [HELLO[0] | {"tool_calls": {}}]}, {}),
        (CHAT, tool([]), tool({})),
        (
            CHAT,
            tool({"type": "object", "properties": [], "required": {}}),
            tool({"type": "object", "properties": {}, "required": []}),
        ),
        (
            CHAT,
            tool(
                {"properties": {"enum": {"maxLength": 1e1, "enum": None, "default": None}, "b": []}, "required": None}
            ),
            tool({"properties": {"enum": {"maxLength": 10, "default": None}, "b": {}}}),
        ),
        (
            "/v1/completions",
            {"json_schema": {"anyOf": [{"items": [], "minItems": 2.0}, {"const": []}]}, "max_tokens": 0},
            {"json_schema": {"anyOf": [{"items": {}, "minItems": 2}, {"const": []}]}, "max_tokens": 0},
        ),
        ("/v1/messages", used([]), used({})),
        (
            "/v1/messages",
            {"thinking": {"type": "enabled", "budget_tokens": 1e3}},
            {"thinking": {"type": "enabled", "budget_tokens": 1000}},
        ),
        (
            "/v1/responses",
            {"metadata": [], "include": {}, "text": {"format": None}, "max_output_tokens": 9.0},
            {"max_output_tokens": 9},
        ),
    ],
)
def test_value_is_read_as_meant(scripted, path, spelled, meant):
    usual = {"/v1/completions": {"prompt": "a"}, "/v1/responses": {"input": "a"}}.get(
        path, {"messages": HELLO, "max_tokens": 9}
    )
    scripted.model.script = "[1,2]"
    requests = []
    for fields in (spelled, meant):
        scripted.model.requests.clear()
        scripted.post(path, **{"seed": 1} | usual | fields)
        requests.append(repr(scripted.model.requests))
    assert requests[0] == requests[1] != "[]"


@pytest.mark.parametrize(
    "fields", [{"max_tokens": 1.5}, {"n": 1e9}, {"logit_bias": [1]}, {"messages": [{"role": None}]}]
)
def test_what_has_no_such_meaning_is_still_refused(scripted, fields):
    response = scripted.http.post(CHAT, content=json.dumps({"messages": HELLO} | fields))
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith(*fields)
