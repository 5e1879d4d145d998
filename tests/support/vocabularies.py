"""Small tokenizers of both families, in the format of tokenizer.json."""

import json

from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.sampling.grammar import Guides
from support.checkpoints import tiny_tokenizer

END = 2
"""The stop token of both."""

_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def _with_added(document, special, plain):
    start = len(document["model"]["vocab"])
    for offset, content in enumerate([*special, *plain]):
        added = {"id": start + offset, "content": content, **_FLAGS, "special": content in special}
        document["added_tokens"].append(added)
    return json.dumps(document)


def byte_level_json(special=(), plain=()):
    return _with_added(tiny_tokenizer(), special, plain)


def sentencepiece_json(special=(), plain=(), metaspace=False):
    """Like Llama 2's: a space before the text, bytes for unknown characters, and BOS added. Byte b is 3 + b."""
    controls = ["<unk>", "<s>", "</s>"]
    merges = ["▁ t", "h e", "▁t he", "▁ w", "o r", "▁w or", "l d", "▁wor ld", "▁ a"]
    pieces = [*"▁abcdefghijklmnopqrstuvwxyz", *(merge.replace(" ", "") for merge in merges)]
    tokens = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    normalizers = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    document = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": at, "content": name, **_FLAGS, "special": True} for at, name in enumerate(controls)],
        "normalizer": None if metaspace else {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": space if metaspace else None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}] if metaspace else decoders},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": {token: at for at, token in enumerate(tokens)},
            "merges": merges,
        },
    }
    return _with_added(document, special, plain)


def byte_level(special=(), plain=()):
    return Tokenizer(byte_level_json(special, plain))


def sentencepiece(special=(), plain=()):
    return Tokenizer(sentencepiece_json(special, plain))


def guides_for(tokenizer):
    return Guides(tokenizer, (END,))


def speak(tokenizer, guide, script):
    """Yield the tokens of a model that says `script` and then stops, as far as a guide lets it.

    Where the guide allows one token only, the model says that and carries on with its script. Where it allows
    several, but nothing that the script goes on with, this raises `Forbidden`.
    """
    vocabulary, rest = tokenizer.vocabulary(), script.encode()
    longest_first = sorted((token for token, data in enumerate(vocabulary) if data), key=lambda t: -len(vocabulary[t]))
    while True:
        allowed = guide.allowed() if guide else None
        fitting = (token for token in longest_first if rest.startswith(vocabulary[token])) if rest else [END]
        token = next((token for token in fitting if allowed is None or allowed[token]), None)
        if token is not None:
            rest = rest[len(vocabulary[token]) :]
        elif allowed.sum() == 1:
            token = int(allowed.argmax())
        else:
            raise Forbidden(rest)
        if guide:
            guide.advance(token)
        yield token
        if token == END:
            return


class Forbidden(Exception):
    pass


def accepts(tokenizer, guide, script):
    """Say whether a guide lets a model say exactly `script`, and then stop."""
    said = b""
    try:
        for token in speak(tokenizer, guide, script):
            said += b"" if token == END else tokenizer.token_bytes(token)
            if not script.encode().startswith(said):
                return False
    except Forbidden:
        return False
    return said == script.encode()
