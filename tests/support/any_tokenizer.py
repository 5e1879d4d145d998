"""Small tokenizers of each kind, whose vocabularies come from the texts of `any_texts`."""

import base64
import functools
import itertools
import json
import random
from collections import Counter

import numpy as np

from precast.runtime.chat.tokenizer import BYTE_LEVEL
from support.any_text import any_texts

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


@functools.cache
def _corpus():
    return [*any_texts(0, 400), *(text.replace(" ", "\u2581") for text in any_texts(1, 100))]


def _common(counts, limit):
    return [each for each, _ in Counter(counts).most_common(limit)]


def _bpe(words, alphabet, **options):
    """Merges cross every kind of boundary, so that a wrong cut changes the ids."""
    merges, vocabulary = [], dict.fromkeys(alphabet)
    for _ in range(6):
        pairs = _common((pair for word in words for pair in itertools.pairwise(word)), 150)
        pairs = [pair for pair in pairs if pair not in merges and all(part in vocabulary for part in pair)]
        merges += pairs
        vocabulary |= dict.fromkeys(map("".join, pairs))
        words = [_merged(word, set(pairs)) for word in words]
    return {"type": "BPE", "vocab": dict(zip(vocabulary, itertools.count())), "merges": merges, **options}


def _merged(word, pairs):
    parts = []
    for part in word:
        parts[-1:] = [parts[-1] + part] if parts and (parts[-1], part) in pairs else [*parts[-1:], part]
    return parts


@functools.cache
def byte_level_bpe(**options):
    spelling = {byte: character for character, byte in BYTE_LEVEL.items()}
    return _bpe(
        [[spelling[byte] for byte in text.encode()] for text in _corpus()], BYTE_LEVEL, byte_level=True, **options
    )


@functools.cache
def character_bpe(**options):
    alphabet = ["<unk>", *_BYTES, *_common("".join(_corpus()), 120)]
    return _bpe(_corpus(), alphabet, byte_level=False, **options)


def _substrings():
    return _common((text[at : at + size] for text in _corpus() for size in (1, 2, 3) for at in range(len(text))), 900)


def unigram(byte_fallback=False):
    """Scores have 17 digits, and repeats of a character tie but for their rounding."""
    generator = random.Random(0)
    pieces = ["<unk>", *_BYTES * byte_fallback, *_substrings()]
    vocabulary = [(piece, -generator.uniform(5, 12)) for piece in pieces]
    return {"type": "Unigram", "unk_id": 0, "byte_fallback": byte_fallback, "vocab": vocabulary}


@functools.cache
def wordpiece():
    """A word's first piece differs from the others, so every cut shows."""
    pieces = dict.fromkeys(["<unk>", *(prefix + piece for piece in _substrings() for prefix in ("", "##"))])
    options = {"unk_token": "<unk>", "continuing_subword_prefix": "##", "max_input_chars_per_word": 20}
    return {"type": "WordPiece", "vocab": dict(zip(pieces, itertools.count())), **options}


def precompiled(replacements):
    """SentencePiece's normalizer, in a double array that gives each node a block of its own."""
    keys = {key.encode(): value.encode() + b"\0" for key, value in replacements.items()}
    nodes = dict.fromkeys(key[:size] for key in keys for size in range(len(key) + 1))
    blocks = {node: 256 * (index + 1) for index, node in enumerate(nodes)}
    units, texts = np.zeros(256 * (len(blocks) + 1), "<u4"), b""
    for node, block in blocks.items():
        at = blocks[node[:-1]] + node[-1] if node else 0
        units[at] = at % 256 | (node in keys) << 8 | (at ^ block) << 10
        if node in keys:
            units[block], texts = len(texts) | 1 << 31, texts + keys[node]
    saved = units.nbytes.to_bytes(4, "little") + units.tobytes() + texts
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(saved).decode()}


def tokenizer_json(model, added=(), **parts):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    tokens = [{"id": id, **flags, **each} for id, each in enumerate(added, len(model["vocab"]))]
    return json.dumps({"version": "2.0", "model": model, "added_tokens": tokens, **parts})
