import json
import logging

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from precast.server.protocols.responses_tools import InputReader

PATH = "/v1/responses"
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
CRM = {
    "type": "namespace",
    "name": "crm",
    "description": "Customers.",
    "tools": [{"type": "function", "name": "find"}, PATCH],
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
USER = {"role": "user", "content": "Hello"}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def streamed(server, **body):
    return list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_python, server.events(PATH, **body)))


def test_custom_tool_gets_plain_text_and_its_history_is_shown_as_written(scripted):
    text = 'a "b"\n\\ 🫠'
    scripted.model.script = call("patch", input=text)
    events = streamed(scripted, input=[USER], tools=[PATCH])
    kinds = [event.type.removeprefix("response.") for event in events if not event.type.endswith(".delta")]
    assert kinds[2:] == ["output_item.added", "custom_tool_call_input.done", "output_item.done", "completed"]
    assert "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta") == text
    assert "start: /.+/" in scripted.model.prompt
    (item,) = events[-1].response.output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "patch", text)

    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Applied."}
    scripted.post(PATH, input=[USER, item.to_dict(), result], tools=[PATCH])
    assert scripted.model.script in scripted.model.prompt and "Applied." in scripted.model.prompt


def test_tools_of_a_namespace_come_back_under_their_own_names(scripted):
    scripted.model.script = "\n".join([call("crm__find"), call("crm__patch", input="x"), call("patch", input="y")])
    reply = scripted.post(PATH, input=[USER], tools=[CRM, PATCH])
    assert [(item.type, item.namespace, item.name) for item in Response.model_validate(reply).output] == [
        ("function_call", "crm", "find"),
        ("custom_tool_call", "crm", "patch"),
        ("custom_tool_call", None, "patch"),
    ]
    assert scripted.model.prompt.count("Customers.") == 1
    scripted.post(PATH, input=[USER, *reply["output"], USER], tools=[CRM, PATCH])
    assert all(each in scripted.model.prompt for each in (call("crm__find"), call("crm__patch", input="x")))


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "find"},
        {"type": "function", "name": "find", "namespace": "crm"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "crm"}, {"type": "mcp"}]},
    ],
)
def test_choice_reaches_into_a_namespace(scripted, choice):
    scripted.model.script = call("crm__find")
    reply = scripted.post(PATH, input="Hello", tools=[CRM, PATCH], tool_choice=choice)
    assert reply["output"][0]["name"] == "find" and choice.items() <= reply["tool_choice"].items()


def test_tools_that_the_clients_search_finds_can_be_called(scripted):
    scripted.model.script = call("tool_search", query="people")
    (item,) = streamed(scripted, input=[USER], tools=[SEARCH])[-1].response.output
    assert (item.type, item.execution, item.arguments) == ("tool_search_call", "client", {"query": "people"})
    found = {"type": "tool_search_output", "execution": "client", "call_id": item.call_id, "tools": [CRM]}
    scripted.model.script = call("crm__find")
    reply = scripted.post(PATH, input=[USER, *[item.to_dict(), found] * 2], tools=[SEARCH])
    assert reply["output"][0]["namespace"] == "crm"


def test_built_in_tool_is_left_out_and_logged_but_its_old_work_is_shown(scripted, caplog):
    caplog.set_level(logging.INFO, "precast")
    old = {"type": "file_search_call", "id": "fs_1", "status": "completed", "queries": ["otters"]}
    scripted.post(PATH, input=[USER, old, USER], tools=[{"type": "web_search"}, {"type": "a\nforged line"}])
    assert "web_search" not in scripted.model.prompt and "otters" in scripted.model.prompt
    assert "left out" in caplog.text and "web_search" in caplog.text and "forged" not in caplog.text


@given(st.text(), st.booleans(), st.integers(1, 7))
def test_input_is_the_same_wherever_its_json_is_cut(text, ascii_only, size):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=ascii_only), InputReader()
    assert "".join(reader.push(arguments[at : at + size]) for at in range(0, len(arguments), size)) == text
