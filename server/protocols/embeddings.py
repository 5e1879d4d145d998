"""POST /v1/embeddings"""

import base64
from typing import Literal

from msgspec import Struct

from precast.runtime.engine.embedder import is_one_input
from precast.runtime.engine.pooling import Vector
from precast.runtime.errors import RequestError
from precast.server import limits
from precast.server.protocols.encoding import LazyList
from precast.server.protocols.fields import Document, parse
from precast.server.protocols.replies import Deferred
from precast.server.served import EmbeddingRequest, EngineClient, ServedModel

# What vLLM, llama-server and Text Embeddings Inference take, each with the values that change nothing.
_UNSUPPORTED = {
    "add_special_tokens": (True,),
    "embd_normalize": (),
    "embed_dtype": ("float32",),
    "messages": (),
    "normalize": (),
    "pooling": (),
    "prompt_name": (),
    "stream": (False,),
    "truncate": (False,),
    "truncate_prompt_tokens": (),
}


class Body(Struct):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


def create(data: bytes, model: ServedModel) -> Deferred:
    body = parse(data, Body, _UNSUPPORTED)
    if body.input == []:
        raise RequestError("input is an empty list. Give at least one text.", "input")
    if not is_one_input(body.input):
        limits.check_size("The number of inputs", len(body.input), limits.EMBEDDING_INPUTS, "input")

    def item(index: int, vector: Vector) -> Document:
        as_base64 = body.encoding_format == "base64"
        embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    async def finish(engine: EngineClient) -> Document:
        vectors, tokens = await engine.embed(EmbeddingRequest(body.input, body.dimensions))
        items = LazyList(lambda: (item(index, vector) for index, vector in enumerate(vectors)))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": items, "model": model.name, "usage": usage}

    return finish
