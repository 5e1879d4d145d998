"""POST /v1/embeddings"""

import base64
from typing import Literal

from msgspec import Struct

from precast.runtime.device.arrays import Floats
from precast.runtime.engine.encoder_inputs import Reading, is_one_input
from precast.runtime.errors import RequestError
from precast.runtime.request import check_range
from precast.server import limits
from precast.server.protocols.encoding import LazyList
from precast.server.protocols.fields import Document, parse
from precast.server.protocols.replies import Deferred
from precast.server.served import EmbeddingRequest, EngineClient, ServedModel

# What other servers take, each with the values that change nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "add_special_tokens": (True,),
    "chat_template_kwargs": ({},),
    "stream": (False,),
    "truncation_direction": ("right", "Right"),
    "truncation_side": ("right",),
}
_UNSUPPORTED = UNSUPPORTED | {
    "embd_normalize": (),
    "embed_dtype": ("float32",),
    "messages": (),
    "normalize": (),
    "pooling": (),
}


class ReadingFields(Struct, kw_only=True):
    """Shared with /v1/rerank. `truncation` is Jina's and Voyage's spelling, and `instruction` is vLLM's."""

    prompt: str | None = None
    instruction: str | None = None
    prompt_name: str | None = None
    truncate: bool = False
    truncation: bool = False
    truncate_prompt_tokens: int | None = None

    def reading(self, context: int, document_tokens: int | None = None) -> Reading:
        truncate: bool | int = self.truncate or self.truncation or self.truncate_prompt_tokens == -1
        if self.truncate_prompt_tokens is not None and self.truncate_prompt_tokens != -1:
            check_range("truncate_prompt_tokens", truncate := self.truncate_prompt_tokens, 1, context)
        if self.prompt is not None and self.instruction is not None:
            raise RequestError("Give either prompt or instruction, which mean the same.", "instruction")
        prompt = self.instruction if self.prompt is None else self.prompt
        return Reading(prompt=prompt, prompt_name=self.prompt_name, truncate=truncate, document_tokens=document_tokens)


class Body(ReadingFields):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


def create(data: bytes, model: ServedModel) -> Deferred:
    body = parse(data, Body, _UNSUPPORTED)
    if body.input == []:
        raise RequestError("input is an empty list. Give at least one text.", "input")
    if not is_one_input(body.input):
        limits.check_size("The number of inputs", len(body.input), limits.EMBEDDING_INPUTS, "input")
    request = EmbeddingRequest(body.input, body.reading(model.context), body.dimensions)

    def item(index: int, vector: Floats) -> Document:
        as_base64 = body.encoding_format == "base64"
        embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    async def finish(engine: EngineClient) -> Document:
        vectors, tokens = await engine.embed(request)
        items = LazyList(lambda: (item(index, vector) for index, vector in enumerate(vectors)))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": items, "model": model.name, "usage": usage}

    return finish
