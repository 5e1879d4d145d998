"""The shapes that Claude Code 2.1, Codex 0.177 and openai-agents 0.28 send, with short texts in place of theirs."""

import pytest

from support import templates
from support.serving import HELLO, serve_scripted

SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"command": {"type": "string"}, "timeout": {"type": "number"}},
    "required": ["command"],
    "additionalProperties": False,
}
CALLS = {
    "QWEN": '<tool_call>\n{"name": "shell", "arguments": {"command": "ls"}}\n</tool_call>',
    "QWEN_TAGS": "<tool_call>\n<function=shell>\n<parameter=command>\nls\n</parameter>\n</function>\n</tool_call>",
}
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
INSTRUCTIONS = "Work with care. " * 20


@pytest.fixture(scope="module", params=CALLS)
def server(request):
    with serve_scripted(getattr(templates, request.param)) as clients:
        clients.call = CALLS[request.param]
        yield clients


def turn(server, path, body, says):
    """Return the events of a turn, and its prompt."""
    opened = server.post("/apply-template", messages=HELLO)["prompt"].rstrip().endswith("<think>")
    server.model.script = f"{'' if opened else '<think>'}Hm.</think>{says}"
    return server.events(path, **body), server.model.prompt


def text(kind, words, **more):
    return {"type": kind, "text": words, **more}


def claude_code(history, nonce):
    return {
        "model": "local",
        "messages": [
            {"role": "user", "content": [text("text", "<system-reminder>A.</system-reminder>"), text("text", "List.")]},
            {"role": "system", "content": "# Environment"},
            *history,
        ],
        "system": [
            text("text", f"x-anthropic-billing-header: cc_version=2.1.358.{nonce}; cc_entrypoint=sdk-cli;"),
            text("text", INSTRUCTIONS, **EPHEMERAL),
        ],
        "tools": [{"name": "shell", "description": "Runs a command.", "input_schema": SCHEMA}],
        "metadata": {"user_id": "{}"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }


def codex(history):
    function = {"type": "function", "name": "shell", "description": "Runs.", "strict": False, "parameters": SCHEMA}
    turns = [("developer", INSTRUCTIONS), ("developer", "Skills."), ("user", "<cwd>/</cwd>"), ("user", "List.")]
    return {
        "model": "local",
        "input": [
            {"type": "message", "id": "m", "role": role, "content": [text("input_text", words)]}
            for role, words in turns
        ]
        + history,
        "tools": [
            function,
            {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [function]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "session",
        "text": {"verbosity": "low"},
        "client_metadata": {"turn_id": str(len(history))},
    }


def test_claude_code_finishes_a_turn_and_keeps_its_prefix(server):
    events, first = turn(server, "/v1/messages?beta=true", claude_code([], 673), server.call)
    assert events[-2]["delta"]["stop_reason"] == "tool_use"
    use = {"type": "tool_use", "id": "toolu_1", "name": "shell", "input": {"command": "ls"}}
    result = {"tool_use_id": "toolu_1", "type": "tool_result", "content": "a.txt", "is_error": False, **EPHEMERAL}
    history = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}, use]},
        {"role": "user", "content": [result]},
    ]
    events, second = turn(server, "/v1/messages?beta=true", claude_code(history, 12), "Done.")
    assert events[-2]["delta"]["stop_reason"] == "end_turn"
    assert second.startswith(first[: first.index("# Environment")]) and server.call in second and "a.txt" in second


def test_codex_finishes_a_turn_and_keeps_its_prefix(server):
    events, first = turn(server, "/v1/responses", codex([]), server.call)
    reasoning, call = events[-1]["response"]["output"]
    result = {"type": "function_call_output", "id": "fco_1", "call_id": call["call_id"], "output": "a.txt"}
    events, second = turn(
        server, "/v1/responses", codex([reasoning | {"encrypted_content": None}, call, result]), "Done."
    )
    assert events[-1]["response"]["output"][-1]["content"][0]["text"] == "Done."
    assert second.startswith(first[: first.index("List.")]) and server.call in second and "a.txt" in second


def test_nothing_in_an_old_turn_blocks_a_conversation(scripted):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Otters float."}}
    content = [image, {"type": "tool_reference", "tool_name": "finder"}]
    result = {"type": "tool_result", "tool_use_id": "a", "status": "failed", "content": content}
    messages = [
        {"role": "user", "content": [document, image]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        {"role": "user", "content": [result]},
    ]
    edits = [{"type": "clear_thinking_20251015", "keep": {"type": "all"}}]
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    scripted.post("/v1/messages", messages=messages, max_tokens=9, tools=tools, context_management={"edits": edits})
    assert all(words in scripted.model.prompt for words in ("Otters float.", "Error: [Left out", "finder"))
    assert "web_search" not in scripted.model.prompt

    picture = [{"type": "input_image", "image_url": "data:,"}]
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    scripted.post(
        "/v1/responses", input=[*HELLO, call, {"type": "function_call_output", "call_id": "a", "output": picture}]
    )
    assert "Left out" in scripted.model.prompt
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Ponder."}, text("text", "Yes.")]}
    scripted.post("/v1/chat/completions", messages=[*HELLO, thought, *HELLO])
    assert "<think>Ponder." in scripted.model.prompt


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("as_tool", [False, True])
def test_look_ahead_is_let_go_unless_strict_and_then_is_named(tiny, as_tool, strict):
    schema = {"type": "object", "properties": {"email": {"type": "string", "pattern": r"^(?!\.)\w+@\w+$"}}}
    if as_tool:
        fields = {"tools": [{"name": "invite", "parameters": schema, "strict": strict}], "tool_choice": "required"}
    else:
        fields = {"text": {"format": {"type": "json_schema", "schema": schema, "strict": strict}}}
    response = tiny.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1, **fields})
    assert response.status_code == (400 if strict else 200), response.text
    assert not strict or ("email" in response.text and ("invite" in response.text) == as_tool)
