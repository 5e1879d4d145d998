import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from precast.runtime.errors import GenerationError

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": "clock", "description": "Tells the time.", "parameters": None, "strict": None}]
CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def create(server, input="Hello", **options):
    return server.openai.responses.create(model="gpt-4o", input=input, **options)


def test_events_are_complete_in_order_and_add_up_to_the_response(scripted):
    scripted.model.script = f"<think>Hm.</think>Wait 🫠\n{CALL}"
    body = {"input": "Hello", "tools": TOOLS, "top_logprobs": 1}
    events = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_python, scripted.events(PATH, **body)))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    item, part = ("output_item.added", "output_item.done"), ("content_part.added", "content_part.done")
    assert [event.type.removeprefix("response.") for event in events if not event.type.endswith(".delta")] == [
        *("created", "in_progress"),
        *(item[0], part[0], "reasoning_text.done", part[1], item[1]),
        *(item[0], part[0], "output_text.done", part[1], item[1]),
        *(item[0], "function_call_arguments.done", item[1]),
        "completed",
    ]
    for response in (events[-1].response, Response.model_validate(scripted.post(PATH, **body))):
        reasoning, message, call = response.output
        assert (reasoning.content[0].text, message.content[0].text, call.arguments) == ("Hm.", "Wait 🫠", "{}")
        assert message.content[0].logprobs[0].token == "W"
        assert response.usage.output_tokens_details.reasoning_tokens == 5
    deltas = [event for event in events if event.type.endswith(".delta")]
    joined = ["".join(e.delta for e in deltas if e.item_id == item.id) for item in events[-1].response.output]
    assert joined == ["Hm.", "Wait 🫠", "{}"]


def test_output_can_be_sent_back_as_input(scripted):
    scripted.model.script = f"<think>Hm.</think>Wait.{CALL}"
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    history.append({"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Time?"}]})
    first = create(scripted, history, tools=TOOLS)
    history += [*first.output, {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Noon."}]
    options = {"input": history, "tools": TOOLS, "instructions": "Be brief."}
    second = create(scripted, **options)
    for part in ("Be brief.", "assistant\nYes?", f"<think>Hm.</think>Wait.{CALL}", "tool\nNoon."):
        assert part in scripted.model.prompt
    assert scripted.openai.responses.input_tokens.count(**options).input_tokens == second.usage.input_tokens


def test_output_that_is_cut_off_is_incomplete(scripted):
    *_, last = create(scripted, max_output_tokens=2, stream=True)
    assert last.type == "response.incomplete"
    for response in (last.response, create(scripted, max_output_tokens=2)):
        assert response.status == response.output[0].status == "incomplete"
        assert (response.incomplete_details.reason, response.output_text) == ("max_output_tokens", "Hi")


def test_failure_within_a_stream_is_raised_by_the_client(scripted):
    scripted.model.then = GenerationError("Non-finite logits.")
    with pytest.raises(openai.APIError, match="Non-finite"):
        list(create(scripted, stream=True))
    assert [event["type"] for event in scripted.events(PATH, input="a")[-2:]] == ["error", "response.failed"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "stored"}}, "prompt"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": "function_call", "name": "a"}]}, r"input\[0\]"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [{"type": "fuction", "name": "a"}]}, "fuction"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [{}]}]}, r"tools\[0\].tools\[0\]"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, options, named):
    with pytest.raises(openai.BadRequestError, match=named):
        create(scripted, **options)
