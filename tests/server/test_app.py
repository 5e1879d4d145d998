import re
from pathlib import Path

import anthropic
import openai
import pytest

from precast.server import app
from precast.server.protocols import anthropic as messages
from precast.server.protocols import chat, completions, infill, other_servers, responses, tokens
from support.serving import HELLO, wait_until


def test_both_clients_list_and_retrieve_the_model(scripted):
    for client, missing in ((scripted.openai, openai.NotFoundError), (scripted.anthropic, anthropic.NotFoundError)):
        (listed,) = client.models.list()
        type(listed).model_validate(listed.to_dict(mode="json"))
        assert listed.id == client.models.retrieve("org/scripted").id == "org/scripted"
        with pytest.raises(missing, match="org/scripted"):
            client.models.retrieve("other")


def test_health_follows_the_engine(scripted):
    assert scripted.http.get("/health").json() == {"status": "ok"}
    scripted.model.healthy = False
    assert scripted.http.get("/health").status_code == 503
    assert scripted.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    assert scripted.metric("precast_healthy") == 0


def test_tokenize_and_detokenize_go_round(scripted):
    text = "<|im_start|> the é𓀀"
    ids = scripted.post("/tokenize", content=text)["tokens"]
    assert ids == scripted.post("/tokenize", prompt=text)["tokens"] == scripted.model.tokenizer.encode(text)
    assert scripted.post("/detokenize", tokens=ids)["content"] == text
    pieces = [token["piece"] for token in scripted.post("/tokenize", content=text, with_pieces=True)["tokens"]]
    assert pieces == ["<|im_start|>", " the", " ", "é", [0xF0], [0x93], [0x80], [0x80]]
    assert scripted.http.post("/detokenize", json={"tokens": [9999]}).status_code == 400


@pytest.mark.parametrize(
    ("method", "path", "status", "hint"),
    [
        ("POST", "/chat/completions", 404, "base URL with /v1"),
        ("POST", "/v1/v1/messages", 404, "leave it out"),
        ("GET", "/v1/completions", 405, "GET /v1/completions"),
        ("POST", "/v1/embeddings", 400, "no embeddings"),
        ("POST", "/v1/completions", 400, "not valid JSON"),
    ],
)
def test_wrong_call_gets_a_hint_in_json(scripted, method, path, status, hint):
    response = scripted.http.request(method, path)
    assert response.status_code == status
    assert hint in response.json()["error"]["message"]


def test_metrics_count_requests_and_their_speed(scripted):
    def counts():
        names = ["precast_time_to_first_token_seconds_count", "precast_tokens_per_second_count"]
        requests = scripted.metric("precast_http_requests_total", route="/v1/chat/completions", status="200")
        return [requests, *map(scripted.metric, names)]

    before = counts()
    scripted.post("/v1/chat/completions", messages=HELLO)
    wait_until(lambda: counts() == [count + 1 for count in before])
    scripted.http.get("/a/secret")
    assert "secret" not in scripted.http.get("/metrics").text


def test_manual_lists_every_route_and_field():
    manual = (Path(__file__).parents[2] / "docs" / "server.md").read_text()
    words = {word for span in re.findall(r"`([^`\n]+)`", manual) for word in span.split()}
    shapes = [
        messages.Body,
        chat.Body,
        completions.Body,
        responses.Body,
        infill.Body,
        tokens.TokenizeBody,
        tokens.DetokenizeBody,
    ]
    names = {
        *app._POST_ROUTES,
        *other_servers.UNSUPPORTED,
        *(name for shape in shapes for name in shape.__struct_fields__),
    }
    assert names - words == set()
