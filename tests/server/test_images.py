"""Images through each protocol's own client."""

import base64
import io

import numpy as np
import openai
import pytest
from PIL import Image

from precast.runtime import Model
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.options import read_chat
from precast.runtime.settings import EngineSettings
from precast.server import limits
from precast.server.loading import ModelSpec
from support.seeing import FIRST_ADDED, file_of, picture
from support.serving import serve_process

DATA = base64.b64encode(file_of(picture(1, 50, 30))).decode()
URL = f"data:image/png;base64,{DATA}"
TEXT, CALL = {"type": "text", "text": "What is this?"}, {"name": "look", "arguments": "{}"}
OPENAI = {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}
RESPONSES = {"type": "input_image", "image_url": URL}
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}


@pytest.fixture(scope="module")
def server(seeing_bundle, tmp_path_factory):
    with serve_process(tmp_path_factory.mktemp("seeing"), seeing_bundle("smolvlm"), "--threads=1") as clients:
        yield clients
        assert "Traceback" not in clients.log.read_text()


def chat(server, messages, **options):
    reply = server.openai.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=16, **options)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def responses(server, items):
    reply = server.openai.responses.create(model="m", input=items, temperature=0, max_output_tokens=16)
    return reply.output_text, reply.usage.input_tokens


def messages(server, turns):
    reply = server.anthropic.messages.create(model="m", messages=turns, max_tokens=16, extra_body={"temperature": 0})
    return reply.content[0].text, server.anthropic.messages.count_tokens(model="m", messages=turns).input_tokens


def user(*parts):
    return {"role": "user", "content": list(parts)}


def test_every_protocol_gives_pythons_answer(server, seeing_bundle):
    with Model(seeing_bundle("smolvlm"), threads=1) as model:
        expected = model.chat(
            [user({"type": "image", "image": picture(1, 50, 30)}, TEXT)], temperature=0, max_tokens=16
        )
    assert expected.prompt_tokens > 45
    options, question = {"temperature": 0, "num_predict": 16}, {"role": "user", "content": TEXT["text"]}
    chatted = server.ollama.chat("m", [question | {"images": [DATA]}], options=options)
    generated = server.ollama.generate("m", TEXT["text"], images=[DATA], options=options)
    assert {
        (chatted.message.content, chatted.prompt_eval_count),
        (generated.response, generated.prompt_eval_count),
        chat(server, [user(OPENAI, TEXT)]),
        responses(server, [user(RESPONSES, TEXT | {"type": "input_text"})]),
        messages(server, [user(ANTHROPIC, TEXT)]),
    } == {(expected.content, expected.prompt_tokens)}
    assert "vision" in server.http.get("/v1/models").json()["data"][0]["abilities"]


def test_max_image_tokens_scales_an_image_down_in_the_server_as_in_python(server, seeing_bundle):
    bundle, asked = Bundle.open(seeing_bundle("smolvlm")), [user(OPENAI, TEXT)]
    with Model(bundle.path, threads=1, max_image_tokens=9) as model:
        ids = model.encode(asked)
    spec = ModelSpec(path=bundle.path, settings=EngineSettings(max_image_tokens=9))
    served = spec.served(bundle, Tokenizer(bundle.tokenizer_json), 1024)
    assert served.prompter.encode(read_chat(asked, {})) == ids
    assert ids.count(FIRST_ADDED) == 9 < server.post("/tokenize", messages=asked)["tokens"].count(FIRST_ADDED)


def test_every_protocol_shows_an_image_in_a_tools_result(server):
    asked = {"role": "user", "content": "Look."}
    called = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]}
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    output = {"type": "function_call_output", "call_id": "1", "output": [RESPONSES]}
    ((_, tokens),) = {
        chat(server, [asked, called, {"role": "tool", "tool_call_id": "1", "content": [OPENAI]}]),
        responses(server, [asked, {"type": "function_call", "call_id": "1", **CALL}, output]),
        messages(server, [asked, used, user({"type": "tool_result", "tool_use_id": "1", "content": [ANTHROPIC]})]),
    }
    assert tokens > 45 + chat(server, [asked, called, {"role": "tool", "tool_call_id": "1", "content": ""}])[1]


def test_a_url_a_path_and_a_damaged_file_get_a_400(server, tmp_path):
    picture(1, 9, 9).save(path := tmp_path / "a.png")
    for url in (f"{server.url}/a.png", str(path), path.as_uri()):
        for part in ({"type": "image_url", "image_url": {"url": url}}, {"type": "image", "path": url}):
            with pytest.raises(openai.BadRequestError, match="fetches no URL, and reads no path"):
                chat(server, [user(part)])
    assert "/a.png" not in server.log.read_text().replace("fetches no URL", "")
    with pytest.raises(openai.BadRequestError, match="The image is damaged"):
        chat(server, [user({"type": "image_url", "image_url": {"url": URL[:1002]}})])


def test_the_body_has_room_for_a_phones_photo_and_no_more_for_text(server):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3024, 4032, 3), np.uint8))
    noise.save(buffer := io.BytesIO(), "JPEG", quality=90)
    assert len(buffer.getvalue()) > limits.BODY_BYTES
    url = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    assert chat(server, [user({"type": "image_url", "image_url": {"url": url}})])[1] > 45
    with pytest.raises(openai.APIStatusError, match="Without its images, the body is past the limit"):
        chat(server, [user(OPENAI, {"type": "text", "text": "a " * (limits.BODY_BYTES // 2)})])
