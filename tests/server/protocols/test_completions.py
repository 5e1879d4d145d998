import json

import numpy as np
import pytest

from support.checkpoints import write_tiny_checkpoint
from support.serving import serve_process

PATH = "/v1/completions"
END = 2
GREEDY = {"temperature": 0, "ignore_eos": True}


def choice(server, **body):
    return server.post(PATH, **body)["choices"][0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_form_of_prompt_gives_the_same_answers(tiny):
    texts = ["the cat", "é 🫠"]
    ids = [tiny.post("/tokenize", content=text)["tokens"] for text in texts]

    def answers(prompt):
        reply = tiny.openai.completions.create(model="any", prompt=prompt, n=2, seed=3, extra_body={"ignore_eos": True})
        assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
        assert reply.usage.completion_tokens == 16 * len(reply.choices)
        return [choice.text for choice in reply.choices]

    assert answers(texts) == answers(ids) == answers(texts[0]) + answers(ids[1])


def test_stream_joins_to_the_plain_reply(tiny):
    body = {"prompt": "<|im_start|>é 🫠", "max_tokens": 60, "seed": 1, "echo": True, "logprobs": 2, "ignore_eos": True}
    whole = tiny.post(PATH, **body)
    *chunks, last = tiny.events(PATH, **body, stream_options={"include_usage": True})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole["choices"][0]["text"]
    for column, values in whole["choices"][0]["logprobs"].items():
        assert [value for chunk in chunks for value in chunk["choices"][0]["logprobs"][column]] == values
    assert (last["choices"], last["usage"]) == ([], whole["usage"])


def test_echo_scores_the_prompt_as_generation_did(tiny):
    generated = choice(tiny, prompt=[50, 60], max_tokens=20, logprobs=1, regex="[0-9]+", **GREEDY)
    ids = [50, 60, *tiny.post("/tokenize", content=generated["text"])["tokens"]]
    scored = choice(tiny, prompt=ids, max_tokens=0, echo=True, logprobs=1)
    table = scored["logprobs"]
    assert table["token_logprobs"][0] is table["top_logprobs"][0] is None
    assert table["token_logprobs"][2:] == generated["logprobs"]["token_logprobs"]
    assert table["top_logprobs"][2:] == generated["logprobs"]["top_logprobs"]
    assert scored["text"] == "".join(table["tokens"])
    assert table["text_offset"] == list(range(22))
    assert generated["logprobs"]["text_offset"] == list(range(2, 22))


def test_harness_can_drop_the_last_row_even_when_the_model_stops(tiny):
    prompts = [[50, 60, 70], [50, 60, 70, 80]]
    reply = tiny.post(PATH, prompt=prompts, max_tokens=1, echo=True, logprobs=1, temperature=0, logit_bias={END: 100})
    for prompt, answer in zip(prompts, reply["choices"], strict=True):
        assert answer["finish_reason"] == "stop"
        assert len(answer["logprobs"]["token_logprobs"]) == len(prompt) + 1
        assert "<|im_end|>" not in answer["text"]


def test_top_logprobs_keep_partial_characters_apart(tiny):
    for top in choice(tiny, prompt="a", logprobs=20, **GREEDY)["logprobs"]["top_logprobs"]:
        assert len(top) == 20
        assert np.exp(list(top.values())).sum() <= 1


def test_forced_lone_byte_is_a_replacement_character_in_valid_json(tiny):
    body = {"prompt": "a", "max_tokens": 2, "logit_bias": {3 + 0x80: 100}}
    assert choice(tiny, **body)["text"] == "\ufffd\ufffd"
    assert "".join(chunk["choices"][0]["text"] for chunk in tiny.events(PATH, **body)) == "\ufffd\ufffd"


def test_prompts_at_the_edge_of_the_context(tiny):
    reply = tiny.post(PATH, prompt=[50] * 1023, **GREEDY)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (1, "length")
    for length in (1024, 1025):
        error = tiny.http.post(PATH, json={"prompt": [50] * length}).json()["error"]
        assert (error["code"], error["n_prompt_tokens"], error["n_ctx"]) == ("context_length_exceeded", length, 1024)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [5, "a"]}, "prompt must be"),
        ({"prompt": [[5], [301]]}, "301"),
        ({"prompt": [-1], "echo": True}, "-1"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
    ],
)
def test_bad_request_is_named(tiny, body, named):
    response = tiny.http.post(PATH, json={"prompt": "a"} | body)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_sampling_defaults_come_from_the_checkpoint(tmp_path):
    source = write_tiny_checkpoint(tmp_path / "source")
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": END, "do_sample": True, "top_k": 1}))
    with serve_process(tmp_path, source) as server:
        greedy = choice(server, prompt="a", **GREEDY)["text"]
        assert choice(server, prompt="a", seed=1, ignore_eos=True)["text"] == greedy
        assert choice(server, prompt="a", seed=1, ignore_eos=True, top_k=0)["text"] != greedy
