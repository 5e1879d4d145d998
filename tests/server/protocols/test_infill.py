import pytest

from support.serving import serve_scripted
from support.vocabularies import byte_level

TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
PROMPT = "<|fim_prefix|>def f():\n  <|fim_suffix|>\nf()<|fim_middle|>"
LLAMA_VIM = {
    "id_slot": 0,
    "input_prefix": "def f():\n",
    "input_suffix": "\nf()",
    "input_extra": [{"text": "import os\n", "time": [1, 2], "filename": "b.py"}],
    "prompt": "  ",
    "n_predict": 128,
    "stop": [],
    "n_indent": 2,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 250,
    "response_fields": ["content", "timings/prompt_n", "truncated", "tokens_cached"],
}


@pytest.fixture(scope="module")
def coder():
    with serve_scripted(None, tokenizer=byte_level(plain=TOKENS)) as clients:
        clients.model.script = "a\n  b\nc"
        yield clients


def test_suffix_on_completions(coder):
    reply = coder.post("/v1/completions", prompt="def f():\n  ", suffix="\nf()")
    assert (reply["choices"][0]["text"], coder.model.prompt) == ("a\n  b\nc", PROMPT)
    assert coder.model.tokenizer.encode("<|file_sep|>")[0] in coder.model.requests[-1].stop_token_ids


def test_an_editors_request_stops_where_the_indentation_does(coder):
    reply = coder.post("/infill", **LLAMA_VIM)
    assert list(reply) == LLAMA_VIM["response_fields"]
    assert (reply["content"], reply["truncated"]) == ("a\n  b\n", False)
    assert coder.model.prompt.endswith(PROMPT) and "<|file_sep|>b.py\nimport os\n" in coder.model.prompt


def test_stream_adds_up_and_says_why_it_ended(coder):
    *parts, last = coder.events(
        "/infill", input_prefix="", input_suffix="", stop=["c"], input_extra=[{"text": "x" * 5000}]
    )
    assert "".join(part["content"] for part in parts) == "a\n  b\n" and not any(part["stop"] for part in parts)
    assert [last[name] for name in ("stop", "stop_type", "stopping_word", "truncated")] == [True, "word", "c", True]


@pytest.mark.parametrize("fields", [{"prompt": [1]}, {"prompt": "a", "echo": True}])
def test_suffix_is_refused_where_it_means_nothing(coder, fields):
    assert coder.http.post("/v1/completions", json={"suffix": "a", **fields}).json()["error"]["param"] == "suffix"


def test_model_without_the_tokens_is_refused_by_name(scripted):
    response = scripted.http.post("/infill", json=LLAMA_VIM)
    assert response.status_code == 400 and "org/scripted has no fill-in-the-middle tokens" in response.text
