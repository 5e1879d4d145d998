"""Python and the three protocols are translations onto one layer, so one conversation gives one prompt and answer."""

from precast.runtime import Model


def test_python_and_every_protocol_read_two_system_messages_and_a_call_alike(tiny, tiny_bundle):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": "sky"}'}}
    opening = [{"role": "system", "content": "Be brief."}, {"role": "system", "content": "Be kind."}]
    opening.append({"role": "user", "content": [{"type": "text", "text": "Rain?"}, {"type": "text", "text": "Now?"}]})
    messages = [*opening, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Grey."}]
    items = [
        {"type": "function_call", "call_id": "1", **call["function"]},
        {"type": "function_call_output", "call_id": "1", "output": "Grey."},
    ]
    turns = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {"at": "sky"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Grey."}]},
    ]
    prompt = (
        "<|im_start|>system\nBe brief.\n\nBe kind.<|im_end|>\n<|im_start|>user\nRain?\nNow?<|im_end|>\n"
        '<|im_start|>assistant\n<tool_call>\n{"name": "look", "arguments": {"at": "sky"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nGrey.\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    options = {"seed": 1, "ignore_eos": True}
    with Model(tiny_bundle(), threads=1) as model:
        assert model.encode(messages) == model.encode(prompt)
        text = model.chat(messages, max_tokens=20, **options).content
    assert tiny.post("/apply-template", messages=messages)["prompt"] == prompt
    chat = tiny.post("/v1/chat/completions", messages=messages, max_tokens=20, **options)
    response = tiny.post("/v1/responses", input=opening + items, max_output_tokens=20, **options)
    message = tiny.post("/v1/messages", messages=opening + turns, max_tokens=20, **options)
    assert chat["choices"][0]["message"]["content"] == text
    assert response["output"][0]["content"][0]["text"] == text
    assert message["content"][0]["text"] == text
