"""POST /v1/rerank and /v2/rerank, as Cohere's and Jina's clients send them."""

import secrets

from msgspec import Struct

from precast.runtime.errors import RequestError
from precast.runtime.request import check_range
from precast.runtime.results import Ranked, rank
from precast.server import limits
from precast.server.protocols.embeddings import UNSUPPORTED, ReadingFields
from precast.server.protocols.encoding import LazyList
from precast.server.protocols.fields import Document, parse
from precast.server.protocols.replies import Deferred
from precast.server.served import EmbeddingRequest, EngineClient, ServedModel

# What Cohere, Jina, vLLM and Text Embeddings Inference take, each with the values that change nothing.
_UNSUPPORTED = UNSUPPORTED | {
    "max_chunks_per_doc": (1,),
    "max_tokens_per_query": (0,),
    "rank_fields": (["text"],),
    "raw_scores": (False,),
    "return_embeddings": (False,),
    "use_activation": (True,),
}


class Passage(Struct):
    text: str


class Body(ReadingFields):
    query: str
    documents: list[str | Passage]
    top_n: int | None = None
    return_documents: bool = False
    max_tokens_per_doc: int | None = None


def create(data: bytes, model: ServedModel) -> Deferred:
    body = parse(data, Body, _UNSUPPORTED)
    if not body.documents:
        raise RequestError("documents is an empty list. Give at least one text.", "documents")
    limits.check_size("The number of documents", len(body.documents), limits.EMBEDDING_INPUTS, "documents")
    check_range("top_n", body.top_n or 0, 0, 2**31 - 1)
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    request = EmbeddingRequest(texts, body.reading(model.context, body.max_tokens_per_doc), query=body.query)

    def item(ranked: Ranked) -> Document:
        document = {"document": {"text": texts[ranked.index]}} if body.return_documents else {}
        return {"index": ranked.index, "relevance_score": ranked.score, **document}

    async def finish(engine: EngineClient) -> Document:
        scores, tokens = await engine.embed(request)
        # vLLM's clients send 0 for all.
        ranked = rank(scores, body.top_n or None)
        return {
            "id": f"rerank-{secrets.token_hex(12)}",
            "object": "list",
            "model": model.name,
            "results": LazyList(lambda: map(item, ranked)),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "meta": {"tokens": {"input_tokens": tokens}},
        }

    return finish
