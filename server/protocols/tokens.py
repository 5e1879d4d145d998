"""POST /tokenize and POST /detokenize, which take llama-server's fields or vLLM's, and GET /tokenizer_info."""

from array import array
from collections.abc import Sequence

from msgspec import Struct

from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import ContextLengthError, RequestError
from precast.server import limits
from precast.server.protocols import chat
from precast.server.protocols.encoding import LazyList
from precast.server.protocols.fields import Count, Document, parse
from precast.server.protocols.replies import token_name
from precast.server.served import ServedModel


class TokenizeBody(Struct):
    content: str | None = None
    prompt: str | None = None
    messages: list[Document] | None = None
    add_special: bool = False
    add_special_tokens: bool | None = None
    with_pieces: bool = False
    return_token_strs: bool = False


class DetokenizeBody(Struct):
    tokens: list[Count]


def tokenize(data: bytes, model: ServedModel) -> Document:
    body, tokenizer = parse(data, TokenizeBody, {"parse_special": (True,)}), model.tokenizer
    try:
        if body.content is not None:
            ids = tokenizer.encode(body.content, body.add_special or bool(body.add_special_tokens))
        elif body.prompt is not None:
            ids = tokenizer.encode(body.prompt, body.add_special_tokens is not False)
        elif body.messages is not None:
            ids = chat.encode(data, model)
        else:
            raise RequestError('Give a text as "content" or "prompt", or a chat as "messages".', "content")
    except ContextLengthError:
        # The context is no limit here, but `limits.check_text` speaks of a prompt.
        raise RequestError(
            f"The text is past the limit of {limits.TEXT_TOKENS:,} tokens, or {limits.WORD_BYTES:,} bytes a word.",
            "content",
        ) from None
    limits.check_size("The number of tokens in the text", len(ids), limits.TEXT_TOKENS, "content")
    # A ninth of a list's size, for as long as the client takes to read them.
    packed = array("I", ids)
    result = {"tokens": LazyList(lambda: packed), "count": len(ids), "max_model_len": model.context}
    if body.with_pieces:
        pieces = {token: {"id": token, "piece": _piece(tokenizer.token_bytes(token))} for token in set(ids)}
        result["tokens"] = LazyList(lambda: map(pieces.__getitem__, packed))
    if body.return_token_strs:
        result["token_strs"] = LazyList(lambda: (token_name(tokenizer, token) for token in packed))
    return result


def tokenizer_info(model: ServedModel) -> Document:
    """Describe the tokenizer as vLLM does, with the fields of a tokenizer_config.json."""
    named = dict.fromkeys(("bos_token", "eos_token", "pad_token")) | dict(model.special_tokens)
    return {**named, "chat_template": model.chat_template, "model_max_length": model.context}


def detokenize(data: bytes, model: ServedModel) -> Document:
    text = text_of(parse(data, DetokenizeBody, {}).tokens, model.tokenizer, "tokens")
    return {"content": text, "prompt": text}


def check_ids(ids: Sequence[int], tokenizer: Tokenizer, field: str) -> None:
    limits.check_size("The number of tokens", len(ids), limits.TEXT_TOKENS, field)
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < tokenizer.size:
            raise RequestError(
                f"There is no token {token}: this model's ids run from 0 to {tokenizer.size - 1}.", field
            )


def text_of(ids: Sequence[int], tokenizer: Tokenizer, field: str) -> str:
    """Return the text of a client's ids, special tokens included."""
    check_ids(ids, tokenizer, field)
    size = sum(len(tokenizer.token_bytes(token)) for token in ids)
    limits.check_size("The length of the tokens' text", size, limits.TEXT_CHARACTERS, field)
    return tokenizer.decode(ids, skip_special_tokens=False)


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
