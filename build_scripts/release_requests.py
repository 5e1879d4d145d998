"""The requests whose replies record_release.py records: between them, every route and every field.

Biases and grammars force each answer, so that no reply depends on how the kernels round. `exact` names the fields of
a reply whose values are held too, and not only their types.
"""

_A = {"logit_bias": {str(3 + ord("a")): 100}}
_SAMPLING = _A | {
    "model": "any",
    "stream": False,
    "seed": 5,
    "ignore_eos": True,
    "cache_salt": "tenant",
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.01,
    "typical_p": 0.95,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "repeat_penalty": 1.1,
    "dry_multiplier": 0.01,
    "dry_base": 1.5,
    "dry_allowed_length": 3,
    "dry_penalty_last_n": 64,
    "dry_sequence_breakers": ["\n"],
    "xtc_probability": 0.2,
    "xtc_threshold": 0.2,
}
_THINKING = _A | {"chat_template_kwargs": {"open_thinking": True}, "regex": "Yes"}
_HELLO = [{"role": "user", "content": "Hello"}]
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"const": "Rome"}},
    "required": ["city"],
    "additionalProperties": False,
}
_FUNCTION = {"name": "weather", "description": "Looks up.", "parameters": _SCHEMA, "strict": True}
_NO_SPACES = {"logit_bias": {str(3 + byte): -100 for byte in b" \t\r\n"}, "temperature": 0}
_CALL = {"name": "weather", "arguments": '{"city": "Rome"}'}

_CHAT_HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"id": "1", "function": _CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "Sun."},
]
_RESPONSES_HISTORY = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
    {"type": "function_call", "call_id": "1", **_CALL},
    {"type": "function_call_output", "call_id": "1", "output": "Sun."},
]
_MESSAGES_HISTORY = [
    {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": ""},
            {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Rome"}},
        ],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Sun."}]},
]

_GENERATING = {
    "/v1/chat/completions": {
        "sampling": _SAMPLING
        | {"messages": _HELLO, "max_completion_tokens": 3, "n": 2, "stop": ["never"], "logprobs": True}
        | {"top_logprobs": 2, "add_generation_prompt": True, "continue_final_message": False},
        "reasoning": _THINKING
        | {"messages": _HELLO, "max_tokens": 60, "reasoning_effort": "low", "reasoning": {"effort": "low"}}
        | {"reasoning_budget": 3, "stream_options": {"include_usage": True}},
        "tools": _NO_SPACES
        | {"messages": _CHAT_HISTORY, "tools": [{"type": "function", "function": _FUNCTION}]}
        | {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"},
        "schema": _NO_SPACES
        | {"messages": _HELLO, "reasoning_effort": "none"}
        | {"response_format": {"type": "json_schema", "json_schema": {"name": "seven", "schema": {"const": 7}}}},
    },
    "/v1/completions": {
        "sampling": _SAMPLING
        | {"prompt": ["xyz", [70, 71]], "max_tokens": 3, "n": 2, "best_of": 2, "stop": "never", "echo": True}
        | {"logprobs": 2, "add_special_tokens": False, "response_format": {"type": "text"}},
        "grammar": {"prompt": "xyz", "grammar": 'root ::= "Yes"', "stream_options": {"include_usage": True}},
        "schema": {"prompt": [70, 71], "json_schema": {"const": 7}},
    },
    "/v1/responses": {
        "sampling": _SAMPLING
        | {"input": "Hello", "instructions": "Be brief.", "max_output_tokens": 3, "top_logprobs": 2}
        | {"include": ["message.output_text.logprobs"], "metadata": {"run": "1"}, "truncation": "auto"}
        | {"text": {"format": {"type": "text"}, "verbosity": "medium"}},
        "reasoning": _THINKING | {"input": "Hello", "reasoning": {"effort": "low"}, "thinking_budget_tokens": 3},
        "tools": _NO_SPACES
        | {"input": _RESPONSES_HISTORY, "tools": [{"type": "function", **_FUNCTION}], "reasoning": {"effort": "none"}}
        | {"tool_choice": {"type": "function", "name": "weather"}, "parallel_tool_calls": False},
    },
    "/v1/messages": {
        "sampling": _SAMPLING
        | {"messages": _HELLO, "system": "Be brief.", "max_tokens": 3, "output_config": {"effort": "low"}}
        | {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
        "reasoning": _THINKING
        | {"messages": _HELLO, "max_tokens": 60, "thinking": {"type": "enabled", "budget_tokens": 3}},
        "tools": _NO_SPACES
        | {"messages": _MESSAGES_HISTORY, "max_tokens": 200, "tool_choice": {"type": "tool", "name": "weather"}}
        | {"tools": [{"name": "weather", "input_schema": _SCHEMA, "strict": True}]},
        "schema": _NO_SPACES
        | {"messages": _HELLO, "max_tokens": 60, "output_format": {"type": "json_schema", "schema": {"const": 7}}},
        "stop": _A | {"messages": _HELLO, "max_tokens": 9, "stop_sequences": ["aaa"]},
    },
}


def _post(path, body, *exact, bundle="dense"):
    return {"bundle": bundle, "path": path, "body": body, "exact": exact}


def _generating():
    for path, bodies in _GENERATING.items():
        for kind, body in bodies.items():
            name = f"{path.split('/')[2]}-{kind}"
            # Elsewhere `content` is a list, and a reasoning item's `text` is not forced.
            exact = ["content"] * (name in ("chat-reasoning", "chat-schema")) + ["text"] * (kind != "reasoning")
            yield name, _post(path, body, *exact, "name", "stop_sequence")
            if kind != "schema":
                yield f"{name}-streamed", _post(path, body | {"stream": True}, "name")


_TOO_LONG = [{"role": "user", "content": "x" * 2000}]
_ENCODER = "encoder.precast"
_PAGES = {"page": "/", "health": "/health", "models": "/v1/models", "metrics": "/metrics"}

REQUESTS = {
    **dict(_generating()),
    "responses-count": _post("/v1/responses/input_tokens", {"input": "Hello"}, "input_tokens"),
    "messages-count": _post("/v1/messages/count_tokens", {"messages": _HELLO}, "input_tokens"),
    "template": _post("/apply-template", {"messages": _HELLO}, "prompt"),
    "tokenize": _post("/tokenize", {"content": "xé", "add_special": True, "with_pieces": True}, "piece", "id"),
    "tokenize-prompt": _post("/tokenize", {"prompt": "xyz", "add_special_tokens": False}, "tokens", "count"),
    "detokenize": _post("/detokenize", {"tokens": [1, 70, 71]}, "content", "prompt"),
    "chat-invalid": _post("/v1/chat/completions", {"messages": _HELLO, "temperature": -1}),
    "chat-too-long": _post("/v1/chat/completions", {"messages": _TOO_LONG}, "n_ctx"),
    "messages-too-long": _post("/v1/messages", {"messages": _TOO_LONG, "max_tokens": 1}, "n_ctx"),
    **{name: {"bundle": "dense", "path": path} for name, path in _PAGES.items()},
    "model": {"bundle": "dense", "path": "/v1/models/checkpoint"},
    "embeddings": _post("/v1/embeddings", {"input": ["fox", "b"], "dimensions": 36}, "total_tokens", bundle=_ENCODER),
    "embeddings-base64": _post("/v1/embeddings", {"input": "fox", "encoding_format": "base64"}, bundle=_ENCODER),
    "encoder-tokenize": _post("/tokenize", {"content": "fox", "add_special": True}, "tokens", bundle=_ENCODER),
    "encoder-models": {"bundle": _ENCODER, "path": "/v1/models"},
}
