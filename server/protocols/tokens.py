"""POST /tokenize and POST /detokenize, which take llama-server's fields or vLLM's."""

from msgspec import Struct

from precast.runtime.errors import RequestError
from precast.server.protocols.fields import Count, Document, parse
from precast.server.served import ServedModel


class TokenizeBody(Struct):
    content: str | None = None
    prompt: str | None = None
    add_special: bool = False
    add_special_tokens: bool | None = None
    with_pieces: bool = False


class DetokenizeBody(Struct):
    tokens: list[Count]


def tokenize(data: bytes, model: ServedModel) -> Document:
    body, tokenizer = parse(data, TokenizeBody, {"parse_special": (True,), "messages": ()}), model.tokenizer
    if body.content is not None:
        ids = tokenizer.encode(body.content, body.add_special or bool(body.add_special_tokens))
    elif body.prompt is not None:
        ids = tokenizer.encode(body.prompt, body.add_special_tokens is not False)
    else:
        raise RequestError('Give the text as "content".', "content")
    if not body.with_pieces:
        return {"tokens": ids, "count": len(ids)}
    pieces = {token: {"id": token, "piece": _piece(tokenizer.token_bytes(token))} for token in set(ids)}
    return {"tokens": [pieces[token] for token in ids], "count": len(ids)}


def detokenize(data: bytes, model: ServedModel) -> Document:
    ids, tokenizer = parse(data, DetokenizeBody, {}).tokens, model.tokenizer
    if (largest := max(ids, default=0)) >= tokenizer.size:
        raise RequestError(f"There is no token {largest}: the vocabulary has {tokenizer.size}.", "tokens")
    text = tokenizer.decode(ids, skip_special_tokens=False)
    return {"content": text, "prompt": text}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
