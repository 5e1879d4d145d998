"""POST /tokenize and POST /detokenize, which take llama-server's fields or vLLM's."""

from array import array
from collections.abc import Sequence

from msgspec import Struct

from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import ContextLengthError, RequestError
from precast.server import limits
from precast.server.protocols.encoding import LazyList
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
        text, add_special_tokens = body.content, body.add_special or bool(body.add_special_tokens)
    elif body.prompt is not None:
        text, add_special_tokens = body.prompt, body.add_special_tokens is not False
    else:
        raise RequestError('Give the text as "content".', "content")
    try:
        ids = tokenizer.encode(text, add_special_tokens)
    except ContextLengthError:
        # The context is no limit here, but `limits.check_text` speaks of a prompt.
        raise RequestError(
            f"The text is past the limit of {limits.TEXT_TOKENS:,} tokens, or {limits.WORD_BYTES:,} bytes a word.",
            "content",
        ) from None
    limits.check_size("The number of tokens in the text", len(ids), limits.TEXT_TOKENS, "content")
    # A ninth of a list's size, for as long as the client takes to read them.
    packed = array("I", ids)
    if not body.with_pieces:
        return {"tokens": LazyList(lambda: packed), "count": len(ids)}
    pieces = {token: {"id": token, "piece": _piece(tokenizer.token_bytes(token))} for token in set(ids)}
    return {"tokens": LazyList(lambda: map(pieces.__getitem__, packed)), "count": len(ids)}


def detokenize(data: bytes, model: ServedModel) -> Document:
    text = text_of(parse(data, DetokenizeBody, {}).tokens, model.tokenizer, "tokens")
    return {"content": text, "prompt": text}


def text_of(ids: Sequence[int], tokenizer: Tokenizer, field: str) -> str:
    """Return the text of a client's ids, special tokens included."""
    limits.check_size("The number of tokens", len(ids), limits.TEXT_TOKENS, field)
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < tokenizer.size:
            raise RequestError(
                f"There is no token {token}: this model's ids run from 0 to {tokenizer.size - 1}.", field
            )
    size = sum(len(tokenizer.token_bytes(token)) for token in ids)
    limits.check_size("The length of the tokens' text", size, limits.TEXT_CHARACTERS, field)
    return tokenizer.decode(ids, skip_special_tokens=False)


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
