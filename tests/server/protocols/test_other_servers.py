import json
import re

import pytest

from support.serving import HELLO

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODIES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": -1},
}
FLAG = {"type": "boolean"}


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"n_predict": 2, "max_tokens": 9}, {"max_tokens": 2}),
        ({"n_predict": -1, "max_tokens": 9}, {"max_tokens": 9}),
        ({"max_tokens": -1}, {"max_tokens": None}),
        ({"min_tokens": 2}, {"min_tokens": 2}),
        ({"options": {"num_predict": 2, "seed": 5, "num_ctx": 9}}, {"max_tokens": 2, "seed": 5}),
        ({"options": {"num_predict": -2, "seed": 5}, "seed": 6}, {"max_tokens": None, "seed": 6}),
        ({"verbosity": "low", "format": "", "seed": 1}, {"constraint": None}),
    ],
)
def test_another_servers_name_reaches_the_engine_on_every_route(scripted, path, fields, expected):
    scripted.post(path, **BODIES[path] | fields)
    assert {name: getattr(scripted.model.requests[-1], name) for name in expected} == expected


def test_names_of_sampling_thinking_and_counts(scripted):
    reply = scripted.post(CHAT, messages=HELLO, n_cmpl=2, n_probs=3, think=False, options={"top_k": 7, "stop": ["."]})
    assert [choice["message"]["content"] for choice in reply["choices"]] == ["Hi", "Hi"]
    assert len(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 3
    assert scripted.model.requests[-1].sampling.top_k == 7 and scripted.model.prompt.rstrip().endswith("</think>")


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_json": FLAG}, "true|false"),
        ({"guided_json": json.dumps(FLAG)}, "true|false"),
        ({"format": FLAG}, "true|false"),
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"guided_grammar": 'root ::= "a" | "b"'}, "a|b"),
        ({"guided_choice": ["a/b (c)*\n\\é<"]}, re.escape("a/b (c)*\n\\é<")),
        ({"structured_outputs": {"choice": ["yes", "no"], "json": None}}, "yes|no"),
        ({"structured_outputs": {"json_object": True}}, r"\{.*"),
        ({"format": "json"}, r"\{.*"),
    ],
)
def test_constraints_bind_random_weights(tiny, fields, pattern):
    reply = tiny.post(COMPLETIONS, prompt="a", max_tokens=20, seed=1, **fields)
    assert re.fullmatch(pattern, reply["choices"][0]["text"].strip(" "), re.DOTALL)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": "fast"}, "options"),
        ({"format": "yaml"}, "format"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": '{"a":' * 100 + "1" + "}" * 100}, "nested"),
        ({"guided_regex": "a", "guided_json": FLAG}, "guided_regex"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"functions": [{"name": "a"}]}, "Use tools"),
        ({"suffix": "a"}, "Use /v1/completions"),
    ],
)
def test_refusal_names_the_field_or_its_equivalent(scripted, fields, named):
    response = scripted.http.post(CHAT, json={"messages": HELLO, **fields})
    assert response.status_code == 400 and named in response.json()["error"]["message"]


def test_prompt_logprobs_are_those_of_echo_and_leave_the_answers_own_alone(tiny):
    ids = tiny.post("/tokenize", messages=HELLO)["tokens"]
    echoed = tiny.post(COMPLETIONS, prompt=ids, max_tokens=0, echo=True, logprobs=0)["choices"][0]["logprobs"]
    chat = tiny.post(CHAT, messages=HELLO, max_tokens=1, ignore_eos=True, prompt_logprobs=2, logprobs=True)
    (choice,) = tiny.post(COMPLETIONS, prompt=ids, max_tokens=1, prompt_logprobs=2)["choices"]
    first, *rows = chat["prompt_logprobs"]
    assert choice["prompt_logprobs"] == [first, *rows] and first is None
    assert [row[str(token)]["logprob"] for token, row in zip(ids[1:], rows, strict=True)] == echoed["token_logprobs"][
        1:
    ]
    assert all({entry["rank"] for entry in row.values()} - {None} == {1, 2} for row in rows)
    assert choice["logprobs"] is None and chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"] == []


def test_stop_token_ids_end_the_answer(tiny):
    reply = tiny.post(CHAT, messages=HELLO, max_tokens=9, min_tokens=2, stop_token_ids=[70], logit_bias={70: 100})
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 3)


def test_tokenizer_info_has_what_lm_eval_reads(tiny):
    info = tiny.http.get("/tokenizer_info").json()
    assert tiny.post("/tokenize", prompt=info["eos_token"], add_special_tokens=False)["tokens"] == [2]
    assert "messages" in info["chat_template"]
    assert "".join(tiny.post("/tokenize", prompt="a b", return_token_strs=True)["token_strs"]) == "a b"
