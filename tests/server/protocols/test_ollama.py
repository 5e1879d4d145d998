"""Ollama's routes, through its own client. Those about several models are in `test_several_models.py`."""

import json
import re

import ollama
import pydantic
import pytest

from precast.runtime.errors import GenerationError
from precast.server.http import endpoint
from support import templates
from support.serving import HELLO, serve_scripted
from support.vocabularies import byte_level

MODEL = "llama3.2:3b"
CALL = '<tool_call>\n{"name": "%s", "arguments": {"city": "Tromsø"}}\n</tool_call>'


def weather(city: str, days: int | str | None = None):
    """Tell the weather."""


def clock(city: str):
    """Tell the time."""


def test_stream_is_the_whole_reply_a_token_at_a_time(scripted):
    scripted.model.script = "<think>Hm.</think>Snø."
    whole = scripted.ollama.chat(MODEL, HELLO, think=True, logprobs=True, top_logprobs=2)
    *chunks, last = scripted.ollama.chat(MODEL, HELLO, think=True, logprobs=True, top_logprobs=2, stream=True)
    assert (whole.model, whole.message.thinking, whole.message.content) == (MODEL, "Hm.", "Snø.")
    assert "".join(chunk.message.thinking or "" for chunk in chunks) == "Hm."
    assert [chunk.message.content for chunk in chunks if chunk.message.content] == list("Snø.")
    assert [each for chunk in chunks for each in chunk.logprobs] == whole.logprobs
    assert len(whole.logprobs[0].top_logprobs) == 2
    assert not any(chunk.done for chunk in chunks)
    for reply in (whole, last):
        assert (reply.done, reply.done_reason, reply.eval_count) == (True, "stop", 11)
        assert reply.prompt_eval_count == len(scripted.model.requests[-1].prompt)
        assert reply.total_duration > reply.eval_duration > 0


def test_stream_is_the_default_and_stays_json_through_a_silence(scripted, monkeypatch):
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_SECONDS", 0.01)
    scripted.model.delay = 0.05
    response = scripted.http.post("/api/generate", json={"prompt": "a"})
    pieces = [json.loads(line)["response"] for line in response.text.splitlines()]
    assert (response.headers["content-type"], "".join(pieces), pieces[0]) == ("application/x-ndjson", "Hi.", "")


@pytest.mark.parametrize("stream", [False, True])
def test_calls_go_round_and_results_find_their_calls_by_name(scripted, stream):
    scripted.model.script = f"{CALL % 'weather'}\n{CALL % 'clock'}"
    reply = scripted.ollama.chat(MODEL, HELLO, tools=[weather, clock], stream=stream)
    (message,) = [each.message for each in (reply if stream else [reply]) if each.message.tool_calls]
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert calls == [("weather", {"city": "Tromsø"}), ("clock", {"city": "Tromsø"})]
    assert '"type": ["integer", "string"]' in scripted.model.prompt

    results = [{"role": "tool", "tool_name": name, "content": f"From {name}."} for name in ("clock", "weather")]
    with serve_scripted(templates.HARMONY) as named:
        named.model.script = "<|channel|>final<|message|>Hi."
        named.ollama.chat(MODEL, [*HELLO, message, *results], tools=[weather, clock])
        assert re.findall(r"(?:functions\.|From )(\w+)", named.model.prompt) == ["weather"] * 2 + ["clock"] * 2


def test_call_that_is_cut_off_is_left_out(scripted):
    scripted.model.script = f"{CALL % 'weather'}\n{CALL % 'clock'}"
    reply = scripted.ollama.chat(MODEL, HELLO, tools=[weather, clock], options={"num_predict": 100})
    assert (reply.done_reason, [call.function.name for call in reply.message.tool_calls]) == ("length", ["weather"])


def test_options_reach_the_engine(scripted):
    scripted.model.script = "One. Two."
    options = ollama.Options(temperature=0, seed=7, repeat_penalty=1.1, stop=["."], num_ctx=2048, mirostat=0)
    assert scripted.ollama.chat(MODEL, HELLO, options=options).message.content == "One"
    request = scripted.model.requests[-1]
    sampling = request.sampling
    assert (request.seed, sampling.temperature, sampling.repetition_penalty, sampling.top_k) == (7, 0, 1.1, 20)
    assert sampling.repeat_last_n == 64
    scripted.ollama.chat(MODEL, HELLO, options={"repeat_penalty": 1.1, "repeat_last_n": -1})
    assert scripted.model.requests[-1].sampling.repeat_last_n == -1


def test_think_turns_reasoning_off_or_limits_it(scripted):
    scripted.ollama.generate(MODEL, "a", think=False)
    assert scripted.model.prompt.rstrip().endswith("</think>")
    scripted.ollama.chat(MODEL, HELLO, think="low")
    assert scripted.model.requests[-1].constraint.reasoning.budget == 1024


def test_format_holds_a_real_model_to_a_schema(tiny):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        guilty: bool

    reply = tiny.ollama.chat(MODEL, HELLO, format=Verdict.model_json_schema(), options={"seed": 1})
    Verdict.model_validate_json(reply.message.content)
    assert tiny.ollama.generate(MODEL, "a", format="json", options={"num_predict": 2}).response.lstrip()[0] == "{"


def test_answers_are_those_of_the_other_protocols(tiny):
    options, theirs = {"temperature": 0, "num_predict": 8}, {"model": "a", "temperature": 0, "max_tokens": 8}
    expected = tiny.openai.chat.completions.create(messages=HELLO, **theirs).choices[0].message.content
    assert tiny.ollama.chat(MODEL, HELLO, options=options).message.content == expected
    assert tiny.ollama.generate(MODEL, "Hello", options=options).response == expected
    expected = tiny.post("/v1/completions", prompt="Hello", **theirs)["choices"][0]["text"]
    assert tiny.ollama.generate(MODEL, "Hello", raw=True, options=options).response == expected


def test_last_message_of_the_assistants_is_continued(scripted):
    scripted.ollama.chat(MODEL, [*HELLO, {"role": "assistant", "content": "Well,"}])
    assert scripted.model.prompt.endswith("Well,")
    scripted.ollama.chat(MODEL, [*HELLO, {"role": "assistant", "content": ""}])
    assert scripted.model.prompt.endswith("Hello<|im_end|>\n<|im_start|>assistant\n")


def test_chat_that_outgrows_the_context_loses_its_oldest_turns(scripted):
    turns = [{"role": ("user", "assistant")[at % 2], "content": f"<{at}>" + "x" * 500} for at in range(21)]
    messages = [{"role": "system", "content": "Be brief."}, *turns]
    scripted.ollama.chat(MODEL, messages)
    assert [at for at in range(21) if f"<{at}>" in scripted.model.prompt] == [16, 17, 18, 19, 20]
    assert "Be brief." in scripted.model.prompt
    assert "too long" in scripted.http.post("/api/chat", json={"messages": messages, "truncate": False}).json()["error"]
    with pytest.raises(ollama.ResponseError, match="too long"):
        scripted.ollama.chat(MODEL, [*turns[:2], {"role": "user", "content": "x" * 5000}])


def test_context_carries_a_conversation_on(scripted):
    first = scripted.ollama.generate(MODEL, "One", system="Be brief.")
    earlier = scripted.model.prompt
    assert "Be brief." in earlier
    scripted.ollama.generate(MODEL, "Two", context=first.context)
    assert scripted.model.prompt.startswith(f"{earlier}Hi.")
    assert scripted.model.prompt.endswith("Two<|im_end|>\n<|im_start|>assistant\n")
    scripted.ollama.generate(MODEL, "Two", context=list(first.context) * 200)
    assert len(scripted.model.requests[-1].prompt) == 3072


def test_suffix_fills_in_a_middle_and_a_model_with_no_template_continues_text():
    with serve_scripted(None, tokenizer=byte_level(plain=["<PRE>", "<SUF>", "<MID>"])) as coder:
        coder.ollama.generate(MODEL, "a", "b")
        assert coder.model.prompt == "<PRE>a<SUF>b<MID>"
        coder.ollama.generate(MODEL, "a")
        assert coder.model.prompt == "a"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"template": "{{ .Prompt }}"}, "'template' is not supported"),
        ({"options": {"mirostat": 2}}, "'mirostat' is not supported"),
        ({"options": {"temperature": -1}}, "temperature must be"),
        ({"keep_alive": "soon"}, "Invalid keep_alive"),
        ({"raw": True, "system": "b"}, "system needs the chat template"),
        ({"context": [10**6]}, "There is no token 1000000"),
        ({"images": [b"a"]}, "reads only text"),
    ],
)
def test_refusals_reach_the_client_as_text(scripted, arguments, named):
    with pytest.raises(ollama.ResponseError) as caught:
        scripted.ollama.generate(MODEL, "a", **arguments)
    assert caught.value.status_code == 400
    assert named in caught.value.error


def test_failure_ends_a_stream_with_an_error(scripted):
    scripted.model.then = GenerationError("The disk is on fire.")
    stream = scripted.ollama.chat(MODEL, HELLO, stream=True)
    assert next(stream).message.content == "H"
    with pytest.raises(ollama.ResponseError, match="on fire"):
        list(stream)


def test_models_cannot_be_changed_by_a_client(scripted):
    with pytest.raises(ollama.ResponseError, match="No client can change"):
        scripted.ollama.delete(MODEL)
    assert tuple(map(int, scripted.http.get("/api/version").json()["version"].split("."))) > (0, 9)
