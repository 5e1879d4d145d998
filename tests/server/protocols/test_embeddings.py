import base64
import json
from pathlib import Path

import huggingface_hub
import numpy as np
import openai
import pytest
import tokenizers

from support.commands import PRECAST
from support.encoders import EXPORTS, MINILM, STORE, Reference, export_bundle, stored_bundle, token_ids
from support.serving import HELLO, serve_process, wait_until

TEXTS = ["a cat", "the quick brown fox", "z" * 68]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_process(tmp_path_factory.mktemp("server"), export_bundle("xlm-roberta"), "--alias=org/tiny") as clients:
        yield clients


def vectors(server, inputs, **options):
    reply = server.openai.embeddings.create(model="any", input=inputs, **options)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data], np.float32)


def test_batch_matches_onnxruntime_and_counts_its_tokens(server):
    reply, reference = (
        server.openai.embeddings.create(model="any", input=TEXTS),
        Reference(EXPORTS / "xlm-roberta.onnx"),
    )
    expected = [reference.vector(token_ids(text)) for text in TEXTS]
    np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=3e-6)
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("org/tiny", 94, 94)
    assert server.openai.models.retrieve("org/tiny").max_model_len == 70
    assert server.metric("precast_prompt_tokens_total") >= 94


def test_every_form_of_input_and_output_gives_the_same_bits(server):
    batch = vectors(server, TEXTS * 9)
    assert batch.tobytes() == b"".join(vectors(server, text).tobytes() for text in TEXTS) * 9
    assert vectors(server, TEXTS * 9, encoding_format="float", dimensions=36).tobytes() == batch.tobytes()
    assert vectors(server, list(map(token_ids, TEXTS))).tobytes() == batch[:3].tobytes()
    ids = server.post("/tokenize", content=TEXTS[0], add_special=True)["tokens"]
    spelled = server.post("/v1/embeddings", input=ids, encoding_format="base64", dimensions=None)["data"][0]
    assert base64.b64decode(spelled["embedding"]) == batch[0].astype("<f4").tobytes()


def test_input_past_the_context_is_refused_with_both_numbers(server):
    with pytest.raises(openai.BadRequestError, match="Input 1 has 71 tokens, but the context holds 70") as raised:
        vectors(server, ["a", "z" * 69])
    assert raised.value.code == "context_length_exceeded"


def test_input_is_cut_and_its_vector_shortened_on_request(server):
    for body, kept in (
        ({"truncate": True}, 68),
        ({"truncate_prompt_tokens": -1}, 68),
        ({"truncate_prompt_tokens": 9}, 7),
    ):
        reply = server.post("/v1/embeddings", input="z" * 90, **body)
        assert reply["usage"]["prompt_tokens"] == kept + 2
        assert reply["data"][0]["embedding"] == vectors(server, "z" * kept)[0].tolist()
    (whole,), (short,) = vectors(server, "a cat"), vectors(server, "cat", dimensions=8, extra_body={"prompt": "a "})
    np.testing.assert_allclose(short, whole[:8] / np.linalg.norm(whole[:8]), atol=1e-6)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "input"),
        ({"input": []}, "empty list"),
        ({"input": [[]]}, "Input 0 is empty"),
        ({"input": ["a", 5]}, "Input 1"),
        ({"input": [2, "a", 3]}, "'a'"),
        ({"input": [{"text": "a"}]}, "input[0]"),
        ({"input": [[15, 19, 17]]}, "check_embedding_ctx_length=False"),
        ({"input": [2, 66, 3]}, "from 0 to 65"),
        ({"input": [2, 2**62, 3]}, "from 0 to 65"),
        ({"input": ["a"] * 2049}, "limit of 2,048"),
        ({"input": "a", "dimensions": 37}, "from 1 to 36"),
        ({"input": "a", "prompt_name": "query"}, "no prompt named"),
        ({"input": "a cat", "truncate_prompt_tokens": 2}, "leaves no text"),
        ({"input": "a", "truncation_side": "left"}, "truncation_side"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 71}, "truncate_prompt_tokens"),
    ],
)
def test_bad_request_names_its_fault(server, body, named):
    response = server.http.post("/v1/embeddings", json=body)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"])
def test_routes_that_generate_say_what_to_use(server, path):
    response = server.http.post(path, json={"messages": HELLO, "max_tokens": 5})
    assert response.status_code == 400
    assert "Use /v1/embeddings" in response.json()["error"]["message"]


def test_an_embedder_does_not_rerank(server):
    response = server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]})
    assert (response.status_code, "is no reranker" in response.text) == (400, True)


def test_long_request_gives_way_and_stops_when_its_client_hangs_up(tmp_path):
    program = (
        "import time; from precast.runtime.engine.embedder import Embedder; from precast.cli.main import main\n"
        "Embedder.step = lambda self, job, step=Embedder.step: time.sleep(0.1) or step(self, job); main()"
    )
    with serve_process(tmp_path, export_bundle("xlm-roberta"), command=(PRECAST[0], "-P", "-c", program)) as server:
        with server.begin("/v1/embeddings", {"input": [TEXTS[-1]] * 2048}):
            wait_until(lambda: server.metric("precast_requests_running"))
            assert len(vectors(server, "a cat")) == 1
            assert server.metric("precast_requests_running")
        wait_until(lambda: not server.metric("precast_requests_running"))
        assert server.metric("precast_prompt_tokens_total") < 2048 * 70 / 2


@pytest.mark.real_weights
def test_minilm_by_its_hub_id_matches_onnxruntime(tmp_path):
    prose = (Path(__file__).parents[2] / "fixtures" / "prose.txt").read_text()
    texts = ["", "Hi", "A man is eating food.", "日本語のテキスト 🫠", "x = f(1, 2);", prose[:300], prose[:1500]]
    stored_bundle(MINILM)
    with serve_process(tmp_path, MINILM, env={"PRECAST_CACHE": str(STORE)}) as server:
        found = vectors(server, texts)
    saved = json.loads(Path(huggingface_hub.hf_hub_download(MINILM, "tokenizer.json")).read_text(encoding="utf-8"))
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(saved | {"padding": None, "truncation": None})).compile()
    reference = Reference(huggingface_hub.hf_hub_download(MINILM, "onnx/model.onnx"))
    ids = [tokenizer.encode(text).ids for text in texts]
    assert len(ids[-1]) > saved["truncation"]["max_length"]
    np.testing.assert_allclose(found, list(map(reference.vector, ids)), atol=2e-6)
