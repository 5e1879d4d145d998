"""The fields of other servers: each is renamed to ours where we have the thing, and refused where we do not."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from precast.runtime.errors import RequestError
from precast.server import limits
from precast.server.protocols.spellings import check_nesting

UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI
    "audio": (),
    "background": (False,),
    "conversation": (),
    "function_call": ("none",),
    "functions": (),
    "modalities": (["text"],),
    "moderation": (),
    "previous_response_id": (),
    "web_search_options": (),
    # Anthropic
    "compaction": (),
    "container": (),
    "mcp_servers": (),
    "resumption": (),
    "thread": (),
    # llama-server
    "adaptive_target": (-1,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "lora": (),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "samplers": (),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "top_n_sigma": (0, -1),
    # vLLM and others
    "allowed_token_ids": (),
    "bad_words": (),
    "chat_template": (),
    "documents": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": (),
    "prompt_embeds": (),
    "skip_special_tokens": (True,),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    # precast's own, on a route that does not take them
    "add_special_tokens": (),
    "best_of": (1,),
    "context_management": (),
    "continue_final_message": (False,),
    "echo": (False,),
    "logprobs": (False,),
    "n": (1,),
    "prompt": (),
    "prompt_logprobs": (),
    "reasoning_budget": (),
    "reasoning_effort": (),
    "response_format": (),
    "stop": (),
    "stop_sequences": (),
    "suffix": ("",),
    "system": (),
    "thinking": (),
    "tools": (),
}
"""Fields that would change the answer, each with the values at which it would not. A route's own are exempt."""

_EQUIVALENTS = {
    "add_special_tokens": "/v1/completions",
    "allowed_token_ids": "regex or logit_bias",
    "bad_words": "logit_bias",
    "best_of": "n",
    "chat_template": "the server's flag --chat-template",
    "conversation": "the whole conversation as input",
    "echo": "/v1/completions",
    "function_call": "tool_choice",
    "functions": "tools",
    "logprobs": "/v1/chat/completions",
    "lora": "model, with a name that the server's flag --adapter gave",
    "n": "/v1/chat/completions",
    "n_indent": "/infill",
    "n_probs": "logprobs on /v1/completions",
    "previous_response_id": "the whole conversation as input",
    "prompt": "/v1/completions",
    "prompt_logprobs": "/v1/completions",
    "reasoning_effort": "reasoning_budget",
    "response_format": "json_schema",
    "stop": "/v1/chat/completions",
    "stop_sequences": "stop on /v1/chat/completions",
    "suffix": "/v1/completions",
    "system": "a message with the role system",
    "thinking": "reasoning_budget",
    "tools": "/v1/chat/completions",
}
_SYNONYMS = (
    ("n_predict", "max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens", "num_predict"),
    ("n", "n_cmpl"),
    ("stop", "stop_sequences"),
    ("reasoning_budget", "reasoning_budget_tokens", "thinking_token_budget"),
)
"""The names of one thing. Of several in one body the first counts."""
_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "grammar": "grammar", "choice": "guided_choice"}
"""vLLM's kinds of constraint, and the field for each."""
_OLLAMA_OPTIONS = (
    *("num_predict", "stop", "seed", "temperature", "top_k", "top_p", "min_p", "typical_p", "tfs_z", "mirostat"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"),
)
"""The rest say how to load the model."""


def rename(body: dict[str, Any], own: Collection[str]) -> None:
    """Rewrite a body in the names of a route's `own` fields."""
    options = _object(body, "options")
    body |= {name: options[name] for name in _OLLAMA_OPTIONS if options.get(name) is not None and name not in body}
    # Ollama's "until the context is full".
    if body.get("num_predict") == -2:
        body["num_predict"] = -1
    for names in _SYNONYMS:
        given = [body.pop(name) for name in names if name in body]
        if given:
            target = next((name for name in names if name in own), names[0])
            # Clients send -1, or an empty list, for what they leave unset.
            body[target] = next((value for value in given if value not in (-1, [], {})), given[0])
    if isinstance(body.get("stop_sequences"), str):
        body["stop_sequences"] = [body["stop_sequences"]]
    if body.get("n_probs") and "logprobs" in own:
        count = body.pop("n_probs")
        body |= {"logprobs": True, "top_logprobs": count} if "top_logprobs" in own else {"logprobs": count}
    _rename_thinking(body)
    _rename_constraint(body)


def refuse(body: Mapping[str, Any], own: Collection[str], unsupported: Mapping[str, tuple[Any, ...]]) -> None:
    for name in sorted(unsupported.keys() & body.keys() - set(own)):
        # An empty object is Lua's empty list, but for the one field that it turns on.
        empty: tuple[Any, ...] = ([],) if name == "web_search_options" else ([], {})
        if body[name] not in (*empty, *unsupported[name]):
            remedy = f"Use {_EQUIVALENTS[name]}." if name in _EQUIVALENTS else "Leave it out."
            raise RequestError(f"The field {name!r} is not supported on this route. {remedy}", name)


def _rename_thinking(body: dict[str, Any]) -> None:
    switch = body.get("think", body.get("enable_thinking"))
    if isinstance(switch, bool):
        body["chat_template_kwargs"] = {"enable_thinking": switch, **_object(body, "chat_template_kwargs")}
    elif switch is not None:
        body.setdefault("reasoning_effort", switch)


def _rename_constraint(body: dict[str, Any]) -> None:
    structured = _object(body, "structured_outputs")
    for name in ("structural_tag", "disable_additional_properties"):
        if structured.get(name):
            field = f"structured_outputs.{name}"
            raise RequestError(f"The field {field!r} is not supported. Use a JSON schema or a grammar.", field)
    given = [(f"guided_{kind}", kind, body.pop(f"guided_{kind}", None)) for kind in _CONSTRAINTS]
    given += [(f"structured_outputs.{kind}", kind, structured.get(kind)) for kind in _CONSTRAINTS]
    given += [("structured_outputs.json_object", "json", {"type": "object"} if structured.get("json_object") else None)]
    given += [("format", "json", {"type": "object"} if body.get("format") == "json" else body.get("format") or None)]
    for field, kind, value in given:
        if value is None:
            continue
        if any(body.get(name) not in (None, "") for name in _CONSTRAINTS.values()):
            raise RequestError(f"{field} cannot be combined with another schema, regex, grammar or choice.", field)
        body[_CONSTRAINTS[kind]] = _schema(value, field) if kind == "json" else value


def _schema(value: Any, field: str) -> Any:
    """vLLM takes a schema as JSON text too."""
    if not isinstance(value, str):
        return value
    limits.check_size(f"The length of {field}", len(value), limits.GRAMMAR_BYTES, field)
    try:
        schema = msgspec.json.decode(value, type=dict)
    except (msgspec.DecodeError, RecursionError):
        raise RequestError(f"{field} must be a JSON schema.", field) from None
    check_nesting(schema)
    return schema


def _object(body: Mapping[str, Any], name: str) -> dict[str, Any]:
    value = body.get(name) or {}
    if not isinstance(value, dict):
        raise RequestError(f"{name} must be an object.", name)
    return value
