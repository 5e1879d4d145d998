import numpy as np
import pytest

from support.encoders import RECORDED, saved_bundle
from support.serving import serve_process

QUERY, TEXTS, SCORES = RECORDED["query"], RECORDED["texts"], RECORDED["results"]["bert-reranker"]["plain"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_process(tmp_path_factory.mktemp("server"), saved_bundle("bert-reranker")) as clients:
        yield clients


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_best_documents_come_first_with_the_cross_encoders_scores(server, path):
    documents = [TEXTS[0], *({"text": text} for text in TEXTS[1:])]
    reply = server.post(path, query=QUERY, documents=documents, top_n=3, return_documents=True, truncate=True)
    order = np.argsort(SCORES)[:0:-1].tolist()
    assert [(each["index"], each["document"]["text"]) for each in reply["results"]] == [(at, TEXTS[at]) for at in order]
    np.testing.assert_allclose(
        [each["relevance_score"] for each in reply["results"]], np.take(SCORES, order), atol=1e-5
    )


def test_each_document_is_cut_by_itself_on_request(server):
    cut = server.post("/v2/rerank", query="a", documents=["a " * 900], max_tokens_per_doc=3)
    assert cut["results"] == server.post("/v2/rerank", query="a", documents=["a a a"])["results"]
    assert (cut["usage"]["total_tokens"], list(cut["results"][0])) == (7, ["index", "relevance_score"])


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"query": None}, "query"),
        ({"documents": []}, "empty list"),
        ({"documents": [{"image": "a"}]}, "documents[0]"),
        ({"documents": ["a"] * 2049}, "limit of 2,048"),
        ({"documents": ["a", "a " * 397]}, "Document 1, with the query, has 401 tokens"),
        ({"top_n": -1}, "top_n"),
        ({"max_tokens_per_doc": 0}, "max_tokens_per_doc"),
        ({"rank_fields": ["title"]}, "rank_fields"),
    ],
)
def test_bad_request_names_its_fault(server, body, named):
    response = server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]} | body)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_a_reranker_gives_no_embeddings(server):
    assert server.http.post("/v1/embeddings", json={"input": "a"}).status_code == 400
    assert server.http.get("/v1/models").json()["data"][0]["abilities"] == ["rerank"]
